"""Activation functions."""

from __future__ import annotations

import math
from typing import Any

from graphdrop.base.arguments import flag
from graphdrop.ir.definition import op
from graphdrop.ir.types import FLOAT64
from graphdrop.ir.variable import Variable
from graphdrop.ops.checks import FLOATS, NUMBERS, broadcast, common_dtype, same_shape
from graphdrop.ops.elementwise import ON_FLOATS, polynomial, stop_gradient
from graphdrop.ops.primitives.reductions import reduce_max, reduce_sum
from graphdrop.ops.primitives.scalar import (
    NONLINEAR,
    SINGULAR,
    exp,
    log,
    maximum,
    minimum,
    multiply_add,
    tanh,
    where,
)
from graphdrop.ops.primitives.sources import iota

# Lowest power first. For float32, a minimax fit of atanh(erf(x)) / x - 1 in x**2.
# For float64, Chebyshev fits of erf(x) / x in x**2 on [0, 1], and of erfc(x) * exp(x**2) in
# (x - 2) / (x + 2) from 1 up to the point at which erf rounds to 1.
# fmt: off
_ERF_SINGLE = [
    0.128379247, 0.102769864, -0.000195288135, -0.000614838261, 8.4596588e-05, -4.79460519e-06,
    2.75759995e-08, 5.42160883e-09,
]
_ERF_NEAR = [
    1.1283791670955126, -0.37612638903183543, 0.11283791670945006, -0.02686617064323777,
    0.0052239776071164225, -0.0008548325975389692, 0.00012055294904839707, -1.492473690741966e-05,
    1.6447424703317362e-06, -1.6208483801871705e-07, 1.3720064546777686e-08, -7.795898827002142e-10,
]
_ERF_FAR = [
    0.25539567631050575, -0.4271858474139585, 0.24165819424246585, -0.07897858101570611,
    0.0037328924043978336, 0.006997461736971578, -0.00084714325299195, -0.0009819769411038642,
    4.355558686575482e-05, 0.00017435947400205157, 2.7527175557227246e-05, -2.7562209161129353e-05,
    -1.3998283772784976e-05, 1.3058577122278017e-06, 4.011749647325067e-06, 1.272567661840228e-06,
    -1.1352571477273627e-06,
]
# For float32, a minimax fit of log(2 * Phi(-x)) / x, by the error that it makes in x * Phi(x).
_LOG_TAIL = [
    -0.797886689, -0.318283028, -0.0364464646, 0.00499463093, -0.000179401427, -9.08346048e-05,
    1.8650167e-05, -1.19848202e-06,
]
# fmt: on


@op(grad=lambda g, y, x: [g * (2 / math.sqrt(math.pi)) * exp(-(x * x))], **ON_FLOATS, **NONLINEAR)
def erf(x: Variable) -> Variable:
    """The error function. NumPy has none, so this formula serves every device."""
    if common_dtype(FLOATS, x) != FLOAT64:
        return tanh(x + x * polynomial(minimum(x * x, 16), _ERF_SINGLE, multiply_add))
    size = minimum(abs(x), 6)
    tail = 1 - erfc_from_one(size)
    return where(size < 1, x * polynomial(size * size, _ERF_NEAR), where(x < 0, -tail, tail))


def erfc_from_one(x: Variable) -> Variable:
    """1 - erf(x) for a finite x of at least 1, without the cancellation."""
    return exp(-(x * x)) * polynomial((x - 2) / (x + 2), _ERF_FAR)


@op(grad=lambda g, y, x: [g / (1 + x)], **ON_FLOATS, **SINGULAR)
def log1p(x: Variable) -> Variable:
    """`log(1 + x)`, accurate near 0."""
    rounded = 1 + x
    # Dividing by x as it was rounded cancels the error of that rounding.
    return where((rounded == 1) | (x == math.inf), x, log(rounded) * (x / (rounded - 1)))


@op(grad=lambda g, y, x: [g * exp(x)], **ON_FLOATS, **NONLINEAR)
def expm1(x: Variable) -> Variable:
    """`exp(x) - 1`, accurate near 0."""
    grown = exp(x)
    near_zero = where(grown == 1, x, (grown - 1) * (x / log(grown)))
    return where(abs(x) < 1, near_zero, grown - 1)


# The gradient reads the result, so that the input need not be kept for it.
@op(grad=lambda g, y, x: [where(y > 0, g, 0)], is_homogeneous=True)
def relu(x: Variable) -> Variable:
    """`max(x, 0)`."""
    common_dtype(NUMBERS, x)
    return where(x < 0, 0, x)


@op(grad=lambda g, y, x: [g * y * (1 - y)], **ON_FLOATS, **NONLINEAR)
def sigmoid(x: Variable) -> Variable:
    """`1 / (1 + exp(-x))`."""
    return 1 / (1 + exp(-x))


def _normal_distribution(x: Variable) -> Variable:
    if x.dtype == FLOAT64:
        return 0.5 + 0.5 * erf(x * math.sqrt(0.5))
    size = minimum(abs(x), 16)
    tail = 0.5 * exp(size * polynomial(size, _LOG_TAIL, multiply_add))
    return where(x < 0, tail, 1 - tail)


def _gelu_gradient(g: Variable, y: Variable, x: Variable, approximate: bool) -> Any:
    if approximate:
        return None
    return [g * (_normal_distribution(x) + x * (exp(x * x * -0.5) * (2 * math.pi) ** -0.5))]


@op(grad=_gelu_gradient, **ON_FLOATS, **NONLINEAR)
def gelu(x: Variable, *, approximate: bool = False) -> Variable:
    """`x` times the normal distribution function of `x`, or its tanh approximation."""
    if flag("approximate", approximate):
        return x * (0.5 + 0.5 * tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return x * _normal_distribution(x)


def below_peak(x: Variable, axis: int) -> Variable:
    """`x` less its largest entry along `axis`, so that `exp` cannot overflow."""
    common_dtype(FLOATS, x)
    return x - stop_gradient(reduce_max(x, dim=axis, keep_dim=True, allow_empty=True))


def _softmax_gradient(g: Variable, y: Variable, *inputs: Variable, axis: int = -1, **_: Any) -> Any:
    return [y * (g - reduce_sum(g * y, dim=axis, keep_dim=True)), *[None] * len(inputs[1:])]


def _log_softmax_gradient(g: Variable, y: Variable, x: Variable, axis: int) -> list[Variable]:
    return [g - exp(y) * reduce_sum(g, dim=axis, keep_dim=True)]


@op(grad=_softmax_gradient, coupled_axes=lambda axis: axis, is_singular=True, **ON_FLOATS)
def softmax(x: Variable, *, axis: int = -1) -> Variable:
    """`exp(x)`, normalised to sum to 1 along `axis`."""
    weights = exp(below_peak(x, axis))
    return weights * (1 / reduce_sum(weights, dim=axis, keep_dim=True))


@op(grad=_log_softmax_gradient, coupled_axes=lambda axis: axis, is_singular=True, **ON_FLOATS)
def log_softmax(x: Variable, *, axis: int = -1) -> Variable:
    """The logarithm of `softmax`, without its underflow."""
    shifted = below_peak(x, axis)
    # The peak's 1 stays out of the sum, where it would round small terms away.
    is_peak = shifted == 0
    rest = reduce_sum(where(is_peak, 0, exp(shifted)), dim=axis, keep_dim=True)
    peaks = reduce_sum(is_peak.astype(x.dtype), dim=axis, keep_dim=True)
    return shifted - log1p(rest + (peaks - 1))


def causally_masked(scores: Variable) -> Variable:
    row, column = (iota(shape=scores.shape[-2:], axis=axis) for axis in (0, 1))
    return where(column <= row, scores, -math.inf)


@op(grad=_softmax_gradient, coupled_axes=lambda causal: -1)
def masked_softmax(x: Variable, mask: Variable | None = None, *, causal: bool = False) -> Variable:
    """Softmax along the last axis, over the entries where `mask` is true; the rest get 0.

    With `causal`, row i sees only the columns up to i. A row with nothing left is all zeros.
    """
    common_dtype(FLOATS, x)
    if mask is not None:
        same_shape(broadcast(x.shape, mask.shape), x.shape, "the mask is larger than the scores")
        x = where(mask, x, -math.inf)
    x = causally_masked(x) if flag("causal", causal) else x
    peak = reduce_max(x, dim=-1, keep_dim=True, allow_empty=True)
    weights = exp(x - where(peak == -math.inf, 0, peak))
    # The peak alone adds 1 to the total, so this changes only that of an empty row.
    return weights * (1 / maximum(reduce_sum(weights, dim=-1, keep_dim=True), 0.5))
