"""Copies a request's metadata between its side blocks and flat arrays, on a CPU.

`cache.kept` describes the layout. `pool` is the whole pool, as the type of the items in question.
`pages` holds `num_pages` for each cache group.
"""

import numpy as np

from vllm_kvevict.cache import kept
from vllm_kvevict.cache.cached_layers import CachedLayers
from vllm_kvevict.kernels.numba.support import Array, SidePool, helper, page_layout, prefetch

Part = tuple[int, int]
"""A part's offset in each head's bytes, and the items that each head holds of it."""


def side_pool(layers: CachedLayers) -> SidePool:
    cache = layers.cache
    origins = cache.origins.numpy().ravel()
    groups = layers.cache_groups.numpy()
    return origins, groups, page_layout(cache), cache.unit_bytes, cache.slot_bytes


@helper
def locate(side: SidePool, pages: Array, num_pages: int, head: int, offset: int) -> int:
    """Return which byte of the pool is at this offset in a head's side slots."""
    origins, cache_groups, layout, unit_bytes, slot_bytes = side
    kv_heads, page_size, page_stride, slot_stride = layout
    slot, within = divmod(offset, slot_bytes)
    page = np.int64(pages[cache_groups[head // kv_heads] * num_pages + slot // page_size])
    row = origins[head] + page * page_stride + slot % page_size * slot_stride
    return int(row * unit_bytes + within)


@helper
def read_header(
    words: Array, side: SidePool, pages: Array, num_pages: int, head: int
) -> tuple[int, int]:
    """Return where a head's listed entries begin, and their count."""
    header = words[locate(side, pages, num_pages, head, np.int64(0)) // 8]
    return header & 0xFFFFFFFF, header >> 32


@helper
def _next_run(
    side: SidePool, pages: Array, num_pages: int, part: Part, item: int, item_bytes: int
) -> tuple[int, int]:
    """Return an item's index in the pool, and how many items follow each other from there."""
    part_offset, per_head = part
    slot_bytes = side[4]
    head, index = divmod(item, per_head)
    offset = part_offset + index * item_bytes
    count = min(per_head - index, (slot_bytes - offset % slot_bytes) // item_bytes)
    return locate(side, pages, num_pages, head, offset) // item_bytes, count


@helper
def read(
    pool: Array, side: SidePool, pages: Array, num_pages: int, part: Part, first: int, items: Array
) -> None:
    """Fill `items` from a part of the metadata, from its item `first` on."""
    done = 0
    while done < len(items):
        start, count = _next_run(side, pages, num_pages, part, first + done, items.itemsize)
        stored = pool[start:]
        own = items[done : done + count]
        for i in range(len(own)):
            own[i] = stored[i]
        done += count


@helper
def fetch(
    pool: Array, side: SidePool, pages: Array, num_pages: int, part: Part, first: int, total: int
) -> None:
    """Begin to load the items that `read` would."""
    done = 0
    while done < total:
        start, count = _next_run(side, pages, num_pages, part, first + done, pool.itemsize)
        for i in range(0, min(count, total - done), 64 // pool.itemsize):
            prefetch(pool, start + i)
        done += count


@helper
def write(
    pool: Array, side: SidePool, pages: Array, num_pages: int, part: Part, first: int, items: Array
) -> None:
    """Store `items` in a part of the metadata, from its item `first` on."""
    done = 0
    while done < len(items):
        start, count = _next_run(side, pages, num_pages, part, first + done, items.itemsize)
        stored = pool[start:]
        own = items[done : done + count]
        for i in range(len(own)):
            stored[i] = own[i]
        done += count


@helper
def entries_part(num_listed: int) -> tuple[int, int]:
    return kept.HEADER_BYTES, num_listed


@helper
def memory_part(num_listed: int, num_remembered: int) -> tuple[int, int]:
    return kept.HEADER_BYTES + kept.ENTRY_BYTES * num_listed, num_remembered
