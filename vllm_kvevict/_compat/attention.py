"""The first release's CPU attention kernels and their constants, on top of today's."""

import functools
from collections.abc import Callable

import numpy as np

from vllm_kvevict.cache import numba_attention as now
from vllm_kvevict.cache.numba_support import Array

FOLD, WIDE, QUERY_TILE = 8, 128, 256


def _paged(
    page_size: int,
    query: Array,
    data: Array,
    tables: Array,
    starts: Array,
    ends: Array,
    scale: float,
) -> Array:
    entries = now.paged_entries(tables, starts, ends, query.shape[1], page_size, data.shape[1])
    return now.listed_attention(*query.shape[2:])(query, data.reshape(-1), *entries, scale)


def _uneven(
    page_size: int,
    query: Array,
    data: Array,
    origins: Array,
    layer: int,
    strides: tuple[int, int],
    tables: Array,
    extents: Array,
    capacities: Array,
    added: Array,
    scale: float,
) -> Array:
    origins, each = origins.reshape(-1, query.shape[1]), np.arange(len(query))
    tokens = np.stack([each, each, capacities, added, *[0 * each] * 3])
    extents = np.repeat(extents[:, None], len(origins), 1)
    places = (extents, tables, np.zeros(len(origins), np.int64), origins)
    entries = now.uneven_entries(tokens, each, *places, layer, (data.shape[1], page_size, *strides))
    return now.listed_attention(*query.shape[2:])(query, data.reshape(-1), *entries, scale)


def paged_attention(group: int, size: int, page_size: int) -> Callable[..., Array]:
    return functools.partial(_paged, page_size)


def uneven_attention(group: int, size: int, page_size: int) -> Callable[..., Array]:
    return functools.partial(_uneven, page_size)
