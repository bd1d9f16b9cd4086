"""`put` without atomics: a stable sort by index, and then a segmented reduction in levels.

A thread folds CHUNK sorted entries of one column. A run of equal indices inside its chunk is
complete, and is stored. The first and last runs may go on in other chunks, so their totals are
the entries of the next level, until one chunk holds all:

    indices  [0 0 1 2 | 2 2 2 2 | 2 3 4 4]    stores 1 and 3
    carried  [0     2 | 2     2 | 2     4]    a chunk with one run carries an identity too

So the order of the terms depends on the indices alone, and each result is rounded once.
"""

from __future__ import annotations

import functools

from graphdrop import ops
from graphdrop.compiler.steps import Opaque, TopK
from graphdrop.compiler.views import Buffer, View
from graphdrop.devices.cuda import scalars
from graphdrop.devices.cuda.calling import Call, Code, Writer
from graphdrop.devices.cuda.copies import copying, filling, scratch
from graphdrop.devices.cuda.fused import FusedKernel
from graphdrop.devices.cuda.topk import topk_calls
from graphdrop.ir.primitive import Primitive
from graphdrop.ir.sizes import Shape, Sizes, product
from graphdrop.ir.types import FLOAT32, FLOAT64, INT64, DType
from graphdrop.ops.primitives.indexed import COMBINERS
from graphdrop.ops.primitives.reductions import identity_of

CHUNK = 32
_INTEGERS = ("count", "rows", "columns", "after", "length", "start", "outer", "along", "inner")


class Scatter:
    """A `put` that was taken whole. Its operands are seen as [before, count, after]."""

    def __init__(self, step: Opaque) -> None:
        (x, index), (out,) = step.inputs, step.outputs
        start, end = step.attrs["axis"], step.attrs["axis"] + step.attrs["span"]
        spans = x.shape[:start], x.shape[start:end], x.shape[end:]
        before, count, after = map(product, spans)
        self._combiner = COMBINERS[step.attrs["reduction"]]
        self._first: list[FusedKernel] = []
        self._terms = x.reshaped((before, count, after)) or self._copied(x, (before, count, after))
        # Each column has its own indices, or else all share one row of them.
        is_shared = product(index.shape) == count
        self._rows = 1 if is_shared else before * after
        if not is_shared:
            order = [*range(start), *range(end, len(x.shape)), *range(start, end)]
            index = index.broadcast(x.shape).transposed(order)
        keys = index if index.is_contiguous and index.offset == 0 else self._copied(index, ())
        order_of_keys = scratch(INT64, (self._rows, count)).buffer
        self._sort = TopK(keys.buffer, order_of_keys, self._rows, count, count, False, ())
        table = out if out.is_contiguous else scratch(out.buffer.dtype, out.shape)
        self._table, self._length = table.buffer, step.attrs["length"]
        self._first.append(filling(table, identity_of(self._combiner, out.buffer.dtype)))
        self._last = [] if table is out else [copying(out, table)]

    def _copied(self, view: View, shape: Shape) -> View:
        copy = scratch(view.buffer.dtype, view.shape)
        self._first.append(copying(copy, view))
        return View.of(copy.buffer, shape)

    def calls(self, sizes: Sizes) -> list[Call]:
        first, last = ([c for k in ks for c in k.calls(sizes)] for ks in (self._first, self._last))
        return [*first, *topk_calls(self._sort, sizes), *self._levels(sizes), *last]

    def _levels(self, sizes: Sizes) -> list[Call]:
        before, count, after = sizes.of(self._terms.shape)
        rows, columns, dtype = sizes[self._rows], before * after, self._table.dtype
        wide = FLOAT64 if (self._combiner, dtype) == (ops.add, FLOAT32) else dtype
        terms, keys, order = self._terms.buffer, self._sort.x, [self._sort.out]
        place = sizes.of((self._terms.offset, *self._terms.strides))
        calls: list[Call] = []
        while True:
            chunks = -(-count // CHUNK)
            totals = Buffer("temporary", wide, 2 * chunks * columns)
            their_keys = Buffer("temporary", keys.dtype, rows * 2 * chunks)
            code = _segmented_fold_code(
                self._combiner, terms.dtype, keys.dtype, wide, dtype, bool(order)
            )
            buffers = [terms, keys, totals, their_keys, self._table, *order]
            integers = [count, rows, columns, after, sizes[self._length], *place]
            calls.append(Call(code, buffers, integers, chunks * columns))
            if chunks <= 1:
                return calls
            terms, keys, order, count = totals, their_keys, [], 2 * chunks
            place = 0, after, columns, 1


@functools.cache
def _segmented_fold_code(
    combiner: Primitive, term: DType, key: DType, wide: DType, result: DType, has_order: bool
) -> Code:
    code, name = Writer(), scalars.type_name
    identity = scalars.literal(identity_of(combiner, wide), wide)
    code.line(f"const i64 chunks = (count + {CHUNK - 1}) / {CHUNK};")
    with code.block("EACH_JOB(job, threadIdx.x, chunks * columns, BLOCK)"):
        code.line("const i64 column = job % columns, chunk = job / columns, row = column % rows;")
        code.line("const i64 above = column / after, beside = column % after;")
        code.line(f"const i64 first = chunk * {CHUNK}, end = min(first + {CHUNK}, count);")
        code.line(
            f"auto at = [&](i64 i) {{ return {'order[row * count + i]' if has_order else 'i'}; }};"
        )
        with code.block(f"auto carry = [&](i64 slot, i64 key, {name(wide)} total)", ";"):
            code.line("totals[slot * columns + column] = total;")
            code.line("if (column == row) their_keys[row * 2 * chunks + slot] = key;")
        with code.block("for (i64 i = first; i < end;)"):
            code.line("const i64 key = keys[row * count + at(i)], head = i;")
            code.line(f"{name(wide)} total = {identity};")
            with code.block("for (; i < end && keys[row * count + at(i)] == key; ++i)"):
                element = "terms[start + above * outer + at(i) * along + beside * inner]"
                code.line(f"const {name(wide)} term = {scalars.cast(element, term, wide)};")
                code.line(f"total = {scalars.apply(combiner, wide, 'total', 'term')};")
            with code.block("if (chunks == 1 || (head != first && i != end))"):
                rounded = scalars.cast("total", wide, result)
                code.line(f"table[(above * length + key) * after + beside] = {rounded};")
                code.line("continue;")
            code.line("if (head == first) carry(2 * chunk, key, total);")
            code.line(
                f"if (i == end) carry(2 * chunk + 1, key, head == first ? {identity} : total);"
            )
    pointers = [f"const {name(term)}* terms", f"const {name(key)}* keys", f"{name(wide)}* totals"]
    pointers += [f"{name(key)}* their_keys", f"{name(result)}* table"]
    pointers += ["const i64* order"] * has_order
    return code.finish("scatter", [*pointers, *(f"i64 {each}" for each in _INTEGERS)])
