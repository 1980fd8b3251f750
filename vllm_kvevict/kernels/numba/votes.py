"""Computes on a CPU what policies score with: a window's attention, and the values' norms.

Both take one head's entries a few at a time, and fetch the next during the arithmetic on these.
"""

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from vllm_kvevict.kernels.numba.attention import LOG2_E, NEVER
from vllm_kvevict.kernels.numba.matmul import LANES, MEDIUM_LANES, ROWS, multiply_medium_tile
from vllm_kvevict.kernels.numba.simd import (
    copy_floats,
    exp2,
    greatest,
    larger,
    load,
    splat,
    store,
    summed,
)
from vllm_kvevict.kernels.numba.support import (
    Array,
    aligned,
    helper,
    inline,
    prefetch,
)

PREFETCH_AHEAD = 3 * ROWS
MAX_LANES = 128
"""A lane is one query of one head. So many share one pass over the keys."""


@inline
def copy_rows(
    data: Array, rows: Array, first_row: int, channel: int, num_fetched: int, found: Array
) -> None:
    """Fill `found` from that row and channel on. Past the last row, that one is repeated.

    Meanwhile `num_fetched` channels of later rows begin to load.
    """
    count, size = found.shape
    stride = data.strides[0] // data.itemsize
    last = len(rows) - 1
    for i in range(count):
        coming = rows[np.uint64(min(first_row + i + PREFETCH_AHEAD, last))] * stride + channel
        for d in range(0, num_fetched, 64 // data.itemsize):
            prefetch(data, coming + d)
        start = rows[np.uint64(min(first_row + i, last))] * stride + channel
        copy_floats(data, start, found, i * size, size)


@helper
def _to_tiles(queries: Array, scale: float) -> Array:
    """Lay `[lanes, size]` out as `[tiles, size, MEDIUM_LANES]`, for logits to base 2."""
    count, size = queries.shape
    num_tiles = -(-count // MEDIUM_LANES)
    tiles = aligned(num_tiles * size, MEDIUM_LANES).reshape(num_tiles, size, MEDIUM_LANES)
    factor = np.float32(scale) * LOG2_E
    for t in range(len(tiles)):
        tile = tiles[t]
        for j in range(MEDIUM_LANES):
            query = queries[min(t * MEDIUM_LANES + j, count - 1)]
            for d in range(size):
                tile[d, j] = query[d] * factor
    return tiles


@helper
def _add_softmax(logits: Array, end: int, counts: Array, total: Array, largest: Array) -> None:
    """Take each lane's softmax over `end` rows, and add up those of the lanes that count."""
    width = logits.shape[1]
    peaks = aligned(1, width)[0]
    shares = aligned(1, width)[0]
    for j in range(width):
        peaks[j] = NEVER
        shares[j] = 0
    for i in range(0, end * width, width):
        for j in range(0, width, LANES):
            store(peaks, j, larger(load(logits, i + j), load(peaks, j)))
    for i in range(0, end * width, width):
        for j in range(0, width, LANES):
            weights = exp2(load(logits, i + j) - load(peaks, j))
            store(logits, i + j, weights)
            store(shares, j, load(shares, j) + weights)
    for j in range(width):
        shares[j] = 1 / shares[j] if counts[j] else 0
    for i in range(end):
        sums = splat(0)
        best = splat(0)
        for j in range(0, width, LANES):
            weights = load(logits, i * width + j) * load(shares, j)
            sums += weights
            best = larger(weights, best)
        total[i] += summed(sums)
        if len(largest):
            largest[i] = max(largest[i], greatest(best))


@helper
def add_votes(
    data: Array,
    rows: Array,
    num_fetched: int,
    queries: Array,
    scale: float,
    num_visible: Array,
    total: Array,
    largest: Array,
) -> None:
    """Add one head's `attention_sum` to `total`, and raise `largest` unless it is empty.

    `queries` are `[queries, num_queries_per_kv, size]`. Each sees the first `num_visible` keys.
    """
    count, num_queries_per_kv, size = queries.shape
    lanes = queries.reshape(count * num_queries_per_kv, size)
    keys = aligned(ROWS, size)
    for first in range(0, len(lanes), MAX_LANES):
        num_lanes = min(MAX_LANES, len(lanes) - first)
        tiles = _to_tiles(lanes[first : first + num_lanes], scale)
        end = num_visible[(first + num_lanes - 1) // num_queries_per_kv]
        logits = aligned(end + ROWS, len(tiles) * MEDIUM_LANES)
        for i in range(0, end, ROWS):
            copy_rows(data, rows, i, 0, num_fetched, keys)
            own = logits[i:]
            for t in range(len(tiles)):
                multiply_medium_tile(ROWS, keys, 0, tiles[t], own, t * MEDIUM_LANES, None)
        counts = np.zeros(logits.shape[1], np.int64)
        for j in range(num_lanes):
            counts[j] = num_visible[(first + j) // num_queries_per_kv]
            for i in range(counts[j], end):
                logits[i, j] = NEVER
        _add_softmax(logits, end, counts, total, largest)
    for i in range(len(total)):
        total[i] /= np.float32(num_queries_per_kv)


def metric_panels(metric: Tensor) -> Array:
    """Lay `[..., size, size]` out as `[heads, panels, size, MEDIUM_LANES]`, for `project`.

    Its upper triangle stands for all of it, so a panel needs no rows past its last column.
    """
    upper = metric.triu() + metric.mT.triu(1)
    panels = F.pad(upper, (0, -metric.shape[-1] % MEDIUM_LANES)).unflatten(-1, (-1, MEDIUM_LANES))
    return panels.transpose(-2, -3).flatten(0, -4).contiguous().numpy()


@helper
def project(data: Array, rows: Array, metric: Array, out: Array) -> None:
    """Fill `out` with each value's length under one head's `metric_panels`."""
    panels, size, _ = metric.shape
    width = panels * MEDIUM_LANES
    values = aligned(ROWS, size)
    products = aligned(ROWS, width)
    for first in range(0, len(rows), ROWS):
        copy_rows(data, rows, first, size, size, values)
        for p in range(panels):
            panel = metric[p, : (p + 1) * MEDIUM_LANES]
            multiply_medium_tile(ROWS, values, 0, panel, products, p * MEDIUM_LANES, None)
        for i in range(min(ROWS, len(rows) - first)):
            terms = splat(0)
            for d in range(0, size - LANES + 1, LANES):
                terms += load(products, i * width + d) * load(values, i * size + d)
            square = summed(terms)
            for d in range(size - size % LANES, size):
                square += products[i, d] * values[i, d]
            out[first + i] = np.sqrt(max(square, np.float32(0)))
