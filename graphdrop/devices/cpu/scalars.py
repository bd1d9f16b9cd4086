"""The scalar primitives on vectors."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial

import numpy as np

from graphdrop import ops
from graphdrop.devices.cpu import trigonometry
from graphdrop.devices.cpu.emit import UINT16, UINT32, Value
from graphdrop.devices.cpu.series import by_libm, by_libm_where, exp, log, tanh
from graphdrop.devices.cpu.target import Target
from graphdrop.ir.primitive import Primitive, Rules, is_elementwise
from graphdrop.ir.types import BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, DType


def _extreme(compare: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    def choose(a: Value, b: Value) -> Value:
        best = compare(b, a).select(b, a)
        # Where `b` is a constant, as it mostly is, this test for NaN is compiled away.
        return b.differs(b).select(b, best) if a.dtype.kind == "f" else best

    return choose


def _divisor(b: Value) -> Value:
    """`b`, with 1 for the two values by which the processor may refuse to divide."""
    return (b.equals(0) | b.equals(-1)).select(1, b)


def _fmod(a: Value, b: Value) -> Value:
    """In float64, a float32's product with a quotient of 28 bits is exact, and so is the rest."""
    if a.dtype != FLOAT32:
        return a % (b if a.dtype.kind == "f" else _divisor(b))
    wide, by = (x.converted("fpext", FLOAT64) for x in (a, b))
    quotient = (wide / by).intrinsic("trunc")
    rest = (wide - quotient * by).converted("fptrunc", FLOAT32).intrinsic("copysign", a)
    is_easy = (quotient.intrinsic("fabs") < 2.0**28) & (b.intrinsic("fabs") < math.inf)
    return by_libm_where(~is_easy, "fmod", [a, b], rest)


def _power(a: Value, b: Value) -> Value:
    """float64 has digits to spare for a float32's exp(b log a). C has the signs and the NaNs."""
    if a.dtype != FLOAT32:
        return a.intrinsic("pow", b)
    base, exponent = (x.converted("fpext", FLOAT64) for x in (a, b))
    result = exp(exponent * log(base)).converted("fptrunc", FLOAT32)
    return by_libm_where((a.bits_as(INT32) < 0) | result.differs(result), "pow", [a, b], result)


def _from_libm(primitive: Primitive) -> Callable[..., Value] | None:
    return partial(by_libm, primitive.libm) if primitive.libm else None


# Each is a long chain of instructions, which gains from having others beside it.
SERIES = {ops.exp: exp, ops.log: log, ops.tanh: tanh}

# `cast` needs the target too, and so is called apart.
FUNCTIONS: Rules[Callable[..., Value]] = Rules(
    "the CPU", covers=lambda each: is_elementwise(each) and each is not ops.cast, derived=_from_libm
)
FUNCTIONS.own |= {
    ops.add: operator.add,
    ops.subtract: operator.sub,
    ops.multiply: operator.mul,
    ops.multiply_add: lambda a, b, c: a.intrinsic("fmuladd", b, c),
    ops.divide: operator.truediv,
    ops.power: _power,
    ops.maximum: _extreme(operator.ge),
    ops.minimum: _extreme(operator.le),
    ops.truncate_divide: lambda a, b: b.equals(_divisor(b)).select(a // _divisor(b), a * b),
    ops.fmod: _fmod,
    ops.negative: operator.neg,
    ops.abs: lambda x: x.intrinsic("fabs") if x.dtype.kind == "f" else (x < 0).select(-x, x),
    ops.floor: lambda x: x.intrinsic("floor"),
    ops.sqrt: lambda x: x.intrinsic("sqrt"),
    ops.equal: Value.equals,
    ops.not_equal: Value.differs,
    ops.less_than: operator.lt,
    ops.less_equal: operator.le,
    ops.logical_and: operator.and_,
    ops.logical_or: operator.or_,
    ops.logical_not: operator.invert,
    ops.where: Value.select,
}
FUNCTIONS.own.update([*SERIES.items(), *trigonometry.FUNCTIONS.items()])


def folded(combiner: Primitive, total: Value, term: Value) -> Value:
    """The next total. For an extreme, the test for NaN does not wait for the last."""
    if combiner not in (ops.maximum, ops.minimum) or term.dtype.kind != "f":
        return FUNCTIONS[combiner](term, total)
    best = total.at_least(term) if combiner is ops.maximum else total.at_most(term)
    return term.differs(term).select(math.nan, best)


def cast(x: Value, dtype: DType, target: Target) -> Value:
    if x.dtype == dtype:
        return x
    if x.dtype == FLOAT16:
        return cast(_from_float16(x, target), dtype, target)
    if dtype == FLOAT16:
        single = _rounded_to_odd(x) if x.dtype == FLOAT64 else cast(x, FLOAT32, target)
        return _to_float16(single, target)
    if dtype == BOOL:
        return x.differs(0)
    if x.dtype.kind != "f" and dtype.kind != "f":
        return x.resized(dtype)
    if x.dtype.kind != "f":
        return x.converted("sitofp" if x.dtype.kind == "i" else "uitofp", dtype)
    if dtype.kind == "f":
        return x.converted("fpext" if dtype == FLOAT64 else "fptrunc", dtype)
    # It saturates, and NaN gives 0. LLVM's `fptosi.sat` would go lane by lane.
    limits = np.iinfo(dtype)
    is_beyond = x >= -float(limits.min)
    inside = (is_beyond | x.differs(x)).select(0, x.at_least(float(limits.min)))
    return is_beyond.select(x.code.value(limits.max, dtype), inside.converted("fptosi", dtype))


def _rounded_to_odd(x: Value) -> Value:
    """float64 to float32 such that rounding again, to float16, is as if done directly."""
    nearest = x.converted("fptrunc", FLOAT32)
    back = nearest.converted("fpext", FLOAT64)
    overshot = back.intrinsic("fabs") > x.intrinsic("fabs")
    bits = nearest.bits_as(UINT32) - overshot.resized(UINT32)
    return (bits | back.differs(x).resized(UINT32)).bits_as(FLOAT32)


def _from_float16(x: Value, target: Target) -> Value:
    if target.converts_float16:
        halves = f"<{x.lanes} x half>"
        name = x.code.assign(f"bitcast {x} to {halves}")
        return x.code.emit(f"fpext {halves} {name} to <{x.lanes} x float>", FLOAT32, x.lanes)
    bits = x.bits_as(UINT16).resized(UINT32)
    size = (bits & 0x7FFF) << 13
    finite = (size.bits_as(FLOAT32) * 2.0**112).bits_as(UINT32)  # Moves the exponent's bias.
    size = (size >= 0x7C00 << 13).select(size | 0x7F800000, finite)
    return (size | ((bits & 0x8000) << 16)).bits_as(FLOAT32)


def _to_float16(x: Value, target: Target) -> Value:
    if target.converts_float16:
        halves = f"<{x.lanes} x half>"
        name = x.code.assign(f"fptrunc {x} to {halves}")
        return x.code.emit(f"bitcast {halves} {name} to <{x.lanes} x i16>", FLOAT16, x.lanes)
    size = x.intrinsic("fabs")
    bits = size.bits_as(UINT32)
    normal = (bits - (112 << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13  # Ties go to even.
    subnormal = (size + 0.5).bits_as(UINT32) - (126 << 23)  # The addition does the rounding.
    half = (size < 2.0**-14).select(subnormal, normal.at_most(0x7C00))
    half = x.differs(x).select(0x7E00, half) | ((x.bits_as(UINT32) >> 16) & 0x8000)
    return half.resized(UINT16).bits_as(FLOAT16)
