"""Normalization, under the signatures of Paddle's `fluid.layers`."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from graphdrop import ops
from graphdrop.base.arguments import flag
from graphdrop.ir.types import FLOAT32
from graphdrop.ir.variable import Variable
from graphdrop.layers.building import activated, fixed_size, layer, placeholders
from graphdrop.layers.weights import ONES, ZEROS, Attr, ParamAttr, state_prefix, weight
from graphdrop.ops.checks import FLOATS, axis_of, common_dtype
from graphdrop.ops.sliding import channel_axis


def batch_norm(
    input: Variable,
    act: str | None = None,
    is_test: bool = False,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    param_attr: Attr = None,
    bias_attr: Attr = None,
    data_layout: str = "NCHW",
    in_place: bool = False,
    name: str | None = None,
    moving_mean_name: str | None = None,
    moving_variance_name: str | None = None,
    do_model_average_for_mean_and_var: bool = True,
    use_global_stats: bool = False,
) -> Variable:
    """Each channel standardized, times NAME.w, plus NAME.b.

    Training uses the batch's mean and biased variance, and each run moves NAME.mean and
    NAME.variance toward them by `1 - momentum`. A test program uses those two instead, and so
    does a layer given `is_test` or `use_global_stats`. `in_place` and
    `do_model_average_for_mean_and_var` only hold their places.
    """
    with layer("batch_norm", input):
        placeholders(
            in_place=in_place, do_model_average_for_mean_and_var=do_model_average_for_mean_and_var
        )
        # A running average in float16 would stall once its steps fell below the rounding.
        dtype = np.promote_types(common_dtype(FLOATS, input), FLOAT32)
        shape = tuple(_channels(input, data_layout))
        prefix = state_prefix("batch_norm", name)
        parts = {
            "w": (_or_frozen(param_attr), ONES),
            "b": (_or_frozen(bias_attr), ZEROS),
            "mean": (ParamAttr(moving_mean_name, trainable=False), ZEROS),
            "variance": (ParamAttr(moving_variance_name, trainable=False), ONES),
        }
        build = partial(
            ops.batch_norm,
            input,
            *(
                weight(attr, f"{prefix}.{part}", shape, dtype, initializer)
                for part, (attr, initializer) in parts.items()
            ),
            is_test=is_test or None,
            momentum=momentum,
            epsilon=epsilon,
            data_layout=data_layout,
            use_global_stats=use_global_stats,
        )
        return activated(build, act, name)


def layer_norm(
    input: Variable,
    scale: bool = True,
    shift: bool = True,
    begin_norm_axis: int = 1,
    epsilon: float = 1e-5,
    param_attr: Attr = None,
    bias_attr: Attr = None,
    act: str | None = None,
    name: str | None = None,
) -> Variable:
    """`input` standardized over the axes from `begin_norm_axis` on, times NAME.w, plus NAME.b.

    For [batch, length, width], give `begin_norm_axis=-1`.
    """
    with layer("layer_norm", input):
        first = axis_of(begin_norm_axis, input.ndim)
        param_attr = param_attr if flag("scale", scale) else False
        bias_attr = bias_attr if flag("shift", shift) else False
        weights = _affine("layer_norm", input, _features(input, first), param_attr, bias_attr, name)
        build = partial(ops.layer_norm, input, *weights, begin_norm_axis=first, epsilon=epsilon)
        return activated(build, act, name)


def rms_norm(
    input: Variable,
    begin_norm_axis: int = -1,
    epsilon: float = 1e-5,
    param_attr: Attr = None,
    act: str | None = None,
    name: str | None = None,
) -> Variable:
    """`input` over its root mean square on the axes from `begin_norm_axis` on, times NAME.w."""
    with layer("rms_norm", input):
        first = axis_of(begin_norm_axis, input.ndim)
        weights = _affine("rms_norm", input, _features(input, first), param_attr, False, name)
        build = partial(ops.rms_norm, input, *weights, begin_norm_axis=first, epsilon=epsilon)
        return activated(build, act, name)


def instance_norm(
    input: Variable,
    epsilon: float = 1e-5,
    param_attr: Attr = None,
    bias_attr: Attr = None,
    name: str | None = None,
    *,
    data_layout: str = "NCHW",
) -> Variable:
    """Each channel of each example standardized, times NAME.w, plus NAME.b."""
    with layer("instance_norm", input):
        shape = _channels(input, data_layout)
        weights = _affine("instance_norm", input, shape, param_attr, bias_attr, name)
        return ops.instance_norm(
            input, *weights, epsilon=epsilon, data_layout=data_layout, name=name
        )


def group_norm(
    input: Variable,
    groups: int,
    epsilon: float = 1e-5,
    param_attr: Attr = None,
    bias_attr: Attr = None,
    act: str | None = None,
    data_layout: str = "NCHW",
    name: str | None = None,
) -> Variable:
    """Each group of an example's channels standardized, times NAME.w, plus NAME.b."""
    with layer("group_norm", input):
        shape = _channels(input, data_layout)
        weights = _affine("group_norm", input, shape, param_attr, bias_attr, name)
        build = partial(
            ops.group_norm, input, *weights, groups=groups, epsilon=epsilon, data_layout=data_layout
        )
        return activated(build, act, name)


def _or_frozen(attr: Attr) -> Attr:
    """Where the op needs the input, False stands for a weight that does not train."""
    return ParamAttr(trainable=False) if attr is False else attr


def _features(input: Variable, first: int) -> Iterator[int]:
    what = f"features from axis {first} on (see begin_norm_axis)"
    return (fixed_size(size, what, input) for size in input.shape[first:])


def _channels(input: Variable, data_layout: str) -> Iterator[int]:
    yield fixed_size(input.shape[channel_axis(input, data_layout)], "channels", input)


def _affine(
    kind: str,
    input: Variable,
    sizes: Iterator[int],
    param_attr: Attr,
    bias_attr: Attr,
    name: str | None,
) -> list[Variable]:
    """A norm's scale and bias, as far as it has them. Only then need `sizes` be fixed."""
    dtype = common_dtype(FLOATS, input)
    if param_attr is False and bias_attr is False:
        return []
    shape, prefix = tuple(sizes), state_prefix(kind, name)
    scale = weight(_or_frozen(param_attr), f"{prefix}.w", shape, dtype, ONES)
    if bias_attr is False:
        return [scale]
    return [scale, weight(bias_attr, f"{prefix}.b", shape, dtype, ZEROS)]


def lrn(
    input: Variable,
    n: int = 5,
    k: float = 1.0,
    alpha: float = 1e-4,
    beta: float = 0.75,
    name: str | None = None,
    data_format: str = "NCHW",
) -> Variable:
    """Local response normalization: `input / (k + alpha * squares of n channels)**beta`."""
    return ops.lrn(input, n=n, k=k, alpha=alpha, beta=beta, data_format=data_format, name=name)
