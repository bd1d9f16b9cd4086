"""Works out, while a model loads, the values that depend only on constants and sizes.

ONNX passes shapes and axes as tensors, computed by chains of Shape, Gather, Concat and so on.
Those are imported as ordinary ops. When an operator needs such a tensor, it is evaluated here,
on arrays whose elements may be run-time sizes, and the chain is then left unread.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphdrop import ops
from graphdrop.base.memory import HOST
from graphdrop.devices.interpreter import apply_primitive
from graphdrop.ir import sizes
from graphdrop.ir.definition import OpDef
from graphdrop.ir.formula import Formula
from graphdrop.ir.op import Op
from graphdrop.ir.primitive import carried
from graphdrop.ir.scope import Building
from graphdrop.ir.sizes import Dim, Size, is_nonnegative
from graphdrop.ir.types import Array
from graphdrop.ir.variable import Variable
from graphdrop.ops.opaque import OPAQUE
from graphdrop.ops.recurrent import RECURRENT
from graphdrop.ops.resizing import ratio_of

# No list of sizes is longer, and a tiny file must not make us fill a huge tensor.
MAX_ELEMENTS = 1024
_UNKNOWN = "#unknown"


class NotKnownError(ValueError):
    """A value that cannot be worked out before a run. `culprit` is where that begins."""

    def __init__(self, culprit: Variable) -> None:
        if culprit.kind == "input":
            reason = f"the input {culprit.name!r}"
        else:
            reason = f"the {culprit.type} computed at {culprit.location}"
        super().__init__(
            f"its shapes, axes and settings must follow from constants and the inputs' sizes, "
            f"but one depends on {reason}"
        )
        self.culprit = culprit


@dataclass(frozen=True)
class _Ratio:
    """A float that need not be whole, such as half of a run-time height."""

    numerator: Dim
    denominator: int


class Evaluator:
    """Gives a Variable's value: an ordinary array, or one of objects if it holds a Size."""

    def __init__(self, weights: Mapping[str, Array]) -> None:
        self._weights = weights
        # What is not known has its culprit in place of an array.
        self._values: dict[Variable, Array | Variable] = {}
        # The sizes of actual axes, which are not negative even where algebra cannot show it.
        self._lengths: set[Dim] = set()

    @property
    def _on_sizes(self) -> dict[OpDef, Callable[..., Any]]:
        """Made anew, since its bound methods would tie the weights into a cycle."""
        return {
            ops.add: operator.add,
            ops.subtract: operator.sub,
            ops.multiply: operator.mul,
            ops.negative: operator.neg,
            ops.maximum: sizes.maximum,
            ops.minimum: sizes.minimum,
            ops.truncate_divide: self._quotient,
            ops.fmod: lambda a, b: a - self._quotient(a, b) * b,
            ops.remainder: lambda a, b: a - sizes.floor_divide(a, b) * b,
            ops.equal: self._is_equal,
            ops.not_equal: lambda a, b: not self._is_equal(a, b),
            ops.less_than: self._is_less,
            ops.less_equal: lambda a, b: not self._is_less(b, a),
        }

    @property
    def _on_ratios(self) -> dict[OpDef, Callable[..., Any]]:
        """For floats: these take the numerator and the denominator of each operand."""
        return {
            ops.add: lambda a, b, c, d: _ratio(a * d + c * b, b * d),
            ops.subtract: lambda a, b, c, d: _ratio(a * d - c * b, b * d),
            ops.multiply: lambda a, b, c, d: _ratio(a * c, b * d),
            ops.divide: _divided,
            ops.negative: lambda a, b: _ratio(-a, b),
            ops.floor: sizes.floor_divide,
            ops.cast: self._quotient,
        }

    def __call__(self, variable: Variable) -> Array:
        pending = [variable]
        while pending:
            value = pending[-1]
            try:
                missing = [] if value in self._values else self._attempt(value)
            except NotKnownError as error:
                self._values[value], missing = error.culprit, []
            if missing:
                pending += missing
            else:
                pending.pop()
        return self._found(variable)

    def size(self, variable: Variable) -> Dim:
        """The one whole number in `variable`."""
        try:
            return _whole(self(variable).item())
        except ArithmeticError:
            raise NotKnownError(variable) from None

    def unknown(self, variable: Variable) -> Dim:
        """Stand a symbol in for its one integer: a difference, so that its sign is not known."""
        name = f"{_UNKNOWN}{len(self._values)}"
        value = sizes.symbol(name) - sizes.symbol(f"{name}-")
        self._values[variable] = np.full((1,) * variable.ndim, value, object)
        return value

    def _found(self, variable: Variable) -> Array:
        value = self._values[variable]
        if isinstance(value, Variable):
            raise NotKnownError(value)
        return value

    def _attempt(self, value: Variable) -> list[Variable]:
        """Evaluate `value`, or return what has to be evaluated first."""
        op = value.producer
        if value.is_stored and value.name in self._weights:
            self._values[value] = self._weights[value.name]
        elif op is None or not _is_modest(op):
            raise NotKnownError(value)
        elif missing := [x for x in op.inputs if x not in self._values]:
            return missing
        else:
            results = self._results(op, [self._found(x) for x in op.inputs])
            self._values.update(zip(op.outputs, results, strict=True))
        return []

    def _results(self, op: Op, inputs: list[Array]) -> list[Array]:
        has_sizes = any(array.dtype == object for array in inputs)
        if op.definition.is_primitive or (has_sizes and op.definition in self._on_sizes):
            return [self._apply(op, inputs, has_sizes)]
        formula = Formula([x.type for x in op.inputs])
        self._values.update(zip(formula.inputs, inputs, strict=True))
        with Building(formula, op.origin):
            return [self(result) for result in op.definition.expand(formula.inputs, op.attrs)]

    def _apply(self, op: Op, inputs: list[Array], has_sizes: bool) -> Array:
        (y,), attrs = op.outputs, dict(op.attrs)
        if op.definition is ops.fill_constant and isinstance(attrs["value"], Size):
            self._lengths.add(attrs["value"])
            return np.full(y.shape, attrs["value"], object)
        if op.symbols or (
            op.definition in (ops.take, ops.take_along) and inputs[1].dtype == object
        ):
            raise NotKnownError(y)
        with np.errstate(all="ignore"):
            if not has_sizes or carried(op):
                result = np.asarray(apply_primitive(op, inputs, attrs, HOST))
            else:
                result = self._with_sizes(op, inputs)
        items = result.flat if result.dtype == object else ()
        holds_size = any(isinstance(item, Size | _Ratio) for item in items)
        return result if holds_size else result.astype(y.dtype, copy=False)

    def _with_sizes(self, op: Op, inputs: list[Array]) -> Array:
        """Sizes stay exact, also where a file has cast them to floats."""
        (y,) = op.outputs
        if op.definition is ops.cast and y.dtype.kind == "f":
            return inputs[0]
        is_float = op.inputs[0].dtype.kind == "f" or op.definition is ops.cast
        on_ratios = is_float and y.dtype.kind != "b" and self._on_ratios.get(op.definition)
        if not (function := on_ratios or self._on_sizes.get(op.definition)):
            raise NotKnownError(y)

        def apply(*items: Any) -> Any:
            if on_ratios:
                return function(*(part for item in items for part in _parts(item)))
            return function(*map(_whole, items))

        try:
            return np.asarray(np.frompyfunc(apply, len(inputs), 1)(*inputs), object)
        except ArithmeticError:
            raise NotKnownError(y) from None

    def _is_natural(self, a: Dim) -> bool:
        return is_nonnegative(a) or a in self._lengths

    def _quotient(self, a: Dim, b: Dim) -> Dim:
        """`a / b`, rounded toward zero."""
        if not self._is_natural(b):
            if self._is_natural(-b):
                return -self._quotient(a, -b)
            raise ArithmeticError
        if self._is_natural(a) or sizes.floor_divide(a, b) * b == a:
            return sizes.floor_divide(a, b)
        above, below = sizes.maximum(a, 0), sizes.maximum(-a, 0)
        return sizes.floor_divide(above, b) - sizes.floor_divide(below, b)

    def _is_less(self, a: Dim, b: Dim) -> bool:
        if is_nonnegative(b - a - 1) or (is_nonnegative(-a - 1) and self._is_natural(b)):
            return True
        if is_nonnegative(a - b) or (is_nonnegative(-b) and self._is_natural(a)):
            return False
        raise ArithmeticError

    def _is_equal(self, a: Dim, b: Dim) -> bool:
        return not (self._is_less(a, b) or self._is_less(b, a))


def is_unknown(value: Any) -> bool:
    """Whether it mentions a symbol from `Evaluator.unknown`."""
    return any(name.startswith(_UNKNOWN) for name in sizes.symbols_in(value))


def _is_modest(op: Op) -> bool:
    """Whether `op` gives the same in every run and mode, and is cheap to evaluate."""
    if op.is_random or op.is_test is not None or op.definition.host or op.definition in OPAQUE:
        return False
    if op.body or op.definition in RECURRENT:
        return False
    counts = [sizes.product(size for size in y.shape if size != 0) for y in op.outputs]
    limit = math.inf if op.definition is ops.constant else MAX_ELEMENTS
    return all(isinstance(count, int) and count <= limit for count in counts)


def _parts(item: Any) -> tuple[Dim, int]:
    """The numerator and the denominator."""
    if isinstance(item, _Ratio):
        return item.numerator, item.denominator
    if not isinstance(item, float | np.floating):
        return item if isinstance(item, Size) else int(item), 1
    if not math.isfinite(item):
        raise ArithmeticError
    return ratio_of(float(item)).as_integer_ratio()


def _divided(a: Dim, b: int, c: Dim, d: int) -> _Ratio | Dim | float:
    if isinstance(c, Size) or c == 0:
        raise ArithmeticError
    return _ratio(a * d * (1 if c > 0 else -1), b * abs(c))


def _ratio(numerator: Dim, denominator: int) -> _Ratio | Dim | float:
    """The plainest form of a quotient."""
    if (whole := numerator // denominator) * denominator == numerator:
        return whole
    return (
        _Ratio(numerator, denominator) if isinstance(numerator, Size) else numerator / denominator
    )


def _whole(item: Any) -> Dim:
    numerator, denominator = _parts(item)
    if denominator != 1:
        raise ArithmeticError
    return numerator
