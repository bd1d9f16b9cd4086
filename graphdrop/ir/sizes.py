"""Run-time sizes: integer expressions over the sizes of a program's inputs.

A `Size` is a polynomial in canonical form, so equal expressions compare equal however they
were reached. Arithmetic that comes out constant gives a plain `int`.
"""

from __future__ import annotations

import functools
import json
import keyword
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from graphdrop.base.errors import ShapeError
from graphdrop.ir.nested import Nested

Dim: TypeAlias = "int | Size"
Shape: TypeAlias = "tuple[Dim, ...]"

MAX_EXPRESSION_LENGTH = 10_000
# Such as paddle2onnx's "DynamicDimension.0".
DOTTED_NAME = r"[A-Za-z_][A-Za-z0-9_]*+(?:\.[A-Za-z0-9_]++)++"

# By the name of a fed size, the others that the executor works out whenever it is fed.
IMPLIED_SIZES: dict[str, frozenset[str]] = {}


@dataclass(frozen=True, order=True)
class Factor:
    """A named size, or a function of sizes that a polynomial cannot express."""

    text: str
    name: str = field(default="", compare=False)
    function: Callable[[Dim, Dim], Dim] | None = field(default=None, compare=False)
    operands: Shape = field(default=(), compare=False)
    nonnegative: bool = field(default=True, compare=False)

    def substitute(self, values: Mapping[str, Dim]) -> Dim:
        if self.function:
            return self.function(*(substitute(operand, values) for operand in self.operands))
        return values[self.name] if self.name in values else _single(self)


_Terms: TypeAlias = dict[tuple[Factor, ...], int]


class Size:
    """A size known only at run time, such as `n0` or `4*((h - 1)//2)`."""

    __slots__ = ("_text", "symbols", "terms")

    def __init__(self, terms: _Terms) -> None:
        self.terms = terms
        self._text = _format(terms)
        if len(self._text) > MAX_EXPRESSION_LENGTH:
            raise ShapeError(f"a size expression is over {MAX_EXPRESSION_LENGTH} characters long")
        factors = {factor for product in terms for factor in product}
        self.symbols: frozenset[str] = frozenset().union(
            *(symbols_in(f.operands) if f.function else {f.name} for f in factors)
        )

    @property
    def name(self) -> str | None:
        """The symbol's name, if this size is one symbol and nothing more."""
        return next((name for name in self.symbols if self._text == _spell(name)), None)

    def __add__(self, other: Dim) -> Dim:
        return _sum(self, other) if isinstance(other, int | Size) else NotImplemented

    def __mul__(self, other: Dim) -> Dim:
        return _product(self, other) if isinstance(other, int | Size) else NotImplemented

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return floor_divide(self, other) if isinstance(other, int | Size) else NotImplemented

    def __rfloordiv__(self, other: Dim) -> Dim:
        return floor_divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __eq__(self, other: object) -> bool:
        return self._text == other._text if isinstance(other, Size) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._text)

    def __repr__(self) -> str:
        return self._text


_SYMBOLIC, _MAY_HOLD_SYMBOLS = (Size, Nested), (tuple, Size, Nested)
_NO_SYMBOLS = frozenset[str]()


def symbol(name: str) -> Size:
    """The run-time size called `name`."""
    if not isinstance(name, str):
        raise TypeError(f"a size's name must be a string, got {name!r}")
    return _single(Factor(_spell(name), name))


def floor_divide(a: Dim, b: Dim) -> Dim:
    """`a // b`. Division by zero gives 0, which is what -1 stands for in an empty reshape."""
    if b == 0 or (isinstance(a, int) and isinstance(b, int)):
        return a // b if b != 0 else 0
    if a == b:
        return 1
    whole: _Terms = {}
    if len(_terms(b)) == 1:
        ((divisor, scale),) = _terms(b).items()
        for product, coefficient in _terms(a).items():
            if coefficient % scale == 0 and Counter(divisor) <= Counter(product):
                whole[tuple((Counter(product) - Counter(divisor)).elements())] = (
                    coefficient // scale
                )
    quotient = _collect(whole.items())
    rest = a - quotient * b
    if isinstance(rest, int) and (rest == 0 or isinstance(b, int)):
        return quotient + (rest and rest // b)
    text = f"({_group(rest)}//{_group(b)})"
    nonnegative = is_nonnegative(rest) and is_nonnegative(b)
    return quotient + _single(Factor(text, "", floor_divide, (rest, b), nonnegative))


def ceil_divide(a: Dim, b: Dim) -> Dim:
    return floor_divide(a + b - 1, b)


def maximum(a: Dim, b: Dim) -> Dim:
    if (is_first := _is_at_most(b, a)) or _is_at_most(a, b):
        return a if is_first else b
    nonnegative = is_nonnegative(a) or is_nonnegative(b)
    return _single(Factor(f"max({a}, {b})", "", maximum, (a, b), nonnegative))


def minimum(a: Dim, b: Dim) -> Dim:
    if (is_second := _is_at_most(b, a)) or _is_at_most(a, b):
        return b if is_second else a
    nonnegative = is_nonnegative(a) and is_nonnegative(b)
    return _single(Factor(f"min({a}, {b})", "", minimum, (a, b), nonnegative))


def _is_at_most(a: Dim, b: Dim) -> bool:
    """Whether `a <= b` provably, as `min(1, n) <= n` is."""
    lower, upper = (a, *_operands(a, minimum)), (b, *_operands(b, maximum))
    return any(is_nonnegative(high - low) for low in lower for high in upper)


def _operands(size: Dim, function: Callable[[Dim, Dim], Dim]) -> Shape:
    """The operands of `size` if it is just that function of them, and otherwise none."""
    match list(_terms(size).items()):
        case [((factor,), 1)] if factor.function is function:
            return factor.operands
    return ()


def product(sizes: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for size in sizes:
        total = total * size
    return total


def is_nonnegative(size: Dim) -> bool:
    """Whether `size` is provably 0 or more, whatever is fed."""
    if isinstance(size, int):
        return size >= 0
    return all(c > 0 and all(f.nonnegative for f in p) for p, c in size.terms.items())


def substitute(value: Any, values: Mapping[str, Dim]) -> Any:
    """`value` with symbols replaced, inside tuples and bodies too; other things pass through."""
    if isinstance(value, tuple):
        return tuple([item if type(item) is int else substitute(item, values) for item in value])
    if not isinstance(value, Size):
        return value.substituted(values) if isinstance(value, Nested) else value
    return sum(
        math.prod((factor.substitute(values) for factor in factors), start=coefficient)
        for factors, coefficient in value.terms.items()
    )


def symbols_in(value: object) -> frozenset[str]:
    """The names of the run-time sizes in `value`, looking inside tuples."""
    if not isinstance(value, tuple):
        return value.symbols if isinstance(value, _SYMBOLIC) else _NO_SYMBOLS
    found = _NO_SYMBOLS
    for item in value:
        if isinstance(item, _MAY_HOLD_SYMBOLS):
            found |= symbols_in(item)
    return found


def symbols_given_by(shapes: object) -> frozenset[str]:
    """The names of the run-time sizes that are known once inputs of these shapes are fed."""
    names = symbols_in(shapes)
    return names.union(*(IMPLIED_SIZES.get(name, ()) for name in names))


class Sizes(dict[Dim, int]):
    """The value of any size in one run: `Sizes({"n": 3})[2 * n]` is 6."""

    __eq__, __hash__ = object.__eq__, object.__hash__  # type: ignore[assignment]

    def __init__(self, symbols: Mapping[str, int]) -> None:
        self.symbols = symbols

    def __missing__(self, size: Dim) -> int:
        value: int = substitute(size, self.symbols)
        self[size] = value
        return value

    def of(self, shape: Iterable[Dim]) -> tuple[int, ...]:
        return tuple([self[size] for size in shape])


@functools.lru_cache(maxsize=1024)
def with_symbols(sizes: Sizes, *more: tuple[str, int]) -> Sizes:
    """The same object for the same arguments, since a plan knows its sizes by identity."""
    return Sizes({**sizes.symbols, **dict(more)})


class Requirement(NamedTuple):
    """`left == right` or `left >= right`: something an op needs of sizes not yet known."""

    left: Dim
    relation: str
    right: Dim
    complaint: str

    def holds(self, sizes: Sizes) -> bool:
        left, right = sizes[self.left], sizes[self.right]
        return left == right if self.relation == "==" else left >= right


# A deep model asks the same few questions of its sizes again and again.
@functools.lru_cache(maxsize=4096)
def _sum(a: Size, b: Dim) -> Dim:
    return _collect([*a.terms.items(), *_terms(b).items()])


@functools.lru_cache(maxsize=4096)
def _product(a: Size, b: Dim) -> Dim:
    if len(a.terms) * len(_terms(b)) > MAX_EXPRESSION_LENGTH:  # Too slow to work out first.
        raise ShapeError(f"a size expression is over {MAX_EXPRESSION_LENGTH} characters long")
    return _collect(
        (tuple(sorted(left + right)), m * n)
        for left, m in a.terms.items()
        for right, n in _terms(b).items()
    )


def _terms(size: Dim) -> _Terms:
    return size.terms if isinstance(size, Size) else {(): size} if size else {}


def _single(factor: Factor) -> Size:
    return Size({(factor,): 1})


def _collect(terms: Iterable[tuple[tuple[Factor, ...], int]]) -> Dim:
    totals: _Terms = {}
    for factors, coefficient in terms:
        totals[factors] = totals.get(factors, 0) + coefficient
    ordered = sorted(totals.items(), key=lambda term: (-len(term[0]), term[0]))
    nonzero = {factors: coefficient for factors, coefficient in ordered if coefficient}
    return Size(nonzero) if any(nonzero) else nonzero.get((), 0)


def _spell(name: str) -> str:
    if re.fullmatch(DOTTED_NAME, name):
        return name
    is_plain = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
    return name if is_plain and name not in ("inf", "nan") else f"size({json.dumps(name)})"


def _group(size: Dim) -> str:
    return str(size) if str(size).replace("_", "").isalnum() else f"({size})"


def _format(terms: _Terms) -> str:
    text = ""
    for factors, coefficient in terms.items():
        parts = [str(abs(coefficient))] * (abs(coefficient) != 1 or not factors)
        sign = (" - " if coefficient < 0 else " + ") if text else "-" * (coefficient < 0)
        text += sign + "*".join(parts + [factor.text for factor in factors])
    return text


# What a run-time size is taken to be where no feed gives it.
TYPICAL_SIZE = 64


def typical(size: Dim) -> int:
    """`size` with a middling value for each run-time size, to compare others with."""
    return size if isinstance(size, int) else _typical(size)


@functools.lru_cache(maxsize=4096)
def _typical(size: Size) -> int:
    return int(substitute(size, dict.fromkeys(size.symbols, TYPICAL_SIZE)))
