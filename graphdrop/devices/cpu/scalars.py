"""The scalar primitives on vectors. LLVM has no vector exp, log or tanh, so they are here."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from graphdrop import ops
from graphdrop.devices.cpu.emit import UINT16, UINT32, Value, mangled
from graphdrop.devices.cpu.target import Target
from graphdrop.ir.primitive import Primitive, Rules, is_elementwise
from graphdrop.ir.types import BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, INT64, DType

# ln 2 in two parts. The first is short, so its product with any exponent is exact.
_LN2_HIGH, _LN2_LOW = 0.693145751953125, 1.4286068203094173e-06


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Lowest power first."""
    total = x.code.value(coefficients[-1], x.dtype, x.lanes)
    for coefficient in reversed(coefficients[:-1]):
        total = total.intrinsic("fmuladd", x, coefficient)
    return total


def _integer_twin(x: Value) -> DType:
    return INT32 if x.dtype == FLOAT32 else INT64


def _power_of_two(biased: Value, dtype: DType) -> Value:
    """The float whose exponent field is the low bits of `biased`."""
    return (biased << np.finfo(dtype).nmant).bits_as(dtype)


def _reduced_exp(x: Value, biases: int) -> tuple[Value, Value]:
    """With exp(x) = 2**n * (1 + q): n plus that many exponent biases, in the low bits, and q."""
    format = np.finfo(x.dtype)
    # Adding this pushes the fraction out, and leaves the nearest integer in the low bits.
    shift = 1.5 * 2.0**format.nmant + biases * (format.maxexp - 1)
    shifted = x.intrinsic("fmuladd", 1 / math.log(2), shift)
    n = shifted - shift
    r = n.intrinsic("fmuladd", -_LN2_LOW, n.intrinsic("fmuladd", -_LN2_HIGH, x))
    degree = 7 if x.dtype == FLOAT32 else 13
    series = _polynomial(r, [1 / math.factorial(k) for k in range(2, degree + 1)])
    return shifted.bits_as(_integer_twin(x)), (r * r).intrinsic("fmuladd", series, r)


def exp(x: Value) -> Value:
    limit = 110 if x.dtype == FLOAT32 else 750  # Beyond this the result is 0 or infinite.
    n, q = _reduced_exp(x.at_most(limit).at_least(-limit), biases=2)
    half = n >> 1  # In two steps, since 2**n itself may be out of range.
    scale = _power_of_two(half, x.dtype)
    return q.intrinsic("fmuladd", scale, scale) * _power_of_two(n - half, x.dtype)


def decay(x: Value) -> Value:
    """`exp` of what is not above 0, in fewer steps. What would be subnormal is 0."""
    n, q = _reduced_exp(x.at_least((1 - np.finfo(x.dtype).maxexp) * math.log(2)), biases=1)
    scale = _power_of_two(n, x.dtype)
    return q.intrinsic("fmuladd", scale, scale)


def tanh(x: Value) -> Value:
    n, q = _reduced_exp(x.intrinsic("fabs").at_most(20) * 2, biases=1)
    scale = _power_of_two(n, x.dtype)
    grown = scale.intrinsic("fmuladd", q, scale - 1)  # exp(2|x|) - 1, exact near 0.
    return (grown / (grown + 2)).intrinsic("copysign", x)


def log(x: Value) -> Value:
    """With x = 2**n * m and m near 1, log m = 2 atanh((m - 1) / (m + 1))."""
    format, twin = np.finfo(x.dtype), _integer_twin(x)
    is_subnormal = x < float(format.tiny)
    bits = is_subnormal.select(x * 2.0**64, x).bits_as(twin)
    n = (bits - x.code.value(math.sqrt(0.5), x.dtype).bits_as(twin)) >> format.nmant
    f = (bits - (n << format.nmant)).bits_as(x.dtype) - 1
    s = f / (f + 2)
    terms = 4 if x.dtype == FLOAT32 else 10
    series = _polynomial(s * s, [2 / (2 * k + 3) for k in range(terms)])
    fraction = f - s * (f - s * s * series)
    whole = is_subnormal.select(n - 64, n).converted("sitofp", x.dtype)
    result = whole.intrinsic("fmuladd", _LN2_HIGH, whole.intrinsic("fmuladd", _LN2_LOW, fraction))
    special = x.equals(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, special)


def _extreme(compare: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    def choose(a: Value, b: Value) -> Value:
        best = compare(a, b).select(a, b)
        return a.differs(a).select(a, best) if a.dtype.kind == "f" else best

    return choose


def _divisor(b: Value) -> Value:
    """`b`, with 1 for the two values by which the processor may refuse to divide."""
    return (b.equals(0) | b.equals(-1)).select(1, b)


def _from_libm(primitive: Primitive) -> Callable[..., Value] | None:
    """A call of C's function for each lane."""

    def call(*inputs: Value) -> Value:
        x = inputs[0]
        name = f"{primitive.libm}{'f' * (x.dtype == FLOAT32)}"
        lanes = ([each.lane(i) for each in inputs] for i in range(x.lanes))
        return x.code.joined([x.code.call(name, scalars, x.dtype) for scalars in lanes])

    return call if primitive.libm else None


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
    ops.divide: operator.truediv,
    ops.power: lambda a, b: a.intrinsic("pow", b),
    ops.maximum: _extreme(operator.gt),
    ops.minimum: _extreme(operator.lt),
    ops.truncate_divide: lambda a, b: b.equals(_divisor(b)).select(a // _divisor(b), a * b),
    ops.fmod: lambda a, b: a % (b if a.dtype.kind == "f" else _divisor(b)),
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
FUNCTIONS.own.update(SERIES.items())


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
    name = f"llvm.fptosi.sat.{mangled(x.code.value(0, dtype, x.lanes))}.{mangled(x)}"
    return x.code.call(name, [x], dtype, x.lanes)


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
