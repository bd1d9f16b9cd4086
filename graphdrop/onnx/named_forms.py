"""The forms of the named ops that ONNX has an operator for, which runtimes have fast kernels for.

Each has a condition. Where the opset lacks the operator, or ONNX Runtime would refuse these
attributes or this dtype, the op is exported through its formula instead.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import onnx

from graphdrop import ops
from graphdrop.ir.definition import OpDef
from graphdrop.ir.op import Op
from graphdrop.ir.sizes import Dim, Size, maximum
from graphdrop.ir.types import FLOAT32
from graphdrop.ir.variable import Variable
from graphdrop.onnx.builder import Builder
from graphdrop.onnx.forms import Condition, form
from graphdrop.onnx.operators.arithmetic import SAME_OP
from graphdrop.onnx.operators.windows import CONVOLUTIONS, POOLINGS
from graphdrop.ops.checks import axis_of
from graphdrop.ops.normalization import uses_running_statistics
from graphdrop.ops.random import DOWNGRADE
from graphdrop.ops.sliding import Slide, channel_axis, slides


def _on_float32(kind: str, also: Condition | None = None) -> Condition:
    """Runtimes often implement an operator for nothing else."""

    def applies(opset: int, *inputs: Variable, **attrs: Any) -> bool:
        is_usable = onnx.defs.has(kind, opset) and all(x.dtype == FLOAT32 for x in inputs)
        return is_usable and (also is None or also(opset, *inputs, **attrs))

    return applies


def _renamed(definition: OpDef, kind: str, **names: str) -> None:
    """Give an op the form `kind`, whose attributes `names` are its own. The rest are defaults."""

    def has_defaults(opset: int, *inputs: Variable, **attrs: Any) -> bool:
        rest = attrs.keys() - names.values()
        return all(attrs[key] == definition.defaults[key] for key in rest)

    @form(definition, when=_on_float32(kind, has_defaults))
    def _(b: Builder, op: Op, x: str) -> str:
        typed: Callable[[Any], Any] = int if "axis" in names else float
        return b.node(kind, x, **{name: typed(op.attrs[own]) for name, own in names.items()})


for _kind in (
    "Ceil",
    "Erf",
    "HardSwish",
    "IsNaN",
    "Mish",
    "Relu",
    "Sigmoid",
    "Softplus",
    "Softsign",
):
    _renamed(SAME_OP[_kind], _kind)
_renamed(ops.elu, "Elu", alpha="alpha")
_renamed(ops.hard_sigmoid, "HardSigmoid", alpha="slope", beta="offset")
_renamed(ops.leaky_relu, "LeakyRelu", alpha="alpha")
_renamed(ops.log_softmax, "LogSoftmax", axis="axis")
_renamed(ops.selu, "Selu", alpha="alpha", gamma="scale")
_renamed(ops.softmax, "Softmax", axis="axis")


def _keeps_shape(opset: int, x: Variable, slope: Variable) -> bool:
    pairs = zip(x.shape[::-1], slope.shape[::-1], strict=False)
    return slope.ndim <= x.ndim and all(size in (1, own) for own, size in pairs)


@form(ops.prelu, when=_on_float32("PRelu", _keeps_shape))
def _prelu(b: Builder, op: Op, x: str, slope: str) -> str:
    return b.node("PRelu", x, slope)


@form(ops.clip, when=_on_float32("Clip"))
def _clip(b: Builder, op: Op, x: str) -> str:
    return b.node("Clip", x, *(b.constant(op.attrs[key], FLOAT32) for key in ("min", "max")))


@form(ops.relu6, when=_on_float32("Clip", lambda opset, x, threshold: threshold >= 0))
def _relu6(b: Builder, op: Op, x: str) -> str:
    return b.node("Clip", x, b.constant(0, FLOAT32), b.constant(op.attrs["threshold"], FLOAT32))


@form(
    ops.gelu, when=_on_float32("Erf", lambda opset, x, approximate: opset >= 20 or not approximate)
)
def _gelu(b: Builder, op: Op, x: str) -> str:
    if b.opset >= 20:
        return b.node("Gelu", x, approximate="tanh" if op.attrs["approximate"] else "none")
    root, one, half = (b.constant(value, FLOAT32) for value in (math.sqrt(2), 1, 0.5))
    gate = b.node("Add", b.node("Erf", b.node("Div", x, root)), one)  # As runtimes look for it.
    return b.node("Mul", b.node("Mul", x, gate), half)


@form(ops.argmax, ops.argmin, when=_on_float32("ArgMax"))
def _arg_extreme(b: Builder, op: Op, x: str) -> str:
    kind = "ArgMax" if op.definition is ops.argmax else "ArgMin"
    return b.node(kind, x, axis=op.attrs["axis"] % op.inputs[0].ndim, keepdims=0)


def _is_idle(opset: int, x: Variable, *fed: Variable, **attrs: Any) -> bool:
    rate = attrs["dropout_prob"]
    is_plain = attrs["axis"] is None and attrs["seed"] is None
    return bool(attrs["is_test"]) and is_plain and isinstance(rate, int | float) and rate < 0.999999


@form(ops.dropout, when=_on_float32("Dropout", _is_idle))
def _idle_dropout(b: Builder, op: Op, x: str) -> str:
    """It stays in the file, so that it can be turned on again. A live one is its `keep_mask`."""
    rate = op.attrs["dropout_prob"]
    y = b.node("Dropout", x, b.constant(rate, FLOAT32))
    is_downgrade = op.attrs["dropout_implementation"] == DOWNGRADE
    return b.node("Mul", y, b.constant(1 - rate, FLOAT32)) if is_downgrade else y


def _is_float32_draw(opset: int, **attrs: Any) -> bool:
    return bool(attrs["dtype"] == "float32")


@form(ops.uniform_random, ops.gaussian_random, when=_is_float32_draw)
def _random(b: Builder, op: Op) -> str:
    like, attrs = b.expand(b.constant(0, FLOAT32), op.outputs[0].shape), op.attrs
    if op.definition is ops.uniform_random:
        return b.node("RandomUniformLike", like, low=float(attrs["min"]), high=float(attrs["max"]))
    return b.node("RandomNormalLike", like, mean=float(attrs["mean"]), scale=float(attrs["std"]))


@form(ops.fc, when=_on_float32("Gemm", lambda opset, *x, num_flatten_dims: num_flatten_dims == 1))
def _gemm(b: Builder, op: Op, x: str, *weights: str) -> str:
    matrix = x if op.inputs[0].ndim == 2 else b.node("Flatten", x, axis=1)
    return b.node("Gemm", matrix, *weights)


@form(ops.split, when=lambda opset, x, sections, axis: len(sections) > 1)
def _split(b: Builder, op: Op, x: str) -> list[str]:
    sections = op.attrs["sections"]
    return b.node_with("Split", x, b.shape(sections), outputs=len(sections), axis=op.attrs["axis"])


def _can_pad(opset: int, x: Variable, paddings: Sequence[Dim], mode: str, **_: Any) -> bool:
    """ONNX Runtime goes over the input only once."""
    room = [
        size - 1 - amount
        for size, amount in zip(_twice(x.shape), paddings, strict=True)
        if amount != 0
    ]
    fits = all(isinstance(spare, int) and spare >= 0 for spare in room)
    return x.ndim > 0 and (mode == "constant" or (fits and mode != "wrap"))


def _twice(shape: Sequence[Dim]) -> list[Dim]:
    return [size for size in shape for _ in range(2)]


@form(ops.pad, when=_on_float32("Pad", _can_pad))
def _pad(b: Builder, op: Op, x: str) -> str:
    paddings, value = op.attrs["paddings"], b.constant(op.attrs["pad_value"], FLOAT32)
    return b.node("Pad", x, b.shape(paddings[::2] + paddings[1::2]), value, mode=op.attrs["mode"])


def _channels_first(b: Builder, op: Op, x: str, layout: str, build: Callable[[str], str]) -> str:
    """`build(x)` for an operator that wants the channels on axis 1, wherever they are."""
    rank = op.inputs[0].ndim
    if layout[1] == "C" or rank == 2:
        return build(x)
    y = build(b.node("Transpose", x, perm=[0, rank - 1, *range(1, rank - 1)]))
    return b.node("Transpose", y, perm=[0, *range(2, rank), 1])


def _window(
    x: Variable, data_format: str, size: Any, stride: Any, dilation: Any, padding: Any
) -> dict[str, Any] | None:
    """The attributes that describe a sliding window, if they can."""
    channels = channel_axis(x, data_format, x.ndim - 2)
    axes = [axis for axis in range(1, x.ndim) if axis != channels]
    paths = slides(x, axes, size, stride, dilation, padding)
    window: dict[str, Any] = {
        "kernel_shape": [path.size for path in paths],
        "strides": [path.stride for path in paths],
    }
    if any(path.dilation != 1 for path in paths):
        window["dilations"] = [path.dilation for path in paths]
    is_same = "SAME" in str(padding).upper()
    after = [_read_after(x, path) if is_same else path.after for path in paths]
    pads = [path.before for path in paths] + after
    if not any(isinstance(amount, Size) for amount in pads):
        return {**window, "pads": pads}
    if "dilations" in window or any(path.stride > path.size for path in paths):
        return None
    return {**window, "auto_pad": "SAME_UPPER" if padding.upper() == "SAME" else "SAME_LOWER"}


def _read_after(x: Variable, path: Slide) -> Dim:
    """How much of the padding after the input some window covers."""
    padded = path.before + x.shape[path.axis] + path.after
    return maximum(path.after - (padded - path.span) % path.stride, 0)


def _convolution_window(x: Variable, weight: Variable, *bias: Variable, **attrs: Any) -> Any:
    steps = (attrs[key] for key in ("stride", "dilation", "padding"))
    return _window(x, attrs["data_format"], weight.shape[2:], *steps)


def _can_convolve(opset: int, *inputs: Variable, **attrs: Any) -> bool:
    return _convolution_window(*inputs, **attrs) is not None


@form(*CONVOLUTIONS, when=_on_float32("Conv", _can_convolve))
def _convolution(b: Builder, op: Op, x: str, *weights: str) -> str:
    window = _convolution_window(*op.inputs, **op.attrs)

    def build(x: str) -> str:
        return b.node("Conv", x, *weights, group=op.attrs["groups"], **window)

    return _channels_first(b, op, x, op.attrs["data_format"], build)


def _pool_window(x: Variable, **attrs: Any) -> Any:
    steps = (attrs[key] for key in ("pool_size", "pool_stride", "dilation", "pool_padding"))
    window = _window(x, attrs["data_format"], *steps)
    if window and attrs["ceil_mode"] and "SAME" not in str(attrs["pool_padding"]).upper():
        window["ceil_mode"] = 1
    if window and attrs["pool_type"] == "avg":
        window["count_include_pad"] = int(not attrs["exclusive"])
    return window


def _can_pool(opset: int, x: Variable, **attrs: Any) -> bool:
    if attrs["global_pooling"]:
        return True
    window = _pool_window(x, **attrs)
    if window is None or ("dilations" in window and attrs["pool_type"] == "avg" and opset < 19):
        return False
    sizes, pads = window["kernel_shape"], window.get("pads", [])
    if "ceil_mode" in window and opset < 22:  # Then a window could start past the input.
        ends = zip(sizes, window["strides"], pads[len(sizes) :], strict=True)
        if any(after + stride > size for size, stride, after in ends):
            return False
    return all(amount < size for amount, size in zip(pads, sizes * 2, strict=False))


@form(*POOLINGS, when=_on_float32("MaxPool", _can_pool))
def _pool(b: Builder, op: Op, x: str) -> str:
    def build(x: str) -> str:
        kind = "MaxPool" if op.attrs["pool_type"] == "max" else "AveragePool"
        if op.attrs["global_pooling"]:
            return b.node("Global" + kind, x)
        return b.node(kind, x, **_pool_window(*op.inputs, **op.attrs))

    return _channels_first(b, op, x, op.attrs["data_format"], build)


def _has_mode(opset: int, *inputs: Variable, **attrs: Any) -> bool:
    return opset >= 14 or uses_running_statistics(**attrs)


@form(ops.batch_norm, when=_on_float32("BatchNormalization", _has_mode))
def _batch_norm(b: Builder, op: Op, x: str, *vectors: str) -> str:
    settings: dict[str, Any] = {key: float(op.attrs[key]) for key in ("epsilon", "momentum")}
    is_fixed = uses_running_statistics(**op.attrs)
    settings |= {"outputs": 1} if is_fixed else {"outputs": 3, "training_mode": 1}

    def build(x: str) -> str:
        return b.node_with("BatchNormalization", x, *vectors, **settings)[0]

    return _channels_first(b, op, x, op.attrs["data_layout"], build)


def _has_full_weights(opset: int, x: Variable, *weights: Variable, **attrs: Any) -> bool:
    shape = x.shape[axis_of(attrs["begin_norm_axis"], x.ndim) :]
    return all(weight.shape == shape for weight in weights)


@form(ops.layer_norm, when=_on_float32("LayerNormalization", _has_full_weights))
def _layer_norm(b: Builder, op: Op, x: str, *weights: str) -> str:
    axis, epsilon = op.attrs["begin_norm_axis"], float(op.attrs["epsilon"])
    weights = weights or (b.expand(b.constant(1, FLOAT32), op.inputs[0].shape[axis:]),)
    return b.node("LayerNormalization", x, *weights, axis=axis, epsilon=epsilon)


def _is_usual_lrn(opset: int, x: Variable, n: int, alpha: float, beta: float, **_: Any) -> bool:
    return x.ndim == 4 and n % 2 == 1 and min(alpha, beta) > 0


@form(ops.lrn, when=_on_float32("LRN", _is_usual_lrn))
def _lrn(b: Builder, op: Op, x: str) -> str:
    n, k, alpha, beta = (op.attrs[key] for key in ("n", "k", "alpha", "beta"))

    def build(x: str) -> str:
        return b.node("LRN", x, size=n, bias=float(k), alpha=float(alpha * n), beta=float(beta))

    return _channels_first(b, op, x, op.attrs["data_format"], build)
