"""Scoring on a CPU, straight from the pool's pages and within the CPU's own cache."""

import numba
import numpy as np
import torch
from torch import Tensor

from vllm_kvevict.cache.numba_support import FAST_MATH, array, exp, widen
from vllm_kvevict.cache.numba_tile import LANES, ROWS, multiply_tile
from vllm_kvevict.cache.paged import PagedCache

FOLD = 8
WIDE = FOLD * LANES
"""Softmax works on several entries' lanes at once, as loops of 16 are too short to vectorize."""
NEVER = np.float32(-1e30)


@numba.njit(inline="always", fastmath=FAST_MATH)
def _add_softmax(logits: np.ndarray, used: int, sums: np.ndarray) -> None:
    """Down each of the first `used` lanes. Both arrays are viewed as `[-1, WIDE]`."""
    peak, total = np.full(WIDE, NEVER), np.zeros(WIDE, np.float32)
    for i in range(len(logits)):
        for j in range(logits.shape[1]):
            peak[j] = logits[i, j] if logits[i, j] > peak[j] else peak[j]
    for lane in range(LANES):
        peak[lane::LANES] = peak[lane::LANES].max()
    for i in range(len(logits)):
        for j in range(logits.shape[1]):
            logits[i, j] = exp(logits[i, j] - peak[j])
            total[j] += logits[i, j]
    for lane in range(LANES):
        total[lane::LANES] = 1 / total[lane::LANES].sum() if lane < used else 0
    for i in range(len(logits)):
        for j in range(logits.shape[1]):
            sums[i, j] += logits[i, j] * total[j]


@numba.njit(parallel=True, fastmath=FAST_MATH, cache=True, error_model="numpy")
def _attention_sum(
    data: np.ndarray, rows: np.ndarray, queries: np.ndarray, out: np.ndarray
) -> None:
    """`rows` and `out` are `[heads, tokens]`, and `queries` `[heads, group, count, size]`."""
    (heads, group, count, size), length = queries.shape, rows.shape[1]
    for head in numba.prange(heads):
        room = (length // FOLD + 2) * FOLD
        keys, sums = np.zeros((room, size), np.float32), np.zeros((room, LANES), np.float32)
        logits = np.empty((room, LANES), np.float32)
        tile, absent = np.zeros((size, LANES), np.float32), np.flatnonzero(rows[head] < 0)
        for i in range(length):
            row = np.uint64(max(rows[head, i], 0))
            for d in range(size):
                keys[i, d] = widen(data[row, d])
        for first in range(0, count * group, LANES):
            used = min(LANES, count * group - first)
            for j in range(used):
                index, member = divmod(first + j, group)
                for d in range(size):
                    tile[d, j] = queries[head, member, index, d]
            seen = length - count + (first + used - 1) // group + 1
            for i in range(0, seen, ROWS):
                multiply_tile(ROWS, keys, i, tile, logits, 0, (0, 0))
            for j in range(used):
                logits[length - count + (first + j) // group + 1 : seen, j] = NEVER
            for i in absent:
                logits[i] = NEVER
            logits[seen : seen + FOLD] = NEVER
            _add_softmax(logits.reshape(-1, WIDE)[: -(-seen // FOLD)], used, sums.reshape(-1, WIDE))
        for i in range(length):
            for j in range(LANES):
                out[head, i] += sums[i, j]


class NumbaCache(PagedCache):
    def attention_sum(self, queries: Tensor, rows: Tensor, absent: Tensor | None) -> Tensor:
        rows = rows if absent is None else rows.masked_fill(absent, -1)
        out = torch.zeros(rows.shape)
        by_head = (rows.flatten(0, -2), queries.flatten(0, -4), out.flatten(0, -2))
        _attention_sum(array(self.data), *(each.contiguous().numpy() for each in by_head))
        return out.div_(queries.shape[-3])
