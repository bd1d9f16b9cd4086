"""What the two attention kernels share: their arguments, a group's scores, and its mask."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Mapping
from typing import Annotated, NamedTuple

import numpy as np

from graphdrop.base.philox import DRAWS_PER_BLOCK, STEP_BITS
from graphdrop.compiler.steps import Opaque
from graphdrop.compiler.views import aligned
from graphdrop.devices.cpu.attention import routines
from graphdrop.devices.cpu.attention.routines import GROUP_ROWS
from graphdrop.devices.cpu.calling import Argument, KernelFunction, Record
from graphdrop.devices.cpu.emit import UINT8, UINT32, UINT64, Cell, Pointer, Value
from graphdrop.devices.cpu.scalars import cast
from graphdrop.devices.cpu.target import Target
from graphdrop.ir.sizes import Sizes
from graphdrop.ir.types import BOOL, FLOAT64, INT64, DType
from graphdrop.ops.random import UPSCALE

_PER_SCORE = ("bias", "mask", "fill")
_OTHER_DTYPES = {"mask": UINT8, "rate": FLOAT64, "key": UINT64, "position": INT64}


class Form(NamedTuple):
    """All that a kernel's code depends on."""

    target: Target
    dtype: DType
    operands: tuple[str, ...]
    stack_axes: int
    depth: int
    value_depth: int
    # The stride of the bias, the mask and the fill along the keys: 0, 1, or None for any other.
    along_keys: tuple[int | None, ...]
    causal: bool
    is_test: bool
    upscales: bool

    @property
    def lanes(self) -> int:
        return self.target.lanes(self.dtype)


class _Arguments(Record):
    packer: Value
    multiplier: Value
    drawer: Value
    queries: Value
    keys: Value
    scale_bits: Value
    stream: Value
    offset: Value
    heads_per_run: Value
    # Each head is so many items, of which each takes so many queries.
    parts: Value
    queries_per_part: Value
    stack: Annotated[Pointer, 0]


class Job:
    """A step with its sizes filled in. `names` are those of its inputs and outputs, but `given`."""

    def __init__(self, step: Opaque, names: tuple[str, str], target: Target, sizes: Sizes) -> None:
        attrs = step.attrs
        every = (*names[0].split(), *attrs["given"], *names[1].split())
        views = dict(zip(every, step.inputs + step.outputs, strict=True))
        *stack, self.queries, value_depth = sizes.of(views["y"].shape)
        self.keys, depth = sizes.of(views["k"].shape[-2:])
        self.heads, self._stack = math.prod(stack), stack
        self._attrs, self._sizes, self._views = attrs, sizes, views
        along_keys = [self._strides(name)[-1] if name in views else 0 for name in _PER_SCORE]
        self.form = Form(
            target,
            views["y"].buffer.dtype,
            every,
            len(stack),
            depth,
            value_depth,
            tuple(stride if stride in (0, 1) else None for stride in along_keys),
            attrs["causal"],
            attrs["is_test"],
            attrs["dropout_implementation"] == UPSCALE,
        )

    def work(self, products: float) -> int:
        """For one head, with so many products of the size of q @ k.T and that of its exp."""
        form = self.form
        per_score = products * (form.depth + form.value_depth) / 2 + 32
        return int(max(self.queries, 8) * self.keys * per_score / form.lanes / 4) + 1

    def arguments(self, parts: int, queries_per_part: int) -> list[Argument]:
        form, sizes, views = self.form, self._sizes, self._views
        draws = "rate" in views and not form.is_test
        has_runs = draws and views["position"].shape
        packed = _Arguments.pack(
            packer=routines.pack_source(form.target, form.dtype),
            multiplier=routines.product_source(form.target, form.dtype),
            drawer=routines.draw_source(form.target) if draws else 0,
            queries=self.queries,
            keys=self.keys,
            scale_bits=int(np.float64(self._attrs["scale"]).view(INT64)),
            stream=self._attrs["stream"] << STEP_BITS,
            offset=sizes[self._attrs["offset"]],
            heads_per_run=math.prod(self._stack[1:]) if has_runs else self.heads,
            parts=parts,
            queries_per_part=queries_per_part,
            stack=self._stack,
        )
        for name, view in views.items():
            packed += [view.buffer, sizes[view.offset], *self._strides(name)]
        return packed

    def _strides(self, name: str) -> tuple[int, ...]:
        view, rank = self._views[name], len(self._stack) + 2
        if name == "position":  # Its one axis, if it has any, is the first of the stack.
            return self._sizes.of((*view.strides, *[0] * rank)[:rank])
        return self._sizes.of(aligned(view.strides, rank))


class Matrix(NamedTuple):
    start: Pointer
    row_stride: Value | int
    column_stride: Value | int = 1

    def at(self, row: Value | int, column: Value | int = 0) -> Pointer:
        return self.start + (row * self.row_stride + column * self.column_stride)

    def from_row(self, row: Value) -> Matrix:
        return self._replace(start=self.at(row))

    @property
    def transposed(self) -> Matrix:
        return Matrix(self.start, self.column_stride, self.row_stride)


class Tile(NamedTuple):
    """A group of queries against a block of keys."""

    query: Value
    rows: Value
    key: Value
    columns: Value


class Heads(_Arguments):
    """A kernel under construction. Within `items`, `operands` are those of one head."""

    def __init__(self, form: Form) -> None:
        self.form, self.lanes, self.dtype = form, form.lanes, form.dtype
        self.code = code = KernelFunction()
        super().__init__(code, form.dtype)
        self._sizes = code.next_integers(form.stack_axes)
        self._stacks = {
            name: (
                code.next_buffer(_OTHER_DTYPES.get(name, form.dtype)) + code.next_integer(),
                code.next_integers(form.stack_axes + 2),
            )
            for name in form.operands
        }
        self.scale = cast(self.scale_bits.bits_as(FLOAT64), form.dtype, form.target)
        self.draws = "rate" in form.operands and not form.is_test
        self.gain = self._gain()
        self._bits = code.scratch(UINT8, routines.MOST_DRAWN)
        self.operands: Mapping[str, Matrix] = {}

    def items(self) -> Iterator[Value]:
        """The body of the loop over the items. Gives which part of its head the item is."""
        with self.code.loop(self.code.begin, self.code.end) as item:
            self._head = rest = item // self.parts
            places = list[Value]()
            for size in reversed(self._sizes):
                places.insert(0, rest % size)
                rest //= size
            self.operands = {
                name: Matrix(start + sum(map(operator.mul, places, strides)), *strides[-2:])
                for name, (start, strides) in self._stacks.items()
            }
            yield item % self.parts

    def spans(self, start: Value | int, stop: Value, step: int) -> Iterator[tuple[Value, Value]]:
        """The body of a loop, with each stretch's start and length."""
        with self.code.loop(start, stop, step) as first:
            yield first, (stop - first).at_most(step)

    # Matrices in scratch memory.

    def matrix(self, rows: int, columns: int) -> Matrix:
        """The spare vector keeps long rows out of each other's cache sets."""
        vectors = -(-columns // self.lanes)
        stride = (vectors + (vectors % 8 == 0)) * self.lanes
        return Matrix(self.code.scratch(self.dtype, (rows + self.lanes) * stride), stride)

    def copy(self, out: Matrix, x: Matrix, rows: Value | int, columns: Value | int) -> Value:
        """Copy `x`, and say if it is finite."""
        return self.code.invoke(
            self.packer,
            routines.Packing,
            out=out.start,
            out_stride=out.row_stride,
            source=x.start,
            row_stride=x.row_stride,
            column_stride=x.column_stride,
            rows=rows,
            columns=columns,
        ).differs(0)

    def multiply(
        self, out: Matrix, a: Matrix, b: Matrix, *sizes: Value | int, accumulates: bool = False
    ) -> None:
        """`sizes` are the rows, the depth and the columns."""
        self.code.invoke(
            self.multiplier,
            routines.Product,
            out=out.start,
            out_stride=out.row_stride,
            a=a.start,
            a_row_stride=a.row_stride,
            a_depth_stride=a.column_stride,
            b=b.start,
            b_stride=b.row_stride,
            **dict(zip(("rows", "depth", "columns"), sizes, strict=True)),
            accumulates=int(accumulates),
        )

    def along(self, length: int) -> Iterator[tuple[Value, Value | None]]:
        """A (column, mask) for each copy of the body of a loop along a row."""
        whole, part = length >= self.lanes, length % self.lanes > 0
        return self.code.vectors(0, self.code.value(length, INT64), self.lanes, whole, part)

    def clear(self, x: Matrix, rows: Value, columns: int) -> None:
        with self.code.loop(0, rows) as row, self.code.loop(0, columns, self.lanes) as column:
            x.at(row, column).store(self.constant(0))

    def constant(self, number: float) -> Value:
        return self.code.value(number, self.dtype, self.lanes)

    # Scores.

    def masked(self, products: Value, query: Value, key: Value, inside: Value | None) -> Value:
        """The scores for a vector of q @ k.T. They are -inf in the lanes that are not `inside`."""
        scores = products * self.scale
        if "bias" in self.operands:
            scores += self._per_score("bias", query, key, inside)
        if "mask" in self.operands:
            has_fill = "fill" in self.operands
            fill = self._per_score("fill", query, key, inside) if has_fill else -math.inf
            scores = self.shown(query, key, inside).select(scores, fill)
        if self.form.causal:
            is_past = self.code.first_lanes((query - key + 1).at_least(0), self.lanes)
            scores = is_past.select(scores, -math.inf)
        return inside.select(scores, -math.inf) if inside else scores

    def shown(self, query: Value, key: Value, inside: Value | None) -> Value:
        return self._per_score("mask", query, key, inside).differs(0)

    def _per_score(self, name: str, query: Value, key: Value, inside: Value | None) -> Value:
        matrix, stride = self.operands[name], self.form.along_keys[_PER_SCORE.index(name)]
        if stride == 0:
            return matrix.at(query).load().repeated(self.lanes)
        if stride == 1:
            return (matrix.at(query) + key).load(self.lanes, inside)
        keys = self.code.vector(range(self.lanes), INT64) + key
        return matrix.at(query, keys).load(mask=inside)

    def visible(self, tile: Tile, is_finite: Value) -> Tile:
        """The tile without the last keys, in whole vectors, that none of its queries sees.

        They are left out only if all `is_finite`, since 0 times infinity must stay NaN.
        """
        code, lanes = self.code, self.lanes
        seen = (tile.query + tile.rows - tile.key) if self.form.causal else tile.columns
        width = Cell((seen.at_least(0).at_most(tile.columns) + lanes - 1) & -lanes)
        if not {"bias", "mask"}.isdisjoint(self.operands):
            is_hidden = Cell(code.value(True, BOOL))
            with code.repeat(lambda: is_hidden.value & (width.value > 0)):
                column, row = width.value - lanes, Cell(tile.rows)
                inside = code.first_lanes(tile.columns - column, lanes)
                with code.repeat(lambda: is_hidden.value & (row.value > 0)):
                    row.value -= 1
                    place = tile.query + row.value, tile.key + column
                    is_seen = self.masked(self.constant(0), *place, inside).differs(-math.inf)
                    is_hidden.value = ~is_seen.folded(operator.or_)
                width.value = is_hidden.value.select(column, width.value)
        columns = is_finite.select(width.value.at_most(tile.columns), tile.columns)
        return tile._replace(columns=columns)

    # Dropout.

    def _gain(self) -> Value:
        """What dropout multiplies a kept weight by."""
        form = self.form
        if "rate" not in form.operands or form.is_test == form.upscales:
            return self.code.value(1, form.dtype)
        kept = 1 - self._stacks["rate"][0].load()
        gain = kept if form.is_test else (kept > 0).select(self.code.value(1, FLOAT64) / kept, 0)
        return cast(gain, form.dtype, form.target)

    def draw(self, tile: Tile) -> None:
        """Draw the tile's part of the mask that `dropout` gives the whole stack of weights."""
        if self.draws:
            self.code.invoke(
                self.drawer,
                routines.Drawing,
                bits=self._bits,
                rate=self.operands["rate"].start,
                key=self.operands["key"].start,
                position=self.operands["position"].start.load() + self.stream,
                first=self._element(tile, 0),
                row_stride=self.keys,
                rows=tile.rows,
                blocks_per_row=self._blocks_per_row(tile),
            )

    def first_bit(self, tile: Tile, row: Value) -> Value:
        """Where a row of the tile begins among the bits that were drawn."""
        skipped = self._element(tile, row) & DRAWS_PER_BLOCK - 1
        return row * self._blocks_per_row(tile) * DRAWS_PER_BLOCK + skipped

    def dropped(self, x: Value, bit: Value) -> Value:
        """`x` where the bits from `bit` on keep it, and 0 elsewhere. The gain is left out."""
        if not self.draws:
            return x
        word = (self._bits + (bit >> 3)).to(UINT32).load() >> (bit & 7).resized(UINT32)
        return word.bits_as(BOOL, 32).shuffled(range(self.lanes)).select(x, 0)

    def _element(self, tile: Tile, row: Value | int) -> Value:
        query = self._head % self.heads_per_run * self.queries + tile.query + row
        return self.offset + query * self.keys + tile.key

    def _blocks_per_row(self, tile: Tile) -> Value:
        last = DRAWS_PER_BLOCK - 1
        most_skipped = ((self.offset | self.keys) & last).equals(0).select(0, last)
        return (tile.columns + most_skipped + last) >> 3


def whole_groups(queries: int, parts: int) -> int:
    """How many queries each of so many parts takes."""
    return max(-(-queries // (parts * GROUP_ROWS)), 1) * GROUP_ROWS
