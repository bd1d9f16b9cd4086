"""Attention and its gradient as one op each, for a device that computes them by blocks.

Programs spell attention out, and `transforms/attention.py` finds it. These formulas are what a
device's own kernels must equal. `given` names the inputs that follow `q`, `k` and `v`:

- `bias` is added to the scores. Then, where `mask` is false, `fill` or else -inf replaces them.
- `rate`, `key` and `position` come together, and are those of `keyed_dropout`.

No weight is kept for the gradient. As in FlashAttention, it computes them again from the scores
and each row's *normalizers*: the largest score, and 1 over the sum of exp(score - largest). They
stay apart, since in a log-sum-exp a fill of -1e9 would round the second away.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from graphdrop.base.arguments import choice, flag
from graphdrop.base.errors import ShapeError
from graphdrop.ir.definition import op
from graphdrop.ir.sizes import Dim
from graphdrop.ir.variable import Variable
from graphdrop.ops.activations import causally_masked
from graphdrop.ops.checks import FLOATS, broadcast, common_dtype, same_shape
from graphdrop.ops.discarding import finite_if_unused
from graphdrop.ops.elementwise import stop_gradient
from graphdrop.ops.linear import matmul
from graphdrop.ops.primitives.products import transposed
from graphdrop.ops.primitives.reductions import reduce_max, reduce_sum
from graphdrop.ops.primitives.scalar import exp, maximum, where
from graphdrop.ops.primitives.slices import concat
from graphdrop.ops.primitives.views import broadcast_to
from graphdrop.ops.random import UPSCALE, keyed_dropout

# A block of queries or keys must fit a cache.
MAX_DEPTH = 512
# Which rows of weights are zeros where softmax gives NaN: none, those of scores that are all
# -inf, or also those that hold a NaN or +inf.
NO_ROWS, EMPTY_ROWS, NAN_ROWS = ZEROED = ("none", "empty", "nan")


class Given(NamedTuple):
    """The optional inputs by name: Variables in a formula, and views in a device's step."""

    bias: Any = None
    mask: Any = None
    fill: Any = None
    rate: Any = None
    key: Any = None
    position: Any = None

    @classmethod
    def of(cls, names: tuple[str, ...], inputs: tuple[Any, ...]) -> Given:
        if len(set(names) & set(cls._fields)) != len(inputs) or len(names) != len(inputs):
            raise ValueError(f"given must name {len(inputs)} of {cls._fields}, got {names}")
        return cls(**dict(zip(names, inputs, strict=True)))


@op
def attention(
    q: Variable,
    k: Variable,
    v: Variable,
    *optional: Variable,
    given: tuple[str, ...] = (),
    scale: float = 1.0,
    causal: bool = False,
    zeroed: str = EMPTY_ROWS,
    is_test: bool = False,
    dropout_implementation: str = UPSCALE,
    stream: int = 0,
    offset: Dim = 0,
) -> tuple[Variable, Variable]:
    """`dropout(softmax(scale * q @ k.T)) @ v`, and the normalizers, as [..., queries, 2].

    `q`, `k` and `v` are stacks of [length, depth] that broadcast.
    """
    more = Given.of(given, optional)
    scores = _scores(q, k, v, more, scale, causal)
    peak = stop_gradient(reduce_max(scores, dim=-1, keep_dim=True, allow_empty=True))
    peak = where(peak == -math.inf, 0, peak)
    total = reduce_sum(exp(scores - peak), dim=-1, keep_dim=True)
    # The peak alone adds 1 to the total, so this changes only that of an empty row.
    share = 1 / (maximum(total, 0.5) if choice("zeroed", zeroed, ZEROED) == EMPTY_ROWS else total)
    share = where(share < math.inf, share, 0) if zeroed == NAN_ROWS else share
    normalizers = concat(peak, share, axis=peak.ndim - 1)
    weights = _weights(scores, normalizers)
    return _dropped(weights, more, is_test, dropout_implementation, stream, offset) @ v, normalizers


@op
def attention_gradient(
    g: Variable,
    y: Variable,
    normalizers: Variable,
    q: Variable,
    k: Variable,
    v: Variable,
    *optional: Variable,
    given: tuple[str, ...] = (),
    scale: float = 1.0,
    causal: bool = False,
    is_test: bool = False,
    dropout_implementation: str = UPSCALE,
    stream: int = 0,
    offset: Dim = 0,
    discards: bool = False,
) -> tuple[Variable, Variable, Variable]:
    """The gradients of `q`, `k` and `v`, each for the whole stack, from `g`, which is that of `y`.

    `discards` says that a later `where` drops rows, whose NaNs must then stay out of the sums.
    `y` is for kernels, since a row's `mean` below is also the sum of `g * y`, which needs no pass
    along the keys. In a head whose rows in use hold a NaN, they may then give it in other places.
    """

    def kept(x: Variable, cotangent: Variable, dim: int) -> Variable:
        return finite_if_unused(x, cotangent, dim=dim) if flag("discards", discards) else x

    more = Given.of(given, optional)
    dropout = more, is_test, dropout_implementation, stream, offset
    scores = _scores(q, k, v, more, scale, causal)
    for x, width in ((g, v.shape[-1]), (y, v.shape[-1]), (normalizers, 2)):
        same_shape(x.shape, (*scores.shape[:-1], width), "expected a row for each query")
        common_dtype(FLOATS, x, q)
    weights = _weights(scores, normalizers)
    d_weights = _dropped(g @ transposed(kept(v, g, -2)), *dropout)
    mean = reduce_sum(d_weights * weights, dim=-1, keep_dim=True)
    d_scores = finite_if_unused(weights * (d_weights - mean) * scale, d_weights, dim=-1)
    d_scores = d_scores if more.mask is None else where(more.mask, d_scores, 0)
    return (
        d_scores @ kept(k, transposed(d_scores), -1),
        transposed(d_scores) @ kept(q, d_scores, -1),
        transposed(kept(_dropped(weights, *dropout), g, -1)) @ g,
    )


def has_fixed_depth(x: Variable) -> bool:
    return isinstance(x.shape[-1], int) and 0 < x.shape[-1] <= MAX_DEPTH


def _scores(
    q: Variable, k: Variable, v: Variable, more: Given, scale: float, causal: bool
) -> Variable:
    common_dtype(FLOATS, q, k, v, *(x for x in (more.bias, more.fill) if x is not None))
    if not all(x.ndim > 1 and has_fixed_depth(x) for x in (q, k, v)):
        raise ShapeError(f"expected matrices with a fixed number of columns, from 1 to {MAX_DEPTH}")
    scores = matmul(q, k, transpose_y=True, alpha=scale)
    shape = broadcast(scores.shape, (*v.shape[:-2], 1, 1))
    scores = broadcast_to(scores, shape=shape)
    if more.bias is not None:
        scores = scores + more.bias
    if more.mask is not None:
        scores = where(more.mask, scores, -math.inf if more.fill is None else more.fill)
    same_shape(scores.shape, shape, "a mask is larger than the scores")
    return causally_masked(scores) if flag("causal", causal) else scores


def _weights(scores: Variable, normalizers: Variable) -> Variable:
    peak, share = normalizers[..., :1], normalizers[..., 1:]
    return where(share == 0, 0, exp(scores - peak) * share)


def _dropped(
    x: Variable, more: Given, is_test: bool, implementation: str, stream: int, offset: Dim
) -> Variable:
    if more.rate is None:
        return x
    mode: dict[str, Any] = {"is_test": is_test, "dropout_implementation": implementation}
    return keyed_dropout(
        x, more.rate, more.key, more.position, stream=stream, offset=offset, **mode
    )
