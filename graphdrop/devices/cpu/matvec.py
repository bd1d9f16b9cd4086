"""A few rows times a matrix. Reading the matrix takes most of the time, so it is not packed.

If there is one row and the matrix is known to be finite, the parts that meet a 0 are not read.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from graphdrop.devices.cpu.calling import Argument, Call, KernelFunction
from graphdrop.devices.cpu.emit import Cell, Value
from graphdrop.devices.cpu.segments import SEGMENT, Totals
from graphdrop.devices.cpu.target import Target
from graphdrop.ir.types import FLOAT64, INT64, DType

MOST_ROWS = 12
_SUMS = 4096  # How many are held at a time.
_TERMS_AT_ONCE = 8
_WORK_WORTH_SHARING = 1 << 13


def matvec_call(
    target: Target, dtype: DType, threads: int, operands: Sequence[Argument], shape: Sequence[int]
) -> Call:
    """`operands`: each input's buffer, offset and strides, the result, and if `b` is finite."""
    (rows, depth, columns), lanes = shape, target.lanes(dtype)
    vectors = max(-(-columns // lanes), 1)
    parts = threads if rows * depth * vectors >= _WORK_WORTH_SHARING else 1
    parts *= -(-vectors // (parts * (_SUMS // rows // lanes)))
    width = -(-vectors // parts) * lanes
    work = (rows + 2) * (depth + 1) * width // lanes
    return Call(_source(target, dtype), [*operands, *shape, width], -(-columns // width), work)


@functools.cache
def _source(target: Target, dtype: DType) -> str:
    code, lanes = KernelFunction(), target.lanes(dtype)
    a, a_row, a_column = code.next_buffer(dtype) + code.next_integer(), *code.next_integers(2)
    b, b_row = code.next_buffer(dtype) + code.next_integer(), code.next_integer()
    out, is_finite = code.next_buffer(dtype), code.pointer(code.next_integer(), INT64).load()
    rows, depth, columns, item_width = code.next_integers(4)
    reads_all = is_finite.equals(0) | (rows > 1)
    sums, places = code.scratch(dtype, _SUMS), code.scratch(INT64, SEGMENT)
    totals = Totals(code.scratch(FLOAT64, _SUMS), depth, lanes)

    def add(first: Value, count: int) -> None:
        inner = [(places + (first + i)).load() for i in range(count)]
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
            listed, end = Cell(code.value(0, INT64)), (start + SEGMENT).at_most(depth)
            with code.loop(start, end) as k:
                (places + listed.value).store(k)
                listed.value += ((a + k * a_column).load().differs(0) | reads_all).resized(INT64)
            whole = listed.value & -_TERMS_AT_ONCE
            with code.loop(0, whole, _TERMS_AT_ONCE) as first:
                add(first, _TERMS_AT_ONCE)
            with code.loop(whole, listed.value) as first:
                add(first, 1)
            totals.collect(sums, (rows, item_width), item_width, end)
        with code.loop(0, rows) as row:
            for at, mask in code.vectors(0, width, lanes):
                total = (sums + (row * item_width + at)).load(lanes)
                (out + (row * columns + column + at)).store(total, mask)
    return str(code)
