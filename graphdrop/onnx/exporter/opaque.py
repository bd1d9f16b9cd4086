"""The writer of opaque ops, each of which holds its node."""

from __future__ import annotations

from onnx import ModelProto, version_converter

from graphdrop.ir.op import Op
from graphdrop.onnx import graphs, nested_dropout
from graphdrop.onnx.exporter.builder import Builder
from graphdrop.onnx.exporter.primitives import writes
from graphdrop.ops.opaque import OPAQUE


@writes(*OPAQUE)
def _opaque(b: Builder, op: Op, *inputs: str) -> list[str]:
    model = _at_opset(graphs.unpacked(op.attrs["node"]), b.opset, op.attrs["operator"])
    graph, functions = model.graph, list(model.functions)
    names = {formal.name: name for formal, name in zip(graph.input, inputs, strict=True)}
    b.require(model)
    # Only a clone changes the mode that the file gave it.
    is_test = op.is_test if b.program.is_test else None
    if is_test or op.attrs.get("without_dropout"):
        results = b.include_stripped(graph, functions, names)
    else:
        for body in (graph, *functions) if is_test is False else ():
            nested_dropout.make_live(body, b.opset)
        results = b.include_graph(graph, functions, names)
    for y, declared, name in zip(op.outputs, graph.output, results, strict=True):
        b.note_sizes(y, name)
        b.types[name] = graphs.copied(declared.type)
    return results


def _at_opset(model: ModelProto, opset: int, operator: str) -> ModelProto:
    nodes = graphs.nodes_in(model)
    own = graphs.opset_of(model)
    if own == opset or not any(node.domain in graphs.STANDARD_DOMAINS for node in nodes):
        return model
    try:
        if model.functions:
            raise RuntimeError("the onnx package does not convert functions")
        return version_converter.convert_version(model, opset)
    except (RuntimeError, version_converter.ConvertError) as error:
        raise ValueError(f"its {operator} is of opset {own}, not {opset}: {error}") from None
