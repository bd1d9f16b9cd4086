"""Collects the nodes of an ONNX graph, including those that work out run-time sizes."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from graphdrop.ir import sizes
from graphdrop.ir.formula import leaves
from graphdrop.ir.program import Program
from graphdrop.ir.sizes import Dim, Shape, Size
from graphdrop.ir.types import INT64, DType
from graphdrop.ir.variable import Variable
from graphdrop.ops import dropout


class Builder:
    """Values are known by their names in the ONNX graph."""

    def __init__(self, opset: int, program: Program, inputs: Sequence[Variable]) -> None:
        self.opset = opset
        self.program = program
        self.dropout_streams = {
            op.attrs["stream"] for op in leaves(program.ops) if op.definition is dropout
        }
        self.nodes: list[NodeProto] = []
        self.initializers: list[TensorProto] = []
        self._names = set(program.variables)
        self._known: dict[Hashable, str] = {}
        self._axes = {
            size.name: (variable.name, axis)
            for variable in reversed(inputs)
            for axis, size in enumerate(variable.shape)
            if isinstance(size, Size)
        }

    def node(self, kind: str, *inputs: str, **attributes: Any) -> str:
        """Add a node, and return its output."""
        return self.node_with(kind, *inputs, outputs=1, **attributes)[0]

    def node_with(self, kind: str, *inputs: str, outputs: int, **attributes: Any) -> list[str]:
        names = [self._fresh("") for _ in range(outputs)]  # Numbers load as temporaries again.
        label = f"{kind}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, names, name=label, **attributes))
        return names

    def constant(self, value: Any, dtype: DType = INT64) -> str:
        with np.errstate(over="ignore"):
            array = np.asarray(value, dtype)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._known:
            self._known[key] = self._fresh("constant_")
            self.initializers.append(numpy_helper.from_array(array, self._known[key]))
        return self._known[key]

    def cast(self, value: str, dtype: DType) -> str:
        return self.node("Cast", value, to=helper.np_dtype_to_tensor_dtype(dtype))

    def reshape(self, value: str, shape: Shape) -> str:
        if sum(isinstance(size, Size) for size in shape) == 1 and 0 not in shape:
            shape = tuple(-1 if isinstance(size, Size) else size for size in shape)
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
        return self.node("Concat", *map(self._size, dims), axis=0)

    def scalar(self, dim: Dim) -> str:
        return self.constant(dim) if isinstance(dim, int) else self.reshape(self._size(dim), ())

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
            return self.node("Gather", self.node("Shape", name), self.constant([axis]))
        a, b = map(self._size, factor.operands)
        if factor.function is not sizes.floor_divide:
            return self.node("Max" if factor.function is sizes.maximum else "Min", a, b)
        b = self.node("Max", b, self._size(1))
        return self.node("Div", self.node("Sub", a, self.node("Mod", a, b)), b)  # Div truncates.

    def _chain(self, kind: str, values: Sequence[str]) -> str:
        return functools.reduce(lambda a, b: self.node(kind, a, b), values)

    def _fresh(self, stem: str) -> str:
        number = len(self._names)
        while (name := f"{stem}{number}") in self._names:
            number += 1
        self._names.add(name)
        return name
