"""Scoring on a CPU, straight from the pool's pages and within the CPU's own cache."""

import numba
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_kvevict.cache.numba_support import FAST_MATH, array, exp, widen
from vllm_kvevict.cache.numba_tile import LANES, ROWS, multiply_tile
from vllm_kvevict.cache.paged import PagedCache

FOLD = 8
WIDE = FOLD * LANES
"""Softmax works on several entries' lanes at once, as loops of 16 are too short to vectorize."""
NEVER = np.float32(-1e30)
Array = np.ndarray
_inline = numba.njit(inline="always", fastmath=FAST_MATH)
_kernel = numba.njit(parallel=True, fastmath=FAST_MATH, cache=True, error_model="numpy")


@_inline
def _gather(data: Array, rows: Array, first: int, size: int) -> Array:
    """`size` channels of each row, followed by spare rows of zeros."""
    found = np.zeros(((len(rows) // FOLD + 2) * FOLD, size), np.float32)
    for i in range(len(rows)):
        entry = data[np.uint64(rows[i]), first:]
        for d in range(size):
            found[i, d] = widen(entry[d])
    return found


@_inline
def _add_softmax(logits: Array, used: int, sums: Array, peaks: Array) -> None:
    """Down each of the first `used` lanes. The arrays are viewed as `[-1, WIDE]`."""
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
        votes = lane < used and peak[lane] > NEVER
        total[lane::LANES] = 1 / total[lane::LANES].sum() if votes else 0
    for i in range(len(logits)):
        for j in range(logits.shape[1]):
            sums[i, j] += logits[i, j] * total[j]
    for i in range(min(len(logits), len(peaks))):
        for j in range(logits.shape[1]):
            weight = logits[i, j] * total[j]
            peaks[i, j] = weight if weight > peaks[i, j] else peaks[i, j]


@_kernel
def _attention(
    data: Array, rows: Array, queries: Array, seen: Array, total: Array, largest: Array
) -> None:
    """`queries` are `[heads, group, count, size]`, `seen` `[heads, count]`, and the others
    `[heads, tokens]`. `largest` has no tokens if it is not wanted."""
    heads, group, count, size = queries.shape
    for head in numba.prange(heads):
        present = np.flatnonzero(rows[head] >= 0)
        keys = _gather(data, rows[head][present], 0, size)
        sums, logits = (
            np.zeros((len(keys), LANES), np.float32),
            np.empty((len(keys), LANES), np.float32),
        )
        peaks = np.zeros((len(keys) if largest.size else 0, LANES), np.float32)
        tile, ends = np.zeros((size, LANES), np.float32), np.searchsorted(present, seen[head])
        for first in range(0, count * group, LANES):
            used = min(LANES, count * group - first)
            for j in range(used):
                index, member = divmod(first + j, group)
                for d in range(size):
                    tile[d, j] = queries[head, member, index, d]
            end = ends[(first + used - 1) // group]
            for i in range(0, end, ROWS):
                multiply_tile(ROWS, keys, i, tile, logits, 0, (0, 0))
            for j in range(used):
                logits[ends[(first + j) // group] : end, j] = NEVER
            logits[end : end + FOLD] = NEVER
            folded = logits.reshape(-1, WIDE)[: -(-end // FOLD)]
            _add_softmax(folded, used, sums.reshape(-1, WIDE), peaks.reshape(-1, WIDE))
        for i, entry in enumerate(present):
            total[head, entry] = sums[i].sum()
            if largest.size:
                largest[head, entry] = peaks[i].max()


@_kernel
def _value_norms(data: Array, rows: Array, metrics: Array, out: Array) -> None:
    """`metrics` are `[heads, panels, size, LANES]`, and repeat for each request."""
    _, panels, size, _ = metrics.shape
    for head in numba.prange(len(rows)):
        present = np.flatnonzero(rows[head] >= 0)
        values = _gather(data, rows[head][present], size, size)
        products = np.empty((len(values), panels * LANES), np.float32)
        metric = metrics[np.int64(head) % len(metrics)]
        for i in range(0, len(present), ROWS):
            for p in range(panels):
                multiply_tile(ROWS, values, i, metric[p], products, p * LANES, (0, 0))
        for i, entry in enumerate(present):
            square = np.float32(0)
            for d in range(size):
                square += products[i, d] * values[i, d]
            out[head, entry] = np.sqrt(max(square, np.float32(0)))


def _by_head(tensor: Tensor, dimensions: int = 1) -> Array:
    return tensor.flatten(0, -1 - dimensions).contiguous().numpy()


def _marked(rows: Tensor, absent: Tensor | None) -> Array:
    return _by_head(rows if absent is None else rows.masked_fill(absent, -1))


class NumbaCache(PagedCache):
    def attention_sum(self, queries: Tensor, rows: Tensor, absent: Tensor | None) -> Tensor:
        seen = torch.arange(1 - queries.shape[-2], 1) + rows.shape[-1]
        seen = seen.expand(*rows.shape[:-1], -1)
        return self._attend(queries, rows, absent, seen, torch.zeros(1, 0))

    def attention_votes(
        self, queries: Tensor, rows: Tensor, absent: Tensor | None, seen: Tensor
    ) -> tuple[Tensor, Tensor]:
        largest = torch.zeros(rows.shape)
        return self._attend(queries, rows, absent, seen, largest), largest

    def _attend(
        self, queries: Tensor, rows: Tensor, absent: Tensor | None, seen: Tensor, largest: Tensor
    ) -> Tensor:
        total = torch.zeros(rows.shape)
        inputs = (_marked(rows, absent), _by_head(queries, 3), _by_head(seen))
        _attention(array(self.data), *inputs, _by_head(total), _by_head(largest))
        return total.div_(queries.shape[-3])

    def value_norms(self, rows: Tensor, absent: Tensor | None, metric: Tensor) -> Tensor:
        panels = F.pad(metric, (0, -self.head_size % LANES)).unflatten(-1, (-1, LANES))
        out, panels = torch.zeros(rows.shape), panels.transpose(-2, -3)
        _value_norms(array(self.data), _marked(rows, absent), _by_head(panels, 3), _by_head(out))
        return out
