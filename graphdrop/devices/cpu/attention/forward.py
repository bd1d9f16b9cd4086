"""Attention's forward kernel, with an online softmax. An item is some queries of one head.

Each query keeps its largest score so far, and two sums of exp(score - largest): plain, and times
the values. When a block brings a larger score, both sums shrink to match.
"""

from __future__ import annotations

import functools
import math
import operator

from graphdrop.compiler.steps import Opaque
from graphdrop.devices.cpu.attention.heads import Form, Heads, Job, Tile, whole_groups
from graphdrop.devices.cpu.attention.routines import BLOCK_KEYS, GROUP_ROWS
from graphdrop.devices.cpu.calling import Call
from graphdrop.devices.cpu.emit import Cell, Value
from graphdrop.devices.cpu.series import decay
from graphdrop.devices.cpu.target import Target
from graphdrop.ir.sizes import Sizes
from graphdrop.ops.attention import EMPTY_ROWS, NAN_ROWS

# Each item packs all the keys, which costs little beside so many queries.
_MOST_QUERIES = 8 * GROUP_ROWS
_ITEMS_PER_THREAD = 4


def forward_call(step: Opaque, target: Target, threads: int, sizes: Sizes) -> Call:
    job = Job(step, ("q k v", "y normalizers"), target, sizes)
    wanted = (threads > 1) * threads * _ITEMS_PER_THREAD // max(job.heads, 1)
    per_part = whole_groups(job.queries, max(wanted, -(-job.queries // _MOST_QUERIES), 1))
    parts = -(-job.queries // per_part)
    source, work = _source(job.form, step.attrs["zeroed"]), job.work(products=2)
    return Call(
        source, job.arguments(parts, per_part), job.heads * parts, work // max(parts, 1) + 1
    )


@functools.cache
def _source(form: Form, zeroed: str) -> str:
    return str(_Forward(form, zeroed).code)


class _Forward(Heads):
    def __init__(self, form: Form, zeroed: str) -> None:
        super().__init__(form)
        self.zeroed, code, block = zeroed, self.code, BLOCK_KEYS
        depth, value_depth = form.depth, form.value_depth
        self.q, self.sums = (self.matrix(_MOST_QUERIES, n) for n in (depth, value_depth))
        self.k, self.v = self.matrix(depth, block), self.matrix(block, value_depth)
        self.scores = self.matrix(GROUP_ROWS, block)
        # A query's total is a vector until the end, so that its lanes are added only once.
        self.totals = self.matrix(_MOST_QUERIES, self.lanes)
        self.peaks, self.new_peaks, self.shrinkage = (
            code.scratch(form.dtype, _MOST_QUERIES + self.lanes) for _ in range(3)
        )
        for part in self.items():
            q, k, v = (self.operands[name] for name in "qkv")
            first = part * self.queries_per_part
            count = (self.queries - first).at_most(self.queries_per_part)
            is_finite = self.copy(self.q, q.from_row(first), count, depth)
            self.clear(self.sums, count, value_depth)
            self.clear(self.totals, count, self.lanes)
            with code.loop(0, count, self.lanes) as row:
                (self.peaks + row).store(self.constant(-math.inf))
            for key, columns in self.spans(0, self.keys, block):
                may_skip = is_finite & self.copy(self.k, k.from_row(key).transposed, depth, columns)
                may_skip &= self.copy(self.v, v.from_row(key), columns, value_depth)
                for row, rows in self.spans(0, count, GROUP_ROWS):
                    tile = self.visible(Tile(first + row, rows, key, columns), may_skip)
                    with code.when(tile.columns > 0):
                        self.add_tile(tile, row)
            with code.loop(0, count) as row:
                self.finish(first + row, row)

    def add_tile(self, tile: Tile, first: Value) -> None:
        form, code, lanes = self.form, self.code, self.lanes
        q, sums = self.q.from_row(first), self.sums.from_row(first)
        self.multiply(self.scores, q, self.k, tile.rows, form.depth, tile.columns)
        with code.loop(0, tile.rows) as row:
            self.find_peak(tile, row)
        with code.loop(0, tile.rows, lanes) as row:
            old = (self.peaks + (first + row)).load(lanes)
            new = old.at_least((self.new_peaks + row).load(lanes))
            (self.peaks + (first + row)).store(new)
            (self.new_peaks + row).store(_or_zero(new))
            (self.shrinkage + row).store(self.unless_nan(decay(old - _or_zero(new))))
        self.draw(tile)
        with code.loop(0, tile.rows) as row:
            shrinkage, total = (self.shrinkage + row).load(), self.totals.at(first + row)
            total.store(total.load(lanes) * shrinkage + self.exponentiate(tile, row))
            with code.when(tile.key > 0), code.loop(0, form.value_depth, lanes) as column:
                sums.at(row, column).store(sums.at(row, column).load(lanes) * shrinkage)
        sizes = tile.rows, tile.columns, form.value_depth
        self.multiply(sums, self.scores, self.v, *sizes, accumulates=True)

    def find_peak(self, tile: Tile, row: Value) -> None:
        """Turn a row of products into scores. The peak may miss a NaN, but the total will not."""
        peak = Cell(self.constant(-math.inf))
        for column, inside in self.code.vectors(0, tile.columns, self.lanes):
            place = self.scores.at(row, column)
            scores = self.masked(
                place.load(self.lanes), tile.query + row, tile.key + column, inside
            )
            place.store(scores)
            peak.value = peak.value.at_least(scores)
        (self.new_peaks + row).store(peak.value.folded(Value.at_least))

    def exponentiate(self, tile: Tile, row: Value) -> Value:
        """Turn a row of scores into weights, and give their sums from before the dropout."""
        peak, total = (self.new_peaks + row).load(), Cell(self.constant(0))
        first_bit = self.first_bit(tile, row)
        with self.code.loop(0, tile.columns, self.lanes) as column:
            place = self.scores.at(row, column)
            weights = decay(place.load(self.lanes) - peak)
            total.value += weights
            place.store(self.dropped(self.unless_nan(weights), first_bit + column))
        return total.value

    def unless_nan(self, x: Value) -> Value:
        """A row that is to be zeroed keeps its sums free of NaNs, but for those of the values."""
        return (x > 0).select(x, 0) if self.zeroed == NAN_ROWS else x

    def finish(self, query: Value, row: Value) -> None:
        total = self.totals.at(row).load(self.lanes).folded(operator.add)
        one = self.code.value(1, self.dtype)
        share = one / (total.at_least(0.5) if self.zeroed == EMPTY_ROWS else total)
        share = (share < math.inf).select(share, 0) if self.zeroed == NAN_ROWS else share
        normalizers = self.operands["normalizers"]
        normalizers.at(query, 0).store(_or_zero((self.peaks + row).load()))
        normalizers.at(query, 1).store(share)
        factor = (self.keys > 0).select(share * self.gain, 0)
        for column, inside in self.along(self.form.value_depth):
            result = self.sums.at(row, column).load(self.lanes) * factor
            (self.operands["y"].at(query) + column).store(result, inside)


def _or_zero(peak: Value) -> Value:
    """What to take off the scores. From -inf, taking -inf would leave NaN."""
    return peak.equals(-math.inf).select(0, peak)
