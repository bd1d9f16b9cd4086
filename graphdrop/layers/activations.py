"""Activations that take arguments, under the signatures of Paddle's `fluid.layers`."""

from __future__ import annotations

from typing import Any

from graphdrop import ops
from graphdrop.base.arguments import choice, number
from graphdrop.initializer import Constant
from graphdrop.ir.variable import Variable
from graphdrop.layers.building import fixed_size, layer, placeholders
from graphdrop.layers.weights import Attr, state_prefix, weight
from graphdrop.ops.checks import FLOATS, common_dtype
from graphdrop.ops.primitives.views import reshaped
from graphdrop.ops.rectifiers import SELU_ALPHA, SELU_SCALE
from graphdrop.ops.sliding import channel_axis


def gelu(x: Variable, approximate: bool = False, name: str | None = None) -> Variable:
    """The Gaussian error linear unit, exact or by its tanh approximation."""
    return ops.gelu(x, approximate=approximate, name=name)


def softmax(
    input: Variable, use_cudnn: bool = False, name: str | None = None, axis: int = -1
) -> Variable:
    """Softmax along `axis`. `use_cudnn` only holds its place in Paddle's argument order."""
    placeholders(use_cudnn=use_cudnn)
    return ops.softmax(input, axis=axis, name=name)


def log_softmax(
    input: Variable, axis: int | None = None, dtype: Any = None, name: str | None = None
) -> Variable:
    """The logarithm of softmax along `axis`, by default the last, of `input` cast to `dtype`."""
    with layer("log_softmax", input):
        x = input if dtype is None else input.astype(dtype)
        return ops.log_softmax(x, axis=-1 if axis is None else axis, name=name)


def mish(x: Variable, threshold: float | None = 20, name: str | None = None) -> Variable:
    """`x * tanh(softplus(x))`. It is exact throughout, so `threshold` only holds its place."""
    number("threshold", threshold or 0)
    return ops.mish(x, name=name)


def leaky_relu(x: Variable, alpha: float = 0.02, name: str | None = None) -> Variable:
    """`x` where it is positive, and `alpha * x` elsewhere."""
    return ops.leaky_relu(x, alpha=alpha, name=name)


def prelu(
    x: Variable,
    mode: str,
    param_attr: Attr = None,
    name: str | None = None,
    *,
    data_format: str = "NCHW",
) -> Variable:
    """`leaky_relu` with learned slopes NAME.w: one for "all", each "channel" or each "element"."""
    with layer("prelu", x):
        if name in ("NCHW", "NHWC"):
            raise TypeError(f"got {name!r} in the place of name; pass data_format= by keyword")
        sizes, trailing = x.shape[1:] if mode == "element" else (1,), 0
        if choice("mode", mode, ("all", "channel", "element")) == "channel":
            axis = channel_axis(x, data_format)
            sizes, trailing = (x.shape[axis],), x.ndim - 1 - axis
        shape = tuple(fixed_size(size, f"{mode}s", x) for size in sizes)
        slope_name = f"{state_prefix('prelu', name)}.w"
        slope = weight(param_attr, slope_name, shape, common_dtype(FLOATS, x), Constant(0.25))
        return ops.prelu(x, reshaped(slope, shape + (1,) * trailing), name=name)


def relu6(x: Variable, threshold: float = 6.0, name: str | None = None) -> Variable:
    """`relu(x)`, but at most `threshold`."""
    return ops.relu6(x, threshold=threshold, name=name)


def elu(x: Variable, alpha: float = 1.0, name: str | None = None) -> Variable:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    return ops.elu(x, alpha=alpha, name=name)


def selu(
    x: Variable, scale: float | None = None, alpha: float | None = None, name: str | None = None
) -> Variable:
    """`scale * elu(x, alpha)`, by default with the values that make a network self-normalizing."""
    scale, alpha = SELU_SCALE if scale is None else scale, SELU_ALPHA if alpha is None else alpha
    return ops.selu(x, scale=scale, alpha=alpha, name=name)


def swish(x: Variable, beta: float = 1.0, name: str | None = None) -> Variable:
    """`x * sigmoid(beta * x)`."""
    return ops.swish(x, beta=beta, name=name)


def silu(x: Variable, name: str | None = None) -> Variable:
    """`x * sigmoid(x)`."""
    return ops.swish(x, name=name)


def hard_sigmoid(
    x: Variable, slope: float = 0.2, offset: float = 0.5, name: str | None = None
) -> Variable:
    """`slope * x + offset`, held between 0 and 1."""
    return ops.hard_sigmoid(x, slope=slope, offset=offset, name=name)


def hard_swish(
    x: Variable,
    threshold: float = 6.0,
    scale: float = 6.0,
    offset: float = 3.0,
    name: str | None = None,
) -> Variable:
    """`x * relu6(x + offset, threshold) / scale`."""
    return ops.hard_swish(x, threshold=threshold, scale=scale, offset=offset, name=name)
