"""Finds, removes and turns on the Dropout nodes that no program sees: those in opaque nodes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence, Set

import numpy as np
from onnx import FunctionProto, GraphProto, NodeProto, helper, numpy_helper

from graphdrop.onnx import graphs

# The first opsets in which a mask is boolean, and in which a Dropout can be told to draw.
_BOOLEAN_MASK, _TRAINING_MODE = 10, 12


def is_dropout(node: NodeProto) -> bool:
    return graphs.operator_of(node) == "Dropout"


def is_training_norm(node: NodeProto) -> bool:
    """Whether it is a batch norm that uses the batch's statistics."""
    is_told = any(a.name == "training_mode" and a.i for a in node.attribute)
    return graphs.operator_of(node) == "BatchNormalization" and (is_told or any(node.output[1:]))


def _use_running_statistics(node: NodeProto, read: Set[str]) -> None:
    if is_training_norm(node) and read.isdisjoint(node.output[1:]):
        del node.output[1:]
        graphs.replace_all(node.attribute, [a for a in node.attribute if a.name != "training_mode"])


def may_draw(dropout: NodeProto, false: Iterable[str]) -> bool:
    """Whether it has a `training_mode` that is not among the names known to be `false`."""
    return len(dropout.input) > 2 and dropout.input[2] not in ("", *false)


def strip(body: GraphProto | FunctionProto, opset: int) -> None:
    """Remove every Dropout, at any depth, with what only they read. Batch norms stop training."""
    if not any(is_dropout(node) or is_training_norm(node) for node in graphs.walk(body.node)):
        return
    outputs, read = graphs.output_names(body), set(graphs.read_in(body))
    nodes: list[NodeProto] = []
    bypassed: dict[str, str] = {}
    for node in body.node:
        graphs.rename(node, bypassed)
        _use_running_statistics(node, read)
        for inner in graphs.bodies(node):
            strip(inner, opset)
        if not is_dropout(node):
            nodes.append(node)
        elif opset < _BOOLEAN_MASK and read.intersection(node.output[1:]):
            nodes.append(node)  # At that opset it never draws.
        else:
            x, y = node.input[0], node.output[0]
            if y in outputs:
                nodes.append(helper.make_node("Identity", [x], [y]))
            else:
                bypassed[y] = x
            nodes += _full_mask(x, node.output[1:])
    graphs.replace_all(body.node, graphs.live_nodes(nodes, outputs))
    if isinstance(body, GraphProto):
        used = {*graphs.read_in(body), *(x.name for x in body.input)}
        graphs.replace_all(body.initializer, [t for t in body.initializer if t.name in used])
        own = graphs.own_names(body)
        graphs.replace_all(body.value_info, [v for v in body.value_info if v.name in own])


def _full_mask(x: str, mask: Sequence[str]) -> list[NodeProto]:
    if not any(mask):
        return []
    shape, true = f"{mask[0]}#shape", numpy_helper.from_array(np.array([True]))
    return [
        helper.make_node("Shape", [x], [shape]),
        helper.make_node("ConstantOfShape", [shape], mask, value=true),
    ]


def make_live(body: GraphProto | FunctionProto, opset: int) -> None:
    """Put every Dropout, at any depth, in training mode. Batch norms stop training."""
    nodes, read = list[NodeProto](), set(graphs.read_in(body))
    for node in body.node:
        _use_running_statistics(node, read)
        for inner in graphs.bodies(node):
            make_live(inner, opset)
        if is_dropout(node):
            if opset < _TRAINING_MODE:
                raise ValueError(f"a Dropout can be live only from opset {_TRAINING_MODE} on")
            switch, true = f"{node.output[0]}#live", numpy_helper.from_array(np.array(True))
            if switch not in node.input:
                nodes.append(helper.make_node("Constant", [], [switch], value=true))
                node.input[:] = [*[*node.input, ""][:2], switch]
        nodes.append(node)
    graphs.replace_all(body.node, nodes)
