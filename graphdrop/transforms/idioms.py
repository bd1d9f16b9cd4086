"""Recognises the chains that others write for one of our ops, so that passes and kernels see it.

An importer offers each result to the idioms as soon as it is built. A match only builds another
op, so whatever else reads the middle of the chain still can, and what nothing reads is dropped.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, TypeAlias

from graphdrop import ops
from graphdrop.ir import sizes
from graphdrop.ir.definition import OpDef
from graphdrop.ir.op import Op
from graphdrop.ir.sizes import Shape
from graphdrop.ir.types import FLOAT32, FLOAT64
from graphdrop.ir.variable import Variable
from graphdrop.ops import add, cast, divide, multiply, reduce_mean, where
from graphdrop.ops.checks import axes_of
from graphdrop.ops.primitives.views import reshaped
from graphdrop.ops.random import DOWNGRADE, UPSCALE
from graphdrop.transforms.patterns import TOLERANCES, Matcher, Pattern
from graphdrop.transforms.random_masks import Mask, Scalar, mask_of

# Given what its pattern found, an idiom builds the replacement, or gives None to decline.
# One that starts with the parameters `scalar` and `result` gets those of `recognised` too.
Idiom: TypeAlias = Callable[..., Variable | None]

_IDIOMS: list[tuple[Pattern, Idiom, bool]] = []


def recognised(scalar: Scalar, value: Variable) -> Variable:
    """`value`, or the same computed by a named op."""
    matcher = Matcher(scalar, value)
    for pattern, build, wants_result in _ending_in(value.producer and value.producer.definition):
        for found in matcher.matches(pattern, value, {}):
            replacement = build(scalar, value, **found) if wants_result else build(**found)
            if replacement is not None and replacement.type == value.type:
                return replacement
    return value


@functools.cache
def _ending_in(definition: OpDef | None) -> list[tuple[Pattern, Idiom, bool]]:
    """The idioms that a result of this op can match."""
    readings = {definition, multiply if definition is ops.scale else definition}

    def may_match(pattern: Pattern) -> bool:
        if isinstance(pattern, list):
            return any(map(may_match, pattern))
        if not isinstance(pattern, tuple):
            return True
        return may_match(pattern[1:]) if isinstance(pattern[0], str) else pattern[0] in readings

    return [entry for entry in _IDIOMS if may_match(entry[0])]


def idiom(pattern: Pattern) -> Callable[[Idiom], Idiom]:
    def register(build: Idiom) -> Idiom:
        _IDIOMS.append((pattern, build, "result" in inspect.signature(build).parameters))
        return build

    return register


def _op_of(value: Variable) -> Op:
    assert value.producer is not None
    return value.producer


def _are_tensors(*values: Any) -> bool:
    return all(isinstance(value, Variable) for value in values)


_PRODUCT = ("product", ops.matmul, "x", "weight")


@idiom(("total", add, [_PRODUCT, (ops.reshape, _PRODUCT)], [(ops.reshape, "bias"), "bias"]))
def _fully_connected(
    total: Variable, product: Variable, x: Any, weight: Any, bias: Any
) -> Variable | None:
    """paddle2onnx reshapes the bias to a row, or the input to a matrix and the product back."""
    is_plain = _op_of(product).attrs == ops.matmul.defaults and product.dtype.kind == "f"
    if not (is_plain and _are_tensors(x, weight, bias)):
        return None
    if x.ndim < 2 or weight.ndim != 2 or bias.shape != weight.shape[1:]:
        return None
    terms = _op_of(total).inputs
    if any(term.shape[-1:] != bias.shape for term in terms):
        return None
    if total.shape != product.shape:
        if sizes.product(total.shape) != sizes.product(product.shape):
            return None
        source = x.producer.inputs[0] if x.producer and x.producer.definition is ops.reshape else x
        kept = total.ndim - 1
        if not 0 < kept < source.ndim or source.shape[:kept] != total.shape[:-1]:
            return reshaped(ops.fc(x, weight, bias, num_flatten_dims=x.ndim - 1), total.shape)
        x = source
    return ops.fc(x, weight, bias, num_flatten_dims=total.ndim - 1)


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


def _upscaled(value: Pattern) -> Pattern:
    return [(divide, value, "keep"), (multiply, value, "factor")]


@idiom(_upscaled("mask"))
def _scaled_mask(scalar: Scalar, result: Variable, mask: Any, **scaling: Any) -> Variable | None:
    """Stochastic depth and PyTorch's Dropout2d multiply by this, which is the dropout of ones."""
    found = mask_of(scalar, mask)
    if found is None or not _restores_mean(found, result, **scaling):
        return None
    return mask_applied(
        ops.fill_constant(shape=result.shape, dtype=result.dtype.name, value=1.0), found
    )


@idiom(
    [
        _upscaled([(multiply, "x", "kept"), (where, "kept", "x", 0.0), (where, "lost", 0.0, "x")]),
        (multiply, _upscaled("x"), "kept"),
        (where, "kept", _upscaled("x"), 0.0),
        (where, "lost", 0.0, _upscaled("x")),
    ]
)
def _masked_and_scaled(
    scalar: Scalar, result: Variable, x: Any, kept: Any = None, lost: Any = None, **scaling: Any
) -> Variable | None:
    """Dropout or stochastic depth written by hand, as `x * mask / keep` in any order."""
    mask = mask_of(scalar, kept if lost is None else lost)
    mask = mask.inverted() if mask and lost is not None else mask
    return mask_applied(x, mask) if mask and _restores_mean(mask, result, **scaling) else None


def _restores_mean(mask: Mask, result: Variable, keep: Any = None, factor: Any = None) -> bool:
    """Whether dividing by `keep`, or else multiplying by `factor`, makes up for the zeros."""
    if factor is None:
        return isinstance(keep, float) and keep > 0 and _is_near(mask.keep, keep, result)
    if not isinstance(factor, float):
        return False
    return _is_near(mask.keep, 1 / factor, result) if factor else mask.keep == 0


def _is_near(chance: float, other: float, result: Variable) -> bool:
    """Both are rounded, one perhaps as 1 - chance, and to float32 even in a float64 model."""
    tolerance = 2 * max(TOLERANCES.get(result.dtype, 0), TOLERANCES[FLOAT32])
    return abs(chance - other) <= tolerance * min(1, 16 * chance)


def mask_applied(
    x: Any, mask: Mask, implementation: str = UPSCALE, *fed_rate: Variable
) -> Variable | None:
    if not _covers(x, mask.shape):
        return None
    return ops.dropout(
        x,
        *fed_rate,
        dropout_prob=None if fed_rate else round(1 - mask.keep, 15),
        is_test=False,
        dropout_implementation=implementation,
        axis=_varying_axes(x, mask.shape),
        stream=mask.stream,
    )


_NOISE = ("noise", ops.dropout, ("ones", ops.fill_constant))


@idiom((multiply, "x", ("shaped", cast, _NOISE)))
@idiom((multiply, "x", ("shaped", ops.reshape, _NOISE)))
@idiom((multiply, "x", ("shaped", *_NOISE)))
def _shared_mask(x: Any, shaped: Variable, noise: Variable, ones: Variable) -> Variable | None:
    attrs = _op_of(noise).attrs
    if _op_of(ones).attrs["value"] != 1 or shaped.dtype.kind != "f":
        return None
    shape = shaped.shape
    if attrs["axis"] is not None:
        if shape != noise.shape:
            return None
        shape = tuple(size if i in attrs["axis"] else 1 for i, size in enumerate(shape))
    if not _covers(x, shape):
        return None
    return ops.dropout(x, **{**attrs, "axis": _varying_axes(x, shape)})


@idiom((where, _KEPT, (multiply, "x", [_FED_FACTOR, (cast, _FED_FACTOR)]), 0.0))
def _fed_upscale(x: Any, uniform: Variable, rate: Any, keep: Any = None) -> Variable | None:
    return _dropout(x, uniform, UPSCALE, rate=rate) if keep is None else None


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
    if not (is_unit and (is_fixed or is_fed)):
        return None
    mask = Mask(keep, uniform.shape, drawn["stream"])
    return mask_applied(x, mask, implementation, *(() if is_fixed else (rate,)))


def _covers(x: Any, mask: Shape) -> bool:
    """Whether `x` holds floats, and `mask` broadcasts to it."""
    if not _are_tensors(x) or x.dtype.kind != "f" or len(mask) > x.ndim:
        return False
    pairs = zip(x.shape[::-1], mask[::-1], strict=False)
    return not any(own == 1 != size for own, size in pairs)


def _varying_axes(x: Variable, mask: Shape) -> list[int] | None:
    sizes = zip((1,) * (x.ndim - len(mask)) + mask, x.shape, strict=True)
    varies = [axis for axis, (size, own) in enumerate(sizes) if size != 1 or own == 1]
    return None if len(varies) == x.ndim else varies
