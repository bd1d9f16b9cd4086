"""Matrix products."""

from __future__ import annotations

from graphdrop.base.errors import ShapeError
from graphdrop.ir.definition import op, primitive, require_equal
from graphdrop.ir.sizes import Shape, product
from graphdrop.ir.types import TensorType
from graphdrop.ir.variable import Variable
from graphdrop.ops.checks import (
    FLOATS,
    NUMBERS,
    broadcast,
    common_dtype,
    flag,
    integer,
    number,
    same_shape,
)
from graphdrop.ops.elementwise import ALL, scale
from graphdrop.ops.reductions import reduce_sum
from graphdrop.ops.shaping import reshaped, transpose


def _product_shape(a: Variable, b: Variable) -> Shape:
    if min(a.ndim, b.ndim) < 2:
        raise ShapeError("expected matrices, or stacks of them")
    require_equal(a.shape[-1], b.shape[-2], "the inner sizes differ")
    return (*broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])


def _as_matrix(x: Variable) -> Variable:
    return reshaped(x, (product(x.shape[:-1]), x.shape[-1]))


def _dot_gradient(g: Variable, y: Variable, a: Variable, b: Variable) -> list[Variable]:
    for_a = matmul(g, b, transpose_y=True)
    if b.ndim == 2:  # One tall product, not one per matrix of the stack and then their sum.
        a, g = _as_matrix(a), _as_matrix(g)
    return [for_a, matmul(a, g, transpose_x=True)]


@primitive(grad=_dot_gradient)
def dot(a: Variable, b: Variable) -> TensorType:
    """The product of two float matrices, or of broadcast stacks of them."""
    return TensorType(common_dtype(FLOATS, a, b), _product_shape(a, b))


def _transposed(x: Variable) -> Variable:
    return transpose(x, perm=(*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


@op(promotes=ALL)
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
    a = _transposed(x) if flag("transpose_x", transpose_x) and x.ndim > 1 else x
    b = _transposed(y) if flag("transpose_y", transpose_y) and y.ndim > 1 else y
    a, b = a[None] if x.ndim == 1 else a, b[:, None] if y.ndim == 1 else b
    *stack, rows, columns = _product_shape(a, b)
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
