"""Checks a model, and parts it from its weights.

The onnx package's checker copies the model, so it is given one without the weights, and without
the declared shapes, which files often have wrong or not at all.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from graphlib import CycleError, TopologicalSorter

import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

from graphdrop.ir.types import Array
from graphdrop.onnx import graphs
from graphdrop.onnx.graphs import Callee
from graphdrop.onnx.importer.evaluation import MAX_ELEMENTS
from graphdrop.onnx.importer.files import DTYPES, bring_inside, read_tensors

MAX_NODES = 1_000_000
MAX_FUNCTION_DEPTH = 100


def checked(
    model: ModelProto, folder: str, held: Mapping[str, Array]
) -> tuple[ModelProto, dict[str, Array]]:
    """A copy without the data of large tensors, and the values of the initializers that have a
    dtype of ours. `model` is used up."""
    opset, newest = graphs.opset_of(model), onnx.defs.onnx_opset_version()
    if opset is not None and not 1 <= opset <= newest:
        hint = "; a newer onnx package may open it" * (opset > newest)
        raise ValueError(f"expected an opset from 1 to {newest}, got {opset}{hint}")
    _check_functions(model)
    graph = model.graph
    if len({tensor.name for tensor in graph.initializer}) < len(graph.initializer):
        raise ValueError("two of its initializers have the same name")
    ours = [tensor for tensor in graph.initializer if tensor.data_type in DTYPES]
    unread = [tensor for tensor in ours if tensor.name not in held]
    read = dict(held)
    read.update(zip((tensor.name for tensor in unread), read_tensors(unread, folder), strict=True))
    arrays = {tensor.name: read[tensor.name] for tensor in ours}
    for tensor in ours:
        if tensor.external_data or _is_large_float(tensor):
            tensor.CopyFrom(
                TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
            )
    bring_inside(graphs.tensors_in(model), folder)
    model = graphs.copied(model)
    try:
        onnx.checker.check_model(_for_the_checker(model, opset))
    except (onnx.checker.ValidationError, RuntimeError) as error:
        raise ValueError(f"it is not a valid model: {error}") from error
    return model, arrays


def _is_large_float(tensor: TensorProto) -> bool:
    """Integers keep their data, since the file may hold them in fewer bytes than an array."""
    return DTYPES[tensor.data_type].kind == "f" and math.prod(tensor.dims) > MAX_ELEMENTS


def _check_functions(model: ModelProto) -> None:
    """Refuse those that could not be inlined in reasonable time."""
    functions = graphs.functions_of(model)
    calls = {
        key: functions.keys() & map(graphs.callee, graphs.walk(function.node))
        for key, function in functions.items()
    }
    try:
        order = list(TopologicalSorter(calls).static_order())
    except CycleError as error:
        raise ValueError(f"its function {error.args[1][0][1]!r} calls itself") from None
    sizes: dict[Callee, int] = {}
    depths: dict[Callee, int] = {}

    def size_of(nodes: Iterable[NodeProto]) -> int:
        return sum(sizes.get(graphs.callee(node), 1) for node in graphs.walk(nodes))

    for key in order:
        sizes[key] = 1 + size_of(functions[key].node)
        depths[key] = 1 + max((depths[callee] for callee in calls[key]), default=0)
        if depths[key] > MAX_FUNCTION_DEPTH:
            raise ValueError(f"its functions nest over {MAX_FUNCTION_DEPTH} deep")
    if size_of(model.graph.node) > MAX_NODES:
        raise ValueError(f"it has over {MAX_NODES} nodes, counting those in its functions")


def _for_the_checker(model: ModelProto, opset: int | None) -> ModelProto:
    graph = model.graph
    names = [value.name for value in (*graph.input, *graph.initializer)]
    names += [tensor.values.name for tensor in graph.sparse_initializer]
    inputs, outputs = (  # The checker wants some type.
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, []) for name in each]
        for each in (dict.fromkeys(names), graphs.output_names(graph))
    )
    bare = ModelProto(
        ir_version=model.ir_version,
        opset_import=model.opset_import,
        functions=model.functions,
        graph=GraphProto(name=graph.name or "graph", node=graph.node, input=inputs, output=outputs),
    )
    for body in (bare.graph, *bare.functions):
        for part in (*bare.opset_import, *graphs.walk(body.node)):
            part.domain = "" if part.domain in graphs.STANDARD_DOMAINS else part.domain
        for node in graphs.walk(body.node):
            # It refuses the GroupNormalization of opset 18, which runtimes take.
            if graphs.operator_of(node) == "GroupNormalization" and opset in range(18, 21):
                node.op_type = "Sum"
                node.ClearField("attribute")
    return bare
