"""Gives numba sixteen floats as one value. By itself it vectorizes only long, simple loops."""

import math
import operator
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from vllm_kvevict.kernels.numba.matmul import LANES
from vllm_kvevict.kernels.numba.support import Array, emit_widen, inline

FLOATS, INTS = (ir.VectorType(kind, LANES) for kind in (ir.FloatType(), ir.IntType(32)))
LEAST_POWER = -100.0
"""`exp2` goes no lower, as products that are subnormal are slow."""


class Lanes(numba.types.Type):
    def __init__(self) -> None:
        super().__init__("Lanes")


@register_model(Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, FLOATS)


_lanes = Lanes()


def _address(context: Any, b: Any, kind: Any, array: Any, index: Any) -> Any:
    first = context.make_array(kind)(context, b, array).data
    return b.bitcast(b.gep(first, [index]), ir.VectorType(first.type.pointee, LANES).as_pointer())


def _repeat(b: Any, kind: Any, value: Any) -> Any:
    one = b.insert_element(kind(None), value, ir.IntType(32)(0))
    return b.shuffle_vector(one, one, INTS(None))


def _call(
    b: Any, name: str, result: Any, *args: Any, flags: tuple[str, ...] = (), element: str = "f32"
) -> Any:
    kind = ir.FunctionType(result, [each.type for each in args])
    function = cgutils.get_or_insert_function(b.module, kind, f"llvm.{name}.v{LANES}{element}")
    return b.call(function, args, fastmath=flags)


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """Load the elements from the `index`-th on, counted through the array's memory."""

    def generate(context: Any, b: Any, _: Any, args: Any) -> Any:
        return emit_widen(b, array.dtype, b.load(_address(context, b, array, *args), align=2))

    return _lanes(array, numba.int64), generate


@intrinsic
def codes(_: Any, words: Any, index: Any, shift: Any, mask: Any) -> Any:
    """Load `word >> shift & mask` as floats, for the int32s from the `index`-th on."""

    def generate(context: Any, b: Any, _: Any, args: Any) -> Any:
        loaded = b.load(_address(context, b, words, *args[:2]), align=4)
        bits = b.and_(b.lshr(loaded, _repeat(b, INTS, args[2])), _repeat(b, INTS, args[3]))
        return b.sitofp(bits, FLOATS)

    return _lanes(words, numba.int64, numba.int32, numba.int32), generate


def _bit_offsets(b: Any, bits: Any) -> Any:
    return b.mul(INTS(list(range(LANES))), _repeat(b, INTS, bits))


@intrinsic
def unpacked(_: Any, word: Any, bits: Any) -> Any:
    """Return one word's codes as floats, from its low bits on."""

    def generate(_: Any, b: Any, __: Any, args: Any) -> Any:
        mask = b.sub(b.shl(INTS(1), _repeat(b, INTS, args[1])), INTS(1))
        shifted = b.lshr(_repeat(b, INTS, args[0]), _bit_offsets(b, args[1]))
        return b.sitofp(b.and_(shifted, mask), FLOATS)

    return _lanes(numba.int32, numba.int32), generate


@intrinsic
def packed(_: Any, value: Any, bits: Any, index: Any) -> Any:
    """Round down to codes of that many bits, and return the `index`-th word that they fill."""

    def generate(_: Any, b: Any, __: Any, args: Any) -> Any:
        offsets = _bit_offsets(b, args[1])
        shifted = b.shl(b.fptosi(args[0], INTS), b.and_(offsets, INTS(31)))
        in_word = b.icmp_signed("==", b.lshr(offsets, INTS(5)), _repeat(b, INTS, args[2]))
        parts = b.select(in_word, shifted, INTS(0))
        return _call(b, "vector.reduce.or", INTS.element, parts, element="i32")

    return numba.int32(_lanes, numba.int32, numba.int32), generate


@intrinsic
def store(_: Any, array: Any, index: Any, value: Any) -> Any:
    def generate(context: Any, b: Any, _: Any, args: Any) -> None:
        b.store(args[2], _address(context, b, array, *args[:2]), align=4)

    return numba.void(array, numba.int64, _lanes), generate


@intrinsic
def splat(_: Any, value: Any) -> Any:
    return _lanes(numba.float32), lambda _, b, __, args: _repeat(b, FLOATS, args[0])


@intrinsic
def summed(_: Any, value: Any) -> Any:
    def generate(_: Any, b: Any, __: Any, args: Any) -> Any:
        zero = ir.FloatType()(-0.0)
        return _call(b, "vector.reduce.fadd", zero.type, zero, *args, flags=("reassoc",))

    return numba.float32(_lanes), generate


@intrinsic
def greatest(_: Any, value: Any) -> Any:
    def generate(_: Any, b: Any, __: Any, args: Any) -> Any:
        return _call(b, "vector.reduce.fmax", ir.FloatType(), *args, flags=("nnan",))

    return numba.float32(_lanes), generate


@intrinsic
def if_less(_: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    signature = _lanes(_lanes, _lanes, _lanes, _lanes)
    return signature, lambda _, b, __, a: b.select(b.fcmp_ordered("<", *a[:2]), *a[2:])


def _larger(b: Any, left: Any, right: Any) -> Any:
    return b.select(b.fcmp_ordered(">", left, right), left, right)


@intrinsic
def larger(_: Any, left: Any, right: Any) -> Any:
    return _lanes(_lanes, _lanes), lambda _, b, __, args: _larger(b, *args)


@intrinsic
def smaller(_: Any, left: Any, right: Any) -> Any:
    return _lanes(_lanes, _lanes), lambda _, b, __, a: b.select(b.fcmp_ordered("<", *a), *a)


@intrinsic
def exp2(_: Any, value: Any) -> Any:
    """Compute 2 to the `value <= 0`, within about 1e-7."""

    def generate(_: Any, b: Any, __: Any, args: Any) -> Any:
        x = _larger(b, FLOATS(LEAST_POWER), args[0])
        power = _call(b, "rint", FLOATS, x)
        series = None
        rest = b.fsub(x, power)
        for n in range(6, -1, -1):
            term = FLOATS(math.log(2) ** n / math.factorial(n))
            series = term if series is None else _call(b, "fmuladd", FLOATS, series, rest, term)
        scale = b.shl(b.add(b.fptosi(power, INTS), INTS(127)), INTS(23))
        return b.fmul(series, b.bitcast(scale, FLOATS))

    return _lanes(_lanes), generate


def _define(name: str) -> None:
    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        def generate(_: Any, b: Any, __: Any, args: Any) -> Any:
            return getattr(b, f"f{name}")(*args, flags=["contract"])

        return _lanes(_lanes, _lanes), generate

    @overload(getattr(operator, name))
    @overload(getattr(operator, f"i{name}"))
    def choose(left, right):  # type: ignore[no-untyped-def]  # numba compares the signatures
        return (lambda left, right: apply(left, right)) if left == right == _lanes else None


for _name in ("add", "sub", "mul"):
    _define(_name)


@intrinsic
def _copy_one(_: Any, source: Any, start: Any, target: Any, first: Any) -> Any:
    """In a parallel loop, numba would drop a store through a pointer as unused."""

    def generate(context: Any, b: Any, _: Any, args: Any) -> None:
        given = context.make_array(source)(context, b, args[0]).data
        out = context.make_array(target)(context, b, args[2]).data
        element = emit_widen(b, source.dtype, b.load(b.gep(given, [args[1]])))
        b.store(element, b.gep(out, [args[3]]))

    return numba.void(source, numba.int64, target, numba.int64), generate


@inline
def copy_floats(source: Array, start: int, target: Array, first: int, count: int) -> None:
    """Widen elements into `target`. Both indices count through their array's memory."""
    for d in range(0, count - LANES + 1, LANES):
        store(target, first + d, load(source, start + d))
    for d in range(count - count % LANES, count):
        _copy_one(source, start + d, target, first + d)
