"""The writers of the named ops that ONNX has an operator for, which runtimes have fast kernels for.

Each has a condition. Where the opset lacks the operator, or ONNX Runtime would refuse these
attributes or this dtype, the op is exported through its formula instead.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from graphdrop import ops
from graphdrop.ir.op import Op
from graphdrop.ir.sizes import Dim, Shape, is_nonnegative, product
from graphdrop.ir.types import FLOAT16, FLOAT32
from graphdrop.ir.variable import Variable
from graphdrop.onnx.exporter.builder import Builder
from graphdrop.onnx.exporter.primitives import WRITERS, Condition, writes
from graphdrop.onnx.standard import ATTRIBUTES, SAME_OP
from graphdrop.ops.checks import axes_of, axis_of
from graphdrop.ops.contraction import parsed_equation
from graphdrop.ops.normalization import uses_running_statistics
from graphdrop.ops.primitives.reductions import Axes
from graphdrop.ops.random import DOWNGRADE
from graphdrop.ops.sliding import channel_axis


def on_floats(kind: str, also: Condition | None = None) -> Condition:
    """On float32 or float16 alone: runtimes often implement an operator for nothing else."""

    def applies(opset: int, *inputs: Variable, **attrs: Any) -> bool:
        dtypes = {x.dtype for x in inputs}
        is_usable = onnx.defs.has(kind, opset) and dtypes in ({FLOAT32}, {FLOAT16})
        return is_usable and (also is None or also(opset, *inputs, **attrs))

    return applies


# The attributes with a number per axis, whose defaults only the standard's text gives.
_PER_AXIS_DEFAULTS = {"strides": 1, "dilations": 1, "pads": 0, "output_padding": 0}


def brief_node(b: Builder, kind: str, *inputs: str, outputs: int = 1, **attributes: Any) -> str:
    """The first result of a node without the attributes that are at their defaults."""
    defaults = _defaults(kind, b.opset)

    def is_default(name: str, value: Any) -> bool:
        if name in _PER_AXIS_DEFAULTS:
            return set(value) == {_PER_AXIS_DEFAULTS[name]}
        return defaults.get(name) == onnx.helper.make_attribute(name, value)

    given = {name: value for name, value in attributes.items() if not is_default(name, value)}
    return b.node_with(kind, *inputs, outputs=outputs, **given)[0]


@functools.cache
def _defaults(kind: str, opset: int) -> dict[str, onnx.AttributeProto]:
    attributes = onnx.defs.get_schema(kind, opset).attributes
    return {name: attribute.default_value for name, attribute in attributes.items()}


def _write_as(kind: str, takes_float16: bool = True) -> None:
    """For the op that is `kind`, if the attributes which ONNX lacks have their defaults."""
    definition, known = SAME_OP[kind], ATTRIBUTES.get(kind, {})

    def is_plain(opset: int, x: Variable, **attrs: Any) -> bool:
        rest = attrs.keys() - {own for own, _ in known.values()}
        has_defaults = all(attrs[key] == definition.defaults[key] for key in rest)
        return has_defaults and (takes_float16 or x.dtype != FLOAT16)

    @writes(definition, when=on_floats(kind, is_plain))
    def _(b: Builder, op: Op, x: str) -> str:
        attrs: dict[str, Any] = {
            name: type(default)(op.attrs[own]) for name, (own, default) in known.items()
        }
        return brief_node(b, kind, x, **attrs)


for _kind in (
    *("Ceil", "Elu", "Erf", "HardSigmoid", "HardSwish", "IsNaN", "LeakyRelu", "LogSoftmax"),
    *("Mish", "Relu", "Selu", "Sigmoid", "Softmax", "Softsign"),
):
    _write_as(_kind)
_write_as("Softplus", takes_float16=False)  # ONNX Runtime's is infinite from 88.75 on.


def _keeps_shape(opset: int, x: Variable, slope: Variable) -> bool:
    pairs = zip(x.shape[::-1], slope.shape[::-1], strict=False)
    return slope.ndim <= x.ndim and all(size in (1, own) for own, size in pairs)


@writes(ops.prelu, when=on_floats("PRelu", _keeps_shape))
def _prelu(b: Builder, op: Op, x: str, slope: str) -> str:
    return b.node("PRelu", x, slope)


@writes(ops.clip, when=on_floats("Clip"))
def _clip(b: Builder, op: Op, x: str) -> str:
    return b.node(
        "Clip", x, *(b.constant(op.attrs[key], op.inputs[0].dtype) for key in ("min", "max"))
    )


@writes(ops.relu6, when=on_floats("Clip", lambda opset, x, threshold: threshold >= 0))
def _relu6(b: Builder, op: Op, x: str) -> str:
    bounds = (b.constant(bound, op.inputs[0].dtype) for bound in (0, op.attrs["threshold"]))
    return b.node("Clip", x, *bounds)


@writes(
    ops.gelu, when=on_floats("Erf", lambda opset, x, approximate: opset >= 20 or not approximate)
)
def _gelu(b: Builder, op: Op, x: str) -> str:
    if b.opset >= 20:
        return brief_node(b, "Gelu", x, approximate="tanh" if op.attrs["approximate"] else "none")
    root, one, half = (b.constant(value, op.inputs[0].dtype) for value in (math.sqrt(2), 1, 0.5))
    gate = b.node("Add", b.node("Erf", b.node("Div", x, root)), one)  # As runtimes look for it.
    return b.node("Mul", b.node("Mul", x, gate), half)


@writes(ops.argmax, ops.argmin, when=on_floats("ArgMax"))
def _arg_extreme(b: Builder, op: Op, x: str) -> str:
    kind = "ArgMax" if op.definition is ops.argmax else "ArgMin"
    return b.node(kind, x, axis=op.attrs["axis"] % op.inputs[0].ndim, keepdims=0)


def _is_idle(opset: int, x: Variable, *fed: Variable, **attrs: Any) -> bool:
    rate = attrs["dropout_prob"]
    is_plain = attrs["axis"] is None and attrs["seed"] is None
    return bool(attrs["is_test"]) and is_plain and isinstance(rate, int | float) and rate < 0.999999


@writes(ops.dropout, when=on_floats("Dropout", _is_idle))
def _idle_dropout(b: Builder, op: Op, x: str) -> str:
    """It stays in the file, so that it can be turned on again. A live one is its `keep_mask`."""
    rate = op.attrs["dropout_prob"]
    y = b.node("Dropout", x, b.constant(rate, FLOAT32))
    is_downgrade = op.attrs["dropout_implementation"] == DOWNGRADE
    return b.node("Mul", y, b.constant(1 - rate, op.inputs[0].dtype)) if is_downgrade else y


def _is_float32_draw(opset: int, **attrs: Any) -> bool:
    return bool(attrs["dtype"] == "float32")


@writes(ops.uniform_random, ops.gaussian_random, when=_is_float32_draw)
def _random(b: Builder, op: Op) -> str:
    like, attrs = b.expand(b.constant(0, FLOAT32), op.outputs[0].shape), op.attrs
    if op.definition is ops.uniform_random:
        return b.node("RandomUniformLike", like, low=float(attrs["min"]), high=float(attrs["max"]))
    return b.node("RandomNormalLike", like, mean=float(attrs["mean"]), scale=float(attrs["std"]))


def _is_product(opset: int, x: Variable, *weights: Variable, num_flatten_dims: int) -> bool:
    return x.dtype.kind == "f" and num_flatten_dims in (1, x.ndim - 1)


@writes(ops.fc, when=_is_product)
def _fully_connected(b: Builder, op: Op, x: str, weight: str, *bias: str) -> str:
    if op.attrs["num_flatten_dims"] < op.inputs[0].ndim - 1:
        x = b.node("Flatten", x)
    if bias and op.outputs[0].ndim == 2:
        return b.node("Gemm", x, weight, *bias)
    y = b.node("MatMul", x, weight)
    return b.node("Add", y, *bias) if bias else y


def _is_one_product(opset: int, x: Variable, y: Variable, **attrs: Any) -> bool:
    """Gemm's `alpha` is a float32."""
    is_gemm = x.ndim == y.ndim == 2 and (x.dtype.itemsize < 8 or attrs["alpha"] == 1)
    is_plain = attrs == ops.matmul.defaults and min(x.ndim, y.ndim) > 1
    return x.dtype.kind == "f" and x.dtype == y.dtype and (is_gemm or is_plain)


@writes(ops.matmul, when=_is_one_product)
def _matmul(b: Builder, op: Op, x: str, y: str) -> str:
    if op.attrs == ops.matmul.defaults:
        return b.node("MatMul", x, y)
    flags = {"transA": int(op.attrs["transpose_x"]), "transB": int(op.attrs["transpose_y"])}
    return brief_node(b, "Gemm", x, y, alpha=float(op.attrs["alpha"]), **flags)


def _fits_float16(opset: int, x: Variable, scale: float, bias: float, **_: Any) -> bool:
    """With a bias there would be two roundings, which may cancel. Wider floats need no writer."""
    limits = np.finfo(FLOAT16)
    return x.dtype == FLOAT16 and not bias and float(limits.tiny) <= abs(scale) <= float(limits.max)


@writes(ops.scale, when=_fits_float16)
def _scale(b: Builder, op: Op, x: str) -> str:
    return b.node("Mul", x, b.constant(op.attrs["scale"], FLOAT16))


def _has_elements(opset: int, x: Variable, dim: Axes, **_: Any) -> bool:
    axes = axes_of(dim, x.ndim)
    return x.dtype.kind == "f" and bool(axes) and all(x.shape[axis] != 0 for axis in axes)


writes(ops.reduce_mean, when=_has_elements)(WRITERS[ops.reduce_sum])


@writes(ops.squeeze_all)
def _squeeze_all(b: Builder, op: Op, x: str) -> str:
    return b.node("Squeeze", x)


@writes(ops.split, when=lambda opset, x, sections, axis: len(sections) > 1)
def _split(b: Builder, op: Op, x: str) -> list[str]:
    sections = op.attrs["sections"]
    return b.node_with("Split", x, b.shape(sections), outputs=len(sections), axis=op.attrs["axis"])


def _can_pad(
    opset: int, x: Variable, *value: Variable, paddings: Sequence[Dim], mode: str, **attrs: Any
) -> bool:
    if mode == "reflect" and not attrs["reflects_once"]:  # ONNX Runtime reflects only once.
        margins = [(x.shape[i // 2], amount) for i, amount in enumerate(paddings) if amount != 0]
        return x.ndim > 0 and all(is_nonnegative(size - 1 - amount) for size, amount in margins)
    return x.ndim > 0 and (mode != "wrap" or opset >= 19)


@writes(ops.pad, when=_can_pad)
def _pad(b: Builder, op: Op, x: str, *value: str) -> str:
    paddings, mode = op.attrs["paddings"], op.attrs["mode"]
    if mode == "constant" and not value:
        value = (b.constant(op.attrs["pad_value"], op.inputs[0].dtype),)
    return brief_node(b, "Pad", x, b.shape(paddings[::2] + paddings[1::2]), *value, mode=mode)


@writes(ops.tile)
def _tile(b: Builder, op: Op, x: str) -> str:
    return b.node("Tile", x, b.shape(op.attrs["repeats"]))


def _can_contract(opset: int, *operands: Variable, equation: str) -> bool:
    """ONNX Runtime crashes on the diagonal of an empty tensor."""
    terms = zip(operands, parsed_equation(equation, operands)[0], strict=True)
    return all(
        labels.isascii() and (len(set(labels)) == x.ndim or is_nonnegative(product(x.shape) - 1))
        for x, labels in terms
    )


@writes(ops.einsum, when=_can_contract)
def _einsum(b: Builder, op: Op, *operands: str) -> str:
    """In full: ONNX Runtime takes no ellipses of unequal length, nor every implicit result."""
    subscripts, wanted = parsed_equation(op.attrs["equation"], op.inputs)
    return b.node("Einsum", *operands, equation=f"{','.join(subscripts)}->{wanted}")


def channels_first_node(b: Builder, op: Op, kind: str, x: str, *others: str, **attrs: Any) -> str:
    """`brief_node` for an operator that wants the channels on axis 1, wherever `op` has them."""
    rank, layout = op.inputs[0].ndim, op.attrs.get("data_format") or op.attrs["data_layout"]
    if layout[1] == "C" or rank == 2:
        return brief_node(b, kind, x, *others, **attrs)
    x = b.node("Transpose", x, perm=[0, rank - 1, *range(1, rank - 1)])
    y = brief_node(b, kind, x, *others, **attrs)
    return b.node("Transpose", y, perm=[0, *range(2, rank), 1])


def _has_mode(opset: int, *inputs: Variable, **attrs: Any) -> bool:
    return opset >= 14 or uses_running_statistics(**attrs)


@writes(ops.batch_norm, when=on_floats("BatchNormalization", _has_mode))
def _batch_norm(b: Builder, op: Op, x: str, *vectors: str) -> str:
    settings: dict[str, Any] = {key: float(op.attrs[key]) for key in ("epsilon", "momentum")}
    if not uses_running_statistics(**op.attrs):
        settings |= {"outputs": 3, "training_mode": 1}
    return channels_first_node(b, op, "BatchNormalization", x, *vectors, **settings)


def _completed(b: Builder, op: Op, weights: Sequence[str], shape: Shape, count: int) -> list[str]:
    """A norm's first `count` weights, with ones and zeros for any that it lacks."""
    missing = (1, 0)[len(weights) : count]
    return [
        *weights,
        *(b.expand(b.constant(value, op.inputs[0].dtype), shape) for value in missing),
    ]


def _has_full_weights(opset: int, x: Variable, *weights: Variable, **attrs: Any) -> bool:
    shape = x.shape[axis_of(attrs["begin_norm_axis"], x.ndim) :]
    return all(weight.shape == shape for weight in weights)


@writes(ops.rms_norm, when=on_floats("RMSNormalization", _has_full_weights))
@writes(ops.layer_norm, when=on_floats("LayerNormalization", _has_full_weights))
def _norm_of_last_axes(b: Builder, op: Op, x: str, *weights: str) -> str:
    kind = "RMSNormalization" if op.definition is ops.rms_norm else "LayerNormalization"
    axis, epsilon = op.attrs["begin_norm_axis"], float(op.attrs["epsilon"])
    full = _completed(b, op, weights, op.inputs[0].shape[axis:], 1)
    return brief_node(b, kind, x, *full, axis=axis, epsilon=epsilon)


def _has_channel_weights(opset: int, x: Variable, *weights: Variable, **attrs: Any) -> bool:
    """The operator of opset 18, which has a weight per group, is deprecated."""
    shape = (x.shape[channel_axis(x, attrs["data_layout"])],)
    return opset >= 21 and all(weight.shape == shape for weight in weights)


@writes(ops.group_norm, when=on_floats("GroupNormalization", _has_channel_weights))
@writes(ops.instance_norm, when=on_floats("InstanceNormalization"))
def _norm_of_channels(b: Builder, op: Op, x: str, *weights: str) -> str:
    image, layout, epsilon = op.inputs[0], op.attrs["data_layout"], float(op.attrs["epsilon"])
    full = _completed(b, op, weights, (image.shape[channel_axis(image, layout)],), 2)
    if op.definition is ops.instance_norm:
        return channels_first_node(b, op, "InstanceNormalization", x, *full, epsilon=epsilon)
    settings = {"epsilon": epsilon, "num_groups": op.attrs["groups"]}
    return channels_first_node(b, op, "GroupNormalization", x, *full, **settings)


def _is_usual_lrn(opset: int, x: Variable, n: int, alpha: float, beta: float, **_: Any) -> bool:
    return x.ndim == 4 and n % 2 == 1 and min(alpha, beta) > 0


@writes(ops.lrn, when=on_floats("LRN", _is_usual_lrn))
def _lrn(b: Builder, op: Op, x: str) -> str:
    k, alpha, beta = (float(op.attrs[key]) for key in ("k", "alpha", "beta"))
    size = op.attrs["n"]
    return channels_first_node(b, op, "LRN", x, size=size, bias=k, alpha=alpha * size, beta=beta)
