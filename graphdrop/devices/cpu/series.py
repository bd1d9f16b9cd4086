"""exp, log and tanh on vectors, since LLVM has none, and calls of C's functions lane by lane."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

import numpy as np

from graphdrop.devices.cpu.emit import Cell, Value
from graphdrop.devices.cpu.target import Target
from graphdrop.ir.types import FLOAT32, INT32, INT64, DType

# ln 2 in two parts. The first is short, so its product with any exponent is exact.
_LN2_HIGH, _LN2_LOW = 0.693145751953125, 1.4286068203094173e-06
# A minimax fit of exp within ln 2 / 2 of 0, which needs a term less than Taylor's series.
_EXP_SINGLE = [1, 1, 0.499999934, 0.166665206, 0.0416683879, 0.00836871539, 0.00138146021]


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


def _reduced(x: Value, biases: int) -> tuple[Value, Value, Value]:
    """With x = n ln 2 + r: n plus that many exponent biases, in an integer's low bits; n; and r."""
    format = np.finfo(x.dtype)
    # Adding this pushes the fraction out, and leaves the nearest integer in the low bits.
    shift = 1.5 * 2.0**format.nmant + biases * (format.maxexp - 1)
    shifted = x.intrinsic("fmuladd", 1 / math.log(2), shift)
    n = shifted - shift
    r = n.intrinsic("fmuladd", -_LN2_LOW, n.intrinsic("fmuladd", -_LN2_HIGH, x))
    return shifted.bits_as(_integer_twin(x)), n, r


def _taylor(x: Value, first: int) -> list[float]:
    """The coefficients of exp, from the power `first` on."""
    return [1 / math.factorial(k) for k in range(first, 8 if x.dtype == FLOAT32 else 14)]


def _exp_near_zero(r: Value) -> Value:
    return polynomial(r, _EXP_SINGLE if r.dtype == FLOAT32 else _taylor(r, 0))


def exp(x: Value, target: Target | None = None) -> Value:
    """Given the `target`, it may take fewer instructions for the same result."""
    limit = 110 if x.dtype == FLOAT32 else 750  # Beyond this the result is 0 or infinite.
    biased, n, r = _reduced(x.at_most(limit).at_least(-limit), biases=2)
    if target and target.vector_bytes == 64 and x.dtype == FLOAT32 and x.lanes in (16, 32):
        return _scaled(_exp_near_zero(r), n)
    half = biased >> 1  # In two steps, since 2**n itself may be out of range.
    return _exp_near_zero(r) * _power_of_two(half, x.dtype) * _power_of_two(biased - half, x.dtype)


def _scaled(x: Value, n: Value) -> Value:
    """x * 2**n, by AVX-512's instruction for that."""
    if x.lanes > 16:
        low, high = (_scaled(x.shuffled(h), n.shuffled(h)) for h in (range(16), range(16, 32)))
        return low.shuffled(range(32), high)
    everywhere, current_rounding = "i16 -1", "i32 4"
    arguments = [x, n, x, everywhere, current_rounding]
    return x.code.call("llvm.x86.avx512.mask.scalef.ps.512", arguments, FLOAT32, 16)


def decay(x: Value) -> Value:
    """`exp` of what is not above 0, in fewer steps. What would be subnormal is 0."""
    biased, _, r = _reduced(x.at_least((1 - np.finfo(x.dtype).maxexp) * math.log(2)), biases=1)
    return _exp_near_zero(r) * _power_of_two(biased, x.dtype)


def expm1(x: Value) -> Value:
    """exp(x) - 1 from 0 to 40, exact near 0."""
    biased, _, r = _reduced(x, biases=1)
    scale, rest = _power_of_two(biased, x.dtype), polynomial(r, _taylor(x, 2))
    return scale.intrinsic("fmuladd", (r * r).intrinsic("fmuladd", rest, r), scale - 1)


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
