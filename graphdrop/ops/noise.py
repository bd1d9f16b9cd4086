"""Dropout's relatives. They draw as it does, and in test mode each is the identity."""

from __future__ import annotations

from typing import Any

from graphdrop.base.arguments import BELOW_ONE, FINITE, flag, number, positive
from graphdrop.base.errors import ShapeError
from graphdrop.ir.definition import op
from graphdrop.ir.sizes import Dim
from graphdrop.ir.types import FLOAT32
from graphdrop.ir.variable import Variable
from graphdrop.ops.activations import sigmoid
from graphdrop.ops.checks import FLOATS, common_dtype
from graphdrop.ops.normals import standard_logistic, standard_normal
from graphdrop.ops.primitives.casting import widened
from graphdrop.ops.primitives.reductions import Axes
from graphdrop.ops.primitives.scalar import exp, where
from graphdrop.ops.primitives.sources import fill_constant
from graphdrop.ops.promotion import as_variable
from graphdrop.ops.random import Draws, dropout, same_draws
from graphdrop.ops.rates import checked_rate
from graphdrop.ops.rectifiers import SELU_ALPHA, SELU_SCALE
from graphdrop.schedules import Schedule

SELU_FLOOR = -SELU_ALPHA * SELU_SCALE


def _alpha_gradient(g: Variable, y: Variable, x: Variable, *rate: Variable, **attrs: Any) -> Any:
    return same_draws(alpha_dropout, g, rate, **{**attrs, "shift": False})


@op(grad=_alpha_gradient)
def alpha_dropout(
    x: Variable,
    rate: Variable | None = None,
    *,
    dropout_prob: float | Schedule | None = None,
    is_test: bool | None = None,
    seed: int | None = None,
    axis: Axes = None,
    stream: int | None = None,
    offset: Dim = 0,
    saturation: float = SELU_FLOOR,
    shift: bool = True,
) -> Variable:
    """Drop to `saturation`, then restore a mean of 0 and a variance of 1.

    Without `shift` only the part that is linear in `x` is left, which is the gradient.
    """
    draws, p = Draws.of(x, seed, axis, stream, offset), checked_rate(rate, dropout_prob)
    floor, shift = number("saturation", saturation), flag("shift", shift)
    if flag("is_test", is_test):
        return x
    keep, variance = draws.mask(p), (1 - p) * (1 + p * floor**2)
    if isinstance(variance, Variable):  # At p = 1 nothing is kept, and the result is 0.
        a: float | Variable = where(variance > 0, 1 / variance**0.5, 0)
    else:
        a = 1 / variance**0.5 if variance else 0.0
    scaled = x * as_variable(a, x.dtype)
    if not shift:
        return where(keep, scaled, 0)
    b, dropped = (as_variable(a * floor * share, x.dtype) for share in (-p, 1 - p))
    return where(keep, scaled + b, dropped)


def _gaussian_gradient(g: Variable, y: Variable, x: Variable, *rate: Variable, **attrs: Any) -> Any:
    return same_draws(gaussian_dropout, g, rate, **attrs)


@op(grad=_gaussian_gradient)
def gaussian_dropout(
    x: Variable,
    rate: Variable | None = None,
    *,
    dropout_prob: float | Schedule | None = None,
    is_test: bool | None = None,
    seed: int | None = None,
    axis: Axes = None,
    stream: int | None = None,
    offset: Dim = 0,
) -> Variable:
    """Multiply by normal noise with inverted dropout's mean, 1, and variance, p / (1 - p)."""
    draws = Draws.of(x, seed, axis, stream, offset)
    p = checked_rate(rate, dropout_prob, high=BELOW_ONE)
    if flag("is_test", is_test):
        return x
    return x * (1 + _noise(draws, (p / (1 - p)) ** 0.5, x))


@op(grad=lambda g, y, x, *fed, **attrs: [g, *[None] * len(fed)])
def gaussian_noise(
    x: Variable,
    fed_stddev: Variable | None = None,
    *,
    stddev: float | Schedule | None = None,
    is_test: bool | None = None,
    seed: int | None = None,
    axis: Axes = None,
    stream: int | None = None,
    offset: Dim = 0,
) -> Variable:
    """Add normal noise with mean 0."""
    draws = Draws.of(x, seed, axis, stream, offset)
    spread = checked_rate(fed_stddev, stddev, "stddev", FINITE)
    return x if flag("is_test", is_test) else x + _noise(draws, spread, x)


def _noise(draws: Draws, stddev: float | Variable, like: Variable) -> Variable:
    # A formula sees float16 only when it is traced for its type. It runs in float32.
    dtype = max(like.dtype, FLOAT32)
    noise = standard_normal(draws.integers(), dtype) * as_variable(stddev, dtype)
    return noise.astype(like.dtype)


def _concrete_gradient(g: Variable, y: Variable, x: Variable, logit: Variable, **attrs: Any) -> Any:
    ones = fill_constant(shape=x.shape, dtype=widened(x).dtype.name, value=1.0)
    keep = concrete_dropout(ones, logit, **{**attrs, "upscale": False})
    # The slopes of the upscaling and of the mask. Each is 0 in test mode, where `keep` is 1.
    slope = (widened(y) - widened(x) * keep) - widened(y) * (1 - keep) / attrs["temperature"]
    return [concrete_dropout(g, logit, **attrs), widened(g) * slope]


@op(grad=_concrete_gradient)
def concrete_dropout(
    x: Variable,
    logit: Variable,
    *,
    temperature: float = 0.1,
    is_test: bool | None = None,
    seed: int | None = None,
    axis: Axes = None,
    stream: int | None = None,
    offset: Dim = 0,
    upscale: bool = True,
) -> Variable:
    """Dropout at the rate sigmoid(`logit`), with a mask that is relaxed so as to have a gradient.

    As `temperature` nears 0, the mask becomes that of `dropout` on the same stream.
    """
    draws, upscale = Draws.of(x, seed, axis, stream, offset), flag("upscale", upscale)
    common_dtype(FLOATS, logit)
    if logit.shape:
        raise ShapeError(f"the rate's logit must have the shape [], got {logit!r}")
    positive("temperature", temperature)
    if flag("is_test", is_test):
        return x
    dtype = max(x.dtype, FLOAT32)
    logit = logit.astype(dtype)
    keep = sigmoid((standard_logistic(draws.integers(), dtype) - logit) * (1 / temperature))
    return x * (keep * (1 + exp(logit)) if upscale else keep).astype(x.dtype)


FAMILY = (dropout, alpha_dropout, gaussian_dropout, gaussian_noise, concrete_dropout)
