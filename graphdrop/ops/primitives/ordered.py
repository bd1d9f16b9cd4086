"""Primitives that depend on the order of a whole axis: running sums and ranks."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphdrop.base.arguments import flag
from graphdrop.ir.definition import require_at_least
from graphdrop.ir.primitive import Kind, primitive
from graphdrop.ir.sizes import Dim
from graphdrop.ir.types import INT64, Array, TensorType
from graphdrop.ir.variable import Variable
from graphdrop.ops.checks import NUMBERS, axis_of, common_dtype, dim_of, spliced
from graphdrop.ops.primitives.scalar import add


def _running_sums(xp: Any, x: Array, axis: int, exclusive: bool, reverse: bool) -> Array:
    if x.size == 0:  # CuPy would launch a kernel of no blocks.
        return x
    step, dtype = -1 if reverse else 1, np.float64 if x.dtype.kind == "f" else x.dtype
    terms = x.swapaxes(axis, -1)[..., ::step]
    if exclusive:
        terms = xp.concatenate([xp.zeros(terms[..., :1].shape, x.dtype), terms[..., :-1]], -1)
    return xp.cumsum(terms, axis=-1, dtype=dtype)[..., ::step].swapaxes(axis, -1)


def _cumsum_gradient(
    g: Variable, y: Variable, x: Variable, reverse: bool, **attrs: Any
) -> list[Variable]:
    return [cumsum(g, reverse=not reverse, **attrs)]


@primitive(
    Kind.OTHER,
    grad=_cumsum_gradient,
    reference=_running_sums,
    combiner=add,
    is_linear=True,
    is_homogeneous=True,
)
def cumsum(
    x: Variable, *, axis: int = -1, exclusive: bool = False, reverse: bool = False
) -> TensorType:
    """Each entry plus those before it or, in `reverse`, after it. `exclusive` leaves it out."""
    axis_of(axis, x.ndim)
    flag("exclusive", exclusive)
    flag("reverse", reverse)
    return TensorType(common_dtype(NUMBERS, x), x.shape)


def _ranked(xp: Any, x: Array, k: int, axis: int, largest: bool) -> Array:
    """A stable sort puts NaN last. Sorting the reversed row keeps ties in order once reversed."""
    step = -1 if largest else 1
    order = xp.argsort(x.swapaxes(axis, -1)[..., ::step], kind="stable")[..., ::step][..., :k]
    return (-order + (x.shape[axis] - 1) if largest else order).swapaxes(axis, -1)


@primitive(Kind.OTHER, reference=_ranked)
def arg_topk(x: Variable, *, k: Dim, axis: int = -1, largest: bool = True) -> TensorType:
    """The positions of the `k` largest or smallest entries along `axis`, from the most extreme.

    NaN counts as the largest number, and of equal entries the earlier comes first.
    """
    axis = axis_of(axis, x.ndim)
    common_dtype(NUMBERS, x)
    flag("largest", largest)
    require_at_least(dim_of("k", k), 0, "k is negative")
    require_at_least(x.shape[axis], k, "the axis has fewer than k entries")
    return TensorType(INT64, spliced(x.shape, axis, k))
