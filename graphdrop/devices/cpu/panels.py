"""How a matrix product reads its operands: tables of offsets, and packing into panels.

The rows of an operand may span several axes of its buffer, and so may its columns. Element
(i, j) is then at `rows[i] + columns[j]` for two small tables, so that a convolution's patches
are read where they lie (implicit im2col).
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias

from graphdrop.compiler.views import View
from graphdrop.devices.cpu.calling import Integers, Record, Routine, WithScratch
from graphdrop.devices.cpu.emit import Cell, Pointer, Value
from graphdrop.devices.cpu.target import Target
from graphdrop.ir.sizes import Sizes
from graphdrop.ir.types import INT64, DType

# The (size, stride) of each axis that the rows, or the columns, span.
Span: TypeAlias = Sequence[tuple[int, int]]
# Which way whole vectors can be loaded from a matrix.
Order: TypeAlias = Literal["rows", "columns", "neither"]

# Enough for the places of a convolution in three dimensions, and its batch.
AXES_PER_SPAN = 4
# The size and the stride of each axis of a `Span`.
SpanWords: TypeAlias = Annotated[Pointer, 2 * AXES_PER_SPAN]
# A table is filled a vector at a time, and so needs this many entries to spare.
TABLE_SLACK = 8


class Matrices(NamedTuple):
    """An operand of a product, at some sizes."""

    offset: int
    outer_stride: int
    inner_stride: int
    rows: Span
    columns: Span

    @classmethod
    def of(cls, view: View, sizes: Sizes) -> Matrices:
        (_, outer), (_, inner), *axes = zip(
            sizes.of(view.shape), sizes.of(view.strides), strict=True
        )
        return cls(sizes[view.offset], outer, inner, axes[:AXES_PER_SPAN], axes[AXES_PER_SPAN:])

    def fields(self, *names: str) -> dict[str, Any]:
        """Its own, as those of a `Record`."""
        words = (*self[:3], list(sum(self.rows, ())), list(sum(self.columns, ())))
        return dict(zip(names, words, strict=True))


def span(*axes: tuple[int, int]) -> Span:
    return [(1, 0)] * (AXES_PER_SPAN - len(axes)) + list(axes)


def length_of(span: Span) -> int:
    return math.prod(size for size, _ in span)


def strip_vectors(target: Target) -> int:
    """The width of a strip of packed columns, which is also that of a tile of sums."""
    return target.registers // 8


def order_of(rows: Span, columns: Span, lanes: int) -> Order:
    def has_runs(span: Span) -> bool:
        size, stride = span[-1]
        is_alone = size == length_of(span)
        return (stride == 1 or size == 1) and (is_alone or size % lanes == 0)

    if has_runs(columns) and not (columns[-1][0] == 1 and has_runs(rows)):
        return "rows"
    return "columns" if has_runs(rows) else "neither"


class OffsetArguments(Record):
    table: Integers
    span: Integers
    first: Value
    count: Value


@functools.cache
def offsets_source() -> str:
    """Lists in `table` the offsets of `count` positions of `span`, from `first` on."""
    code = Routine()
    args = OffsetArguments(code, INT64)
    table, span, first, count = args.table, args.span, args.first, args.count
    words = [(span + i).load() for i in range(2 * AXES_PER_SPAN)]
    (_, outermost), *middle, (inner_size, inner) = zip(words[::2], words[1::2], strict=True)
    ramp, done = code.vector(range(TABLE_SLACK), INT64) * inner, Cell(code.value(0, INT64))
    with code.repeat(lambda: done.value < count):
        position = first + done.value
        run, skipped = position // inner_size, position % inner_size
        start = skipped * inner
        for size, stride in reversed(middle):
            start, run = start + run % size * stride, run // size
        start += run * outermost
        length = (inner_size - skipped).at_most(count - done.value)
        with code.loop(0, length, TABLE_SLACK) as i:
            (table + (done.value + i)).store(ramp + (start + i * inner))
        done.value += length
    code.give_back(count)
    return str(code)


def fill(offsets: Value, table: Pointer, span: Pointer, first: Value, count: Value) -> None:
    """Call the routine of `offsets_source`, whose address is `offsets`."""
    code = offsets.code
    assert isinstance(code, WithScratch)
    code.invoke(offsets, OffsetArguments, table=table, span=span, first=first, count=count)


class PackArguments(Record):
    out: Pointer
    row_stride: Value
    strip_stride: Value
    matrix: Pointer
    rows: Integers
    height: Value
    columns: Integers
    width: Value


@functools.cache
def pack_source(target: Target, dtype: DType, order: Order) -> str:
    """Copies `matrix` to `out`.

    It is cut into strips of columns. The last vector is filled up with zeros or repeats, and there
    must be room for a whole number of vectors of rows. Gives 1 if all the elements are finite.
    """
    return _Packer(target, dtype).render(order)


class _Packer(PackArguments):
    def __init__(self, target: Target, dtype: DType) -> None:
        self.code = code = Routine()
        self.lanes = target.lanes(dtype)
        self.strip = strip_vectors(target) * self.lanes
        super().__init__(code, dtype)
        self.padded_width = (self.width + self.lanes - 1) & -self.lanes
        # x - x has no bits set, unless x is infinite or NaN.
        self.faults = Cell(code.value(0, INT64, target.lanes(INT64)))

    def render(self, order: Order) -> str:
        {"rows": self.by_rows, "columns": self.by_columns, "neither": self.one_by_one}[order]()
        self.code.give_back(self.faults.value.folded(operator.or_).equals(0).resized(INT64))
        return str(self.code)

    def by_rows(self) -> None:
        code, whole = self.code, self.width & -self.strip
        with code.loop(0, self.height) as row:
            source = self.matrix + (self.rows + row).load()
            with code.loop(0, whole, self.strip) as start:
                out = self.place(start) + row * self.row_stride
                for at in range(0, self.strip, self.lanes):
                    self.store(
                        out + at, (source + (self.columns + start + at).load()).load(self.lanes)
                    )
        with code.loop(whole, self.padded_width, self.lanes) as start:
            column, mask = self.column(start), code.first_lanes(self.width - start, self.lanes)
            with code.loop(0, self.height) as row:
                vector = (column + (self.rows + row).load()).load(self.lanes, mask)
                self.store(self.place(start) + row * self.row_stride, vector)

    def by_columns(self) -> None:
        code, lanes = self.code, self.lanes
        with code.loop(0, self.padded_width, lanes) as start:
            out, columns = self.place(start), [self.column(start + j) for j in range(lanes)]
            with code.loop(0, self.height, lanes) as row:
                offset, mask = (self.rows + row).load(), code.first_lanes(self.height - row, lanes)
                square = [(column + offset).load(lanes, mask) for column in columns]
                for i, vector in enumerate(transposed(square)):
                    self.store(out + (row + i) * self.row_stride, vector)

    def one_by_one(self) -> None:
        code = self.code
        with code.loop(0, self.padded_width, self.lanes) as start:
            out, columns = self.place(start), [self.column(start + j) for j in range(self.lanes)]
            with code.loop(0, self.height) as row:
                offset = (self.rows + row).load()
                vector = code.joined([(column + offset).load() for column in columns])
                self.store(out + row * self.row_stride, vector)

    def column(self, number: Value) -> Pointer:
        return self.matrix + (self.columns + (self.width - 1).at_most(number)).load()

    def place(self, column: Value) -> Pointer:
        strips = column >> (self.strip.bit_length() - 1)
        return self.out + (strips * self.strip_stride + (column & self.strip - 1))

    def store(self, place: Pointer, vector: Value) -> None:
        place.store(vector)
        self.faults.value |= (vector - vector).bits_as(INT64, self.faults.value.lanes)


def transposed(square: list[Value]) -> list[Value]:
    """The columns of the matrix with these rows.

    All but the last rounds stay within 16-byte parts of a vector, where shuffles are cheapest.
    """
    count = len(square)
    part = min(16 // square[0].dtype.itemsize, count)
    for unit, reach in [(1, part)] * (part.bit_length() - 1):
        square = [
            v for i in range(0, count, part) for v in _zipped(square[i : i + part], unit, reach)
        ]
    for _ in range((count // part).bit_length() - 1):
        lines = [_zipped(square[i::part], part, count) for i in range(part)]
        square = [line[j] for j in range(count // part) for line in lines]
    return square


def _zipped(vectors: list[Value], unit: int, reach: int) -> list[Value]:
    """The first half interleaved with the second, `unit` lanes at a time, in each `reach` lanes."""
    count, half = vectors[0].lanes, len(vectors) // 2

    def picks(upper: int) -> list[int]:
        starts = (
            at + side * count
            for base in range(upper * reach // 2, count, reach)
            for at in range(base, base + reach // 2, unit)
            for side in (0, 1)
        )
        return [start + lane for start in starts for lane in range(unit)]

    pairs = zip(vectors[:half], vectors[half:], strict=True)
    return [a.shuffled(picks(upper), b) for a, b in pairs for upper in (0, 1)]
