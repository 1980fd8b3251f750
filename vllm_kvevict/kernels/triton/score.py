"""Lists and scores segments on a GPU. `kernels.ragged` describes their layout."""

import triton
import triton.language as tl

from vllm_kvevict.cache import kept
from vllm_kvevict.kernels import columns as c
from vllm_kvevict.kernels.triton import readahead, snapkv
from vllm_kvevict.kernels.triton.record import place_of_channel
from vllm_kvevict.kernels.triton.support import (
    entry_address,
    header_address,
    kernel,
    load,
    load_memory,
    row_of,
    soft_cap,
    this_segment,
    times_matrix,
)


@kernel
def list_entries(
    table, segments, positions, rows, memory, page_index,
    origins, cache_groups, num_heads, kv_heads, page_size, page_stride, slot_stride,
    data, unit_bytes, slot_bytes, BLOCK: tl.constexpr,
):  # fmt: skip
    """Fill in the segment's bounds, and its entries' positions, rows and memory."""
    pool = (
        data, origins, cache_groups, kv_heads, page_size, page_stride, slot_stride,
        unit_bytes, slot_bytes,
    )  # fmt: skip
    index = tl.program_id(0).to(tl.int64)
    task = table + index // num_heads * c.TASK_WIDTH
    head = index % num_heads
    num_kept = tl.load(task + c.NUM_KEPT)
    last_eviction = tl.load(task + c.LAST_EVICTION)
    num_added = tl.load(task + c.END) - last_eviction
    metadata = table + tl.load(task + c.METADATA_PAGES)
    num_metadata_pages = tl.load(task + c.NUM_METADATA_PAGES)
    mean_listed = tl.load(task + c.OLD_NUM_LISTED)
    first_listed = head * mean_listed
    num_listed = mean_listed
    if tl.load(task + c.OLD_UNEVEN) != 0:
        header = header_address(pool, metadata, num_metadata_pages, head)
        first_listed = tl.load(header).to(tl.int64)
        num_listed = tl.load(header + 1).to(tl.int64)
    num_implicit = num_kept - mean_listed
    num_old = num_implicit + num_listed
    start = tl.load(task + c.FIRST_ENTRY) + first_listed + head * (num_implicit + num_added)
    segment = segments + index * c.SEGMENT_WIDTH
    tl.store(segment + c.START, start)
    tl.store(segment + c.LENGTH, num_old + num_added)
    tl.store(segment + c.NUM_OLD, num_old)

    num_pages = tl.load(task + c.NUM_PAGES)
    pages = table + tl.load(task + c.PAGES) + tl.load(cache_groups + head // kv_heads) * num_pages
    for at in range(0, num_pages.to(tl.int32), BLOCK):
        i = at + tl.arange(0, BLOCK)
        tl.store(page_index + tl.load(pages + i, i < num_pages, 0), i, i < num_pages)

    origin = tl.load(origins + head)
    mean_remembered = tl.load(task + c.OLD_NUM_REMEMBERED)
    num_newer = mean_remembered - mean_listed
    num_remembered = tl.where(mean_remembered > 0, num_listed + num_newer, 0)
    for at in range(0, (num_old + num_added).to(tl.int32), BLOCK):
        i = at + tl.arange(0, BLOCK)
        mask = i < num_old + num_added
        is_listed = (i >= num_implicit) & (i < num_old)
        listed = first_listed + i - num_implicit
        address = entry_address(pool, metadata, num_metadata_pages, listed, mean_listed, is_listed)
        entry = tl.load(address, is_listed, 0)
        position = tl.where(i < num_old, i, last_eviction + i - num_old)
        position = tl.where(is_listed, entry & kept.MAX_POSITION, position)
        tl.store(positions + start + i, position, mask)
        slot = tl.where(i < num_old, i, num_kept + i - num_old).to(tl.int32)
        row = row_of(pages, origin, slot, mask & ~is_listed, page_size, page_stride, slot_stride)
        tl.store(rows + start + i, tl.where(is_listed, entry >> kept.POSITION_BITS, row), mask)

        stored = i - tl.load(task + c.NUM_IMPLICIT)
        has_memory = (stored >= 0) & (stored < num_remembered)
        first_stored = first_listed + head * num_newer
        floats = load_memory(pool, table, task, first_stored + stored, has_memory)
        tl.store(memory + start + i, floats, mask)


@triton.jit
def _logits(
    data, rows, positions, n, length, query, scale, query_positions,
    UNIT: tl.constexpr, HEAD_SIZE: tl.constexpr, BLOCK_D: tl.constexpr, PRECISION: tl.constexpr,
    CODE: tl.constexpr, CAP: tl.constexpr,
):  # fmt: skip
    """Return the masked logits of a block of queries and entries `n`."""
    entries = data + tl.load(rows + n, n < length, 0) * UNIT
    d = tl.arange(0, BLOCK_D)[None, :]
    keys = load(entries, n < length, d, 0, HEAD_SIZE, CODE).to(query.dtype)
    position = tl.load(positions + n, n < length, 0x7FFFFFFF)
    visible = position[None, :] <= query_positions[:, None]
    logits = tl.dot(query, tl.trans(keys), input_precision=PRECISION) * scale
    return tl.where(visible, soft_cap(logits, CAP), -1e30)


@kernel
def read_cache(
    table, segments, positions, rows, votes, scores, norms, data, metric, queries, scales,
    all_recorded, unwritten, sinks, qkv_scales, basis,
    origins, cache_groups, num_heads, kv_heads, page_size, page_stride, slot_stride,
    num_queries_per_kv,
    QUERY_UNIT: tl.constexpr, PIECE_SIZE: tl.constexpr, PIECES_PER_SLOT: tl.constexpr,
    SLOTS_PER_QUERY: tl.constexpr, WIDEN: tl.constexpr,
    UNIT: tl.constexpr, HEAD_SIZE: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_Q: tl.constexpr,
    BLOCK_N: tl.constexpr, PRECISION: tl.constexpr, CODE: tl.constexpr, CAP: tl.constexpr,
):  # fmt: skip
    """Compute each entry's summed and largest attention, and for `readahead` its value's norm."""
    task, head, _, start, length = this_segment(table, segments, num_heads)
    positions += start
    rows += start
    votes += 2 * start
    buffer = table + tl.load(task + c.BUFFER_PAGES)
    buffer += tl.load(cache_groups + head // kv_heads) * tl.load(task + c.NUM_BUFFER_PAGES)
    origin = tl.load(origins + head)
    scale = tl.load(scales + head // kv_heads)
    if qkv_scales is not None:
        scale *= tl.load(qkv_scales + 3 * head) * tl.load(qkv_scales + 3 * head + 1)
    num_queries = tl.load(task + c.NUM_QUERIES).to(tl.int32)
    d = tl.arange(0, BLOCK_D)[None, :]
    for first in range(0, num_queries * num_queries_per_kv, BLOCK_Q):
        q = first + tl.arange(0, BLOCK_Q)
        mask = q < num_queries * num_queries_per_kv
        token = q // num_queries_per_kv
        query_head = q % num_queries_per_kv
        window_start = tl.load(task + c.END) - num_queries
        query_positions = tl.where(mask, window_start + token, -1).to(tl.int32)
        place = query_positions % tl.load(task + c.BUFFER_SIZE).to(tl.int32)
        slot, offset = place_of_channel(
            query_head[:, None], d, HEAD_SIZE, PIECE_SIZE, PIECES_PER_SLOT
        )
        slot += place[:, None] * SLOTS_PER_QUERY
        in_buffer = mask[:, None] & (slot < (place[:, None] + 1) * SLOTS_PER_QUERY)
        row = row_of(buffer, origin, slot, in_buffer, page_size, page_stride, slot_stride)
        query = tl.load(queries + row * QUERY_UNIT + offset, mask[:, None] & (d < HEAD_SIZE), 0)
        is_marked = mask & (query_head == 0) & (head % kv_heads == 0)
        slot_0 = place * SLOTS_PER_QUERY
        row_0 = row_of(buffer, origin, slot_0, is_marked, page_size, page_stride, slot_stride)
        missed = tl.load(queries + row_0 * QUERY_UNIT, is_marked, 0).to(tl.float32) == unwritten
        tl.store(all_recorded + 0 * q, 0, missed)
        if basis is not None:
            query = times_matrix(query, basis, True, HEAD_SIZE, BLOCK_D)
        if WIDEN:
            query = query.to(tl.float32)

        # A first pass finds the softmax's denominator, and a second adds up the weights.
        peak = tl.full([BLOCK_Q], -1e29, tl.float32)
        total = tl.zeros([BLOCK_Q], tl.float32)
        if sinks is not None:
            peak = tl.load(sinks + head * num_queries_per_kv + query_head)
            total += 1
        for at in range(0, length, BLOCK_N):
            n = at + tl.arange(0, BLOCK_N)
            logits = _logits(
                data, rows, positions, n, length, query, scale, query_positions,
                UNIT, HEAD_SIZE, BLOCK_D, PRECISION, CODE, CAP,
            )  # fmt: skip
            higher = tl.maximum(peak, tl.max(logits, 1))
            total = total * tl.exp(peak - higher) + tl.sum(tl.exp(logits - higher[:, None]), 1)
            peak = higher
        share = 1 / tl.maximum(total, 1)  # which is only less if the query sees nothing
        for at in range(0, length, BLOCK_N):
            n = at + tl.arange(0, BLOCK_N)
            logits = _logits(
                data, rows, positions, n, length, query, scale, query_positions,
                UNIT, HEAD_SIZE, BLOCK_D, PRECISION, CODE, CAP,
            )  # fmt: skip
            weights = tl.exp(logits - peak[:, None]) * share[:, None]
            again = (n < length) & (first > 0)
            summed = tl.load(votes + 2 * n, again, 0) + tl.sum(weights, 0) / num_queries_per_kv
            largest = tl.maximum(tl.load(votes + 2 * n + 1, again, 0), tl.max(weights, 0))
            tl.debug_barrier()
            tl.store(votes + 2 * n, summed, n < length)
            tl.store(votes + 2 * n + 1, largest, n < length)
        tl.debug_barrier()

    if tl.load(task + c.SCORER) == c.READAHEAD:
        summed_norms = readahead.value_norms(
            data, rows, length, head, metric, qkv_scales, scores + start,
            UNIT, HEAD_SIZE, BLOCK_D, BLOCK_N, PRECISION, CODE,
        )  # fmt: skip
        tl.store(norms + tl.program_id(0), summed_norms)


@kernel
def score(
    table, segments, positions, votes, scores, norms, memory, num_heads, kv_heads,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """Turn what `read_cache` found into the scores of the task's scorer."""
    task, head, segment, start, length = this_segment(table, segments, num_heads)
    if tl.load(task + c.SCORER) == c.READAHEAD:
        factor = readahead.inverse_mean_norm(segment, norms, head % kv_heads, kv_heads)
        readahead.score(
            task, positions + start, votes + 2 * start, scores + start, memory + start, length,
            factor, BLOCK,
        )  # fmt: skip
    else:
        snapkv.score(task, votes + 2 * start, scores + start, length, BLOCK)
