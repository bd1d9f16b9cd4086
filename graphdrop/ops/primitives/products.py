"""The matrix product."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphdrop.base.errors import ShapeError
from graphdrop.ir.definition import require_equal
from graphdrop.ir.primitive import Kind, primitive
from graphdrop.ir.sizes import Shape, product
from graphdrop.ir.types import Array, TensorType
from graphdrop.ir.variable import Variable
from graphdrop.ops.checks import FLOATS, broadcast, common_dtype
from graphdrop.ops.primitives.views import reshaped, transpose

_TERMS_AT_ONCE = 1 << 12


def product_shape(a: Variable, b: Variable) -> Shape:
    if min(a.ndim, b.ndim) < 2:
        raise ShapeError("expected matrices, or stacks of them")
    require_equal(a.shape[-1], b.shape[-2], "the inner sizes differ")
    return (*broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])


def _as_matrix(x: Variable) -> Variable:
    return reshaped(x, (product(x.shape[:-1]), x.shape[-1]))


def _dot_gradient(g: Variable, y: Variable, a: Variable, b: Variable) -> list[Variable]:
    for_a = dot(g, transposed(b))
    if b.ndim == 2:  # One tall product, not one per matrix of the stack and then their sum.
        a, g = _as_matrix(a), _as_matrix(g)
    return [for_a, dot(transposed(a), g)]


def _product(xp: Any, a: Array, b: Array) -> Array:
    if (depth := a.shape[-1]) <= _TERMS_AT_ONCE:
        return xp.matmul(a, b)
    # BLAS adds a matrix's product with a vector term by term, and so loses digits.
    cuts = (slice(k, k + _TERMS_AT_ONCE) for k in range(0, depth, _TERMS_AT_ONCE))
    return sum(xp.matmul(a[..., k], b[..., k, :]).astype(np.float64) for k in cuts)


@primitive(Kind.OTHER, grad=_dot_gradient, reference=_product)
def dot(a: Variable, b: Variable) -> TensorType:
    """The product of two float matrices, or of broadcast stacks of them."""
    return TensorType(common_dtype(FLOATS, a, b), product_shape(a, b))


def transposed(x: Variable) -> Variable:
    return transpose(x, perm=(*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))
