"""Finds the nodes that make attention's masks, which must keep their form.

Runtimes recognise attention by the very chain that its exporter wrote for the mask, idle casts and
expansions included. Tidying that chain would save a few nodes and lose the fused kernel.
"""

from __future__ import annotations

from onnx import GraphProto

from graphdrop.onnx import graphs

_PRODUCTS = ("Conv", "Einsum", "Gemm", "MatMul")


def mask_values(graph: GraphProto) -> set[str]:
    """What joins a product on its way to a Softmax, and is not itself made of one."""
    if not any(node.op_type == "Softmax" for node in graph.node):
        return set()
    nodes = graphs.live_nodes(graph.node, graphs.output_names(graph))
    producers = {y: node for node in nodes for y in node.output}
    computed: set[str] = set()
    for node in nodes:
        reads_one = node.op_type not in graphs.SHAPE_READERS and not computed.isdisjoint(node.input)
        if reads_one or node.op_type in _PRODUCTS:
            computed.update(node.output)
    scores = [n.input[0] for n in nodes if n.op_type == "Softmax" and n.input[0] in computed]
    masks: set[str] = set()
    seen: set[str] = set()
    while scores:
        if (name := scores.pop()) in seen or name not in producers:
            continue
        seen.add(name)
        if name not in computed:
            masks.add(name)
        if (node := producers[name]).op_type not in (*_PRODUCTS, *graphs.SHAPE_READERS):
            is_mask = name in masks
            # On the scores' own path, only a sum or a choice brings in a mask.
            joins = is_mask or node.op_type in ("Add", "Where")
            scores += [x for x in node.input if joins or x in computed]
    return {name for name in masks if producers[name].op_type != "Constant"}
