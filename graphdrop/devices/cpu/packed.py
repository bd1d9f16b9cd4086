"""A right operand that is packed whole, ahead of its products.

Each matrix is a run of strips, and a strip holds its rows one after another. After them comes a
spare row, which begins with 1 if all of the strip is finite, and else with 0.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np

from graphdrop.base.memory import HOST
from graphdrop.compiler.steps import Pack
from graphdrop.compiler.views import View
from graphdrop.devices.cpu import panels
from graphdrop.devices.cpu.calling import Call, KernelFunction, Record
from graphdrop.devices.cpu.emit import Cell, Pointer, Value
from graphdrop.devices.cpu.panels import Matrices, PackArguments, Span, SpanWords
from graphdrop.devices.cpu.target import Target
from graphdrop.devices.weights import Unpacker
from graphdrop.ir.sizes import Dim, Sizes, ceil_divide, minimum, product, typical
from graphdrop.ir.types import BOOL, INT64, Array, DType

_ROWS_AT_ONCE = 512


class Strips(NamedTuple):
    """The layout of a packed stack."""

    # A stack's axis along which the operand is broadcast counts once.
    outer: Dim
    inner: Dim
    across: Dim
    pitch: Dim
    length: Dim

    @classmethod
    def of(cls, b: View, target: Target) -> Strips:
        lanes, middle = target.lanes(b.buffer.dtype), len(b.shape) // 2 + 1
        depth, columns = product(b.shape[2:middle]), product(b.shape[middle:])
        outer, inner = (1 if stride == 0 else size for size, stride in b.axes[:2])
        strip = panels.strip_vectors(target) * lanes
        pitch = minimum(ceil_divide(columns, lanes) * lanes, strip)
        length = (depth + 1) * pitch
        return cls(outer, inner, ceil_divide(columns, strip), pitch, length)


def packed_size(target: Target, b: View) -> Dim:
    strips = Strips.of(b, target)
    return strips.outer * strips.inner * strips.across * strips.length


def packed_matrices(b: View, target: Target, sizes: Sizes) -> Matrices:
    """Where the elements of `b` are once it is packed."""
    outer, inner, across, pitch, length = sizes.of(Strips.of(b, target))
    depth, matrix = panels.length_of(Matrices.of(b, sizes).rows), across * length
    rows, columns = panels.span((depth, pitch)), panels.span((across, length), (pitch, 1))
    return Matrices(0, inner * matrix * (outer > 1), matrix * (inner > 1), rows, columns)


def unpacker(step: Pack, target: Target) -> Unpacker | None:
    """The inverse of a step that packs each element of a buffer once."""
    b, sizes, dtype = step.b, Sizes({}), step.out.dtype
    axes = sorted(b.axes, key=lambda axis: -typical(axis[1]))
    if b.offset != 0 or b.with_axes(axes).runs != [(b.buffer.size, 1)]:
        return None
    outer, inner, across, pitch, length = sizes.of(Strips.of(b, target))
    shape, strides = sizes.of(b.shape), [stride * dtype.itemsize for stride in sizes.of(b.strides)]
    middle = len(shape) // 2 + 1
    depth, width = math.prod(shape[2:middle]), math.prod(shape[middle:])

    def unpack(packed: Array, original: tuple[int, ...]) -> Array:
        strips = packed.view(dtype).reshape(outer * inner, across, length // pitch, pitch)
        rows = strips[:, :, :depth].swapaxes(1, 2).reshape(outer * inner, depth, across * pitch)
        array = HOST.empty(original, dtype)
        np.ndarray(shape, dtype, array, 0, strides)[...] = rows[..., :width].reshape(shape)
        return array

    return unpack


class _Arguments(Record):
    b: Pointer
    offset: Value
    outer_stride: Value
    inner_stride: Value
    rows: SpanWords
    columns: SpanWords
    out: Pointer
    # The rows go in the order of their memory, a run at a time. This is where each belongs.
    places: SpanWords
    first_place: Value
    run: Value
    inner: Value
    across: Value
    pitch: Value
    length: Value
    depth: Value
    width: Value
    offsets: Value
    packer: Value


def pack_call(step: Pack, target: Target, sizes: Sizes) -> Call:
    """An item is a strip."""
    b, dtype = Matrices.of(step.b, sizes), step.out.dtype
    outer, inner, across, pitch, length = sizes.of(Strips.of(step.b, target))
    lanes = target.lanes(dtype)
    depth, (b, places, first_place) = panels.length_of(b.rows), _in_memory_order(b, pitch)
    is_turned = b.columns[-1][1] != 1 and b.rows[-1][1] == 1
    order = "columns" if is_turned else panels.order_of(b.rows, b.columns, lanes)
    arguments = _Arguments.pack(
        b=step.b.buffer,
        **b.fields("offset", "outer_stride", "inner_stride", "rows", "columns"),
        out=step.out,
        places=list(sum(places, ())),
        first_place=first_place,
        run=b.rows[-1][0] if order == "columns" else depth,
        inner=inner,
        across=across,
        pitch=pitch,
        length=length,
        depth=depth,
        width=panels.length_of(b.columns),
        offsets=panels.offsets_source(),
        packer=panels.pack_source(target, dtype, order),
    )
    source = _source(dtype, panels.strip_vectors(target) * lanes, lanes)
    return Call(source, arguments, outer * inner * across, 6 * length // lanes + 1)


def _in_memory_order(b: Matrices, pitch: int) -> tuple[Matrices, Span, int]:
    """`b` with its rows so ordered, the span of their places in a strip, and the first's."""
    steps = [pitch * panels.length_of(b.rows[i + 1 :]) for i in range(len(b.rows))]
    axes = [(*axis, step) for axis, step in zip(b.rows, steps, strict=True) if axis[0] != 1]
    offset, first, rows, places = b.offset, 0, list[tuple[int, int]](), []
    for size, stride, step in sorted(axes, key=lambda axis: -abs(axis[1])):
        if stride < 0:
            offset, first = offset + (size - 1) * stride, first + (size - 1) * step
            stride, step = -stride, -step
        places.append((size, step))
        merges = rows and rows[-1][1] == size * stride
        rows.append((size * rows.pop()[0] if merges else size, stride))
    return b._replace(offset=offset, rows=panels.span(*rows)), panels.span(*places), first


@functools.cache
def _source(dtype: DType, strip: int, lanes: int) -> str:
    code = KernelFunction()
    args = _Arguments(code, dtype)
    rows, places, columns = (
        code.scratch(INT64, n + 1 + panels.TABLE_SLACK)
        for n in (_ROWS_AT_ONCE, _ROWS_AT_ONCE, strip)
    )
    lines = code.scratch(dtype, (_ROWS_AT_ONCE + lanes) * strip)
    with code.loop(code.begin, code.end) as item:
        column, matrix = item % args.across * strip, item // args.across
        stack = matrix // args.inner * args.outer_stride + matrix % args.inner * args.inner_stride
        out, width = args.out + item * args.length, (args.width - column).at_most(strip)
        row, is_finite = Cell(code.value(0, INT64)), Cell(code.value(True, BOOL))
        panels.fill(args.offsets, columns, args.columns, column, width)
        with code.repeat(lambda: row.value < args.depth):
            height = (args.run - row.value % args.run).at_most(_ROWS_AT_ONCE)
            panels.fill(args.offsets, rows, args.rows, row.value, height + 1)
            # Short runs lie too far apart for the processor to see the next one coming.
            ahead = args.b + (args.offset + stack + (rows + height).load())
            with code.loop(0, width) as j:
                (ahead + (columns + j).load()).prefetch()
            panels.fill(args.offsets, places, args.places, row.value, height)
            is_finite.value &= code.invoke(
                args.packer,
                PackArguments,
                out=lines,
                row_stride=strip,
                strip_stride=0,
                matrix=args.b + (args.offset + stack),
                rows=rows,
                height=height,
                columns=columns,
                width=width,
            ).differs(0)
            with code.loop(0, height) as i, code.loop(0, width, lanes) as at:
                place = out + (args.first_place + (places + i).load() + at)
                place.store((lines + (i * strip + at)).load(lanes))
            row.value += height
        (out + (args.length - args.pitch)).store(is_finite.value.select(code.value(1, dtype), 0))
    return str(code)
