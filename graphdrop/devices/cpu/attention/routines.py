"""What all attention kernels call: packing, a microkernel, and the drawing of a block's mask.

They work on scratch memory, whose rows are whole vectors and have spare ones after them.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from typing import Annotated

from graphdrop.base.philox import DRAWS_PER_BLOCK
from graphdrop.devices.cpu.calling import Record, Routine
from graphdrop.devices.cpu.emit import UINT64, Cell, Function, Pointer, Value
from graphdrop.devices.cpu.masks import Drawer
from graphdrop.devices.cpu.panels import transposed
from graphdrop.devices.cpu.target import Target
from graphdrop.ir.types import FLOAT64, INT64, DType

GROUP_ROWS, BLOCK_KEYS = 48, 256
# The Philox blocks that a group may need, with a vector's worth to spare.
MOST_DRAWN = GROUP_ROWS * (BLOCK_KEYS // DRAWS_PER_BLOCK + 1) + 64


class Packing(Record):
    out: Pointer
    out_stride: Value
    source: Pointer
    row_stride: Value
    column_stride: Value
    rows: Value
    columns: Value


@functools.cache
def pack_source(target: Target, dtype: DType) -> str:
    """Copies a matrix at any strides, and gives 1 if it is finite. Zeros fill the last vector."""
    code, lanes = Routine(), target.lanes(dtype)
    args = Packing(code, dtype)
    # x - x has no bits set, unless x is infinite or NaN.
    faults = Cell(code.value(0, INT64, target.lanes(INT64)))

    def store(row: Value, column: Value, vector: Value) -> None:
        (args.out + (row * args.out_stride + column)).store(vector)
        faults.value |= (vector - vector).bits_as(INT64, faults.value.lanes)

    by_rows, by_columns = args.column_stride.equals(1), args.row_stride.equals(1)
    with code.when(by_rows), code.loop(0, args.rows) as row:
        for column, mask in code.vectors(0, args.columns, lanes):
            store(row, column, (args.source + (row * args.row_stride + column)).load(lanes, mask))
    with code.when(~by_rows & by_columns), code.loop(0, args.columns, lanes) as first:
        columns = [
            args.source + (first + j).at_most(args.columns - 1) * args.column_stride
            for j in range(lanes)
        ]
        is_inside = code.first_lanes(args.columns - first, lanes)
        with code.loop(0, args.rows, lanes) as row:
            mask = code.first_lanes(args.rows - row, lanes)
            square = transposed([(column + row).load(lanes, mask) for column in columns])
            for i, vector in enumerate(square):
                store(row + i, first, is_inside.select(vector, 0))
    with (
        code.when(~by_rows & ~by_columns),
        code.loop(0, args.rows) as row,
        code.loop(0, args.columns, lanes) as first,
    ):
        places = (code.vector(range(lanes), INT64) + first) * args.column_stride
        mask = code.first_lanes(args.columns - first, lanes)
        store(row, first, (args.source + row * args.row_stride + places).load(mask=mask))
    code.give_back(faults.value.folded(operator.or_).equals(0).resized(INT64))
    return str(code)


class Product(Record):
    out: Pointer
    out_stride: Value
    a: Pointer
    a_row_stride: Value
    a_depth_stride: Value
    b: Pointer
    b_stride: Value
    rows: Value
    depth: Value
    columns: Value
    accumulates: Value


@functools.cache
def product_source(target: Target, dtype: DType) -> str:
    """`out = a @ b` or `out += a @ b`, rounded up to whole vectors and an even number of rows."""
    code, lanes = Routine(), target.lanes(dtype)
    args = Product(code, dtype)
    widths = (4, 2, 1) if target.registers == 32 else (2, 1)
    for vector, width in _tiles(code, (args.columns + lanes - 1) // lanes, widths):
        b, across = args.b + vector * lanes, range(0, width * lanes, lanes)
        for row, height in _tiles(code, (args.rows + 1) & -2, (6, 2)):
            a = [args.a + (row + i) * args.a_row_stride for i in range(height)]
            sums = [[Cell(code.value(0, dtype, lanes)) for _ in across] for _ in a]
            with code.loop(0, args.depth) as k:
                line = [(b + (k * args.b_stride) + at).load(lanes) for at in across]
                for factors, cells in zip(a, sums, strict=True):
                    factor = (factors + k * args.a_depth_stride).load().repeated(lanes)
                    for term, cell in zip(line, cells, strict=True):
                        cell.value = factor.intrinsic("fmuladd", term, cell.value)
            starts = [
                args.out + ((row + i) * args.out_stride + vector * lanes) for i in range(height)
            ]
            tile = [
                (start + at, cell)
                for start, cells in zip(starts, sums, strict=True)
                for at, cell in zip(across, cells, strict=True)
            ]
            with code.when(args.accumulates.differs(0)):
                for place, cell in tile:
                    cell.value += place.load(lanes)
            for place, cell in tile:
                place.store(cell.value)
    code.give_back(args.rows)
    return str(code)


def _tiles(code: Function, length: Value, sizes: tuple[int, ...]) -> Iterator[tuple[Value, int]]:
    """A (start, size) for each copy of a loop's body: as many as fit of each size in turn."""
    done = code.value(0, INT64)
    for size in sizes:
        stop = length - (length - done) % size
        with code.loop(done, stop, size) as start:
            yield start, size
        done = stop


class Drawing(Record):
    bits: Annotated[Pointer, UINT64]
    rate: Annotated[Pointer, FLOAT64]
    key: Annotated[Pointer, UINT64]
    position: Value
    first: Value  # The number of the first row's first element.
    row_stride: Value
    rows: Value
    blocks_per_row: Value


@functools.cache
def draw_source(target: Target) -> str:
    """Each row's keep bits, from the start of the Philox block that holds its first element.

    A vector of blocks may span rows, so that short rows waste no draws.
    """
    code = Routine()
    args = Drawing(code, UINT64)
    draws = Drawer(target, args.key.load(), args.rate.load())
    numbers, lanes, count = code.scratch(INT64, MOST_DRAWN), target.lanes(INT64), len(draws.held)
    with code.loop(0, args.rows) as row, code.loop(0, args.blocks_per_row, lanes) as i:
        first = (args.first + row * args.row_stride) // DRAWS_PER_BLOCK
        ramp = code.vector(range(lanes), INT64)
        (numbers + (row * args.blocks_per_row + i)).store(ramp + (first + i))
    with code.loop(0, args.rows * args.blocks_per_row, count) as i:
        blocks = (numbers + i).to(UINT64).load(count).shuffled(draws.held)
        draws.store_bits(args.bits + (i >> 3), blocks, args.position.bits_as(UINT64))
    code.give_back(args.rows)
    return str(code)
