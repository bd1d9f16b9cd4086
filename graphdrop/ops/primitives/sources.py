"""Primitives with no inputs: constants, ranges, and the scalars that the host gives each run."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphdrop.base import philox
from graphdrop.base.arguments import exact_number
from graphdrop.ir.primitive import Kind, primitive
from graphdrop.ir.program import Run
from graphdrop.ir.sizes import Dim, Shape, Size
from graphdrop.ir.types import INT64, Array, TensorType, as_dtype
from graphdrop.ir.variable import Variable
from graphdrop.ops.checks import axis_of, fitting, shape_of


def _filled(xp: Any, shape: tuple[int, ...], dtype: str, value: float) -> Array:
    return xp.broadcast_to(xp.full((), np.dtype(dtype).type(value)), shape)


@primitive(Kind.SOURCE, reference=_filled)
def fill_constant(*, shape: Shape, dtype: str, value: float | Dim) -> TensorType:
    """One value, which may be a run-time size, in every position."""
    element = as_dtype(dtype)
    if not isinstance(value, bool):
        checked = value if isinstance(value, Size) else exact_number("value", value)
        fitting("the value", checked, element)
    return TensorType(element, shape_of(shape))


def filled_like(x: Variable, value: float, shape: Shape | None = None) -> Variable:
    """`value` in the dtype of `x` and, unless another is given, in its shape."""
    shape = x.shape if shape is None else shape
    return fill_constant(shape=shape, dtype=x.dtype.name, value=float(value))


def is_filled_with(x: Variable, value: float | Dim) -> bool:
    op = x.producer
    return op is not None and op.definition is fill_constant and op.attrs["value"] == value


@primitive(Kind.SOURCE, reference=lambda xp, value: value)
def constant(*, value: Array) -> TensorType:
    """A fixed array."""
    if not isinstance(value, np.ndarray):
        raise TypeError(f"value must be an array, got {value!r}")
    return TensorType(as_dtype(value.dtype), value.shape)


def _positions(xp: Any, shape: tuple[int, ...], axis: int) -> Array:
    line, trailing = xp.arange(shape[axis], dtype=np.int64), len(shape) - 1 - axis % len(shape)
    return xp.broadcast_to(line.reshape((shape[axis],) + (1,) * trailing), shape)


@primitive(Kind.SOURCE, reference=_positions)
def iota(*, shape: Shape, axis: int = 0) -> TensorType:
    """Each position's index along `axis`."""
    axis_of(axis, len(shape_of(shape)))
    return TensorType(INT64, shape)


@primitive(Kind.HOST, host=lambda run: philox.signed(run.program.seed))
def run_seed() -> TensorType:
    """The program's seed."""
    return TensorType(INT64, ())


def _position(run: Run) -> int:
    return run.step | philox.MONTE_CARLO if run.program.is_test else run.step


@primitive(Kind.HOST, host=_position)
def run_position() -> TensorType:
    """The run's part of the mask counter: its number, and whether it is a Monte Carlo draw."""
    return TensorType(INT64, ())
