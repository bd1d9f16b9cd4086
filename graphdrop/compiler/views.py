"""Buffers, and strided views of them. Rearranging a tensor only changes its view."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from graphdrop.ir.sizes import Dim, Shape, maximum, minimum, product, typical
from graphdrop.ir.types import DType
from graphdrop.ops.primitives.slices import Span

# Masks are drawn in whole groups of this many elements.
BIT_GROUP = 256
# "literal" and "index" take no memory: every element is `source`, or is its own position.
# "derived" is computed from weights alone, and kept until they change.
# "row" is the part of another buffer that a loop's turn works on.
Storage = Literal[
    "feed", "state", "constant", "derived", "host", "temporary", "result", "literal", "index", "row"
]


@dataclass(eq=False, slots=True)
class Buffer:
    kind: Storage
    dtype: DType
    size: Dim
    # A constant's array, a literal's number, a host scalar's definition and attributes, or a
    # feed's or state's name.
    source: Any = None
    # Booleans at one bit each, the lowest bit of a byte first.
    is_packed: bool = False
    # For a loop's row: the buffer that it moves through, and by how many elements.
    moves_in: tuple[Buffer, Dim] | None = None

    @property
    def nbytes(self) -> Dim:
        if self.is_packed:
            return self.size // 8 + 8  # A word can be read from the last byte on.
        return self.size * self.dtype.itemsize

    @property
    def is_virtual(self) -> bool:
        return self.kind in ("literal", "index")


class View(NamedTuple):
    """Position p of the tensor is element `offset + sum(p * strides)` of the buffer."""

    buffer: Buffer
    shape: Shape
    strides: Shape
    offset: Dim = 0

    @classmethod
    def of(cls, buffer: Buffer, shape: Shape, offset: Dim = 0) -> View:
        """The row-major view."""
        return cls(buffer, shape, row_major(shape), offset)

    @property
    def is_contiguous(self) -> bool:
        return self.strides == row_major(self.shape)

    @property
    def is_whole(self) -> bool:
        """Whether it is all of its buffer, in order."""
        return self.offset == 0 and self.is_contiguous and self.buffer.size == product(self.shape)

    def with_axes(self, axes: Sequence[tuple[Dim, Dim]], shift: Dim = 0) -> View:
        """The view with these (size, stride) axes. An axis of size 1 always has stride 0."""
        shape = tuple([size for size, _ in axes])
        strides = tuple([0 if size == 1 else stride for size, stride in axes])
        return View(self.buffer, shape, strides, self.offset + shift)

    @property
    def axes(self) -> list[tuple[Dim, Dim]]:
        return list(zip(self.shape, self.strides, strict=True))

    @property
    def runs(self) -> list[tuple[Dim, Dim]]:
        """The axes, with each stretch of them that steps like one taken as one."""
        runs: list[tuple[Dim, Dim]] = []
        for size, stride in self.axes:
            if runs and runs[-1][1] == size * stride:
                runs[-1] = (runs[-1][0] * size, stride)
            elif size != 1:
                runs.append((size, stride))
        return runs

    def through(self, source: View, counts: Sequence[int]) -> View | None:
        """This view of a row-major copy of `source`, as a view of `source`'s own buffer.

        Each axis becomes `counts[axis]` axes. None if that is too few, or it splits one of them.
        Heads are read as x [batch, length, heads, depth], transposed, and copied to get a matrix
        [batch*heads*length, depth]. Its rows are not evenly spaced in x, but they are three runs
        of axes, (batch, heads, length), each with its own stride there. So no copy is needed.
        """
        copied = list(zip(source.axes, row_major(source.shape), strict=True))
        axes: list[tuple[Dim, Dim]] = []
        for (size, stride), count in zip(self.axes, counts, strict=True):
            spanned: list[tuple[Dim, Dim]] = [] if stride != 0 else [(size, 0)]
            for axis, step in reversed(copied):
                covered = product(length for length, _ in spanned)
                if covered != size and step == stride * covered:
                    spanned.insert(0, axis)
            runs = source.with_axes(spanned).runs
            if product(length for length, _ in runs) != size or len(runs) > count:
                return None
            axes += [(1, 0)] * (count - len(runs)) + runs
        return source.with_axes(axes) if self.offset == 0 else None

    def transposed(self, perm: Sequence[int]) -> View:
        axes = self.axes
        return self.with_axes([axes[axis] for axis in perm])

    def broadcast(self, shape: Shape) -> View:
        if shape == self.shape:
            return self
        return self.with_axes(list(zip(shape, aligned(self.strides, len(shape)), strict=True)))

    def sliced(self, spans: Sequence[Span]) -> View:
        axes: list[tuple[Dim, Dim]] = []
        shift: Dim = 0
        for (first, step, length), (size, stride) in zip(spans, self.axes, strict=True):
            axes.append((length, _within(step, size) * stride))
            shift += _within(first, size) * stride
        return self.with_axes(axes, shift)

    def windowed(self, shape: Shape, axis: int, stride: int, dilation: int) -> View:
        strides = [*self.strides, self.strides[axis] * dilation]
        strides[axis] *= stride
        return self.with_axes(list(zip(shape, strides, strict=True)))

    def reshaped(self, shape: Shape) -> View | None:
        """The view under another shape, or None if no strides can describe that."""
        if self.is_contiguous:
            return View.of(self.buffer, shape, self.offset)
        runs = self.runs
        axes: list[tuple[Dim, Dim]] = []
        covered: Dim = 1
        for size in reversed(shape):
            if not runs and size != 1:
                return None
            axes.append((size, runs[-1][1] * covered if runs else 0))
            covered *= size
            if runs and covered == runs[-1][0]:
                covered = 1
                runs.pop()
        return None if runs else self.with_axes(axes[::-1])


def reindexed(views: Sequence[View], old: View, new: View) -> list[View] | None:
    """`views`, which have the shape of `old`, in that of `new`, and in step with it as before.

    `new` must be `old` transposed, reshaped or broadcast, and both must fill their buffer. None if
    they do not, or if no strides can describe one of the results.
    """
    new = new.with_axes([(1, 0) if stride == 0 else (size, stride) for size, stride in new.axes])
    there, back = memory_order(old.strides), memory_order(new.strides)
    ordered = new.transposed(back)
    if not (old.transposed(there).is_whole and ordered.is_whole):
        return None
    moved = [view.transposed(there).reshaped(ordered.shape) for view in views]
    return [view.transposed(_inverse(back)) for view in moved if view] if all(moved) else None


def order_for_reshape(x: View, shape: Shape) -> list[int] | None:
    """The order nearest to its own in which a copy of `x` takes `shape`. None if `x` overlaps.

    The axes that merge or split go together, and each such group stands where its fastest does.
    So an image whose channels are shuffled still has them last.
    """
    if not x.transposed(memory_order(x.strides)).is_contiguous:
        return None
    ends = {product(shape[:i]) for i in range(len(shape))}
    groups: list[list[int]] = [[]]
    for axis, size in enumerate(x.shape):
        if size != 1 and product(x.shape[:axis]) in ends:
            groups.append([])
        groups[-1].append(axis)
    groups.sort(
        key=lambda axes: -min(filter(None, (typical(x.strides[a]) for a in axes)), default=math.inf)
    )
    return [axis for axes in groups for axis in axes]


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def laid_out(buffer: Buffer, shape: Shape, order: Sequence[int]) -> View:
    """The view that fills `buffer` with its axes in this order, the slowest first."""
    return View.of(buffer, tuple(shape[axis] for axis in order)).transposed(_inverse(order))


def memory_order(*strides: Shape) -> list[int]:
    """The axes from slowest to fastest, as the strides that move along the most axes have them.

    An axis along which those do not move stays behind its neighbour.
    """
    chosen = max(strides, key=lambda steps: len(steps) - steps.count(0))
    sizes = [math.inf]
    for stride in chosen:
        sizes.append(abs(typical(stride)) or sizes[-1])
    return sorted(range(len(chosen)), key=lambda axis: -sizes[axis + 1])


def _within(bound: Dim, size: Dim) -> Dim:
    """A start or a step past the whole axis is moot, and could overflow an address."""
    return maximum(minimum(bound, size), -size) if abs(typical(bound)) >= 1 << 31 else bound


@functools.lru_cache(maxsize=4096)
def row_major(shape: Shape) -> Shape:
    return tuple(0 if size == 1 else product(shape[i + 1 :]) for i, size in enumerate(shape))


def aligned(values: Shape, rank: int, filler: int = 0) -> Shape:
    """Per-axis `values` for `rank` axes, matched from the last as broadcasting does."""
    return (filler,) * (rank - len(values)) + values[max(len(values) - rank, 0) :]
