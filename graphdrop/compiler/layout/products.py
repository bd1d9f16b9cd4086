"""Matrix products."""

from __future__ import annotations

from graphdrop import ops
from graphdrop.compiler.layout.builder import RULES, Layout, is_in_memory, temporary
from graphdrop.compiler.steps import MatMul
from graphdrop.compiler.views import View, memory_order
from graphdrop.ir.op import Op
from graphdrop.ir.sizes import Dim, Shape, product
from graphdrop.ir.types import DType
from graphdrop.ir.variable import Variable
from graphdrop.transforms.lowering import Lowered


@RULES.of(ops.dot)
def _dot(layout: Layout, op: Op, a: View, b: View) -> View:
    (y,) = op.outputs
    # A transposed matrix times one column is better read as one row times the matrix.
    if y in layout.turned or (y.ndim == 2 and y.shape[1] == 1 and a.strides[0] == 1):
        a, b = b.transposed((1, 0)), a.transposed((1, 0))
        return _product(layout, a, b, y.dtype, y.shape[::-1]).transposed((1, 0))
    return _product(layout, a, b, y.dtype, y.shape)


def _product(layout: Layout, a: View, b: View, dtype: DType, shape: Shape) -> View:
    *stack, rows, columns = shape
    depth = a.shape[-1]
    if len(b.shape) == 2:  # A stack times one matrix is one tall product.
        stack, rows = [], product((*stack, rows))
        a = layout.reshaped(a, (rows, depth))
    two = (product(stack[:-1]), product(stack[-1:]))
    a, b = (
        _matrices(layout, layout.reshaped(x.broadcast((*stack, *sizes)), (*two, *sizes)))
        for x, sizes in ((a, (rows, depth)), (b, (depth, columns)))
    )
    out = temporary(dtype, shape)
    stacked = View.of(out.buffer, (*two, rows, columns))
    layout.work.append(MatMul(a, b, stacked, (layout.origin,)))
    return out


def _matrices(layout: Layout, x: View) -> View:
    """`x` as a MatMul reads it. If it is a copy, its source will do where the device allows."""
    count, source = layout.abilities.axes_per_span, layout.producers.get(x.buffer)
    if source and source.function == "copy" and is_in_memory(source.arguments[0]):
        # A copy that follows a reduction has the reduction's order of axes, not its buffer's.
        copied = source.arguments[0].transposed(memory_order(source.target.strides))
        spanned = x.through(copied, [1, 1, count, count])
        if spanned and count > 1:
            return spanned
    has_unit_stride = any(size == 1 or stride == 1 for size, stride in x.axes[-2:])
    x = layout.in_memory(x) if has_unit_stride else layout.copy(x)
    spare: list[tuple[Dim, Dim]] = [(1, 0)] * (count - 1)
    return x.with_axes([*x.axes[:2], *spare, x.axes[2], *spare, x.axes[3]])


def turned_gradients(lowered: Lowered) -> set[Variable]:
    """Those of matrices that a product reads transposed. They are to lie as the matrices do."""
    made = (
        op.outputs[0] for op in lowered.ops if op.definition is ops.dot and op.role == "backward"
    )
    others = {x for op in lowered.ops if op.definition is not ops.transpose for x in op.inputs}
    return {y for y in made if y.ndim == 2} - others - set(lowered.results)
