"""What numba needs in order to work on torch's tensors and share its threads."""

import ctypes
import math
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

FAST_MATH = {"reassoc", "contract", "arcp", "nsz", "afn"}  # all but those that forbid infinities
_BITS = {torch.bfloat16: torch.int16, torch.float16: torch.uint16}


def array(tensor: torch.Tensor) -> np.ndarray:
    """The same memory as an array. numba has no 16-bit floats, so those pass as their bits."""
    bits = _BITS.get(tensor.dtype)
    return (tensor.view(bits) if bits else tensor).numpy()


@intrinsic
def widen(_: Any, element: Any) -> Any:
    """An element of an `array` as float32."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        if element == numba.int16:
            bits = builder.shl(builder.zext(args[0], ir.IntType(32)), ir.IntType(32)(16))
            return builder.bitcast(bits, ir.FloatType())
        if element == numba.uint16:
            # Rebias the exponent by multiplying: not every CPU has a conversion instruction.
            int32 = ir.IntType(32)
            bits = builder.and_(
                builder.shl(builder.sext(args[0], int32), int32(13)), int32(-0x70002000)
            )
            return builder.fmul(builder.bitcast(bits, ir.FloatType()), ir.FloatType()(2.0**112))
        return args[0]

    return numba.float32(element), generate


@intrinsic
def prefetch(_: Any, data: Any, index: Any) -> Any:
    """Start loading the cache line of a contiguous array's `index`-th element."""

    def generate(context: Any, builder: Any, __: Any, args: Any) -> None:
        first = context.make_array(data)(context, builder, args[0]).data
        address = builder.bitcast(builder.gep(first, [args[1]]), ir.IntType(8).as_pointer())
        read_and_keep = [ir.IntType(32)(flag) for flag in (0, 3, 1)]
        kind = ir.FunctionType(ir.VoidType(), [address.type, *(f.type for f in read_and_keep)])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, *read_and_keep])

    return numba.void(data, index), generate


@intrinsic
def _from_bits(_: Any, bits: Any) -> Any:
    return numba.float32(numba.int32), lambda _, b, __, args: b.bitcast(args[0], ir.FloatType())


_LOG2_E, _LN_2 = np.float32(1 / math.log(2)), np.float32(math.log(2))
_TAYLOR = tuple(np.float32(1 / math.factorial(power)) for power in range(7, -1, -1))


@numba.njit(inline="always", fastmath=FAST_MATH)
def exp(x: float) -> float:
    """For `x <= 0`, within about 1e-7. Unlike libm's, loops over it are vectorized."""
    clipped = np.float32(-87) if x < np.float32(-87) else x
    power = np.rint(clipped * _LOG2_E)
    rest, series = clipped - power * _LN_2, np.float32(0)
    for term in _TAYLOR:
        series = series * rest + term
    return series * _from_bits(np.int32((np.int32(power) + 127) << 23))


def use_threads(count: int) -> None:
    """Give torch and numba `count` threads."""
    numba.set_num_threads(min(count, numba.config.NUMBA_NUM_THREADS))
    torch.set_num_threads(count)
    if numba.threading_layer() == "omp":
        # numba turns on nesting in the OpenMP runtime that it shares with torch, and torch's
        # attention then starts threads inside threads.
        ctypes.CDLL("libgomp.so.1").omp_set_max_active_levels(1)
