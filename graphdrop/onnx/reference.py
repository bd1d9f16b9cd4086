"""An ONNX file in test mode, by the least edit: what the exporter's work is judged against."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, helper, numpy_helper

from graphdrop import ops
from graphdrop.ir.program import Program
from graphdrop.ir.types import DType
from graphdrop.onnx import graphs
from graphdrop.ops.primitives.sources import is_filled_with
from graphdrop.ops.random import DOWNGRADE


class Bypass(NamedTuple):
    """A dropout that the importer found, by the file's names."""

    y: str
    # None for a mask alone, which is the dropout of ones.
    x: str | None
    dtype: DType
    # What scales `x` in test mode: a number, or one less the rate of this name.
    factor: float | str


def bypasses(program: Program) -> list[Bypass]:
    """For the dropouts of a program as it was loaded."""
    found = []
    for op in program.ops:
        if op.definition is ops.dropout:
            x, *fed = op.inputs
            factor: float | str = 1.0
            if op.attrs["dropout_implementation"] == DOWNGRADE:
                factor = fed[0].name if fed else 1 - op.attrs["dropout_prob"]
            source = None if is_filled_with(x, 1) else x.name
            found.append(Bypass(op.outputs[0].name, source, x.dtype, factor))
    return found


def to_test_mode(model: ModelProto, dropouts: Sequence[Bypass], outputs: Sequence[str]) -> bool:
    """Edit `model` to give `outputs`, with nothing in training mode. Tell if it needed any edit."""
    graph = model.graph
    bodies: list[GraphProto | FunctionProto] = [graph, *model.functions]
    bodies += [g for body in bodies for node in graphs.walk(body.node) for g in graphs.bodies(node)]
    edits = [_stop_training(body) for body in bodies]
    names = graphs.own_names(graph)
    producers = {y: node for node in graph.node for y in node.output}
    for each in dropouts:
        node, read = producers.get(each.y), {n for n in (each.x, each.factor) if isinstance(n, str)}
        if node and graphs.operator_of(node) != "Dropout" and read <= names:
            drawn = f"{each.y}#drawn"
            node.output[list(node.output).index(each.y)] = drawn
            graph.node.extend(_bypass(each, drawn))
            edits.append(True)
    declared = {y.name: graphs.copied(y) for y in graph.output}
    if any(edits) or declared.keys() != set(outputs):
        graphs.replace_all(graph.node, graphs.live_nodes(graph.node, outputs))
        described = [declared.get(y, helper.make_empty_tensor_value_info(y)) for y in outputs]
        graphs.replace_all(graph.output, described)
        return True
    return False


def random_values(model: ModelProto) -> set[str]:
    """The values that a random operator may reach, in a model that is in test mode."""
    functions, found = graphs.functions_of(model), set[str]()
    for node in model.graph.node:
        is_random = graphs.draws([node], functions)
        if is_random or (node.op_type != "Shape" and found.intersection(graphs.reads(node))):
            found.update(node.output)
    return found


def _stop_training(body: GraphProto | FunctionProto) -> bool:
    is_edited = False
    for position, node in reversed(list(enumerate(body.node))):
        operator = graphs.operator_of(node)
        if operator == "Dropout" and any(node.input[2:]):
            del node.input[1:]
            is_edited = True
        modes = [a for a in node.attribute if a.name == "training_mode" and a.i]
        if operator == "BatchNormalization" and (modes or any(node.output[1:])):
            for statistic, result in zip(node.input[3:], node.output[1:], strict=False):
                if result:
                    body.node.insert(position, helper.make_node("Identity", [statistic], [result]))
            del node.output[1:]
            for mode in modes:
                mode.i = 0
            is_edited = True
    return is_edited


def _bypass(dropout: Bypass, drawn: str) -> Iterator[NodeProto]:
    y, x, dtype, factor = dropout
    scale = f"{y}#scale"
    value = numpy_helper.from_array(np.array(1 if isinstance(factor, str) else factor, dtype))
    yield helper.make_node("Constant", [], [scale], value=value)
    if isinstance(factor, str):
        yield helper.make_node("Cast", [factor], [f"{y}#rate"], to=value.data_type)
        yield helper.make_node("Sub", [scale, f"{y}#rate"], [scale := f"{y}#keep"])
    if x is None:
        yield helper.make_node("Shape", [drawn], [f"{y}#shape"])
        yield helper.make_node("Expand", [scale, f"{y}#shape"], [y])
    else:
        yield helper.make_node("Mul", [x, scale], [y])
