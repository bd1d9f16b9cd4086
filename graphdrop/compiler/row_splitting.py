"""Finds the loops in which no row of the batch meets another.

Each thread can then take some of the rows through all the turns, with no barrier between steps.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from graphdrop.compiler.steps import Kernel, Loop, MatMul, Step
from graphdrop.compiler.views import Buffer, View
from graphdrop.ir.sizes import Dim, Shape, is_nonnegative, product, symbol

SHARE = symbol("#share")


class RowSplit(NamedTuple):
    """`steps` do `SHARE` of the `rows`, if each buffer's address is moved to the first of those."""

    rows: Dim
    steps: tuple[Step, ...]
    bytes_per_row: dict[Buffer, Dim]


class _Use(NamedTuple):
    buffer: Buffer
    # Elements from one row to the next, and from a row's start to the last that it touches.
    stride: Dim
    reach: Dim | None


class _RowsMeetError(Exception):
    pass


def split_rows(loop: Loop) -> RowSplit | None:
    """Only loops without reductions, whose order of summing might depend on the share."""
    products = (step.out.shape[-2] for step in loop.steps if isinstance(step, MatMul))
    kernels = (step.shape[0] for step in loop.steps if isinstance(step, Kernel) and step.shape)
    rows, uses = next(products, None) or next(kernels, 1), list[_Use]()
    try:
        steps = tuple(_for_a_share(step, rows, uses) for step in loop.steps)
        return RowSplit(rows, steps, dict(_strides(loop, rows, uses)))
    except _RowsMeetError:
        return None


def _strides(loop: Loop, rows: Dim, uses: list[_Use]) -> Iterator[tuple[Buffer, Dim]]:
    written = {buffer for step in loop.steps for buffer in step.writes}
    filled = {cursor.base for cursor in loop.cursors if cursor.row in written}
    written |= {cursor.row for cursor in loop.cursors if cursor.base in filled}
    bases, strides = {cursor.base for cursor in loop.cursors}, dict[Buffer, Dim]()
    for buffer, stride, reach in uses:
        _insist(strides.setdefault(buffer, stride) == stride)
        _insist(stride == 0 or not (buffer.is_virtual or buffer in bases))
        if buffer in written:
            _insist(stride * rows == buffer.size and not buffer.is_packed)
            _insist(reach is not None and is_nonnegative(stride - 1 - reach))
    for buffer, stride in strides.items():
        _insist(not buffer.is_packed or stride % 8 == 0)
        if stride != 0:
            yield buffer, stride // 8 if buffer.is_packed else stride * buffer.dtype.itemsize


def _for_a_share(step: Step, rows: Dim, uses: list[_Use]) -> Step:
    if isinstance(step, Kernel):
        return _kernel(step, rows, uses)
    if not isinstance(step, MatMul):
        raise _RowsMeetError
    last = len(step.a.shape) // 2  # The last of the axes that the rows of `a` may span.
    _insist(product(step.a.shape[:last]) == 1)
    uses.append(_Use(step.packed or step.b.buffer, 0, None))
    return replace(step, a=_view(step.a, last, rows, uses), out=_view(step.out, 2, rows, uses))


def _kernel(kernel: Kernel, rows: Dim, uses: list[_Use]) -> Kernel:
    _insist(bool(kernel.shape) and not kernel.serial)
    within = (_per_row(kernel.shape[0], rows), *kernel.shape[1:])
    for buffer, offset, strides, step in (each.access for each in kernel.body if each.access):
        reach = _reach(offset, within, strides) if step is None else None
        uses.append(_Use(buffer, within[0] * strides[0], reach))
    return replace(kernel, shape=(SHARE * within[0], *within[1:]))


def _view(view: View, axis: int, rows: Dim, uses: list[_Use]) -> View:
    within = (_per_row(view.shape[axis], rows), *view.shape[axis + 1 :])
    strides = view.strides[axis:]
    uses.append(_Use(view.buffer, within[0] * strides[0], _reach(view.offset, within, strides)))
    return view._replace(shape=(*view.shape[:axis], SHARE * within[0], *within[1:]))


def _per_row(size: Dim, rows: Dim) -> Dim:
    _insist(size // rows * rows == size != 0)
    return size // rows


def _reach(offset: Dim, shape: Shape, strides: Shape) -> Dim | None:
    if not all(map(is_nonnegative, (offset, *strides))):
        return None
    return offset + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))


def _insist(condition: bool) -> None:
    if not condition:
        raise _RowsMeetError
