"""The unit of fusion: one scalar function, applied over a loop nest, from views into a view."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeAlias

from graphdrop.compiler.steps import Cursor, Step
from graphdrop.compiler.views import Buffer, View, aligned, reindexed
from graphdrop.ir.op import Origin
from graphdrop.ir.primitive import Kind, Primitive
from graphdrop.ir.sizes import Dim, Shape
from graphdrop.ops import cumsum


class Domain(NamedTuple):
    """A loop nest. Axes count from the last, as -1, -2, ..., and `shape` has no leading 1."""

    shape: Shape
    # The axes that run in order, because something sums or writes along them.
    serial: frozenset[int] = frozenset()
    # If not 0, the first axis is cut into chunks of this length, each with its own result.
    chunk: int = 0

    @classmethod
    def over(cls, shape: Shape, serial: frozenset[int] = frozenset(), chunk: int = 0) -> Domain:
        return cls(trimmed(shape), serial, chunk)

    @property
    def reduced_shape(self) -> Shape:
        rank = len(self.shape)
        return trimmed(tuple(1 if a in self.serial else self.shape[a] for a in range(-rank, 0)))


@dataclass(eq=False, slots=True)
class Node:
    # An elementwise primitive, a reduction, `take`, which reads `table`, or `cumsum`, which
    # adds the running sums of its first argument to its second.
    function: Primitive | Literal["copy", "accumulate"]
    arguments: tuple[View, ...]
    target: View
    # A reduction's loop nest, or that of the reduction it follows; otherwise just its shape.
    domain: Domain
    origin: Origin
    # Whether it fills all of a buffer of its own, so that readers can take it from a register.
    is_whole: bool = True
    # No other node writes its part of the buffer, as in a concat.
    is_apart: bool = False
    table: View | None = None
    # The stride by which the last argument, an index, moves in `table` or in `target`.
    step: Dim | None = None
    # What "accumulate" folds with.
    combiner: Primitive | None = None

    @property
    def is_costly(self) -> bool:
        return isinstance(self.function, Primitive) and self.function.is_costly

    @property
    def gathers(self) -> bool:
        """Whether it reads scattered elements for those that it writes side by side."""
        along = [axis for axis, stride in enumerate(self.target.strides) if stride == 1]
        return any(x.strides[a] not in (0, 1) for x in self.arguments for a in along)

    @property
    def is_ordered(self) -> bool:
        """Whether its serial axes must run strictly in order, as a reduction's need not."""
        return self.function in ("accumulate", cumsum)

    @property
    def needs_serial_axes(self) -> bool:
        kind = self.function.kind if isinstance(self.function, Primitive) else None
        return self.is_ordered or kind is Kind.REDUCTION

    @property
    def views_read(self) -> tuple[View, ...]:
        return (*self.arguments, self.table) if self.table else self.arguments

    @property
    def buffer(self) -> Buffer:
        return self.target.buffer

    def is_read_in_step_by(self, view: View) -> bool:
        """Whether `view` has, at each position, what this node computes at that position."""
        if not self.is_whole or self.domain.chunk or view.offset != 0:
            return False
        rank = max(len(view.shape), len(self.target.shape))
        sizes = zip(aligned(view.shape, rank, 1), aligned(self.target.shape, rank, 1), strict=True)
        same_strides = aligned(view.strides, rank) == aligned(self.target.strides, rank)
        return same_strides and all(own in (1, seen) for seen, own in sizes)

    def in_step_with(self, view: View) -> Node:
        """The same work over the axes of `view`, a reader's, if that puts the two in step."""
        if not self.is_whole or self.domain.serial or self.is_read_in_step_by(view):
            return self
        views = [each.broadcast(self.target.shape) for each in (self.target, *self.views_read)]
        if not (moved := reindexed(views, self.target, view)):
            return self
        table = moved.pop() if self.table else None
        target, *arguments = moved
        domain = Domain.over(target.shape)
        return replace(self, arguments=tuple(arguments), target=target, table=table, domain=domain)


class Turns(NamedTuple):
    """A `Loop` whose work is yet to be fused."""

    length: Dim
    cursors: list[Cursor]
    work: list[Work]
    origin: Origin


Work: TypeAlias = Node | Step | Turns


def trimmed(shape: Shape) -> Shape:
    while shape[:1] == (1,):
        shape = shape[1:]
    return shape
