"""Primitives that end a run, or write its state."""

from __future__ import annotations

from typing import Any

from graphdrop.ir.primitive import Kind, primitive
from graphdrop.ir.types import TensorType
from graphdrop.ir.variable import Variable
from graphdrop.ops.checks import ANY, common_dtype, same_shape


@primitive(Kind.OTHER, carries=slice(1), is_internal=True)
def guard(x: Variable, is_valid: Variable, *, what: str, low: Any, high: Any) -> TensorType:
    """`x`, if `is_valid` is true throughout. Otherwise the run fails, naming the culprit."""
    return x.type


@primitive(Kind.OTHER, writes_state=True, keeps_float16=True)
def assign(target: Variable, value: Variable) -> None:
    """Make `value` the stored `target`'s value, once the run has succeeded."""
    common_dtype(ANY, target, value)
    same_shape(target.shape, value.shape, "the value does not have the state's shape")
