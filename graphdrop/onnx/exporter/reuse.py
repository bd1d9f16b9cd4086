"""Writes what no pass has changed with the nodes of the file that it was loaded from.

In a test program's file, equal nodes and constants are merged.
"""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper

from graphdrop.ir.program import Program
from graphdrop.ir.types import Array
from graphdrop.ir.variable import Variable
from graphdrop.onnx import graphs
from graphdrop.onnx.exporter.builder import Builder
from graphdrop.onnx.exporter.cones import SMALL, Cones, Folded, Operand, SameShape
from graphdrop.onnx.exporter.matching import Leaf, constant_in
from graphdrop.onnx.source import Source


class Reuse(Cones):
    def __init__(self, program: Program, source: Source, builder: Builder) -> None:
        super().__init__(program, source, builder)
        # What the new graph calls the program's values, and the file's.
        self._names: dict[Variable, str] = {}
        self._latest: dict[str, str] = {}
        self._by_type: dict[Hashable, str] = {}
        self._written: dict[Hashable, list[str]] = {}
        self._copies: dict[str, list[tuple[str, Array]]] = {}

    def note(self, value: Variable, name: str) -> None:
        """Learn what the new graph calls a value. Each must come after those that it needs."""
        self._names[value] = name
        self._by_type[value.type] = self._by_type[value.shape,] = name

    def write(self, value: Variable) -> str:
        """Add the nodes of a value that has been planned."""
        results: dict[str, str] = {}
        for at, operands in sorted(self._cones[value].items()):
            names = {name: self._name(name, x, results) for name, x in operands.items()}
            outputs = self._node(at, names, operands)
            results.update(zip(self._nodes[at].output, outputs, strict=True))
        self._latest.update(results)
        if results:
            return results[self._matcher.name_of(value)]
        if value.name in self._tensors:
            return self._tensor(value.name)
        return self._constant(value.name, constant_in(value))

    def weight(self, value: Variable) -> str:
        """Add a stored value. Copies of one tensor that are still equal are stored once again."""
        if value not in self._names:
            builder, array = self._builder, self._builder.arrays[value.name]
            original = self._source.originals.get(value.name, value.name)
            is_in_file = value.name in self._source.values
            if not is_in_file and original != value.name and original in builder.arrays:
                self.weight(self._program.var(original))  # It has the first claim to the name.
            copies = self._copies.setdefault(original, [])
            first = next((name for name, other in copies if np.array_equal(array, other)), None)
            if first is None:
                is_renamed = not is_in_file and original not in builder.taken
                first = builder.weight(original if is_renamed else value.name, array)
                copies.append((first, array))
            elif is_in_file and value.name in self.producers and not self._is_tidy:
                node = graphs.copied(self._nodes[self.producers[value.name]])
                (first,) = builder.include(node, {node.input[0]: first})
            self._names[value] = first
        return self._names[value]

    def _name(self, name: str, operand: Operand, results: dict[str, str]) -> str:
        if isinstance(operand, Folded):
            return self._constant(name, operand.array)
        if isinstance(operand, SameShape):
            return results.get(name) or self._latest.get(name) or self._like(*operand)
        if isinstance(operand, str):
            if operand in self._tensors:
                return self._tensor(operand)
            return operand if operand in self._inputs else results[operand]
        value = operand.value
        if not operand.is_transposed:
            return self.weight(value) if value.is_stored else self._names[value]
        if (key := (Leaf, value)) not in self._written:
            self._written[key] = [self._builder.weight(name, self._builder.arrays[value.name].T)]
        return self._written[key][0]

    def _like(self, name: str, needs_dtype: bool) -> str:
        """The value itself, or else what it was made from, or else another of its kind."""
        recipes, type = self._source.recipes, self._source.recipes[name].type
        while recipes[name].type == type:
            twin = self._program.variables.get(name)
            if twin is not None and twin.type == type and twin in self._names:
                return self._names[twin]
            if not recipes[name].inputs:
                break
            name = recipes[name].inputs[0]
        if (key := type if needs_dtype else (type.shape,)) not in self._by_type:
            zero = self._builder.constant(0, type.dtype)
            self._by_type[key] = self._builder.expand(zero, type.shape)
        return self._by_type[key]

    def _tensor(self, name: str) -> str:
        if name not in self._written:
            tensor = self._tensors[name]
            if graphs.is_bare(tensor):
                self._written[name] = [self._builder.weight(name, self._source.arrays[name])]
            else:
                self._written[name] = [self._initializer(name, tensor)]
        return self._written[name][0]

    def _constant(self, name: str, array: Array) -> str:
        element = helper.np_dtype_to_tensor_dtype(array.dtype)
        is_raw = array.dtype.kind != "i"  # Small integers take a byte each as numbers.
        return self._initializer(
            name, helper.make_tensor(name, element, array.shape, array, is_raw)
        )

    def _initializer(self, name: str, tensor: TensorProto) -> str:
        is_shared = self._is_tidy and tensor.ByteSize() - len(tensor.name) <= 4 * SMALL
        return self._builder.initializer(name, tensor, is_shared)

    def _node(self, at: int, names: dict[str, str], operands: dict[str, Operand]) -> list[str]:
        node, builder = self._nodes[at], self._builder
        if (tensor := self._hoisted(at)) is not None:
            key: Hashable = at
        elif self._is_tidy and is_pure(node):
            attributes = (attribute.SerializeToString() for attribute in node.attribute)
            inputs = (names.get(name) for name in node.input)
            key = (node.op_type, *attributes, *inputs, *map(bool, node.output))
        else:
            key = (at, *names.values())
        if key in self._written:
            return self._written[key]
        if tensor is not None:
            return self._written.setdefault(key, [self._initializer(node.output[0], tensor)])
        node = graphs.copied(node)
        if node.op_type == "Reshape" and isinstance(shape := operands[node.input[-1]], Folded):
            result = self._source.recipes.get(node.output[0])
            if 0 in shape.array and result and 0 not in result.type.shape:
                node.ClearField("attribute")  # With `allowzero`, a 0 would not copy a size.
        functions = graphs.called([node], builder.source_functions)
        if self._matcher.has_dropout or "Dropout" not in graphs.operators_in([node], functions):
            builder.add_functions(functions.values())
            return self._written.setdefault(key, builder.include(node, names))
        read = [y for y in node.output if y in self._source.values]
        graph = GraphProto(node=[node], output=[ValueInfoProto(name=y) for y in read])
        copies = [graphs.copied(function) for function in functions.values()]
        found = dict(zip(read, builder.include_stripped(graph, copies, names), strict=True))
        return self._written.setdefault(key, [found.get(y, "") for y in self._nodes[at].output])

    def _hoisted(self, at: int) -> TensorProto | None:
        """A Constant node's tensor, unless as an initializer it would load as a weight."""
        node = self._nodes[at]
        if not (self._is_tidy and self._is_constant_node(at) and self._builder.has_initializers):
            return None
        tensor = node.attribute[0].t if node.attribute[0].name == "value" else None
        is_float = tensor and tensor.data_type in (tensor.FLOAT, tensor.FLOAT16, tensor.DOUBLE)
        return None if tensor and is_float and np.prod(tensor.dims) > 1 else tensor


def is_pure(node: NodeProto) -> bool:
    """Whether another node with the same attributes and inputs is sure to give the same."""
    is_standard = node.domain in graphs.STANDARD_DOMAINS and not graphs.bodies(node)
    return is_standard and node.op_type not in (*graphs.RANDOM_OPERATORS, "Dropout", "Identity")
