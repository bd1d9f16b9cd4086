"""Finds the nodes of its file that still compute a value of a program.

A value's *cone* is its node in that file and those behind it, back to its leaves. So it has the
chain that was read as one op, and the nodes that work out its shapes and settings. In a test
program, idle nodes are left out of it, and what follows from fixed sizes alone is a constant.
"""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

import numpy as np
from onnx import NodeProto

from graphdrop import ops
from graphdrop.ir.program import Program
from graphdrop.ir.types import INT64, Array
from graphdrop.ir.variable import Variable
from graphdrop.onnx import graphs, nested_dropout
from graphdrop.onnx.exporter.builder import Builder, constant_shape
from graphdrop.onnx.exporter.matching import Leaf, Matcher
from graphdrop.onnx.source import Source

# About the bytes of the one node that a constant replaces at the least.
SMALL = 64
# By operator, the input of which only the shape, or the type, is read.
_READS_SHAPE = dict.fromkeys(graphs.SHAPE_READERS, 0)
_READS_TYPE = {"CastLike": 1, "EyeLike": 0, "RandomNormalLike": 0, "RandomUniformLike": 0}


class SameShape(NamedTuple):
    """Any value with the shape, or the whole type, that the program's value `name` had."""

    name: str
    needs_dtype: bool


class Folded(NamedTuple):
    """A constant in place of the nodes that computed it."""

    array: Array


# A string is a name in the file: of an input, a tensor, or a node's result.
Operand: TypeAlias = Leaf | SameShape | Folded | str
# By the position of each node in the file, what it is to read for each of its names.
_Cone: TypeAlias = dict[int, dict[str, Operand]]


class Cones:
    def __init__(self, program: Program, source: Source, builder: Builder) -> None:
        self._program, self._source, self._builder = program, source, builder
        self._matcher, self._is_tidy = Matcher(program, source), builder.is_tidying
        graph = source.model.graph
        self._nodes = list(graph.node)
        self._tensors = {tensor.name: tensor for tensor in graph.initializer}
        self._inputs = {x.name for x in graph.input}.difference(self._tensors)
        self.producers = {y: at for at, node in enumerate(self._nodes) for y in node.output if y}
        self._cones: dict[Variable, _Cone] = {}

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
            at, is_for_shape = pending.pop()
            if at in cone:
                continue
            node, operands = self._nodes[at], cone.setdefault(at, {})
            if match.lacks_dropout and graphs.draws([node], self._builder.source_functions):
                return None  # That dropout may be spelt out, and so not be found there.
            for name in graphs.reads(node):
                if (operand := self._operand(name, node, leaves, is_for_shape)) is None:
                    return None
                operands[name] = operand
            if value.name not in self._source.sealed:
                self._fix_shape(node, operands, value)
            is_for_shape |= node.op_type in _READS_SHAPE
            results = filter(self._is_result, operands.values())
            pending += [(self.producers[x], is_for_shape) for x in results]
        if self._is_tidy and self._is_smaller_stored(value, cone):
            cone = {}
        self._cones[value] = cone
        operands_of_all = (x for operands in cone.values() for x in operands.values())
        return [x.value for x in operands_of_all if isinstance(x, Leaf)]

    def _has_changed_sibling(self, value: Variable) -> bool:
        """Whether its node has a body, and must be written anew for another of its results."""
        at = self.producers.get(self._matcher.name_of(value))
        if at is None or not graphs.bodies(node := self._nodes[at]):
            return False
        results = (self._program.variables.get(name) for name in node.output)
        matches = [self._matcher.match(y) for y in results if y is not None and y is not value]
        draws = graphs.draws([node], self._builder.source_functions)
        return any(match is None or (draws and match.lacks_dropout) for match in matches)

    def _is_result(self, operand: Operand) -> bool:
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
        if array.nbytes <= SMALL or all(map(self._is_constant_node, cone)):
            return self._is_worth_storing(value.name, array)
        return bool(array.nbytes <= sum(node.ByteSize() for node in nodes))

    def _is_worth_storing(self, name: str, array: Array) -> bool:
        is_computed = name in self.producers and not self._is_constant_node(self.producers[name])
        return is_computed and bool(array.nbytes <= SMALL)

    def _is_constant_node(self, at: int) -> bool:
        return graphs.operator_of(self._nodes[at]) == "Constant"

    def _operand(
        self, name: str, node: NodeProto, leaves: dict[str, Leaf], is_for_shape: bool
    ) -> Operand | None:
        """A node `is_for_shape` if only the shape of what it leads to is read."""
        source, operator = self._source, graphs.operator_of(node)
        own, is_tidy = source.values.get(name, name), self._is_tidy and name not in source.sealed
        if leaf := leaves.get(name) or (is_tidy and leaves.get(own)):
            return leaf
        recipe, known = source.recipes.get(own), source.known.get(own)
        is_shape = name in self.producers and self._nodes[self.producers[name]].op_type == "Shape"
        may_fold = is_tidy or (self._is_tidy and is_shape)
        if may_fold and known is not None and self._is_worth_storing(name, known):
            return Folded(known)
        plain = own if is_tidy and own in source.values else name
        if recipe is None or name in self._inputs:
            return plain
        position = _READS_SHAPE.get(operator, _READS_TYPE.get(operator))
        if [at for at, x in enumerate(node.input) if x == name] == [position]:
            return SameShape(own, operator in _READS_TYPE)
        # The op did not read it, as when it is a setting or only an untaken branch needs it.
        is_data = (
            recipe.inputs
            and known is None
            and (is_for_shape or graphs.bodies(node) or nested_dropout.is_dropout(node))
        )
        if recipe.is_stored or is_data:
            twin = self._program.variables.get(own)
            return Leaf(twin) if twin is not None and twin.type == recipe.type else None
        return plain

    def _fix_shape(self, node: NodeProto, operands: dict[str, Operand], value: Variable) -> None:
        """Give a Reshape a constant in place of the nodes that work out its shape, if one does."""
        if self._is_tidy and graphs.operator_of(node) == "Reshape" and node.output[0] == value.name:
            x, shape = operands[node.input[0]], node.input[-1]
            is_computed = self._is_result(operands[shape]) or isinstance(operands[shape], Leaf)
            if len(operands) == 2 and isinstance(x, Leaf) and is_computed:
                sizes = constant_shape(x.value.shape, value.shape)
                at = self.producers.get(shape)
                if sizes is not None and at is not None and not self._is_constant_node(at):
                    operands[shape] = Folded(np.array(sizes, INT64))
