"""The values a program starts from: inputs, parameters and constants."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphdrop import ops
from graphdrop.base.arguments import integer
from graphdrop.base.errors import DTypeError, ShapeError
from graphdrop.base.fluid_names import PADDED
from graphdrop.ir.formula import stored
from graphdrop.ir.scope import current_origin, target_program
from graphdrop.ir.sizes import Dim, Size, symbol
from graphdrop.ir.types import TensorType, as_array, as_dtype, type_of
from graphdrop.ir.variable import Variable


def data(
    name: str, shape: Sequence[Dim | str | None], dtype: Any = "float32", lod_level: int = 0
) -> Variable:
    """Declare an input.

    None or -1 in `shape` is a size given at run time. So is a string, which names the size:
    inputs that use the same name must be fed the same size. `lod_level` only holds its place.

    >>> import graphdrop as gd
    >>> with gd.program_guard(gd.Program()):
    ...     data("images", ["batch", None, 28])
    Variable('images', f32[batch,n0,28])
    """
    program, here = target_program(), current_origin().location
    if lod_level != 0:
        raise ValueError(f"{name!r} cannot have a lod_level: {PADDED}")
    if isinstance(shape, str) or not isinstance(shape, Sequence):
        raise TypeError(f"the shape of {name!r} must be a list of sizes, got {shape!r}")

    def declared(size: Dim | str | None) -> Dim:
        if isinstance(size, str):
            return symbol(size)
        if isinstance(size, Size):
            if size.name is None:
                raise ShapeError(f"an input's size cannot be an expression such as {size}")
            return size
        if size is None or integer(f"a size of {name!r}", size, least=-1) == -1:
            return symbol(program.fresh_size())
        return int(size)

    type = TensorType(as_dtype(dtype), tuple(map(declared, shape)))
    return program.declare(name, type, "input", here)


def parameter(name: str, value: Any, trainable: bool = True) -> Variable:
    """Declare a weight that starts as a copy of `value` and lives in `program.state[name]`."""
    array = as_array(value)
    if trainable and array.dtype.kind != "f":
        raise DTypeError(f"parameter {name!r} must hold floats to train, got {array.dtype}")
    kind: Any = "parameter" if trainable else "state"
    here = current_origin().location
    return stored(type_of(array), lambda: target_program().store(name, array, kind, here))


def constant(value: Any, dtype: Any = None, name: str | None = None) -> Variable:
    """A fixed number or array. Python floats become float32."""
    array = as_array(value, dtype)
    if array.ndim:
        return ops.constant(value=array, name=name)
    return ops.fill_constant(shape=(), dtype=array.dtype.name, value=array.item(), name=name)
