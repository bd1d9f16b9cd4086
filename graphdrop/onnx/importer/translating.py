"""Spells a node in those that have readers: of opset 18 or later, and without functions.

The onnx package does the work, on a model of that node alone. Nodes that are alike share it.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping, Sequence

import onnx
from onnx import (
    GraphProto,
    ModelProto,
    NodeProto,
    TypeProto,
    ValueInfoProto,
    helper,
    inliner,
    shape_inference,
    version_converter,
)

from graphdrop.onnx import graphs
from graphdrop.onnx.importer.operators import EXPANDED, READERS, RENAMED
from graphdrop.onnx.importer.operators.resizing import ROUNDING_OF_OPSET_10

OLDEST_OPSET, READERS_OPSET = 7, 18
ONNX_ERRORS = (
    onnx.checker.ValidationError,
    shape_inference.InferenceError,
    version_converter.ConvertError,
    RuntimeError,
)
# From the oldest opset on, later versions of these only add types and optional attributes. The
# converter takes milliseconds to say so.
_AS_EVER = frozenset(
    """Add And Cast Concat Constant Conv Div Equal Erf Exp Expand Flatten Gather Gemm Greater
    GRU Identity If Less Loop LSTM MatMul Mul Neg Not Pow Relu Reshape RNN Scan Shape Sigmoid Sqrt
    Sub Tanh Transpose Where""".split()  # noqa: SIM905
)


class Translator:
    def __init__(self, model: ModelProto) -> None:
        self.model, self.functions = model, graphs.functions_of(model)
        self.opset = graphs.opset_of(model) or onnx.defs.onnx_opset_version()
        self._done: dict[Hashable, tuple[GraphProto, int]] = {}

    def can_read(self, node: NodeProto) -> bool:
        """Whether its operator is one that graphdrop has, or one of the file's functions."""
        operator = graphs.operator_of(node)
        is_known = operator in READERS or operator in (*EXPANDED, *RENAMED, "If")
        return is_known or graphs.callee(node) in self.functions

    def is_direct(self, node: NodeProto, opset: int) -> bool:
        """Whether a reader takes it as it is."""
        if graphs.callee(node) in self.functions or node.op_type in EXPANDED:
            return False
        is_as_ever = node.op_type in _AS_EVER and _is_unchanged(node.op_type, opset, OLDEST_OPSET)
        return is_as_ever or _is_unchanged(node.op_type, opset, READERS_OPSET)

    def alone(self, node: NodeProto, types: Mapping[str, TypeProto], opset: int) -> ModelProto:
        """A model of `node`, with an input for each of `types`, named by its position."""
        names = {name: f"#{position}" for position, name in enumerate(types)}
        imports = [x for x in self.model.opset_import if x.domain not in graphs.STANDARD_DOMAINS]
        graph = GraphProto(
            name="node",
            node=[node],
            input=[ValueInfoProto(name=names[name], type=type) for name, type in types.items()],
            output=[ValueInfoProto(name=name) for name in node.output if name],
        )
        graphs.rename(graph.node[0], names)
        return ModelProto(
            ir_version=max(self.model.ir_version, 4),
            opset_import=[helper.make_opsetid("", opset), *imports],
            functions=graphs.called([node], self.functions).values(),
            graph=graph,
        )

    def translated(
        self, node: NodeProto, types: Sequence[TypeProto | None], wanted: Sequence[bool], opset: int
    ) -> tuple[GraphProto, int]:
        """A graph from the inputs that are given to the outputs that are named, and its opset."""
        inputs = ["" if type is None else f"x{i}" for i, type in enumerate(types)]
        outputs = [name and f"#y{i}" for i, name in enumerate(node.output)]
        plain = NodeProto(
            op_type=node.op_type,
            domain="" if node.domain in graphs.STANDARD_DOMAINS else node.domain,
            overload=node.overload,
            attribute=node.attribute,
            input=inputs,
            output=outputs,
        )
        given = {name: type for name, type in zip(inputs, types, strict=True) if type is not None}
        key = (
            opset,
            *wanted,
            plain.SerializeToString(),
            *(t.SerializeToString() for t in given.values()),
        )
        if key not in self._done:
            try:
                self._done[key] = self._translation(self.alone(plain, given, opset), wanted, opset)
            except ONNX_ERRORS as error:
                raise ValueError(f"the onnx package cannot translate it: {error}") from error
        return self._done[key]

    def _translation(
        self, model: ModelProto, wanted: Sequence[bool], opset: int
    ) -> tuple[GraphProto, int]:
        (node,) = model.graph.node
        if model.functions:
            _pass_defaults(model)
            return inliner.inline_local_functions(model, convert_version=True).graph, opset
        if opset < READERS_OPSET:
            # Older operators broadcast, and choose their mode, in ways that the converter loses.
            if not _is_unchanged(node.op_type, opset, OLDEST_OPSET):
                raise ValueError(f"its form before opset {OLDEST_OPSET} is not supported")
            return _upgraded(model, wanted, opset).graph, READERS_OPSET
        typed = shape_inference.infer_shapes(model)  # Some definitions depend on the types.
        kinds = [("", node.op_type)]
        graph = inliner.inline_selected_functions(typed, kinds, inline_schema_functions=True).graph
        if any(inner.op_type == node.op_type for inner in graph.node):
            raise ValueError("the standard gives no definition of it for these inputs")
        return graph, opset


def _pass_defaults(model: ModelProto) -> None:
    """Spell out in each call the function's default attributes, which the inliner ignores."""
    functions = graphs.functions_of(model)
    for caller in (model.graph, *model.functions):
        may_be_absent = getattr(caller, "attribute", ())
        for call in graphs.walk(caller.node):
            function, given = (
                functions.get(graphs.callee(call)),
                {a.name: a for a in call.attribute},
            )
            for default in function.attribute_proto if function else ():
                if default.name not in given:
                    call.attribute.append(default)
                elif given[default.name].ref_attr_name in may_be_absent:
                    raise ValueError(f"its attribute {default.name!r} may fall back on a default")


@functools.cache
def _is_unchanged(kind: str, opset: int, later: int) -> bool:
    """Whether an operator of `opset` means the same in a `later` one."""
    if opset >= later:
        return True
    return onnx.defs.has(kind, later) and onnx.defs.get_schema(kind, later).since_version <= opset


def _upgraded(model: ModelProto, wanted: Sequence[bool], opset: int) -> ModelProto:
    """The model at `READERS_OPSET`. The converter needs help with four changes of meaning."""
    graph, node = model.graph, model.graph.node[0]
    if node.op_type == "Dropout" and opset < 10 and any(wanted[1:]):  # Its mask has x's type.
        mask, node.output[1] = node.output[1], "#mask"
        element = graph.input[0].type.tensor_type.elem_type
        graph.node.append(helper.make_node("Cast", ["#mask"], [mask], to=element))
    if node.op_type == "BatchNormalization":  # The reader goes by the shape of the statistics.
        graphs.replace_all(node.attribute, [a for a in node.attribute if a.name != "spatial"])
    # Before opset 14, it is by its further outputs that a batch norm shows it is training.
    statistics = node.output[1:3] if node.op_type == "BatchNormalization" and opset < 14 else []
    if any(statistics):
        del node.output[1:], graph.output[1:]
    model = version_converter.convert_version(model, READERS_OPSET)
    for node in model.graph.node:
        if node.op_type == "BatchNormalization" and any(statistics):
            node.output.extend(statistics)
            node.attribute.append(helper.make_attribute("training_mode", 1))
            model.graph.output.extend(ValueInfoProto(name=name) for name in statistics if name)
        if node.op_type == "Resize" and opset <= 10:
            rounding = ROUNDING_OF_OPSET_10 if opset == 10 else "floor"
            old = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": rounding}
            graphs.replace_all(node.attribute, [a for a in node.attribute if a.name not in old])
            node.attribute.extend(helper.make_attribute(*item) for item in old.items())
    return model
