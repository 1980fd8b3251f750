"""Computes the attention of single queries over a paged cache, on a CPU.

A sequence (one token and KV head) is split into parts of a fixed size. Threads share out the
parts, so one long request uses them all, and a result does not depend on the rest of the batch.
"""

import functools
from collections.abc import Callable

import numpy as np
from numba import prange

from vllm_kvevict.kernels.numba.matmul import LANES
from vllm_kvevict.kernels.numba.simd import exp2, greatest, load, splat, store, summed
from vllm_kvevict.kernels.numba.support import (
    Array,
    helper,
    inline,
    kernel,
    pointer,
    prefetch,
    widen,
)

PART_SIZE = 256
PREFETCH_AHEAD = 16
"""Entries to prefetch ahead: pages lie anywhere, so the hardware cannot guess them."""
LOG2_E = np.float32(np.log2(np.e))
NEVER = np.float32(-1e30)


@helper
def split_into_parts(lengths: Array) -> tuple[Array, Array, Array]:
    """Return where each sequence's entries and its parts begin, and each part's sequence."""
    entry_starts = np.zeros(len(lengths) + 1, np.int64)
    part_starts = np.zeros(len(lengths) + 1, np.int64)
    for s in range(len(lengths)):
        entry_starts[s + 1] = entry_starts[s] + lengths[s]
        part_starts[s + 1] = part_starts[s] + (lengths[s] + PART_SIZE - 1) // PART_SIZE
    sequence_of = np.empty(part_starts[-1], np.int64)
    for s in range(len(lengths)):
        for p in range(part_starts[s], part_starts[s + 1]):
            sequence_of[p] = s
    return entry_starts, part_starts, sequence_of


@inline
def attend_part(
    query: Array,
    data: Array,
    starts: Array,
    count: int,
    num_queries_per_kv: int,
    size: int,
    part: Array,
) -> None:
    """Fill each query head's row of `part`: its weighted values, top logit and total weight.

    The row after those is scratch. `starts` are the entries' places in `data`. The next entries'
    keys and values are fetched while these are read, so that memory is never idle.
    """
    entries = pointer(data.ctypes.data, data)
    query_elements = pointer(query.ctypes.data, query)
    weights = part[num_queries_per_kv]
    logits = pointer(weights.ctypes.data, weights)
    sums = pointer(part.ctypes.data, part)
    width = part.shape[1]
    whole = size - size % LANES
    per_line = 64 // data.itemsize
    for g in range(num_queries_per_kv):
        for d in range(size + 2):
            sums[g * width + d] = NEVER if d == size else 0
    for first in range(0, count, LANES):
        num_lanes = min(LANES, count - first)
        for g in range(num_queries_per_kv):
            store(weights, g * LANES, splat(NEVER))
        for i in range(num_lanes):
            start = starts[np.uint64(first + i)]
            coming = starts[np.uint64(first + i + PREFETCH_AHEAD)]
            for d in range(0, size, per_line):
                prefetch(data, coming + d)
            for g in range(num_queries_per_kv):
                products = splat(0)
                for d in range(0, whole, LANES):
                    products += load(query, g * size + d) * load(data, start + d)
                logit = summed(products)
                for d in range(whole, size):
                    logit += query_elements[g * size + d] * widen(entries[start + d])
                logits[g * LANES + i] = logit
        for g in range(num_queries_per_kv):
            own = g * width
            before = sums[g * width + size]
            peak = max(greatest(load(weights, g * LANES)), before)
            store(weights, g * LANES, exp2(load(weights, g * LANES) - splat(peak)))
            if peak > before:
                share = np.float32(2) ** max(before - peak, np.float32(-100))
                for d in range(size + 2):
                    sums[own + d] *= share
            sums[own + size] = peak
            sums[own + size + 1] += summed(load(weights, g * LANES))
        for i in range(0, num_lanes, 2):  # a spare entry weighs next to nothing
            a = starts[np.uint64(first + i)] + size
            b = starts[np.uint64(first + min(i + 1, num_lanes - 1))] + size
            for d in range(size, 2 * size, per_line):
                prefetch(data, starts[np.uint64(first + i + PREFETCH_AHEAD)] + d)
                prefetch(data, starts[np.uint64(first + i + PREFETCH_AHEAD + 1)] + d)
            for g in range(num_queries_per_kv):
                wa = logits[g * LANES + i]
                wb = logits[g * LANES + i + 1]
                for d in range(0, whole, LANES):
                    more = load(part, g * width + d) + splat(wa) * load(data, a + d)
                    store(part, g * width + d, more + splat(wb) * load(data, b + d))
                for d in range(whole, size):
                    sums[g * width + d] += wa * widen(entries[a + d]) + wb * widen(entries[b + d])


@helper
def join_parts(parts: Array, part_starts: Array, out: Array) -> None:
    """Merge each sequence's parts, weighing them by their top logits."""
    _, num_queries_per_kv, size = out.shape
    for s in range(len(out)):
        for g in range(num_queries_per_kv):
            peak = NEVER
            total = np.float32(0)
            result = out[s, g]
            for p in range(part_starts[s], part_starts[s + 1]):
                peak = max(peak, parts[p, g, size])
            for d in range(size):
                result[d] = 0
            for p in range(part_starts[s], part_starts[s + 1]):
                weight = np.float32(2) ** (parts[p, g, size] - peak)
                part = parts[p, g]
                total += weight * part[size + 1]
                for d in range(size):
                    result[d] += weight * part[d]
            for d in range(size):
                result[d] /= total


def part_width(num_queries_per_kv: int, size: int) -> int:
    """Return the floats in each row of what `attend_part` fills."""
    return -(-max(size + 2, num_queries_per_kv * LANES) // LANES) * LANES


@functools.cache
def listed_attention(num_queries_per_kv: int, size: int) -> Callable[..., Array]:
    """Return the kernel for these sizes, which it compiles in as constants."""
    width = part_width(num_queries_per_kv, size)

    def attend(query: Array, data: Array, starts: Array, lengths: Array, scale: float) -> Array:
        """Attend with `query` `[tokens, kv_heads, num_queries_per_kv, size]`.

        `starts` lists each sequence's entries by their first elements in `data`, and then
        `PREFETCH_AHEAD + 1` numbers more.
        """
        heads = query.shape[1]
        out = np.empty(query.shape, np.float32)
        entry_starts, part_starts, sequence_of = split_into_parts(lengths)
        parts = np.empty((len(sequence_of), num_queries_per_kv + 2, width), np.float32)
        for p in prange(len(sequence_of)):
            s = sequence_of[p]
            scaled = np.empty((num_queries_per_kv, size), np.float32)
            for g in range(num_queries_per_kv):
                for d in range(size):
                    scaled[g, d] = (
                        widen(query[s // heads, s % heads, g, d]) * np.float32(scale) * LOG2_E
                    )
            first = entry_starts[s] + (np.int64(p) - part_starts[s]) * PART_SIZE
            count = min(PART_SIZE, entry_starts[s + 1] - first)
            attend_part(scaled, data, starts[first:], count, num_queries_per_kv, size, parts[p])
        join_parts(parts, part_starts, out.reshape(-1, num_queries_per_kv, size))
        return out

    return kernel(attend)


@helper
def paged_entries(
    tables: Array, starts: Array, ends: Array, heads: int, page_size: int, width: int
) -> tuple[Array, Array]:
    """List entries for `listed_attention`: slots `[start, end)` of each token's pages."""
    lengths = np.empty(len(ends) * heads, np.int64)
    total = 0
    for s in range(len(lengths)):
        lengths[s] = ends[s // heads] - starts[s // heads]
        total += lengths[s]
    listed = np.zeros(total + PREFETCH_AHEAD + 1, np.int64)
    n = 0
    for s in range(len(lengths)):
        token, head = divmod(s, heads)
        for column in range(starts[token] // page_size, -(-ends[token] // page_size)):
            first = (np.int64(tables[token, column]) * heads + head) * page_size
            slot = column * page_size
            for offset in range(max(starts[token] - slot, 0), min(ends[token] - slot, page_size)):
                listed[n] = (first + offset) * width
                n = n + 1
    return listed, lengths
