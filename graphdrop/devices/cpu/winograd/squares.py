"""An image whose 3 x 3 patches a product reads, and the squares that it is cut into."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from graphdrop.devices.cpu.calling import Record
from graphdrop.devices.cpu.emit import Cell, Pointer, Value
from graphdrop.devices.cpu.panels import Span
from graphdrop.devices.cpu.segments import SEGMENT
from graphdrop.devices.cpu.winograd.transforms import IMAGE, Planes, evaluated

FEWEST_CHANNELS = 12


class Image(NamedTuple):
    """Where 3 x 3 patches lie that are one step apart. The sizes count patches.

    A volume is `depth` images, and its window takes in several of them, its `slices`. A square's
    patches lie as far apart as a window's taps, so with a `dilation` the squares interleave.
    """

    batch: int
    stride: int
    depth: int
    depth_stride: int
    height: int
    row_stride: int
    width: int
    column_stride: int
    slices: int
    slice_stride: int
    channels: int
    dilation: int

    @classmethod
    def of(cls, places: Span, window: Span) -> Image | None:
        """None unless the spans are those of such patches, and Winograd saves enough on them."""
        (height, down), (width, across) = places[2:]
        axes = [axis for axis in window if axis[0] != 1]
        if axes and axes[-1] == (3 * across, 1):  # A row of the window is one run.
            axes[-1:] = (3, across), (across, 1)
        dilation = max(axes[-2][1] // across, 1) if len(axes) > 2 and across else 1
        if axes[-3:-1] != [(3, dilation * down), (3, dilation * across)]:
            return None
        if axes[-1][1] != 1 or len(axes) > 4:
            return None
        slices, channels = (axes[:-3] or [(1, 0)])[0], axes[-1][0]
        image = cls._make([*itertools.chain(*places, slices), channels, dilation])
        # By one image's shape alone, so that a result does not depend on its batch.
        fits = channels >= FEWEST_CHANNELS and channels * image.slices <= SEGMENT
        return image if fits and 0 < 6 * image.per_image <= height * width else None

    @property
    def per_image(self) -> int:
        d = self.dilation
        return math.prod(n // (4 * d) * d + min(n % (4 * d), d) for n in (self.height, self.width))

    @property
    def squares(self) -> int:
        return self.batch * self.depth * self.per_image


class Square(NamedTuple):
    turn: Value
    # Its top left patch: the row and column in its image, and the number among all patches.
    top: Value
    left: Value
    number: Value
    # Where its image begins.
    start: Value


class Squares(Record):
    """An `Image` as the code sees it, cut into squares of 4 x 4 patches."""

    batch: Value
    stride: Value
    depth: Value
    depth_stride: Value
    height: Value
    row_stride: Value
    width: Value
    column_stride: Value
    slices: Value
    slice_stride: Value
    channels: Value
    dilation: Value

    def each(self, first: Value, count: Value) -> Iterator[Square]:
        """Loops over some squares."""
        d = self.dilation
        across, down = (
            n // (4 * d) * d + (n % (4 * d)).at_most(d) for n in (self.width, self.height)
        )

        def after(place: Value) -> Value:
            return place + ((place + 1) % d).equals(0).select(3 * d + 1, 1)

        line = first // across
        top, left = (Cell(i // d * (4 * d) + i % d) for i in (line % down, first % across))
        image = Cell(line // down)
        with first.code.loop(0, count) as turn:
            number = (image.value * self.height + top.value) * self.width + left.value
            start = (
                image.value // self.depth * self.stride
                + image.value % self.depth * self.depth_stride
            )
            yield Square(turn, top.value, left.value, number, start)
            left.value = after(left.value)
            top.value = (left.value >= self.width).select(after(top.value), top.value)
            left.value = (left.value >= self.width).select(0, left.value)
            image.value += (top.value >= self.height).select(1, 0)
            top.value = (top.value >= self.height).select(0, top.value)

    def extent(self, square: Square) -> tuple[Value, Value]:
        """How many of its rows and its columns of patches lie within the image."""
        d, rest = self.dilation, (self.height - square.top, self.width - square.left)
        rows, columns = (((n + d - 1) // d).at_most(4) for n in rest)
        return rows, columns

    def transform(
        self, x: Pointer, square: Square, channels: Value, out: Planes, start: Value
    ) -> None:
        """The 6 x 6 elements under a square. Those past the edge repeat the last."""
        x, top, left, lanes = x + square.start, square.top, square.left, out.lanes
        d, (height, width) = self.dilation, self.extent(square)
        rows = [x + (top + (height + 1).at_most(i) * d) * self.row_stride for i in range(6)]
        columns = [(left + (width + 1).at_most(j) * d) * self.column_stride for j in range(6)]
        with x.code.loop(0, channels, lanes) as first:
            at, mask = first.opaque(), x.code.first_lanes(channels - first, lanes)
            for row, j in itertools.product(rows[2:], range(6, 10)):  # What the next one adds.
                (row + (columns[0] + j * d * self.column_stride + at)).prefetch()
            values = ([(row + (j + at)).load(lanes, mask) for j in columns] for row in rows)
            out.store(start + at, evaluated(IMAGE, values))
