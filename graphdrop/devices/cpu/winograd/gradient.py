"""The filters' gradient, which is the result's gradient, transposed, times the patches.

The squares of both are transformed, and each plane is summed over the squares. Those sums
transform back into 3 x 3 taps.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Annotated

from graphdrop.compiler.steps import MatMul
from graphdrop.devices.cpu.calling import Argument, Call, KernelFunction
from graphdrop.devices.cpu.emit import Cell, Pointer, Value
from graphdrop.devices.cpu.epilogues import EpilogueWords, finish
from graphdrop.devices.cpu.panels import Matrices, length_of, strip_vectors
from graphdrop.devices.cpu.scalars import cast
from graphdrop.devices.cpu.target import Target
from graphdrop.devices.cpu.tiles import TileArguments, tile_routines
from graphdrop.devices.cpu.winograd.squares import FEWEST_CHANNELS, Image, Squares
from graphdrop.devices.cpu.winograd.transforms import (
    FILTER,
    OUTPUT,
    PLANES,
    Planes,
    any_not_finite,
    evaluated,
    summed,
)
from graphdrop.ir.sizes import Sizes
from graphdrop.ir.types import FLOAT32, FLOAT64, INT64

_BLOCK_FILTERS, _BLOCK_CHANNELS = 64, 64
_FEWEST_SQUARES, _SQUARES_AT_ONCE = 8, 32
# After this many squares, the sums go back to taps and are added up in float64.
_SEGMENT = 4 * _SQUARES_AT_ONCE


class _Arguments(Squares):
    g: Pointer
    g_offset: Value
    g_stride: Value  # From one group to the next.
    g_pitch: Value
    x: Pointer
    x_offset: Value
    x_stride: Value
    filters: Value
    squares: Value
    block_filters: Value
    tiles: Annotated[Pointer, 2]
    epilogue: EpilogueWords


def image_of(step: MatMul, sizes: Sizes) -> Image | None:
    """The image of a product that this method suits."""
    outer, _, filters, _ = sizes.of(step.out.shape)
    g, x = Matrices.of(step.a, sizes), Matrices.of(step.b, sizes)
    is_plain = g.rows[-1] == (filters, 1) and length_of(g.columns[:-1]) == 1 and outer == 1
    if step.packed or step.out.buffer.dtype != FLOAT32 or filters < FEWEST_CHANNELS or not is_plain:
        return None
    image = Image.of(x.rows, x.columns)
    return image if image and image.squares >= _FEWEST_SQUARES else None


def call(
    step: MatMul, image: Image, epilogue: list[Argument], target: Target, threads: int, sizes: Sizes
) -> Call:
    """An item is a block of filters and of channels, for all the squares."""
    g, x = Matrices.of(step.a, sizes), Matrices.of(step.b, sizes)
    _, groups, filters, _ = sizes.of(step.out.shape)
    others, squares = groups * image.slices * -(-image.channels // _BLOCK_CHANNELS), image.squares
    lanes, blocks = target.lanes(FLOAT32), max(-(-filters // _BLOCK_FILTERS), -(-threads // others))
    unit = lanes if filters >= blocks * lanes else 1
    block_filters = -(-filters // (blocks * unit)) * unit
    arguments = _Arguments.pack(
        **image._asdict(),
        g=step.a.buffer,
        g_offset=g.offset,
        g_stride=g.inner_stride,
        g_pitch=g.columns[-1][1],
        x=step.b.buffer,
        x_offset=x.offset,
        x_stride=x.inner_stride,
        filters=filters,
        squares=squares,
        block_filters=block_filters,
        tiles=tile_routines(target, FLOAT32, image.channels),
        epilogue=epilogue,
    )
    work = PLANES * squares * block_filters * min(image.channels, _BLOCK_CHANNELS) // lanes // 2
    return Call(_source(target), arguments, others * -(-filters // block_filters), work)


@functools.cache
def _source(target: Target) -> str:
    return _Correlator(target).render()


class _Correlator(_Arguments):
    def __init__(self, target: Target) -> None:
        self.code = code = KernelFunction()
        super().__init__(code, FLOAT32)
        self.target, self.lanes = target, target.lanes(FLOAT32)
        self.strip = strip_vectors(target) * self.lanes
        self.g_planes, self.x_planes, self.sums = (
            Planes(code, self.lanes, size, code.value(size, INT64))
            for size in (
                _SQUARES_AT_ONCE * _BLOCK_FILTERS,
                _SQUARES_AT_ONCE * _BLOCK_CHANNELS,
                _BLOCK_FILTERS * _BLOCK_CHANNELS,
            )
        )
        # By filter, tap and channel.
        self.taps, self.totals = (
            code.scratch(dtype, 9 * (_BLOCK_FILTERS + 1) * _BLOCK_CHANNELS)
            for dtype in (FLOAT32, FLOAT64)
        )
        self.a_rows = code.scratch(INT64, _BLOCK_FILTERS + 8)
        self.a_depth = code.scratch(INT64, _SQUARES_AT_ONCE)

    def render(self) -> str:
        code = self.code
        with code.loop(0, _BLOCK_FILTERS + 8) as row:
            (self.a_rows + row).store(row)
        with code.loop(0, _SQUARES_AT_ONCE) as square:
            (self.a_depth + square).store(square * _BLOCK_FILTERS)
        down = (self.filters + self.block_filters - 1) // self.block_filters
        across = (self.channels + _BLOCK_CHANNELS - 1) // _BLOCK_CHANNELS
        with code.loop(code.begin, code.end) as item:
            rest, channel = item // across, item % across * _BLOCK_CHANNELS
            rest, slice_number = rest // self.slices, rest % self.slices
            group, row = rest // down, rest % down * self.block_filters
            self.rows = (self.filters - row).at_most(self.block_filters)
            self.columns = (self.channels - channel).at_most(_BLOCK_CHANNELS)
            g = self.g + (self.g_offset + group * self.g_stride + row)
            x = self.x + (self.x_offset + group * self.x_stride + channel)
            x += slice_number * self.slice_stride
            with code.loop(0, self.squares, _SEGMENT) as start:
                stop = (start + _SEGMENT).at_most(self.squares)
                with code.loop(start, stop, _SQUARES_AT_ONCE) as first:
                    count = (stop - first).at_most(_SQUARES_AT_ONCE)
                    self.transform_squares(g, x, first, count)
                    self.multiply(count, resumes=first - start)
                self.collect(g, x, start, stop)
            with code.loop(0, 9) as tap:
                finish(
                    self.epilogue,
                    code.addresses,
                    sums=self.taps + tap * _BLOCK_CHANNELS,
                    pitch=code.value(9 * _BLOCK_CHANNELS, INT64),
                    row=group * self.filters + row,
                    rows=self.rows,
                    column=(9 * slice_number + tap) * self.channels + channel,
                    width=self.columns,
                )
        return str(code)

    def transform_squares(self, g: Pointer, x: Pointer, first: Value, count: Value) -> None:
        code, lanes = self.code, self.lanes
        for square in self.each(first, count):
            self.transform(x, square, self.columns, self.x_planes, square.turn * _BLOCK_CHANNELS)
            corner, pitch = g + square.number * self.g_pitch, self.g_pitch * self.dilation
            height, width = self.extent(square)
            with code.loop(0, self.rows, lanes) as row:
                at, mask = row.opaque(), code.first_lanes(self.rows - row, lanes)
                for i, j in itertools.product(range(4), range(4, 8)):  # The next square.
                    (corner + ((i * self.width + j) * pitch + at)).prefetch()
                values = (
                    [
                        (corner + ((i * self.width + j) * pitch + at)).load(
                            lanes, mask & ((height > i) & (width > j))
                        )
                        for j in range(4)
                    ]
                    for i in range(4)
                )
                self.g_planes.store(square.turn * _BLOCK_FILTERS + at, evaluated(OUTPUT, values))

    def multiply(self, count: Value, resumes: Value) -> None:
        code, pitch = self.code, self.code.value(_BLOCK_CHANNELS, INT64)
        with code.loop(0, PLANES) as plane, code.loop(0, self.columns, self.strip) as column:
            code.invoke(
                (self.tiles + (column + self.strip > self.columns).resized(INT64)).load(),
                TileArguments,
                a=self.g_planes[plane],
                a_rows=self.a_rows,
                a_depth=self.a_depth,
                rows=self.rows,
                depth=count,
                b=self.x_planes[plane] + column,
                b_pitch=pitch,
                out=self.sums[plane] + column,
                out_stride=pitch,
                width=pitch,
                resumes=resumes,
                ahead=self.x_planes[plane + 1],
                ahead_step=8,
            )

    def collect(self, g: Pointer, x: Pointer, start: Value, stop: Value) -> None:
        """Add the taps of the squares from `start` to `stop` to those before."""
        code, lanes = self.code, self.lanes
        with code.loop(0, self.rows) as row, code.loop(0, self.columns, lanes) as at:
            results = summed(FILTER, self.sums.load(row * _BLOCK_CHANNELS + at))
            taps, first = (
                [Cell(value) for value in results],
                (9 * row * _BLOCK_CHANNELS + at).opaque(),
            )
            with code.when(any_not_finite(results), likely=False):
                self.sum_directly(
                    taps, g + row, x + at, code.first_lanes(self.columns - at, lanes), start, stop
                )
            with code.when(self.squares > _SEGMENT):
                for tap, cell in enumerate(taps):
                    kept = self.totals + (first + tap * _BLOCK_CHANNELS)
                    total = cast(cell.value, FLOAT64, self.target) + (start > 0).select(
                        kept.load(lanes), 0
                    )
                    kept.store(total)
                    cell.value = cast(total, FLOAT32, self.target)
            for tap, cell in enumerate(taps):
                (self.taps + (first + tap * _BLOCK_CHANNELS)).store(cell.value)

    def sum_directly(
        self, taps: Sequence[Cell], g: Pointer, x: Pointer, mask: Value, start: Value, stop: Value
    ) -> None:
        code, lanes, d = self.code, self.lanes, self.dilation
        for cell in taps:
            cell.value = code.value(0, FLOAT32, lanes)
        for square in self.each(start, stop - start):
            rows, columns = self.extent(square)
            with code.loop(0, rows * d, d) as row, code.loop(0, columns * d, d) as column:
                factor = (g + (square.number + row * self.width + column) * self.g_pitch).load()
                for tap, cell in enumerate(taps):
                    at = (square.top + row + tap // 3 * d) * self.row_stride
                    at += square.start + (square.left + column + tap % 3 * d) * self.column_stride
                    cell.value = (x + at).load(lanes, mask).intrinsic("fmuladd", factor, cell.value)
