"""Matrix products."""

from __future__ import annotations

from graphdrop.base.arguments import flag, integer, number
from graphdrop.base.errors import ShapeError
from graphdrop.ir.definition import op
from graphdrop.ir.sizes import product
from graphdrop.ir.variable import Variable
from graphdrop.ops.checks import FLOATS, NUMBERS, common_dtype, same_shape
from graphdrop.ops.elementwise import scale
from graphdrop.ops.primitives.products import dot, product_shape, transposed
from graphdrop.ops.primitives.reductions import reduce_sum
from graphdrop.ops.primitives.views import reshaped
from graphdrop.ops.promotion import TO_COMMON


@op(promotion=TO_COMMON)
def matmul(
    x: Variable,
    y: Variable,
    *,
    transpose_x: bool = False,
    transpose_y: bool = False,
    alpha: float = 1.0,
) -> Variable:
    """`alpha * x @ y` by NumPy's rules, with either's last two axes swapped first."""
    if min(x.ndim, y.ndim) == 0:
        raise ShapeError("a scalar has no matrix product; use *")
    a = transposed(x) if flag("transpose_x", transpose_x) and x.ndim > 1 else x
    b = transposed(y) if flag("transpose_y", transpose_y) and y.ndim > 1 else y
    a, b = a[None] if x.ndim == 1 else a, b[:, None] if y.ndim == 1 else b
    *stack, rows, columns = product_shape(a, b)
    if common_dtype(NUMBERS, a, b).kind == "f":
        result = dot(a, b)
    else:
        result = reduce_sum(a[..., None] * b[..., None, :, :], dim=-2)
    result = reshaped(result, (*stack, *[rows][: x.ndim - 1], *[columns][: y.ndim - 1]))
    return result if number("alpha", alpha) == 1 else scale(result, scale=alpha)


@op
def fc(
    x: Variable, weight: Variable, bias: Variable | None = None, *, num_flatten_dims: int = 1
) -> Variable:
    """`x @ weight + bias`, with the axes of `x` from `num_flatten_dims` on taken as one."""
    if not integer("num_flatten_dims", num_flatten_dims, 1) < x.ndim or weight.ndim != 2:
        raise ShapeError(f"expected an input of over {num_flatten_dims} dimensions and a matrix")
    rows = reshaped(x, (*x.shape[:num_flatten_dims], product(x.shape[num_flatten_dims:])))
    if bias is None:
        return dot(rows, weight)
    common_dtype(FLOATS, weight, bias)
    same_shape(bias.shape, weight.shape[1:], "the bias does not match the weight's columns")
    return dot(rows, weight) + bias
