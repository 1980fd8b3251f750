"""Attention of single queries over a paged cache, on the CPU.

A sequence (one token and KV head) is split into parts of a fixed size. Threads share out the
parts, so one long request uses them all, and a result does not depend on the rest of the batch.
"""

import functools
from collections.abc import Callable

import numpy as np
from numba import njit, prange

from vllm_kvevict.cache.numba_support import FAST_MATH, exp, prefetch, widen

Array = np.ndarray
PART = 256
AHEAD = 8
"""Entries to prefetch ahead: pages lie anywhere, so the hardware cannot guess them."""
_inline = njit(inline="always", fastmath=FAST_MATH)
_kernel = njit(parallel=True, fastmath=FAST_MATH, cache=True, error_model="numpy")


@_inline
def _split(lengths: Array) -> tuple[Array, Array]:
    """Where each sequence's parts begin, and each part's sequence."""
    begin = np.zeros(len(lengths) + 1, np.int64)
    for s in range(len(lengths)):
        begin[s + 1] = begin[s] + (lengths[s] + PART - 1) // PART
    owner = np.empty(begin[-1], np.int64)
    for s in range(len(lengths)):
        owner[begin[s] : begin[s + 1]] = s
    return begin, owner


@_inline
def _attend(
    query: Array, data: Array, rows: Array, scale: float, group: int, size: int, part: Array
) -> None:
    """Fill `part[group]` with the weighted sum of values, the top logit and the total weight."""
    scaled, sums = np.empty((group, size), np.float32), np.zeros((group, size), np.float32)
    count = len(rows)
    weights = np.zeros((group, count + 3), np.float32)
    for g in range(group):
        for d in range(size):
            scaled[g, d] = widen(query[g, d]) * np.float32(scale)
    for i in range(count):
        row, coming = rows[i], np.int64(rows[min(i + AHEAD, count - 1)]) * 2 * size
        for d in range(0, 2 * size, 16):
            prefetch(data, coming + d)
        for g in range(group):
            logit = np.float32(0)
            for d in range(size):
                logit += scaled[g, d] * widen(data[row, d])
            weights[g, i] = logit
    for g in range(group):
        peak, total = weights[g, 0], np.float32(0)
        for i in range(count):
            peak = max(peak, weights[g, i])
        for i in range(count):
            weights[g, i] = exp(weights[g, i] - peak)
            total += weights[g, i]
        part[g, size], part[g, size + 1] = peak, total
    for i in range(0, count, 4):  # four entries for each pass over `sums`; spare ones weigh 0
        last = count - 1
        a, b, c, e = rows[i], rows[min(i + 1, last)], rows[min(i + 2, last)], rows[min(i + 3, last)]
        for g in range(group):
            wa, wb, wc, we = weights[g, i], weights[g, i + 1], weights[g, i + 2], weights[g, i + 3]
            for d in range(size):
                first = wa * widen(data[a, size + d]) + wb * widen(data[b, size + d])
                second = wc * widen(data[c, size + d]) + we * widen(data[e, size + d])
                sums[g, d] += first + second
    for g in range(group):
        for d in range(size):
            part[g, d] = sums[g, d]


@_inline
def _join(parts: Array, size: int, out: Array) -> None:
    for g in range(len(out)):
        peak, total = parts[0, g, size], np.float32(0)
        for p in range(len(parts)):
            peak = max(peak, parts[p, g, size])
        for d in range(size):
            out[g, d] = 0
        for p in range(len(parts)):
            weight = np.exp(parts[p, g, size] - peak)
            total += weight * parts[p, g, size + 1]
            for d in range(size):
                out[g, d] += weight * parts[p, g, d]
        for d in range(size):
            out[g, d] /= total


@functools.cache
def paged_attention(group: int, size: int, page_size: int) -> Callable[..., Array]:
    """The kernel for one group, head size and page size, which it compiles in as constants."""

    def kernel(
        query: Array,  # [tokens, kv_heads, group, size]
        data: Array,  # [pages * kv_heads * page_size, 2 * size]
        tables: Array,  # [tokens, pages]
        starts: Array,  # [tokens]: each token attends to slots [start, end)
        ends: Array,
        scale: float,
    ) -> Array:
        heads = query.shape[1]
        begin, owner = _split(np.repeat(ends - starts, heads))
        parts = np.empty((len(owner), group, size + 2), np.float32)
        for p in prange(len(owner)):
            token, head = owner[p] // heads, owner[p] % heads
            first = starts[token] + (p - begin[owner[p]]) * PART
            rows = np.empty(min(PART, ends[token] - first), np.uint64)
            for i in range(len(rows)):
                page = np.int64(tables[token, (first + i) // page_size])
                rows[i] = (page * heads + head) * page_size + (first + i) % page_size
            _attend(query[token, head], data, rows, scale, group, size, parts[p])
        out = np.empty(query.shape, np.float32)
        for s in range(len(begin) - 1):
            _join(parts[begin[s] : begin[s + 1]], size, out[s // heads, s % heads])
        return out

    return _kernel(kernel)


@functools.cache
def uneven_attention(group: int, size: int, page_size: int) -> Callable[..., Array]:
    """Like `paged_attention`, for the layout that `cache.uneven` describes."""

    def kernel(
        query: Array,  # [tokens, kv_heads, group, size]
        data: Array,  # `PagedCache.data`
        origins: Array,  # `PagedCache.origins`
        layer: int,
        strides: tuple[int, int],  # rows between pages, and between slots
        tables: Array,  # [tokens, pages]
        extents: Array,  # [tokens, kv_heads, (start, count)]
        capacities: Array,  # [tokens]
        added: Array,  # [tokens]: entries added since the cut, the token's own included
        scale: float,
        columns: Array | None = None,  # `UnevenAttention.columns`
        prefixes: Array | None = None,  # [tokens]
    ) -> Array:
        heads = query.shape[1]
        leading = np.zeros_like(added) if prefixes is None else prefixes
        lengths = extents[:, :, 1].copy().ravel() + np.repeat(leading + added, heads)
        begin, owner = _split(lengths)
        parts = np.empty((len(owner), group, size + 2), np.float32)
        for p in prange(len(owner)):
            token, head = owner[p] // heads, owner[p] % heads
            start, count = extents[token, head, 0], extents[token, head, 1]
            first, capacity = (p - begin[owner[p]]) * PART, capacities[token]
            rows = np.empty(min(PART, lengths[owner[p]] - first), np.uint64)
            prefix = leading[token]
            for i in range(len(rows)):
                host, slot = layer * heads + head, first + i
                if slot >= prefix + count:
                    slot += capacity - prefix - count
                elif slot >= prefix:
                    host, slot = divmod(start + slot - prefix, capacity - prefix)
                    slot += prefix
                column = 0 if columns is None else columns[host // heads]
                page = np.int64(tables[token, column + slot // page_size])
                rows[i] = origins[host] + page * strides[0] + slot % page_size * strides[1]
            _attend(query[token, head], data, rows, scale, group, size, parts[p])
        out = np.empty(query.shape, np.float32)
        for s in range(len(begin) - 1):
            _join(parts[begin[s] : begin[s + 1]], size, out[s // heads, s % heads])
        return out

    return _kernel(kernel)
