"""Operators that map each position on its own, activations among them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from graphdrop import ops
from graphdrop.ir.definition import OpDef
from graphdrop.ir.types import FLOAT64
from graphdrop.ir.variable import Variable
from graphdrop.onnx.importer.files import dtype_of
from graphdrop.onnx.importer.operators.node import Node, reads, supported
from graphdrop.onnx.standard import ATTRIBUTES, SAME_OP
from graphdrop.ops.checks import ANY, common_dtype
from graphdrop.ops.elementwise import rounded
from graphdrop.ops.primitives.casting import widened
from graphdrop.ops.primitives.views import reshaped


def _folded(combine: OpDef, *inputs: Variable) -> Variable:
    return functools.reduce(combine, inputs)


_FORMULAS: dict[str, Callable[..., Variable]] = {
    "Max": functools.partial(_folded, ops.maximum),
    "Min": functools.partial(_folded, ops.minimum),
    "Sum": functools.partial(_folded, ops.add),
    "Mean": lambda *inputs: _folded(ops.add, *inputs) / len(inputs),
    "Reciprocal": lambda x: 1 / x,
    "Round": rounded,
}


@reads(*SAME_OP)
def _same_op(node: Node, *inputs: Variable, **given: Any) -> Variable:
    common_dtype(ANY, *inputs)
    known = ATTRIBUTES.get(node.kind, {})
    attrs = {own: given.get(name, default) for name, (own, default) in known.items()}
    return SAME_OP[node.kind](*inputs, **attrs)


@reads(*_FORMULAS)
def _formula(node: Node, *inputs: Variable) -> Variable:
    dtype = common_dtype(ANY, *inputs)
    return _FORMULAS[node.kind](*map(widened, inputs)).astype(dtype)


@reads("Mul")
def _multiply(node: Node, a: Variable, b: Variable) -> Variable:
    """A constant factor becomes a `scale`, which passes can move into the weights."""
    is_float = common_dtype(ANY, a, b).kind == "f"
    for x, other in ((a, b), (b, a)):
        factor = node.scalar(other) if is_float and other.ndim <= x.ndim else None
        if factor is not None and math.isfinite(factor):
            return ops.scale(x, scale=factor)
    return a * b


@reads("Div")
def _divide(node: Node, a: Variable, b: Variable) -> Variable:
    return a / b if common_dtype(ANY, a, b).kind == "f" else ops.truncate_divide(a, b)


@reads("Mod")
def _modulo(node: Node, a: Variable, b: Variable, *, fmod: int = 0) -> Variable:
    common_dtype(ANY, a, b)
    return ops.fmod(a, b) if supported("fmod", fmod, 0, 1) else a % b


@reads("Pow")
def _power(node: Node, x: Variable, exponent: Variable) -> Variable:
    factor = node.scalar(exponent) if exponent.ndim <= x.ndim else None
    if x.dtype.kind == "f":
        if factor is not None and math.isfinite(factor):
            return ops.pow(x, factor=factor)
        base = x if exponent.dtype == x.dtype else widened(x)
        return ops.power(base, exponent.astype(base.dtype)).astype(x.dtype)
    if isinstance(factor, int) and factor >= 0:
        return ops.pow(x, factor=factor)
    power = ops.power(x.astype(FLOAT64), exponent.astype(FLOAT64))
    # A power of whole numbers is whole, whatever its last bit says.
    is_whole = (exponent >= 0) & (ops.floor(exponent) == exponent)
    return ops.where(is_whole, ops.floor(power + 0.5), power).astype(x.dtype)


@reads("Where")
def _where(node: Node, condition: Variable, x: Variable, y: Variable) -> Variable:
    common_dtype(ANY, x, y)
    return ops.where(condition, x, y)


@reads("Clip")
def _clip(
    node: Node, x: Variable, low: Variable | None = None, high: Variable | None = None
) -> Variable:
    least, most = (None if bound is None else node.scalar(bound) for bound in (low, high))
    if least is not None and most is not None and least <= most:
        return ops.clip(x, min=least, max=most)
    # Before opset 11 the bounds are float32 attributes, whatever the input's type.
    x = x if low is None else ops.maximum(x, reshaped(low, ()).astype(x.dtype))
    return x if high is None else ops.minimum(x, reshaped(high, ()).astype(x.dtype))


@reads("IsInf")
def _is_infinite(
    node: Node, x: Variable, *, detect_negative: int = 1, detect_positive: int = 1
) -> Variable:
    return (x == -math.inf) & bool(detect_negative) | (x == math.inf) & bool(detect_positive)


# `saturate` and `round_mode` apply only to 8-bit floats, which are refused.
@reads("Cast")
def _cast(node: Node, x: Variable, *, to: int, saturate: int = 1, round_mode: str = "") -> Variable:
    return x.astype(dtype_of(to))


@reads("CastLike")
def _cast_like(
    node: Node, x: Variable, like: Variable, *, saturate: int = 1, round_mode: str = ""
) -> Variable:
    return x.astype(like.dtype)


@reads("Gelu")
def _gelu(node: Node, x: Variable, *, approximate: str = "none") -> Variable:
    return ops.gelu(x, approximate=supported("approximate", approximate, "none", "tanh") == "tanh")


@reads("Celu")
def _celu(node: Node, x: Variable, *, alpha: float = 1.0) -> Variable:
    wide = widened(x)
    negative = alpha * ops.expm1(ops.minimum(wide, 0) / alpha)
    return ops.where(wide > 0, wide, negative).astype(x.dtype)


@reads("ThresholdedRelu")
def _thresholded_relu(node: Node, x: Variable, *, alpha: float = 1.0) -> Variable:
    return ops.where(x > alpha, x, 0)
