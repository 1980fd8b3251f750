"""Records queries on a CPU. `cache.query_buffer` describes their buffers."""

import numpy as np

from vllm_kvevict.cache.query_buffer import NOWHERE
from vllm_kvevict.kernels.numba.simd import copy_floats
from vllm_kvevict.kernels.numba.support import Array, PageLayout, helper, prefetch

QueryTarget = tuple[Array, Array, Array, int, int]
"""`RecordsQueries.query_target`"""


@helper
def expect(
    tokens: Array,
    tables: Array,
    table_rows: Array,
    places: Array,
    destinations: Array,
    flat: Array,
    unit: int,
    unwritten: Array,
    origins: Array,
    cache_groups: Array,
    layout: PageLayout,
) -> None:
    """Do what `QueryBuffers.expect` does. `unwritten` holds the mark, in the type of `flat`."""
    kv_heads, page_size, page_stride, slot_stride = layout
    num_groups, _, slots_per_query = destinations.shape
    for i, token in enumerate(tokens):
        if places[i] == NOWHERE:
            destinations[:, token] = NOWHERE
            continue
        for slot in range(slots_per_query):
            column, offset = divmod(places[i] * slots_per_query + slot, page_size)
            for group in range(num_groups):
                page = np.int64(tables[table_rows[i], group, column])
                destinations[group, token, slot] = page * page_stride + offset * slot_stride
        for layer, group in enumerate(cache_groups):
            flat[(origins[layer * kv_heads] + destinations[group, token, 0]) * unit] = unwritten[0]


@helper
def record(queries: Array, target: QueryTarget) -> None:
    """Copy one layer's float32 queries. Their places are not cached, so all are fetched first."""
    flat, destinations, origins, unit, per_slot = target
    num_tokens, num_heads, size = queries.shape
    per_kv_head = num_heads // max(len(origins), 1) * size
    for copies in (False, True):
        for token in range(min(num_tokens, len(destinations))):
            if destinations[token, 0] == NOWHERE:
                continue
            for head in range(len(origins)):
                for slot in range(destinations.shape[1]):
                    first = (origins[head] + destinations[token, slot]) * unit
                    count = min(per_slot, per_kv_head - slot * per_slot)
                    if copies:
                        start = (token * len(origins) + head) * per_kv_head + slot * per_slot
                        copy_floats(queries, start, flat, first, count)
                    else:
                        for d in range(0, count, 16):
                            prefetch(flat, first + d)
