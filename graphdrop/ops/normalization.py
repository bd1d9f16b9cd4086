"""Rescaling by statistics of a row, of the batch, or of neighbouring channels."""

from __future__ import annotations

from typing import Any

from graphdrop.base.arguments import FINITE, flag, in_range, integer, number
from graphdrop.base.errors import ShapeError
from graphdrop.ir.definition import op, require_equal
from graphdrop.ir.sizes import Dim, is_nonnegative, product
from graphdrop.ir.variable import Variable
from graphdrop.ops.checks import FLOATS, axes_of, axis_of, broadcast, common_dtype, same_shape
from graphdrop.ops.primitives.casting import widened
from graphdrop.ops.primitives.effects import assign
from graphdrop.ops.primitives.reductions import Axes, reduce_sum
from graphdrop.ops.primitives.scalar import maximum, sqrt, where
from graphdrop.ops.primitives.sources import fill_constant
from graphdrop.ops.primitives.views import moved_axis, reshaped
from graphdrop.ops.promotion import as_variable
from graphdrop.ops.reductions import reduce_mean
from graphdrop.ops.sliding import Slide, channel_axis, windowed


def moments(x: Variable, dim: Axes | list[int]) -> tuple[Variable, Variable]:
    """The mean and the biased variance. Two passes, so that a large mean costs no accuracy."""
    mean = _average(x, dim)
    centred = x - mean
    return mean, _average(centred * centred, dim)


def corrected(variance: Variable, count: Dim) -> Variable:
    """The unbiased variance of `count` values, from their biased one. That of one value is 0."""
    size = as_variable(count, widened(variance).dtype)
    return variance * (size / maximum(size - 1, 1))


def _average(x: Variable, dim: Axes | list[int]) -> Variable:
    """The mean, or 0 for that of nothing, whose NaN would reach the gradients of the weights."""
    mean = reduce_mean(x, dim=dim, keep_dim=True)
    count = product(x.shape[axis] for axis in axes_of(dim, x.ndim))
    return mean if is_nonnegative(count - 1) else where(as_variable(count) > 0, mean, 0)


def _inverse_std(variance: Variable, epsilon: float) -> Variable:
    return 1 / sqrt(variance + in_range("epsilon", epsilon, FINITE))


def _standardize_gradient(g: Variable, y: Variable, x: Variable, dim: Axes, epsilon: float) -> Any:
    g, y, x = map(widened, (g, y, x))
    drift, stretch = (_average(term, dim) for term in (g, g * y))
    return [(g - drift - y * stretch) * _inverse_std(moments(x, dim)[1], epsilon)]


@op(grad=_standardize_gradient, coupled_axes=lambda dim, epsilon: dim)
def standardize(x: Variable, *, dim: Axes = -1, epsilon: float = 1e-5) -> Variable:
    """`(x - mean) / sqrt(variance + epsilon)`, with both taken over the axes `dim`."""
    common_dtype(FLOATS, x)
    mean, variance = moments(x, dim)
    return (x - mean) * _inverse_std(variance, epsilon)


@op
def layer_norm(
    x: Variable,
    scale: Variable | None = None,
    bias: Variable | None = None,
    *,
    begin_norm_axis: int = 1,
    epsilon: float = 1e-5,
) -> Variable:
    """`x` standardized over the axes from `begin_norm_axis` on, times `scale`, plus `bias`."""
    y = standardize(x, dim=range(axis_of(begin_norm_axis, x.ndim), x.ndim), epsilon=epsilon)
    y = y if scale is None else y * _broadcastable(scale, x)
    return y if bias is None else y + _broadcastable(bias, x)


@op
def rms_norm(
    x: Variable, scale: Variable | None = None, *, begin_norm_axis: int = -1, epsilon: float = 1e-5
) -> Variable:
    """`x` over its root mean square on the axes from `begin_norm_axis` on, times `scale`."""
    common_dtype(FLOATS, x)
    axes = range(axis_of(begin_norm_axis, x.ndim), x.ndim)
    y = x * _inverse_std(reduce_mean(x * x, dim=axes, keep_dim=True), epsilon)
    return y if scale is None else y * _broadcastable(scale, x)


def _broadcastable(weight: Variable, x: Variable) -> Variable:
    common_dtype(FLOATS, weight)
    same_shape(broadcast(x.shape, weight.shape), x.shape, "a weight is larger than the input")
    return weight.astype(x.dtype)


def uses_running_statistics(is_test: bool | None, use_global_stats: bool, **_: Any) -> bool:
    return flag("is_test", is_test) | flag("use_global_stats", use_global_stats)


class _Channels:
    """Moves between vectors with an entry per channel and the shape of `x`."""

    def __init__(self, x: Variable, data_layout: str) -> None:
        self.x, self.axis = x, channel_axis(x, data_layout)
        self.others = [axis for axis in range(x.ndim) if axis != self.axis]
        self.count = product(x.shape[axis] for axis in self.others)

    def spread(self, vector: Variable) -> Variable:
        common_dtype(FLOATS, vector)
        same_shape(vector.shape, (self.x.shape[self.axis],), "expected one value per channel")
        shape = vector.shape + (1,) * (self.x.ndim - 1 - self.axis)
        return reshaped(vector.astype(self.x.dtype), shape)

    def total(self, x: Variable) -> Variable:
        return reduce_sum(x, dim=self.others, keep_dim=True)


@op
def instance_norm(
    x: Variable,
    scale: Variable | None = None,
    bias: Variable | None = None,
    *,
    epsilon: float = 1e-5,
    data_layout: str = "NCHW",
) -> Variable:
    """Each channel of each example standardized, times `scale`, plus `bias`."""
    channels = _Channels(x, data_layout)
    if x.ndim < 3:
        raise ShapeError("expected an axis besides the batch and the channels")
    y = standardize(x, dim=channels.others[1:], epsilon=epsilon)
    y = y if scale is None else y * channels.spread(scale)
    return y if bias is None else y + channels.spread(bias)


@op
def group_norm(
    x: Variable,
    scale: Variable | None = None,
    bias: Variable | None = None,
    *,
    groups: int,
    epsilon: float = 1e-5,
    data_layout: str = "NCHW",
) -> Variable:
    """Each group of an example's channels standardized, times `scale`, plus `bias`.

    Those two have an entry for each channel, or for each group.
    """
    axis = channel_axis(x, data_layout)
    batch, channels, *places = (image := moved_axis(x, axis, 1)).shape
    depth = channels // integer("groups", groups, 1)
    require_equal(depth * groups, channels, "the groups do not divide the channels")
    y = instance_norm(reshaped(image, (batch, groups, depth, *places)), epsilon=epsilon)

    def spread(weight: Variable) -> Variable:
        each = 1 if weight.shape == (groups,) else depth
        same_shape(weight.shape, (groups * each,), "expected one value per channel or per group")
        return _broadcastable(reshaped(weight, (groups, each) + (1,) * len(places)), y)

    y = y if scale is None else y * spread(scale)
    y = y if bias is None else y + spread(bias)
    return moved_axis(reshaped(y, image.shape), 1, axis)


def _track(running: Variable, current: Variable, momentum: float, count: Dim) -> None:
    current = reshaped(current, running.shape).astype(running.dtype)
    blend = momentum * running + (1 - momentum) * current
    # An empty batch has no statistics.
    assign.apply(running, where(as_variable(count) > 0, blend, running))


def _batch_norm_gradient(g: Variable, y: Variable, *inputs: Variable, **attrs: Any) -> Any:
    x, scale, _, mean, variance = inputs
    del attrs["momentum"], attrs["unbiased"]
    return batch_norm_gradient.apply(g, x, scale, mean, variance, name=None, **attrs)


@op(grad=_batch_norm_gradient)
def batch_norm(
    x: Variable,
    scale: Variable,
    bias: Variable,
    mean: Variable,
    variance: Variable,
    *,
    is_test: bool | None = None,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    data_layout: str = "NCHW",
    use_global_stats: bool = False,
    unbiased: bool = False,
) -> Variable:
    """Each channel standardized, times `scale`, plus `bias`.

    Test mode uses `mean` and `variance`. Training uses the batch's own, and moves those two
    toward them; with a `momentum` of 1 they stay as they are, and need not be state.
    With `unbiased`, the variance that is kept has Bessel's correction, as PyTorch's does.
    """
    common_dtype(FLOATS, x)
    channels, is_tracking = _Channels(x, data_layout), in_range("momentum", momentum, 1) < 1
    centre, spread = channels.spread(mean), channels.spread(variance)
    if not uses_running_statistics(is_test, use_global_stats):
        centre, spread = moments(x, channels.others)
        if is_tracking:
            _track(mean, centre, momentum, channels.count)
            kept = corrected(spread, channels.count) if flag("unbiased", unbiased) else spread
            _track(variance, kept, momentum, channels.count)
    gain = channels.spread(scale) * _inverse_std(spread, epsilon)
    return (x - centre) * gain + channels.spread(bias)


@op
def batch_norm_gradient(
    g: Variable,
    x: Variable,
    scale: Variable,
    mean: Variable,
    variance: Variable,
    *,
    is_test: bool | None = None,
    epsilon: float = 1e-5,
    data_layout: str = "NCHW",
    use_global_stats: bool = False,
) -> list[Variable]:
    """The gradients of `batch_norm`'s five inputs. It is one op so that it can change mode."""
    channels = _Channels(x, data_layout)
    is_fixed = uses_running_statistics(is_test, use_global_stats)
    fixed = channels.spread(mean), channels.spread(variance)
    centre, spread = fixed if is_fixed else moments(x, channels.others)
    inverse = _inverse_std(spread, epsilon)
    gain = channels.spread(scale) * inverse
    standard = (x - centre) * inverse
    for_bias, for_scale = channels.total(g), channels.total(g * standard)
    if is_fixed:
        for_statistics = [-gain * for_bias, -0.5 * gain * inverse * for_scale]
    else:
        count = maximum(as_variable(channels.count, for_bias.dtype), 1)
        g = g - for_bias / count - standard * (for_scale / count)
        for_statistics = [fill_constant(shape=mean.shape, dtype=x.dtype.name, value=0)] * 2
    vectors = [for_scale, for_bias, *for_statistics]
    return [g * gain, *(reshaped(vector, scale.shape).astype(scale.dtype) for vector in vectors)]


@op
def lrn(
    x: Variable,
    *,
    n: int = 5,
    k: float = 1.0,
    alpha: float = 1e-4,
    beta: float = 0.75,
    data_format: str = "NCHW",
) -> Variable:
    """`x / (k + alpha * s)**beta`, where s is the sum of squares over the `n` nearest channels."""
    common_dtype(FLOATS, x)
    path = Slide(channel_axis(x, data_format), integer("n", n, 1), 1, 1, (n - 1) // 2, n // 2)
    energy = reduce_sum(windowed(x * x, [path]), dim=-1)
    return x * (number("k", k) + number("alpha", alpha) * energy) ** -number("beta", beta)
