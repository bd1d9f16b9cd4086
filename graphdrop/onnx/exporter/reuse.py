"""Writes what no pass has changed with the nodes of the file that it was loaded from.

A value's *cone* is its node in that file and those behind it, back to its leaves. So it has the
chain that was read as one op, and the nodes that work out its shapes and settings.

A test program's file is tidied too: idle nodes go, equal nodes and constants are merged, and what
follows from fixed sizes alone is a constant.
"""

from __future__ import annotations

from collections.abc import Container, Hashable
from typing import NamedTuple, TypeAlias

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper

from graphdrop import ops
from graphdrop.ir.program import Program
from graphdrop.ir.types import INT64, Array
from graphdrop.ir.variable import Variable
from graphdrop.onnx import graphs, nested_dropout
from graphdrop.onnx.exporter.builder import Builder, constant_shape
from graphdrop.onnx.exporter.matching import Leaf, Matcher, constant_in
from graphdrop.onnx.source import Source

# About the bytes of the one node that a constant replaces at the least.
_SMALL = 64
# By operator, the input of which only the shape, or the type, is read.
_READS_SHAPE = dict.fromkeys(graphs.SHAPE_READERS, 0)
_READS_TYPE = {"CastLike": 1, "EyeLike": 0, "RandomNormalLike": 0, "RandomUniformLike": 0}


class _Like(NamedTuple):
    """Any value with the shape, or the whole type, that the program's value `name` had."""

    name: str
    needs_dtype: bool


class _Fixed(NamedTuple):
    array: Array


# A string is a name in the file: of an input, a tensor, or a node's result.
_Operand: TypeAlias = Leaf | _Like | _Fixed | str
# By the position of each node in the file, what it is to read for each of its names.
_Cone: TypeAlias = dict[int, dict[str, _Operand]]


class Reuse:
    def __init__(self, program: Program, source: Source, builder: Builder) -> None:
        self._program, self._source, self._builder = program, source, builder
        self._matcher, self._is_tidy = Matcher(program, source), builder.is_tidying
        graph = source.model.graph
        self._nodes = list(graph.node)
        self._tensors = {tensor.name: tensor for tensor in graph.initializer}
        self._inputs = {x.name for x in graph.input}.difference(self._tensors)
        self.producers = {y: at for at, node in enumerate(self._nodes) for y in node.output if y}
        self._cones: dict[Variable, _Cone] = {}
        # What the new graph calls the program's values, and the file's.
        self._names: dict[Variable, str] = {}
        self._latest: dict[str, str] = {}
        self._by_type: dict[Hashable, str] = {}
        self._written: dict[Hashable, list[str]] = {}
        self._copies: dict[str, list[tuple[str, Array]]] = {}

    def plan(self, value: Variable) -> list[Variable] | None:
        """The values that the file's nodes need to give this one. None if they cannot."""
        if self._only_renames(value) or (match := self._matcher.match(value)) is None:
            return None
        if self._has_changed_sibling(value):
            return None
        leaves = match.leaves
        cone: _Cone = {}
        is_whole = value.name in self._tensors
        pending = [] if is_whole else [(self.producers[self._matcher.name_of(value)], False)]
        while pending:
            at, is_aside = pending.pop()
            if at in cone:
                continue
            node, operands = self._nodes[at], cone.setdefault(at, {})
            if match.lacks_dropout and self._holds(node, graphs.RANDOM_OPERATORS):
                return None  # That dropout may be spelt out, and so not be found there.
            for name in graphs.reads(node):
                if (operand := self._operand(name, node, leaves, is_aside)) is None:
                    return None
                operands[name] = operand
            if value.name not in self._source.sealed:
                self._fix_shape(node, operands, value)
            is_aside |= node.op_type in _READS_SHAPE
            results = [x for x in operands.values() if isinstance(x, str) and x in self.producers]
            pending += [(self.producers[x], is_aside) for x in results]
        if self._is_tidy and self._is_smaller_stored(value, cone):
            cone = {}
        self._cones[value] = cone
        operands_of_all = (x for operands in cone.values() for x in operands.values())
        return [x.value for x in operands_of_all if isinstance(x, Leaf)]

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

    def _has_changed_sibling(self, value: Variable) -> bool:
        """Whether its node has a body, and must be written anew for another of its results."""
        at = self.producers.get(self._matcher.name_of(value))
        if at is None or not graphs.bodies(node := self._nodes[at]):
            return False
        results = (self._program.variables.get(name) for name in node.output)
        matches = [self._matcher.match(y) for y in results if y is not None and y is not value]
        draws = self._holds(node, graphs.RANDOM_OPERATORS)
        return any(match is None or (draws and match.lacks_dropout) for match in matches)

    def _is_result(self, operand: _Operand) -> bool:
        return isinstance(operand, str) and operand in self.producers

    def _only_renames(self, value: Variable) -> bool:
        """Whether it is an output whose name the result before it can take."""
        op = value.producer
        if not (self._is_tidy and op and op.definition is ops.identity):
            return False
        return op.inputs[0].producer is not None and not self._program.is_output(op.inputs[0])

    def _is_smaller_stored(self, value: Variable, cone: _Cone) -> bool:
        """Whether it has been folded to a constant that takes fewer bytes than its nodes."""
        if not cone or not self._matcher.is_folded(value.name, value):
            return False
        array, nodes = self._source.known[value.name], [self._nodes[at] for at in cone]
        if array.nbytes <= _SMALL or all(map(self._is_constant_node, cone)):
            return self._is_worth_storing(value.name, array)
        return bool(array.nbytes <= sum(node.ByteSize() for node in nodes))

    def _is_worth_storing(self, name: str, array: Array) -> bool:
        is_computed = name in self.producers and not self._is_constant_node(self.producers[name])
        return is_computed and bool(array.nbytes <= _SMALL)

    def _is_constant_node(self, at: int) -> bool:
        return graphs.operator_of(self._nodes[at]) == "Constant"

    def _operand(
        self, name: str, node: NodeProto, leaves: dict[str, Leaf], is_aside: bool
    ) -> _Operand | None:
        """A node `is_aside` if only the shape of what it leads to is read."""
        source, operator = self._source, graphs.operator_of(node)
        own, is_tidy = source.values.get(name, name), self._is_tidy and name not in source.sealed
        if leaf := leaves.get(name) or (is_tidy and leaves.get(own)):
            return leaf
        recipe, known = source.recipes.get(own), source.known.get(own)
        is_shape = name in self.producers and self._nodes[self.producers[name]].op_type == "Shape"
        may_fold = is_tidy or (self._is_tidy and is_shape)
        if may_fold and known is not None and self._is_worth_storing(name, known):
            return _Fixed(known)
        plain = own if is_tidy and own in source.values else name
        if recipe is None or name in self._inputs:
            return plain
        position = _READS_SHAPE.get(operator, _READS_TYPE.get(operator))
        if [at for at, x in enumerate(node.input) if x == name] == [position]:
            return _Like(own, operator in _READS_TYPE)
        # The op did not read it, as when it is a setting or only an untaken branch needs it.
        is_data = (
            recipe.inputs
            and known is None
            and (is_aside or graphs.bodies(node) or nested_dropout.is_dropout(node))
        )
        if recipe.is_stored or is_data:
            twin = self._program.variables.get(own)
            return Leaf(twin) if twin is not None and twin.type == recipe.type else None
        return plain

    def _fix_shape(self, node: NodeProto, operands: dict[str, _Operand], value: Variable) -> None:
        """Give a Reshape a constant in place of the nodes that work out its shape, if one does."""
        if self._is_tidy and graphs.operator_of(node) == "Reshape" and node.output[0] == value.name:
            x, shape = operands[node.input[0]], node.input[-1]
            is_computed = self._is_result(operands[shape]) or isinstance(operands[shape], Leaf)
            if len(operands) == 2 and isinstance(x, Leaf) and is_computed:
                sizes = constant_shape(x.value.shape, value.shape)
                at = self.producers.get(shape)
                if sizes is not None and at is not None and not self._is_constant_node(at):
                    operands[shape] = _Fixed(np.array(sizes, INT64))

    def _name(self, name: str, operand: _Operand, results: dict[str, str]) -> str:
        if isinstance(operand, _Fixed):
            return self._constant(name, operand.array)
        if isinstance(operand, _Like):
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
        is_shared = self._is_tidy and tensor.ByteSize() - len(tensor.name) <= 4 * _SMALL
        return self._builder.initializer(name, tensor, is_shared)

    def _node(self, at: int, names: dict[str, str], operands: dict[str, _Operand]) -> list[str]:
        node, builder = self._nodes[at], self._builder
        if (tensor := self._hoisted(at)) is not None:
            key: Hashable = at
        elif self._is_tidy and _is_pure(node):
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
        if node.op_type == "Reshape" and isinstance(shape := operands[node.input[-1]], _Fixed):
            result = self._source.recipes.get(node.output[0])
            if 0 in shape.array and result and 0 not in result.type.shape:
                node.ClearField("attribute")  # With `allowzero`, a 0 would not copy a size.
        called = graphs.called([node], builder.source_functions).values()
        if self._matcher.has_dropout or not self._holds(node, ["Dropout"]):
            builder.add_functions(called)
            return self._written.setdefault(key, builder.include(node, names))
        read = [y for y in node.output if y in self._source.values]
        graph = GraphProto(node=[node], output=[ValueInfoProto(name=y) for y in read])
        functions = [graphs.copied(function) for function in called]
        found = dict(zip(read, builder.include_stripped(graph, functions, names), strict=True))
        return self._written.setdefault(key, [found.get(y, "") for y in self._nodes[at].output])

    def _holds(self, node: NodeProto, operators: Container[str]) -> bool:
        """Whether it is one of those, or has one in its bodies or functions."""
        functions = graphs.called([node], self._builder.source_functions).values()
        inner = graphs.walk([node, *(each for function in functions for each in function.node)])
        return any(graphs.operator_of(each) in operators for each in inner)

    def _hoisted(self, at: int) -> TensorProto | None:
        """A Constant node's tensor, unless as an initializer it would load as a weight."""
        node = self._nodes[at]
        if not (self._is_tidy and self._is_constant_node(at) and self._builder.has_initializers):
            return None
        tensor = node.attribute[0].t if node.attribute[0].name == "value" else None
        is_float = tensor and tensor.data_type in (tensor.FLOAT, tensor.FLOAT16, tensor.DOUBLE)
        return None if tensor and is_float and np.prod(tensor.dims) > 1 else tensor


def _is_pure(node: NodeProto) -> bool:
    """Whether another node with the same attributes and inputs is sure to give the same."""
    is_standard = node.domain in graphs.STANDARD_DOMAINS and not graphs.bodies(node)
    return is_standard and node.op_type not in (*graphs.RANDOM_OPERATORS, "Dropout", "Identity")
