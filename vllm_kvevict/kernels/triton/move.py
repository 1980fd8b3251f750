"""Compacts survivors on a GPU. It copies rows as they are, so it serves every entry format."""

import triton
import triton.language as tl

from vllm_kvevict.cache import kept
from vllm_kvevict.kernels import columns as c
from vllm_kvevict.kernels.triton.support import (
    entry_address,
    header_address,
    kernel,
    row_of,
    store_memory,
    sum_column,
    this_segment,
)


@triton.jit
def _fates(
    table, task, head, segment, n, length, rows, ranks, page_index,
    origins, cache_groups, kv_heads, page_size, page_stride, slot_stride,
):  # fmt: skip
    """Return for entries `n`: the row, whether it survives, whether it moves, and its hole.

    The hole is the row that its slot has after the eviction, if that is then vacant, or else -1.
    """
    row = tl.load(rows + n, n < length, 0)
    survives = tl.load(ranks + n, n < length, 0) == c.SURVIVES
    if tl.load(task + c.KEEPS_SLOTS) != 0:
        growth = tl.load(task + c.CAPACITY) - tl.load(task + c.NUM_KEPT)
        after = tl.where(n < tl.load(segment + c.NUM_OLD) + growth, row, -1)
    else:
        origin = tl.load(origins + head)
        index = tl.load(page_index + (row - origin) // page_stride, n < length, 0)
        slot = index * page_size + ((row - origin) % page_stride // slot_stride).to(tl.int32)
        is_kept = (n < length) & (slot < tl.load(task + c.CAPACITY))
        pages = table + tl.load(task + c.TARGET_PAGES)
        pages += tl.load(cache_groups + head // kv_heads) * tl.load(task + c.NUM_TARGET_PAGES)
        after = row_of(pages, origin, slot, is_kept, page_size, page_stride, slot_stride)
        after = tl.where(is_kept, after, -1)
    stays = survives & (after == row)
    return row, survives, survives & ~stays, tl.where(stays, -1, after)


@triton.jit
def count_moves(
    table, task, head, segment, length, rows, ranks, page_index,
    origins, cache_groups, kv_heads, page_size, page_stride, slot_stride, BLOCK: tl.constexpr,
):  # fmt: skip
    """Count a segment's survivors, holes and movers, so that later segments know their offsets."""
    num_survivors = 0
    num_holes = 0
    num_movers = 0
    for at in range(0, length, BLOCK):
        _, survives, moves, hole = _fates(
            table, task, head, segment, at + tl.arange(0, BLOCK), length, rows, ranks, page_index,
            origins, cache_groups, kv_heads, page_size, page_stride, slot_stride,
        )  # fmt: skip
        num_survivors += tl.sum(survives.to(tl.int32), 0)
        num_holes += tl.sum((hole >= 0).to(tl.int32), 0)
        num_movers += tl.sum(moves.to(tl.int32), 0)
    tl.store(segment + c.NUM_SURVIVORS, num_survivors)
    tl.store(segment + c.NUM_HOLES, num_holes)
    tl.store(segment + c.NUM_MOVERS, num_movers)


@kernel
def list_holes(
    table, segments, rows, ranks, holes, page_index,
    origins, cache_groups, num_heads, kv_heads, page_size, page_stride, slot_stride,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """List the segment's holes, after those of its task's earlier segments."""
    task, head, segment, start, length = this_segment(table, segments, num_heads)
    if tl.load(task + c.EVICTS) == 0:
        return
    holes += tl.load(task + c.FIRST_ENTRY) + sum_column(segment, c.NUM_HOLES, -head, 0 * head)
    for at in range(0, length, BLOCK):
        _, _, _, hole = _fates(
            table, task, head, segment, at + tl.arange(0, BLOCK), length, rows + start,
            ranks + start, page_index,
            origins, cache_groups, kv_heads, page_size, page_stride, slot_stride,
        )  # fmt: skip
        is_hole = (hole >= 0).to(tl.int32)
        tl.store(holes + tl.cumsum(is_hole, 0) - 1, hole, hole >= 0)
        holes += tl.sum(is_hole, 0)


@kernel
def move(
    table, segments, rows, ranks, holes, positions, memory, page_index,
    origins, cache_groups, num_heads, kv_heads, page_size, page_stride, slot_stride,
    data, unit_bytes, slot_bytes, UNIT: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Copy the segment's movers into the next holes, and write its survivors' metadata."""
    pool = (
        data, origins, cache_groups, kv_heads, page_size, page_stride, slot_stride,
        unit_bytes, slot_bytes,
    )  # fmt: skip
    task, head, segment, start, length = this_segment(table, segments, num_heads)
    num_implicit = tl.load(task + c.NUM_IMPLICIT)
    if tl.load(task + c.EVICTS) == 0:  # every entry stays
        first_stored = start - tl.load(task + c.FIRST_ENTRY) - (head + 1) * num_implicit
        for at in range(0, length, BLOCK):
            n = at + tl.arange(0, BLOCK)
            is_stored = (n >= num_implicit) & (n < length)
            store_memory(pool, table, task, first_stored + n, memory + start + n, is_stored)
        return
    holes += tl.load(task + c.FIRST_ENTRY) + sum_column(segment, c.NUM_MOVERS, -head, 0 * head)
    metadata = table + tl.load(task + c.METADATA_PAGES)
    num_metadata_pages = tl.load(task + c.NUM_METADATA_PAGES)
    first_listed = sum_column(segment, c.NUM_SURVIVORS, -head, 0 * head) - head * num_implicit
    header = header_address(pool, metadata, num_metadata_pages, head)
    tl.store(header, first_listed)
    tl.store(header + 1, tl.load(segment + c.NUM_SURVIVORS) - num_implicit)
    num_written = first_listed - num_implicit
    mean_listed = tl.load(task + c.NEW_NUM_LISTED)
    for at in range(0, length, BLOCK):
        n = at + tl.arange(0, BLOCK)
        row, survives, moves, _ = _fates(
            table, task, head, segment, n, length, rows + start, ranks + start, page_index,
            origins, cache_groups, kv_heads, page_size, page_stride, slot_stride,
        )  # fmt: skip
        target = tl.load(holes + tl.cumsum(moves.to(tl.int32), 0) - 1, moves, 0)
        i = num_written + tl.cumsum(survives.to(tl.int32), 0) - 1
        is_listed = survives & (n >= num_implicit)
        listed = tl.where(moves, target, row) << kept.POSITION_BITS
        listed |= tl.load(positions + start + n, is_listed, 0)
        address = entry_address(pool, metadata, num_metadata_pages, i, mean_listed, is_listed)
        tl.store(address, listed, is_listed)
        store_memory(pool, table, task, i, memory + start + n, is_listed)
        num_movers = tl.sum(moves.to(tl.int32), 0)
        for first in range(0, WIDTH * tl.minimum(num_movers, 1), 64):
            w = first + tl.arange(0, 64)[None, :]
            mask = moves[:, None] & (w < WIDTH)
            entry = tl.load(data + row[:, None] * UNIT + w, mask)
            tl.store(data + target[:, None] * UNIT + w, entry, mask)
        holes += num_movers
        num_written += tl.sum(survives.to(tl.int32), 0)
