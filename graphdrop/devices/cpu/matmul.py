"""Matrix products, generated here so that they share one pool of threads with everything else.

An item is a block of rows times a panel of columns. The panel of `b` is packed into contiguous
rows; tiles of the result then stay in registers while `a` is read in place, at any strides.
Each element is summed in the order of the inner axis, whatever the tiles and the threads.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from graphdrop.compiler.steps import MatMul
from graphdrop.compiler.views import Buffer
from graphdrop.devices.cpu.calling import Call, KernelFunction
from graphdrop.devices.cpu.emit import Cell, Pointer, Value, element_type
from graphdrop.devices.cpu.target import Target
from graphdrop.ir.sizes import Sizes
from graphdrop.ir.types import INT32, DType

PANEL_DEPTH = 512
MAX_BLOCK_ROWS = 240
# A matrix of up to this many bytes stays in the cache at any stride, so it is read unpacked.
_SMALL_BYTES = 1 << 16
_PREFETCH_ROWS = 16


class Tile(NamedTuple):
    rows: int
    vectors: int


def matmul_call(step: MatMul, target: Target, threads: int, sizes: Sizes) -> Call:
    a, b, dtype = step.a, step.b, step.out.buffer.dtype
    outer, inner, rows, columns = sizes.of(step.out.shape)
    depth, lanes = sizes[a.shape[-1]], target.lanes(dtype)
    tile = _tile(target, rows, -(-columns // lanes))
    panels = -(-columns // (tile.vectors * lanes))
    # Each block of rows packs its own panel, so cut no finer than the threads need.
    wanted = max(-(-rows // MAX_BLOCK_ROWS), -(-threads // max(outer * inner * panels, 1)))
    block_rows = max(-(-rows // (wanted * tile.rows)), 1) * tile.rows
    blocks = -(-rows // block_rows)
    *b_stack, b_row, b_column = sizes.of(b.strides)
    b_column = 1 if columns == 1 else b_column
    is_unpacked = rows <= tile.rows or depth * abs(b_row) * dtype.itemsize <= _SMALL_BYTES
    arguments: list[Buffer | int] = [a.buffer, sizes[a.offset], *sizes.of(a.strides)]
    arguments += [b.buffer, sizes[b.offset], *b_stack, b_row, b_column]
    arguments += [step.out.buffer, inner, rows, columns, depth, blocks, block_rows, panels]
    arguments += [is_unpacked and b_column == 1]
    work = (block_rows + 4) * tile.vectors * (depth + 1) // 2
    items = outer * inner * blocks * panels
    return Call(matmul_source(target, dtype, tile), arguments, items, work)


def _tile(target: Target, rows: int, vectors: int) -> Tile:
    """The largest tile that fits in the registers, unless the result is one row or narrow."""
    widest = target.registers // 8
    if rows == 1:
        return Tile(1, 2 * widest if vectors >= 2 * widest else 1)
    return Tile(6, widest) if vectors > widest // 2 else Tile(8, 1)


@functools.cache
def matmul_source(target: Target, dtype: DType, tile: Tile) -> str:
    return _Renderer(target, dtype, tile).render()


class _Matrices:
    """One operand's arguments: a stack of matrices with two leading axes."""

    def __init__(self, code: KernelFunction, dtype: DType) -> None:
        self.start = code.next_buffer(dtype) + code.next_integer()
        self.outer, self.inner, self.row, self.column = (code.next_integer() for _ in range(4))

    def at(self, outer: Value, inner: Value, row: Value, column: Value) -> Pointer:
        return self.start + (
            outer * self.outer + inner * self.inner + row * self.row + column * self.column
        )


class _Renderer:
    def __init__(self, target: Target, dtype: DType, tile: Tile) -> None:
        self.code = code = KernelFunction()
        self.dtype, self.tile, self.lanes = dtype, tile, target.lanes(dtype)
        self.width = tile.vectors * self.lanes
        self.a, self.b = _Matrices(code, dtype), _Matrices(code, dtype)
        self.out = code.next_buffer(dtype)
        self.inner, self.rows, self.columns, self.depth = (code.next_integer() for _ in range(4))
        self.blocks, self.block_rows, self.panels = (code.next_integer() for _ in range(3))
        self.is_unpacked = code.next_integer().differs(0)
        packed = code.allocate(f"[{PANEL_DEPTH * self.width} x {element_type(dtype)}]")
        self.packed = Pointer(code, packed, dtype)

    def render(self) -> str:
        code = self.code
        with code.loop(code.begin, code.end) as item:
            column, rest = item % self.panels * self.width, item // self.panels
            first_row, matrix = rest % self.blocks * self.block_rows, rest // self.blocks
            stack = matrix // self.inner, matrix % self.inner
            end_row = (first_row + self.block_rows).at_most(self.rows)
            width = (self.columns - column).at_most(self.width)
            masks = [self.first_lanes(width - start) for start in range(0, self.width, self.lanes)]
            # At least once, so that a product over nothing is written as zeros.
            with code.loop(0, self.depth.at_least(1), PANEL_DEPTH) as k:
                depth = (self.depth - k).at_most(PANEL_DEPTH)
                panel, stride = self.panel(self.b.at(*stack, k, column), depth, width, masks)
                with code.loop(first_row, end_row, self.tile.rows) as row:
                    # Rows past the end repeat the last one, and so write the same values again.
                    rows = [(row + i).at_most(end_row - 1) for i in range(self.tile.rows)]
                    a = [self.a.at(*stack, each, k) for each in rows]
                    out = [
                        self.out + ((matrix * self.rows + r) * self.columns + column) for r in rows
                    ]
                    self.multiply(a, panel, stride, depth, out, masks, resume=k > 0)
        return str(code)

    def first_lanes(self, count: Value) -> Value:
        return self.code.vector(range(self.lanes), INT32) < count.resized(INT32)

    def panel(
        self, b: Pointer, depth: Value, width: Value, masks: list[Value]
    ) -> tuple[Pointer, Value]:
        """Where the tiles should read `b`, and the stride of its rows there."""
        code = self.code
        in_place = self.is_unpacked & width.equals(self.width)
        with code.when(~in_place & self.b.column.equals(1)), code.loop(0, depth) as k:
            for start, mask in zip(range(0, self.width, self.lanes), masks, strict=True):
                (b + ((k + _PREFETCH_ROWS) * self.b.row + start)).prefetch()
                vector = (b + (k * self.b.row + start)).load(self.lanes, mask)
                (self.packed + (k * self.width + start)).store(vector)
        with code.when(self.b.column.differs(1)):
            self.pack_transposed(b, depth, width)
        panel = Pointer(code, code.assign(f"select {in_place}, {b}, {self.packed}"), self.dtype)
        return panel, in_place.select(self.b.row, self.width)

    def pack_transposed(self, b: Pointer, depth: Value, width: Value) -> None:
        code, lanes = self.code, self.lanes
        with code.loop(0, self.width, lanes) as start, code.loop(0, depth, lanes) as k:
            mask = self.first_lanes(depth - k)
            columns = [(start + j).at_most(width - 1) for j in range(lanes)]
            square = [(b + (column * self.b.column + k)).load(lanes, mask) for column in columns]
            for i, vector in enumerate(transposed(square)):
                (self.packed + ((k + i) * self.width + start)).store(vector)

    def multiply(
        self,
        a: list[Pointer],
        panel: Pointer,
        stride: Value,
        depth: Value,
        out: list[Pointer],
        masks: list[Value],
        resume: Value,
    ) -> None:
        """One tile: `out = a @ panel`, continuing the sums in `out` if `resume` holds."""
        code, lanes = self.code, self.lanes
        places = [(row + v * lanes, mask) for row in out for v, mask in enumerate(masks)]
        sums = [Cell(code.value(0, self.dtype, lanes)) for _ in places]
        with code.when(resume):
            for total, (place, mask) in zip(sums, places, strict=True):
                total.value = place.load(lanes, mask)
        with code.loop(0, depth) as k:
            line = [(panel + (k * stride + v * lanes)).load(lanes) for v in range(len(masks))]
            for i, row in enumerate(a):
                factor = (row + k * self.a.column).load().repeated(lanes)
                for total, vector in zip(sums[i * len(line) :], line, strict=False):
                    total.value = factor.intrinsic("fmuladd", vector, total.value)
        for total, (place, mask) in zip(sums, places, strict=True):
            place.store(total.value, mask)


def transposed(square: list[Value]) -> list[Value]:
    """The columns of the matrix with these rows, by interleaving its halves log2(n) times."""
    count, half = len(square), len(square) // 2
    picks = [lane + count * side for lane in range(count) for side in (0, 1)]
    for _ in range(count.bit_length() - 1):
        pairs = zip(square[:half], square[half:], strict=True)
        square = [a.shuffled(part, b) for a, b in pairs for part in (picks[:count], picks[count:])]
    return square
