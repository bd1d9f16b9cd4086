"""Matrix products, generated here so that they share one pool of threads with everything else.

An item is a block of the result. Each element is summed in the order of the inner axis,
whatever the blocks, the threads and the batch. A long axis is summed in segments, whose sums
are added up in float64, so the error does not grow with its length.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence

from graphdrop.compiler.steps import MatMul
from graphdrop.compiler.views import Buffer, View
from graphdrop.devices.cpu import blocks, panels
from graphdrop.devices.cpu.blocks import BLOCK_DEPTH, BLOCK_ROWS, PANEL_VECTORS, Tile
from graphdrop.devices.cpu.calling import Argument, Call, KernelFunction
from graphdrop.devices.cpu.emit import Cell, Pointer, Value
from graphdrop.devices.cpu.matvec import MOST_ROWS, matvec_call
from graphdrop.devices.cpu.panels import AXES_PER_SPAN, TABLE_SLACK, Span, order_of
from graphdrop.devices.cpu.segments import SEGMENT, Totals
from graphdrop.devices.cpu.target import Target
from graphdrop.ir.sizes import Sizes
from graphdrop.ir.types import FLOAT64, INT64, DType

_BLOCK_COLUMNS = 512
# Below this many terms, skipping zeros cannot repay the time to compile it.
_TERMS_WORTH_SKIPPING = 1 << 18
# A block skips zeros if a sample of its factors has no more nonzero ones than this, by the
# vectors in a panel. With half a panel, each sum waits for the one before.
_SAMPLED, _MOST_NONZERO = 64, {PANEL_VECTORS: 38, PANEL_VECTORS // 2: 16}
_DEPTH_READ_IN_PLACE = 64
# Bringing in a block's operands takes as long as this many more rows and columns would.
_PACKING_COST = 12


def matmul_call(
    step: MatMul, target: Target, threads: int, sizes: Sizes, finite_flag: Callable[[Buffer], int]
) -> Call:
    """`finite_flag` gives the address of a word that is 1 while a buffer is known to be finite."""
    dtype, (outer, inner, rows, columns) = step.out.buffer.dtype, sizes.of(step.out.shape)
    (a, a_rows, a_depth), (b, b_depth, b_columns) = _operand(step.a, sizes), _operand(step.b, sizes)
    lanes, depth, count = target.lanes(dtype), sizes[step.depth], outer * inner
    b_order = order_of(b_depth, b_columns, lanes)
    spans = a_rows, a_depth, b_depth, b_columns
    is_plain = count == 1 and all(size == 1 for span in spans for size, _ in span[:-1])
    if 0 < rows <= (MOST_ROWS if columns >= 4 * lanes else 1) and is_plain and b_order == "rows":
        operands = [*a[:2], a_rows[-1][1], a_depth[-1][1], *b[:2], b_depth[-1][1], step.out.buffer]
        operands.append(finite_flag(step.b.buffer))
        return matvec_call(target, dtype, threads, operands, (rows, depth, columns))
    strip, a_order = panels.strip_vectors(target), order_of(a_rows, a_depth, lanes)
    tile = Tile(6, strip) if columns > strip // 2 * lanes else Tile(8, 1)
    # Vectors that run down the rows of `a` must not cross from one of its runs into the next.
    has_runs = a_order == "columns" and a_rows[-1][0] != rows
    unit = math.lcm(tile.rows, lanes) if has_runs else tile.rows
    down, width = _blocking(count, rows, columns, unit, PANEL_VECTORS * lanes, threads)
    packer = functools.partial(panels.pack_source, target, dtype)
    is_turned = a_order == "columns" and depth > _DEPTH_READ_IN_PLACE and columns > strip * lanes
    dense: Sequence[Argument] = [
        blocks.dense_source(target, dtype, tile),
        packer("rows") if is_turned else 0,
    ]
    sparse: Sequence[Argument] = [0, 0, -1]
    vectors = max((v for v in _MOST_NONZERO if v * lanes <= columns), default=0)
    if vectors and depth >= 16 and rows * depth * columns >= _TERMS_WORTH_SKIPPING:
        sparse = [
            blocks.sparse_source(target, dtype, vectors),
            packer(a_order),
            _MOST_NONZERO[vectors],
        ]
    arguments = [*a, *b, step.out.buffer, inner, rows, columns, depth, unit, down, width]
    arguments += [panels.offsets_source(), packer(b_order), b_order != "columns", *dense, *sparse]
    arguments += [number for span in spans for axis in span for number in axis]
    items = count * down * -(-columns // width) if rows else 0
    work = (rows // down + 4) * -(-min(width, columns) // lanes) * (depth + 4) // 2
    return Call(_driver_source(dtype, lanes), arguments, items, work + 1)


def _operand(view: View, sizes: Sizes) -> tuple[list[Argument], Span, Span]:
    """Where each matrix of the stack starts, and the axes of its rows and of its columns."""
    axes = list(zip(sizes.of(view.shape), sizes.of(view.strides), strict=True))
    start: list[Argument] = [view.buffer, sizes[view.offset], axes[0][1], axes[1][1]]
    return start, axes[2 : 2 + AXES_PER_SPAN], axes[2 + AXES_PER_SPAN :]


@functools.lru_cache(maxsize=1024)
def _blocking(
    count: int, rows: int, columns: int, unit: int, panel: int, threads: int
) -> tuple[int, int]:
    """How many blocks share the rows, in whole `unit`s, and how wide a block is.

    Large blocks pack least, but there must be enough of them to keep all threads evenly busy.
    """
    units, across = max(-(-rows // unit), 1), max(-(-columns // panel), 1)

    def cuts(parts: int, most: int) -> range:
        fewest = -(-parts // most)
        return range(fewest, min(fewest + 2 * threads, parts + 1))

    def cost(blocking: tuple[int, int]) -> float:
        down, width = blocking
        turns = -(-count * down * -(-columns // width) // threads)
        return turns * (units * unit / down + _PACKING_COST) * (width + _PACKING_COST)

    widths = [-(-across // n) * panel for n in cuts(across, _BLOCK_COLUMNS // panel)]
    return min(itertools.product(cuts(units, BLOCK_ROWS // unit), widths), key=cost)


@functools.cache
def _driver_source(dtype: DType, lanes: int) -> str:
    code = KernelFunction()
    a, a_outer, a_inner = code.next_buffer(dtype) + code.next_integer(), *code.next_integers(2)
    b, b_outer, b_inner = code.next_buffer(dtype) + code.next_integer(), *code.next_integers(2)
    out = code.next_buffer(dtype)
    inner, rows, columns, depth, unit, down, block_columns = code.next_integers(7)
    offsets, b_packer, b_is_by_rows = code.next_integers(3)
    # Each is a routine, and the packer that it wants for `a`.
    dense, sparse, most_nonzero = code.next_integers(2), code.next_integers(2), code.next_integer()
    spans = [code.next_array(2 * AXES_PER_SPAN) for _ in range(4)]
    lengths = BLOCK_ROWS, BLOCK_DEPTH, 2 * BLOCK_DEPTH, _BLOCK_COLUMNS
    tables = [code.scratch(INT64, length + TABLE_SLACK) for length in lengths]

    totals = Totals(code.scratch(FLOAT64, BLOCK_ROWS * _BLOCK_COLUMNS), depth, lanes)

    def fill(which: int, first: Value, count: Value) -> None:
        code.invoke(offsets, tables[which], spans[which], first, count)

    units, across = (rows + unit - 1) // unit, (columns + block_columns - 1) // block_columns
    with code.loop(code.begin, code.end) as item:
        column, rest = item % across * block_columns, item // across
        block, matrix = rest % down, rest // down
        row, end = (each * units // down * unit for each in (block, block + 1))
        height, width = end.at_most(rows) - row, (columns - column).at_most(block_columns)
        i, j = matrix // inner, matrix % inner
        starts = [a + (i * a_outer + j * a_inner), b + (i * b_outer + j * b_inner)]
        starts.append(out + ((matrix * rows + row) * columns + column))
        fill(0, row, height)
        fill(3, column, width)
        # At least once, so that a product over nothing is written as zeros.
        with code.loop(0, depth.at_least(1), BLOCK_DEPTH) as k:
            length = (depth - k).at_most(BLOCK_DEPTH)
            after = (depth - k - length).at_most(BLOCK_DEPTH)
            fill(1, k, length)
            fill(2, k, length + after)
            skips = Cell(most_nonzero >= 0)
            with code.when(skips.value):
                skips.value = _sample(starts[0], tables[:2], (height, length)) <= most_nonzero
            routine, a_packer = map(skips.value.select, sparse, dense)
            shape = height, length, after, width, columns
            code.invoke(
                routine, *starts, *tables, *shape, a_packer, b_packer, b_is_by_rows, k % SEGMENT
            )
            totals.collect(starts[2], (height, width), columns, k + length)
    return str(code)


def _sample(matrix: Pointer, tables: Sequence[Pointer], shape: Sequence[Value]) -> Value:
    """How many are nonzero, of some elements spread over a matrix."""
    code = matrix.code
    count = Cell(code.value(0, INT64))
    with code.loop(0, _SAMPLED) as i:
        row, column = i * shape[0] // _SAMPLED, i * 27 % _SAMPLED * shape[1] // _SAMPLED
        element = matrix + (tables[0] + row).load() + (tables[1] + column).load()
        count.value += element.load().differs(0).resized(INT64)
    return count.value
