"""exp, log and tanh on vectors, since LLVM has none, and calls of C's functions lane by lane."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

import numpy as np

from graphdrop.devices.cpu.emit import Cell, Value
from graphdrop.ir.types import FLOAT32, INT32, INT64, DType

# ln 2 in two parts. The first is short, so its product with any exponent is exact.
_LN2_HIGH, _LN2_LOW = 0.693145751953125, 1.4286068203094173e-06


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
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
    series = polynomial(r, [1 / math.factorial(k) for k in range(2, degree + 1)])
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


def expm1(x: Value) -> Value:
    """exp(x) - 1 from 0 to 40, exact near 0."""
    n, q = _reduced_exp(x, biases=1)
    scale = _power_of_two(n, x.dtype)
    return scale.intrinsic("fmuladd", q, scale - 1)


def tanh(x: Value) -> Value:
    grown = expm1(x.intrinsic("fabs").at_most(20) * 2)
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
    series = polynomial(s * s, [2 / (2 * k + 3) for k in range(terms)])
    fraction = f - s * (f - s * s * series)
    whole = is_subnormal.select(n - 64, n).converted("sitofp", x.dtype)
    result = whole.intrinsic("fmuladd", _LN2_HIGH, whole.intrinsic("fmuladd", _LN2_LOW, fraction))
    special = x.equals(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, special)


def by_libm(name: str, *inputs: Value) -> Value:
    x = inputs[0]
    name += "f" * (x.dtype == FLOAT32)
    lanes = ([each.lane(i) for each in inputs] for i in range(x.lanes))
    return x.code.joined([x.code.call(name, scalars, x.dtype) for scalars in lanes])


def by_libm_where(is_hard: Value, name: str, inputs: Sequence[Value], usual: Value) -> Value:
    """`usual`, but C's result in the lanes that are hard. A vector seldom has one."""
    result = Cell(usual)
    with usual.code.when(is_hard.folded(operator.or_), likely=False):
        result.value = is_hard.select(by_libm(name, *inputs), usual)
    return result.value
