"""`put_into` as a copy and a pass over the updates. Its formula visits every place several times.

A *line* is the elements along the op's axis. An item is one line or, if that axis is not the last,
a block of lines side by side.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from graphdrop.compiler.steps import Opaque
from graphdrop.devices.cpu.calling import Argument, Call, KernelFunction
from graphdrop.devices.cpu.emit import UINT8, UINT64, Pointer, Value
from graphdrop.devices.cpu.scalars import FUNCTIONS
from graphdrop.devices.cpu.target import Target
from graphdrop.ir.sizes import Sizes
from graphdrop.ir.types import FLOAT32, FLOAT64, INT32, INT64, DType
from graphdrop.ops.primitives.indexed import COMBINERS
from graphdrop.ops.scattering import SHORT_LINE

_BLOCK = 64
# float32 updates are summed in float64, with room for this many sums.
_SUMS = SHORT_LINE * _BLOCK


def scatter_call(step: Opaque, target: Target, threads: int, sizes: Sizes) -> Call:
    (x, index, _), axis = step.inputs, step.attrs["axis"]
    shape, count = sizes.of(x.shape), sizes[index.shape[axis]]
    *outer, last = (i for i in range(len(shape)) if i != axis or i == len(shape) - 1)
    width = 1 if axis == last else shape[last]
    blocks = -(-width // _BLOCK)
    arguments: list[Argument] = [shape[axis], count, width, blocks, *(shape[i] for i in outer)]
    for view in (*step.inputs, *step.outputs):
        strides = sizes.of(view.strides)
        arguments += [view.buffer, sizes[view.offset], *(strides[i] for i in (axis, last, *outer))]
    dtypes, reduction = (x.buffer.dtype, index.buffer.dtype), step.attrs["reduction"]
    source = _source(target, *dtypes, reduction, len(outer), has_columns=axis != last)
    work = min(width, _BLOCK) * (shape[axis] // 8 + 3 * count) + 1
    return Call(source, arguments, math.prod(shape[i] for i in outer) * blocks, work)


class _Lines(NamedTuple):
    """An item's part of an operand."""

    start: Pointer
    along: Value
    across: Value

    def at(self, position: Value | int, column: Value | int) -> Pointer:
        return self.start + (self.along * position + self.across * column)


@functools.cache
def _source(
    target: Target, dtype: DType, index_dtype: DType, reduction: str, rank: int, has_columns: bool
) -> str:
    code, lanes = KernelFunction(), target.lanes(dtype)
    length, count, full_width, blocks, *outer = code.next_integers(4 + rank)
    dtypes = dtype, index_dtype, dtype, dtype, UINT8
    operands = [(code.next_buffer(each), code.next_integers(3 + rank)) for each in dtypes]
    # A place can hold an update's number for a while, which tells the updates that meet there.
    number_dtype = INT32 if dtype.itemsize == 4 else INT64

    def fail_if(condition: Value) -> None:
        with code.when(condition, likely=False):
            is_valid.start.store(code.value(0, UINT8))
            code.give_back()

    @contextmanager
    def columns() -> Iterator[Value | int]:
        if has_columns:
            with code.loop(0, width) as column:
                yield column
        else:
            yield 0

    @contextmanager
    def each_update(
        lines: _Lines, start: Value | int, stop: Value
    ) -> Iterator[tuple[Pointer, Value, Value]]:
        """Its place in `lines`, its value and its number, in order."""
        with code.loop(start, stop) as turn, columns() as column:
            position = index.at(turn, column).load().resized(INT64)
            position += length & (position >> 63)
            fail_if(position.bits_as(UINT64) >= length.bits_as(UINT64))
            yield (
                lines.at(position, column),
                updates.at(turn, column).load(),
                (turn - start) * width + column,
            )

    def fill(changed: Callable[[Value, Value, Value | None], Value]) -> None:
        """Set each place to `changed(its old value, its number, the lanes in use)`."""
        runs, run = (length, width) if has_columns else (1, length)
        steps = (x.across, out.across) if has_columns else (x.along, out.along)
        is_dense = steps[0].equals(1) & steps[1].equals(1)
        with code.when(is_dense), code.loop(0, runs) as i:
            for at, mask in code.vectors(0, run, lanes):
                new = changed((x.at(i, 0) + at).load(lanes, mask), i * run + at, mask)
                (out.at(i, 0) + at).store(new, mask)
        with code.when(~is_dense), code.loop(0, length) as i, columns() as column:
            out.at(i, column).store(changed(x.at(i, column).load(), i * width + column, None))

    def add_by_place(sums: Pointer) -> None:
        with code.loop(0, length * width, lanes) as at:
            (sums + at).store(code.value(0, FLOAT64, lanes))
        totals = _Lines(sums, width, code.value(1, INT64))
        with each_update(totals, 0, count) as (place, update, _):
            place.store(place.load() + update.converted("fpext", FLOAT64))
        fill(
            lambda old, at, mask: (
                old + (sums + at).load(old.lanes, mask).converted("fptrunc", dtype)
            )
        )

    def add_by_update(sums: Pointer) -> None:
        """Each sum is kept under the number of the last update that goes to its place."""
        olds, slots = code.scratch(dtype, _SUMS), code.scratch(INT32, _SUMS)
        turns = _SUMS // (_BLOCK if has_columns else 1)
        with code.loop(0, count, turns) as start:
            chunk = functools.partial(each_update, out, start, (start + turns).at_most(count))
            with chunk() as (place, _, number):
                (olds + number).store(place.load())
                (sums + number).store(code.value(0, FLOAT64))
            with chunk() as (place, _, number):
                place.to(INT32).store(number.resized(INT32))
            with chunk() as (place, update, number):
                (slots + number).store(slot := place.to(INT32).load())
                (sums + slot).store((sums + slot).load() + update.converted("fpext", FLOAT64))
            with chunk() as (place, _, number):
                total = (sums + (slots + number).load()).load().converted("fptrunc", dtype)
                place.store((olds + number).load() + total)

    with code.loop(code.begin, code.end) as item:
        first, rest, position = item % blocks * _BLOCK, item // blocks, list[Value]()
        for size in reversed(outer):
            position, rest = [rest % size, *position], rest // size
        x, index, updates, out, is_valid = (
            _Lines(
                buffer + sum(map(operator.mul, [first, *position], strides), offset),
                along,
                strides[0],
            )
            for buffer, (offset, along, *strides) in operands
        )
        width = (full_width - first).at_most(_BLOCK) if has_columns else code.value(1, INT64)
        with columns() as column:
            is_valid.at(0, column).store(code.value(1, UINT8))
        if reduction == "add" and dtype == FLOAT32:
            sums = code.scratch(FLOAT64, _SUMS + lanes)
            is_crowded = (length * width <= _SUMS) & (length < count * 8)
            with code.when(is_crowded):
                add_by_place(sums)
            with code.when(~is_crowded):
                fill(lambda old, *_: old)
                add_by_update(sums)
        elif reduction == "none":
            fill(lambda old, *_: old)
            with each_update(out, 0, count) as (place, _, number):
                place.to(number_dtype).store(number.resized(number_dtype))
            with each_update(out, 0, count) as (place, update, number):
                fail_if(place.to(number_dtype).load().differs(number.resized(number_dtype)))
                place.store(update)
        else:
            fill(lambda old, *_: old)
            combine = FUNCTIONS[COMBINERS[reduction]] if reduction in COMBINERS else None
            with each_update(out, 0, count) as (place, update, _):
                place.store(combine(place.load(), update) if combine else update)
    return str(code)
