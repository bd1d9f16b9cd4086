"""The elementwise primitives. One that C's math library has needs no more than its line here."""

from __future__ import annotations

from typing import Any

from graphdrop.ir.definition import Gradient, op
from graphdrop.ir.primitive import Kind, Primitive, primitive
from graphdrop.ir.types import BOOL, Array, DType, TensorType
from graphdrop.ir.variable import Variable
from graphdrop.ops.checks import ANY, BOOLS, FLOATS, INTEGERS, NUMBERS, broadcast, common_dtype
from graphdrop.ops.promotion import TO_COMMON, TO_COMPARE, TO_FLOATS, Promotion

ALL = slice(None)
# The traits of an elementwise op with a gradient rule, unless that is linear or only selects.
NONLINEAR: dict[str, Any] = {"coupled_axes": lambda **attrs: ()}
SINGULAR: dict[str, Any] = {**NONLINEAR, "is_singular": True}


def no_gradient(g: Variable, y: Variable, *inputs: Variable) -> list[None]:
    return [None] * len(inputs)


def _function(
    name: str,
    arity: int,
    kinds: str,
    grad: Gradient = no_gradient,
    result: DType | None = None,
    **traits: Any,
) -> Primitive:
    """A primitive that maps each position of its broadcast inputs on its own.

    Unless it is given a `reference`, that is NumPy's function of the same name.
    """

    def result_type(*inputs: Variable) -> TensorType:
        if len(inputs) != arity:
            raise TypeError(f"expected {arity} inputs, got {len(inputs)}")
        dtype = common_dtype(kinds, *inputs)
        shape = broadcast(*(x.shape for x in inputs))
        return TensorType(dtype if result is None else result, shape)

    result_type.__doc__ = f"Elementwise {name.replace('_', ' ')}, with NumPy's broadcasting."
    traits.setdefault("reference", lambda xp, *arrays: getattr(xp, name)(*arrays))
    traits.setdefault("promotion", TO_FLOATS if kinds == FLOATS else TO_COMMON)
    return Primitive(name, result_type, grad, kind=Kind.ELEMENTWISE, **traits)


def _shared_between_ties(g: Variable, y: Variable, a: Variable, b: Variable) -> list[Variable]:
    share = where(a == b, g * 0.5, g)
    return [where(y == a, share, 0), where(y == b, share, 0)]


def _divide_gradient(g: Variable, y: Variable, a: Variable, b: Variable) -> list[Variable]:
    return [g / b, -(g * y / b)]


def _power_gradient(g: Variable, y: Variable, a: Variable, b: Variable) -> list[Variable]:
    # x**0 is flat in x, and 0**b is flat in b, where the plain formulas give 0 * inf.
    return [g * b * a ** where(b == 0, 0, b - 1), g * y * log(where(a == 0, 1, a))]


def _fmod_gradient(g: Variable, y: Variable, a: Variable, b: Variable) -> list[Variable]:
    return [g, g * floor((y - a) / b + 0.5)]


def _abs_gradient(g: Variable, y: Variable, x: Variable) -> list[Variable]:
    return [g * sign(x)]


def _where_gradient(g: Variable, y: Variable, condition: Variable, *_: Variable) -> list[Any]:
    return [None, where(condition, g, 0), where(condition, 0, g)]


def _fmod(xp: Any, a: Array, b: Array) -> Array:
    if a.dtype.kind == "f":
        return xp.fmod(a, b)
    rest = xp.remainder(a, b)  # CuPy's fmod takes integers through float64.
    return xp.where((rest != 0) & ((a < 0) != (b < 0)), rest - b, rest)


def _from_libm(name: str, grad: Gradient, **traits: Any) -> Primitive:
    """A function of one float that C and ONNX know by this name, and NumPy with "arc" for "a"."""
    in_numpy = "arc" + name[1:] if name.startswith("a") else name
    traits.setdefault("reference", lambda xp, x: getattr(xp, in_numpy)(x))
    traits = {"libm": name, "onnx": name.title(), "is_costly": True, **NONLINEAR, **traits}
    return _function(name, 1, FLOATS, grad, **traits)


add = _function(
    "add", 2, NUMBERS, lambda g, y, a, b: [g, g], is_linear=True, is_commutative=True, onnx="Add"
)
subtract = _function("subtract", 2, NUMBERS, lambda g, y, a, b: [g, -g], is_linear=True, onnx="Sub")
multiply = _function(
    "multiply",
    2,
    NUMBERS,
    lambda g, y, a, b: [g * b, g * a],
    is_commutative=True,
    onnx="Mul",
    **NONLINEAR,
)
# The product may or may not be rounded. So it is for approximations, and not for a mask's draws.
multiply_add = _function(
    "multiply_add",
    3,
    FLOATS,
    lambda g, y, a, b, c: [g * b, g * a, g],
    reference=lambda xp, a, b, c: a * b + c,
    **NONLINEAR,
)
divide = _function("divide", 2, FLOATS, _divide_gradient, is_costly=True, onnx="Div", **SINGULAR)
power = _function(
    "power", 2, FLOATS, _power_gradient, is_costly=True, libm="pow", onnx="Pow", **SINGULAR
)
maximum = _function("maximum", 2, ANY, _shared_between_ties)
minimum = _function("minimum", 2, ANY, _shared_between_ties)
# C's division and remainder, which round toward zero. An integer over zero gives 0 in both.
truncate_divide = _function(
    "truncate_divide",
    2,
    INTEGERS,
    reference=lambda xp, a, b: xp.floor_divide(a - _fmod(xp, a, b), b),
)
fmod = _function("fmod", 2, NUMBERS, _fmod_gradient, reference=_fmod, is_costly=True, **NONLINEAR)

negative = _function(
    "negative", 1, NUMBERS, lambda g, y, x: [-g], is_homogeneous=True, is_linear=True, onnx="Neg"
)
abs = _function("abs", 1, NUMBERS, _abs_gradient, is_homogeneous=True, onnx="Abs", **NONLINEAR)
floor = _function("floor", 1, FLOATS, libm="floor", onnx="Floor")
sqrt = _from_libm("sqrt", lambda g, y, x: [g * 0.5 / y], is_singular=True)
exp = _from_libm("exp", lambda g, y, x: [g * y])
log = _from_libm("log", lambda g, y, x: [g / x], is_singular=True)
tanh = _from_libm("tanh", lambda g, y, x: [g * (1 - y * y)])
sin = _from_libm("sin", lambda g, y, x: [g * cos(x)])
cos: Primitive = _from_libm("cos", lambda g, y, x: [-g * sin(x)])
tan = _from_libm("tan", lambda g, y, x: [g * (1 + y * y)])
asin = _from_libm("asin", lambda g, y, x: [g / sqrt((1 - x) * (1 + x))], is_singular=True)
acos = _from_libm("acos", lambda g, y, x: [-g / sqrt((1 - x) * (1 + x))], is_singular=True)
atan = _from_libm("atan", lambda g, y, x: [g / (1 + x * x)])
sinh = _from_libm("sinh", lambda g, y, x: [g * cosh(x)])
cosh: Primitive = _from_libm("cosh", lambda g, y, x: [g * sinh(x)])
asinh = _from_libm("asinh", lambda g, y, x: [g / cosh(y)])
acosh = _from_libm("acosh", lambda g, y, x: [g / sinh(y)], is_singular=True)
atanh = _from_libm("atanh", lambda g, y, x: [g / ((1 - x) * (1 + x))], is_singular=True)

_COMPARES: dict[str, Any] = {"result": BOOL, "promotion": TO_COMPARE}
equal = _function("equal", 2, ANY, onnx="Equal", **_COMPARES)
not_equal = _function("not_equal", 2, ANY, **_COMPARES)
less_than = _function(
    "less_than", 2, NUMBERS, reference=lambda xp, a, b: xp.less(a, b), onnx="Less", **_COMPARES
)
less_equal = _function("less_equal", 2, NUMBERS, onnx="LessOrEqual", **_COMPARES)
logical_and = _function("logical_and", 2, BOOLS, onnx="And")
logical_or = _function("logical_or", 2, BOOLS, onnx="Or")
logical_not = _function("logical_not", 1, BOOLS, onnx="Not")


@primitive(
    Kind.ELEMENTWISE,
    grad=_where_gradient,
    reference=lambda xp, *arrays: xp.where(*arrays),
    promotion=Promotion(first=1),
    carries=slice(1, None),
    selects=True,
)
def where(condition: Variable, x: Variable, y: Variable) -> TensorType:
    """`x` where `condition` holds and `y` elsewhere. The other is ignored, even if NaN."""
    common_dtype(BOOLS, condition)
    return TensorType(common_dtype(ANY, x, y), broadcast(condition.shape, x.shape, y.shape))


@op(grad=no_gradient)
def sign(x: Variable) -> Variable:
    """-1, 0 or 1 as `x` is negative, zero or positive. The gradient of `abs` needs it."""
    return where(x > 0, 1, where(x < 0, -1, x))
