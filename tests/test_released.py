"""Programs written against commit 74360fb keep working, and get the same results."""

import json

import pytest

from tests.support import released


def recorded(name):
    return [json.loads(line) for line in (released.FOLDER / name).read_text().splitlines()]


def test_a_mixed_batch_gives_the_released_tokens_logprobs_and_blocks(llm):
    for now, then in zip(released.batch(llm), recorded("batch.jsonl"), strict=True):
        assert (now["tokens"], now["block"]) == (then["tokens"], then["block"])
        assert now["logprobs"] == pytest.approx(then["logprobs"], abs=1e-4)  # CPUs round apart
