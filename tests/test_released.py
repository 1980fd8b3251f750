"""A request that names its policy gets the tokens that earlier releases gave it."""

import json
from pathlib import Path

import pytest

from tests.support import engines
from tests.support.models import tokens

POLICIES = ("snapkv", "adakv", "pyramidkv", "restkv", "h2o", "tova", "quest", "keydiff", "lru")
POLICIES += ("streaming", "random")


def recorded(name):
    lines = (Path(__file__).with_name("released") / name).read_text().splitlines()
    return list(map(json.loads, lines))


def check(results, records):
    for result, record in zip(results, records, strict=True):
        (output,) = result.outputs
        steps = zip(output.token_ids, output.logprobs, strict=True)
        logprobs = [top[token].logprob for token, top in steps]
        assert list(output.token_ids) == record["tokens"]
        assert result.kv_eviction == record["block"]
        assert logprobs == pytest.approx(record["logprobs"], abs=1e-4)  # CPUs round apart


def test_a_mixed_batch_gives_the_results_of_commit_74360fb(llm):
    cases = [(tokens(70), None), (tokens(30), {"kv_policy": "snapkv", "kv_capacity": 200})]
    for i, policy in enumerate(POLICIES):
        fields = {"kv_policy": policy, "kv_capacity": 48 + 3 * i, "kv_window": 8, "kv_pool": 5}
        cases.append((tokens(120 + i), fields | {"kv_protect_spans": [30, 36]}))
        cases.append((tokens(200 + i), fields | {"kv_prefill": "chunked", "kv_chunk": 40}))
    check(engines.generate(llm, cases, max_tokens=36), recorded("batch.jsonl"))


def test_every_policy_gives_the_results_of_commit_f92b4e7(llm):
    records = recorded("policies.jsonl")
    cases = [(tokens(record["prompt_tokens"]), record["fields"]) for record in records]
    check(engines.generate(llm, cases, max_tokens=48), records)
