"""Recognises the random masks of zeros and ones that dropout is written with by hand."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from graphdrop import ops
from graphdrop.ir.sizes import Shape, Size
from graphdrop.ir.types import FLOAT64, as_typed
from graphdrop.ir.variable import Variable

# Gives the number in a constant of one element, and None for any other value.
Scalar: TypeAlias = Callable[[Variable], Any]

# For each comparison, whether it holds where its first operand is the smaller.
_IS_BELOW = {
    ops.less_than: True,
    ops.less_equal: True,
    ops.greater_than: False,
    ops.greater_equal: False,
}
_DEEPEST = 8  # Of the casts, reshapes and negations that are looked through.


class Mask(NamedTuple):
    """Each of the elements of `shape` is 1 with the chance `keep`, by the draws of `stream`."""

    keep: float
    shape: Shape
    stream: int

    def inverted(self) -> Mask:
        return self._replace(keep=1 - self.keep)


def mask_of(scalar: Scalar, value: object, depth: int = _DEEPEST) -> Mask | None:
    """What `value` is, if it is a random mask."""
    if not (isinstance(value, Variable) and (op := value.producer) and op.inputs and depth):
        return None
    kind, x = op.definition, op.inputs[0]
    if kind in _IS_BELOW:
        low, high = op.inputs if _IS_BELOW[kind] else op.inputs[::-1]
        if kind is ops.less_equal and high.dtype == FLOAT64:
            return None  # How the exporter writes a mask that is not a dropout's.
        above = _below(high, _number(scalar, low))
        return above.inverted() if above else _below(low, _number(scalar, high))
    if kind is ops.floor and x.producer and x.producer.definition is ops.add:
        for draws, other in (x.producer.inputs, x.producer.inputs[::-1]):
            if (keep := _number(scalar, other)) is not None and (zeros := _below(draws, 1 - keep)):
                return zeros.inverted()
        return None
    if kind not in (ops.cast, ops.broadcast_to, ops.reshape, ops.logical_not, ops.stop_gradient):
        return None
    if (mask := mask_of(scalar, x, depth - 1)) is None:
        return None
    if kind is ops.reshape:
        return mask._replace(shape=value.shape) if mask.shape == x.shape else None
    return mask.inverted() if kind is ops.logical_not else mask


def _below(draws: Variable, bound: float | None) -> Mask | None:
    """The mask `draws < bound`, if those are uniform between 0 and 1."""
    op = draws.producer
    while op and op.definition in (ops.cast, ops.reshape) and op.outputs[0].dtype.kind == "f":
        op = op.inputs[0].producer
    if op is None or op.definition is not ops.uniform_random or bound is None:
        return None
    is_unit = (op.attrs["min"], op.attrs["max"]) == (0, 1)
    return Mask(bound, draws.shape, op.attrs["stream"]) if is_unit and 0 <= bound <= 1 else None


def _number(scalar: Scalar, value: Variable) -> float | None:
    """The constant that every element of `value` is."""
    while (op := value.producer) and op.definition is ops.broadcast_to:
        value = op.inputs[0]
    held = op.attrs["value"] if op and op.definition in (ops.fill_constant, ops.constant) else None
    if not isinstance(held, Size | None):
        distinct = np.unique(np.asarray(held, value.dtype))
        number = as_typed(distinct) if distinct.size == 1 else None
    else:
        number = scalar(value)
    return float(number) if isinstance(number, int | float) else None
