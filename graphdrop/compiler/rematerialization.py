"""Rematerialization: cheap values are computed again where they are needed, and so not kept.

A dropout's result is the usual case: the backward pass holds its input and its mask anyway.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from graphdrop.compiler.nodes import Node, Work
from graphdrop.compiler.steps import MatMul
from graphdrop.compiler.views import Buffer, View
from graphdrop.ir.op import Origin
from graphdrop.ir.sizes import typical

# For fewer elements, the extra kernel costs more than the memory is worth.
_FEWEST_ELEMENTS = 1 << 18
_MOST_NODES = 4
# Within a kernel, repeating costs no pass over memory.
_FEWEST_REPEATED, _LONGEST_REPEATED = 1 << 15, 10


class Sources:
    """The large tensor that each one comes from by cheap steps alone, which may be itself.

    Batch normalization and ReLU make four large tensors of `x` and some vectors. A kernel that
    needs any of them can as well read `x`.
    """

    def __init__(self, nodes: Iterable[Node]) -> None:
        self._sources: dict[Buffer, Buffer] = {}
        self._depths: dict[Buffer, int] = {}
        self._last_read: dict[Buffer, int] = {}
        for node in filter(_is_plain, nodes):
            depth = 1 + max((self._depths.get(x.buffer, 0) for x in node.arguments), default=0)
            if typical(node.buffer.size) >= _FEWEST_REPEATED and depth <= _LONGEST_REPEATED:
                self._depths[node.buffer], found = depth, self.of(node)
                if len(found) == 1:
                    (self._sources[node.buffer],) = found
                else:
                    self._depths[node.buffer] = 0

    def of(self, node: Node) -> set[Buffer]:
        return self.among((view.buffer for view in node.arguments), node)

    def among(self, buffers: Iterable[Buffer], node: Node) -> set[Buffer]:
        """Those of the `buffers` that are not small beside the node's own."""
        least = typical(node.buffer.size) // 4
        large = (b for b in buffers if not b.is_packed and typical(b.size) >= least)
        return {self._sources.get(buffer, buffer) for buffer in large}

    def note_read(self, buffer: Buffer, position: int) -> None:
        """Positions count from the end."""
        source = self._sources.get(buffer, buffer)
        if buffer.dtype.itemsize >= source.dtype.itemsize:
            self._last_read[source] = min(position, self._last_read.get(source, position))

    def is_worth_repeating(self, node: Node, last_read: int) -> bool:
        """A boolean is not, if a wider source would have to be kept just for it."""
        wider = (b for b in self.of(node) if b.dtype.itemsize > node.buffer.dtype.itemsize)
        is_free = all(self._last_read.get(source, math.inf) <= last_read for source in wider)
        return node.buffer in self._depths and is_free


def rematerialize(work: Sequence[Work]) -> list[Work]:
    """`work`, where a backward matrix product reads a new copy of each operand that is cheap."""
    nodes = [item for item in work if isinstance(item, Node)]
    kept = {view.buffer for n in nodes if n.origin.role != "forward" for view in n.views_read}
    producers = {
        node.buffer: node
        for node in nodes
        if _is_plain(node) and node.origin.role == "forward" and node.buffer not in kept
    }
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


def _is_plain(node: Node) -> bool:
    is_elementwise = node.is_whole and not node.domain.serial and not node.table
    return is_elementwise and not node.is_costly and node.buffer.kind == "temporary"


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
