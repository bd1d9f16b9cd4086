"""Matches a value against a tree of ops."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from graphdrop import ops
from graphdrop.ir.definition import OpDef
from graphdrop.ir.op import Op
from graphdrop.ir.types import FLOAT16, FLOAT32, FLOAT64
from graphdrop.ir.variable import Variable
from graphdrop.ops import multiply

# A number matches that constant. A name matches anything, but the same wherever it appears.
# `(op, *operands)` matches that op's result, and `(name, op, *operands)` names the result too.
# A list matches what any of its items does.
Pattern: TypeAlias = "float | str | tuple[Any, ...] | list[Any]"
# Variables, and numbers for the constants.
Found: TypeAlias = dict[str, Any]

# Files hold constants such as sqrt(2) rounded to their dtype, and some to six digits.
TOLERANCES = {FLOAT16: 5e-4, FLOAT32: 1e-6, FLOAT64: 1e-15}


class Matcher:
    """`number` gives a constant's number or None, and `source` skips ops that do not matter."""

    def __init__(
        self,
        number: Callable[[Variable], Any],
        root: Variable,
        source: Callable[[Variable], Variable] = lambda value: value,
    ) -> None:
        self.number, self.source = number, source
        self.tolerance = TOLERANCES.get(root.dtype, 0)

    def matches(self, pattern: Pattern, value: Any, found: Found) -> Iterator[Found]:
        if isinstance(pattern, tuple) and isinstance(value, Variable):
            value = self.source(value)
        if isinstance(pattern, list):
            for option in pattern:
                yield from self.matches(option, value, found)
        elif isinstance(pattern, str):
            known = found.get(pattern, value)
            is_number = not (isinstance(known, Variable) or isinstance(value, Variable))
            if known is value or (is_number and known == value):
                yield {**found, pattern: value}
        elif not isinstance(pattern, tuple):
            if isinstance(value, float) and math.isclose(value, pattern, rel_tol=self.tolerance):
                yield found
        elif isinstance(pattern[0], str):
            for named in self.matches(pattern[0], value, found):
                yield from self.matches(pattern[1:], value, named)
        elif isinstance(value, Variable) and value.producer:
            for operands in self._readings(value.producer, pattern[0]):
                yield from self._all(pattern[1:], operands, found)

    def _all(
        self, patterns: Sequence[Pattern], values: Sequence[Any], found: Found
    ) -> Iterator[Found]:
        if patterns and values:
            for more in self.matches(patterns[0], values[0], found):
                yield from self._all(patterns[1:], values[1:], more)
        elif not patterns and not values:
            yield found

    def _readings(self, op: Op, kind: OpDef) -> Iterator[Sequence[Any]]:
        """The operands with which `op` is a `kind`, in each order that it allows."""
        if op.definition is ops.scale and kind is multiply and op.attrs["bias"] == 0:
            operands = [op.inputs[0], op.attrs["scale"]]
        elif op.definition is ops.pow and kind is ops.pow:
            operands = [op.inputs[0], float(op.attrs["factor"])]
        elif op.definition is kind:
            operands = [self._number_or(x) for x in op.inputs]
        else:
            return
        yield operands
        if kind.is_commutative:
            yield operands[::-1]

    def _number_or(self, value: Variable) -> Any:
        number = self.number(value) if value.dtype.kind == "f" else None
        return value if number is None else number
