"""Turns a stack of matrix products into calls of cuBLAS's strided, batched GEMM."""

from __future__ import annotations

import math
from typing import NamedTuple

from graphdrop.base.errors import ShapeError, located
from graphdrop.compiler.steps import Access, Instruction, Kernel, MatMul
from graphdrop.compiler.views import Buffer, View
from graphdrop.devices.cuda.calling import Call
from graphdrop.devices.cuda.fused import FusedKernel
from graphdrop.ir.sizes import Sizes, product

# cuBLAS takes sizes as C ints.
MAX_SIZE = 2**31 - 1


class Matrices(NamedTuple):
    """Row-major matrices, or the transposes of such, a `stride` apart. All is in elements."""

    buffer: Buffer
    offset: int
    is_transposed: bool
    pitch: int
    stride: int


class Gemm(NamedTuple):
    """`out = a @ b`, for a `batch` of matrices."""

    a: Matrices
    b: Matrices
    out: Matrices
    rows: int
    columns: int
    depth: int
    batch: int


class Product:
    """A MatMul step. An operand whose strides cuBLAS cannot take is first copied to scratch."""

    def __init__(self, step: MatMul) -> None:
        self._step = step
        self._copies: dict[View, tuple[FusedKernel, View]] = {}
        zero = Instruction("literal", step.out.buffer.dtype, value=0)
        self._clear = _filling(step.out, zero)

    def calls(self, sizes: Sizes) -> list[Call | Gemm]:
        step = self._step
        *stack, rows, columns = sizes.of(step.out.shape)
        depth = sizes[step.depth]
        if 0 in (*stack, rows, columns, depth):
            return [*self._clear.calls(sizes)]
        if max(count := math.prod(stack), rows, columns, depth) > MAX_SIZE:
            reason = (
                f"on a GPU a matrix product's sizes must be below 2**31, got {count} of "
                f"[{rows},{depth}] @ [{depth},{columns}]"
            )
            raise located(ShapeError(reason), step.origins[0].location)
        calls, views = [], [step.a, step.b, step.out]
        for i, view in enumerate(views):
            if _layout(view, sizes) is None:
                copy, views[i] = self._packed(view)
                calls += copy.calls(sizes)
        return [*calls, *_gemms(views, sizes)]

    def _packed(self, view: View) -> tuple[FusedKernel, View]:
        if view not in self._copies:
            dtype = view.buffer.dtype
            packed = View.of(Buffer("temporary", dtype, product(view.shape)), view.shape)
            load = Instruction("load", dtype, (), Access(view.buffer, view.offset, view.strides))
            self._copies[view] = _filling(packed, load), packed
        return self._copies[view]


def _filling(target: View, value: Instruction) -> FusedKernel:
    store = Instruction("store", value.dtype, (0,), Access(target.buffer, 0, target.strides))
    return FusedKernel(Kernel(target.shape, frozenset(), (value, store), ()))


def _layout(view: View, sizes: Sizes) -> tuple[bool, int] | None:
    """Whether the matrices are transposed and their pitch, unless rows overlap or run backward."""
    *_, rows, columns = sizes.of(view.shape)
    *stack_strides, down, across = sizes.of(view.strides)
    for is_transposed, lines, length, pitch, step in (
        (False, rows, columns, down, across),
        (True, columns, rows, across, down),
    ):
        pitch = length if lines == 1 else pitch
        if (step == 1 or length == 1) and length <= pitch <= MAX_SIZE and min(stack_strides) >= 0:
            return is_transposed, pitch
    return None


def _gemms(views: list[View], sizes: Sizes) -> list[Gemm]:
    """One call if both stack axes step as one, and else a call per place on the shorter."""
    a, b, out = views
    *counts, rows, columns = sizes.of(out.shape)
    strides = [sizes.of(view.strides[:2]) for view in views]
    if all(outer == inner * counts[1] for outer, inner in strides):
        counts = [1, counts[0] * counts[1]]
    looped, batched = (0, 1) if counts[0] <= counts[1] else (1, 0)

    def matrices(view: View, number: int) -> Matrices:
        layout, steps = _layout(view, sizes), sizes.of(view.strides)
        assert layout is not None
        offset = sizes[view.offset] + number * steps[looped]
        return Matrices(view.buffer, offset, *layout, steps[batched])

    shape = (rows, columns, sizes[a.shape[-1]], counts[batched])
    return [
        Gemm(matrices(a, i), matrices(b, i), matrices(out, i), *shape)
        for i in range(counts[looped])
    ]
