"""Computes `ReadAheadEven.score` and `carry` on a CPU."""

import numpy as np

from vllm_kvevict.kernels import columns as c
from vllm_kvevict.kernels.numba.support import Array, helper
from vllm_kvevict.policies import readahead as policy

DECAYED = (policy.DECAY ** np.arange(policy.AHEAD + 1)).astype(np.float32)
"""What is left of a vote at each distance."""


@helper
def _spread(positions: Array, votes: Array, window_start: int, scores: Array) -> None:
    """Give each entry the larger of its own vote and what spreads to it."""
    # `sources[first:end]` are the entries in range that may yet give the best vote, best first.
    sources = np.empty(len(votes), np.int64)
    first = 0
    end = 0
    for i, position in enumerate(positions):
        scores[i] = votes[i]
        if position >= window_start:
            continue
        while first < end and position - positions[sources[first]] > policy.AHEAD:
            first += 1
        while first < end:
            last = sources[end - 1]
            if votes[last] * DECAYED[position - positions[last]] > votes[i]:
                break
            end -= 1
        sources[end] = i
        end += 1
        best = votes[sources[first]] * DECAYED[position - positions[sources[first]]]
        for later in range(i + 1, min(i + 1 + policy.BEHIND, len(votes))):
            if positions[later] < window_start and positions[later] - position <= policy.BEHIND:
                best = max(best, votes[later])
        scores[i] = max(votes[i], np.float32(policy.SPREAD) * best)


@helper
def score(
    task: Array,
    positions: Array,
    attention: Array,
    votes: Array,
    norms: Array,
    scores: Array,
) -> float:
    """Score a segment, but for its layer's mean value norm. Return the sum of its own norms."""
    for i in range(len(votes)):
        votes[i] = votes[i] if positions[i] >= task[c.PREFIX] else 0
    _spread(positions, votes, task[c.END] - task[c.NUM_QUERIES], scores)
    weight = np.float32(policy.MEAN_WEIGHT / task[c.NUM_QUERIES])
    total = np.float32(0)
    for i in range(len(scores)):
        scores[i] = (scores[i] + weight * attention[i]) * norms[i]
        total += norms[i]
    return float(total)


@helper
def mean_norm(segments: Array, norms: Array, kv_heads: int) -> float:
    """Return the mean value norm over the first `kv_heads` segments."""
    num_entries = 0
    total = 0.0
    for segment in range(kv_heads):
        num_entries += segments[segment, c.LENGTH]
        total += norms[segment]
    return total / num_entries


@helper
def finish(task: Array, mean_norm: float, positions: Array, scores: Array, memory: Array) -> None:
    """Divide by the mean norm, raise each score to what was carried, and carry the result."""
    age = max(task[c.END] - max(task[c.CARRIED_AT], task[c.PROMPT_TOKENS] + policy.HOLD), 0)
    fading = np.float32(2.0 ** (-age / policy.HALF_LIFE))
    factor = np.float32(1 / mean_norm)
    weight = np.float32(1 if task[c.CARRIED_AT] else policy.QUESTION_WEIGHT)
    for i in range(len(scores)):
        faded = memory[i] * fading
        scores[i] = faded if scores[i] * factor < faded else scores[i] * factor
        memory[i] = weight * scores[i] if positions[i] < task[c.PROMPT_TOKENS] else 0
