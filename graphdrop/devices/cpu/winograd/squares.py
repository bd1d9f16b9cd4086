"""An image whose 3 x 3 patches a product reads, and the squares that it is cut into."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from graphdrop.devices.cpu.calling import Record
from graphdrop.devices.cpu.emit import Cell, Pointer, Value
from graphdrop.devices.cpu.panels import Span, length_of
from graphdrop.devices.cpu.segments import SEGMENT
from graphdrop.devices.cpu.winograd.transforms import (
    IMAGE,
    Planes,
    evaluated,
)

FEWEST_CHANNELS = 12


class Image(NamedTuple):
    """Where 3 x 3 patches lie that are one step apart. The sizes count patches."""

    batch: int
    stride: int
    height: int
    row_stride: int
    width: int
    column_stride: int
    channels: int

    @classmethod
    def of(cls, places: Span, window: Span) -> Image | None:
        """None unless the spans are those of such patches, and Winograd saves enough on them."""
        (others, _), (batch, stride), (height, down), (width, across) = places
        channels, axes = length_of(window) // 9, [axis for axis in window if axis[0] != 1]
        apart = [(3, down), (3, across), (channels, 1)]
        merged = [(3, down), (3 * channels, 1)] if across == channels else apart
        image = cls(batch, stride, height, down, width, across, channels)
        # By one image's shape alone, so that a result does not depend on its batch.
        is_worth = (
            FEWEST_CHANNELS <= channels <= SEGMENT and 0 < 6 * image.squares <= height * width
        )
        return image if is_worth and others == 1 and axes in (apart, merged) else None

    @property
    def squares(self) -> int:
        return -(-self.height // 4) * -(-self.width // 4)


class Squares(Record):
    """An `Image` as the code sees it, cut into squares of 4 x 4 patches."""

    batch: Value
    stride: Value
    height: Value
    row_stride: Value
    width: Value
    column_stride: Value
    channels: Value

    def each(self, first: Value, count: Value) -> Iterator[tuple[Value, Value, Value, Value]]:
        """Loops over some squares. Gives the turn, the image, and the top left patch."""
        across, down = (self.width + 3) >> 2, (self.height + 3) >> 2
        line = first // across
        image, top, left = Cell(line // down), Cell(line % down * 4), Cell(first % across * 4)
        with first.code.loop(0, count) as turn:
            yield turn, image.value, top.value, left.value
            left.value += 4
            top.value += (left.value >= self.width).select(4, 0)
            left.value = (left.value >= self.width).select(0, left.value)
            image.value += (top.value >= self.height).select(1, 0)
            top.value = (top.value >= self.height).select(0, top.value)

    def transform(
        self, x: Pointer, place: Sequence[Value], channels: Value, out: Planes, start: Value
    ) -> None:
        """The 6 x 6 elements under the square at `place`. Those past the edge repeat the last."""
        (image, top, left), lanes = place, out.lanes
        x += image * self.stride
        rows = [x + (top + i).at_most(self.height + 1) * self.row_stride for i in range(6)]
        columns = [(left + j).at_most(self.width + 1) * self.column_stride for j in range(6)]
        for at, mask in x.code.vectors(0, channels, lanes):
            for row, j in itertools.product(rows[2:], range(6, 10)):  # What the next one adds.
                (row + (columns[0] + j * self.column_stride + at)).prefetch()
            values = ([(row + (j + at)).load(lanes, mask) for j in columns] for row in rows)
            out.store(start + at, evaluated(IMAGE, values))
