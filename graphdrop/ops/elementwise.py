"""The scalar functions that devices implement, and the arithmetic built straight on them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphdrop.ir.definition import Gradient, OpDef, op, primitive
from graphdrop.ir.types import BOOL, FLOAT16, FLOAT32, DType, TensorType, as_dtype
from graphdrop.ir.variable import Variable
from graphdrop.ops.checks import (
    ANY,
    BOOLS,
    FLOATS,
    INTEGERS,
    NUMBERS,
    broadcast,
    common_dtype,
    exact_number,
    flag,
    number,
)

ALL = slice(None)
# The traits of a formula that is only meaningful on floats: integers are converted.
ON_FLOATS: dict[str, Any] = {"promotes": ALL, "needs_floats": True}
# The traits of an elementwise op with a gradient rule, unless that is linear or only selects.
NONLINEAR: dict[str, Any] = {"coupled_axes": lambda **attrs: ()}
SINGULAR: dict[str, Any] = {**NONLINEAR, "is_singular": True}


def _no_gradient(g: Variable, y: Variable, *inputs: Variable) -> list[None]:
    return [None] * len(inputs)


def _function(
    name: str,
    arity: int,
    kinds: str,
    grad: Gradient = _no_gradient,
    result: DType | None = None,
    **traits: Any,
) -> OpDef:
    """A primitive that maps each position of its broadcast inputs on its own."""

    def result_type(*inputs: Variable) -> TensorType:
        if len(inputs) != arity:
            raise TypeError(f"expected {arity} inputs, got {len(inputs)}")
        dtype = common_dtype(kinds, *inputs)
        return TensorType(
            dtype if result is None else result, broadcast(*(x.shape for x in inputs))
        )

    result_type.__doc__ = f"Elementwise {name.replace('_', ' ')}, with NumPy's broadcasting."
    return OpDef(name, result_type, grad, True, ALL, kinds == FLOATS, **traits)


def _shared_between_ties(g: Variable, y: Variable, a: Variable, b: Variable) -> list[Variable]:
    share = where(a == b, g * 0.5, g)
    return [where(y == a, share, 0), where(y == b, share, 0)]


def _power_gradient(g: Variable, y: Variable, a: Variable, b: Variable) -> list[Variable]:
    # x**0 is flat in x, and 0**b is flat in b, where the plain formulas give 0 * inf.
    return [g * b * a ** where(b == 0, 0, b - 1), g * y * log(where(a == 0, 1, a))]


def _fmod_gradient(g: Variable, y: Variable, a: Variable, b: Variable) -> list[Variable]:
    return [g, g * floor((y - a) / b + 0.5)]


def _abs_gradient(g: Variable, y: Variable, x: Variable) -> list[Variable]:
    return [g * sign(x)]


def _where_gradient(g: Variable, y: Variable, condition: Variable, *_: Variable) -> list[Any]:
    return [None, where(condition, g, 0), where(condition, 0, g)]


def _scale_gradient(g: Variable, y: Variable, x: Variable, **attrs: Any) -> list[Variable]:
    return [scale(g, scale=attrs["scale"])]


add = _function("add", 2, NUMBERS, lambda g, y, a, b: [g, g])
subtract = _function("subtract", 2, NUMBERS, lambda g, y, a, b: [g, -g])
multiply = _function("multiply", 2, NUMBERS, lambda g, y, a, b: [g * b, g * a], **NONLINEAR)
divide = _function("divide", 2, FLOATS, lambda g, y, a, b: [g / b, -(g * y / b)], **SINGULAR)
power = _function("power", 2, FLOATS, _power_gradient, **SINGULAR)
maximum = _function("maximum", 2, ANY, _shared_between_ties)
minimum = _function("minimum", 2, ANY, _shared_between_ties)
# C's division and remainder, which round toward zero. An integer over zero gives 0 in both.
truncate_divide = _function("truncate_divide", 2, INTEGERS)
fmod = _function("fmod", 2, NUMBERS, _fmod_gradient, **NONLINEAR)

negative = _function("negative", 1, NUMBERS, lambda g, y, x: [-g], is_homogeneous=True)
abs = _function("abs", 1, NUMBERS, _abs_gradient, is_homogeneous=True, **NONLINEAR)
floor = _function("floor", 1, FLOATS)
sqrt = _function("sqrt", 1, FLOATS, lambda g, y, x: [g * 0.5 / y], **SINGULAR)
exp = _function("exp", 1, FLOATS, lambda g, y, x: [g * y], **NONLINEAR)
log = _function("log", 1, FLOATS, lambda g, y, x: [g / x], **SINGULAR)
tanh = _function("tanh", 1, FLOATS, lambda g, y, x: [g * (1 - y * y)], **NONLINEAR)
sin = _function("sin", 1, FLOATS, lambda g, y, x: [g * cos(x)], **NONLINEAR)
cos: OpDef = _function("cos", 1, FLOATS, lambda g, y, x: [-g * sin(x)], **NONLINEAR)

equal = _function("equal", 2, ANY, result=BOOL, compares=True)
not_equal = _function("not_equal", 2, ANY, result=BOOL, compares=True)
less_than = _function("less_than", 2, NUMBERS, result=BOOL, compares=True)
less_equal = _function("less_equal", 2, NUMBERS, result=BOOL, compares=True)
logical_and = _function("logical_and", 2, BOOLS)
logical_or = _function("logical_or", 2, BOOLS)
logical_not = _function("logical_not", 1, BOOLS)


@primitive(grad=_where_gradient, promotes=slice(1, None), selects=True)
def where(condition: Variable, x: Variable, y: Variable) -> TensorType:
    """`x` where `condition` holds and `y` elsewhere. The other is ignored, even if NaN."""
    common_dtype(BOOLS, condition)
    return TensorType(common_dtype(ANY, x, y), broadcast(condition.shape, x.shape, y.shape))


@primitive(grad=lambda g, y, x, dtype: [g.astype(x.dtype)], keeps_float16=True)
def cast(x: Variable, *, dtype: str) -> TensorType:
    """Convert each element. A float becomes the nearest integer toward zero, and NaN becomes 0."""
    return TensorType(as_dtype(dtype), x.shape)


@op(grad=lambda g, y, x: [g], keeps_float16=True, is_homogeneous=True)
def identity(x: Variable) -> Variable:
    """`x` under another name."""
    return x


@op(grad=_no_gradient, keeps_float16=True)
def stop_gradient(x: Variable) -> Variable:
    """`x`, treated as a constant when differentiating."""
    return x


@op(promotes=ALL, compares=True)
def greater_than(x: Variable, y: Variable) -> Variable:
    """Elementwise `x > y`."""
    return less_than(y, x)


@op(promotes=ALL, compares=True)
def greater_equal(x: Variable, y: Variable) -> Variable:
    """Elementwise `x >= y`."""
    return less_equal(y, x)


@op(promotes=ALL)
def logical_xor(x: Variable, y: Variable) -> Variable:
    """Elementwise exclusive or."""
    common_dtype(BOOLS, x, y)
    return not_equal(x, y)


@op
def isnan(x: Variable) -> Variable:
    """Where `x` is NaN."""
    return not_equal(x, x)


@op(grad=_no_gradient)
def sign(x: Variable) -> Variable:
    """-1, 0 or 1 as `x` is negative, zero or positive."""
    return where(x > 0, 1, where(x < 0, -1, x))


@op(grad=_no_gradient, **ON_FLOATS)
def ceil(x: Variable) -> Variable:
    """The least whole number that is not below `x`."""
    return -floor(-x)


@op
def square(x: Variable) -> Variable:
    """`x * x`."""
    return x * x


@op(grad=lambda g, y, x, factor: [g * factor * x ** (factor - 1) if factor else None], **SINGULAR)
def pow(x: Variable, *, factor: float) -> Variable:
    """`x` to a fixed power."""
    is_whole = number("factor", factor).is_integer() and factor >= 0
    if x.dtype.kind == "i" and is_whole and isinstance(factor, int):
        return _repeated_product(x, factor)
    if x.dtype.kind == "f" and factor in (2, 3, 4):
        return _repeated_product(x, int(factor))
    return sqrt(x) if factor == 0.5 else power(x, factor)


def _repeated_product(x: Variable, count: int) -> Variable:
    result = x if count else x * 0 + 1
    for bit in bin(count)[3:]:
        result = result * result * x if bit == "1" else result * result
    return result


def polynomial(x: Variable, terms: Sequence[float | Variable]) -> Variable:
    """Lowest power first. By Estrin's scheme, in which few operations wait on each other."""
    pairs = [low + high * x for low, high in zip(terms[::2], terms[1::2], strict=False)]
    return pairs[0] if len(terms) == 2 else polynomial(x * x, [*pairs, *terms[2 * len(pairs) :]])


def _remainder_is_off(rest: Variable, divisor: Variable) -> Variable:
    """Where rounding toward zero, as C does, differs from rounding down, as NumPy does."""
    return (rest != 0) & ((rest < 0) ^ (divisor < 0))


@op(promotes=ALL)
def remainder(x: Variable, y: Variable) -> Variable:
    """`x % y`, which has the sign of `y`."""
    rest = fmod(x, y)
    return where(_remainder_is_off(rest, y), rest + y, rest)


@op(grad=_no_gradient, promotes=ALL)
def floor_divide(x: Variable, y: Variable) -> Variable:
    """`x // y`. As in NumPy, an integer over zero gives 0."""
    rest = fmod(x, y)
    correction = _remainder_is_off(rest, y).astype(x.dtype)
    if x.dtype.kind == "i":
        return truncate_divide(x, y) - correction
    return where(y == 0, x / y, floor((x - rest) / y + 0.5) - correction)


@op(grad=_scale_gradient)
def scale(
    x: Variable, *, scale: float = 1.0, bias: float = 0.0, bias_after_scale: bool = True
) -> Variable:
    """`x * scale + bias`, or `(x + bias) * scale`, in `x`'s dtype."""
    common_dtype(NUMBERS, x)
    scale, bias = exact_number("scale", scale), exact_number("bias", bias)
    convert = int if x.dtype.kind == "i" and scale % 1 == bias % 1 == 0 else float
    scale, bias = convert(scale), convert(bias)
    if flag("bias_after_scale", bias_after_scale):
        return (x * scale + bias if bias else x * scale).astype(x.dtype)
    return ((x + bias) * scale).astype(x.dtype)


@op
def clip(x: Variable, *, min: float, max: float) -> Variable:
    """`x` held between `min` and `max`."""
    if not exact_number("min", min) <= exact_number("max", max):
        raise ValueError(f"min must not exceed max, got {min} and {max}")
    return where(x < min, min, where(x > max, max, x))


def widened(x: Variable) -> Variable:
    """`x` in float32, if it is in float16."""
    return x.astype(FLOAT32) if x.dtype == FLOAT16 else x
