"""Adds a node's ops to the program: through its reader, or through the nodes it stands for."""

from __future__ import annotations

import functools
import inspect
import re
from collections import ChainMap
from collections.abc import MutableMapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from onnx import AttributeProto, GraphProto, NodeProto, TypeProto, helper

from graphdrop import ops
from graphdrop.ir.op import Op
from graphdrop.ir.program import Program
from graphdrop.ir.scope import Building, current_origin
from graphdrop.ir.types import FLOAT32, as_typed
from graphdrop.ir.variable import Variable
from graphdrop.onnx import graphs
from graphdrop.onnx.importer.evaluation import Evaluator, NotKnownError
from graphdrop.onnx.importer.files import read_tensors
from graphdrop.onnx.importer.operators import READERS
from graphdrop.onnx.importer.operators.node import SEALED, Node
from graphdrop.onnx.importer.translating import Translator
from graphdrop.onnx.importer.weights import Tensors
from graphdrop.onnx.standard import ATTRIBUTES
from graphdrop.ops.primitives.views import reshaped
from graphdrop.transforms.idioms import recognised

# A string is a tensor's name: what it becomes depends on the node that first reads it.
Operand: TypeAlias = Variable | str
Scope: TypeAlias = MutableMapping[str, Operand]


class NodeReader:
    def __init__(self, program: Program, tensors: Tensors, translator: Translator) -> None:
        self._program, self._tensors, self._translator = program, tensors, translator
        self.settings, self.constants = Evaluator(program.state), Evaluator({})
        self._counting = Evaluator({})

    def variable(self, operand: Operand, reader: str = "", position: int = 0) -> Variable:
        if isinstance(operand, str):
            return self._tensors.variable(operand, reader, position)
        return operand

    def results(
        self, node: NodeProto, scope: Scope, wanted: Sequence[bool], opset: int
    ) -> dict[str, Operand]:
        """By name, the node's outputs that are `wanted`."""
        inputs = [scope[name] if name else None for name in node.input]
        found: Sequence[Operand | None]
        if not self._translator.can_read(node):
            raise ValueError(f"it holds {graphs.operator_of(node)}, which is not supported")
        if not self._translator.is_direct(node, opset):
            found = self._translated(node, inputs, wanted, opset)
        elif node.op_type == "If":
            found = self._chosen(node, scope, opset)
        elif node.op_type == "Identity" and isinstance(inputs[0], str):
            found = inputs
        else:
            found = self._read(node, inputs, wanted, functools.partial(self._body, scope, opset))
        results = {}
        for position, name in enumerate(node.output):
            if wanted[position]:
                if position >= len(found) or (result := found[position]) is None:
                    raise ValueError(f"it has no result for its output {name!r}")
                results[name] = result
        return results

    def _read(
        self,
        proto: NodeProto,
        operands: Sequence[Operand | None],
        wanted: Sequence[bool],
        inner: Any,
    ) -> Sequence[Operand | None]:
        node = Node(proto.op_type, wanted, self.settings, self.constants, self._counting, inner)
        inputs = [
            x if x is None else self.variable(x, node.kind, i) for i, x in enumerate(operands)
        ]
        with self._sealing(node.kind in SEALED):
            results: Any = READERS[node.kind](node, *inputs, **_attributes(proto))
        if isinstance(results, np.ndarray):
            return [self._tensors.add(results, proto.output[0])]
        return (
            [recognised(node.scalar, results)] if isinstance(results, Variable) else list(results)
        )

    def _translated(
        self, node: NodeProto, inputs: Sequence[Operand | None], wanted: Sequence[bool], opset: int
    ) -> list[Operand | None]:
        with_sizes = graphs.callee(node) not in self._translator.functions and opset >= 18
        types = [None if x is None else self._type_of(x, with_sizes) for x in inputs]
        graph, opset = self._translator.translated(node, types, wanted, opset)
        given = [x for x in inputs if x is not None]
        scope: Scope = {formal.name: x for formal, x in zip(graph.input, given, strict=False)}
        named = [position for position, name in enumerate(node.output) if name]
        outputs = {at: y.name for at, y in zip(named, graph.output, strict=False) if wanted[at]}
        self._graph(graph, scope, list(outputs.values()), opset)
        return [scope[outputs[at]] if at in outputs else None for at in range(len(wanted))]

    def _type_of(self, operand: Operand, with_sizes: bool) -> TypeProto:
        value = self._tensors.arrays[operand] if isinstance(operand, str) else operand
        shape = [size if with_sizes and isinstance(size, int) else None for size in value.shape]
        return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), shape)

    def _graph(self, graph: GraphProto, scope: Scope, outputs: Sequence[str], opset: int) -> None:
        """Read into `scope` what `outputs` need of an inner graph."""
        for tensor, array in zip(
            graph.initializer, read_tensors(graph.initializer, ""), strict=True
        ):
            scope[tensor.name] = self._tensors.add(array, tensor.name, is_initializer=True)
        nodes = graphs.live_nodes(graph.node, outputs)
        read = {*outputs, *(name for node in nodes for name in graphs.reads(node))}
        with self._sealing(sum(node.op_type != "Constant" for node in nodes) > 1):
            for node in nodes:
                scope.update(self.results(node, scope, [y in read for y in node.output], opset))

    def _sealing(self, is_sealed: bool) -> Building:
        origin = current_origin()
        return Building(self._program, origin._replace(is_sealed=True) if is_sealed else origin)

    def _body(
        self, scope: Scope, opset: int, graph: GraphProto, inputs: Sequence[Variable] = ()
    ) -> list[Variable]:
        formals: Scope = {formal.name: x for formal, x in zip(graph.input, inputs, strict=True)}
        inner, outputs = ChainMap(formals, scope), [y.name for y in graph.output]
        self._graph(graph, inner, outputs, opset)
        return [self.variable(inner[y]) for y in outputs]

    def _chosen(self, node: NodeProto, scope: Scope, opset: int) -> Sequence[Operand]:
        """An If's results: one branch's, or else a choice between both by the run-time sizes."""
        branches = {attribute.name: attribute.g for attribute in node.attribute}

        def branch(name: str) -> list[Operand]:
            inner, outputs = ChainMap({}, scope), [y.name for y in branches[name].output]
            self._graph(branches[name], inner, outputs, opset)
            return [inner[y] for y in outputs]

        condition = self.variable(scope[node.input[0]])
        try:
            return branch("then_branch" if self.constants(condition).item() else "else_branch")
        except NotKnownError:
            if not _follows_from_sizes(condition):
                raise
        with self._program.recording() as added:
            sides = [[*map(self.variable, branch(f"{name}_branch"))] for name in ("then", "else")]
        # Both are computed, so neither may fail or write where the file would not have run it.
        may_fail = any(op.signature.requirements or op.writes or _checks(op) for op in added)
        if may_fail or [y.type for y in sides[0]] != [y.type for y in sides[1]]:
            raise ValueError("its branches differ in their shapes, or in the sizes they accept")
        return [ops.where(reshaped(condition, ()), *pair) for pair in zip(*sides, strict=True)]


def _follows_from_sizes(value: Variable) -> bool:
    pending, seen = [value], set()
    while pending:
        if (op := pending.pop().producer) is None or op.is_random:
            return False
        if op not in seen:
            seen.add(op)
            pending += op.inputs
    return True


def _checks(op: Op) -> bool:
    """Whether it may refuse its inputs' values, as an op that takes indices does."""
    return any(x.dtype.kind == "i" for x in op.inputs) and any(
        x.dtype.kind == "f" for x in op.inputs
    )


def _attributes(node: NodeProto) -> dict[str, Any]:
    attributes = {}
    for attribute in node.attribute:
        name = re.sub("([A-Z])", r"_\1", attribute.name).lower()
        if name not in _understood(node.op_type):
            raise ValueError(f"its attribute {attribute.name!r} is not supported")
        attributes[name] = value_of(attribute)
    return attributes


@functools.cache
def _understood(kind: str) -> list[str]:
    return [*inspect.getfullargspec(READERS[kind]).kwonlyargs, *ATTRIBUTES.get(kind, ())]


def value_of(attribute: AttributeProto) -> Any:
    if attribute.type == AttributeProto.TENSOR:
        return read_tensors([attribute.t], "")[0]
    value = helper.get_attribute_value(attribute)
    if isinstance(value, float):
        return as_typed(np.array(value, FLOAT32))
    return value.decode() if isinstance(value, bytes) else value
