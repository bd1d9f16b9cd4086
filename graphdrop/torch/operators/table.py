"""The readers by operator. Each takes a `Result` and the operator's arguments, all filled in."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

from graphdrop import ops
from graphdrop.ir.sizes import Shape
from graphdrop.ir.types import BOOL, INT32, INT64, DType
from graphdrop.ir.variable import Variable
from graphdrop.ops.primitives.views import reshaped
from graphdrop.ops.promotion import as_variable

Reader: TypeAlias = Callable[..., Any]
R = TypeVar("R", bound=Reader)

_READERS: dict[str, Reader] = {}
# The keywords that say only where a result lies, or what its `Result` says already.
_IGNORED = {"dtype", "layout", "device", "pin_memory", "memory_format", "generator"}
_IGNORED |= {"non_blocking", "requires_grad", "output_dtype"}


class Result(NamedTuple):
    """What PyTorch says of an operator's first result. A reader's is cast to this dtype."""

    dtype: DType
    shape: Shape
    node: Any

    def filled(self, value: Any) -> Variable:
        """`value`, which is a number, a size or a Variable, in every position."""
        if not isinstance(value, Variable):
            return ops.fill_constant(shape=self.shape, dtype=self.dtype.name, value=value)
        return stretched(value.astype(self.dtype), self.shape)

    def wrapped(self, x: Variable) -> Variable:
        """We hold integers of 8 and 16 bits as int32, so their overflow has to be spelt out."""
        dtype = self.node.meta["val"].dtype
        if self.dtype != INT32 or dtype.itemsize == INT32.itemsize or x.dtype == BOOL:
            return x
        count: int = 256**dtype.itemsize
        least = -count // 2 if dtype.is_signed else 0
        return (x.astype(INT64) - least) % count + least


def reads(names: str) -> Callable[[R], R]:
    """A name such as "max" stands for each overload that has no reader such as "max.dim"."""

    def register(reader: R) -> R:
        for name in names.split():
            _READERS[name if "::" in name else f"aten::{name}"] = reader
        return reader

    return register


def reader_of(operator: Any) -> Reader | None:
    if (schema := getattr(operator, "_schema", None)) is None:
        return None
    overload = f"{schema.name}.{schema.overload_name or 'default'}"
    return _READERS.get(overload) or _READERS.get(schema.name)


def arguments_of(node: Any) -> tuple[list[Any], dict[str, Any]]:
    args, kwargs = list(node.args), {}
    for argument in node.target._schema.arguments[len(args) :]:
        value = node.kwargs.get(argument.name, argument.default_value)
        if not argument.kwarg_only:
            args.append(value)
        elif argument.name not in _IGNORED:
            kwargs[argument.name] = value
    return args, kwargs


def stretched(value: Any, shape: Shape) -> Variable:
    """`broadcast_to`, if there is anything to change. Leading axes of size 1 may go, too."""
    x = as_variable(value)
    x = reshaped(x, x.shape[max(x.ndim - len(shape), 0) :])
    return x if x.shape == shape else ops.broadcast_to(x, shape=shape)


def present(*values: Variable | None) -> list[Variable]:
    return [value for value in values if value is not None]
