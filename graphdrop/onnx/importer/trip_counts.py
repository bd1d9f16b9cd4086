"""Works out how many turns a Loop takes, from its limit and from conditions on its counters.

A condition is read as *margins*: sizes that must all be positive for it to hold.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from graphdrop import ops
from graphdrop.ir.sizes import Dim, ceil_divide, maximum, minimum, substitute, symbol, symbols_in
from graphdrop.ir.variable import Variable
from graphdrop.onnx.importer.evaluation import Evaluator, NotKnownError, is_unknown
from graphdrop.ops.primitives.sources import is_filled_with
from graphdrop.ops.primitives.views import reshaped

# Exporters write the largest integer for no limit.
_ENDLESS = 2**31 - 1
_TURN = "#turn"
# For each: whether its first input is the larger, and by how much they may be equal.
_COMPARISONS = {
    ops.less_than: (False, 0),
    ops.less_equal: (False, 1),
    ops.greater_than: (True, 0),
    ops.greater_equal: (True, 1),
}


class Counter(NamedTuple):
    """A carry to which each turn adds `step`. `symbol` stands for it as a turn begins."""

    symbol: Dim
    first: Variable
    step: int

    def after(self, turns: Variable) -> Variable:
        turns = reshaped(turns.astype(self.first.dtype), self.first.shape)
        gain = turns if self.step == 1 else turns * self.step
        return gain if is_filled_with(self.first, 0) else self.first + gain


def trip_count(
    sizes: Evaluator,
    limit: Variable | None,
    starts: Variable | None,
    goes_on: Variable,
    continues: Variable,
    counters: Sequence[Counter],
) -> Dim:
    """A turn is given `goes_on`, and says whether the Loop `continues`."""
    bounds = [] if limit is None else [maximum(sizes.size(limit), 0)]
    bounds = [bound for bound in bounds if not (isinstance(bound, int) and bound >= _ENDLESS)]
    entry = set() if starts is None else {*_margins(sizes, starts)}
    implied = set()
    for margin in _margins(sizes, continues, goes_on):
        for counter in counters:
            if names := sorted(symbols_in(counter.symbol) & symbols_in(margin)):
                value = sizes.size(counter.first) + counter.step * symbol(_TURN)
                margin = substitute(margin, {names[0]: value} | dict.fromkeys(names[1:], 0))
        first = substitute(margin, {_TURN: 0})
        fall = first - substitute(margin, {_TURN: 1})
        if not (isinstance(fall, int) and fall > 0 and margin == first - fall * symbol(_TURN)):
            raise ValueError("its condition does not compare a counter with a size")
        if first + fall in entry:  # The same test comes before the first turn.
            implied.add(first + fall)
            bounds.append(maximum(ceil_divide(first + fall, fall), 0))
        else:
            bounds.append(1 + maximum(ceil_divide(first, fall), 0))
    if not bounds:
        raise ValueError("nothing limits its turns")
    count = functools.reduce(minimum, bounds)
    for margin in entry - implied:
        count = count if margin == count else count * minimum(maximum(margin, 0), 1)
    if is_unknown(count):
        raise ValueError("its number of turns does not follow from the inputs' sizes")
    return count


def _margins(sizes: Evaluator, condition: Variable, true: Variable | None = None) -> list[Dim]:
    margins, pending, seen = [], [condition], {true}
    while pending:
        if (value := pending.pop()) in seen:
            continue
        seen.add(value)
        try:
            if not sizes(value).item():
                margins.append(-symbol(_TURN) if true is not None else 0)
        except NotKnownError:
            op = value.producer
            if op and op.definition in (ops.logical_and, ops.reshape):
                pending += op.inputs
            elif op and op.definition in _COMPARISONS:
                is_falling, slack = _COMPARISONS[op.definition]
                low, high = map(sizes.size, op.inputs[:: -1 if is_falling else 1])
                margins.append(high - low + slack)
            else:
                raise
    return margins
