"""A few rows times a matrix that is not packed, and is read just once."""

from __future__ import annotations

import functools
from typing import Any

from graphdrop.devices.cpu.calling import Call, KernelFunction, Record
from graphdrop.devices.cpu.emit import Pointer, Value
from graphdrop.devices.cpu.epilogues import EpilogueWords, finish
from graphdrop.devices.cpu.segments import SEGMENT, Totals
from graphdrop.devices.cpu.target import Target
from graphdrop.ir.types import FLOAT64, INT64, DType

MOST_ROWS = 12
_SUMS = 4096  # How many are held at a time.
_TERMS_AT_ONCE = 8
_WORK_WORTH_SHARING = 1 << 13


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
    """`fields` are all of `_Arguments` but the width of an item."""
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
    a, b, out = args.a + args.a_offset, args.b + args.b_offset, args.out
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
        has_epilogue = args.epilogue.load().differs(0)
        with code.when(has_epilogue):
            block = {"row": code.value(0, INT64), "rows": rows, "column": column, "width": width}
            finish(args.epilogue, code.addresses, sums=sums, pitch=item_width, **block)
        with code.when(~has_epilogue), code.loop(0, rows) as row:
            for at, mask in code.vectors(0, width, lanes):
                total = (sums + (row * item_width + at)).load(lanes)
                (out + (row * columns + column + at)).store(total, mask)
    return str(code)
