"""Circular and hyperbolic functions on vectors, each within a few units in the last place."""

from __future__ import annotations

import math
from collections.abc import Callable

from graphdrop import ops
from graphdrop.devices.cpu.emit import Value
from graphdrop.devices.cpu.series import by_libm_where, exp, expm1, log, polynomial
from graphdrop.ir.primitive import Primitive
from graphdrop.ir.types import FLOAT32, FLOAT64, INT32, INT64

# pi / 2 in parts, for Cody and Waite's reduction. All but the last have 33 bits, so that their
# products with a whole number below 2**20 are exact.
_HALF_PI = (1.5707963267341256, 6.077100506303966e-11, 2.0222662487111665e-21, 8.4784276603689e-32)
_LARGEST_REDUCED = 1e6


def _quadrant(x: Value) -> tuple[Value, Value, Value]:
    """With x = n * pi / 2 + r: n in the low bits, sin r and cos r."""
    is_single, shift = x.dtype == FLOAT32, 1.5 * 2.0**52
    r = x.converted("fpext", FLOAT64) if is_single else x
    shifted = r * (2 / math.pi) + shift
    for part in _HALF_PI[: 2 if is_single else 4]:
        r -= (shifted - shift) * part
    r = r.converted("fptrunc", FLOAT32) if is_single else r
    odd, even = (
        polynomial(r * r, [(-1) ** k / math.factorial(2 * k + one) for k in range(1, terms)])
        for one, terms in ((1, 5 if is_single else 9), (0, 6 if is_single else 10))
    )
    sine = (r * r * r).intrinsic("fmuladd", odd, r).intrinsic("copysign", r)
    n = shifted.bits_as(INT64)
    return n.resized(INT32) if is_single else n, sine, (r * r).intrinsic("fmuladd", even, 1)


def _periodic(
    name: str, choose: Callable[[Value, Value, Value], Value]
) -> Callable[[Value], Value]:
    def function(x: Value) -> Value:
        is_far = x.intrinsic("fabs") > _LARGEST_REDUCED
        return by_libm_where(is_far, name, [x], choose(*_quadrant(x)))

    return function


def _sine(n: Value, sine: Value, cosine: Value) -> Value:
    size = (n & 1).equals(0).select(sine, cosine)
    return (n & 2).equals(0).select(size, -size)


def _tangent(n: Value, sine: Value, cosine: Value) -> Value:
    is_even = (n & 1).equals(0)
    return is_even.select(sine, -cosine) / is_even.select(cosine, sine)


def _angle(y: Value, x: Value) -> Value:
    """That of (x, y), where neither is negative: the nearest eighth of a turn, and the rest."""
    near = math.tan(math.pi / 8)
    is_low, is_high = y <= x * near, y * near > x
    above = is_low.select(y, is_high.select(-x, y - x))
    t = above / is_low.select(x, is_high.select(y, y + x))
    terms = 9 if x.dtype == FLOAT32 else 21
    series = polynomial(t * t, [(-1) ** k / (2 * k + 1) for k in range(1, terms)])
    eighths = is_low.select(0, is_high.select(2, x.code.value(1, x.dtype)))
    return (t * t * t).intrinsic("fmuladd", series, t) + eighths * (math.pi / 4)


def _atan(x: Value) -> Value:
    return _angle(x.intrinsic("fabs"), x.code.value(1, x.dtype, x.lanes)).intrinsic("copysign", x)


def _asin(x: Value) -> Value:
    across = ((1 - x) * (1 + x)).intrinsic("sqrt")
    return _angle(x.intrinsic("fabs"), across).intrinsic("copysign", x)


def _acos(x: Value) -> Value:
    return 2 * _angle((1 - x).intrinsic("sqrt"), (1 + x).intrinsic("sqrt"))


def _half_exp(size: Value) -> Value:
    """exp / 2, which is finite for a little longer than exp is."""
    root = exp(size * 0.5)
    return root * 0.5 * root


def _sinh(x: Value) -> Value:
    size = x.intrinsic("fabs")
    grown = expm1(size)
    near = (grown + grown / (grown + 1)) * 0.5
    return (size < 20).select(near, _half_exp(size)).intrinsic("copysign", x)


def _cosh(x: Value) -> Value:
    half = _half_exp(x.intrinsic("fabs"))
    return half + x.code.value(0.25, x.dtype) / half


def _atanh(x: Value) -> Value:
    size = x.intrinsic("fabs")
    excess = 2 * size / (1 - size)
    ratio = 1 + excess
    # What rounding took from the ratio goes back in, to first order.
    lost = (ratio < math.inf).select((excess - (ratio - 1)) / ratio, 0)
    return ((log(ratio) + lost) * 0.5).intrinsic("copysign", x)


FUNCTIONS: dict[Primitive, Callable[[Value], Value]] = {
    ops.sin: _periodic("sin", _sine),
    ops.cos: _periodic("cos", lambda n, *both: _sine(n + 1, *both)),
    ops.tan: _periodic("tan", _tangent),
    ops.asin: _asin,
    ops.acos: _acos,
    ops.atan: _atan,
    ops.sinh: _sinh,
    ops.cosh: _cosh,
    ops.atanh: _atanh,
}
