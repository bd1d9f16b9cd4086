"""The table of readers, and what a reader may ask about the node it is reading.

A reader takes the Node and then the operator's inputs, as Variables or None. Its keyword-only
parameters are the attributes it understands, in snake case. It returns the results.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np
from onnx import GraphProto

from graphdrop import ops
from graphdrop.ir.sizes import Dim, Shape, Size
from graphdrop.ir.types import DType, as_typed
from graphdrop.ir.variable import Variable
from graphdrop.onnx.importer.evaluation import Evaluator, NotKnownError

Reader: TypeAlias = Callable[..., Variable | Sequence[Variable | None]]
_R = TypeVar("_R", bound=Reader)

READERS: dict[str, Reader] = {}
# The operators that become many ops, which passes must leave together.
SEALED: set[str] = set()


class InvalidNodeError(ValueError):
    """A node that the standard itself rules out, so that it is not kept as an opaque op."""


def reads(*kinds: str, is_sealed: bool = False) -> Callable[[_R], _R]:
    def register(reader: _R) -> _R:
        READERS.update(dict.fromkeys(kinds, reader))
        SEALED.update(kinds if is_sealed else ())
        return reader

    return register


@dataclass(frozen=True)
class Node:
    kind: str
    # For each of the node's outputs, whether anything reads it.
    is_read: Sequence[bool]
    # A setting may come from a weight, but arithmetic on weights must stay for them to train.
    settings: Evaluator
    constants: Evaluator
    # It also knows a Loop's integers, as symbols.
    counting: Evaluator
    # Adds the ops of one of the node's bodies on these inputs, and gives its results.
    inner: Callable[[GraphProto, Sequence[Variable]], list[Variable]]

    def wants(self, output: int) -> bool:
        return output < len(self.is_read) and self.is_read[output]

    def sizes(self, value: Variable) -> list[Dim]:
        """The elements of an input that must be known now, but for the run-time sizes in it."""
        return [item if isinstance(item, Size) else int(item) for item in self.settings(value).flat]

    def numbers(self, value: Variable) -> list[Any]:
        """The elements of an input that must be known now, in full."""
        array = self.settings(value)
        if array.dtype == object:
            raise ValueError(f"expected fixed numbers, got the run-time sizes {array.tolist()}")
        return list(array.ravel().tolist())

    def optional(self, value: Variable | None) -> list[Any] | None:
        return None if value is None else self.numbers(value)

    def scalar(self, value: Variable) -> Any:
        """The number in `value`, if that is a constant of one element, and else None."""
        if any(size != 1 for size in value.shape):
            return None
        try:
            array = self.constants(value)
        except NotKnownError:
            return None
        return None if array.dtype == object else as_typed(array)


def supported(name: str, value: Any, *allowed: Any) -> Any:
    if value not in allowed:
        # The readers know all that the standard allows of words and flags, but not of numbers.
        error = InvalidNodeError if isinstance(value, str) or allowed == (0, 1) else ValueError
        raise error(f"{name}={value!r} is not supported; expected one of {list(allowed)}")
    return value


def filled(shape: Shape, dtype: DType, value: float | Dim) -> Variable:
    return ops.fill_constant(shape=shape, dtype=np.dtype(dtype).name, value=value)


def positions(shape: Shape, axis: int) -> Variable:
    """The indices along `axis`, shaped to broadcast against `shape`."""
    line = tuple(size if i == axis else 1 for i, size in enumerate(shape))
    return ops.iota(shape=line, axis=axis)
