"""Checks the result of `optimize` against the original in test mode, and says how far it got."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from graphdrop.ir.program import Program
from graphdrop.ir.types import FOREIGN, Array
from graphdrop.ops.opaque import OPAQUE
from graphdrop.testing.outputs import assert_same_outputs
from graphdrop.testing.stand_ins import is_runnable, with_stand_ins


class Verdict(NamedTuple):
    # What was compared, on how many feeds.
    outputs: list[str]
    feeds: int
    largest_error: float
    # Sentences on what was and what was not proved.
    proved: list[str]
    unproved: list[str]


@dataclass(frozen=True)
class Settings:
    given: Mapping[str, Array]
    rtol: float | None
    atol: float | None


def compare_programs(original: Program, result: Program, settings: Settings) -> Verdict:
    """In graphdrop's executor, under the same masks."""
    before, after = with_stand_ins(original), with_stand_ins(result)
    names = [y.name for y in after.outputs]
    given = {name: x for name, x in settings.given.items() if original.var(name).dtype != FOREIGN}
    check = assert_same_outputs(before, after, given, names, settings.rtol, settings.atol)
    error, outputs = f"with a largest error of {check.largest_error:.2g}", result.outputs
    if is_runnable(original):
        masks = ", under the same masks" * any(op.is_random for op in result.ops)
        return Verdict(*check, [f"The outputs match in graphdrop{masks}, {error}."], [])
    opaque = {op.attrs["operator"] for op in result.ops if op.definition in OPAQUE}
    proved = f"The parts between the opaque ops match in graphdrop, {error}."
    unproved = f"The opaque ops were not compared: {', '.join(sorted(opaque))}."
    return Verdict([y.name for y in outputs], *check[1:], [proved], [unproved] * bool(opaque))
