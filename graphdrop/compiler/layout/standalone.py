"""The other steps that do not fuse: guards, masks and top-k."""

from __future__ import annotations

from typing import Any

from graphdrop import ops
from graphdrop.base.philox import DRAWS_PER_BLOCK, STEP_BITS
from graphdrop.compiler.layout.builder import RULES, Layout
from graphdrop.compiler.layout.folds import reduced
from graphdrop.compiler.steps import Guard, Mask, TopK
from graphdrop.compiler.views import BIT_GROUP, Buffer, View, laid_out
from graphdrop.ir.op import Op
from graphdrop.ir.sizes import Dim, Shape, ceil_divide, product
from graphdrop.ir.types import INT64


@RULES.of(ops.guard)
def _guard(layout: Layout, op: Op, x: View, is_valid: View, **_: Any) -> View:
    every = reduced(layout, ops.reduce_min, is_valid, range(len(is_valid.shape)))
    layout.work.append(Guard(layout.scalar(every), (layout.origin,)))
    return x


@RULES.of(ops.keep_mask)
def _keep_mask(layout: Layout, op: Op, rate: View, key: View, position: View, **attrs: Any) -> View:
    return _random_draws(layout, op, key, position, rate=layout.scalar(rate), **attrs)


@RULES.of(ops.random_draws)
def _random_draws(
    layout: Layout,
    op: Op,
    key: View,
    position: View,
    shape: Shape,
    stream: int,
    offset: Dim,
    rate: Buffer | None = None,
) -> View:
    (y,) = op.outputs
    rows = y.shape[: y.ndim - len(shape)]
    runs = product(rows)
    counter = [
        layout.scalar(x) if runs == 1 else layout.copy(x.broadcast(rows)).buffer
        for x in (key, position)
    ]
    first, skipped = offset // DRAWS_PER_BLOCK, offset % DRAWS_PER_BLOCK
    size = ceil_divide(product(shape) + skipped, BIT_GROUP) * BIT_GROUP
    out = Buffer("temporary", y.dtype, runs * size, is_packed=rate is not None)
    layout.work.append(
        Mask(rate, counter[0], counter[1], stream << STEP_BITS, first, out, (layout.origin,), runs)
    )
    row = View.of(out, shape, skipped)
    return row.with_axes([(n, step * size) for n, step in View.of(out, rows).axes] + row.axes)


@RULES.of(ops.arg_topk)
def _arg_topk(layout: Layout, op: Op, x: View, k: Dim, axis: int, largest: bool) -> View:
    (y,) = op.outputs
    axis %= y.ndim
    order = [*range(axis), *range(axis + 1, y.ndim), axis]
    x = x.transposed(order)
    x = layout.in_memory(x) if x.is_contiguous and x.offset == 0 else layout.copy(x)
    out = Buffer("temporary", INT64, product(y.shape))
    rows, length = product(x.shape[:-1]), x.shape[-1]
    layout.work.append(TopK(x.buffer, out, rows, length, k, largest, (layout.origin,)))
    return laid_out(out, y.shape, order)
