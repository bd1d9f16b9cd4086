"""Arithmetic that is built straight on the elementwise primitives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from graphdrop.base.arguments import exact_number, flag, number
from graphdrop.ir.definition import op
from graphdrop.ir.variable import Variable
from graphdrop.ops.checks import BOOLS, NUMBERS, common_dtype
from graphdrop.ops.primitives.scalar import (
    SINGULAR,
    floor,
    fmod,
    less_equal,
    less_than,
    no_gradient,
    not_equal,
    power,
    sqrt,
    truncate_divide,
    where,
)
from graphdrop.ops.promotion import TO_COMMON, TO_COMPARE, TO_FLOATS

# The traits of a formula that is only meaningful on floats: integers are converted.
ON_FLOATS: dict[str, Any] = {"promotion": TO_FLOATS}


def _scale_gradient(g: Variable, y: Variable, x: Variable, **attrs: Any) -> list[Variable]:
    return [scale(g, scale=attrs["scale"])]


@op(grad=lambda g, y, x: [g], keeps_float16=True, is_homogeneous=True)
def identity(x: Variable) -> Variable:
    """`x` under another name."""
    return x


@op(grad=no_gradient, keeps_float16=True)
def stop_gradient(x: Variable) -> Variable:
    """`x`, treated as a constant when differentiating."""
    return x


@op(promotion=TO_COMPARE)
def greater_than(x: Variable, y: Variable) -> Variable:
    """Elementwise `x > y`."""
    return less_than(y, x)


@op(promotion=TO_COMPARE)
def greater_equal(x: Variable, y: Variable) -> Variable:
    """Elementwise `x >= y`."""
    return less_equal(y, x)


@op(promotion=TO_COMMON)
def logical_xor(x: Variable, y: Variable) -> Variable:
    """Elementwise exclusive or."""
    common_dtype(BOOLS, x, y)
    return not_equal(x, y)


@op
def isnan(x: Variable) -> Variable:
    """Where `x` is NaN."""
    return not_equal(x, x)


@op(grad=no_gradient, **ON_FLOATS)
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
    if x.dtype.kind == "f" and factor in (1, 2, 3, 4):
        return _repeated_product(x, int(factor))
    if x.dtype.kind == "f" and factor in (-0.5, -1, -2):
        return 1 / pow(x, factor=-factor)
    return sqrt(x) if factor == 0.5 else power(x, factor)


def _repeated_product(x: Variable, count: int) -> Variable:
    result = x if count else x * 0 + 1
    for bit in bin(count)[3:]:
        result = result * result * x if bit == "1" else result * result
    return result


def rounded(x: Variable) -> Variable:
    """The nearest whole number. Halves go to the even neighbour."""
    below = floor(x)
    is_odd = below - 2 * floor(below * 0.5) == 1
    return where((x - below > 0.5) | ((x - below == 0.5) & is_odd), below + 1, below)


def polynomial(
    x: Variable,
    terms: Sequence[float | Variable],
    step: Callable[..., Variable] = lambda high, x, low: low + high * x,
) -> Variable:
    """Lowest power first. By Estrin's scheme, in which few operations wait on each other.

    Each `step` multiplies and adds. The default rounds alike on every device.
    """
    pairs = [step(high, x, low) for low, high in zip(terms[::2], terms[1::2], strict=False)]
    rest = [*pairs, *terms[2 * len(pairs) :]]
    return pairs[0] if len(terms) == 2 else polynomial(x * x, rest, step)


def _remainder_is_off(rest: Variable, divisor: Variable) -> Variable:
    """Where rounding toward zero, as C does, differs from rounding down, as NumPy does."""
    return (rest != 0) & ((rest < 0) ^ (divisor < 0))


@op(promotion=TO_COMMON)
def remainder(x: Variable, y: Variable) -> Variable:
    """`x % y`, which has the sign of `y`."""
    rest = fmod(x, y)
    return where(_remainder_is_off(rest, y), rest + y, rest)


@op(grad=no_gradient, promotion=TO_COMMON)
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
