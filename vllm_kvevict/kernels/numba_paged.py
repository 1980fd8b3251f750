"""Scoring on a CPU, straight from the pool's pages and within the CPU's own cache."""

from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from vllm_kvevict.kernels.numba_support import FAST_MATH, array, exp, widen
from vllm_kvevict.kernels.paged import PagedCache

KEYS, LANES = 6, 16
"""A tile of logits that fills 12 of AVX2's 16 registers."""
FOLD = 8
WIDE = FOLD * LANES
"""Softmax works on several entries' lanes at once, as loops of 16 are too short to vectorize."""
NEVER = np.float32(-1e30)


@intrinsic
def _tile(_: Any, keys: Any, queries: Any, logits: Any, first: Any) -> Any:
    """`keys @ queries` for `KEYS` rows from `first`. numba would not keep its sums in registers."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        k, q, out = (
            context.make_array(t)(context, builder, a)
            for t, a in zip(signature.args[:3], args, strict=False)
        )
        vector, size = ir.VectorType(ir.FloatType(), LANES), builder.extract_value(k.shape, 1)
        rows = [builder.add(args[3], size.type(i)) for i in range(KEYS)]
        sums = [cgutils.alloca_once_value(builder, vector(None)) for _ in rows]

        def lanes(matrix: Any, row: Any) -> Any:
            return builder.gep(builder.bitcast(matrix.data, vector.as_pointer()), [row])

        with cgutils.for_range(builder, size) as loop:
            query = builder.load(lanes(q, loop.index), align=4)
            for row, total in zip(rows, sums, strict=True):
                key = builder.load(
                    builder.gep(k.data, [builder.add(builder.mul(row, size), loop.index)])
                )
                key = builder.insert_element(vector(None), key, ir.IntType(32)(0))
                key = builder.shuffle_vector(key, key, ir.VectorType(ir.IntType(32), LANES)(None))
                product = builder.fmul(key, query, flags=["contract"])
                builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)
        for row, total in zip(rows, sums, strict=True):
            builder.store(builder.load(total), lanes(out, row), align=4)

    return numba.void(keys, queries, logits, numba.int64), generate


@numba.njit(inline="always", fastmath=FAST_MATH)
def _add_softmax(logits: np.ndarray, used: int, sums: np.ndarray) -> None:
    """Down each of the first `used` lanes. Both arrays are viewed as `[-1, WIDE]`."""
    peak, total = np.full(WIDE, NEVER), np.zeros(WIDE, np.float32)
    for i in range(len(logits)):
        for j in range(logits.shape[1]):
            peak[j] = logits[i, j] if logits[i, j] > peak[j] else peak[j]
    for lane in range(LANES):
        peak[lane::LANES] = peak[lane::LANES].max()
    for i in range(len(logits)):
        for j in range(logits.shape[1]):
            logits[i, j] = exp(logits[i, j] - peak[j])
            total[j] += logits[i, j]
    for lane in range(LANES):
        total[lane::LANES] = 1 / total[lane::LANES].sum() if lane < used else 0
    for i in range(len(logits)):
        for j in range(logits.shape[1]):
            sums[i, j] += logits[i, j] * total[j]


@numba.njit(parallel=True, fastmath=FAST_MATH, cache=True, error_model="numpy")
def _attention_sum(
    data: np.ndarray, rows: np.ndarray, queries: np.ndarray, out: np.ndarray
) -> None:
    """`rows` and `out` are `[heads, tokens]`, and `queries` `[heads, group, count, size]`."""
    (heads, group, count, size), length = queries.shape, rows.shape[1]
    for head in numba.prange(heads):
        room = (length // FOLD + 2) * FOLD
        keys, sums = np.zeros((room, size), np.float32), np.zeros((room, LANES), np.float32)
        logits = np.empty((room, LANES), np.float32)
        tile, absent = np.zeros((size, LANES), np.float32), np.flatnonzero(rows[head] < 0)
        for i in range(length):
            row = np.uint64(max(rows[head, i], 0))
            for d in range(size):
                keys[i, d] = widen(data[row, d])
        for first in range(0, count * group, LANES):
            used = min(LANES, count * group - first)
            for j in range(used):
                index, member = divmod(first + j, group)
                for d in range(size):
                    tile[d, j] = queries[head, member, index, d]
            seen = length - count + (first + used - 1) // group + 1
            for i in range(0, seen, KEYS):
                _tile(keys, tile, logits, i)
            for j in range(used):
                logits[length - count + (first + j) // group + 1 : seen, j] = NEVER
            for i in absent:
                logits[i] = NEVER
            logits[seen : seen + FOLD] = NEVER
            _add_softmax(logits.reshape(-1, WIDE)[: -(-seen // FOLD)], used, sums.reshape(-1, WIDE))
        for i in range(length):
            for j in range(LANES):
                out[head, i] += sums[i, j]


class NumbaCache(PagedCache):
    def attention_sum(self, queries: Tensor, rows: Tensor, absent: Tensor | None) -> Tensor:
        rows = rows if absent is None else rows.masked_fill(absent, -1)
        out = torch.zeros(rows.shape)
        by_head = (rows.flatten(0, -2), queries.flatten(0, -4), out.flatten(0, -2))
        _attention_sum(array(self.data), *(each.contiguous().numpy() for each in by_head))
        return out.div_(queries.shape[-3])
