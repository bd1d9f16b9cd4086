"""Gives dropouts another rate, and leaves what the program computes in test mode as it was.

A dropout that upscales is the identity there at any rate. One that does not gives x * (1 - p), so
it becomes one that does, followed by that factor. The ops that repeat a mask, as its gradient
does, have its stream, and change with it.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from graphdrop import ops
from graphdrop.base.arguments import BELOW_ONE, FINITE, in_range
from graphdrop.base.errors import located
from graphdrop.ir.formula import formula_of, takes_stream
from graphdrop.ir.op import Op, nested_ops
from graphdrop.ir.program import Program
from graphdrop.ir.types import FLOAT64
from graphdrop.ir.variable import Variable
from graphdrop.ops.noise import FAMILY
from graphdrop.ops.promotion import as_variable
from graphdrop.ops.random import DOWNGRADE, UPSCALE, downscaled
from graphdrop.ops.rates import checked_rate
from graphdrop.rewrite import Skip, rule
from graphdrop.schedules import Schedule

NewRate: TypeAlias = float | Schedule

# The keys in `program.metadata` of a calibration, which holds only for the rates it was made at,
# and of the `state.iteration` at which it was attached.
CALIBRATION, CALIBRATED_AT = "graphdrop.calibration", "graphdrop.calibrated_at"
_LEAST_LEARNED_RATE = 1e-12  # It has a finite logit, and is below every draw.


def set_dropout_rate(program: Program, dropout_prob: NewRate | Mapping[Any, NewRate]) -> Program:
    """`program` with one rate for all its dropouts, or with those that a dict gives by value.

    A key is the result of a dropout, or of a loop or op that holds some, or its name. The result
    has its own copy of the state. A learned rate goes on learning from its new value.

    >>> import graphdrop as gd
    >>> with gd.program_guard(gd.Program()) as program:
    ...     y = gd.layers.drop_path(gd.data("x", [None]), 0.5, name="y")
    >>> set_dropout_rate(program, {"y": 0.1}).ops[0].attrs["dropout_prob"]
    0.1
    """
    if not isinstance(program, Program):
        raise TypeError(f"set_dropout_rate takes a Program, got {type(program).__name__}")
    rates = _rates_by_stream(program, dropout_prob)
    logits: dict[str, float] = {}

    @rule(
        *FAMILY,
        preserves_values=True,
        reads_weights=True,
        inside=lambda op, _: op.attrs["stream"] in rates,
    )
    def set_rate(op: Op) -> Variable | Skip:
        if (rate := rates.get(op.attrs["stream"])) is None:
            return Skip("it was not chosen")
        if op.definition is not ops.concrete_dropout:
            return _with_rate(op, rate)
        if isinstance(rate, Schedule) or op.inputs[1].name not in program.state:
            reason = "a learned rate can be set only to a number, and only if its logit is stored"
            raise located(ValueError(reason), op.location)
        p = max(in_range("dropout_prob", rate, BELOW_ONE), _LEAST_LEARNED_RATE)
        logits[op.inputs[1].name] = math.log(p / (1 - p))
        return Skip("its rate is in the state")

    result = set_rate(program)
    result.state.update(logits)
    result.metadata.pop(CALIBRATION, None)
    return result


def _rates_by_stream(
    program: Program, given: NewRate | Mapping[Any, NewRate]
) -> dict[int, NewRate]:
    rates: dict[int, NewRate] = {}
    for place, rate in given.items() if isinstance(given, Mapping) else [(None, given)]:
        if not isinstance(rate, Schedule):
            in_range("dropout_prob", rate, FINITE)
        holders = program.ops if place is None else filter(None, [program.var(place).producer])
        # The spread of added noise is no rate, so it changes only by name.
        found = [op for op in _dropouts(holders) if place is not None or "stddev" not in op.attrs]
        if not found and place is not None:
            raise ValueError(f"{program.var(place)!r} is not the result of a dropout")
        rates |= dict.fromkeys((op.attrs["stream"] for op in found), rate)
    if not rates:
        raise ValueError("there is no dropout to change; passes.insert_dropout adds some")
    return rates


def _dropouts(holders: Iterable[Op]) -> Iterator[Op]:
    """Those in `holders`, at any depth. It raises for one that a rule could not reach."""
    for op in nested_ops(holders):
        is_sealed = op.definition is ops.opaque_dropout or (
            op.definition.is_custom
            and takes_stream(op.definition, [x.type for x in op.inputs], op.attrs)
        )
        if op.is_composite:
            formula = formula_of(op)
            inner = [*_dropouts(formula.live_ops)]
            is_sealed = bool(inner and op.definition.grad)
            yield from inner
        elif op.definition in FAMILY:
            yield op
        if is_sealed:
            reason = (
                f"set_dropout_rate cannot reach inside this {op.type}, which is opaque, has a "
                "gradient of its own or hands on its stream; name the other dropouts in a dict"
            )
            raise located(ValueError(reason), op.location)


def _with_rate(op: Op, rate: NewRate) -> Variable | Skip:
    (x, *fed), attrs = op.inputs, dict(op.attrs)
    key = "stddev" if "stddev" in attrs else "dropout_prob"
    switch = fed[0].producer if fed else None
    if attrs[key] == rate:
        return Skip("it has that rate")
    if switch and switch.definition is ops.switched_rate:
        old, is_on = switch.inputs
        if old.producer and rate in map(old.producer.attrs.get, ("value", "schedule")):
            return Skip("it has that rate, when its switch is on")
        new = as_variable(checked_rate(None, rate), FLOAT64)
        return op.definition(x, ops.switched_rate(new, is_on, **switch.attrs), **attrs)
    attrs[key] = rate
    if attrs.get("dropout_implementation") != DOWNGRADE:
        return op.definition(x, **attrs)
    attrs["dropout_implementation"] = UPSCALE
    return downscaled(
        op.definition(x, **attrs), checked_rate(fed[0] if fed else None, op.attrs[key])
    )
