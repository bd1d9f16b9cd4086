"""Values that take no work, and those that are written through views of their buffer."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from graphdrop import ops
from graphdrop.compiler.layout.builder import RULES, Layout, cut, literal, temporary
from graphdrop.compiler.views import Buffer, View, laid_out, order_for_reshape
from graphdrop.ir.op import Op
from graphdrop.ir.primitive import Kind
from graphdrop.ir.sizes import Dim, Shape, Size, product, typical
from graphdrop.ir.types import INT64
from graphdrop.ops.primitives.slices import Span, spans

# Around fewer elements, margins are not worth kernels of their own.
_WORTH_MARGINS = 1 << 15


@RULES.of(Kind.HOST)
def _host(layout: Layout, op: Op, **_: Any) -> View:
    return View.of(Buffer("host", op.outputs[0].dtype, 1, (op.definition, op.attrs)), ())


@RULES.of(ops.fill_constant)
def _fill_constant(layout: Layout, op: Op, shape: Shape, dtype: str, value: Any) -> View:
    (y,) = op.outputs
    if not isinstance(value, Size):
        return literal(value, y.dtype, shape)
    size = View.of(Buffer("index", INT64, 0), (), value)
    return layout.compute(ops.cast, y.dtype, (), size).broadcast(shape)


@RULES.of(ops.constant)
def _constant(layout: Layout, op: Op, value: Any) -> View:
    (y,) = op.outputs
    return View.of(Buffer("constant", y.dtype, value.size, value), y.shape)


@RULES.of(ops.iota)
def _iota(layout: Layout, op: Op, shape: Shape, axis: int) -> View:
    axes = [(size, int(i == axis % len(shape))) for i, size in enumerate(shape)]
    return View.of(Buffer("index", INT64, 0), ()).with_axes(axes)


@RULES.of(ops.reshape)
def _reshape(layout: Layout, op: Op, x: View, shape: Shape) -> View:
    if not x.reshaped(shape) and (order := order_for_reshape(x, shape)):
        copy = layout.copy(x.transposed(order))
        x = laid_out(copy.buffer, x.shape, order)
    return layout.reshaped(x, shape)


@RULES.of(ops.transpose)
def _transpose(layout: Layout, op: Op, x: View, perm: Sequence[int]) -> View:
    return x.transposed(perm)


@RULES.of(ops.broadcast_to)
def _broadcast_to(layout: Layout, op: Op, x: View, shape: Shape) -> View:
    return x.broadcast(shape)


@RULES.of(ops.slice)
def _slice(layout: Layout, op: Op, x: View, **slicing: Any) -> View:
    return x.sliced(spans(x.shape, **slicing))


@RULES.of(ops.windows)
def _windows(
    layout: Layout, op: Op, x: View, axis: int, size: int, stride: int, dilation: int
) -> View:
    (y,) = op.outputs
    return x.windowed(y.shape, axis % len(x.shape), stride, dilation)


@RULES.of(ops.unslice)
def _unslice(layout: Layout, op: Op, x: View, shape: Shape, **slicing: Any) -> View:
    (y,) = op.outputs
    out, inside = temporary(y.dtype, y.shape, x), spans(shape, **slicing)
    for margin in _margins(out, inside):
        layout.write(margin, literal(0, y.dtype, margin.shape))
    layout.write(out.sliced(inside), x)
    return out


def _margins(x: View, inside: Sequence[Span]) -> Iterator[View]:
    """Views that cover all of `x` but `inside`, and that too unless it is worth leaving out."""
    lengths = (span.length for span in inside)
    is_solid = all(span.step == 1 and isinstance(span.first, int) for span in inside)
    if not is_solid or typical(product(lengths)) < max(_WORTH_MARGINS, typical(x.buffer.size) // 2):
        yield x
        return
    for axis, (first, _, length) in enumerate(inside):
        size, stride = x.axes[axis]
        if first != 0 and size - length == 2 * first:  # Both sides at once.
            yield x.with_axes(
                [
                    *x.axes[:axis],
                    (2, (first + length) * stride),
                    (first, stride),
                    *x.axes[axis + 1 :],
                ]
            )
        else:
            yield from (cut(x, axis, *ends) for ends in ((None, first), (first + length, None)))


@RULES.of(ops.concat)
def _concat(layout: Layout, op: Op, *parts: View, axis: int) -> View:
    (y,) = op.outputs
    out = temporary(y.dtype, y.shape, *parts)
    place, placed = [Span(0, 1, size) for size in y.shape], []
    start: Dim = 0
    for part in parts:
        place[axis] = Span(start, 1, part.shape[axis])
        placed.append((list(place), part))
        layout.write(out.sliced(place), part, is_apart=True)
        start += part.shape[axis]
    if not any(part.buffer in layout.joined for part in parts):  # A chain would be quadratic.
        layout.joined[out.buffer] = out, placed
    return out


@RULES.of(ops.overlap_add)
def _overlap_add(
    layout: Layout, op: Op, x: View, axis: int, length: Dim, stride: int, dilation: int
) -> View:
    (y,) = op.outputs
    out, axis = layout.zeros(y, x), axis % y.ndim
    target = out.windowed(x.shape, axis, stride, dilation)
    if (x.shape[-1] - 1) * dilation < stride or x.shape[-1] == 1:  # type: ignore[operator]
        layout.write(target, x)
    else:
        layout.accumulate(target, [axis, y.ndim], x)
    return out
