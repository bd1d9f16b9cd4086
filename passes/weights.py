"""What the passes that compute new weights from old ones share."""

from __future__ import annotations

from graphdrop.ir.scope import target_program
from graphdrop.ir.types import FLOAT64, Array
from graphdrop.ir.variable import Variable
from graphdrop.layers.declarations import parameter
from graphdrop.rewrite import program_of


def is_fixed(value: Variable) -> bool:
    """Whether `value` is a stored float array that its program never updates."""
    return value.is_stored and value.dtype.kind == "f" and not program_of(value).writer(value)


def exact(weight: Variable) -> Array:
    """The weight's value in float64, so that what is computed from it is rounded only once."""
    return program_of(weight).state[weight.name].astype(FLOAT64)


def derived(name: str, value: Array, like: Variable) -> Variable:
    """A new weight with the dtype and kind of `like`, which stays as it was for other readers."""
    program = target_program()
    name = program.fresh_name(name) if name in program.state or name in program.variables else name
    return parameter(name, value.astype(like.dtype), trainable=like.kind == "parameter")
