"""Matrix-vector products, which take as long as it takes to read the matrix.

An item is a range of columns. There is one for each thread, so a core meets the same part of a
weight in every turn of a loop, and keeps it in its own cache. The sums are those of `matmul`.
"""

from __future__ import annotations

import functools
from typing import Any

from graphdrop.base.memory import CACHE_LINE
from graphdrop.devices.cpu.calling import WORK_PER_TASK, Call, KernelFunction, Record
from graphdrop.devices.cpu.emit import UINT64, Cell, Pointer, Value
from graphdrop.devices.cpu.epilogues import EpilogueWords, finish
from graphdrop.devices.cpu.panels import strip_vectors
from graphdrop.devices.cpu.segments import SEGMENT, Totals
from graphdrop.devices.cpu.target import Target
from graphdrop.ir.types import BOOL, FLOAT64, INT64, DType

MOST_ROWS = 12
_SUMS = 4096  # How many are held at a time.
_TERMS_AT_ONCE = 8
_WORK_WORTH_SHARING = 1 << 13
_WORK_PER_LINE = 5
# One word marks the nonzero factors in a chunk of the row this long.
_CHUNK = 64


class _Arguments(Record):
    a: Pointer
    a_offset: Value
    a_row_stride: Value
    a_column_stride: Value
    b: Pointer
    b_offset: Value
    b_row_stride: Value
    out: Pointer
    rows: Value
    depth: Value
    columns: Value
    item_width: Value
    epilogue: EpilogueWords


def matvec_call(target: Target, dtype: DType, threads: int, **fields: Any) -> Call:
    """A few rows, and a `b` that is not packed. `fields` are the `_Arguments` but `item_width`."""
    rows, depth, columns = fields["rows"], fields["depth"], fields["columns"]
    lanes = target.lanes(dtype)
    vectors = max(-(-columns // lanes), 1)
    parts = threads if rows * depth * vectors >= _WORK_WORTH_SHARING else 1
    parts *= -(-vectors // (parts * (_SUMS // rows // lanes)))
    width = -(-vectors // parts) * lanes
    work = (rows + 2) * (depth + 1) * width // lanes
    arguments = _Arguments.pack(**fields, item_width=width)
    return Call(_source(target, dtype), arguments, -(-columns // width), work)


@functools.cache
def _source(target: Target, dtype: DType) -> str:
    code, lanes = KernelFunction(), target.lanes(dtype)
    args = _Arguments(code, dtype)
    a, b, _out = args.a + args.a_offset, args.b + args.b_offset, args.out
    a_row, a_column, b_row = args.a_row_stride, args.a_column_stride, args.b_row_stride
    rows, depth, columns, item_width = args.rows, args.depth, args.columns, args.item_width
    sums = code.scratch(dtype, _SUMS)
    totals = Totals(code.scratch(FLOAT64, _SUMS), depth, lanes)

    def add(first: Value, count: int) -> None:
        inner = [first + i for i in range(count)]
        lines = [b + (k * b_row + column) for k in inner]
        with code.loop(0, rows) as row:
            factors = [(a + (row * a_row + k * a_column)).load().repeated(lanes) for k in inner]
            for at, mask in code.vectors(0, width, lanes):
                total = (place := sums + (row * item_width + at)).load(lanes)
                for factor, line in zip(factors, lines, strict=True):
                    total = factor.intrinsic("fmuladd", (line + at).load(lanes, mask), total)
                place.store(total)

    with code.loop(code.begin, code.end) as item:
        column = item * item_width
        width = (columns - column).at_most(item_width)
        with code.loop(0, depth.at_least(1), SEGMENT) as start:
            with code.loop(0, rows * item_width, lanes) as at:
                (sums + at).store(code.value(0, dtype, lanes))
            end = (start + SEGMENT).at_most(depth)
            with code.loop(start, end & -_TERMS_AT_ONCE, _TERMS_AT_ONCE) as first:
                add(first, _TERMS_AT_ONCE)
            with code.loop(end & -_TERMS_AT_ONCE, end) as first:
                add(first, 1)
            totals.collect(sums, (rows, item_width), item_width, end)
        _hand_over(code, args, sums, (rows, width), item_width, column, lanes)
    return str(code)


class _PackedArguments(Record):
    a: Pointer
    a_offset: Value
    b: Pointer
    b_pitch: Value
    b_length: Value  # Of a strip.
    out: Pointer
    depth: Value
    columns: Value
    items: Value
    epilogue: EpilogueWords


def packed_matvec_call(target: Target, dtype: DType, threads: int, **fields: Any) -> Call:
    """One contiguous row, and a packed `b`. `fields` are the `_PackedArguments` but `items`."""
    columns, strip = fields["columns"], strip_vectors(target) * target.lanes(dtype)
    nbytes, strips = (fields["depth"] + 1) * columns * dtype.itemsize, -(-columns // strip)
    work = _WORK_PER_LINE * nbytes // CACHE_LINE + 1
    items = max(min(threads, strips, work // WORK_PER_TASK), 1)
    items *= -(-strips // (items * _SUMS // strip))
    arguments = _PackedArguments.pack(**fields, items=items)
    return Call(_packed_source(target, dtype), arguments, items, work // max(items, 1))


@functools.cache
def _packed_source(target: Target, dtype: DType) -> str:
    """A panel of sums stays in registers while the rows of `b` that meet no zero go by."""
    code, lanes = KernelFunction(), target.lanes(dtype)
    args = _PackedArguments(code, dtype)
    a, depth = args.a + args.a_offset, args.depth
    # Enough sums to keep up with the cache. Narrow panels make the most of turning back.
    strip, panel = strip_vectors(target) * lanes, lanes * (4 if target.vector_bytes == 64 else 8)
    # A thread takes the panels forward and backward by turns, since those that it read last are
    # still in the cache. Whatever another kernel leaves in this word is as good a start.
    calls = code.scratch(INT64, 1)
    calls.store(calls.load() + 1)
    is_backward = (calls.load() & 1).differs(0)
    sums, taken = code.scratch(dtype, _SUMS + panel), code.scratch(UINT64, SEGMENT // _CHUNK)
    totals = Totals(code.scratch(FLOAT64, _SUMS), depth, lanes)
    strips, one = (args.columns + strip - 1) // strip, code.value(1, INT64)

    def mark(start: Value, length: Value, is_finite: Value) -> None:
        """Note the factors to take. Against an infinity, that is the zeros too."""
        with code.loop(0, length, _CHUNK) as k:
            is_inside = code.first_lanes(length - k, _CHUNK)
            factors = (a + (start + k)).load(_CHUNK, is_inside)
            (taken + k // _CHUNK).store(*is_finite.select(factors.differs(0), is_inside).words())

    def multiply(b: Pointer, start: Value, length: Value, first: Value, width: Value) -> None:
        # Vectors past the end repeat the last one.
        columns = [(first + at).at_most((width - 1) & -lanes) for at in range(0, panel, lanes)]
        lines = [b + (at // strip * args.b_length + at % strip).opaque() for at in columns]
        cells = [Cell(code.value(0, dtype, lanes)) for _ in lines]
        with code.loop(0, length, _CHUNK) as chunk:
            left = Cell((taken + chunk // _CHUNK).load())
            with code.repeat(lambda: left.value.differs(0)):
                k = start + chunk + code.call("llvm.cttz.i64", [left.value, "i1 true"], INT64)
                left.value &= left.value - 1
                factor, offset = (a + k).load().repeated(lanes), k * args.b_pitch
                for line, cell in zip(lines, cells, strict=True):
                    vector = (line + offset).load(lanes)
                    cell.value = factor.intrinsic("fmuladd", vector, cell.value)
        for i, cell in enumerate(cells):
            (sums + (first + i * lanes)).store(cell.value)

    with code.loop(code.begin, code.end) as item:
        # The first item, which starts soonest, is never the narrower.
        begin, end = ((i * strips + args.items - 1) // args.items for i in (item, item + 1))
        b, width = (
            args.b + begin * args.b_length,
            (end * strip).at_most(args.columns) - begin * strip,
        )
        is_finite, last = Cell(code.value(True, BOOL)), (width - 1) & -panel
        with code.loop(begin, end) as each:
            is_finite.value &= (args.b + ((each + 1) * args.b_length - args.b_pitch)).load() > 0
        with code.loop(0, depth.at_least(1), SEGMENT) as start:
            length = (depth - start).at_most(SEGMENT)
            mark(start, length, is_finite.value)
            with code.loop(0, width, panel) as at:
                multiply(b, start, length, is_backward.select(last - at, at), width)
            totals.collect(sums, (one, width), width, start + length)
        _hand_over(code, args, sums, (one, width), width, begin * strip, lanes)
    return str(code)


def _hand_over(
    code: KernelFunction,
    args: _Arguments | _PackedArguments,
    sums: Pointer,
    shape: tuple[Value, Value],
    pitch: Value,
    column: Value,
    lanes: int,
) -> None:
    """Give an item's sums to the epilogue, or else store them."""
    (rows, width), has_epilogue = shape, args.epilogue.load().differs(0)
    with code.when(has_epilogue):
        block = {"row": code.value(0, INT64), "rows": rows, "column": column, "width": width}
        finish(args.epilogue, code.addresses, sums=sums, pitch=pitch, **block)
    with code.when(~has_epilogue), code.loop(0, rows) as row:
        for at, mask in code.vectors(0, width, lanes):
            total = (sums + (row * pitch + at)).load(lanes)
            (args.out + (row * args.columns + column + at)).store(total, mask)
