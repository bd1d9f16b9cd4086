"""Collects the nodes and tensors of an ONNX graph: new ones, and those taken from a file."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import (
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    TypeProto,
    checker,
    helper,
    numpy_helper,
)

from graphdrop.ir.formula import leaves
from graphdrop.ir.program import Program
from graphdrop.ir.types import INT32, INT64, Array, DType
from graphdrop.onnx import graphs, nested_dropout
from graphdrop.onnx.graphs import Callee
from graphdrop.ops import dropout
from graphdrop.ops.opaque import OPAQUE

# The writers follow opset 13 and later. What they make of these operators also holds from 7 on.
_WRITERS_OPSET, _NUMPY_BROADCASTING = 13, 7
_STABLE = (
    *("Add", "BatchNormalization", "Constant", "Conv", "ConvTranspose", "Div", "Flatten", "Gemm"),
    *("Cast", "Identity", "MatMul", "Mul", "Relu", "Reshape", "Sub", "Transpose"),
)


class Nodes:
    """Values are known by their names in the ONNX graph. `source` is the file it came from."""

    def __init__(self, opset: int, program: Program, source: ModelProto | None = None) -> None:
        self.opset = opset
        self.program = program
        self.dropout_streams = {
            op.attrs["stream"] for op in leaves(program.ops) if op.definition is dropout
        }
        self.streams_in_loops: set[int] = set()
        self.nodes: list[NodeProto] = []
        self.initializers: list[TensorProto] = []
        self.sparse: list[SparseTensorProto] = []
        # The data of the initializers that are left without.
        self.weights: dict[str, Array] = {}
        # What the nodes that came from a file need, and the types of their results.
        self.source_functions = graphs.functions_of(source) if source else {}
        self.functions: dict[Callee, FunctionProto] = {}
        self.domains: dict[str, int] = {}
        self.ir_version = 0
        self.types: dict[str, TypeProto] = {}
        # Before IR 4, an initializer must also be an input.
        self.has_initializers = source is None or source.ir_version >= 4
        self.is_tidying = source is not None and program.is_test
        self.taken = {x.name for x in program.inputs}
        self.arrays = program.state.views([x.name for x in program.declarations if x.is_stored])
        self._names = set(program.variables)
        opaque = [op.attrs["node"] for op in program.ops if op.definition in OPAQUE]
        for model in [source] if source else map(graphs.unpacked, opaque):
            self._names |= graphs.all_names(model.graph)
        # The names of the nodes that came from a file, and of their results.
        self._included: set[str] = set()
        self._from_files: set[str] = set()
        # Among a file's nodes, a name would only add bytes and might be taken.
        self._labels = count() if source is None and not opaque else None
        self._known: dict[Hashable, str] = {}
        self._widened: dict[str, str] = {}

    def claim(self, name: str) -> str:
        """`name`, unless the graph has it already."""
        name = self.fresh("") if name in self.taken else name
        self.taken.add(name)
        return name

    def weight(self, name: str, array: Array) -> str:
        name, element = self.claim(name), helper.np_dtype_to_tensor_dtype(array.dtype)
        self.initializers.append(TensorProto(name=name, data_type=element, dims=array.shape))
        self.weights[name] = array
        return name

    def initializer(self, name: str, tensor: TensorProto, is_shared: bool = False) -> str:
        """Add a copy of `tensor`, unless it `is_shared` with an equal one."""
        key = _key_of(numpy_helper.to_array(tensor)) if is_shared else object()
        if key not in self._known:
            self.initializers.append(graphs.copied(tensor))
            self.initializers[-1].name = self._known[key] = self.claim(name)
        return self._known[key]

    def include(self, node: NodeProto, names: Mapping[str, str]) -> list[str]:
        """Take over a node of another graph, which is to read `names`. Returns its outputs."""
        outputs = {name: self.claim(name) for name in node.output if name}
        graphs.rename(node, {**names, **outputs})
        if node.name and node.name in self._included:  # ONNX Runtime wants them to differ.
            node.name = self.fresh(f"{node.op_type}_")
        self._included.add(node.name)
        self.nodes.append(node)
        self._from_files.update(outputs.values())
        return list(node.output)

    def include_graph(
        self, graph: GraphProto, functions: Iterable[FunctionProto], names: Mapping[str, str]
    ) -> list[str]:
        """The same for a graph's nodes and tensors. An Identity among them is passed over."""
        names = dict(names)
        names.update({t.name: self.initializer(t.name, t) for t in graph.initializer})
        for sparse in map(graphs.copied, graph.sparse_initializer):
            name = sparse.values.name
            sparse.values.name = names[name] = self.claim(name)
            self.sparse.append(sparse)
        for node in map(graphs.copied, graph.node):
            outputs = list(node.output)
            if graphs.operator_of(node) == "Identity" and not node.name and self.program.is_test:
                names[outputs[0]] = names[node.input[0]]
            else:
                names.update(zip(outputs, self.include(node, names), strict=True))
        self.add_functions(functions)
        return [names[y.name] for y in graph.output]

    def include_stripped(
        self, graph: GraphProto, functions: Sequence[FunctionProto], names: Mapping[str, str]
    ) -> list[str]:
        nested_dropout.strip(graph, self.opset)
        for function in functions:
            nested_dropout.strip(function, self.opset)
        return self.include_graph(graph, functions, names)

    def add_functions(self, functions: Iterable[FunctionProto]) -> None:
        for function in functions:
            key = function.domain, function.name, function.overload
            if self.functions.setdefault(key, function) != function:
                raise ValueError(f"the function {function.name!r} is called in two modes")

    def require(self, model: ModelProto) -> None:
        """Note the domains and the IR version that a part of another model needs."""
        used = {node.domain for node in graphs.nodes_in(model)}
        used.difference_update(graphs.STANDARD_DOMAINS)
        self.domains |= {x.domain: x.version for x in model.opset_import if x.domain in used}
        self.ir_version = max(self.ir_version, model.ir_version)

    def widened_input(self, name: str) -> str:
        """The int32 form of an input of 8 or 16 bits."""
        wide = self.cast(name, INT32)
        self._widened[wide] = name
        return wide

    def fuse_input_casts(self) -> None:
        for node in self.nodes if self._widened else ():
            if graphs.operator_of(node) == "Cast":
                graphs.rename(node, {x: self._widened[x] for x in node.input if x in self._widened})

    def rename(self, names: Mapping[str, str]) -> None:
        for node in self.nodes if names else ():
            graphs.rename(node, names)
        for tensor in self.initializers:
            tensor.name = names.get(tensor.name, tensor.name)
        self.weights = {names.get(name, name): array for name, array in self.weights.items()}

    def check_opset(self) -> None:
        """Refuse the writers' nodes that an old opset lacks."""
        context = checker.C.CheckerContext()
        context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": self.opset}
        for node in self.nodes if self.opset < _WRITERS_OPSET else ():
            if not self._from_files.isdisjoint(node.output):
                continue
            if node.op_type not in _STABLE or self.opset < _NUMPY_BROADCASTING:
                raise ValueError(f"opset {self.opset} is too old for {node.op_type}")
            try:
                checker.check_node(node, context)
            except checker.ValidationError as error:
                raise ValueError(f"opset {self.opset} is too old: {error}") from None

    def node(self, kind: str, *inputs: str, **attributes: Any) -> str:
        """Add a node, and return its output."""
        return self.node_with(kind, *inputs, outputs=1, **attributes)[0]

    def node_with(self, kind: str, *inputs: str, outputs: int, **attributes: Any) -> list[str]:
        names = [self.fresh("") for _ in range(outputs)]  # Numbers load as temporaries again.
        label = f"{kind}_{next(self._labels)}" if self._labels else None
        self.nodes.append(helper.make_node(kind, inputs, names, name=label, **attributes))
        return names

    def constant(self, value: Any, dtype: DType = INT64) -> str:
        with np.errstate(over="ignore"):
            array = np.asarray(value, dtype)
        if (key := _key_of(array)) not in self._known:
            self._known[key] = self.fresh("constant_")
            self.initializers.append(numpy_helper.from_array(array, self._known[key]))
        return self._known[key]

    def cast(self, value: str, dtype: DType) -> str:
        return self.node("Cast", value, to=helper.np_dtype_to_tensor_dtype(dtype))

    def fresh(self, stem: str) -> str:
        number = len(self._names)
        while (name := f"{stem}{number}") in self._names:
            number += 1
        self._names.add(name)
        return name


def _key_of(array: Array) -> Hashable:
    return array.dtype, array.shape, array.tobytes()
