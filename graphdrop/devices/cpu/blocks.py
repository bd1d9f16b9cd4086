"""Routines for one block: every term, only those whose factor in `a` is not 0, or few columns.

The first two add the terms in the order of the inner axis, so they give the same sums. Zeros are
skipped only against a finite part of `b`, which keeps 0 * inf a NaN.
"""

from __future__ import annotations

import functools
import operator

from graphdrop.base.memory import CACHE_LINE
from graphdrop.devices.cpu.calling import Integers, Record, Routine
from graphdrop.devices.cpu.emit import UINT64, Cell, Pointer, Value
from graphdrop.devices.cpu.epilogues import finish
from graphdrop.devices.cpu.panels import PackArguments, strip_vectors
from graphdrop.devices.cpu.target import Target
from graphdrop.devices.cpu.tiles import Sums, TileArguments
from graphdrop.ir.types import BOOL, INT64, DType

BLOCK_ROWS, BLOCK_DEPTH = 264, 512
# A panel of `b` is this many vectors wide: enough independent sums to keep the adders busy.
PANEL_VECTORS = 8
# When skipping, one word marks the nonzero factors in a chunk of the inner axis this long.
_CHUNK = 64
# The spare row keeps packed strips out of each other's cache sets.
_STRIP_ROWS = BLOCK_DEPTH + 1


class BlockArguments(Record):
    """Of both routines. Offsets come as tables; see `panels`."""

    a: Pointer
    b: Pointer
    out: Pointer
    a_rows: Integers
    a_depth: Integers
    # These two go on for `next_depth` and `next_width` entries, with the next block's first panel.
    b_depth: Integers
    b_columns: Integers
    rows: Value
    depth: Value
    columns: Value
    next_depth: Value
    next_width: Value
    out_stride: Value
    a_packer: Value
    b_packer: Value  # 0 if `b` is packed already.
    b_pitch: Value  # Of a packed strip.
    b_length: Value  # Of a strip that is packed already.
    b_is_by_rows: Value
    terms_summed: Value  # How many `out` holds already.
    tile_rows: Value
    rows_at_once: Value  # A whole number of tiles.
    tiles: Integers  # The addresses of the `tile_routines`.
    # If it `finishes`, the dense routine calls the epilogue. The rest places the block.
    finishes: Value
    epilogue: Integers
    addresses: Integers
    row: Value
    column: Value


@functools.cache
def dense_source(target: Target, dtype: DType) -> str:
    """Goes through a panel tile by tile. `b` is packed, and so is `a` if it has a packer."""
    block = _Block(target, dtype, PANEL_VECTORS)
    code, strip, height = block.code, block.strip, block.rows_at_once
    turns, tiles = ((block.rows + n - 1) // n for n in (height, block.tile_rows))
    block.pack_a_by_columns()
    scratch = code.scratch(dtype, _STRIP_ROWS * block.panel)
    line = CACHE_LINE // dtype.itemsize
    # The tiles of a strip each bring in their share of one in the next panel.
    share = block.packs_b.select(0, ((block.b_pitch + tiles - 1) // tiles).at_most(line))
    with code.loop(0, block.columns, block.panel) as first:
        width = (block.columns - first).at_most(block.panel)
        panel, _ = block.panel_of_b(scratch, _STRIP_ROWS, 0, block.depth, first)
        next_b = block.next_b(first, turns * ((width + strip - 1) // strip))
        ahead = Cell(next_b.start)
        with code.loop(0, turns) as turn:
            row = turn * height
            rows = (block.rows - row).at_most(height)
            # Sums that go straight to the epilogue all take the same few lines of the cache.
            is_placed = block.resumes | block.finishes.equals(0)
            out = block.out + is_placed.select(row * block.out_stride + first, 0)
            with code.loop(0, width, strip) as column:
                with code.when(block.packs_b):
                    next_b.some()
                is_narrow = (column + strip > width).resized(INT64)
                within = column // strip * block.strip_stride(_STRIP_ROWS)
                code.invoke(
                    (block.tiles + is_narrow).load(),
                    TileArguments,
                    a=block.a,
                    a_rows=block.a_rows + row,
                    a_depth=block.a_depth,
                    rows=rows,
                    depth=block.depth,
                    b=panel + within,
                    b_pitch=block.b_pitch,
                    out=out + column,
                    out_stride=block.out_stride,
                    width=width - column,
                    resumes=block.terms_summed,
                    ahead=block.b + (ahead.value + within),
                    ahead_step=share,
                )
            block.finish(out, row, rows, first)
            ahead.value += share * block.depth * (height // block.tile_rows)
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
    scratch = code.scratch(dtype, _CHUNK * block.panel)
    turns = block.rows * ((block.depth + _CHUNK - 1) // _CHUNK)
    with code.loop(0, block.columns, block.panel) as first:
        next_b = block.next_b(first, turns)
        # Strips past the end repeat the last one.
        last = (block.columns - first - 1) // strip
        places = [
            last.at_most(at // strip) * block.strip_stride(_CHUNK) + at % strip
            for at in range(0, block.panel, lanes)
        ]
        with code.loop(0, block.depth, _CHUNK) as k:
            length = (block.depth - k).at_most(_CHUNK)
            panel, is_finite = block.panel_of_b(scratch, _CHUNK, k, length, first)
            every = code.value(-1, UINT64) >> (_CHUNK - length)
            forced = is_finite.select(0, every)
            with code.loop(0, block.rows) as row:
                with code.when(block.rows > 1):  # A single row is spared what meets its zeros.
                    next_b.some()
                left = Cell((nonzero + (k // _CHUNK * height + row)).load() & every | forced)
                a = factors + (k * height + row * _CHUNK)
                out, resumes = block.out + (row * block.out_stride + first), block.resumes | (k > 0)
                sums = Sums([out], block.columns - first, vectors, target, resumes)
                with code.repeat(lambda: left.value.differs(0)):
                    i = code.call("llvm.cttz.i64", [left.value, "i1 true"], INT64)
                    left.value &= left.value - 1
                    sums.add([a + i], [(panel + i * strip + at).load(lanes) for at in places])
                sums.store()
    return block.finished()


@functools.cache
def thin_source(target: Target, dtype: DType, columns: int) -> str:
    """So few columns would leave most lanes empty. Here the lanes run along the inner axis."""
    block = _Block(target, dtype, 1)
    code, lanes, height = block.code, block.lanes, 8 // columns
    lines = [code.scratch(dtype, BLOCK_DEPTH + lanes) for _ in range(columns)]
    for j, line in enumerate(lines):
        (line + (block.depth & -lanes)).store(code.value(0, dtype, lanes))
        with code.loop(0, block.depth) as k:
            (line + k).store(
                (block.b + (block.b_depth + k).load() + (block.b_columns + j).load()).load()
            )
    with code.loop(0, block.rows, height) as first:
        rows = [(first + i).at_most(block.rows - 1) for i in range(height)]
        a = [block.a + (block.a_rows + row).load() for row in rows]
        sums = [[Cell(code.value(0, dtype, lanes)) for _ in lines] for _ in rows]
        for k, mask in code.vectors(0, block.depth, lanes):
            offset, b = (block.a_depth + k).load(), [(line + k).load(lanes) for line in lines]
            for start, cells in zip(a, sums, strict=True):
                factors = (start + offset).load(lanes, mask)
                for vector, cell in zip(b, cells, strict=True):
                    cell.value = factors.intrinsic("fmuladd", vector, cell.value)
        for i, cells in enumerate(sums):
            with code.when(first + i < block.rows):
                for j, cell in enumerate(cells):
                    place, total = (
                        block.out + ((first + i) * block.out_stride + j),
                        cell.value.folded(operator.add),
                    )
                    place.store(block.resumes.select(place.load() + total, total))
    return block.finished()


class _Block(BlockArguments):
    """What both routines do with their arguments."""

    def __init__(self, target: Target, dtype: DType, panel_vectors: int) -> None:
        self.code = code = Routine()
        self.dtype, self.lanes = dtype, target.lanes(dtype)
        self.strip, self.panel = strip_vectors(target) * self.lanes, panel_vectors * self.lanes
        super().__init__(code, dtype)
        self.resumes, self.packs_b = self.terms_summed.differs(0), self.b_packer.differs(0)

    def finished(self) -> str:
        self.code.give_back(self.rows)
        return str(self.code)

    def finish(self, sums: Pointer, row: Value, rows: Value, first: Value) -> None:
        """A few rows at a time, so that the next sums are computed while memory catches up."""
        width = (self.columns - first).at_most(self.panel)
        with self.code.when(self.finishes.differs(0)):
            place = {"row": self.row + row, "rows": rows, "column": self.column + first}
            finish(
                self.epilogue,
                self.addresses,
                sums=sums,
                pitch=self.out_stride,
                width=width,
                **place,
            )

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

    def strip_stride(self, strip_rows: int) -> Value:
        return self.packs_b.select(self.strip * strip_rows, self.b_length)

    def panel_of_b(
        self, scratch: Pointer, strip_rows: int, k: Value | int, length: Value, first: Value
    ) -> tuple[Pointer, Value]:
        """`length` packed rows from column `first` on, and whether they are surely finite."""
        code, width = self.code, (self.columns - first).at_most(self.panel)
        is_finite = Cell(code.value(True, BOOL))
        with code.when(self.packs_b):
            is_finite.value = code.invoke(
                self.b_packer,
                PackArguments,
                out=scratch,
                row_stride=self.b_pitch,
                strip_stride=self.strip * strip_rows,
                matrix=self.b,
                rows=self.b_depth + k,
                height=length,
                columns=self.b_columns + first,
                width=width,
            ).differs(0)
        with code.when(~self.packs_b), code.loop(first, first + width, self.strip) as column:
            flag = self.b + ((self.b_columns + column).load() + self.b_length - self.b_pitch)
            is_finite.value &= flag.load().differs(0)
        in_place = self.b + ((self.b_columns + first).load() + (self.b_depth + k).load())
        return scratch.where(self.packs_b, in_place), is_finite.value

    def next_b(self, first: Value, turns: Value) -> _Prefetcher:
        """For the panel that follows the one at column `first`."""
        is_last = first + self.panel >= self.columns
        first = (first + self.panel).at_most(self.columns)
        rows = (
            self.b_depth + is_last.select(self.depth, 0),
            is_last.select(self.next_depth, self.depth),
        )
        width = is_last.select(self.next_width, self.columns - first).at_most(self.panel)
        columns = self.b_columns + first, width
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
        self.start = rows[0].load() + columns[0].load()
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
