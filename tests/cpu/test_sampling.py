"""Ordinary sampling on the CPU platform."""

import collections
import json

import pytest
import torch
from vllm.sampling_params import StructuredOutputsParams

from tests.support import engines, reference
from tests.support.models import tokens

PROMPT = tokens(20)
EOS = 1


def sample(llm, fields=None, **options):
    return engines.generate(llm, [(PROMPT, fields)], **options)[0].outputs


@pytest.fixture(scope="module")
def first(tiny):
    """The log-probabilities of the first output token."""
    return reference.logprobs(tiny(), PROMPT, [0], reference.Rules({}, 0))[0]


def test_temperature_draws_from_the_right_distribution(llm, first):
    draws = [o.token_ids[0] for o in sample(llm, n=2000, max_tokens=1, temperature=0.4, seed=1)]
    expected = (first / 0.4).softmax(-1)
    for token in expected.topk(4).indices.tolist():
        assert draws.count(token) / 2000 == pytest.approx(float(expected[token]), abs=0.035)


@pytest.mark.parametrize("limit", [{"top_k": 3}, {"top_p": 0.1}, {"min_p": 0.5}])
def test_truncation_keeps_the_likeliest_tokens(llm, first, limit):
    ranked = first.exp().sort(descending=True)
    count = {
        "top_k": 3,
        "top_p": int((ranked.values.cumsum(0) < 0.1).sum()) + 1,
        "min_p": int((ranked.values >= 0.5 * ranked.values[0]).sum()),
    }[next(iter(limit))]
    draws = sample(llm, n=200, max_tokens=1, temperature=1, seed=1, **limit)
    assert {o.token_ids[0] for o in draws} == set(ranked.indices[:count].tolist())


def test_a_seed_gives_the_same_tokens_in_any_batch(llm):
    batch = engines.generate(llm, [(tokens(9), None), (PROMPT, None)], temperature=1, seed=-3)
    assert sample(llm, temperature=1, seed=-3)[0].token_ids == batch[1].outputs[0].token_ids
    assert sample(llm, temperature=1, seed=4)[0].token_ids != batch[1].outputs[0].token_ids


def test_penalties_match_a_calculation_by_hand(llm, tiny):
    penalties = {"repetition_penalty": 1.3, "frequency_penalty": -0.7, "presence_penalty": 0.5}
    output = list(sample(llm, **penalties)[0].token_ids)
    with torch.no_grad():
        logits = reference.load(tiny(), "eager")(torch.tensor([PROMPT + output])).logits[0, 19:-1]
    for step, row in enumerate(logits):
        seen = sorted({*PROMPT, *output[:step]})
        row[seen] = torch.where(row[seen] > 0, row[seen] / 1.3, row[seen] * 1.3)
        for token, count in collections.Counter(output[:step]).items():
            row[token] -= -0.7 * count + 0.5
    assert logits.argmax(-1).tolist() == output


def test_logit_bias_allowed_tokens_and_min_tokens(llm):
    assert set(sample(llm, logit_bias={77: 100})[0].token_ids) == {77}
    assert set(sample(llm, allowed_token_ids=[5, 6], temperature=2, seed=0)[0].token_ids) == {5, 6}
    eager_to_stop = sample(llm, logit_bias={EOS: 100}, min_tokens=6, ignore_eos=False)[0]
    assert eager_to_stop.token_ids.index(EOS) == 6


def test_prompt_logprobs_equal_transformers(llm, tiny):
    prompt = tokens(1100)  # more than one step
    (result,) = engines.generate(llm, [(prompt, None)], prompt_logprobs=2, max_tokens=1)
    expected = reference.logprobs(tiny(), prompt[:1], prompt[1:], reference.Rules({}, 0))
    for top, row in zip(result.prompt_logprobs[1:], expected, strict=True):
        assert [e.logprob for e in top.values()] == pytest.approx(row[list(top)].tolist(), abs=1e-3)


def test_structured_output_holds_under_eviction(llm):
    schema = {"type": "array", "items": {"enum": ["red", "green"]}, "minItems": 8, "maxItems": 8}
    structure = StructuredOutputsParams(json=schema)
    options = {"structured_outputs": structure, "ignore_eos": False, "max_tokens": 400}
    bias = dict.fromkeys(llm.get_tokenizer().encode('",]'), 20)
    (output,) = sample(llm, {"kv_capacity": 16}, logit_bias=bias, **options)
    assert len(json.loads(output.text)) == 8
