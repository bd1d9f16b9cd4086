"""Ops that update state. Every op of a run reads the state as it was before the run."""

from __future__ import annotations

from graphdrop.ir.definition import op, primitive
from graphdrop.ir.types import FLOAT64
from graphdrop.ir.variable import Variable
from graphdrop.ops.checks import ANY, FLOATS, common_dtype, flag, number, same_shape
from graphdrop.ops.elementwise import sqrt


@primitive(writes_state=True, keeps_float16=True)
def assign(target: Variable, value: Variable) -> None:
    """Make `value` the stored `target`'s value, once the run has succeeded."""
    common_dtype(ANY, target, value)
    same_shape(target.shape, value.shape, "the value does not have the state's shape")


def decay_rate(name: str, value: float) -> float:
    if not 0 <= number(name, value) < 1:
        raise ValueError(f"{name} must be at least 0 and below 1, got {value}")
    return value


def _update(target: Variable, value: Variable) -> None:
    assign.apply(target, value.astype(target.dtype))


@op()
def sgd(param: Variable, grad: Variable, learning_rate: Variable) -> None:
    """One step of gradient descent."""
    _update(param, param - learning_rate.astype(common_dtype(FLOATS, param)) * grad)


@op()
def momentum(
    param: Variable,
    grad: Variable,
    velocity: Variable,
    learning_rate: Variable,
    *,
    momentum: float,
    use_nesterov: bool = False,
) -> None:
    """One step of gradient descent with momentum."""
    new_velocity = decay_rate("momentum", momentum) * velocity + grad
    ahead = flag("use_nesterov", use_nesterov)
    sgd.apply(param, grad + momentum * new_velocity if ahead else new_velocity, learning_rate)
    _update(velocity, new_velocity)


@op()
def adam(
    param: Variable,
    grad: Variable,
    moment1: Variable,
    moment2: Variable,
    learning_rate: Variable,
    step: Variable,
    *,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
) -> None:
    """Step number `step`, counted from 1, of Adam."""
    # The bias corrections go into two scalars, which leaves one division per element.
    count = step.astype(FLOAT64)
    correction = sqrt(1 - decay_rate("beta2", beta2) ** count)
    rate = learning_rate * correction / (1 - decay_rate("beta1", beta1) ** count)
    floor = (number("epsilon", epsilon) * correction).astype(moment2.dtype)
    mean = beta1 * moment1 + (1 - beta1) * grad
    square = beta2 * moment2 + (1 - beta2) * grad * grad
    sgd.apply(param, mean / (sqrt(square) + floor), rate)
    _update(moment1, mean)
    _update(moment2, square)
