"""Computes a prompt's causal attention, a tile of queries and a block of keys at a time.

A lane is one query of one head. Blocks of keys begin at fixed positions, so a result does not
depend on how the prompt was split into steps.
"""

import numba
import numpy as np

from vllm_kvevict.kernels.numba.attention import LOG2_E, NEVER
from vllm_kvevict.kernels.numba.matmul import LANES, ROWS, multiply_tile
from vllm_kvevict.kernels.numba.simd import exp2, if_less, larger, load, splat, store
from vllm_kvevict.kernels.numba.support import Array, helper, kernel, pointer, widen

KEYS = 16 * ROWS
TILES = 6
"""The keys in a block, and how many tiles of queries use it while it is in the CPU's cache."""


@helper
def _add_values(weights: Array, values: Array, count: int, kept: Array, sums: Array) -> None:
    """Set `sums` to `kept * sums + values.T @ weights`, for `ROWS` channels at a time."""
    width = values.shape[1]
    share = load(kept, 0)
    flat = pointer(values.ctypes.data, values)
    for d in range(0, width, ROWS):
        to = d * LANES
        a = share * load(sums, to)
        b = share * load(sums, to + LANES)
        c = share * load(sums, to + 2 * LANES)
        e = share * load(sums, to + 3 * LANES)
        f = share * load(sums, to + 4 * LANES)
        g = share * load(sums, to + 5 * LANES)
        for n in range(count):
            weight = load(weights, n * LANES)
            i = n * width + d
            a = a + weight * splat(flat[i])
            b = b + weight * splat(flat[i + 1])
            c = c + weight * splat(flat[i + 2])
            e = e + weight * splat(flat[i + 3])
            f = f + weight * splat(flat[i + 4])
            g = g + weight * splat(flat[i + 5])
        store(sums, to, a)
        store(sums, to + LANES, b)
        store(sums, to + 2 * LANES, c)
        store(sums, to + 3 * LANES, e)
        store(sums, to + 4 * LANES, f)
        store(sums, to + 5 * LANES, g)


@helper
def _soften(logits: Array, count: int, state: Array, kept: Array) -> None:
    """Turn logits into weights. `state` holds each lane's top logit and total weight so far."""
    peak = load(state, 0)
    before = peak
    for i in range(0, count * LANES, LANES):
        peak = larger(load(logits, i), peak)
    share = exp2(before - peak)
    total = share * load(state, LANES)
    for i in range(0, count * LANES, LANES):
        weight = exp2(load(logits, i) - peak)
        store(logits, i, weight)
        total += weight
    store(kept, 0, share)
    store(state, 0, peak)
    store(state, LANES, total)


@helper
def _attend(
    query: Array, keys: Array, values: Array, first: int, window: int, scale: float, out: Array
) -> None:
    """Attend with `TILES` tiles of one KV head's queries, from lane `first` on."""
    tokens, num_queries_per_kv, size = query.shape
    before = len(keys) - tokens
    lanes = min(TILES * LANES, tokens * num_queries_per_kv - first)
    tiles = np.zeros((TILES, size, LANES), np.float32)
    own = np.zeros((TILES, LANES), np.int64)
    state = np.zeros((TILES, 2, LANES), np.float32)
    kept = np.empty(LANES, np.float32)
    sums = np.zeros((TILES, values.shape[1], LANES), np.float32)
    logits = np.empty((KEYS, LANES), np.float32)
    ages = np.empty(LANES, np.float32)
    for lane in range(TILES * LANES):
        token, member = divmod(first + min(lane, lanes - 1), num_queries_per_kv)
        t, j = divmod(lane, LANES)
        own[t, j] = before + token
        state[t, 0, j] = NEVER / 2
        for d in range(size):
            tiles[t, d, j] = widen(query[token, member, d]) * np.float32(scale) * LOG2_E
    for start in range(max(own[0, 0] - window + 1, 0) // KEYS * KEYS, own[-1, -1] + 1, KEYS):
        block = keys[start : start + KEYS]
        held = values[start:]
        for t in range(-(-lanes // LANES)):
            count = min(own[t, -1] + 1 - start, KEYS)
            if count <= 0:
                continue
            tile = tiles[t]
            for i in range(0, count, ROWS):
                multiply_tile(ROWS, block, i, tile, logits, 0, None)
            if start + count > own[t, 0] + 1 or own[t, -1] - start >= window:
                for j in range(LANES):
                    ages[j] = own[t, j] - start
                for i in range(count):
                    age = load(ages, 0) - splat(i)
                    never = splat(NEVER)
                    logit = if_less(age, splat(window), load(logits, i * LANES), never)
                    store(logits, i * LANES, if_less(age, splat(0), never, logit))
            _soften(logits, count, state[t], kept)
            _add_values(logits, held, count, kept, sums[t])
    for lane in range(lanes):
        token, member = divmod(first + lane, num_queries_per_kv)
        t, j = divmod(lane, LANES)
        share = np.float32(1) / state[t, 1, j]
        for d in range(size):
            out[token, member, d] = sums[t, d, j] * share


@kernel
def attend(
    query: Array,  # [tokens, kv_heads, num_queries_per_kv, size]: the last of `length`
    cache: Array,  # [pages, kv_heads, page_size, 2 * size]
    pages: Array,
    length: int,
    window: int,
    scale: float,
    out: Array,  # like `query`, in float32
) -> None:
    tokens, heads, num_queries_per_kv, size = query.shape
    page_size = cache.shape[2]
    oldest = max(length - tokens - window + 1, 0)
    skipped = oldest // KEYS * KEYS
    keys = np.empty((heads, length - skipped, size), np.float32)
    values = np.empty((heads, length - skipped, -(-size // ROWS) * ROWS), np.float32)
    for n in numba.prange(length - skipped):
        page, slot = divmod(max(np.int64(n) + skipped, oldest), page_size)  # older pages are gone
        for head in range(heads):
            entry = cache[pages[page], head, slot]
            key = keys[head, n]
            value = values[head, n]
            for d in range(size):
                key[d] = widen(entry[d])
                value[d] = widen(entry[size + d])
            for d in range(size, len(value)):
                value[d] = 0
    blocks = -(-tokens * num_queries_per_kv // (TILES * LANES))
    for task in numba.prange(heads * blocks):
        head = np.int64(task) // blocks
        turn = np.int64(task) % blocks
        block = blocks - 1 - turn // 2 if turn % 2 else turn // 2  # cheap and dear in turn
        first = block * TILES * LANES
        _attend(query[:, head], keys[head], values[head], first, window, scale, out[:, head])
