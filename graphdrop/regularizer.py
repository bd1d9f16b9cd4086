"""Penalties on weights, for an optimizer's `regularization` or a ParamAttr's `regularizer`."""

from __future__ import annotations

from typing import NamedTuple

from graphdrop.base.arguments import FINITE, in_range

__all__ = ["L1Decay", "L1DecayRegularizer", "L2Decay", "L2DecayRegularizer", "Penalty"]


class Penalty(NamedTuple):
    """Adds `l1 * sign(w) + l2 * w` to the gradient of a weight w."""

    l1: float = 0.0
    l2: float = 0.0


def L1Decay(regularization_coeff: float = 0.0) -> Penalty:  # noqa: N802
    """The penalty `regularization_coeff * abs(w)`."""
    return Penalty(l1=in_range("regularization_coeff", regularization_coeff, FINITE))


def L2Decay(regularization_coeff: float = 0.0) -> Penalty:  # noqa: N802
    """The penalty `regularization_coeff * w**2 / 2`."""
    return Penalty(l2=in_range("regularization_coeff", regularization_coeff, FINITE))


L1DecayRegularizer, L2DecayRegularizer = L1Decay, L2Decay


def checked_penalty(name: str, value: object) -> Penalty:
    if not isinstance(value, Penalty):
        raise TypeError(f"{name} must be such as regularizer.L2Decay(1e-4), got {value!r}")
    return Penalty(*(in_range(name, part, FINITE) for part in value))
