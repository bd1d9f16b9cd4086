"""Groups nodes into kernels.

It walks backward, and moves each node into the group of its earliest reader. All its other
readers then run later still, so no grouping can make a cycle, and the time taken is linear.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from graphdrop.compiler.nodes import Domain, Node
from graphdrop.compiler.steps import Step
from graphdrop.compiler.views import Buffer, View
from graphdrop.ops import cumsum

# Past these, a kernel runs out of registers and takes long to compile.
MAX_NODES = 192
MAX_BUFFERS = 20


@dataclass(eq=False)
class Group:
    """Nodes that run as one kernel, last first."""

    domain: Domain
    nodes: list[Node] = field(default_factory=list)
    # Those whose results are needed outside it.
    stored: set[Node] = field(default_factory=set)
    buffers: set[Buffer] = field(default_factory=set)

    def fits(self, node: Node) -> bool:
        """Whether `node` can take part in this loop nest at its own size."""
        own, new = self.domain, node.domain
        if self.nodes[0].is_ordered and new.serial:
            return False
        if self.nodes[0].function is cumsum and node.is_costly:  # A scan may run without vectors.
            return False
        if new.serial:
            return new == own or (new.shape == own.shape and not own.serial)
        has_one_result = not own.chunk and not self.nodes[0].is_ordered  # Per serial loop.
        return new.shape == own.shape or (new.shape == own.reduced_shape and has_one_result)

    def can_repeat(self, node: Node) -> bool:
        """Whether a smaller `node` is cheap enough to compute again at each position."""
        return not node.domain.serial and not node.is_costly and not node.gathers

    @property
    def is_full(self) -> bool:
        return len(self.nodes) >= MAX_NODES or len(self.buffers) >= MAX_BUFFERS

    def add(self, node: Node, is_stored: bool) -> None:
        self.nodes.append(node)
        if node.domain.serial:
            self.domain = node.domain
        self.buffers.update(view.buffer for view in node.views_read if not view.buffer.is_virtual)
        if is_stored:
            self.stored.add(node)
            self.buffers.add(node.buffer)
        else:
            self.buffers.discard(node.buffer)


class _Use(NamedTuple):
    # Counted from the end, so a higher position runs earlier.
    position: int
    # The view it reads, if it could as well read a register.
    view: View | None


def fuse(work: Sequence[Node | Step]) -> list[Group | Step]:
    """`work` in a valid order, with its nodes in groups."""
    fused: list[Group | Step] = []
    uses: dict[Buffer, list[_Use]] = defaultdict(list)
    for item in reversed(work):
        if not isinstance(item, Node):
            fused.append(item)
            for buffer in item.reads:
                uses[buffer].append(_Use(len(fused) - 1, None))
        elif 0 not in item.target.shape and (uses[item.buffer] or item.buffer.kind != "temporary"):
            item = _as_first_read(item, uses[item.buffer])
            position = _place(item, uses[item.buffer], fused)
            for view in item.arguments:
                uses[view.buffer].append(_Use(position, view))
            if item.table:
                uses[item.table.buffer].append(_Use(position, None))
            if not (item.is_whole or item.is_apart):  # Earlier writes there must stay earlier.
                uses[item.buffer].append(_Use(position, None))
    return fused[::-1]


def _as_first_read(node: Node, uses: list[_Use]) -> Node:
    """A transpose or a reshape between two nodes need not part them."""
    view = max(uses, key=lambda use: use.position).view if uses else None
    return node.in_step_with(view) if view else node


def _place(node: Node, uses: list[_Use], fused: list[Group | Step]) -> int:
    """Add `node` to a group, a new one if need be, and return the group's position."""
    for position in _candidates(node, uses, len(fused)):
        group = fused[position]
        if isinstance(group, Group) and not group.is_full:
            is_stored = _escapes(node) or any(use.position != position for use in uses)
            if group.fits(node) or (not is_stored and group.can_repeat(node)):
                group.add(node, is_stored)
                return position
    group = Group(node.domain)
    group.add(node, is_stored=True)
    fused.append(group)
    return len(fused) - 1


def _candidates(node: Node, uses: list[_Use], count: int) -> Iterator[int]:
    if node.is_ordered:
        return
    earliest = max((use.position for use in uses), default=-1)
    there = [use.view for use in uses if use.position == earliest]
    if there and all(view and node.is_read_in_step_by(view) for view in there):
        yield earliest
    if count - 1 > earliest:  # The next step does not read it, but they can share a loop.
        yield count - 1


def _escapes(node: Node) -> bool:
    return node.buffer.kind != "temporary" or not node.is_whole
