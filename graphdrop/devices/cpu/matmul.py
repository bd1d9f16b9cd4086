"""Matrix products, generated here so that they share one pool of threads with everything else.

An item is a block of the result. Each element is summed in the order of the inner axis,
whatever the blocks, the threads and the batch. A long axis is summed in segments, whose sums
are added up in float64, so the error does not grow with its length.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Annotated

from graphdrop.compiler.steps import MatMul
from graphdrop.devices.cpu import blocks, panels
from graphdrop.devices.cpu.blocks import BLOCK_DEPTH, BLOCK_ROWS, PANEL_VECTORS, BlockArguments
from graphdrop.devices.cpu.calling import Argument, Call, KernelFunction, Record
from graphdrop.devices.cpu.emit import Cell, Pointer, Value
from graphdrop.devices.cpu.epilogues import EpilogueWords, finish
from graphdrop.devices.cpu.matvec import MOST_ROWS, matvec_call, packed_matvec_call
from graphdrop.devices.cpu.packed import packed_matrices
from graphdrop.devices.cpu.panels import TABLE_SLACK, Matrices, SpanWords, order_of, pack_source
from graphdrop.devices.cpu.segments import SEGMENT, Totals
from graphdrop.devices.cpu.target import Target
from graphdrop.devices.cpu.tiles import tile_height, tile_routines
from graphdrop.ir.sizes import Sizes
from graphdrop.ir.types import BOOL, FLOAT64, INT64, DType

_BLOCK_COLUMNS = 512
# Below this many terms, skipping zeros cannot repay the time to compile it.
_TERMS_WORTH_SKIPPING = 1 << 18
# A block skips zeros if a sample of its factors has no more nonzero ones than this, by the
# vectors in a panel. With half a panel, each sum waits for the one before.
_SAMPLED, _MOST_NONZERO = 64, {PANEL_VECTORS: 38, PANEL_VECTORS // 2: 16}
_DEPTH_READ_IN_PLACE = 64
# Shallower tiles go several to a call.
_DEPTH_AT_ONCE = 64
# What a block costs besides, as so many more rows for `b` and columns for `a`: to pack an operand,
# to read it as it is, and to get the rows of `a` that another core made.
_PACKING_COST, _READING_COST, _FETCHING_COST = 12, 5, 24
# Where zeros are skipped, both operands count for more beside the arithmetic that is left.
_SKIPPING_COSTS = [96, 48]
# With fewer rows, a block still takes as long as it takes to read `b`.
_ROWS_TO_READ_B = 6
# Cores do not run evenly, so a step is taken to end with this much of a block left to one.
_TAIL = 0.25


class _Arguments(Record):
    """The matrices are stacked along an outer and an inner axis. A routine is an address."""

    a: Pointer
    a_offset: Value
    a_outer_stride: Value
    a_inner_stride: Value
    a_rows: SpanWords
    a_depth: SpanWords
    b: Pointer
    b_offset: Value
    b_outer_stride: Value
    b_inner_stride: Value
    b_depth: SpanWords
    b_columns: SpanWords
    out: Pointer
    inner: Value
    abreast: Value
    rows: Value
    columns: Value
    depth: Value
    row_unit: Value
    row_blocks: Value
    block_columns: Value
    offsets: Value
    b_packer: Value
    b_pitch: Value
    b_length: Value
    b_is_by_rows: Value
    tile_rows: Value
    rows_at_once: Value
    tiles: Annotated[Pointer, 2]
    dense: Value
    dense_a_packer: Value  # 0 has `a` read in place.
    sparse: Value
    sparse_a_packer: Value
    most_nonzero: Value  # -1 if there is no sparse routine.
    epilogue: EpilogueWords


def matmul_call(
    step: MatMul, epilogue: list[Argument], target: Target, threads: int, sizes: Sizes
) -> Call:
    dtype, (outer, inner, rows, columns) = step.out.buffer.dtype, sizes.of(step.out.shape)
    a = Matrices.of(step.a, sizes)
    b = packed_matrices(step.b, target, sizes) if step.packed else Matrices.of(step.b, sizes)
    lanes, depth, count = target.lanes(dtype), sizes[step.depth], outer * inner
    out = step.a.buffer if step.epilogue else step.out.buffer  # An epilogue leaves it unused.
    b_order = order_of(b.rows, b.columns, lanes)
    a_order = order_of(a.rows, a.columns, lanes)
    is_thin = 0 < 4 * columns <= lanes <= depth // 2 and a_order == "rows" and not step.epilogue
    is_one_row = count * rows == 1 and a.columns[-1] == (depth, 1) and columns > 0
    if is_one_row and step.packed and not is_thin:
        return packed_matvec_call(
            target,
            dtype,
            threads,
            a=step.a.buffer,
            a_offset=a.offset,
            b=step.packed,
            b_pitch=b.rows[-1][1],
            b_length=b.columns[-2][1],
            out=out,
            depth=depth,
            columns=columns,
            epilogue=epilogue,
        )
    if (
        not is_thin
        and 0 < rows <= (MOST_ROWS if columns >= 4 * lanes else 1)
        and count == 1
        and b_order == "rows"
        and not step.packed
        and all(n == 1 for span in (*a[3:], *b[3:]) for n, _ in span[:-1])
    ):
        return matvec_call(
            target,
            dtype,
            threads,
            a=step.a.buffer,
            a_offset=a.offset,
            a_row_stride=a.rows[-1][1],
            a_column_stride=a.columns[-1][1],
            b=step.b.buffer,
            b_offset=b.offset,
            b_row_stride=b.rows[-1][1],
            out=out,
            rows=rows,
            depth=depth,
            columns=columns,
            epilogue=epilogue,
        )
    strip = panels.strip_vectors(target)
    pitch = min(max(-(-columns // lanes), 1), strip) * lanes
    height = tile_height(target, pitch // lanes)
    # Vectors that run down the rows of `a` must not cross from one of its runs into the next.
    has_runs = a_order == "columns" and a.rows[-1][0] != rows
    unit = math.lcm(height, lanes) if has_runs else height
    is_turned = a_order == "columns" and depth > _DEPTH_READ_IN_PLACE and columns > strip * lanes
    costs = [_PACKING_COST if packs else _READING_COST for packs in (is_turned, not step.packed)]
    costs = _SKIPPING_COSTS if step.expects_zeros else costs
    # A convolution's groups share the rows of `a`, so a thread takes some rows of all of them.
    abreast = inner if 0 < a.inner_stride < a.rows[-1][1] else 1
    # A few rows cannot be shared out, so the columns are cut more finely.
    panel = (strip if rows <= MOST_ROWS else PANEL_VECTORS) * lanes
    down, width = _blocking((count, abreast, rows, columns), unit, panel, threads, *costs)
    vectors = PANEL_VECTORS if PANEL_VECTORS * lanes <= columns else PANEL_VECTORS // 2
    skips = vectors * lanes <= columns and depth >= 16
    skips = skips and rows * depth * columns >= _TERMS_WORTH_SKIPPING
    arguments = _Arguments.pack(
        a=step.a.buffer,
        **a.fields("a_offset", "a_outer_stride", "a_inner_stride", "a_rows", "a_depth"),
        b=step.packed or step.b.buffer,
        **b.fields("b_offset", "b_outer_stride", "b_inner_stride", "b_depth", "b_columns"),
        out=out,
        inner=inner,
        abreast=abreast,
        rows=rows,
        columns=columns,
        depth=depth,
        row_unit=unit,
        row_blocks=down,
        block_columns=width,
        offsets=panels.offsets_source(),
        b_packer=0 if step.packed else pack_source(target, dtype, b_order),
        b_pitch=pitch,
        b_length=b.columns[-2][1],
        b_is_by_rows=b_order != "columns",
        tile_rows=height,
        tiles=tile_routines(target, dtype, columns),
        rows_at_once=height * min(max(_DEPTH_AT_ONCE // max(depth, 1), 1), 4),
        dense=blocks.thin_source(target, dtype, columns)
        if is_thin
        else blocks.dense_source(target, dtype),
        dense_a_packer=pack_source(target, dtype, "rows") if is_turned else 0,
        sparse=blocks.sparse_source(target, dtype, vectors) if skips else 0,
        sparse_a_packer=pack_source(target, dtype, a_order) if skips else 0,
        most_nonzero=(_SAMPLED if rows == 1 else _MOST_NONZERO[vectors]) if skips else -1,
        epilogue=epilogue,
    )
    items = count * down * -(-columns // width) if rows else 0
    block_rows = max(rows // down, _ROWS_TO_READ_B)
    work = (block_rows + 4) * -(-min(width, columns) // lanes) * (depth + 4) // 2
    return Call(_driver_source(dtype, lanes), arguments, items, work + 1)


@functools.lru_cache(maxsize=1024)
def _blocking(
    shape: tuple[int, ...], unit: int, panel: int, threads: int, a_cost: int, b_cost: int
) -> tuple[int, int]:
    """How many blocks share the rows, in whole `unit`s, and how wide a block is.

    Large blocks bring in their operands least, but small ones keep all threads busy to the end.
    `shape` has the number of matrices, how many of them lie abreast, their rows and their columns.
    """
    count, abreast, rows, columns = shape
    units, panels = max(-(-rows // unit), 1), max(-(-columns // panel), 1)

    def cuts(parts: int, most: int) -> range:
        fewest = -(-parts // most)
        return range(fewest, min(fewest + 4 * threads, parts + 1))

    def cost(blocking: tuple[int, int]) -> float:
        down, width = blocking
        across, widest = max(-(-columns // width), 1), min(width, columns) + a_cost
        turns, tail = -(-count * down * across // threads), _TAIL * widest * (threads > 1)
        has_own_rows = count // abreast * down % threads == 0
        each = turns * (columns / across + a_cost if has_own_rows else widest)
        return (units * unit / down + b_cost) * (each + tail + _FETCHING_COST * (not has_own_rows))

    widths = [-(-panels // n) * panel for n in cuts(panels, _BLOCK_COLUMNS // panel)]
    return min(itertools.product(cuts(units, BLOCK_ROWS // unit), widths), key=cost)


@functools.cache
def _driver_source(dtype: DType, lanes: int) -> str:
    code = KernelFunction()
    args = _Arguments(code, dtype)
    rows, columns, depth, unit = args.rows, args.columns, args.depth, args.row_unit
    down, block_columns = args.row_blocks, args.block_columns
    a_rows, a_depth, b_depth, b_columns = (
        code.scratch(INT64, length + TABLE_SLACK)
        for length in (BLOCK_ROWS, BLOCK_DEPTH, 2 * BLOCK_DEPTH, 2 * _BLOCK_COLUMNS)
    )
    totals = Totals(code.scratch(FLOAT64, BLOCK_ROWS * _BLOCK_COLUMNS), depth, lanes)

    # An epilogue finds the sums here. The spare vectors keep the rows out of each other's sets.
    sums, has_epilogue = (
        code.scratch(dtype, BLOCK_ROWS * (_BLOCK_COLUMNS + 64)),
        args.epilogue.load().differs(0),
    )
    fill = functools.partial(panels.fill, args.offsets)
    units, across = (rows + unit - 1) // unit, (columns + block_columns - 1) // block_columns
    with code.loop(code.begin, code.end) as item:
        column, rest = item % across * block_columns, item // across
        beside, rest = rest % args.abreast, rest // args.abreast
        block, matrix = rest % down, rest // down * args.abreast + beside
        row, end = (each * units // down * unit for each in (block, block + 1))
        height, width = end.at_most(rows) - row, (columns - column).at_most(block_columns)
        i, j = matrix // args.inner, matrix % args.inner
        a = args.a + args.a_offset + (i * args.a_outer_stride + j * args.a_inner_stride)
        b = args.b + args.b_offset + (i * args.b_outer_stride + j * args.b_inner_stride)
        out = sums.where(has_epilogue, args.out + ((matrix * rows + row) * columns + column))
        pitch = has_epilogue.select(((width + 15) & -16) | 16, columns)
        fill(a_rows, args.a_rows, row, height)
        fill(b_columns, args.b_columns, column, width)
        finishes = Cell(code.value(False, BOOL))
        # At least once, so that a product over nothing is written as zeros.
        with code.loop(0, depth.at_least(1), BLOCK_DEPTH) as k:
            length = (depth - k).at_most(BLOCK_DEPTH)
            fill(a_depth, args.a_depth, k, length)
            fill(b_depth, args.b_depth, k, length)
            # The thread goes on along the inner axis, or else most likely to the next item.
            is_deepest = k + BLOCK_DEPTH >= depth
            next_k = is_deepest.select(0, k + BLOCK_DEPTH)
            next_column = is_deepest.select((item + 1) % across * block_columns, column)
            next_depth = (depth - next_k).at_most(BLOCK_DEPTH)
            next_width = (columns - next_column).at_most(PANEL_VECTORS * lanes)
            fill(b_depth + length, args.b_depth, next_k, next_depth)
            fill(b_columns + width, args.b_columns, next_column, next_width)
            skips = Cell(args.most_nonzero >= 0)
            with code.when(skips.value):
                skips.value = _sample(a, (a_rows, a_depth), (height, length)) <= args.most_nonzero
            is_final = is_deepest & (depth <= SEGMENT)
            finishes.value = has_epilogue & is_final & ~skips.value
            code.invoke(
                skips.value.select(args.sparse, args.dense),
                BlockArguments,
                a=a,
                b=b,
                out=out,
                a_rows=a_rows,
                a_depth=a_depth,
                b_depth=b_depth,
                b_columns=b_columns,
                rows=height,
                depth=length,
                next_depth=next_depth,
                next_width=next_width,
                columns=width,
                out_stride=pitch,
                a_packer=skips.value.select(args.sparse_a_packer, args.dense_a_packer),
                b_packer=args.b_packer,
                b_pitch=args.b_pitch,
                b_length=args.b_length,
                b_is_by_rows=args.b_is_by_rows,
                tile_rows=args.tile_rows,
                rows_at_once=args.rows_at_once,
                tiles=args.tiles,
                terms_summed=k % SEGMENT,
                finishes=finishes.value.resized(INT64),
                epilogue=args.epilogue,
                addresses=code.addresses,
                row=matrix * rows + row,
                column=column,
            )
            totals.collect(out, (height, width), pitch, k + length)
        with code.when(has_epilogue & ~finishes.value):
            block_of = {
                "row": matrix * rows + row,
                "rows": height,
                "column": column,
                "width": width,
            }
            finish(args.epilogue, code.addresses, sums=sums, pitch=pitch, **block_of)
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
