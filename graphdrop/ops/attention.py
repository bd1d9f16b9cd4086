"""Attention and its gradient as one op each, for a device that computes them by blocks.

Programs spell attention out, and `transforms/attention.py` finds it. These formulas are what a
device's own kernels must equal. `given` names the inputs that follow `q`, `k` and `v`:

- `bias` is added to the scores. Then, where `mask` is false, `fill` or else -inf replaces them.
- `rate`, `key` and `position` come together, and are those of `keyed_dropout`.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from graphdrop.base.arguments import choice, flag
from graphdrop.ir.definition import op
from graphdrop.ir.sizes import Dim
from graphdrop.ir.variable import Variable
from graphdrop.ops.activations import masked_softmax, softmax
from graphdrop.ops.discarding import finite_if_unused
from graphdrop.ops.elementwise import isnan
from graphdrop.ops.linear import matmul
from graphdrop.ops.primitives.products import transposed
from graphdrop.ops.primitives.reductions import reduce_sum
from graphdrop.ops.primitives.scalar import where
from graphdrop.ops.primitives.sources import iota
from graphdrop.ops.random import UPSCALE, keyed_dropout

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
) -> Variable:
    """`dropout(softmax(scale * q @ k.T)) @ v`, on stacks of [length, depth] that broadcast."""
    more = Given.of(given, optional)
    weights = _weights(q, k, more, scale, causal, zeroed)
    return _dropped(weights, more, is_test, dropout_implementation, stream, offset) @ v


@op
def attention_gradient(
    g: Variable,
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
    discards: bool = False,
) -> tuple[Variable, Variable, Variable]:
    """The gradients of `q`, `k` and `v`, each for the whole stack, from the result's `g`.

    `discards` says that a later `where` drops rows, whose NaNs must then stay out of the sums.
    """

    def kept(x: Variable, cotangent: Variable, dim: int) -> Variable:
        return finite_if_unused(x, cotangent, dim=dim) if flag("discards", discards) else x

    more = Given.of(given, optional)
    dropout = more, is_test, dropout_implementation, stream, offset
    weights = _weights(q, k, more, scale, causal, zeroed)
    d_weights = _dropped(g @ transposed(kept(v, g, -2)), *dropout)
    d_scores = weights * (d_weights - reduce_sum(d_weights * weights, dim=-1, keep_dim=True))
    d_scores = finite_if_unused(d_scores * scale, d_weights, dim=-1)
    d_scores = d_scores if more.mask is None else where(more.mask, d_scores, 0)
    return (
        d_scores @ kept(k, transposed(d_scores), -1),
        transposed(d_scores) @ kept(q, d_scores, -1),
        transposed(kept(_dropped(weights, *dropout), g, -1)) @ g,
    )


def _weights(
    q: Variable, k: Variable, more: Given, scale: float, causal: bool, zeroed: str
) -> Variable:
    scores = matmul(q, k, transpose_y=True, alpha=scale)
    if more.bias is not None:
        scores = scores + more.bias
    if more.mask is not None:
        scores = where(more.mask, scores, -math.inf if more.fill is None else more.fill)
    if flag("causal", causal):
        row, column = (iota(shape=scores.shape[-2:], axis=axis) for axis in (0, 1))
        scores = where(column <= row, scores, -math.inf)
    if choice("zeroed", zeroed, ZEROED) == EMPTY_ROWS:
        return masked_softmax(scores)
    weights = softmax(scores)
    return where(isnan(weights), 0, weights) if zeroed == NAN_ROWS else weights


def _dropped(
    x: Variable, more: Given, is_test: bool, implementation: str, stream: int, offset: Dim
) -> Variable:
    if more.rate is None:
        return x
    mode: dict[str, Any] = {"is_test": is_test, "dropout_implementation": implementation}
    return keyed_dropout(
        x, more.rate, more.key, more.position, stream=stream, offset=offset, **mode
    )
