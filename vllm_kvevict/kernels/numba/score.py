"""Lists and scores segments on a CPU. `kernels.ragged` describes their layout."""

import numba
import numpy as np

from vllm_kvevict.cache import kept
from vllm_kvevict.kernels import columns as c
from vllm_kvevict.kernels.numba import metadata, readahead, snapkv
from vllm_kvevict.kernels.numba.simd import copy_floats
from vllm_kvevict.kernels.numba.support import (
    Array,
    PageLayout,
    SidePool,
    helper,
    kernel,
    prefetch,
)
from vllm_kvevict.kernels.numba.votes import add_votes, project


@helper
def _list_own_slots(
    pages: Array, origin: int, layout: PageLayout, first_slot: int, rows: Array
) -> None:
    """Fill `rows` with those of a head's own slots, from `first_slot` on."""
    _, page_size, page_stride, slot_stride = layout
    for i in range(len(rows)):
        page, offset = divmod(first_slot + i, page_size)
        rows[i] = origin + pages[page] * page_stride + offset * slot_stride


@helper
def _list_segment(
    table: Array,
    index: int,
    segments: Array,
    positions: Array,
    rows: Array,
    memory: Array,
    page_index: Array,
    words: Array,
    floats: Array,
    side: SidePool,
) -> None:
    origins, cache_groups, layout, _, _ = side
    task = table[index // len(origins) * c.TASK_WIDTH :]
    head = index % len(origins)
    side_pages = table[task[c.METADATA_PAGES] :]
    num_side_pages = task[c.NUM_METADATA_PAGES]
    num_added = task[c.END] - task[c.LAST_EVICTION]
    mean_listed = task[c.OLD_NUM_LISTED]
    first_listed = head * mean_listed
    num_listed = mean_listed
    if task[c.OLD_UNEVEN]:
        first_listed, num_listed = metadata.read_header(
            words, side, side_pages, num_side_pages, head
        )
    num_implicit = task[c.NUM_KEPT] - mean_listed
    start = task[c.FIRST_ENTRY] + first_listed + head * (num_implicit + num_added)
    added = start + num_implicit + num_listed
    segments[index, c.START] = start
    segments[index, c.LENGTH] = added + num_added - start
    segments[index, c.NUM_OLD] = added - start

    pages = table[task[c.PAGES] + cache_groups[head // layout[0]] * task[c.NUM_PAGES] :]
    for i in range(task[c.NUM_PAGES]):
        page_index[pages[i]] = i
    _list_own_slots(pages, origins[head], layout, np.int64(0), rows[start : start + num_implicit])
    _list_own_slots(pages, origins[head], layout, task[c.NUM_KEPT], rows[added : added + num_added])
    listed = rows[start + num_implicit : added]
    part = metadata.entries_part(mean_listed)
    metadata.read(words, side, side_pages, num_side_pages, part, first_listed, listed)
    for i in range(num_implicit):
        positions[start + i] = i
    for i in range(num_listed):
        positions[start + num_implicit + i] = listed[i] & kept.MAX_POSITION
        listed[i] >>= kept.POSITION_BITS
    for i in range(num_added):
        positions[added + i] = task[c.LAST_EVICTION] + i

    for i in range(start, added + num_added):
        memory[i] = 0
    if task[c.OLD_NUM_REMEMBERED]:
        num_newer = task[c.OLD_NUM_REMEMBERED] - mean_listed
        stored = memory[start + task[c.NUM_IMPLICIT] :][: num_listed + num_newer]
        part = metadata.memory_part(mean_listed, task[c.OLD_NUM_REMEMBERED])
        first = first_listed + head * num_newer
        metadata.read(floats, side, side_pages, num_side_pages, part, first, stored)


@kernel
def list_entries(
    table: Array,
    segments: Array,
    positions: Array,
    rows: Array,
    memory: Array,
    page_index: Array,
    words: Array,
    floats: Array,
    origins: Array,
    cache_groups: Array,
    layout: PageLayout,
    unit_bytes: int,
    slot_bytes: int,
) -> None:
    """Fill in each segment's bounds, and its entries' positions, rows and memory."""
    for segment in numba.prange(len(segments)):
        side = (origins, cache_groups, layout, unit_bytes, slot_bytes)
        _list_segment(
            table,
            np.int64(segment),
            segments,
            positions,
            rows,
            memory,
            page_index,
            words,
            floats,
            side,
        )


@helper
def _window(
    table: Array,
    task: Array,
    queries: Array,  # `QueryBuffers.flat`
    query_layout: tuple[int, int, int, int, int],
    origin: int,
    cache_group: int,
    layout: PageLayout,
) -> Array:
    """Return one KV head's queries, `[queries, num_queries_per_kv, head_size]`."""
    num_queries_per_kv, head_size, per_slot, slots_per_query, unit = query_layout
    _, page_size, page_stride, slot_stride = layout
    pages = table[task[c.BUFFER_PAGES] + cache_group * task[c.NUM_BUFFER_PAGES] :]
    starts = np.empty((task[c.NUM_QUERIES], num_queries_per_kv), np.int64)
    for q in range(len(starts)):
        place = (task[c.END] - len(starts) + q) % task[c.BUFFER_SIZE]
        for slot in range(slots_per_query):
            page, offset = divmod(place * slots_per_query + slot, page_size)
            row = origin + pages[page] * page_stride + offset * slot_stride
            for i in range(min(per_slot, num_queries_per_kv - slot * per_slot)):
                starts[q, slot * per_slot + i] = row * unit + i * head_size
                for d in range(0, head_size, 16):
                    prefetch(queries, row * unit + i * head_size + d)
    window = np.empty((len(starts), num_queries_per_kv, head_size), np.float32)
    for q in range(len(starts)):
        for g in range(num_queries_per_kv):
            copy_floats(
                queries, starts[q, g], window, (q * num_queries_per_kv + g) * head_size, head_size
            )
    return window


@helper
def _num_visible(positions: Array, end: int, num_queries: int) -> Array:
    """Count the entries that each of the queries before `end` sees."""
    counts = np.empty(num_queries, np.int64)
    count = len(positions)
    for age in range(num_queries):
        while count and positions[count - 1] >= end - age:
            count -= 1
        counts[num_queries - 1 - age] = count
    return counts


@helper
def _zeros(length: int, reads_ahead: bool) -> tuple[Array, Array, Array]:
    """Return arrays for a segment's attention, and for what only `readahead` needs."""
    more = np.zeros((2, length * reads_ahead), np.float32)
    return np.zeros(length, np.float32), more[0], more[1]


@kernel
def score(
    table: Array,
    segments: Array,
    positions: Array,
    rows: Array,
    scores: Array,
    memory: Array,
    norms: Array,
    data: Array,
    queries: Array,
    query_layout: tuple[int, int, int, int, int],
    origins: Array,
    cache_groups: Array,
    layout: PageLayout,
    scales: Array,
    metric: Array,
    all_recorded: Array,
    unwritten: float,
) -> None:
    """Compute each segment's attention, and from it the scores of its task's scorer."""
    kv_heads = layout[0]
    head_size = query_layout[1]
    num_heads = len(origins)
    for segment in numba.prange(len(segments)):
        task = table[np.int64(segment) // num_heads * c.TASK_WIDTH :]
        head = np.int64(segment) % num_heads
        layer = head // kv_heads
        start = segments[segment, c.START]
        end = start + segments[segment, c.LENGTH]
        group = cache_groups[layer]
        window = _window(table, task, queries, query_layout, origins[head], group, layout)
        for q in range(len(window)):
            if window[q, 0, 0] == unwritten:
                all_recorded[0] = 0
        num_visible = _num_visible(positions[start:end], task[c.END], task[c.NUM_QUERIES])
        reads_ahead = task[c.SCORER] == c.READAHEAD
        total, largest, value_norms = _zeros(end - start, reads_ahead)
        own = rows[start:end]
        num_fetched = head_size * (1 + reads_ahead)
        add_votes(data, own, num_fetched, window, scales[layer], num_visible, total, largest)
        if reads_ahead:
            project(data, own, metric[head], value_norms)
            norms[segment] = readahead.score(
                task, positions[start:end], total, largest, value_norms, scores[start:end]
            )
        else:
            snapkv.score(task, total, scores[start:end])

    # `readahead` divides by the layer's mean value norm, which is known only now.
    for segment in numba.prange(len(segments)):
        task = table[np.int64(segment) // num_heads * c.TASK_WIDTH :]
        if task[c.SCORER] == c.READAHEAD:
            first = np.int64(segment) // kv_heads * kv_heads
            mean_norm = readahead.mean_norm(segments[first:], norms[first:], kv_heads)
            start = segments[segment, c.START]
            end = start + segments[segment, c.LENGTH]
            own_scores = scores[start:end]
            readahead.finish(task, mean_norm, positions[start:end], own_scores, memory[start:end])
