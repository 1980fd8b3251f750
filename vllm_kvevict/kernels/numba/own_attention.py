"""Implements `OwnAttention` on a CPU, from the parts of `attention`.

Heads differ much in length here, so threads get equal numbers of entries, and not of parts.
"""

import functools
from collections.abc import Callable

import numba
import numpy as np
import torch
from torch import Tensor

from vllm_kvevict.cache import kept
from vllm_kvevict.cache.cached_layers import CachedLayers
from vllm_kvevict.kernels import columns as c
from vllm_kvevict.kernels.base import AttentionSizes, OwnAttention
from vllm_kvevict.kernels.numba import metadata, recall
from vllm_kvevict.kernels.numba.attention import (
    LOG2_E,
    NEVER,
    PART_SIZE,
    PREFETCH_AHEAD,
    attend_part,
    join_parts,
    part_width,
    split_into_parts,
)
from vllm_kvevict.kernels.numba.support import (
    Array,
    PageLayout,
    SidePool,
    array,
    helper,
    kernel,
    prefetch,
    widen,
    write,
)


@helper
def _read_headers(
    tokens: Array, side_tables: Array, layer: int, words: Array, side: SidePool
) -> Array:
    """Return `[3, sequences]`: each one's first listed entry, their count, and its length."""
    kv_heads = side[2][0]
    num_pages = side_tables.shape[2]
    places = np.empty(len(tokens) * kv_heads, np.int64)
    for s in range(len(places)):
        pages = side_tables[tokens[s // kv_heads, c.TOKEN_REQ_INDEX]].reshape(-1)
        head = layer * kv_heads + s % kv_heads
        places[s] = metadata.locate(side, pages, num_pages, head, np.int64(0)) // 8
        prefetch(words, places[s])
    headers = np.empty((3, len(places)), np.int64)
    for s in range(len(places)):
        token = tokens[s // kv_heads]
        headers[0, s] = words[places[s]] & 0xFFFFFFFF
        headers[1, s] = 0 if token[c.TOKEN_NUM_SKETCHES] else words[places[s]] >> 32
        headers[2, s] = token[c.TOKEN_NUM_IMPLICIT] + headers[1, s] + token[c.TOKEN_NUM_ADDED]
    return headers


@helper
def _list_slots(
    pages: Array, origin: int, layout: PageLayout, first_slot: int, rows: Array
) -> None:
    _, page_size, page_stride, slot_stride = layout
    column, offset = divmod(first_slot, page_size)
    for i in range(len(rows)):
        rows[i] = origin + np.int64(pages[column]) * page_stride + offset * slot_stride
        offset += 1
        if offset == page_size:
            column += 1
            offset = 0


@helper
def _fetch_lists(
    tokens: Array,
    headers: Array,
    sequences: Array,
    side_tables: Array,
    words: Array,
    side: SidePool,
) -> None:
    """Begin to load the start of each sequence's list, so that they arrive together."""
    kv_heads = side[2][0]
    if not len(sequences):
        return
    for s in range(sequences[0], sequences[-1] + 1):
        token = tokens[s // kv_heads]
        pages = side_tables[token[c.TOKEN_REQ_INDEX]].reshape(-1)
        part = metadata.entries_part(token[c.TOKEN_CAPACITY] - token[c.TOKEN_NUM_IMPLICIT])
        count = min(headers[1, s], 2 * PART_SIZE)
        metadata.fetch(words, side, pages, side_tables.shape[2], part, headers[0, s], count)


@helper
def _list_entries(
    tokens: Array,
    headers: Array,
    entry_starts: Array,
    begin: int,
    end: int,
    tables: Array,
    side_tables: Array,
    layer: int,
    words: Array,
    side: SidePool,
    unit: int,
) -> Array:
    """List entries `[begin, end)` of all the sequences, as `listed_attention` takes them."""
    origins, _, layout, _, _ = side
    kv_heads = layout[0]
    starts = np.zeros(end - begin + PREFETCH_AHEAD + 1, np.int64)
    for s in range(headers.shape[1]):
        low = max(begin - entry_starts[s], 0)
        high = min(end, entry_starts[s + 1]) - entry_starts[s]
        if low >= high:
            continue
        token = tokens[s // kv_heads]
        pages = tables[token[c.TOKEN_TO_REQ]]
        origin = origins[layer * kv_heads + s % kv_heads]
        num_implicit = token[c.TOKEN_NUM_IMPLICIT]
        num_kept = num_implicit + headers[1, s]
        listed_from = min(max(num_implicit, low), high)
        added_from = min(max(num_kept, low), high)
        own = starts[entry_starts[s] + low - begin :]
        _list_slots(pages, origin, layout, low, own[: listed_from - low])
        listed = own[listed_from - low : added_from - low]
        side_pages = side_tables[token[c.TOKEN_REQ_INDEX]].reshape(-1)
        part = metadata.entries_part(token[c.TOKEN_CAPACITY] - num_implicit)
        first = headers[0, s] + listed_from - num_implicit
        metadata.read(words, side, side_pages, side_tables.shape[2], part, first, listed)
        for i in range(len(listed)):
            listed[i] >>= kept.POSITION_BITS
        first_slot = token[c.TOKEN_CAPACITY] + added_from - num_kept
        _list_slots(pages, origin, layout, first_slot, own[added_from - low : high - low])
    for i in range(len(starts)):
        starts[i] *= unit
    return starts


@helper
def _share_out(entry_starts: Array, part_starts: Array, num_threads: int) -> tuple[Array, Array]:
    """Return where each part's entries begin, and which part each thread begins with."""
    firsts = np.empty(part_starts[-1] + 1, np.int64)
    for s in range(len(part_starts) - 1):
        for p in range(part_starts[s], part_starts[s + 1]):
            firsts[p] = entry_starts[s] + (p - part_starts[s]) * PART_SIZE
    firsts[-1] = entry_starts[-1]
    bounds = np.empty(num_threads + 1, np.int64)
    p = 0
    for thread in range(num_threads + 1):
        wanted = entry_starts[-1] * thread // num_threads
        while p < len(firsts) - 1 and firsts[p] + firsts[p + 1] < 2 * wanted:
            p += 1
        bounds[thread] = p
    return firsts, bounds


@helper
def _log_totals(parts: Array, part_starts: Array, num_queries_per_kv: int, size: int) -> Array:
    """Return each sequence's and query head's log-sum-exp, to base 2."""
    logs = np.full((len(part_starts) - 1, num_queries_per_kv), NEVER, np.float32)
    for s in range(len(logs)):
        for g in range(num_queries_per_kv):
            for p in range(part_starts[s], part_starts[s + 1]):
                own = parts[p, g, size] + np.log2(parts[p, g, size + 1])
                logs[s, g] = own if p == part_starts[s] else np.logaddexp2(logs[s, g], own)
    return logs


@functools.cache
def _attention(num_queries_per_kv: int, size: int) -> Callable[..., tuple[Array, Array, Array]]:
    """Return the kernel for these sizes, which it compiles in as constants."""
    width = part_width(num_queries_per_kv, size)

    def attend(
        query: Array,  # [tokens of the step, heads, size]
        scale: float,
        layer: int,
        tables: Array,
        tokens: Array,
        side_tables: Array,
        data: Array,
        words: Array,
        origins: Array,
        cache_groups: Array,
        layout: PageLayout,
        unit_bytes: int,
        slot_bytes: int,
        num_threads: int,
    ) -> tuple[Array, Array, Array]:
        kv_heads = layout[0]
        unit = unit_bytes // data.itemsize
        whole_side = (origins, cache_groups, layout, unit_bytes, slot_bytes)
        headers = _read_headers(tokens, side_tables, layer, words, whole_side)
        entry_starts, part_starts, sequence_of = split_into_parts(headers[2])
        firsts, bounds = _share_out(entry_starts, part_starts, num_threads)
        parts = np.empty((len(sequence_of), num_queries_per_kv + 2, width), np.float32)
        for thread in numba.prange(num_threads):
            side = (origins, cache_groups, layout, unit_bytes, slot_bytes)
            begin = firsts[bounds[thread]]
            end = firsts[bounds[thread + 1]]
            sequences = sequence_of[bounds[thread] : bounds[thread + 1]]
            _fetch_lists(tokens, headers, sequences, side_tables, words, side)
            starts = _list_entries(
                tokens,
                headers,
                entry_starts,
                begin,
                end,
                tables,
                side_tables,
                layer,
                words,
                side,
                unit,
            )
            scaled = np.empty((num_queries_per_kv, size), np.float32)
            for p in range(bounds[thread], bounds[thread + 1]):
                index, kv_head = divmod(sequence_of[p], kv_heads)
                for g in range(num_queries_per_kv):
                    own = query[tokens[index, c.TOKEN], kv_head * num_queries_per_kv + g]
                    for d in range(size):
                        scaled[g, d] = widen(own[d]) * np.float32(scale) * LOG2_E
                count = firsts[p + 1] - firsts[p]
                listed = starts[firsts[p] - begin :]
                attend_part(scaled, data, listed, count, num_queries_per_kv, size, parts[p])
        out = np.empty((len(tokens) * kv_heads, num_queries_per_kv, size), np.float32)
        join_parts(parts, part_starts, out)
        return out, parts, part_starts

    return kernel(attend)


class NumbaOwnAttention(OwnAttention):
    def __init__(self, layers: CachedLayers, sizes: AttentionSizes) -> None:
        """Convert all that is constant. Between layers caches are cold, so each call counts."""
        super().__init__(layers, sizes)
        cache = layers.cache
        self._attend = _attention(layers.num_queries_per_kv, cache.head_size)
        side_tables = self.metadata.data.numpy()
        self._side = metadata.side_pool(layers)
        self._for_entries = (side_tables, array(cache.flat), cache.flat_as(torch.int64).numpy())
        self._for_sketches = (
            side_tables,
            self.host_pages.data.numpy(),
            cache.flat_as(torch.int32).numpy(),
            cache.flat_as(torch.float32).numpy(),
        )
        self.expect(np.empty((0, c.TOKEN_WIDTH), np.int64))

    def expect(self, tokens: np.ndarray) -> None:
        self.metadata.flush()
        self.host_pages.flush()
        self._tokens = np.ascontiguousarray(tokens)
        self._chosen = self._tokens[:, c.TOKEN]
        self._pool = (*self._side, torch.get_num_threads())
        self._host = None
        if self.layers.host and tokens[:, c.TOKEN_NUM_SKETCHES].any():
            self._host = array(self.layers.host.data.flatten(1, 2))

    def reset(self) -> None:
        self._tokens = self._tokens[:0]

    def attend(self, layer: int, table: Tensor, query: Tensor, scale: float, out: Tensor) -> None:
        if not len(self._tokens):
            return
        queries = np.ascontiguousarray(array(query))
        tables = np.ascontiguousarray(table.numpy())
        step = (queries, scale, layer)
        found, *parts = self._attend(*step, tables, self._tokens, *self._for_entries, *self._pool)
        if self._host is not None:
            logs = _log_totals(*parts, *found.shape[1:])
            recall.add_sketches(
                *step, self._tokens, logs, found, self._host, *self._for_sketches, *self._pool
            )
        write(out, slice(None) if len(self._chosen) == len(queries) else self._chosen, found)
