"""Turns a stack of matrix products into one call of cuBLAS's strided, batched GEMM.

An operand whose strides cuBLAS cannot take is first copied to scratch. One that would grow large
that way, as a convolution's overlapping patches do, is copied and multiplied a block at a time.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from graphdrop.base.errors import ShapeError, located
from graphdrop.compiler.steps import MatMul
from graphdrop.compiler.views import Buffer, View
from graphdrop.devices.cuda.blocks import blocks
from graphdrop.devices.cuda.calling import Call
from graphdrop.devices.cuda.copies import copying, filling, scratch
from graphdrop.devices.cuda.fused import FusedKernel
from graphdrop.ir.sizes import Sizes, product, symbol

# A 3-D convolution's patches take four: the batch and the places, or the window and the channels.
AXES_PER_SPAN = 4
# cuBLAS takes sizes as C ints.
MAX_SIZE = 2**31 - 1
# A copy has at most this many elements at once, or else as many as the memory it is copied from.
BLOCK_ELEMENTS = 1 << 25

_OFFSET, _COUNT = "#copy.offset", "#copy.count"


class Matrices(NamedTuple):
    """Row-major matrices, or the transposes of such, a `stride` apart. All is in elements."""

    buffer: Buffer
    offset: int
    is_transposed: bool
    pitch: int
    stride: int

    def start_at(self, matrix: int, row: int, column: int) -> Matrices:
        line, along = (column, row) if self.is_transposed else (row, column)
        return self._replace(offset=self.offset + matrix * self.stride + line * self.pitch + along)


class Box(NamedTuple):
    """A number for each axis of a product's loop nest."""

    batch: int
    rows: int
    columns: int
    depth: int


class Gemm(NamedTuple):
    """`out = a @ b`, or `out += a @ b` if it `adds`."""

    a: Matrices
    b: Matrices
    out: Matrices
    size: Box
    adds: bool

    @property
    def buffers(self) -> list[Buffer]:
        return [self.a.buffer, self.b.buffer, self.out.buffer]

    def renamed(self, others: Mapping[Buffer, Buffer]) -> Gemm:
        a, b, out = (x._replace(buffer=others.get(x.buffer, x.buffer)) for x in self[:3])
        return self._replace(a=a, b=b, out=out)


class _Part(NamedTuple):
    """Some of an operand, with the calls that copy it. Its place is in the terms of a `Box`."""

    copies: list[Call]
    matrices: Matrices
    start: dict[str, int]
    size: dict[str, int]


class Product:
    """A MatMul step."""

    def __init__(self, step: MatMul) -> None:
        self._step, self._clear = step, filling(step.out, 0)
        self._operands = _Operand(step.a, "rows", "depth"), _Operand(step.b, "depth", "columns")

    def calls(self, sizes: Sizes) -> list[Call | Gemm]:
        step = self._step
        *stack, rows, columns = sizes.of(step.out.shape)
        whole = Box(math.prod(stack), rows, columns, sizes[step.depth])
        if 0 in whole:
            return [*self._clear.calls(sizes)]
        if max(whole) > MAX_SIZE:
            reason = (
                f"on a GPU a matrix product's sizes must be below 2**31, got {whole.batch} of "
                f"[{rows},{whole.depth}] @ [{whole.depth},{columns}]"
            )
            raise located(ShapeError(reason), step.origins[0].location)
        small, large = sorted(self._operands, key=lambda operand: operand.elements_to_copy(sizes))
        (other,) = small.parts(sizes, small.elements_to_copy(sizes))
        out = Matrices(step.out.buffer, 0, False, columns, rows * columns)
        calls: list[Call | Gemm] = [*other.copies]
        for part in large.parts(sizes, max(BLOCK_ELEMENTS, sizes[large.view.buffer.size])):
            at = Box(0, 0, 0, 0)._replace(**part.start)
            if large is self._operands[0]:
                a, b = part.matrices, other.matrices.start_at(at.batch, at.depth, 0)
            else:
                a, b = other.matrices.start_at(at.batch, 0, at.depth), part.matrices
            target = out.start_at(at.batch, at.rows, at.columns)
            calls += [*part.copies, Gemm(a, b, target, whole._replace(**part.size), at.depth > 0)]
        return calls


class _Operand:
    """A stack of matrices, whose rows run along the axis `down` of a `Box`."""

    def __init__(self, view: View, down: str, across: str) -> None:
        self.view, self._names = view, (down, across)
        spans = view.axes[:2], view.axes[2:-AXES_PER_SPAN], view.axes[-AXES_PER_SPAN:]
        self._stack, self._rows, self._columns = spans
        # A copy is made of lines, each a row or else a column, whichever is consecutive.
        self._is_transposed = view.strides[-1] != 1 and self._rows[-1][1] == 1
        lines, self._line = spans[:0:-1] if self._is_transposed else spans[1:]
        self._outer = self._stack + lines
        self._copies: dict[int, tuple[FusedKernel, Buffer]] = {}

    def elements_to_copy(self, sizes: Sizes) -> int:
        return 0 if self._in_place(sizes) else sizes[product(self.view.shape)]

    def parts(self, sizes: Sizes, most: int) -> Iterator[_Part]:
        """All of it, in blocks of whole lines that have at most `most` elements if they can."""
        if matrices := self._in_place(sizes):
            yield _Part([], matrices, {}, {})
            return
        shape, strides = (sizes.of(each) for each in zip(*self._outer, strict=True))
        lines, length = math.prod(shape[2:]), sizes[product(size for size, _ in self._line)]
        name = self._names[self._is_transposed]
        for block in blocks(shape, most // length):
            kernel, symbolic = self._copy(block.axis)
            offset, taken = sum(map(operator.mul, block.start, strides)), math.prod(block.shape)
            own = {_OFFSET: offset, _COUNT: block.shape[block.axis]}
            copy = Buffer("temporary", symbolic.dtype, taken * length)
            calls = kernel.calls(Sizes({**sizes.symbols, **own}))
            yield _Part(
                [call.renamed({symbolic: copy}) for call in calls],
                Matrices(copy, 0, self._is_transposed, length, lines * length),
                {"batch": block.first // lines, name: block.first % lines},
                {"batch": max(taken // lines, 1), name: min(taken, lines)},
            )

    def _copy(self, axis: int) -> tuple[FusedKernel, Buffer]:
        """What copies any block along `axis`, and where to."""
        if axis not in self._copies:
            (size, stride), *inner = self._outer[axis:] + self._line
            count = 1 if size == 1 else symbol(_COUNT)
            source = self.view.with_axes([(count, stride), *inner], symbol(_OFFSET))
            target = scratch(source.buffer.dtype, source.shape)
            self._copies[axis] = copying(target, source), target.buffer
        return self._copies[axis]

    def _in_place(self, sizes: Sizes) -> Matrices | None:
        """None if the matrices or their lines are unevenly spaced, overlap or run backward."""
        runs = [
            self.view.with_axes([(sizes[size], sizes[stride]) for size, stride in axes]).runs
            for axes in (self._stack, self._rows, self._columns)
        ]
        if any(len(each) > 1 for each in runs):
            return None
        (_, stride), rows, columns = (sizes.of(each[0] if each else (1, 0)) for each in runs)
        for is_transposed, (lines, pitch), (length, step) in (
            (False, rows, columns),
            (True, columns, rows),
        ):
            pitch = length if lines == 1 else pitch
            if (step == 1 or length == 1) and length <= pitch <= MAX_SIZE and stride >= 0:
                offset = sizes[self.view.offset]
                return Matrices(self.view.buffer, offset, is_transposed, pitch, stride)
        return None
