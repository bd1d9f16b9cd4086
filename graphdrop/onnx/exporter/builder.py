"""What the writers build with: nodes, and those that work out run-time sizes."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from onnx import ModelProto

from graphdrop.ir import sizes
from graphdrop.ir.program import Program
from graphdrop.ir.sizes import Dim, Shape, Size
from graphdrop.ir.variable import Variable
from graphdrop.onnx.exporter.nodes import Nodes


class Builder(Nodes):
    def __init__(self, opset: int, program: Program, source: ModelProto | None = None) -> None:
        super().__init__(opset, program, source)
        self._axes: dict[str | None, tuple[str, int]] = {}
        self._shapes: dict[Shape, str] = {}
        for x in program.inputs:
            self.note_sizes(x, x.name)

    def note_sizes(self, value: Variable, name: str) -> None:
        """Learn that the run-time sizes of `value` can be read from the shape of `name`."""
        self._shapes.setdefault(value.shape, name)
        for axis, size in enumerate(value.shape):
            if isinstance(size, Size):
                self._axes.setdefault(size.name, (name, axis))

    def reshape(self, value: str, shape: Shape, old: Shape = ()) -> str:
        if (sizes := constant_shape(old, shape)) is not None:
            return self.node("Reshape", value, self.constant(sizes))
        may_be_zero = any(isinstance(size, Size) or size == 0 for size in shape)
        literal_zeros = {"allowzero": 1} if may_be_zero and self.opset >= 14 else {}
        return self.node("Reshape", value, self.shape(shape), **literal_zeros)

    def expand(self, value: str, shape: Shape) -> str:
        return self.node("Expand", value, self.shape(shape)) if shape else value

    def arange(self, length: Dim, first: Dim = 0, step: int = 1) -> str:
        bounds = self.scalar(first), self.scalar(first + length * step), self.constant(step)
        return self.node("Range", *bounds)

    def shape(self, dims: Sequence[Dim]) -> str:
        """A vector of sizes."""
        if all(isinstance(dim, int) for dim in dims):
            return self.constant(dims)
        if len(dims) > 1 and tuple(dims) in self._shapes:
            return self._shape_of(self._shapes[tuple(dims)])
        parts = [self._size(dim) for dim in dims]
        return self.node("Concat", *parts, axis=0) if len(parts) > 1 else parts[0]

    def scalar(self, dim: Dim) -> str:
        if isinstance(dim, int):
            return self.constant(dim)
        if (key := (dim, ())) not in self._known:
            self._known[key] = self.reshape(self._size(dim), ())
        return self._known[key]

    def _size(self, dim: Dim) -> str:
        """One size, as a vector of one element."""
        if isinstance(dim, int):
            return self.constant([dim])
        if dim not in self._known:
            terms = [self._term(factors, times) for factors, times in dim.terms.items()]
            self._known[dim] = self._chain("Add", terms)
        return self._known[dim]

    def _term(self, factors: Sequence[sizes.Factor], times: int) -> str:
        parts = [self._factor(factor) for factor in factors]
        return self._chain("Mul", parts if parts and times == 1 else [*parts, self._size(times)])

    def _factor(self, factor: sizes.Factor) -> str:
        if factor.function is None:
            name, axis = self._axes[factor.name]
            if self.opset >= 15:
                return self.node("Shape", name, start=axis, end=axis + 1)
            return self.node("Gather", self._shape_of(name), self.constant([axis]))
        a, b = map(self._size, factor.operands)
        if factor.function is not sizes.floor_divide:
            return self.node("Max" if factor.function is sizes.maximum else "Min", a, b)
        b = self.node("Max", b, self._size(1))
        return self.node("Div", self.node("Sub", a, self.node("Mod", a, b)), b)  # Div truncates.

    def _shape_of(self, name: str) -> str:
        if (key := ("Shape", name)) not in self._known:
            self._known[key] = self.node("Shape", name)
        return self._known[key]

    def _chain(self, kind: str, values: Sequence[str]) -> str:
        return functools.reduce(lambda a, b: self.node(kind, a, b), values)


def constant_shape(old: Shape, new: Shape) -> list[int] | None:
    """What makes a Reshape from `old` give `new` at any run-time sizes, if a constant can."""
    if 0 in new:
        return None
    if sum(isinstance(size, Size) for size in new) <= 1:
        return [size if isinstance(size, int) else -1 for size in new]
    # A 0 copies the size. Beside it a -1 would be undefined for an empty tensor.
    if all(isinstance(size, int) or old[axis:][:1] == (size,) for axis, size in enumerate(new)):
        return [size if isinstance(size, int) else 0 for size in new]
    return None
