"""The transforms of Winograd's F(4, 3), which multiplies polynomials by their values at six points.

The points are 0, ±5/8, ±3/2 and infinity, which lose fewer digits than the textbook's ±1 and ±2.
A pair of opposite points shares the sum of its even terms, and that of its odd ones.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from graphdrop.base.memory import CACHE_LINE
from graphdrop.devices.cpu.calling import WithScratch
from graphdrop.devices.cpu.emit import Pointer, Value
from graphdrop.ir.types import BOOL, FLOAT32

PLANES = 36
# A row for each point.
Matrix: TypeAlias = Sequence[Sequence[float]]

_POINTS = np.array([0, 0.625, -0.625, 1.5, -1.5])
_OTHERS = [np.delete(_POINTS, i) for i in range(5)]


def _powers(count: int) -> np.ndarray:
    return np.vstack([np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]])


# Lavin and Gray's Bᵀ, G and A.
IMAGE: Matrix = [[*np.poly(roots)[::-1], 0][:6] for roots in (*_OTHERS, _POINTS)]
FILTER: Matrix = (
    _powers(3) / [*([np.prod(p - q)] for p, q in zip(_POINTS, _OTHERS, strict=True)), [1]]
).tolist()
OUTPUT: Matrix = _powers(4).tolist()


def evaluated(matrix: Matrix, rows: Iterable[Sequence[Value]]) -> Iterator[tuple[int, Value]]:
    """`matrix @ rows @ matrix.T`, each element with the number of its plane."""
    for j, column in enumerate(zip(*[_spread(matrix, row) for row in rows], strict=True)):
        yield from ((6 * i + j, value) for i, value in enumerate(_spread(matrix, column)))


def summed(matrix: Matrix, rows: Iterable[Sequence[Value]]) -> list[Value]:
    """`matrix.T @ rows @ matrix`, row by row."""
    columns = zip(*[_gathered(matrix, row) for row in rows], strict=True)
    results = [_gathered(matrix, column) for column in columns]
    return [value for row in zip(*results, strict=True) for value in row]


def _spread(matrix: Matrix, terms: Sequence[Value]) -> list[Value]:
    values = [_combined(matrix[0], terms)]
    for row in (matrix[1], matrix[3]):
        even, odd = (_combined(row[i::2], terms[i::2]) for i in (0, 1))
        values += [even + odd, even - odd]
    return [*values, _combined(matrix[5], terms)]


def _gathered(matrix: Matrix, values: Sequence[Value]) -> list[Value]:
    zero, a, minus_a, b, minus_b, infinity = values
    pairs = (a + minus_a, b + minus_b), (a - minus_a, b - minus_b)
    return [
        _combined(
            [matrix[point][power] for point in (0, 1, 3, 5)], [zero, *pairs[power % 2], infinity]
        )
        for power in range(len(matrix[0]))
    ]


def _combined(weights: Sequence[float], terms: Sequence[Value]) -> Value:
    pairs = [(float(weight), term) for weight, term in zip(weights, terms, strict=True) if weight]
    (weight, total), *rest = sorted(pairs, key=lambda pair: pair[0] != 1)
    total = total if weight == 1 else total * weight
    for weight, term in rest:
        total = total + term if weight == 1 else term.intrinsic("fmuladd", weight, total)
    return total


def any_not_finite(values: Sequence[Value]) -> Value:
    """It may also say so of finite values whose sum is not."""
    total = functools.reduce(operator.add, values)
    faults = (total - total).differs(0)
    return total.code.call(f"llvm.vector.reduce.or.v{total.lanes}i1", [faults], BOOL)


class Planes:
    """A matrix for each of the 36 elements, in scratch memory. `size` is at `most` that."""

    def __init__(self, code: WithScratch, lanes: int, most: int, size: Value) -> None:
        self.lanes, line = lanes, CACHE_LINE // FLOAT32.itemsize
        self._start = code.scratch(FLOAT32, PLANES * (most + 2 * line))
        # An odd number of lines keeps the planes out of each other's cache sets.
        self._stride = ((size + line - 1) & -line) | line

    def __getitem__(self, plane: Value) -> Pointer:
        return self._start + plane * self._stride

    def load(self, at: Value) -> Iterator[list[Value]]:
        place = self._start + at.opaque()
        return (
            [(place + (6 * i + j) * self._stride).load(self.lanes) for j in range(6)]
            for i in range(6)
        )

    def store(self, at: Value, values: Iterable[tuple[int, Value]]) -> None:
        place = self._start + at.opaque()
        for plane, value in values:
            (place + plane * self._stride).store(value)
