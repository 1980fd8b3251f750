"""`kvevict check` passes a sound engine, and notices a broken one."""

import pytest

from tests.support import processes

FAULTS = {
    "differs from the reference": "paged.PagedCache.move = lambda *args, **options: None",
    "scored with the wrong queries": (
        "record = queries.QueryStore.record; "
        "queries.QueryStore.record = lambda self, i, q: record(self, i, q.roll(1, 1))"
    ),
}


def check(model, *flags, **options):
    command = [processes.BIN / "kvevict", "check", model, "--num-gpu-blocks-override", "512"]
    return processes.run(*command, *flags, check=False, **options)


def test_a_sound_engine_passes(tiny):
    done = check(tiny("gemma3"), "--kv-max-capacity", "32", "--max-num-batched-tokens", "128")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "PASSED: eviction is exact" in done.stdout and "pyramidkv" in done.stdout


@pytest.mark.parametrize("finding", FAULTS)
@pytest.mark.slow
def test_a_broken_engine_does_not(tiny, tmp_path, finding):
    source = (
        f"from vllm_kvevict.kernels import paged, queries\ndef register():\n    {FAULTS[finding]}"
    )
    (tmp_path / "fault.py").write_text(source)
    env = processes.with_entry_point(tmp_path, "vllm.general_plugins", "fault = fault:register")
    done = check(tiny(), env=env | {"COLUMNS": "200"})
    assert done.returncode == 1
    assert f"FAIL: {finding}" in done.stdout and "NOT PASSED" in done.stdout


@pytest.mark.slow
def test_a_real_model_passes_in_bfloat16():
    done = check("HuggingFaceTB/SmolLM2-135M-Instruct", "--dtype", "bfloat16")
    assert done.returncode == 0, done.stdout + done.stderr
