"""Compares keys with each other on a CPU, for `NumbaOps`. Arrays begin with `[heads]`."""

import numba
import numpy as np

from vllm_kvevict.kernels.numba.matmul import LANES, ROWS, multiply_tile
from vllm_kvevict.kernels.numba.support import Array, helper, kernel


@kernel
def key_ranges(keys: Array, sets: Array, high: Array, low: Array) -> None:
    for head in numba.prange(len(keys)):
        for i in range(keys.shape[1]):
            key = keys[head, i]
            top = high[head, sets[head, i]]
            bottom = low[head, sets[head, i]]
            begins_set = i == 0 or sets[head, i] != sets[head, i - 1]
            for d in range(len(key)):
                top[d] = key[d] if begins_set or key[d] > top[d] else top[d]
                bottom[d] = key[d] if begins_set or key[d] < bottom[d] else bottom[d]


@helper
def _search(keys: Array, oldest: int, threshold: float, latest: Array, products: Array) -> None:
    """Search one head's keys from the newest back, until each key of a tile has found one."""
    length, size = keys.shape
    tile = np.zeros((size, LANES), np.float32)
    similarity = np.empty((length, LANES), np.float32)
    for first in range(0, length, LANES):
        num_lanes = min(LANES, length - first)
        num_searching = num_lanes
        for j in range(num_lanes):
            for d in range(size):
                tile[d, j] = keys[first + j, d]
        for end in range(length, oldest, -ROWS):
            multiply_tile(ROWS, keys, max(end - ROWS, 0), tile, similarity, 0, None)
            for i in range(end - 1, max(end - ROWS, oldest, 1) - 1, -1):
                for j in range(num_lanes):
                    if similarity[i, j] > threshold and i != first + j and not latest[first + j]:
                        latest[first + j] = i
                        num_searching -= 1
            if not num_searching:
                break
    for i in range(length):
        product = np.float32(0)
        own = keys[i]
        other = keys[latest[i]]
        for d in range(size):
            product += own[d] * other[d]
        products[i] = product


@kernel
def latest_similar(
    keys: Array, oldest: int, threshold: float, latest: Array, products: Array
) -> None:
    for head in numba.prange(len(keys)):
        _search(keys[head], oldest, threshold, latest[head], products[head])
