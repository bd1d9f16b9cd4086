"""One row times a matrix. The time goes into reading the matrix, so it is read once, in order.

If it is known to be finite, those of its rows whose factor is 0 are not read at all.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from graphdrop.devices.cpu.calling import Argument, Call, KernelFunction
from graphdrop.devices.cpu.emit import Cell, Value
from graphdrop.devices.cpu.target import Target
from graphdrop.ir.types import INT64, DType

_MAX_WIDTH, _DEPTH = 2048, 1024
_ROWS_AT_ONCE = 8


def matvec_call(
    target: Target,
    dtype: DType,
    threads: int,
    operands: Sequence[Argument],
    depth: int,
    columns: int,
) -> Call:
    """`operands`: the buffer, offset and stride of each input, the result, and `is_finite`."""
    lanes = target.lanes(dtype)
    vectors = max(-(-columns // lanes), 1)
    parts = threads if depth * vectors >= 1 << 13 else 1
    parts *= -(-vectors * lanes // (parts * _MAX_WIDTH))
    width = -(-vectors // parts) * lanes
    arguments = [*operands, depth, columns, width]
    return Call(
        _source(target, dtype), arguments, -(-columns // width), 3 * (depth + 1) * width // lanes
    )


@functools.cache
def _source(target: Target, dtype: DType) -> str:
    code, lanes = KernelFunction(), target.lanes(dtype)
    a, a_stride = code.next_buffer(dtype) + code.next_integer(), code.next_integer()
    b, b_stride = code.next_buffer(dtype) + code.next_integer(), code.next_integer()
    out = code.next_buffer(dtype)
    reads_all = code.pointer(code.next_integer(), INT64).load().equals(0)
    depth, columns, item_width = code.next_integers(3)
    sums = code.scratch(dtype, _MAX_WIDTH)
    factors, rows = code.scratch(dtype, _DEPTH), code.scratch(INT64, _DEPTH)

    def add(first: Value, count: int) -> None:
        terms = [
            ((factors + (first + i)).load().repeated(lanes), b + (rows + (first + i)).load())
            for i in range(count)
        ]
        for at, mask in code.vectors(0, width, lanes):
            total = (sums + at).load(lanes)
            for factor, row in terms:
                total = factor.intrinsic("fmuladd", (row + at).load(lanes, mask), total)
            (sums + at).store(total)

    with code.loop(code.begin, code.end) as item:
        column = item * item_width
        width = (columns - column).at_most(item_width)
        with code.loop(0, width, lanes) as at:
            (sums + at).store(code.value(0, dtype, lanes))
        with code.loop(0, depth, _DEPTH) as start:
            listed = Cell(code.value(0, INT64))
            with code.loop(start, (start + _DEPTH).at_most(depth)) as k:
                factor = (a + k * a_stride).load()
                (factors + listed.value).store(factor)
                (rows + listed.value).store(k * b_stride + column)
                listed.value += (factor.differs(0) | reads_all).resized(INT64)
            whole = listed.value & -_ROWS_AT_ONCE
            with code.loop(0, whole, _ROWS_AT_ONCE) as first:
                add(first, _ROWS_AT_ONCE)
            with code.loop(whole, listed.value) as first:
                add(first, 1)
        for at, mask in code.vectors(0, width, lanes):
            (out + (column + at)).store((sums + at).load(lanes), mask)
    return str(code)
