"""Brings a model to the one form that the importer reads: checked, flat, and opset 18 or later.

The onnx package does the work. It copies the model at each step, so it is given one without the
weights, and without the declared shapes, which files often have wrong or not at all.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import TypeAlias

import onnx
from onnx import (
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    helper,
    inliner,
    numpy_helper,
    shape_inference,
    version_converter,
)

from graphdrop.ir.types import Array
from graphdrop.onnx.importer.files import DTYPES, read_tensors, type_name
from graphdrop.onnx.importer.operators import EXPANDED, READERS, RENAMED
from graphdrop.onnx.importer.operators.resizing import ROUNDING_OF_OPSET_10

OLDEST_OPSET, READERS_OPSET = 7, 18
MAX_NODES = 1_000_000
MAX_FUNCTION_DEPTH = 100
_NAMES_SHOWN = 20
_STANDARD_DOMAINS = ("", "ai.onnx")
_ONNX_ERRORS = (
    onnx.checker.ValidationError,
    shape_inference.InferenceError,
    version_converter.ConvertError,
    RuntimeError,
)

_Callee: TypeAlias = tuple[str, str, str]


def normalized(model: ModelProto, folder: str) -> tuple[GraphProto, dict[str, Array]]:
    """The graph, and its initializers by name. `model` is used up."""
    opset = _opset_of(model)
    _refuse_unsupported(model, _called_functions(model))
    arrays = _detach_tensors(model.graph, folder)
    try:
        onnx.checker.check_model(_without_deprecated(model, opset))
        for output in model.graph.output:
            output.ClearField("type")
        if model.functions:
            model = inliner.inline_local_functions(model, convert_version=True)
        if opset < READERS_OPSET:
            model = _upgraded(model, opset)
        model = _expanded(model)
    except _ONNX_ERRORS as error:
        raise ValueError(f"it is not a valid model: {error}") from error
    _refuse_unsupported(model, ())
    return model.graph, arrays | _detach_tensors(model.graph, folder)


def label(node: NodeProto) -> str:
    """What a message calls a node: its name or, failing that, its result's."""
    return node.name or next(iter(node.output), "")


def _opset_of(model: ModelProto) -> int:
    versions = [entry.version for entry in model.opset_import if entry.domain in _STANDARD_DOMAINS]
    newest = onnx.defs.onnx_opset_version()
    opset = max(versions, default=newest)
    if 0 < opset < OLDEST_OPSET and all(_is_unchanged(n.op_type, opset) for n in model.graph.node):
        return opset
    if not OLDEST_OPSET <= opset <= newest:
        hint = "; a newer onnx package may open it" * (opset > newest)
        raise ValueError(f"expected an opset from {OLDEST_OPSET} to {newest}, got {opset}{hint}")
    for part in (*model.opset_import, *model.graph.node):
        part.domain = "" if part.domain in _STANDARD_DOMAINS else part.domain
    return opset


def _is_unchanged(kind: str, opset: int) -> bool:
    """Whether an operator of an older `opset` is the same in the oldest that is read."""
    is_known = onnx.defs.has(kind, OLDEST_OPSET)
    return is_known and onnx.defs.get_schema(kind, OLDEST_OPSET).since_version <= opset


def _callee(node: NodeProto) -> _Callee:
    return node.domain, node.op_type, node.overload


def _called_functions(model: ModelProto) -> list[FunctionProto]:
    """The model's own functions that its graph reaches, once they are known to inline safely."""
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    calls = {key: functions.keys() & map(_callee, f.node) for key, f in functions.items()}
    try:
        order = list(TopologicalSorter(calls).static_order())
    except CycleError as error:
        raise ValueError(f"its function {error.args[1][0][1]!r} calls itself") from None
    sizes: dict[_Callee, int] = {}
    depths: dict[_Callee, int] = {}
    for key in order:
        sizes[key] = 1 + sum(sizes.get(_callee(node), 1) for node in functions[key].node)
        depths[key] = 1 + max((depths[callee] for callee in calls[key]), default=0)
        if depths[key] > MAX_FUNCTION_DEPTH:
            raise ValueError(f"its functions nest over {MAX_FUNCTION_DEPTH} deep")
    if sum(sizes.get(_callee(node), 1) for node in model.graph.node) > MAX_NODES:
        raise ValueError(f"it has over {MAX_NODES} nodes, counting those in its functions")
    reached = functions.keys() & map(_callee, model.graph.node)
    for key in reversed(order):
        reached |= calls[key] if key in reached else set()
    return [functions[key] for key in order if key in reached]


def _refuse_unsupported(model: ModelProto, functions: Sequence[FunctionProto]) -> None:
    """Raise one error for all the operators and types that cannot be read."""
    found: dict[str, list[str]] = defaultdict(list)
    for what, name in _unsupported(model.graph, functions):
        found[what].append(name)
    if found:
        lines = [f"\n  {what}: {_listed(names)}" for what, names in sorted(found.items())]
        raise ValueError("graphdrop does not support these, which it uses:" + "".join(lines))


def _unsupported(
    graph: GraphProto, functions: Sequence[FunctionProto]
) -> Iterator[tuple[str, str]]:
    callable = {(f.domain, f.name, f.overload) for f in functions}
    callable.update(("", kind, "") for kind in (*READERS, *EXPANDED, *RENAMED))
    elements = [(tensor.data_type, tensor.name) for tensor in graph.initializer]
    for node in (*graph.node, *(node for function in functions for node in function.node)):
        if _callee(node) not in callable:
            yield f"{node.domain}.{node.op_type}".lstrip("."), label(node)
        for attribute in node.attribute:
            if attribute.HasField("t"):
                elements.append((attribute.t.data_type, label(node)))
            elif attribute.name in ("to", "dtype") and attribute.HasField("i"):
                elements.append((attribute.i, label(node)))
    for value in graph.input:
        if value.type.HasField("tensor_type"):
            elements.append((value.type.tensor_type.elem_type, value.name))
        else:
            yield "inputs that are not tensors", value.name
    yield from (
        (f"{type_name(code)} values", name) for code, name in elements if code not in DTYPES
    )
    yield from (("sparse weights", tensor.values.name) for tensor in graph.sparse_initializer)


def _listed(names: Iterable[str]) -> str:
    shown = list(map(repr, dict.fromkeys(names)))
    more = len(shown) - _NAMES_SHOWN
    return ", ".join(shown[:_NAMES_SHOWN]) + f" and {more} more" * (more > 0)


def _detach_tensors(graph: GraphProto, folder: str) -> dict[str, Array]:
    """Turn the initializers into inputs, and return their values."""
    attached = [a.t for node in graph.node for a in node.attribute if a.t.external_data]
    values = read_tensors([*attached, *graph.initializer], folder)
    for tensor in attached:
        tensor.CopyFrom(numpy_helper.from_array(values.pop(0)))
    arrays = {tensor.name: value for tensor, value in zip(graph.initializer, values, strict=True)}
    if len(arrays) < len(values):
        raise ValueError("two of its initializers have the same name")
    inputs = [value for value in graph.input if value.name not in arrays]
    for value in inputs:
        if not value.type.tensor_type.HasField("shape"):
            raise ValueError(f"its input {value.name!r} does not say how many axes it has")
    inputs += [
        helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in graph.initializer
    ]
    for field in ("input", "initializer", "value_info"):
        graph.ClearField(field)
    graph.input.extend(inputs)
    for output in graph.output:  # The checker wants some type.
        output.CopyFrom(helper.make_tensor_value_info(output.name, onnx.TensorProto.FLOAT, []))
    return arrays


def _without_deprecated(model: ModelProto, opset: int) -> ModelProto:
    """The checker refuses the GroupNormalization of opset 18, so it is shown a Sum in its place."""
    if not 18 <= opset < 21:
        return model
    model = copy.deepcopy(model)
    for body in (model.graph, *model.functions):
        for node in body.node:
            if node.op_type == "GroupNormalization":
                node.op_type = "Sum"
                node.ClearField("attribute")
    return model


def _upgraded(model: ModelProto, opset: int) -> ModelProto:
    """The model at `READERS_OPSET`. The converter needs help with three changes of meaning."""
    if opset < 10:
        _cast_masks(model)
    # Before opset 14, it is by its further outputs that a batch norm shows it is training.
    norms = [node for node in model.graph.node if node.op_type == "BatchNormalization"]
    training = {n.output[0]: n.output[1:3] for n in norms if opset < 14 and any(n.output[1:])}
    for node in norms:
        if node.output[0] in training:
            del node.output[1:]
    model = version_converter.convert_version(model, READERS_OPSET)
    for node in model.graph.node:
        if node.output[0] in training:
            node.output.extend(training[node.output[0]])
            node.attribute.append(helper.make_attribute("training_mode", 1))
        for attribute in node.attribute:
            if attribute.name == "nearest_mode" and opset == 10:
                attribute.s = ROUNDING_OF_OPSET_10.encode()
    return model


def _cast_masks(model: ModelProto) -> None:
    """Before opset 10, a Dropout's mask has the type of its data."""
    graph = model.graph
    read = {name for node in graph.node for name in node.input} | {y.name for y in graph.output}
    masked = [n for n in graph.node if n.op_type == "Dropout" and read.intersection(n.output[1:])]
    elements = _element_types(model) if masked else {}
    for node in masked:
        mask, node.output[1] = node.output[1], f"{node.output[1]}#bool"
        cast = helper.make_node("Cast", [node.output[1]], [mask], to=elements[node.input[0]])
        graph.node.insert(list(graph.node).index(node) + 1, cast)


def _element_types(model: ModelProto) -> Mapping[str, int]:
    graph = shape_inference.infer_shapes(model).graph
    values = (*graph.input, *graph.value_info, *graph.output)
    return defaultdict(int, {value.name: value.type.tensor_type.elem_type for value in values})


def _expanded(model: ModelProto) -> ModelProto:
    """The model with the standard's own definition in place of each `EXPANDED` operator."""
    if not any(node.op_type in EXPANDED for node in model.graph.node):
        return model
    typed = shape_inference.infer_shapes(model)  # Some definitions depend on their inputs' types.
    kinds = [("", kind) for kind in EXPANDED]
    return inliner.inline_selected_functions(typed, kinds, inline_schema_functions=True)
