"""PyTorch's symbolic sizes, which are SymPy expressions, as ours."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping
from functools import reduce
from typing import Any

import sympy

from graphdrop import ops
from graphdrop.ir import sizes
from graphdrop.ir.sizes import Dim, Shape, Size
from graphdrop.ir.types import FLOAT64
from graphdrop.ir.variable import Variable
from graphdrop.ops.promotion import as_variable

# By the name of an expression's class, what it does to sizes,
_ON_SIZES: dict[str, Any] = {
    "Add": operator.add,
    "Mul": operator.mul,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), sizes.floor_divide),
    **dict.fromkeys(("Mod", "PythonMod"), lambda a, b: a - sizes.floor_divide(a, b) * b),
    **dict.fromkeys(("Pow", "PowByNatural"), lambda a, b: sizes.product([a] * b)),
    "Max": sizes.maximum,
    "Min": sizes.minimum,
}
# and to numbers that a run computes.
_ON_NUMBERS: dict[str, Any] = {
    "Add": ops.add,
    "Mul": ops.multiply,
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), ops.divide),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), ops.floor_divide),
    **dict.fromkeys(("Pow", "FloatPow", "PowByNatural"), ops.power),
    "Max": ops.maximum,
    "Min": ops.minimum,
    "ToFloat": lambda x: x,
    "OpaqueUnaryFn_sqrt": ops.sqrt,
    "OpaqueUnaryFn_log2": lambda x: ops.log(x) / math.log(2),
}
_ROUNDINGS = {
    **dict.fromkeys(("TruncToInt", "FloorToInt", "floor"), sizes.floor_divide),
    **dict.fromkeys(("CeilToInt", "ceiling"), sizes.ceil_divide),
}


class Symbols:
    """A symbol is an input's size or, if it stands for a tensor's `.item()`, a Variable."""

    def __init__(self, aliases: Mapping[str, str]) -> None:
        self.aliases = aliases
        self.values: dict[Any, Dim | Variable] = {}

    def bind(self, size: Any, name: str) -> Size:
        """The size to declare an input's axis with. It is `name`, unless it has one already."""
        known = self.values.get(expression := size.node.expr)
        if isinstance(known, Size) and known.name:
            return known
        self.values[expression] = declared = sizes.symbol(self.aliases.get(name, name))
        for symbol in expression.free_symbols - self.values.keys():  # Such as the n of 2*n + 1.
            offset, slope = (int(expression.coeff(symbol, power)) for power in (0, 1))
            self.values[symbol] = (declared - offset) // slope
        return declared

    def shape(self, tensor: Any) -> Shape:
        return tuple(n if isinstance(n, int) else self.size(n.node.expr) for n in tensor.shape)

    def size(self, expression: Any) -> Dim:
        kind = type(expression).__name__
        if expression.is_Integer:
            return int(expression)
        if isinstance(known := self.values.get(expression), int | Size):
            return known
        if expression.is_Symbol:
            raise ValueError("a size depends on a tensor's values")
        if kind in _ROUNDINGS:
            return _ROUNDINGS[kind](*map(self.size, _fraction(expression.args[0])))
        if kind not in _ON_SIZES:
            raise ValueError(f"graphdrop has no form for the size {expression}")
        result: Dim = reduce(_ON_SIZES[kind], map(self.size, expression.args))
        return result

    def number(self, expression: Any) -> Dim | float | Variable:
        """A size if it is one, and otherwise a float64 scalar."""
        kind = type(expression).__name__
        if expression in self.values:
            return self.values[expression]
        if expression.is_Number and not expression.is_Integer:
            return float(expression)
        are_sizes = not any(
            isinstance(self.values.get(s), Variable) for s in expression.free_symbols
        )
        if (expression.is_integer and are_sizes) or kind not in _ON_NUMBERS:
            return self.size(expression)
        operands = [as_variable(self.number(each), FLOAT64) for each in expression.args]
        result: Variable = reduce(_ON_NUMBERS[kind], operands)
        return result if len(operands) > 1 else _ON_NUMBERS[kind](result)

    def margin(self, condition: Any) -> Dim:
        """A size that is at least 0 exactly where `condition` holds."""
        if isinstance(condition, sympy.And | sympy.Or):
            choose = sizes.minimum if isinstance(condition, sympy.And) else sizes.maximum
            return reduce(choose, map(self.margin, condition.args))
        if not condition.is_Relational:
            raise ValueError(f"graphdrop has no form for the condition {condition}")
        gap = self.size(_fraction(condition.lhs - condition.rhs)[0])
        distance = sizes.maximum(gap, -gap)
        margins = {">=": gap, ">": gap - 1, "<=": -gap, "<": -gap - 1}
        return {**margins, "==": -distance, "!=": distance - 1}[condition.rel_op]

    def spelt(self, expression: Any) -> str:
        names = {s: sympy.Symbol(str(self.values[s])) for s in expression.free_symbols}
        return str(expression.xreplace(names))


def _fraction(expression: Any) -> tuple[Any, Any]:
    """The whole numerator and denominator of an expression such as `0.5 * float(n)`."""
    plain: dict[str, Any] = {"ToFloat": lambda x: x, "IntTrueDiv": operator.truediv}
    plain["FloatTrueDiv"] = operator.truediv
    expression = expression.replace(
        lambda part: type(part).__name__ in plain,
        lambda part: plain[type(part).__name__](*part.args),
    )
    exact = {
        number: sympy.nsimplify(number, rational=True) for number in expression.atoms(sympy.Float)
    }
    numerator, denominator = expression.xreplace(exact).as_numer_denom()
    return numerator, denominator
