"""The dense microkernel: a tile of sums stays in registers while a packed strip goes by."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from graphdrop.base.memory import CACHE_LINE
from graphdrop.devices.cpu.calling import Integers, Record, Routine
from graphdrop.devices.cpu.emit import Cell, Pointer, Value
from graphdrop.devices.cpu.panels import strip_vectors
from graphdrop.devices.cpu.target import Target
from graphdrop.ir.types import DType

# Each row takes a general register for its address.
_MOST_ROWS = 8


class Tile(NamedTuple):
    rows: int
    vectors: int


def tile_height(target: Target, rows: int, vectors: int) -> int:
    """As many rows as the registers hold, or fewer if that cuts `rows` more evenly."""
    most = min((target.registers - 2) // vectors - 1, _MOST_ROWS)
    return -(-rows // -(-rows // most)) if rows else most


def tile_routines(target: Target, dtype: DType, height: int, rows: int, columns: int) -> list[str]:
    """For a whole tile, the low one at the bottom, the narrow one at the right, and the corner."""
    across, strip = max(-(-columns // target.lanes(dtype)), 1), strip_vectors(target)
    widths, heights = (
        (min(across, strip), (across - 1) % strip + 1),
        (height, rows % height or height),
    )
    return [tile_source(target, dtype, Tile(h, w)) for w in widths for h in heights]


class TileArguments(Record):
    a: Pointer
    a_rows: Integers  # The 8 entries after the tile's own are read too, as hints.
    a_depth: Integers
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
def tile_source(target: Target, dtype: DType, tile: Tile) -> str:
    code, lanes = Routine(), target.lanes(dtype)
    args = TileArguments(code, dtype)
    a = [args.a + (args.a_rows + i).load() for i in range(tile.rows)]
    outs = [args.out + i * args.out_stride for i in range(tile.rows)]
    sums = Sums(outs, args.width, tile.vectors, target, args.resumes.differs(0))
    prefetches = min(tile.vectors * target.vector_bytes // CACHE_LINE, 2) * (tile.vectors > 1)
    for turn, k in enumerate(code.unrolled(args.depth, 2)):
        if turn < prefetches:
            (args.ahead + k * args.ahead_step).prefetch()
        b, offset = args.b + k * args.b_pitch, (args.a_depth + k).load()
        if turn == 0:  # And of the rows of `a` for the next tile, each in its turn.
            (args.a + ((args.a_rows + tile.rows + ((k >> 1) & 7)).load() + offset)).prefetch()
        line = [(b + v * lanes).load(lanes) for v in range(tile.vectors)]
        sums.add([each + offset for each in a], line)
    sums.store(full_vectors=tile.vectors - 1)
    code.give_back(args.depth)
    return str(code)


class Sums:
    """A tile of the result in registers, begun at zero or, if `resumes`, where it was left."""

    def __init__(
        self, starts: Sequence[Pointer], width: Value, vectors: int, target: Target, resumes: Value
    ) -> None:
        self.code = code = width.code
        self.lanes = lanes = target.lanes(starts[0].dtype)
        self.starts, self.width, self.register = starts, width, target.vector_register
        self.across = range(0, vectors * lanes, lanes)
        self.is_whole = width >= self.across.stop
        zeros = code.value(0, starts[0].dtype, lanes)
        self.cells = [[Cell(zeros) for _ in self.across] for _ in starts]
        with code.when(resumes & self.is_whole):
            for start, at, cell in self._each():
                cell.value = (start + at).load(lanes)
        with code.when(resumes & ~self.is_whole, likely=False):
            for start, at, cell in self._each():
                cell.value = (start + at).load(lanes, code.first_lanes(width - at, lanes))

    def add(self, factors: Sequence[Pointer], line: Sequence[Value]) -> None:
        for address, cells in zip(factors, self.cells, strict=True):
            factor = address.load().repeated(self.lanes)
            for vector, cell in zip(line, cells, strict=True):
                cell.value = factor.intrinsic("fmuladd", vector, cell.value)
            self.code.settle([cell.value for cell in cells], self.register)

    def store(self, full_vectors: int = 0) -> None:
        """The first `full_vectors` of each row are known to lie within the width."""
        code, lanes = self.code, self.lanes
        with code.when(self.is_whole):
            for start, at, cell in self._each():
                (start + at).store(cell.value)
        # As few masked stores as can be: on some processors one takes twenty times as long.
        with code.when(~self.is_whole, likely=False):
            for start, at, cell in self._each():
                if at < full_vectors * lanes:
                    (start + at).store(cell.value)
                    continue
                with code.when(self.width >= at + lanes):
                    (start + at).store(cell.value)
                with code.when((self.width > at) & (self.width < at + lanes)):
                    (start + at).store(cell.value, code.first_lanes(self.width - at, lanes))

    def _each(self) -> Iterator[tuple[Pointer, int, Cell]]:
        for start, cells in zip(self.starts, self.cells, strict=True):
            yield from ((start, at, cell) for at, cell in zip(self.across, cells, strict=True))
