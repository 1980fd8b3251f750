"""What numba needs in order to work on torch's tensors and share its threads."""

import ctypes
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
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


def use_threads(count: int) -> None:
    """Give torch and numba `count` threads."""
    numba.set_num_threads(min(count, numba.config.NUMBA_NUM_THREADS))
    torch.set_num_threads(count)
    if numba.threading_layer() == "omp":
        # numba turns on nesting in the OpenMP runtime that it shares with torch, and torch's
        # attention then starts threads inside threads.
        ctypes.CDLL("libgomp.so.1").omp_set_max_active_levels(1)
