"""The dense microkernel: a tile of sums stays in registers while a packed strip goes by."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

from graphdrop.base.memory import CACHE_LINE
from graphdrop.devices.cpu.calling import Integers, Record, Routine
from graphdrop.devices.cpu.emit import Cell, Pointer, Value
from graphdrop.devices.cpu.panels import strip_vectors
from graphdrop.devices.cpu.target import Target
from graphdrop.ir.types import INT64, DType

# Each row takes a general register for its address.
_MOST_ROWS = 8
# What is left of the rows goes in these. Each takes another pass over `b`, so one had best do.
_LOW_TILES = (5, 4, 3, 2, 1)


def tile_height(target: Target, vectors: int) -> int:
    """As many rows as the registers hold."""
    return min((target.registers - 2) // vectors - 1, _MOST_ROWS)


def tile_routines(target: Target, dtype: DType, columns: int) -> list[str]:
    """For the first strip of `columns`, and for the last, which may be narrower."""
    lanes = target.lanes(dtype)
    if target.vector_bytes == 64 and 2 * columns <= lanes:
        lanes //= 2  # Some processors take two such vectors in the time of a whole one.
    across, strip = max(-(-columns // lanes), 1), strip_vectors(target)
    widths = min(across, strip), (across - 1) % strip + 1
    return [_source(target, dtype, vectors, lanes) for vectors in widths]


class TileArguments(Record):
    a: Pointer
    a_rows: Integers  # The 8 entries after the last are read too, as hints.
    a_depth: Integers
    rows: Value
    depth: Value
    b: Pointer
    b_pitch: Value
    out: Pointer
    out_stride: Value
    width: Value  # The last vector may be partial.
    resumes: Value
    # With each row of `b`, the cache is told of another `ahead_step` elements from here on.
    ahead: Pointer
    ahead_step: Value


@functools.cache
def _source(target: Target, dtype: DType, vectors: int, lanes: int) -> str:
    code = Routine()
    args = TileArguments(code, dtype)
    row, ahead = Cell(code.value(0, INT64)), Cell(code.value(0, INT64))
    prefetches = min(vectors * target.vector_bytes // CACHE_LINE, 2) * (vectors > 1)

    def tiles(height: int, unrolled: int) -> None:
        with code.repeat(lambda: row.value + height <= args.rows):
            rows, hints = args.a_rows + row.value, args.ahead + ahead.value
            a = [args.a + (rows + i).load() for i in range(height)]
            outs = [args.out + (row.value + i) * args.out_stride for i in range(height)]
            sums = Sums(
                outs, args.width, vectors, target, args.resumes.differs(0), vectors - 1, lanes
            )
            for turn, k in enumerate(code.unrolled(args.depth, unrolled)):
                b, offset = args.b + k * args.b_pitch, (args.a_depth + k).load()
                if turn < prefetches:
                    (hints + k * args.ahead_step).prefetch()
                if turn == 0 and unrolled > 1:  # And of the next tile's rows, each in its turn.
                    (args.a + ((rows + height + ((k >> 1) & 7)).load() + offset)).prefetch()
                line = [(b + v * lanes).load(lanes) for v in range(vectors)]
                sums.add([each + offset for each in a], line)
            sums.store()
            row.value += height
            ahead.value += args.depth * args.ahead_step

    tiles(tile_height(target, vectors), unrolled=2)
    for height in _LOW_TILES:
        tiles(height, unrolled=1)
    code.give_back(args.depth)
    return str(code)


class Sums:
    """A tile of the result in registers, begun at zero or, if `resumes`, where it was left.

    The first `full_vectors` of each row are known to lie within the width.
    """

    def __init__(
        self,
        starts: Sequence[Pointer],
        width: Value,
        vectors: int,
        target: Target,
        resumes: Value,
        full_vectors: int = 0,
        lanes: int = 0,
    ) -> None:
        self.code = code = width.code
        self.lanes = lanes = lanes or target.lanes(starts[0].dtype)
        self.starts, self.width, self.register = starts, width, target.vector_register
        self.across = range(0, vectors * lanes, lanes)
        self.full, self.is_whole = full_vectors * lanes, width >= self.across.stop
        zeros = code.value(0, starts[0].dtype, lanes)
        self.cells = [[Cell(zeros) for _ in self.across] for _ in starts]
        with code.when(resumes):
            for place, cell, mask in self._each():
                cell.value = place.load(lanes, mask)

    def add(self, factors: Sequence[Pointer], line: Sequence[Value]) -> None:
        for address, cells in zip(factors, self.cells, strict=True):
            factor = address.load().repeated(self.lanes)
            for vector, cell in zip(line, cells, strict=True):
                cell.value = factor.intrinsic("fmuladd", vector, cell.value)
            self.code.settle([cell.value for cell in cells], self.register)

    def store(self) -> None:
        for place, cell, mask in self._each():
            place.store(cell.value, mask)

    def _each(self) -> Iterator[tuple[Pointer, Cell, Value | None]]:
        """With as few masks as can be: on some processors one takes twenty times as long."""
        code, lanes, width = self.code, self.lanes, self.width

        def column(at: int, mask: Value | None) -> Iterator[tuple[Pointer, Cell, Value | None]]:
            for start, cells in zip(self.starts, self.cells, strict=True):
                yield start + at, cells[at // lanes], mask

        for at in range(0, self.full, lanes):
            yield from column(at, None)
        rest = range(self.full, self.across.stop, lanes)
        with code.when(self.is_whole):
            for at in rest:
                yield from column(at, None)
        with code.when(~self.is_whole, likely=False):
            for at in rest:
                if at != rest[-1]:
                    with code.when(width >= at + lanes):
                        yield from column(at, None)
                with code.when((width > at) & (width < at + lanes)):
                    yield from column(at, code.first_lanes(width - at, lanes))
