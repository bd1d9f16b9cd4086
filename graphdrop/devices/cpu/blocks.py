"""The two ways to multiply one block: every term, or only those whose factor in `a` is not 0.

Both add the terms in the order of the inner axis, so they give the same sums. Zeros are skipped
only against a finite part of `b`, which keeps 0 * inf a NaN.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from graphdrop.devices.cpu.calling import Routine
from graphdrop.devices.cpu.emit import UINT64, Cell, Pointer, Value
from graphdrop.devices.cpu.panels import strip_vectors
from graphdrop.devices.cpu.target import Target
from graphdrop.ir.types import INT64, DType
from graphdrop.memory import CACHE_LINE

BLOCK_ROWS, BLOCK_DEPTH = 240, 256
# A panel of `b` is this many vectors wide: enough independent sums to keep the adders busy.
PANEL_VECTORS = 8
# When skipping, one word marks the nonzero factors in a chunk of the inner axis this long.
_CHUNK = 64


class Tile(NamedTuple):
    rows: int
    vectors: int


@functools.cache
def dense_source(target: Target, dtype: DType, tile: Tile) -> str:
    """Tiles of sums stay in registers, while `a` is read in place and `b` from a packed panel."""
    block = _Block(target, dtype)
    code, lanes, strip = block.code, block.lanes, block.strip
    panel = code.scratch(dtype, BLOCK_DEPTH * block.panel)
    with code.loop(0, block.columns, block.panel) as first:
        width = (block.columns - first).at_most(block.panel)
        block.pack_b(panel, BLOCK_DEPTH, 0, block.depth, first, width)
        tiles = (block.rows + tile.rows - 1) // tile.rows * ((width + strip - 1) // strip)
        fetch_some = block.prefetcher(first, tiles)
        with code.loop(0, block.rows, tile.rows) as row:
            # Rows past the end repeat the last one, and so write the same values again.
            rows = [(row + i).at_most(block.rows - 1) for i in range(tile.rows)]
            a = [block.a + (block.a_rows + each).load() for each in rows]
            with code.loop(0, width, tile.vectors * lanes) as column:
                fetch_some()
                b = panel + ((column & -strip) * BLOCK_DEPTH + (column & strip - 1))
                sums = _Sums(block, rows, first + column, tile.vectors, block.resumes)
                with code.loop(0, block.depth) as k:
                    line = [(b + (k * strip + v * lanes)).load(lanes) for v in range(tile.vectors)]
                    offset = (block.a_depth + k).load()
                    sums.add([each + offset for each in a], line)
                sums.store()
    return block.finished()


@functools.cache
def sparse_source(target: Target, dtype: DType) -> str:
    """Each row walks its nonzero factors, over a chunk of the panel that the L1 cache holds."""
    block = _Block(target, dtype)
    code, lanes, strip = block.code, block.lanes, block.strip
    # Both by chunk and then by row. The spare rows are for packing's last vector of them.
    height = block.rows + lanes
    factors = code.scratch(dtype, (BLOCK_ROWS + lanes) * BLOCK_DEPTH)
    nonzero = code.scratch(UINT64, (BLOCK_ROWS + lanes) * BLOCK_DEPTH // _CHUNK)
    with code.loop(0, block.depth, _CHUNK) as k:
        length, packed = (block.depth - k).at_most(_CHUNK), factors + k * height
        with code.loop(0, length, strip) as start:
            along = block.a_depth + (k + start), length - start
            code.invoke(
                block.a_packer, packed + start, _CHUNK, block.a, block.a_rows, block.rows, *along
            )
        with code.loop(0, block.rows) as row:
            (bits,) = (packed + row * _CHUNK).load(_CHUNK).differs(0).words()
            (nonzero + (k // _CHUNK * height + row)).store(bits)
    panel = code.scratch(dtype, _CHUNK * block.panel)
    places = [at // strip * strip * _CHUNK + at % strip for at in range(0, block.panel, lanes)]
    with code.loop(0, block.columns, block.panel) as first:
        width = (block.columns - first).at_most(block.panel)
        fetch_some = block.prefetcher(first, block.rows * ((block.depth + _CHUNK - 1) // _CHUNK))
        with code.loop(0, block.depth, _CHUNK) as k:
            length = (block.depth - k).at_most(_CHUNK)
            is_finite = block.pack_b(panel, _CHUNK, k, length, first, width, whole=True)
            every = code.value(-1, UINT64) >> (_CHUNK - length)
            forced = is_finite.select(0, every)
            with code.loop(0, block.rows) as row:
                fetch_some()
                left = Cell((nonzero + (k // _CHUNK * height + row)).load() & every | forced)
                a = factors + (k * height + row * _CHUNK)
                sums = _Sums(block, [row], first, PANEL_VECTORS, block.resumes | (k > 0))
                with code.repeat(lambda: left.value.differs(0)):
                    i = code.call("llvm.cttz.i64", [left.value, "i1 true"], INT64)
                    left.value &= left.value - 1
                    sums.add([a + i], [(panel + i * strip + at).load(lanes) for at in places])
                sums.store()
    return block.finished()


class _Block:
    """The parameters of both routines. Offsets come as tables; see `panels`."""

    def __init__(self, target: Target, dtype: DType) -> None:
        self.code = code = Routine()
        self.dtype, self.lanes = dtype, target.lanes(dtype)
        self.strip, self.panel = strip_vectors(target) * self.lanes, PANEL_VECTORS * self.lanes
        self.a, self.b, self.out = (code.next_pointer(dtype) for _ in range(3))
        self.a_rows, self.a_depth, self.b_depth, self.b_columns = (
            code.next_pointer(INT64) for _ in range(4)
        )
        # `b_depth` goes on for `depth_after` more entries, into the next block.
        self.rows, self.depth, self.depth_after, self.columns, self.out_stride = (
            code.next_integer() for _ in range(5)
        )
        self.a_packer, self.b_packer = code.next_integer(), code.next_integer()
        self.b_is_by_rows, self.resumes = (code.next_integer().differs(0) for _ in range(2))

    def finished(self) -> str:
        self.code.give_back(self.rows)
        return str(self.code)

    def pack_b(
        self,
        panel: Pointer,
        capacity: int,
        k: Value | int,
        length: Value,
        first: Value,
        width: Value,
        whole: bool = False,
    ) -> Value:
        """Pack a panel strip by strip, and say if it is finite. `whole` repeats the last strip."""
        code, strip = self.code, self.strip
        is_finite = Cell(code.value(1, INT64))
        with code.loop(0, self.panel if whole else width, strip) as start:
            column = start.at_most((width - 1) & -strip)
            rows, columns = self.b_depth + k, self.b_columns + (first + column)
            is_finite.value &= code.invoke(
                self.b_packer,
                panel + start * capacity,
                strip,
                self.b,
                rows,
                length,
                columns,
                width - column,
            )
        return is_finite.value.differs(0)

    def prefetcher(self, first: Value, turns: Value) -> Callable[[], None]:
        """What, called `turns` times, fetches the panel that follows the one at column `first`."""
        code, by_rows, line = self.code, self.b_is_by_rows, CACHE_LINE // self.dtype.itemsize
        is_last = first + self.panel >= self.columns
        first = is_last.select(0, first + self.panel)
        rows, columns = self.b_depth + is_last.select(self.depth, 0), self.b_columns + first
        height = is_last.select(self.depth_after, self.depth)
        width = (self.columns - first).at_most(self.panel)
        runs, along = rows.where(by_rows, columns), columns.where(by_rows, rows)
        count, length = by_rows.select(height, width), by_rows.select(width, height)
        run, credit = Cell(code.value(0, INT64)), Cell(code.value(0, INT64))

        def fetch_some() -> None:
            credit.value += count
            with code.repeat(lambda: (credit.value > 0) & (run.value < count)):
                start = self.b + (runs + run.value).load()
                with code.loop(0, length, line) as i:
                    (start + (along + i).load()).prefetch()
                run.value += 1
                credit.value -= turns

        return fetch_some


class _Sums:
    """A tile of the result in registers, begun at zero or, if `resumes`, where it was left."""

    def __init__(
        self, block: _Block, rows: Sequence[Value], column: Value, vectors: int, resumes: Value
    ) -> None:
        self.code, self.lanes = code, lanes = block.code, block.lanes
        starts = [block.out + (row * block.out_stride + column) for row in rows]
        self.width, self.vectors = block.columns - column, vectors
        self.places = [start + v * lanes for start in starts for v in range(vectors)]
        self.cells = [Cell(code.value(0, block.dtype, lanes)) for _ in self.places]
        with code.when(resumes):
            self._each(lambda cell, place, mask: cell.set(place.load(lanes, mask)))

    def add(self, factors: Sequence[Pointer], line: Sequence[Value]) -> None:
        cells = iter(self.cells)
        for factor in (address.load().repeated(self.lanes) for address in factors):
            for vector, cell in zip(line, cells, strict=False):
                cell.value = factor.intrinsic("fmuladd", vector, cell.value)

    def store(self) -> None:
        self._each(lambda cell, place, mask: place.store(cell.value, mask))

    def _each(self, act: Callable[[Cell, Pointer, Value | None], None]) -> None:
        """Masks only at the edge: on some processors a masked store takes twenty times as long."""
        code, is_whole = self.code, self.width >= self.vectors * self.lanes
        with code.when(is_whole):
            for cell, place in zip(self.cells, self.places, strict=True):
                act(cell, place, None)
        with code.when(~is_whole, likely=False):
            for i, (cell, place) in enumerate(zip(self.cells, self.places, strict=True)):
                left = self.width - i % self.vectors * self.lanes
                act(cell, place, code.first_lanes(left, self.lanes))
