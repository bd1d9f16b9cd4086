"""The convolution itself: the patches times the filters."""

from __future__ import annotations

import functools
import math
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
from graphdrop.devices.cpu.winograd.squares import FEWEST_CHANNELS, Image, Square, Squares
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
    blocks: Value
    blocks_per_item: Value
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
    """An item is a block of squares for some strips of filters, or a few that share them all."""
    assert step.packed
    a, b = Matrices.of(step.a, sizes), packed_matrices(step.b, target, sizes)
    _, groups, _, columns = sizes.of(step.out.shape)
    (strips, length), (pitch, _) = b.columns[-2:]
    lanes, squares = target.lanes(FLOAT32), image.squares
    # Filters that do not stay at hand are transformed again for each block, so those are large.
    channels, height = image.slices * image.channels, tile_height(target, pitch // lanes)
    is_small = image.slices == strips == 1 and channels * pitch <= _FILTERS_AT_ONCE
    most = _BLOCK_ELEMENTS // (channels + pitch) if is_small else _MOST_SQUARES
    most_tiles = min(max(most, _FEWEST_SQUARES), _MOST_SQUARES) // height
    block_squares = _even_part(-(-squares // height), most_tiles) * height
    blocks = groups * -(-squares // block_squares)
    # Where the blocks are few, threads share each by its strips.
    block_strips = (
        strips if blocks >= 4 * threads else -(-strips * math.gcd(blocks, threads) // threads)
    )
    blocks *= -(-strips // block_strips)
    per_item = min(max(blocks // (4 * threads), 1), 4) if is_small else 1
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
        blocks=blocks,
        blocks_per_item=per_item,
        channels_at_once=_even_part(image.channels, _FILTERS_AT_ONCE // pitch),
        tile_rows=height,
        tiles=tile_routines(target, FLOAT32, columns),
        epilogue=epilogue,
    )
    work = PLANES * block_squares * channels * block_strips * pitch // lanes // 2
    return Call(_source(target), arguments, -(-blocks // per_item), work * per_item)


def _even_part(total: int, most: int) -> int:
    """The size of the fewest parts that have at `most` so many each."""
    return -(-total // -(-total // most)) if total else 1


@functools.cache
def _source(target: Target) -> str:
    return _Convolver(target).render()


class _Convolver(_Arguments):
    def __init__(self, target: Target) -> None:
        self.code = code = KernelFunction()
        super().__init__(code, FLOAT32)
        self.lanes = lanes = target.lanes(FLOAT32)
        strip = strip_vectors(target) * lanes
        # The spare lanes of a slice's last vector are written over by the next slice.
        spare = -self.channels & lanes - 1
        self.image_pitch = (self.slices * self.channels + spare + lanes - 1) & -lanes
        self.images = Planes(
            code, lanes, _MOST_SQUARES * (SEGMENT + lanes), self.block_squares * self.image_pitch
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
        with code.loop(0, size + 8) as row:
            (self.a_rows + row).store(row * self.image_pitch)
        with code.loop(0, self.channels_at_once) as channel:
            (self.a_depth + channel).store(channel)
        blocks = (self.squares + size - 1) // size
        parts = (self.columns + self.block_columns - 1) // self.block_columns
        at_hand = Cell(code.value(-1, INT64))  # Where the filters that were transformed last lie.
        begin, end = (each * self.blocks_per_item for each in (code.begin, code.end))
        with code.loop(begin, end.at_most(self.blocks)) as item:
            group, part = item // parts // blocks, item % parts * self.block_columns
            first = item // parts % blocks * size
            count = (self.squares - first).at_most(size)
            x = self.a + (self.a_offset + group * self.a_stride)
            for square in self.each(first, count):
                with code.loop(0, self.slices) as i:
                    start = square.turn * self.image_pitch + i * self.channels
                    self.transform(
                        x + i * self.slice_stride, square, self.channels, self.images, start
                    )
            stop = (part + self.block_columns).at_most(self.columns)
            with code.loop(part, stop, self.b_pitch) as column:
                strip = group * self.b_stride + column // self.b_pitch * self.b_length
                width = (self.columns - column).at_most(self.b_pitch)
                self.sum_planes(strip, count, width, at_hand)
                self.finish_squares(x, self.b + strip, group, (first, count), column, width)
        return str(code)

    def sum_planes(self, strip: Value, count: Value, width: Value, at_hand: Cell) -> None:
        code, step, pitch = self.code, self.channels_at_once, self.b_pitch
        with code.loop(0, self.slices) as i, code.loop(0, self.channels, step) as channel:
            depth, first = (self.channels - channel).at_most(step), i * self.channels + channel
            start = strip + (9 * i * self.channels + channel) * pitch
            with code.when(start.differs(at_hand.value)):
                self.transform_filters(self.b + start, depth, width)
                at_hand.value = start
            rest = (channel + depth < self.channels).select(0, 8 * self.channels)
            self.multiply(count, first, depth, width, self.b + (start + (depth + rest) * pitch))

    def transform_filters(self, b: Pointer, depth: Value, width: Value) -> None:
        code, tap = self.code, self.channels * self.b_pitch
        with code.loop(0, depth) as channel, code.loop(0, width, self.lanes) as column:
            at = (channel * self.b_pitch + column).opaque()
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
        block: tuple[Value, Value],
        column: Value,
        width: Value,
    ) -> None:
        code, pitch, begun = self.code, self.b_pitch, Cell(self.code.value(0, INT64))
        patches = self.batch * self.depth * self.height * self.width
        for square in self.each(*block):
            before = 4 * (square.turn - begun.value)
            with code.loop(0, width, self.lanes) as at:
                out = self.outputs + (before * pitch + at).opaque()
                results = summed(OUTPUT, self.sums.load(square.turn * pitch + at))
                for n, value in enumerate(results):
                    (out + (n // 4 * self.output_stride + n % 4 * pitch)).store(value)
                with code.when(any_not_finite(results), likely=False):
                    self.sum_directly(out, x, square, b + at)
            # The epilogue takes the squares that lie side by side, a row of patches at a time.
            # With a dilation no two patches do, so it takes them one by one.
            (rows, columns), is_dilated = self.extent(square), self.dilation > 1
            is_last = (square.left + 4 >= self.width) | (square.turn + 1).equals(block[1])
            with code.when(is_last | is_dilated):
                with code.loop(0, rows) as i, code.loop(0, is_dilated.select(columns, 1)) as j:
                    number = square.number + (i * self.width + j) * self.dilation - before
                    finish(
                        self.epilogue,
                        code.addresses,
                        sums=self.outputs + (i * self.output_stride + j * pitch),
                        pitch=pitch,
                        row=group * patches + number,
                        rows=is_dilated.select(1, before + columns),
                        column=column,
                        width=width,
                    )
                begun.value = square.turn + 1

    def sum_directly(self, out: Pointer, x: Pointer, square: Square, b: Pointer) -> None:
        code, lanes, d, (height, width) = self.code, self.lanes, self.dilation, self.extent(square)
        columns = [
            (square.left + (width - 1).at_most(j) * d) * self.column_stride for j in range(4)
        ]
        with code.loop(0, height) as i:
            sums = [Cell(code.value(0, FLOAT32, lanes)) for _ in columns]
            with code.loop(0, 9 * self.slices) as tap, code.loop(0, self.channels) as channel:
                taps = (b + (tap * self.channels + channel) * self.b_pitch).load(lanes)
                row = x + (square.start + tap // 9 * self.slice_stride + channel)
                row += (square.top + (i + tap // 3 % 3) * d) * self.row_stride
                row += tap % 3 * d * self.column_stride
                for at, cell in zip(columns, sums, strict=True):
                    cell.value = taps.intrinsic("fmuladd", (row + at).load(), cell.value)
            for j, cell in enumerate(sums):
                (out + (i * self.output_stride + j * self.b_pitch)).store(cell.value)
