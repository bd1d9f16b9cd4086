"""Builds a program from an ONNX model, node by node."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, ValueInfoProto, helper

from graphdrop import ops
from graphdrop.base.errors import FormatError, reason_at
from graphdrop.ir.op import Origin, needed_ops
from graphdrop.ir.program import Program
from graphdrop.ir.scope import Building
from graphdrop.ir.sizes import Dim, symbol
from graphdrop.ir.types import FLOAT32, Array, TensorType
from graphdrop.ir.variable import Variable
from graphdrop.onnx.importer.evaluation import Evaluator
from graphdrop.onnx.importer.files import dtype_of, read_tensors
from graphdrop.onnx.importer.idioms import recognised
from graphdrop.onnx.importer.normalizing import label, normalized
from graphdrop.onnx.importer.operators import READERS
from graphdrop.onnx.importer.operators.node import Node, as_typed
from graphdrop.onnx.importer.operators.random import stream_of
from graphdrop.onnx.importer.weights import Tensors
from graphdrop.onnx.metadata import metadata_of
from graphdrop.onnx.standard import ATTRIBUTES

MAX_AXES = 32
# What exporters call a size that they know nothing about, and so is not the same everywhere.
_UNNAMED = ("", "?", "None", "-1")


def to_program(model: ModelProto, source: str, folder: str = "") -> Program:
    """The program that `model` describes, which uses it up. Errors name `source`."""
    with _blaming(source):
        metadata = metadata_of(model)
        graph, initializers = normalized(model, folder)
        importer = _Importer(graph, initializers, source)
    for node in graph.node:
        with importer.building(f"the {node.op_type} node {label(node)!r}"):
            importer.read(node)
    program = importer.finish()
    program.metadata = metadata
    return program


@contextmanager
def _blaming(location: str) -> Iterator[None]:
    """The readers take a file at its word, so a malformed node may fail in any of these ways."""
    try:
        yield
    except (ValueError, TypeError, ArithmeticError, LookupError) as error:
        reason = reason_at(error, location)
        raise FormatError(f"cannot load {location}: {reason}") from error


class _Importer:
    def __init__(self, graph: GraphProto, initializers: dict[str, Array], source: str) -> None:
        self.graph, self.source = graph, source
        self.program = _program_for(graph)
        self.tensors = Tensors(self.program, initializers, graph)
        self.values: dict[str, Variable] = {}
        self.evaluators = Evaluator(self.program.state), Evaluator({})
        self.read_names = {name for node in graph.node for name in node.input if name}
        self.read_names.update(output.name for output in graph.output)
        self._declare([value for value in graph.input if value.name not in initializers])

    @contextmanager
    def building(self, part: str) -> Iterator[None]:
        location = f"{part} of {self.source}"
        with _blaming(location), Building(self.program, Origin(location)):
            yield

    def read(self, proto: NodeProto) -> None:
        if self.read_names.isdisjoint(proto.output):
            return
        if proto.op_type == "Identity" and proto.input[0] in self.tensors.arrays:
            self.tensors.copy(proto.output[0], proto.input[0])
            return
        node = Node(proto.op_type, [y in self.read_names for y in proto.output], *self.evaluators)
        inputs = [self._value(x, node.kind, i) if x else None for i, x in enumerate(proto.input)]
        with self.program.recording() as added:
            results: Any = READERS[node.kind](node, *inputs, **_attributes(proto))
            if isinstance(results, Variable):
                results = [recognised(node, results)]
        if isinstance(results, np.ndarray):
            self.tensors.arrays[proto.output[0]] = results
            return
        unnamed = {y for op in added for y in op.outputs}
        for position, name in enumerate(proto.output):
            if node.wants(position):
                if position >= len(results):
                    raise ValueError(f"it has no result for its output {name!r}")
                self._bind(name, results[position], results[position] in unnamed)

    def finish(self) -> Program:
        """The program without the chains that were evaluated or replaced."""
        program, outputs = self.program, []
        for name in (output.name for output in self.graph.output):
            with self.building(f"the output {name!r}"):
                value = self._value(name)
                is_named = name in program.variables
                outputs.append(program.var(name) if is_named else ops.identity(value, name=name))
        kept = needed_ops(program.ops, outputs)
        in_use = {*program.inputs, *program.needed_declarations(kept, outputs)}
        for unused in set(program.declarations) - in_use:
            program.state.remove(unused.name)
        return program.extract(kept, [v for v in program.declarations if v in in_use], outputs)

    def _declare(self, inputs: list[ValueInfoProto]) -> None:
        taken = {dim.dim_param for value in inputs for dim in value.type.tensor_type.shape.dim}

        def size_of(dim: Any) -> Dim:
            if dim.HasField("dim_value") and dim.dim_value >= 0:
                return int(dim.dim_value)
            is_named = dim.dim_param not in _UNNAMED
            return symbol(dim.dim_param if is_named else self.program.lineage.fresh("n", taken))

        for value in inputs:
            declared = value.type.tensor_type
            type = TensorType(dtype_of(declared.elem_type), tuple(map(size_of, declared.shape.dim)))
            self.values[value.name] = self.program.declare(value.name, type, "input", self.source)

    def _value(self, name: str, reader: str = "", position: int = 0) -> Variable:
        if name in self.tensors.arrays:
            return self.tensors.variable(name, reader, position)
        return self.values[name]

    def _bind(self, name: str, value: Variable, is_new: bool) -> None:
        """A node that changes nothing leaves no op, so its result goes by its input's name."""
        if value.ndim > MAX_AXES:
            raise ValueError(f"its result has over {MAX_AXES} axes")
        if is_new:
            self.program.rename(value, Variable(self.program, name, value.type, "result", ""))
        self.values[name] = value


def _program_for(graph: GraphProto) -> Program:
    """An empty program that will not give its own ops the file's names or streams."""
    seeds = [a for node in graph.node for a in node.attribute if a.name == "seed"]
    program = Program(seed=0 if seeds else None)  # A file with seeds asks for repeatable draws.
    for seed in seeds:
        program.lineage.reserve("#streams", stream_of(_attribute(seed)) or 0)
    names = [value.name for value in graph.input] + [y for node in graph.node for y in node.output]
    for name in names:
        if name.isdecimal() and len(name) < 19:
            program.lineage.reserve("", int(name))
    return program


def _attributes(node: NodeProto) -> dict[str, Any]:
    attributes = {}
    for attribute in node.attribute:
        name = re.sub("([A-Z])", r"_\1", attribute.name).lower()
        if name not in _understood(node.op_type):
            raise ValueError(f"its attribute {attribute.name!r} is not supported")
        attributes[name] = _attribute(attribute)
    return attributes


@functools.cache
def _understood(kind: str) -> list[str]:
    return [*inspect.getfullargspec(READERS[kind]).kwonlyargs, *ATTRIBUTES.get(kind, ())]


def _attribute(attribute: AttributeProto) -> Any:
    if attribute.type == AttributeProto.TENSOR:
        return read_tensors([attribute.t], "")[0]
    value = helper.get_attribute_value(attribute)
    if isinstance(value, float):
        return as_typed(np.array(value, FLOAT32))
    return value.decode() if isinstance(value, bytes) else value
