"""Two microkernels for one block: every term, or only those whose factor in `a` is not 0.

Both add the terms in the order of the inner axis, so they give the same sums. Zeros are skipped
only against a finite part of `b`, which keeps 0 * inf a NaN.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from graphdrop.base.memory import CACHE_LINE
from graphdrop.devices.cpu.calling import Integers, Record, Routine
from graphdrop.devices.cpu.emit import UINT64, Cell, Pointer, Value
from graphdrop.devices.cpu.panels import PackArguments, strip_vectors
from graphdrop.devices.cpu.target import Target
from graphdrop.ir.types import INT64, DType

BLOCK_ROWS, BLOCK_DEPTH = 240, 256
# A panel of `b` is this many vectors wide: enough independent sums to keep the adders busy.
PANEL_VECTORS = 8
# When skipping, one word marks the nonzero factors in a chunk of the inner axis this long.
_CHUNK = 64
# The spare row keeps packed strips out of each other's cache sets.
_STRIP_ROWS = BLOCK_DEPTH + 1


class Tile(NamedTuple):
    rows: int
    vectors: int


class BlockArguments(Record):
    """Of both routines. Offsets come as tables; see `panels`."""

    a: Pointer
    b: Pointer
    out: Pointer
    a_rows: Integers
    a_depth: Integers
    b_depth: Integers  # It goes on for `depth_after` more entries, into the next block.
    b_columns: Integers
    rows: Value
    depth: Value
    depth_after: Value
    columns: Value
    out_stride: Value
    a_packer: Value
    b_packer: Value
    b_is_by_rows: Value
    terms_summed: Value  # How many `out` holds already.


@functools.cache
def dense_source(target: Target, dtype: DType, tile: Tile) -> str:
    """Tiles of sums stay in registers. `b` is packed, and so is `a` if it has a packer."""
    block = _Block(target, dtype, PANEL_VECTORS)
    code, lanes, strip = block.code, block.lanes, block.strip
    tiles = (block.rows + tile.rows - 1) // tile.rows
    block.pack_a_by_columns()
    panel = code.scratch(dtype, _STRIP_ROWS * block.panel)
    with code.loop(0, block.columns, block.panel) as first:
        width = (block.columns - first).at_most(block.panel)
        block.pack_b(panel, _STRIP_ROWS, 0, block.depth, first)
        next_b = block.next_b(first, tiles * ((width + strip - 1) // strip))
        with code.loop(0, block.rows, tile.rows) as row:
            # Rows past the end repeat the last one, and so write the same values again.
            rows = [(row + i).at_most(block.rows - 1) for i in range(tile.rows)]
            a = [block.a + (block.a_rows + each).load() for each in rows]
            with code.loop(0, width, tile.vectors * lanes) as column:
                next_b.some()
                b = panel + block.in_strips(column)
                sums = _Sums(block, rows, first + column, tile.vectors, block.resumes)
                for k in code.unrolled(block.depth, 2):
                    line = [(b + k * strip + v * lanes).load(lanes) for v in range(tile.vectors)]
                    offset = (block.a_depth + k).load()
                    sums.add([each + offset for each in a], line)
                sums.store()
    return block.finished()


@functools.cache
def sparse_source(target: Target, dtype: DType, vectors: int) -> str:
    """Each row walks its nonzero factors, over a chunk of the panel that the L1 cache holds."""
    block = _Block(target, dtype, vectors)
    code, lanes, strip = block.code, block.lanes, block.strip
    # Both by chunk and then by row. The spare rows are for packing's last vector of them.
    height = block.rows + lanes
    factors = code.scratch(dtype, (BLOCK_ROWS + lanes) * BLOCK_DEPTH)
    nonzero = code.scratch(UINT64, (BLOCK_ROWS + lanes) * BLOCK_DEPTH // _CHUNK)
    with code.loop(0, block.depth, _CHUNK) as k:
        length, packed = (block.depth - k).at_most(_CHUNK), factors + k * height
        code.invoke(
            block.a_packer,
            PackArguments,
            out=packed,
            row_stride=_CHUNK,
            strip_stride=strip,
            matrix=block.a,
            rows=block.a_rows,
            height=block.rows,
            columns=block.a_depth + k,
            width=length,
        )
        with code.loop(0, block.rows) as row:
            (bits,) = (packed + row * _CHUNK).load(_CHUNK).differs(0).words()
            (nonzero + (k // _CHUNK * height + row)).store(bits)
    panel = code.scratch(dtype, _CHUNK * block.panel)
    turns = block.rows * ((block.depth + _CHUNK - 1) // _CHUNK)
    places = [at // strip * strip * _CHUNK + at % strip for at in range(0, block.panel, lanes)]
    with code.loop(0, block.columns, block.panel) as first:
        next_b = block.next_b(first, turns)
        with code.loop(0, block.depth, _CHUNK) as k:
            length = (block.depth - k).at_most(_CHUNK)
            is_finite = block.pack_b(panel, _CHUNK, k, length, first)
            every = code.value(-1, UINT64) >> (_CHUNK - length)
            forced = is_finite.select(0, every)
            with code.loop(0, block.rows) as row:
                next_b.some()
                left = Cell((nonzero + (k // _CHUNK * height + row)).load() & every | forced)
                a = factors + (k * height + row * _CHUNK)
                sums = _Sums(block, [row], first, vectors, block.resumes | (k > 0))
                with code.repeat(lambda: left.value.differs(0)):
                    i = code.call("llvm.cttz.i64", [left.value, "i1 true"], INT64)
                    left.value &= left.value - 1
                    sums.add([a + i], [(panel + i * strip + at).load(lanes) for at in places])
                sums.store()
    return block.finished()


class _Block(BlockArguments):
    """What both routines do with their arguments."""

    def __init__(self, target: Target, dtype: DType, panel_vectors: int) -> None:
        self.code = code = Routine()
        self.dtype, self.lanes = dtype, target.lanes(dtype)
        self.strip, self.panel = strip_vectors(target) * self.lanes, panel_vectors * self.lanes
        super().__init__(code, dtype)
        self.resumes = self.terms_summed.differs(0)

    def finished(self) -> str:
        self.code.give_back(self.rows)
        return str(self.code)

    def pack_a_by_columns(self) -> None:
        """Read in place, each step down a transposed `a` would take another line of the cache."""
        code, strip, packs = self.code, self.strip, self.a_packer.differs(0)
        packed = code.scratch(self.dtype, (BLOCK_ROWS + strip) * _STRIP_ROWS)
        rows, depth = code.scratch(INT64, BLOCK_ROWS), code.scratch(INT64, BLOCK_DEPTH)
        with code.when(packs):
            code.invoke(
                self.a_packer,
                PackArguments,
                out=packed,
                row_stride=strip,
                strip_stride=strip * _STRIP_ROWS,
                matrix=self.a,
                rows=self.a_depth,
                height=self.depth,
                columns=self.a_rows,
                width=self.rows,
            )
            with code.loop(0, self.depth) as k:
                (depth + k).store(k * strip)
            with code.loop(0, self.rows) as row:
                (rows + row).store(self.in_strips(row))
        self.a = packed.where(packs, self.a)
        self.a_rows, self.a_depth = rows.where(packs, self.a_rows), depth.where(packs, self.a_depth)

    def in_strips(self, column: Value) -> Value:
        """Where a column begins, among packed strips."""
        return (column & -self.strip) * _STRIP_ROWS + (column & self.strip - 1)

    def pack_b(
        self, panel: Pointer, strip_rows: int, k: Value | int, length: Value, first: Value
    ) -> Value:
        """Pack `length` rows of the panel at column `first`, and say if they are finite."""
        return self.code.invoke(
            self.b_packer,
            PackArguments,
            out=panel,
            row_stride=self.strip,
            strip_stride=self.strip * strip_rows,
            matrix=self.b,
            rows=self.b_depth + k,
            height=length,
            columns=self.b_columns + first,
            width=(self.columns - first).at_most(self.panel),
        ).differs(0)

    def next_b(self, first: Value, turns: Value) -> _Prefetcher:
        """For the panel that follows the one at column `first`."""
        is_last = first + self.panel >= self.columns
        first = is_last.select(0, first + self.panel)
        rows = (
            self.b_depth + is_last.select(self.depth, 0),
            is_last.select(self.depth_after, self.depth),
        )
        columns = self.b_columns + first, (self.columns - first).at_most(self.panel)
        return _Prefetcher(self.b, rows, columns, self.b_is_by_rows.differs(0), turns)


class _Prefetcher:
    """Brings part of a matrix into the cache, spread over `turns` calls of `some`."""

    def __init__(
        self,
        matrix: Pointer,
        rows: tuple[Pointer, Value],
        columns: tuple[Pointer, Value],
        by_rows: Value,
        turns: Value,
    ) -> None:
        self.matrix, self.turns = matrix, turns
        self.runs, self.along = (
            rows[0].where(by_rows, columns[0]),
            columns[0].where(by_rows, rows[0]),
        )
        self.length = by_rows.select(columns[1], rows[1])
        self.count = (self.length > 0).select(by_rows.select(rows[1], columns[1]), 0)
        self.run, self.credit = (Cell(matrix.code.value(0, INT64)) for _ in range(2))

    def some(self) -> None:
        code, line = self.matrix.code, CACHE_LINE // self.matrix.dtype.itemsize
        self.credit.value += self.count
        with code.repeat(lambda: (self.credit.value > 0) & (self.run.value < self.count)):
            start = self.matrix + (self.runs + self.run.value).load()
            with code.loop(0, self.length, line) as i:
                (start + (self.along + i).load()).prefetch()
            self.run.value += 1
            self.credit.value -= self.turns


class _Sums:
    """A tile of the result in registers, begun at zero or, if `resumes`, where it was left."""

    def __init__(
        self, block: _Block, rows: Sequence[Value], column: Value, vectors: int, resumes: Value
    ) -> None:
        self.block, self.code, self.lanes = block, block.code, block.lanes
        self.starts = [block.out + (row * block.out_stride + column) for row in rows]
        self.width, self.across = block.columns - column, range(0, vectors * self.lanes, self.lanes)
        self.is_whole = self.width >= self.across.stop
        zeros = self.code.value(0, block.dtype, self.lanes)
        self.cells = [[Cell(zeros) for _ in self.across] for _ in rows]
        with self.code.when(resumes & self.is_whole):
            for start, at, cell in self._each():
                cell.value = (start + at).load(self.lanes)
        with self.code.when(resumes & ~self.is_whole, likely=False):
            for start, at, cell in self._each():
                cell.value = (start + at).load(
                    self.lanes, self.code.first_lanes(self.width - at, self.lanes)
                )

    def add(self, factors: Sequence[Pointer], line: Sequence[Value]) -> None:
        for address, cells in zip(factors, self.cells, strict=True):
            factor = address.load().repeated(self.lanes)
            for vector, cell in zip(line, cells, strict=True):
                cell.value = factor.intrinsic("fmuladd", vector, cell.value)

    def store(self) -> None:
        code, lanes = self.code, self.lanes
        with code.when(self.is_whole):
            for start, at, cell in self._each():
                (start + at).store(cell.value)
        # As few masked stores as can be: on some processors one takes twenty times as long.
        with code.when(~self.is_whole, likely=False):
            spare = code.scratch(self.block.dtype, self.across.stop)
            for start, cells in zip(self.starts, self.cells, strict=True):
                for at, cell in zip(self.across, cells, strict=True):
                    (spare + at).store(cell.value)
                for position, mask in code.vectors(0, self.width, lanes):
                    (start + position).store((spare + position).load(lanes), mask)

    def _each(self) -> Iterator[tuple[Pointer, int, Cell]]:
        for start, cells in zip(self.starts, self.cells, strict=True):
            yield from ((start, at, cell) for at, cell in zip(self.across, cells, strict=True))
