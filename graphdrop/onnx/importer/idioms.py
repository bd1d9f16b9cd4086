"""Recognises the chains that exporters write for one of our ops, so that passes and kernels see it.

Each node's result is offered to the idioms as soon as it is built. A match only builds another
op, so whatever else reads the middle of the chain still can, and what nothing reads is dropped.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeAlias

from graphdrop import ops
from graphdrop.ir.op import Op
from graphdrop.ir.types import FLOAT64
from graphdrop.ir.variable import Variable
from graphdrop.onnx.importer.operators.node import Node
from graphdrop.ops import add, cast, divide, multiply, reduce_mean, where
from graphdrop.ops.checks import axes_of
from graphdrop.ops.random import DOWNGRADE, UPSCALE
from graphdrop.transforms.patterns import TOLERANCES, Matcher, Pattern

# Given what its pattern found, an idiom builds the replacement, or gives None to decline.
Idiom: TypeAlias = Callable[..., Variable | None]

_IDIOMS: list[tuple[Pattern, Idiom]] = []


def recognised(node: Node, value: Variable) -> Variable:
    """`value`, or the same computed by a named op."""
    matcher = Matcher(node.scalar, value)
    for pattern, build in _IDIOMS:
        for found in matcher.matches(pattern, value, {}):
            replacement = build(**found)
            if replacement is not None and replacement.type == value.type:
                return replacement
    return value


def idiom(pattern: Pattern) -> Callable[[Idiom], Idiom]:
    def register(build: Idiom) -> Idiom:
        _IDIOMS.append((pattern, build))
        return build

    return register


def _op_of(value: Variable) -> Op:
    assert value.producer is not None
    return value.producer


def _are_tensors(*values: Any) -> bool:
    return all(isinstance(value, Variable) for value in values)


@idiom((add, ("product", ops.matmul, "x", "weight"), "bias"))
def _fully_connected(product: Variable, x: Any, weight: Any, bias: Any) -> Variable | None:
    is_plain = _op_of(product).attrs == ops.matmul.defaults and product.dtype.kind == "f"
    if not (is_plain and _are_tensors(x, weight, bias)):
        return None
    if x.ndim < 2 or weight.ndim != 2 or bias.shape != weight.shape[1:]:
        return None
    return ops.fc(x, weight, bias, num_flatten_dims=x.ndim - 1)


def _gated(curve: Pattern) -> list[Pattern]:
    """`x * (1 + curve) / 2`, however it is grouped."""
    gate = (add, curve, 1.0)
    groupings = (("x", gate, 0.5), ("x", 0.5, gate), (gate, 0.5, "x"))
    products = [(multiply, (multiply, first, second), last) for first, second, last in groupings]
    return [*products, (multiply, "x", (add, (multiply, curve, 0.5), 0.5))]


_OVER_ROOT_TWO = [(divide, "x", math.sqrt(2)), (multiply, "x", math.sqrt(0.5))]
_CUBE = [(ops.pow, "x", 3.0), (multiply, "x", (multiply, "x", "x"))]
_CUBIC = (multiply, (add, "x", (multiply, _CUBE, 0.044715)), math.sqrt(2 / math.pi))


@idiom(_gated((ops.erf, _OVER_ROOT_TWO)))
def _gelu(x: Any) -> Variable | None:
    return ops.gelu(x) if _are_tensors(x) else None


@idiom(_gated((ops.tanh, _CUBIC)))
def _approximate_gelu(x: Any) -> Variable | None:
    return ops.gelu(x, approximate=True) if _are_tensors(x) else None


_CENTRED = (ops.subtract, "x", ("mean", reduce_mean, "x"))
_VARIANCE = ("variance", reduce_mean, [(ops.pow, _CENTRED, 2.0), (multiply, _CENTRED, _CENTRED)])
_STANDARDIZED = (divide, _CENTRED, (ops.sqrt, (add, _VARIANCE, "epsilon")))


@idiom((add, (multiply, _STANDARDIZED, "scale"), "bias"))
def _layer_norm(
    x: Any, mean: Variable, variance: Variable, epsilon: Any, scale: Any, bias: Any
) -> Variable | None:
    if not (_are_tensors(x, scale, bias) and isinstance(epsilon, float) and epsilon >= 0):
        return None
    over = _op_of(mean).attrs
    first = x.ndim - len(axes := axes_of(over["dim"], x.ndim))
    is_trailing = over["keep_dim"] and axes and min(axes) == first
    if not (is_trailing and over == _op_of(variance).attrs):
        return None
    if not scale.shape == bias.shape == x.shape[first:]:
        return None
    return ops.layer_norm(x, scale, bias, begin_norm_axis=first, epsilon=epsilon)


@idiom((ops.reshape, ("rows", ops.softmax, (ops.reshape, "x"))))
def _softmax(rows: Variable, x: Any) -> Variable | None:
    """How the version converter writes an old softmax whose input's rank it does not know."""
    if not (_are_tensors(x) and x.shape[-1:] == rows.shape[-1:]):
        return None
    return ops.softmax(x) if _op_of(rows).attrs["axis"] == -1 else None


_SHIFTED = (ops.subtract, "x", ("peak", ops.reduce_max, "x"))


@idiom((ops.subtract, _SHIFTED, (ops.log, ("total", ops.reduce_sum, (ops.exp, _SHIFTED)))))
def _log_softmax(x: Any, peak: Variable, total: Variable) -> Variable | None:
    dim = _op_of(peak).attrs["dim"]
    is_alike = dim == _op_of(total).attrs["dim"] and len(dim) == 1
    if not (is_alike and _are_tensors(x) and x.ndim == peak.ndim == total.ndim):
        return None
    return ops.log_softmax(x, axis=dim[0])


_MAGNITUDES = ("magnitudes", ops.abs, "x")
_POWERS = [
    (ops.pow, [_MAGNITUDES, "x"], "p"),
    (multiply, _MAGNITUDES, _MAGNITUDES),
    (multiply, "x", "x"),
]
_SUM_OF_POWERS = ("total", ops.reduce_sum, _POWERS)


@idiom([(ops.sqrt, _SUM_OF_POWERS), (ops.pow, _SUM_OF_POWERS, "root")])
def _norm(
    x: Any, total: Variable, p: float = 2.0, root: float = 0.5, magnitudes: Variable | None = None
) -> Variable | None:
    """Spelt out, a norm has no gradient at 0, where the model that was exported has 0."""
    is_norm = p > 1 and (magnitudes is not None or p % 2 == 0)
    if not (
        is_norm
        and _are_tensors(x)
        and math.isclose(root * p, 1, rel_tol=TOLERANCES.get(x.dtype, 0))
    ):
        return None
    return ops.reduce_norm(x, p=p, **_op_of(total).attrs)


_SQUARES = [(ops.pow, "x", 2.0), (multiply, "x", "x")]
_MOMENT = [(reduce_mean, _SQUARES), (ops.reduce_sum, _SQUARES)]
_CORRECTED = [_MOMENT, (multiply, _MOMENT, "count")]
_SPREAD = [_CORRECTED, (divide, _CORRECTED, "freedom")]


@idiom(("root", ops.sqrt, [_SPREAD, (ops.reshape, _SPREAD)]))
def _deviation(root: Variable, **_: Any) -> Variable:
    """A standard deviation or root mean square is a scaled norm, with the same gradient at 0."""
    return ops.root_of_squares(*_op_of(root).inputs)


_UNIFORM = ("uniform", ops.uniform_random)
_FED_KEEP = (ops.subtract, 1.0, "rate")
_KEPT = (ops.less_than, _UNIFORM, [_FED_KEEP, "keep"])
_FED_FACTOR = (divide, 1.0, _FED_KEEP)


@idiom((divide, ("kept", cast, (ops.less_than, _UNIFORM, "keep")), "keep"))
def _scaled_mask(kept: Variable, uniform: Variable, keep: Any) -> Variable | None:
    """PyTorch's Dropout2d and its kin multiply by this, which is the dropout of ones."""
    ones = ops.fill_constant(shape=kept.shape, dtype=kept.dtype.name, value=1.0)
    return _dropout(ones, uniform, UPSCALE, keep) if isinstance(keep, float) and keep else None


@idiom((divide, (multiply, "x", (cast, (ops.less_than, _UNIFORM, "keep"))), "keep"))
def _masked_then_scaled(x: Any, uniform: Variable, keep: Any) -> Variable | None:
    """Dropout or stochastic depth written by hand, as `x * mask / keep`."""
    return _dropout(x, uniform, UPSCALE, keep) if isinstance(keep, float) and keep else None


@idiom((multiply, "x", ("noise", ops.dropout, ("ones", ops.fill_constant))))
def _shared_mask(x: Any, noise: Variable, ones: Variable) -> Variable | None:
    if _op_of(ones).attrs["value"] != 1 or not _covers(x, noise):
        return None
    return ops.dropout(x, **{**_op_of(noise).attrs, "axis": _varying_axes(x, noise)})


@idiom((where, _KEPT, (multiply, "x", [_FED_FACTOR, (cast, _FED_FACTOR)]), 0.0))
def _fed_upscale(x: Any, uniform: Variable, rate: Any, keep: Any = None) -> Variable | None:
    return _dropout(x, uniform, UPSCALE, rate=rate) if keep is None else None


@idiom((where, (ops.less_than, _UNIFORM, "keep"), (multiply, "x", "factor"), 0.0))
def _upscale(x: Any, uniform: Variable, keep: Any, factor: Any) -> Variable | None:
    if not (isinstance(keep, float) and isinstance(factor, float)):
        return None
    restores_mean = math.isclose(keep * factor, 1, rel_tol=1e-6) or keep == factor == 0
    return _dropout(x, uniform, UPSCALE, keep) if restores_mean else None


@idiom((where, _KEPT, "x", 0.0))
def _downgrade(x: Any, uniform: Variable, keep: Any = None, rate: Any = None) -> Variable | None:
    """As the exporter writes it, from float64 draws. Other such masks need not mean dropout."""
    return _dropout(x, uniform, DOWNGRADE, keep, rate) if uniform.dtype == FLOAT64 else None


def _dropout(
    x: Any, uniform: Variable, implementation: str, keep: Any = None, rate: Any = None
) -> Variable | None:
    """The dropout that keeps `x` where `uniform < keep`, or where `uniform < 1 - rate`."""
    drawn = _op_of(uniform).attrs
    is_fixed = isinstance(keep, float) and 0 <= keep <= 1
    is_fed = _are_tensors(rate) and rate.shape == ()
    is_unit = (drawn["min"], drawn["max"]) == (0, 1)
    if not (is_unit and (is_fixed or is_fed) and _covers(x, uniform)):
        return None
    return ops.dropout(
        *((x,) if is_fixed else (x, rate)),
        dropout_prob=round(1 - keep, 15) if is_fixed else None,
        is_test=False,
        dropout_implementation=implementation,
        axis=_varying_axes(x, uniform),
        stream=drawn["stream"],
    )


def _covers(x: Any, mask: Variable) -> bool:
    """Whether `x` holds floats, and `mask` broadcasts to it."""
    if not _are_tensors(x) or x.dtype.kind != "f" or mask.ndim > x.ndim:
        return False
    pairs = zip(x.shape[::-1], mask.shape[::-1], strict=False)
    return not any(own == 1 != size for own, size in pairs)


def _varying_axes(x: Variable, mask: Variable) -> list[int] | None:
    sizes = zip((1,) * (x.ndim - mask.ndim) + mask.shape, x.shape, strict=True)
    varies = [axis for axis, (size, own) in enumerate(sizes) if size != 1 or own == 1]
    return None if len(varies) == x.ndim else varies
