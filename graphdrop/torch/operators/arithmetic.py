"""Elementwise operators."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from graphdrop import ops
from graphdrop.ir.types import BOOL, FLOAT64, INT32
from graphdrop.ir.variable import Variable
from graphdrop.ops import where
from graphdrop.ops.activations import erfc_from_one
from graphdrop.ops.elementwise import rounded
from graphdrop.ops.promotion import as_variable
from graphdrop.torch.operators.table import Result, reads

Function = Callable[..., Variable]


def _times(x: Any, factor: Any) -> Any:
    return x if isinstance(factor, int | float) and factor == 1 else x * factor


def _truncated(x: Variable) -> Variable:
    return x if x.dtype.kind != "f" else where(x < 0, ops.ceil(x), ops.floor(x))


def _rounded(x: Variable, decimals: int = 0) -> Variable:
    if decimals:
        return _rounded(x * 10.0**decimals) / 10.0**decimals
    return rounded(x) if x.dtype.kind == "f" else x


def _divided(x: Any, y: Any, rounding_mode: str | None = None) -> Variable:
    if rounding_mode == "floor":
        return ops.floor_divide(x, y)
    if rounding_mode == "trunc":
        return ops.truncate_divide(x, y) if x.dtype.kind == "i" else _truncated(x / y)
    return ops.divide(x, y)


def _clamped(x: Variable, low: Any = None, high: Any = None) -> Variable:
    if all(isinstance(bound, int | float) for bound in (low, high)) and low <= high:
        return ops.clip(x, min=low, max=high)
    x = x if low is None else where(x < low, low, x)
    return x if high is None else where(x > high, high, x)


def _hardtanh(x: Variable, low: float, high: float) -> Variable:
    """Unlike `clamp`, it has no gradient at its bounds."""
    if low == 0 and x.dtype.kind == "f":
        return ops.relu6(x, threshold=high)
    return where(x <= low, low, where(x >= high, high, x))


def _softplus(x: Variable, beta: float, threshold: float) -> Variable:
    y = ops.softplus(x) if beta == 1 else ops.softplus(x * beta) / beta
    return y if threshold >= 20 else where(x * beta > threshold, x, y)


def _elu(x: Variable, alpha: float, scale: float, input_scale: float) -> Variable:
    if input_scale != 1:
        return _elu(x * input_scale, alpha * input_scale, scale / input_scale, 1)
    return ops.elu(x, alpha=alpha) if scale == 1 else ops.selu(x, scale=scale, alpha=alpha)


def _atan2(y: Variable, x: Variable) -> Variable:
    """By the smaller ratio, so that the gradient is finite on both axes."""
    is_steep = abs(y) > abs(x)
    top, bottom = where(is_steep, x, y), where(is_steep, y, x)
    angle = ops.atan(top / where(bottom == 0, 1, bottom))
    half_turn = where(_has_sign_bit(y), -math.pi, as_variable(math.pi, y.dtype))
    return where(is_steep, half_turn / 2 - angle, where(_has_sign_bit(x), angle + half_turn, angle))


def _has_sign_bit(x: Variable) -> Variable:
    return (x < 0) | (1 / x < 0)


# Their tensors are first cast to the result's dtype.
_ARITHMETIC: dict[str, Function] = {
    "add": lambda x, y, alpha=1: ops.add(x, _times(y, alpha)),
    "sub": lambda x, y, alpha=1: ops.subtract(x, _times(y, alpha)),
    "mul": ops.multiply,
    "div": _divided,
    "floor_divide": ops.floor_divide,
    "remainder": ops.remainder,
    "fmod": ops.fmod,
    "pow": operator.pow,
    "maximum max.other": ops.maximum,
    "minimum min.other": ops.minimum,
    "fmax": lambda x, y: where((x >= y) | ops.isnan(y), x, y),
    "fmin": lambda x, y: where((x <= y) | ops.isnan(y), x, y),
    "copysign": lambda x, y: where(_has_sign_bit(as_variable(y)), -abs(x), abs(x)),
    "atan2": _atan2,
    "clamp": _clamped,
    "neg": ops.negative,
    "abs": ops.abs,
    "sign": ops.sign,
    "floor": lambda x: ops.floor(x) if x.dtype.kind == "f" else x,
    "ceil": lambda x: ops.ceil(x) if x.dtype.kind == "f" else x,
    "trunc": _truncated,
    "round": _rounded,
    "reciprocal": lambda x: 1 / x,
    "sqrt": ops.sqrt,
    "rsqrt": lambda x: 1 / ops.sqrt(x),
    "exp": ops.exp,
    "exp2": lambda x: 2.0**x,
    "expm1": ops.expm1,
    "log": ops.log,
    "log2": lambda x: ops.log(x) / math.log(2),
    "log10": lambda x: ops.log(x) / math.log(10),
    "log1p": ops.log1p,
    "erf": ops.erf,
    "erfc": lambda x: where(x < 1, 1 - ops.erf(x), erfc_from_one(ops.clip(x, min=1, max=30))),
    "hypot": lambda x, y: ops.root_of_squares(x.astype(FLOAT64) ** 2 + y.astype(FLOAT64) ** 2),
    **{f.name: f for f in (ops.sin, ops.cos, ops.tan, ops.asin, ops.acos, ops.atan)},
    **{f.name: f for f in (ops.sinh, ops.cosh, ops.tanh, ops.asinh, ops.acosh, ops.atanh)},
    "relu": ops.relu,
    "leaky_relu": lambda x, slope: ops.leaky_relu(x, alpha=slope),
    "_prelu_kernel": ops.prelu,
    "hardtanh": _hardtanh,
    "elu": _elu,
    "gelu": lambda x, approximate: ops.gelu(x, approximate=approximate == "tanh"),
    "sigmoid": ops.sigmoid,
    "log_sigmoid": ops.logsigmoid,
    "hardsigmoid": partial(ops.hard_sigmoid, slope=1 / 6),
    "hardswish": ops.hard_swish,
    "silu": ops.swish,
    "mish": ops.mish,
    "softplus": _softplus,
}
_COMPARISONS: dict[str, Function] = {
    "eq": ops.equal,
    "ne": ops.not_equal,
    "lt": ops.less_than,
    "le": ops.less_equal,
    "gt": ops.greater_than,
    "ge": ops.greater_equal,
    "isnan": ops.isnan,
    "isinf": lambda x: abs(x) == math.inf,
    "signbit": _has_sign_bit,
}
_LOGIC: dict[str, Function] = {
    "and": ops.logical_and,
    "or": ops.logical_or,
    "xor": ops.logical_xor,
    "not": ops.logical_not,
}


def _arithmetic(function: Function, result: Result, *args: Any, **kwargs: Any) -> Variable:
    dtype = INT32 if result.dtype == BOOL else result.dtype
    operands = (x.astype(dtype) if isinstance(x, Variable) else x for x in args)
    return result.wrapped(function(*operands, **kwargs))


def _comparison(function: Function, result: Result, *args: Any) -> Variable:
    return function(*(x.astype(INT32) if _is_bool(x) else x for x in args))


def _logic(function: Function, result: Result, *args: Any) -> Variable:
    if result.dtype != BOOL:
        raise ValueError("graphdrop has no operators on the bits of integers")
    return function(*(as_variable(x).astype(BOOL) for x in args))


def _is_bool(value: Any) -> bool:
    return isinstance(value, Variable) and value.dtype == BOOL


for _names, _function in _ARITHMETIC.items():
    reads(_names)(partial(_arithmetic, _function))
for _names, _function in _COMPARISONS.items():
    reads(_names)(partial(_comparison, _function))
for _names, _function in _LOGIC.items():
    reads(f"logical_{_names} bitwise_{_names}")(partial(_logic, _function))


@reads("where.self")
def _where(result: Result, condition: Variable, x: Variable, y: Variable) -> Variable:
    return where(condition.astype(BOOL), x.astype(result.dtype), y.astype(result.dtype))
