"""Attention, built from ordinary ops so that passes see its dropout like any other."""

from __future__ import annotations

from dataclasses import replace

from graphdrop import ops
from graphdrop.base.arguments import integer
from graphdrop.base.errors import DTypeError, ShapeError
from graphdrop.ir.types import BOOL
from graphdrop.ir.variable import Variable
from graphdrop.layers.building import fixed_size, layer, variable
from graphdrop.layers.dropouts import dropout
from graphdrop.layers.networks import fc
from graphdrop.layers.weights import Attr, as_param_attr, state_prefix
from graphdrop.ops.primitives.casting import widened
from graphdrop.ops.random import UPSCALE
from graphdrop.ops.rates import Rate


def multi_head_attention(
    queries: Variable,
    keys: Variable | None = None,
    values: Variable | None = None,
    num_heads: int = 1,
    dropout_prob: Rate = 0.0,
    *,
    causal: bool = False,
    key_padding_mask: Variable | None = None,
    attn_mask: Variable | None = None,
    dropout_implementation: str = UPSCALE,
    param_attr: Attr = None,
    bias_attr: Attr = None,
    name: str | None = None,
) -> Variable:
    """`scaled_dot_product_attention` between four fc layers of the width of `queries`.

    They are NAME.query, NAME.key, NAME.value and NAME.output, and the softmax's result is
    NAME.weights. `keys` default to `queries`, and `values` to `keys`. A name in `param_attr` or
    `bias_attr` is the prefix of four shared ones.
    """
    keys = queries if keys is None else keys
    values = keys if values is None else values
    with layer("multi_head_attention", queries, keys, values):
        _check_sequences(queries, keys, values)
        width = fixed_size(queries.shape[-1], "features", queries)
        prefix = state_prefix("attention", name)

        def projected(x: Variable, part: str) -> Variable:
            attrs = _attr_for(param_attr, f"{part}.w"), _attr_for(bias_attr, f"{part}.b")
            return fc(x, width, 2, *attrs, name=f"{prefix}.{part}")

        context = scaled_dot_product_attention(
            projected(queries, "query"),
            projected(keys, "key"),
            projected(values, "value"),
            num_heads,
            dropout_prob,
            causal=causal,
            key_padding_mask=key_padding_mask,
            attn_mask=attn_mask,
            dropout_implementation=dropout_implementation,
            weights_name=f"{prefix}.weights",
        )
        output = projected(context, "output")
        return output if name is None else ops.identity(output, name=name)


def scaled_dot_product_attention(
    queries: Variable,
    keys: Variable,
    values: Variable,
    num_heads: int = 1,
    dropout_prob: Rate = 0.0,
    *,
    causal: bool = False,
    key_padding_mask: Variable | None = None,
    attn_mask: Variable | None = None,
    dropout_implementation: str = UPSCALE,
    weights_name: str | None = None,
    name: str | None = None,
) -> Variable:
    """For each head, `dropout(softmax(q @ k.T / sqrt(depth))) @ v`, on [batch, length, width].

    `causal` hides from query i the keys after i. `key_padding_mask` is [batch, keys], and true at
    the padding. `attn_mask` broadcasts to [batch, heads, queries, keys]: booleans, true where a
    query may look, or floats to add to the scores. A query that sees no key gives zeros.
    `weights_name` names the softmax's result, so that it can be fetched.
    """
    with layer("scaled_dot_product_attention", queries, keys, values):
        _check_sequences(queries, keys, values)
        q, k, v = (_heads(x, integer("num_heads", num_heads, 1)) for x in (queries, keys, values))
        depth = fixed_size(q.shape[-1], "features", queries)
        # A score past float16's range would turn its whole row into NaN.
        scores = ops.matmul(widened(q), widened(k), transpose_y=True, alpha=max(depth, 1) ** -0.5)
        masked = _masked(scores, key_padding_mask, attn_mask)
        weights = ops.masked_softmax(*masked, causal=causal, name=weights_name).astype(v.dtype)
        if not isinstance(dropout_prob, int | float) or dropout_prob != 0:
            weights = dropout(weights, dropout_prob, dropout_implementation=dropout_implementation)
        context = ops.transpose(weights @ v, perm=(0, 2, 1, 3))
        return ops.reshape(context, shape=(*context.shape[:2], values.shape[-1]), name=name)


def _check_sequences(*sequences: Variable) -> None:
    for x in sequences:
        if x.ndim != 3:
            raise ShapeError(f"expected [batch, length, width], got {x!r}")


def _attr_for(attr: Attr, part: str) -> Attr:
    if attr is False:
        return False
    if isinstance(attr, Variable):
        raise TypeError(f"it has four weights, so {attr!r} cannot be shared as one; give a name")
    attr = as_param_attr(attr)
    return attr if attr.name is None else replace(attr, name=f"{attr.name}.{part}")


def _heads(x: Variable, count: int) -> Variable:
    """[batch, length, count * depth] as [batch, count, length, depth]."""
    width = fixed_size(x.shape[-1], "features", x)
    if width % count:
        raise ShapeError(f"{count} heads do not divide the width of {x!r}")
    split = ops.reshape(x, shape=(*x.shape[:2], count, width // count))
    return ops.transpose(split, perm=(0, 2, 1, 3))


def _masked(scores: Variable, padding: Variable | None, mask: Variable | None) -> list[Variable]:
    """The inputs of `masked_softmax`."""
    if mask is not None:
        if variable(mask, "attn_mask").dtype.kind == "i":
            raise DTypeError(f"attn_mask must be booleans, or floats to add; got {mask!r}")
        if mask.ndim == 3:
            raise ShapeError(
                f"the first axis of {mask!r} could be the batch or the heads; "
                "give attn_mask as [queries, keys] or with four axes"
            )
        if mask.dtype != BOOL:
            scores, mask = scores + mask.astype(scores.dtype), None
    if padding is not None:
        if variable(padding, "key_padding_mask").dtype != BOOL:
            raise DTypeError(f"key_padding_mask must be true at the padding, got {padding!r}")
        if padding.ndim != 2:
            raise ShapeError(f"key_padding_mask must be [batch, keys], got {padding!r}")
        is_real = ~padding[:, None, None, :]
        mask = is_real if mask is None else mask & is_real
    return [scores] if mask is None else [scores, mask]
