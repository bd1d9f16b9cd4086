"""Ops that update state. Every op of a run reads the state as it was before the run."""

from __future__ import annotations

from graphdrop.base.arguments import BELOW_ONE, FINITE, flag, in_range, positive
from graphdrop.ir.definition import op
from graphdrop.ir.types import FLOAT16, FLOAT64
from graphdrop.ir.variable import Variable
from graphdrop.ops.checks import FLOATS, axes_of, common_dtype
from graphdrop.ops.primitives.effects import assign
from graphdrop.ops.primitives.reductions import Axes, reduce_sum
from graphdrop.ops.primitives.scalar import maximum, sqrt, where
from graphdrop.ops.promotion import as_variable
from graphdrop.ops.rates import checked_rate
from graphdrop.ops.reductions import reduce_any
from graphdrop.schedules import Schedule


def shrinkage(norm: Variable, limit: float) -> Variable:
    """The factor that brings `norm` down to `limit`; exactly 1 if it is not above it."""
    return limit / maximum(norm, limit)


def _update(target: Variable, value: Variable) -> None:
    assign.apply(target, value.astype(target.dtype))


@op
def sgd(
    param: Variable,
    grad: Variable,
    learning_rate: Variable,
    master: Variable | None = None,
    *,
    max_norm: float | None = None,
    unit_axis: Axes = -1,
) -> None:
    """One step of gradient descent.

    A float16 `param` is the rounding of its float32 `master`, which takes the step. With
    `max_norm`, the weights at each position of `unit_axis` are then scaled down to that norm.
    """
    _descend(param, master, grad, learning_rate, max_norm, unit_axis)


@op
def momentum(
    param: Variable,
    grad: Variable,
    velocity: Variable,
    learning_rate: Variable,
    master: Variable | None = None,
    *,
    momentum: float | Schedule,
    use_nesterov: bool = False,
    max_norm: float | None = None,
    unit_axis: Axes = -1,
) -> None:
    """One step of gradient descent with momentum. The rest is as in `sgd`."""
    inertia = as_variable(checked_rate(None, momentum, "momentum", BELOW_ONE), velocity.dtype)
    new_velocity = inertia * velocity + grad
    ahead = flag("use_nesterov", use_nesterov)
    direction = grad + inertia * new_velocity if ahead else new_velocity
    _descend(param, master, direction, learning_rate, max_norm, unit_axis)
    _update(velocity, new_velocity)


@op
def adam(
    param: Variable,
    grad: Variable,
    moment1: Variable,
    moment2: Variable,
    learning_rate: Variable,
    step: Variable,
    master: Variable | None = None,
    *,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    weight_decay: float = 0.0,
    lazy_mode: bool = False,
    max_norm: float | None = None,
    unit_axis: Axes = -1,
) -> None:
    """Step number `step`, counted from 1, of Adam, with AdamW's decay.

    In `lazy_mode`, a row whose gradient is all zeros stays as it is, and so do its moments. The
    rest is as in `sgd`.
    """
    # The bias corrections go into two scalars, which leaves one division per element.
    count = step.astype(FLOAT64)
    correction = sqrt(1 - in_range("beta2", beta2, BELOW_ONE) ** count)
    rate = learning_rate * correction / (1 - in_range("beta1", beta1, BELOW_ONE) ** count)
    floor = (in_range("epsilon", epsilon, FINITE) * correction).astype(moment2.dtype)
    mean = beta1 * moment1 + (1 - beta1) * grad
    square = beta2 * moment2 + (1 - beta2) * grad * grad
    decays = in_range("weight_decay", weight_decay, FINITE) > 0
    kept = 1 - learning_rate * weight_decay if decays else None
    direction = mean / (sqrt(square) + floor)
    if flag("lazy_mode", lazy_mode):
        moves = reduce_any(grad != 0, dim=tuple(range(1, grad.ndim)), keep_dim=True)
        mean, square = where(moves, mean, moment1), where(moves, square, moment2)
        direction = where(moves, direction, 0)
        kept = None if kept is None else where(moves, kept, 1)
    _descend(param, master, direction, rate, max_norm, unit_axis, kept)
    _update(moment1, mean)
    _update(moment2, square)


@op
def adagrad(
    param: Variable,
    grad: Variable,
    moment2: Variable,
    learning_rate: Variable,
    master: Variable | None = None,
    *,
    epsilon: float = 1e-6,
    max_norm: float | None = None,
    unit_axis: Axes = -1,
) -> None:
    """One step of Adagrad, where `moment2` sums the squared gradients. The rest is as in `sgd`."""
    squares = moment2 + grad * grad
    direction = grad / (sqrt(squares) + in_range("epsilon", epsilon, FINITE))
    _descend(param, master, direction, learning_rate, max_norm, unit_axis)
    _update(moment2, squares)


@op
def rmsprop(
    param: Variable,
    grad: Variable,
    velocity: Variable,
    moment1: Variable,
    moment2: Variable,
    learning_rate: Variable,
    master: Variable | None = None,
    *,
    rho: float = 0.95,
    epsilon: float = 1e-6,
    momentum: float = 0.0,
    centered: bool = False,
    max_norm: float | None = None,
    unit_axis: Axes = -1,
) -> None:
    """One step of Paddle's RMSProp. Only `centered` uses `moment1`. The rest is as in `sgd`."""
    spread = square = in_range("rho", rho, BELOW_ONE) * moment2 + (1 - rho) * grad * grad
    if flag("centered", centered):
        mean = rho * moment1 + (1 - rho) * grad
        spread = maximum(square - mean * mean, 0)  # Rounding can take it below.
        _update(moment1, mean)
    scaled = grad / sqrt(spread + in_range("epsilon", epsilon, FINITE))
    step = learning_rate.astype(velocity.dtype) * scaled
    if in_range("momentum", momentum, BELOW_ONE):
        step = momentum * velocity + step
        _update(velocity, step)
    _descend(param, master, step, as_variable(1, velocity.dtype), max_norm, unit_axis)
    _update(moment2, square)


def _descend(
    param: Variable,
    master: Variable | None,
    direction: Variable,
    rate: Variable,
    max_norm: float | None,
    unit_axis: Axes,
    kept: Variable | None = None,
) -> None:
    # A weight that is no longer its master's rounding has been assigned, and that must count.
    weights = param if master is None else where(master.astype(FLOAT16) == param, master, param)
    dtype = common_dtype(FLOATS, weights)
    weights = weights if kept is None else weights * kept.astype(dtype)
    weights = weights - rate.astype(dtype) * direction
    if max_norm is not None:
        incoming = sorted(set(range(param.ndim)) - set(axes_of(unit_axis, param.ndim)))
        norms = sqrt(reduce_sum(weights * weights, dim=incoming, keep_dim=True))
        weights = weights * shrinkage(norms, positive("max_norm", max_norm))
    _update(param, weights)
    if master is not None:
        _update(master, weights)
