"""Keeps a long inner axis from costing a matrix product its accuracy.

A running float32 sum loses digits as it outgrows its terms. So each segment of the axis is
summed from zero, and the segments' sums are added up in float64.
"""

from __future__ import annotations

from dataclasses import dataclass

from graphdrop.devices.cpu.emit import Pointer, Value
from graphdrop.ir.types import FLOAT64

SEGMENT = 1024


@dataclass(frozen=True)
class Totals:
    """The segments so far of one block of a product. Its rows are whole vectors of `lanes`."""

    array: Pointer
    depth: Value
    lanes: int

    def collect(self, sums: Pointer, shape: tuple[Value, Value], pitch: Value, end: Value) -> None:
        """Take in `sums` if a segment ends at `end`. After the last, they become the totals."""
        code, lanes, (rows, width) = sums.code, self.lanes, shape
        is_first, is_last = end <= SEGMENT, end.equals(self.depth)
        is_due = ((end % SEGMENT).equals(0) | is_last) & (self.depth > SEGMENT)
        with code.when(is_due, likely=False), code.loop(0, rows) as row:
            for at, mask in code.vectors(0, width, lanes):
                place = sums + (row * pitch + at)
                kept = self.array + (row * ((width + lanes - 1) & -lanes) + at)
                new, is_narrow = place.load(lanes, mask), sums.dtype != FLOAT64
                new = new.converted("fpext", FLOAT64) if is_narrow else new
                total = is_first.select(new, kept.load(lanes) + new)
                with code.when(~is_last):
                    kept.store(total)
                with code.when(is_last):
                    place.store(
                        total.converted("fptrunc", sums.dtype) if is_narrow else total, mask
                    )
