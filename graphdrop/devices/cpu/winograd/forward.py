"""The convolution itself: the patches times the filters."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Annotated

from graphdrop.compiler.steps import MatMul
from graphdrop.devices.cpu.calling import Argument, Call, KernelFunction
from graphdrop.devices.cpu.emit import Cell, Pointer, Value
from graphdrop.devices.cpu.epilogues import EpilogueWords, finish
from graphdrop.devices.cpu.packed import packed_matrices
from graphdrop.devices.cpu.panels import Matrices, strip_vectors
from graphdrop.devices.cpu.segments import SEGMENT
from graphdrop.devices.cpu.target import Target
from graphdrop.devices.cpu.tiles import TileArguments, tile_height, tile_routines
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
from graphdrop.ir.types import FLOAT32, INT64

_FEWEST_SQUARES, _MOST_SQUARES = 12, 32
# In elements of one plane: of transformed filters at a time, and of a block's squares and sums.
_FILTERS_AT_ONCE, _BLOCK_ELEMENTS = 4096, 2048


class _Arguments(Squares):
    a: Pointer
    a_offset: Value
    a_stride: Value  # From one group to the next.
    b: Pointer
    b_stride: Value
    b_pitch: Value
    b_length: Value
    columns: Value
    squares: Value
    block_squares: Value
    block_columns: Value
    channels_at_once: Value
    tile_rows: Value
    tiles: Annotated[Pointer, 2]
    epilogue: EpilogueWords


def image_of(step: MatMul, sizes: Sizes) -> Image | None:
    """The image of a product that this method suits."""
    outer, _, _, columns = sizes.of(step.out.shape)
    if not step.packed or step.packed.dtype != FLOAT32 or outer != 1 or columns < FEWEST_CHANNELS:
        return None
    a = Matrices.of(step.a, sizes)
    return Image.of(a.rows, a.columns)


def call(
    step: MatMul, image: Image, epilogue: list[Argument], target: Target, threads: int, sizes: Sizes
) -> Call:
    """An item is a block of squares, for some strips of filters."""
    assert step.packed
    a, b = Matrices.of(step.a, sizes), packed_matrices(step.b, target, sizes)
    _, groups, _, columns = sizes.of(step.out.shape)
    (strips, length), (pitch, _) = b.columns[-2:]
    lanes, squares = target.lanes(FLOAT32), image.batch * image.squares
    # Filters that do not stay at hand are transformed again for each block, so those are large.
    is_small = image.channels * strips * pitch <= _FILTERS_AT_ONCE
    most = _BLOCK_ELEMENTS // (image.channels + pitch) if is_small else _MOST_SQUARES
    most = min(max(most, _FEWEST_SQUARES), _MOST_SQUARES)
    height = tile_height(target, pitch // lanes)
    blocks = max(-(-squares // (most // height * height)), 1)
    # Threads with no block of their own share one by its strips.
    parts = min(
        strips,
        1 if groups * blocks >= 4 * threads else threads // math.gcd(groups * blocks, threads),
    )
    block_squares, block_strips = (
        -(-max(squares, 1) // (blocks * height)) * height,
        -(-strips // parts),
    )
    arguments = _Arguments.pack(
        **image._asdict(),
        a=step.a.buffer,
        a_offset=a.offset,
        a_stride=a.inner_stride,
        b=step.packed,
        b_stride=b.inner_stride,
        b_pitch=pitch,
        b_length=length,
        columns=columns,
        squares=squares,
        block_squares=block_squares,
        block_columns=block_strips * pitch,
        channels_at_once=-(-image.channels // -(-image.channels * pitch // _FILTERS_AT_ONCE)),
        tile_rows=height,
        tiles=tile_routines(target, FLOAT32, columns),
        epilogue=epilogue,
    )
    items = groups * -(-squares // block_squares) * -(-strips // block_strips)
    work = PLANES * block_squares * image.channels * block_strips * pitch // lanes // 2
    return Call(_source(target), arguments, items, work)


@functools.cache
def _source(target: Target) -> str:
    return _Convolver(target).render()


class _Convolver(_Arguments):
    def __init__(self, target: Target) -> None:
        self.code = code = KernelFunction()
        super().__init__(code, FLOAT32)
        self.lanes = lanes = target.lanes(FLOAT32)
        strip = strip_vectors(target) * lanes
        self.image_pitch = (self.channels + lanes - 1) & -lanes
        self.images = Planes(
            code, lanes, _MOST_SQUARES * SEGMENT, self.block_squares * self.image_pitch
        )
        self.filters = Planes(
            code, lanes, _FILTERS_AT_ONCE + strip, self.channels_at_once * self.b_pitch
        )
        self.sums = Planes(code, lanes, _MOST_SQUARES * strip, self.block_squares * self.b_pitch)
        # Four rows of the result, each with four patches for every square.
        self.outputs = code.scratch(FLOAT32, 16 * (_MOST_SQUARES + 1) * strip)
        self.output_stride = (4 * self.block_squares + 1) * self.b_pitch
        self.a_rows, self.a_depth = (
            code.scratch(INT64, _MOST_SQUARES + 8),
            code.scratch(INT64, SEGMENT),
        )

    def render(self) -> str:
        code, size = self.code, self.block_squares
        with code.loop(0, size + 8) as square:
            (self.a_rows + square).store(square * self.image_pitch)
        with code.loop(0, self.channels_at_once) as channel:
            (self.a_depth + channel).store(channel)
        blocks = (self.squares + size - 1) // size
        parts = (self.columns + self.block_columns - 1) // self.block_columns
        at_hand = Cell(code.value(-1, INT64))  # Where the filters that were transformed last lie.
        with code.loop(code.begin, code.end) as item:
            group, part = item // parts // blocks, item % parts * self.block_columns
            first = item // parts % blocks * size
            count, x = (
                (self.squares - first).at_most(size),
                self.a + (self.a_offset + group * self.a_stride),
            )
            for square, *place in self.each(first, count):
                self.transform(x, place, self.channels, self.images, square * self.image_pitch)
            for column in _steps(
                part, (part + self.block_columns).at_most(self.columns), self.b_pitch
            ):
                strip = group * self.b_stride + column // self.b_pitch * self.b_length
                width = (self.columns - column).at_most(self.b_pitch)
                for channel in _steps(code.value(0, INT64), self.channels, self.channels_at_once):
                    depth = (self.channels - channel).at_most(self.channels_at_once)
                    start = strip + channel * self.b_pitch
                    with code.when(start.differs(at_hand.value)):
                        self.transform_filters(self.b + start, depth, width)
                        at_hand.value = start
                    is_last = channel + depth >= self.channels
                    ahead = is_last.select(strip + self.b_length, start + depth * self.b_pitch)
                    self.multiply(count, channel, depth, width, self.b + ahead)
                self.finish_squares(x, self.b + strip, group, first, count, column, width)
        return str(code)

    def transform_filters(self, b: Pointer, depth: Value, width: Value) -> None:
        code, tap = self.code, self.channels * self.b_pitch
        with code.loop(0, depth) as channel, code.loop(0, width, self.lanes) as column:
            at = channel * self.b_pitch + column
            values = (
                [(b + (at + (3 * i + j) * tap)).load(self.lanes) for j in range(3)]
                for i in range(3)
            )
            self.filters.store(at, evaluated(FILTER, values))

    def multiply(
        self, count: Value, channel: Value, depth: Value, width: Value, ahead: Pointer
    ) -> None:
        """Meanwhile the next filters are brought in from `ahead`, a quarter of a tap to a plane."""
        code, quarter = self.code, self.b_pitch >> 2
        is_narrow = (width + self.lanes <= self.b_pitch).resized(INT64)
        tiles = (count + self.tile_rows - 1) // self.tile_rows
        step = (quarter + tiles - 1) // tiles
        with code.loop(0, PLANES) as plane:
            share = (plane >> 2) * self.channels * self.b_pitch + (plane & 3) * depth * quarter
            code.invoke(
                (self.tiles + is_narrow).load(),
                TileArguments,
                a=self.images[plane] + channel,
                a_rows=self.a_rows,
                a_depth=self.a_depth,
                rows=count,
                depth=depth,
                b=self.filters[plane],
                b_pitch=self.b_pitch,
                out=self.sums[plane],
                out_stride=self.b_pitch,
                width=self.b_pitch,
                resumes=channel,
                ahead=ahead + share,
                ahead_step=step,
            )

    def finish_squares(
        self,
        x: Pointer,
        b: Pointer,
        group: Value,
        first: Value,
        count: Value,
        column: Value,
        width: Value,
    ) -> None:
        code, pitch, begun = self.code, self.b_pitch, Cell(self.code.value(0, INT64))
        for square, image, top, left in self.each(first, count):
            with code.loop(0, width, self.lanes) as at:
                out = self.outputs + ((square - begun.value) * 4 * pitch + at)
                results = summed(OUTPUT, self.sums.load(square * pitch + at))
                for (i, j), value in zip(
                    itertools.product(range(4), repeat=2), results, strict=True
                ):
                    (out + (i * self.output_stride + j * pitch)).store(value)
                with code.when(any_not_finite(results), likely=False):
                    self.sum_directly(out, x + image * self.stride, top, left, b + at)
            # The epilogue takes the squares that lie side by side, a row of patches at a time.
            with code.when((left + 4 >= self.width) | (square + 1).equals(count)):
                start = left - 4 * (square - begun.value)
                with code.loop(0, (self.height - top).at_most(4)) as line:
                    finish(
                        self.epilogue,
                        code.addresses,
                        sums=self.outputs + line * self.output_stride,
                        pitch=pitch,
                        row=((group * self.batch + image) * self.height + top + line) * self.width
                        + start,
                        rows=(left + 4).at_most(self.width) - start,
                        column=column,
                        width=width,
                    )
                begun.value = square + 1

    def sum_directly(self, out: Pointer, x: Pointer, top: Value, left: Value, b: Pointer) -> None:
        code, lanes = self.code, self.lanes
        columns = [(left + j).at_most(self.width - 1) * self.column_stride for j in range(4)]
        with code.loop(0, (self.height - top).at_most(4)) as i:
            sums = [Cell(code.value(0, FLOAT32, lanes)) for _ in columns]
            with code.loop(0, 9) as tap, code.loop(0, self.channels) as channel:
                taps = (b + (tap * self.channels + channel) * self.b_pitch).load(lanes)
                row = x + (
                    (top + i + tap // 3) * self.row_stride + tap % 3 * self.column_stride + channel
                )
                for at, cell in zip(columns, sums, strict=True):
                    cell.value = taps.intrinsic("fmuladd", (row + at).load(), cell.value)
            for j, cell in enumerate(sums):
                (out + (i * self.output_stride + j * self.b_pitch)).store(cell.value)


def _steps(start: Value, stop: Value, step: Value) -> Iterator[Value]:
    counter = Cell(start)
    with start.code.repeat(lambda: counter.value < stop):
        yield counter.value
        counter.value += step
