"""Makes an opaque op of a node that cannot be read, with the types that onnx infers for it."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TypeProto, helper, numpy_helper, shape_inference

from graphdrop.ir.sizes import Dim, Size, symbols_in
from graphdrop.ir.types import Array
from graphdrop.ir.variable import Variable
from graphdrop.onnx import graphs, nested_dropout
from graphdrop.onnx.importer.evaluation import Evaluator, NotKnownError
from graphdrop.onnx.importer.files import DTYPES
from graphdrop.onnx.importer.translating import ONNX_ERRORS, Translator
from graphdrop.ops.opaque import opaque, opaque_dropout, opaque_random


class Opaques:
    def __init__(
        self, translator: Translator, constants: Evaluator, fresh_size: Callable[[], str]
    ) -> None:
        self._translator, self._constants, self._fresh_size = translator, constants, fresh_size
        graph = translator.model.graph
        self._declared = {value.name: value.type for value in (*graph.value_info, *graph.output)}
        # ONNX's types of the values that have none of ours.
        self.foreign: dict[Variable, TypeProto] = {}
        # The sizes that depend on values.
        self._unknown: set[str] = set()

    def type_of(self, value: Variable, with_sizes: bool = True) -> TypeProto:
        if value in self.foreign:
            return self.foreign[value]
        element = helper.np_dtype_to_tensor_dtype(value.dtype)
        shape = [str(size) if isinstance(size, Size) else size for size in value.shape]
        return helper.make_tensor_type_proto(element, shape if with_sizes else [None] * value.ndim)

    def is_valid(self, node: NodeProto, inputs: Mapping[str, Variable]) -> bool:
        """Whether the standard accepts the node on inputs of these types."""
        try:
            self._inferred(node, inputs, strict_mode=True, check_type=True)
        except (*ONNX_ERRORS, ValueError):
            return False
        return True

    def add(
        self, node: NodeProto, inputs: Mapping[str, Variable], wanted: Container[str], why: str
    ) -> list[Variable]:
        """The results of an op that stands for `node`, one for each output that is `wanted`."""
        translator = self._translator
        types = {name: self.type_of(x, with_sizes=False) for name, x in inputs.items()}
        model = translator.alone(node, types, translator.opset)
        inferred = self._inferred(node, inputs).output
        for y, found in zip(model.graph.output, inferred, strict=True):
            y.type.CopyFrom(
                found.type if _has_rank(found.type) else self._fallback(y.name, found.type)
            )
        graphs.replace_all(model.graph.output, [y for y in model.graph.output if y.name in wanted])
        nodes = graphs.nodes_in(model)
        draws = sorted(graphs.RANDOM_OPERATORS.intersection(map(graphs.operator_of, nodes)))
        if draws and graphs.operator_of(node) not in draws:
            why += f", and it holds {', '.join(draws)}"
        definition, mode = opaque_random if draws else opaque, dict[str, Any]()
        dropouts = list(filter(nested_dropout.is_dropout, nodes))
        if (trains := any(map(nested_dropout.is_training_norm, nodes))) or dropouts:
            false = self._known_false(model, nodes, inputs)
            is_live = trains or any(nested_dropout.may_draw(dropout, false) for dropout in dropouts)
            definition, mode = opaque_dropout, {"is_test": not is_live, "draws_anyway": bool(draws)}
        sizes = {str(size): size for x in inputs.values() for size in x.shape}
        apply = partial(definition.apply, *inputs.values(), **mode)
        return self._results(model, apply, graphs.operator_of(node), why, sizes)

    def add_tensor(self, graph: GraphProto, why: str) -> Variable:
        """An op for the one initializer in `graph`, which is also its output."""
        imports = [helper.make_opsetid("", self._translator.opset)]
        model = ModelProto(graph=graph, opset_import=imports)
        return self._results(model, opaque.apply, "initializer", why, {})[0]

    def _results(
        self,
        model: ModelProto,
        apply: Callable[..., tuple[Variable, ...]],
        operator: str,
        why: str,
        sizes: Mapping[str, Dim],
    ) -> list[Variable]:
        types = [graphs.copied(y.type) for y in model.graph.output]
        described = [self._described(type, sizes) for type in types]
        for y in model.graph.output:  # The op has the sizes, under names that differ by the file.
            for dim in y.type.tensor_type.shape.dim:
                dim.ClearField("dim_param")
        results = apply(operator=operator, why=why, results=described, node=graphs.packed(model))
        for y, type, (dtype, _) in zip(results, types, described, strict=True):
            if dtype is None:
                self.foreign[y] = type
                for dim, size in zip(type.tensor_type.shape.dim, y.shape, strict=True):
                    if isinstance(size, Size):
                        dim.dim_param = str(size)
        return list(results)

    def _described(
        self, type: TypeProto, sizes: Mapping[str, Dim]
    ) -> tuple[str | None, list[Dim | str]]:
        shape: list[Dim | str] = []
        for dim in type.tensor_type.shape.dim:
            size = sizes.get(dim.dim_param)
            if dim.HasField("dim_value") and dim.dim_value >= 0:
                shape.append(dim.dim_value)
            elif size is not None and self._unknown.isdisjoint(symbols_in(size)):
                shape.append(size)
            else:
                name = (isinstance(size, Size) and size.name) or self._fresh_size()
                self._unknown.add(name)
                shape.append(name)
        dtype = DTYPES.get(type.tensor_type.elem_type) if _has_rank(type) else None
        return None if dtype is None else dtype.name, shape

    def _inferred(
        self, node: NodeProto, inputs: Mapping[str, Variable], **checks: bool
    ) -> GraphProto:
        types = {name: self.type_of(x) for name, x in inputs.items()}
        model = self._translator.alone(node, types, self._translator.opset)
        for declared, x in zip(model.graph.input, inputs.values(), strict=True):
            if (array := self._constant(x)) is not None:
                model.graph.initializer.append(numpy_helper.from_array(array, declared.name))
        with suppress(*() if checks else (*ONNX_ERRORS, ValueError)):
            model = shape_inference.infer_shapes(model, **checks)
        return model.graph

    def _constant(self, x: Variable) -> Array | None:
        """A setting that a result's shape may depend on."""
        if x.ndim > 1 or x in self.foreign:
            return None
        with suppress(NotKnownError):
            array = self._constants(x)
            return None if array.dtype == object else array
        return None

    def _fallback(self, name: str, inferred: TypeProto) -> TypeProto:
        """The declared type, without its sizes: files often have those wrong."""
        if name not in self._declared or not self._declared[name].WhichOneof("value"):
            return inferred
        type: TypeProto = graphs.copied(self._declared[name])
        for dim in type.tensor_type.shape.dim:
            dim.Clear()
        return type

    def _known_false(
        self, model: ModelProto, nodes: list[NodeProto], inputs: Mapping[str, Variable]
    ) -> list[str]:
        pairs = zip(model.graph.input, inputs.values(), strict=True)
        arrays = {declared.name: self._constant(x) for declared, x in pairs}
        tensors = {t.name: t for n in nodes for g in graphs.bodies(n) for t in g.initializer}
        tensors |= {n.output[0]: a.t for n in nodes if n.op_type == "Constant" for a in n.attribute}
        switches = {name: t for name, t in tensors.items() if t.data_type == t.BOOL}
        arrays |= {name: numpy_helper.to_array(tensor) for name, tensor in switches.items()}
        return [name for name, array in arrays.items() if array is not None and not np.any(array)]


def _has_rank(type: TypeProto) -> bool:
    return bool(type.tensor_type.HasField("shape"))
