"""Rematerialization: the backward pass computes cheap activations again, so they need no keeping.

A dropout's result is the usual case: the backward pass holds its input and its mask anyway.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from graphdrop.compiler.nodes import Node, Work
from graphdrop.compiler.steps import MatMul
from graphdrop.compiler.views import Buffer, View
from graphdrop.ir.op import Origin
from graphdrop.ir.sizes import typical

# For fewer elements, the extra kernel costs more than the memory is worth.
_FEWEST_ELEMENTS = 1 << 18
_MOST_NODES = 4


def rematerialize(work: Sequence[Work]) -> list[Work]:
    """`work`, where a backward matrix product reads a new copy of each operand that is cheap."""
    nodes = [item for item in work if isinstance(item, Node)]
    kept = {view.buffer for n in nodes if n.origin.role != "forward" for view in n.views_read}
    producers = {node.buffer: node for node in nodes if _is_cheap(node) and node.buffer not in kept}
    copies: dict[Buffer, Buffer] = {}
    result: list[Work] = []

    def moved(view: View) -> View:
        return view._replace(buffer=copies.get(view.buffer, view.buffer))

    def recompute(chain: Sequence[Node], origin: Origin) -> None:
        for node in (node for node in reversed(chain) if node.buffer not in copies):
            copies[node.buffer] = replace(node.buffer)
            arguments, target = tuple(map(moved, node.arguments)), moved(node.target)
            result.append(replace(node, arguments=arguments, target=target, origin=origin))

    for item in work:
        if isinstance(item, MatMul) and item.origins[0].role == "backward":
            for buffer in item.reads:
                recompute(_chain(buffer, producers, kept), item.origins[0])
            item = replace(item, a=moved(item.a), b=moved(item.b))
        result.append(item)
    return result


def _is_cheap(node: Node) -> bool:
    is_plain = node.is_whole and not node.domain.serial and not node.is_costly
    return is_plain and node.origin.role == "forward" and node.buffer.kind == "temporary"


def _chain(buffer: Buffer, producers: dict[Buffer, Node], kept: set[Buffer]) -> list[Node]:
    """The nodes, last first, that give `buffer` from what is at hand anyway. Or else none."""
    if buffer not in producers or typical(buffer.size) < _FEWEST_ELEMENTS:
        return []
    chain = [producers[buffer]]
    for node in chain:
        for source in (view.buffer for view in node.arguments):
            if source in producers and len(chain) < _MOST_NODES:
                chain.append(producers[source])
            elif source.kind == "temporary" and source not in kept:
                return []
    return chain
