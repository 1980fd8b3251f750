"""Lets numba work on torch's tensors, and share its threads."""

import ctypes
import functools
import hashlib
import logging
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils, event
from numba.extending import intrinsic

from vllm_kvevict.cache.paged import PagedCache

logger = logging.getLogger("vllm.kvevict")

FAST_MATH = {"reassoc", "contract", "arcp", "nsz", "afn"}  # all but those that forbid infinities
Array = np.ndarray
PageLayout = tuple[int, int, int, int]
"""A cache's KV heads, page size, page stride and slot stride."""
SidePool = tuple[Array, Array, PageLayout, int, int]
"""A cache's flat origins, its layers' cache groups, its layout, and a unit's and a slot's bytes."""
_IMPORT = re.compile(r"^from vllm_kvevict\.([\w.]+) import (\([^)]*\)|.*)", re.M)
_BITS = {torch.bfloat16: torch.int16, torch.float16: torch.uint16}


def _sources(path: Path, package: Path) -> set[Path]:
    """Return a file, and those whose functions or constants may be compiled into its kernels."""
    found = {path}
    for module, names in _IMPORT.findall(path.read_text()):
        folder = package / module.replace(".", "/")
        imported = [folder, *(folder / name for name in re.findall(r"\w+", names))]
        for other in filter(Path.is_file, (each.with_suffix(".py") for each in imported)):
            found |= _sources(other, package) if other.parent.name in ("numba", "cpu") else {other}
    return found


@functools.cache
def sources_digest(path: Path, package: Path = Path(__file__).parents[2]) -> str:
    text = b"".join(each.read_bytes() for each in sorted(_sources(path, package)))
    return hashlib.sha256(text).hexdigest()[:12]


def cached_njit(**options: Any) -> Callable[[Any], Any]:
    """Compile as `njit(cache=True)` does, but afresh after a change to a file that it imports.

    numba watches only a function's own file, and names its cache after the function.
    """

    def compile_lazily(function: Any) -> Any:
        function.__qualname__ += f"_{sources_digest(Path(function.__code__.co_filename))}"
        return numba.njit(cache=True, **options)(function)

    return compile_lazily


kernel = cached_njit(parallel=True, fastmath=FAST_MATH, error_model="numpy")
helper = cached_njit(fastmath=FAST_MATH, error_model="numpy")
"""Compiled by itself. Within a kernel, each of its array expressions would be made parallel."""
inline = numba.njit(inline="always", fastmath=FAST_MATH)


def array(tensor: torch.Tensor) -> np.ndarray:
    """View a tensor as an array. numba has no 16-bit floats, so those pass as their bits."""
    bits = _BITS.get(tensor.dtype)
    return (tensor.view(bits) if bits else tensor).numpy()


def page_layout(cache: PagedCache) -> PageLayout:
    return cache.kv_heads, cache.page_size, cache.page_stride, cache.slot_stride


def write(out: torch.Tensor, rows: slice | Array, floats: Array) -> None:
    """Set `out[rows]`, in any shape and float type. numpy's calls are cheaper than torch's."""
    if out.dtype != torch.float32:
        floats = array(torch.from_numpy(floats).to(out.dtype))
    array(out)[rows] = floats.reshape(-1, *out.shape[1:])


def emit_widen(builder: Any, element: Any, value: Any) -> Any:
    """Emit code that turns an element of an `array`, or a vector of them, into float32."""
    ints = ir.IntType(32)
    floats = ir.FloatType()
    if isinstance(value.type, ir.VectorType):
        ints, floats = (ir.VectorType(kind, value.type.count) for kind in (ints, floats))
    if element == numba.int16:
        return builder.bitcast(builder.shl(builder.zext(value, ints), ints(16)), floats)
    if element == numba.uint16:
        # Rebias the exponent by multiplying: not every CPU has a conversion instruction.
        bits = builder.and_(builder.shl(builder.sext(value, ints), ints(13)), ints(-0x70002000))
        return builder.fmul(builder.bitcast(bits, floats), floats(2.0**112))
    return value


@intrinsic
def widen(_: Any, element: Any) -> Any:
    return numba.float32(element), lambda _, b, __, args: emit_widen(b, element, args[0])


@intrinsic
def pointer(_: Any, address: Any, like: Any) -> Any:
    """Turn an address into a pointer to elements of the type that the array `like` has."""
    kind = numba.types.CPointer(like.dtype)

    def generate(context: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(kind))

    return kind(numba.int64, like), generate


def emit_prefetch(builder: Any, pointer: Any, locality: int = 2) -> None:
    """Emit code that starts loading a cache line. No address can make it fault."""
    address = builder.bitcast(pointer, ir.IntType(8).as_pointer())
    flags = [ir.IntType(32)(flag) for flag in (0, locality, 1)]  # a read, of data
    kind = ir.FunctionType(ir.VoidType(), [address.type, *(flag.type for flag in flags)])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [address, *flags])


@intrinsic
def prefetch(_: Any, data: Any, index: Any) -> Any:
    """Start loading the cache line of a contiguous array's `index`-th element."""

    def generate(context: Any, builder: Any, __: Any, args: Any) -> None:
        first = context.make_array(data)(context, builder, args[0]).data
        emit_prefetch(builder, builder.gep(first, [args[1]]), locality=0)

    return numba.void(data, index), generate


@intrinsic
def _from_bits(_: Any, bits: Any) -> Any:
    return numba.float32(numba.int32), lambda _, b, __, args: b.bitcast(args[0], ir.FloatType())


@helper
def aligned(height: int, width: int) -> Array:
    """Return unset floats that begin at a cache line. numba's own may begin halfway through one."""
    whole = np.empty(height * width + 16, np.float32)
    first = -np.int64(whole.ctypes.data) % 64 // 4
    return whole[first : first + height * width].reshape(height, width)


_LOG2_E = np.float32(1 / math.log(2))
_LN_2 = np.float32(math.log(2))
_TAYLOR = tuple(np.float32(1 / math.factorial(power)) for power in range(7, -1, -1))


@inline
def exp(x: float) -> float:
    """Compute e to the `x <= 0`, within about 1e-7. Unlike libm's, it is vectorized in loops."""
    clipped = np.float32(-87) if x < np.float32(-87) else x
    power = np.rint(clipped * _LOG2_E)
    rest = clipped - power * _LN_2
    series = np.float32(0)
    for term in _TAYLOR:
        series = series * rest + term
    return series * _from_bits(np.int32((np.int32(power) + 127) << 23))


class _Progress(event.Listener):
    """Names each of our kernels as it begins to compile. Those in the cache make no event."""

    depth = 0

    def on_start(self, started: Any) -> None:
        function = started.data["dispatcher"].py_func
        self.depth = self.depth + 1
        if self.depth == 1 and function.__module__.startswith("vllm_kvevict"):
            name = f"{function.__module__.rpartition('.')[2]}.{function.__name__}"
            logger.info("Compiling the CPU kernel %s. Later starts find it cached.", name)

    def on_end(self, ended: Any) -> None:
        self.depth -= 1


event.register("numba:compile", _Progress())


def use_threads(count: int) -> None:
    """Give torch and numba `count` threads."""
    numba.set_num_threads(min(count, numba.config.NUMBA_NUM_THREADS))
    torch.set_num_threads(count)
    if numba.threading_layer() == "omp":
        # numba turns on nesting in the OpenMP runtime that it shares with torch, and torch's
        # attention then starts threads inside threads.
        ctypes.CDLL("libgomp.so.1").omp_set_max_active_levels(1)
