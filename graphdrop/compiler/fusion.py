"""Groups nodes into kernels.

It walks backward, and moves each node into the group of its earliest reader. All its other
readers then run later still, so no grouping can make a cycle, and the time taken is linear.
A cheap node on a large tensor goes into the groups of all its readers, and is never stored.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from graphdrop.compiler.nodes import Domain, Node
from graphdrop.compiler.rematerialization import Sources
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
    sources = Sources(item for item in work if isinstance(item, Node))
    for item in reversed(work):
        if not isinstance(item, Node):
            fused.append(item)
            for buffer in item.reads:
                uses[buffer].append(_Use(len(fused) - 1, None))
        elif 0 not in item.target.shape and (uses[item.buffer] or item.buffer.kind != "temporary"):
            copies = _repeat(item, uses, fused, sources)
            for position, node in copies or [_place(item, uses[item.buffer], fused)]:
                for view in node.arguments:
                    uses[view.buffer].append(_Use(position, view))
                    sources.note_read(view.buffer, position)
                if node.table:
                    uses[node.table.buffer].append(_Use(position, None))
                if not (node.is_whole or node.is_apart):  # Earlier writes there must stay earlier.
                    uses[node.buffer].append(_Use(position, None))
    return fused[::-1]


def _repeat(
    node: Node, uses: Mapping[Buffer, list[_Use]], fused: list[Group | Step], sources: Sources
) -> list[tuple[int, Node]]:
    """Add `node` to the group of each reader, if none then reads more than it would have."""
    views: dict[int, list[View | None]] = defaultdict(list)
    for position, view in uses[node.buffer]:
        views[position].append(view)
    if len(views) < 2 or not sources.is_worth_repeating(node, last_read=min(views)):
        return []
    copies: list[tuple[int, Group, Node]] = []
    for position, there in views.items():
        group, copy = fused[position], node.in_step_with(there[0]) if there[0] else node
        if not isinstance(group, Group) or group.is_full or copy.gathers:
            return []
        added = sources.of(node) - sources.among(group.buffers - {node.buffer}, node)
        is_in_step = all(view and copy.is_read_in_step_by(view) for view in there)
        if not is_in_step or (len(added) > 1 and position != max(views)):
            return []
        copies.append((position, group, copy))
    for _, group, copy in copies:
        group.add(copy, is_stored=False)
    return [(position, copy) for position, _, copy in copies]


def _place(node: Node, uses: list[_Use], fused: list[Group | Step]) -> tuple[int, Node]:
    """Add `node` to a group, a new one if need be. Gives the group's position, and the node."""
    # A transpose or a reshape between two nodes need not part them.
    view = max(uses, key=lambda use: use.position).view if uses else None
    node = node.in_step_with(view) if view else node
    for position in _candidates(node, uses, len(fused)):
        group = fused[position]
        if isinstance(group, Group) and not group.is_full:
            is_stored = _escapes(node) or any(use.position != position for use in uses)
            if group.fits(node) or (not is_stored and group.can_repeat(node)):
                group.add(node, is_stored)
                return position, node
    group = Group(node.domain)
    group.add(node, is_stored=True)
    fused.append(group)
    return len(fused) - 1, node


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
