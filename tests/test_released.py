"""Programs written against commit 74360fb keep working, and get the same results."""

import enum
import importlib
import json
import operator
import warnings
from unittest import mock

import pytest

from tests.support import engines, processes, released


def recorded(name):
    return [json.loads(line) for line in (released.FOLDER / name).read_text().splitlines()]


def test_a_mixed_batch_gives_the_released_tokens_logprobs_and_blocks(llm):
    for now, then in zip(released.batch(llm), recorded("batch.jsonl"), strict=True):
        assert (now["tokens"], now["block"]) == (then["tokens"], then["block"])
        assert now["logprobs"] == pytest.approx(then["logprobs"], abs=1e-4)  # CPUs round apart


def still_takes(now, then):
    """Whether every call that fitted the old parameters fits the new ones."""
    now, then = ([name for name in each.split() if name != "self"] for each in (now, then))
    named = [name for name in then if not name.startswith("*")]
    if (
        now != then != named
    ):  # it passed everything on to vLLM, whose parameters it may now spell out
        return [name.rstrip("=") for name in now[: len(named)]] == [n.rstrip("=") for n in named]
    same = all(new in (old, old + "=") for old, new in zip(then, now, strict=False))
    return (
        same
        and len(now) >= len(then)
        and all(n[-1] == "=" or n[0] == "*" for n in now[len(then) :])
    )


def test_every_name_imports_from_its_old_path_and_takes_its_old_arguments():
    """In a process of its own, as the CPU worker patches torch when it is imported."""
    code = "from tests import test_released; test_released.import_everything()"
    assert (
        "checked" in processes.run(processes.BIN / "python", "-c", code, cwd=processes.ROOT).stdout
    )


def import_everything():
    count = 0
    for path, names in recorded("names.jsonl"):
        module = importlib.import_module(path)
        for name, then in names.items():
            if "." not in name:
                exec(f"from {path} import {name}", {})
            now = released.parameters(found := operator.attrgetter(name)(module))
            if isinstance(found, enum.EnumType):  # its parameters are Python's, and change with it
                then = None
            assert then is None or still_takes(now, then), (path, name, found, now, then)
            count += 1
    print(count, "checked")


def test_an_old_path_gives_the_real_thing_and_warns_unless_it_is_public(monkeypatch):
    from vllm_kvevict.kernels import triton_paged as old

    from vllm_kvevict import compaction, offline, settings
    from vllm_kvevict.cache import triton_paged
    from vllm_kvevict.cut.state import PagedTask

    with pytest.warns(DeprecationWarning, match="vllm_kvevict.compaction.Job is internal"):
        assert compaction.Job is PagedTask
    before = triton_paged.SPLIT
    for patched in (mock.patch.object(old, "SPLIT", 7), monkeypatch.context()):
        with patched as patch:
            if patch != 7:
                patch.setattr(old, "SPLIT", 7)
            assert triton_paged.SPLIT == 7 and not hasattr(old, "never_there")
        assert before == triton_paged.SPLIT
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert settings.read_request is offline.read_request


def test_the_evictors_old_attributes_reach_its_parts(llm):
    evictor = engines.evictor(llm)
    with pytest.warns(DeprecationWarning):
        assert evictor.held is evictor.cutter.held and evictor.queries is evictor.recorder.queries
        assert all(
            hasattr(evictor, name)
            for name in importlib.import_module("vllm_kvevict._compat").EVICTOR
        )
