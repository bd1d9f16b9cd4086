"""Attention's backward kernel. It computes each tile's weights again, and draws the same mask.

An item is one head. Where those are too few for the threads, a head is cut twice: by keys for the
gradients of k and v, and by queries for that of q. That takes seven products in place of five,
and adds the same terms in the same order.
"""

from __future__ import annotations

import functools
import math
import operator

from graphdrop.compiler.steps import Opaque
from graphdrop.devices.cpu.attention.heads import Form, Heads, Job, Matrix, Tile, whole_groups
from graphdrop.devices.cpu.attention.routines import BLOCK_KEYS, GROUP_ROWS
from graphdrop.devices.cpu.calling import Call
from graphdrop.devices.cpu.emit import Cell, Value
from graphdrop.devices.cpu.series import decay
from graphdrop.devices.cpu.target import Target
from graphdrop.ir.sizes import Sizes
from graphdrop.ir.types import BOOL

# Beside the time of whole heads, for all the threads' work together.
_COST_OF_CUTTING = 1.5


def backward_call(step: Opaque, target: Target, threads: int, sizes: Sizes) -> Call:
    job = Job(step, ("g y normalizers q k v", "dq dk dv"), target, sizes)
    blocks, turns = -(-job.keys // BLOCK_KEYS), -(-job.heads // threads)
    parts, per_part = 1, job.queries
    if blocks > 1 and turns * threads > _COST_OF_CUTTING * job.heads:
        per_part = whole_groups(job.queries, blocks)
        parts = 2 * blocks
    source, work = _source(job.form, step.attrs["discards"]), job.work(products=5)
    return Call(source, job.arguments(parts, per_part), job.heads * parts, work // parts + 1)


@functools.cache
def _source(form: Form, discards: bool) -> str:
    return str(_Backward(form, discards).code)


class _Backward(Heads):
    def __init__(self, form: Form, discards: bool) -> None:
        super().__init__(form)
        self.discards, code, block = discards, self.code, BLOCK_KEYS
        depth, value_depth = form.depth, form.value_depth
        self.q, self.dq = (self.matrix(GROUP_ROWS, depth) for _ in range(2))
        self.g, self.y = (self.matrix(GROUP_ROWS, value_depth) for _ in range(2))
        self.k, self.dk, self.dv = (self.matrix(block, n) for n in (depth, depth, value_depth))
        self.k_by_depth, self.v_by_depth = (self.matrix(n, block) for n in (depth, value_depth))
        self.weights, self.d_scores = (self.matrix(GROUP_ROWS, block) for _ in range(2))
        self.means, self.is_used = (code.scratch(dtype, GROUP_ROWS) for dtype in (self.dtype, BOOL))
        for part in self.items():
            is_whole, is_by_keys, number = self.parts.equals(1), (part & 1).equals(0), part >> 1
            self.for_keys, self.for_queries = is_by_keys, is_whole | ~is_by_keys
            first_key = self.for_queries.select(0, number * block)
            last_key = self.for_queries.select(self.keys, self.keys.at_most(first_key + block))
            first = self.for_keys.select(0, number * self.queries_per_part)
            last = self.for_keys.select(self.queries, first + self.queries_per_part)
            last = last.at_most(self.queries)
            with code.when(self.for_queries), code.loop(first, last) as query:
                for column, inside in self.along(depth):
                    (self.operands["dq"].at(query) + column).store(self.constant(0), inside)
            for key, columns in self.spans(first_key, last_key, block):
                self.add_block(key, columns, first, last)

    def add_block(self, key: Value, columns: Value, first: Value, last: Value) -> None:
        code, depth, value_depth = self.code, self.form.depth, self.form.value_depth
        k, v = (self.operands[name].from_row(key) for name in "kv")
        self.copy(self.k_by_depth, k.transposed, depth, columns)
        is_finite = self.pack_kept(self.k, k, columns, depth)
        is_finite &= self.pack_kept(self.v_by_depth, v.transposed, value_depth, columns)
        self.clear(self.dk, columns, depth)
        self.clear(self.dv, columns, value_depth)
        for query, rows in self.spans(first, last, GROUP_ROWS):
            tile = Tile(query, rows, key, columns)
            tile = self.visible(tile, is_finite & self.pack_group(tile))
            with code.when(tile.columns > 0):
                self.add_tile(tile)
        with code.when(self.for_keys):
            self.unpack("dk", key, self.dk, columns, depth)
            self.unpack("dv", key, self.dv, columns, value_depth)

    def pack_group(self, tile: Tile) -> Value:
        """Pack the queries' side, sum each row of g * y, and say if all of it is finite."""
        form, code, lanes = self.form, self.code, self.lanes
        q, g, y = (self.operands[name].from_row(tile.query) for name in "qgy")
        is_finite = Cell(self.copy(self.q, q, tile.rows, form.depth))
        self.q_is_finite = is_finite.value
        self.copy(self.g, g, tile.rows, form.value_depth)
        self.copy(self.y, y, tile.rows, form.value_depth)
        with code.loop(0, tile.rows) as row:
            total, is_used = Cell(self.constant(0)), Cell(code.value(False, BOOL, lanes))
            with code.loop(0, form.value_depth, lanes) as column:
                cotangent, result = (x.at(row, column).load(lanes) for x in (self.g, self.y))
                total.value += cotangent.differs(0).select(cotangent * result, 0)
                is_used.value |= cotangent.differs(0)
            mean = total.value.folded(operator.add)
            (self.means + row).store(mean)
            (self.is_used + row).store(is_used.value.folded(operator.or_))
            share = self.operands["normalizers"].at(tile.query + row, 1).load()
            is_finite.value &= (mean + share).intrinsic("fabs") < math.inf
        return is_finite.value

    def add_tile(self, tile: Tile) -> None:
        code, depth, value_depth = self.code, self.form.depth, self.form.value_depth
        rows, columns = tile.rows, tile.columns
        self.multiply(self.weights, self.q, self.k_by_depth, rows, depth, columns)
        self.multiply(self.d_scores, self.g, self.v_by_depth, rows, value_depth, columns)
        self.draw(tile)
        with code.loop(0, rows) as row:
            self.differentiate(tile, row)
        with code.when(self.for_queries):
            self.multiply(self.dq, self.d_scores, self.k, rows, columns, depth)
            self.unpack("dq", tile.query, self.dq, rows, depth, accumulates=True)
        with code.when(self.for_keys):
            self.keep_finite(self.q, rows, depth, self.q_is_finite)
            for out, a, b, width in (
                (self.dk, self.d_scores, self.q, depth),
                (self.dv, self.weights, self.g, value_depth),
            ):
                self.multiply(out, a.transposed, b, columns, rows, width, accumulates=True)

    def differentiate(self, tile: Tile, row: Value) -> None:
        """Turn a row of q @ k.T into dropped weights, and one of g @ v.T into `d_scores`."""
        query, lanes, first_bit = tile.query + row, self.lanes, self.first_bit(tile, row)
        peak, share = (self.operands["normalizers"].at(query, i).load() for i in (0, 1))
        mean, is_used = (self.means + row).load(), (self.is_used + row).load()
        has_weights = share.differs(0) & is_used if self.discards else share.differs(0)
        has_weights, is_used = has_weights.repeated(lanes), is_used.repeated(lanes)
        for column, inside in self.code.vectors(0, tile.columns, lanes):
            key, bit = tile.key + column, first_bit + column
            products, d_weights = self.weights.at(row, column), self.d_scores.at(row, column)
            scores = self.masked(products.load(lanes), query, key, inside)
            weights = has_weights.select(decay(scores - peak) * share, 0)
            products.store(self.dropped(weights * self.gain, bit))
            excess = self.dropped(d_weights.load(lanes) * self.gain, bit) - mean
            d_scores = (weights if self.discards else is_used.select(weights, 0)) * excess
            if "mask" in self.operands:
                d_scores = self.shown(query, key, inside).select(d_scores, 0)
            d_weights.store(d_scores * self.scale)

    def pack_kept(self, out: Matrix, x: Matrix, rows: Value | int, columns: Value | int) -> Value:
        is_finite = self.copy(out, x, rows, columns)
        self.keep_finite(out, rows, columns, is_finite)
        return is_finite

    def keep_finite(
        self, x: Matrix, rows: Value | int, columns: Value | int, is_finite: Value
    ) -> None:
        """If rows may be discarded, put 0 for each inf or NaN."""
        code = self.code
        if self.discards:
            with (
                code.when(~is_finite, likely=False),
                code.loop(0, rows) as row,
                code.loop(0, columns, self.lanes) as column,
            ):
                vector = x.at(row, column).load(self.lanes)
                x.at(row, column).store((vector.intrinsic("fabs") < math.inf).select(vector, 0))

    def unpack(
        self, name: str, first: Value, x: Matrix, rows: Value, width: int, accumulates: bool = False
    ) -> None:
        with self.code.loop(0, rows) as row:
            for column, inside in self.along(width):
                place = self.operands[name].at(first + row) + column
                vector = x.at(row, column).load(self.lanes)
                place.store(
                    vector + place.load(self.lanes, inside) if accumulates else vector, inside
                )
