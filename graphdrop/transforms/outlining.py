"""Outlining: finds the stretches of a program that a device takes whole, each as one op.

The program stays as it is. Lowering builds the whole op in place of each op at a match's edge,
and what lies inside is then dead code. So a match is taken only if nothing else reads into it.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from graphdrop.ir.definition import OpDef
from graphdrop.ir.op import Op
from graphdrop.ir.variable import Variable

# Builds an op's result anew, given what translates the program's values and sizes.
Replacement: TypeAlias = Callable[[Callable[[Any], Any]], Variable]


class Match(NamedTuple):
    operands: Collection[Variable]
    # The values that will no longer exist.
    inside: Collection[Variable]
    replacements: Mapping[Op, Replacement]


# Given an op and the backward ops by the name that they serve: the match that ends at the op,
# or why what looks like one cannot be taken, or None.
Finder: TypeAlias = Callable[[Op, Mapping[str | None, Sequence[Op]]], Match | str | None]


class Outline(NamedTuple):
    replacements: dict[Op, Replacement]
    declined: list[str]


def outline(
    ops: Sequence[Op],
    needed: Sequence[Op],
    fetches: Sequence[Variable],
    finders: Iterable[tuple[OpDef, Finder]],
) -> Outline:
    """The matches among a program's `ops`, for a run that executes only the `needed` ones."""
    readers: dict[Variable, list[Op]] = {}
    backward: dict[str | None, list[Op]] = {}
    for op in needed:
        for x in op.inputs:
            readers.setdefault(x, []).append(op)
        if op.role == "backward":
            backward.setdefault(op.origin.serves, []).append(op)
    result, fetched = Outline({}, []), set(fetches)
    for definition, find in finders:
        for op in ops:
            # A run may need the gradient of an op, and so its inputs, without the op itself.
            is_live = op.role == "forward" and any(x in readers for x in op.inputs)
            match = find(op, backward) if is_live else None
            if isinstance(match, Match):
                match = _leak(match, readers, fetched) or match
            if isinstance(match, Match):
                result.replacements.update(match.replacements)
            elif match:
                result.declined.append(f"the {definition.name} at {op.location}, since {match}")
    return result


def _leak(match: Match, readers: Mapping[Variable, list[Op]], fetched: set[Variable]) -> str | None:
    for value in match.inside:
        if value in fetched:
            return f"{value!r} is fetched"
        for op in readers.get(value, ()):
            if op not in match.replacements and not (op.outputs and op.outputs[0] in match.inside):
                return f"{value!r} is also read by the {op.type} at {op.location}"
    return None if all(x in readers for x in match.operands) else "the run needs only a part of it"
