"""Computes one tile of a matrix product. numba by itself would not keep the sums in registers."""

from typing import Any

import numba
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from vllm_kvevict.kernels.numba.support import emit_prefetch, emit_widen

ROWS = 6
LANES = 16
"""A tile of this size fills 12 of AVX2's 16 registers."""
WIDE_LANES = 64 if torch.backends.cpu.get_cpu_capability() == "AVX512" else LANES
"""For weights. With AVX-512, a tile then fills 24 of 32 registers."""
MEDIUM_LANES = min(WIDE_LANES, 32)
"""For a window's queries. With fewer, AVX-512 would wait for each product before the next."""


@intrinsic(prefer_literal=True)
def multiply_tile(
    _: Any, count: Any, x: Any, first: Any, panel: Any, out: Any, column: Any, ahead: Any
) -> Any:
    """Set `out[first:][:count, column:][:, :LANES] = x[first:][:count] @ panel`.

    All are contiguous, `panel` is `[depth, LANES]`, and `count` is a constant. Rows past the end
    are left out, and so are columns of `x` past `depth`. `ahead` is `None`, or `(start, step)`:
    the elements from `panel` on to prefetch meanwhile.
    """
    return _tile(LANES, count, x, panel, out, ahead)


@intrinsic(prefer_literal=True)
def multiply_medium_tile(
    _: Any, count: Any, x: Any, first: Any, panel: Any, out: Any, column: Any, ahead: Any
) -> Any:
    """Do what `multiply_tile` does, with `MEDIUM_LANES`."""
    return _tile(MEDIUM_LANES, count, x, panel, out, ahead)


@intrinsic(prefer_literal=True)
def multiply_wide_tile(
    _: Any, count: Any, x: Any, first: Any, panel: Any, out: Any, column: Any, ahead: Any
) -> Any:
    """Do what `multiply_tile` does, with `WIDE_LANES`."""
    return _tile(WIDE_LANES, count, x, panel, out, ahead)


def _tile(width: int, count: Any, x: Any, panel: Any, out: Any, ahead: Any) -> Any:
    if not isinstance(count, numba.types.IntegerLiteral):
        return None
    prefetches = ahead != numba.none

    def generate(context: Any, b: Any, _: Any, args: Any) -> None:
        left, right, result = (
            context.make_array(kind)(context, b, args[i])
            for kind, i in ((x, 1), (panel, 3), (out, 4))
        )
        height, stride = cgutils.unpack_tuple(b, left.shape)
        depth = b.extract_value(right.shape, 0)
        floats = ir.VectorType(ir.FloatType(), width)
        last = b.sub(height, height.type(1))
        rows = [b.add(args[2], height.type(i)) for i in range(count.literal_value)]
        rows = [b.select(b.icmp_signed("<", row, last), row, last) for row in rows]
        sums = [cgutils.alloca_once_value(b, floats(None)) for _ in rows]
        stored = ir.VectorType(context.get_data_type(panel.dtype), width).as_pointer()

        with cgutils.for_range(b, depth) as loop:
            lanes = b.load(b.gep(b.bitcast(right.data, stored), [loop.index]), align=2)
            lanes = emit_widen(b, panel.dtype, lanes)
            if prefetches:
                _emit_prefetches(b, right.data, args[6], loop.index, width // LANES)
            for row, total in zip(rows, sums, strict=True):
                one = b.load(b.gep(left.data, [b.add(b.mul(row, stride), loop.index)]))
                one = b.insert_element(floats(None), one, ir.IntType(32)(0))
                each = b.shuffle_vector(one, one, ir.VectorType(ir.IntType(32), width)(None))
                product = b.fmul(each, lanes, flags=["contract"])
                b.store(b.fadd(b.load(total), product, flags=["contract"]), total)
        for row, total in zip(rows, sums, strict=True):
            offset = b.add(b.mul(row, b.extract_value(result.shape, 1)), args[5])
            target = b.bitcast(b.gep(result.data, [offset]), floats.as_pointer())
            b.store(b.load(total), target, align=4)

    pair = numba.types.UniTuple(numba.int64, 2) if prefetches else ahead
    return numba.void(count, x, numba.int64, panel, out, numba.int64, pair), generate


def _emit_prefetches(b: Any, panel: Any, ahead: Any, index: Any, num_lines: int) -> None:
    start, step = cgutils.unpack_tuple(b, ahead)
    place = b.add(start, b.mul(index, step))
    for line in range(num_lines):
        part = b.udiv(b.mul(step, step.type(line)), step.type(num_lines))
        emit_prefetch(b, b.gep(panel, [b.add(place, part)]))
