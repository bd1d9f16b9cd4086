"""Normal numbers, each from one 32-bit draw through the inverse distribution function.

With u the draw as a number in (-1, 1) and w = -log(1 - u**2), the normal is u times a smooth
function of sqrt(w + 4), which a polynomial matches to the dtype's precision. So noise fuses like
any formula, and an element's depends on that element's draw alone.
"""

from __future__ import annotations

import functools
import math
from statistics import NormalDist

import numpy as np

from graphdrop.ir.types import FLOAT32, FLOAT64, DType
from graphdrop.ir.variable import Variable
from graphdrop.ops.elementwise import polynomial
from graphdrop.ops.primitives.scalar import log, sqrt, where

_SHIFT = 4  # Of those tried, it needs the fewest terms.
# The range of sqrt(w + 4): the most extreme draw has w = 21.49.
_LOW, _HIGH = math.sqrt(_SHIFT), math.sqrt(_SHIFT + 21.5)
_MIDDLE, _RADIUS = (_LOW + _HIGH) / 2, (_HIGH - _LOW) / 2
_DEGREES = {FLOAT32: 17, FLOAT64: 36}


def standard_normal(draws: Variable, dtype: DType) -> Variable:
    """The normal quantile of (draw + 2**31 + 0.5) / 2**32, in float32 or float64."""
    u, tail = _as_fraction(draws, dtype), _tail(draws, dtype)
    z = (sqrt(_SHIFT - log(tail * (2 - tail))) - _MIDDLE) * (1 / _RADIUS)
    return polynomial(z, _coefficients(_DEGREES[dtype])) * u


def standard_logistic(draws: Variable, dtype: DType) -> Variable:
    """The logit of the same fraction."""
    magnitude = log(2 / _tail(draws, dtype) - 1)
    return where(draws < 0, -magnitude, magnitude)


def _tail(draws: Variable, dtype: DType) -> Variable:
    """1 - |u|, counted in integers: float32 could not tell the draws of the tails apart."""
    return _as_fraction(where(draws < 0, draws, -1 - draws) - np.iinfo(np.int32).min, dtype)


def _as_fraction(count: Variable, dtype: DType) -> Variable:
    return (count.astype(dtype) + 0.5) * 2.0**-31


@functools.cache
def _coefficients(degree: int) -> list[float]:
    """The polynomial in z, lowest power first, that is exact at Chebyshev's points."""

    def quantile_over_u(z: float) -> float:
        w = (z * _RADIUS + _MIDDLE) ** 2 - _SHIFT
        u = math.sqrt(-math.expm1(-w))
        return -NormalDist().inv_cdf(math.exp(-w) / (1 + u) / 2) / u

    series = np.polynomial.chebyshev.chebinterpolate(np.vectorize(quantile_over_u), degree)
    return list(map(float, np.polynomial.chebyshev.cheb2poly(series)))
