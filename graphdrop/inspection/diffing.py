"""What differs between two graphs."""

from __future__ import annotations

import html
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from graphdrop.base.files import PathLike
from graphdrop.inspection import drawing
from graphdrop.inspection.matching import Matching
from graphdrop.ir.attributes import attrs_key
from graphdrop.ir.op import Op
from graphdrop.ir.printing import format_program
from graphdrop.ir.program import Program

CONTEXT_LINES = 1
_HIGHLIGHTS = {"-": "rgba(207, 34, 46, 0.18)", "+": "rgba(26, 127, 55, 0.18)"}


def diff(before: Program, after: Program) -> Diff:
    """How the graph of `after` differs from that of `before`; false if it does not.

    The names of temporaries, the order of independent ops and the weights' values do not count.

    >>> from graphdrop import parse
    >>> before = parse("input %x: f32[4]\\n%0 = exp(%x)\\n%y = abs(%0)")
    >>> diff(before, parse("input %x: f32[4]\\n%7 = sin(%x)\\n%y = abs(%7)"))
      input %x: f32[4]
    - %0: f32[4] = exp(%x)
    + %0: f32[4] = sin(%x)
      %y: f32[4] = abs(%0)
      ...
    """
    for program in (before, after):
        if not isinstance(program, Program):
            raise TypeError(f"diff takes two Programs, got {type(program).__name__}")
    return Diff(before, after)


class Diff:
    """`removed` are ops of `before`. `added` are ops of `after`, and so are `changed`, which
    stayed but have other attributes or weights."""

    def __init__(self, before: Program, after: Program, loose_names: bool = False) -> None:
        self.before, self.after = before, after
        matching = Matching(before, after, loose_names)
        self._names, twins = matching.names, matching.twins
        kept = set(twins.values())
        self.removed = [op for op in before.ops if op not in kept]
        self.added = [op for op in after.ops if op not in twins]
        self.changed = [
            op for op in after.ops if op in twins and _settings(op) != _settings(twins[op])
        ]

    @cached_property
    def lines(self) -> list[str]:
        """Both programs' text, with each line marked "-", "+" or " "."""
        return list(_merged(_text(self.before), _text(self.after, self._names)))

    @property
    def summary(self) -> str:
        """The ops removed, added and changed, by type: "-2 dropout, +1 scale, ~1 fc"."""
        parts = [
            f"{sign}{count} {type}"
            for sign, ops in (("-", self.removed), ("+", self.added), ("~", self.changed))
            for type, count in Counter(op.type for op in ops).most_common()
        ]
        return ", ".join(parts) or (
            "the same ops, named or wired otherwise" if self else "no change"
        )

    def draw(self, path: PathLike) -> None:
        """Write a .svg, .png or .pdf of both programs, with the ops that differ marked."""
        drawing.save(drawing.of_changes(self), path)

    def html(self) -> str:
        """The text, with its removed and added lines coloured."""
        rows = []
        for line in str(self).split("\n"):
            colour = _HIGHLIGHTS.get(line[0], "none")
            rows.append(f'<span style="background: {colour}">{html.escape(line)}</span>')
        return "<pre>" + "\n".join(rows) + "</pre>"

    def __bool__(self) -> bool:
        return any(line[0] != " " for line in self.lines)

    def __repr__(self) -> str:
        return "\n".join(_excerpt(self.lines)) if self else "no change"

    def _repr_html_(self) -> str:
        return drawing.for_notebook(drawing.of_changes(self)) + self.html()


def _settings(op: Op) -> object:
    return attrs_key(op.attrs), [(x.name, x.type) for x in op.inputs if x.is_stored]


def _text(program: Program, names: Mapping[str, str] | None = None) -> list[str]:
    _header, *lines = format_program(program, {}, names).split("\n")
    return lines


def _merged(old: Sequence[str], new: Sequence[str]) -> Iterator[str]:
    """Each line of a program is unique, so sets do in linear time what difflib would."""
    in_old, in_new = set(old), set(new)
    added: list[list[str]] = [[]]  # The run of new lines before each shared one.
    for line in new:
        if line in in_old:
            added.append([])
        else:
            added[-1].append(f"+ {line}")
    runs = iter(added)
    for line in old:
        yield from [*next(runs), f"  {line}"] if line in in_new else [f"- {line}"]
    yield from next(runs)


def _excerpt(lines: Sequence[str]) -> Iterator[str]:
    reach = range(-CONTEXT_LINES, CONTEXT_LINES + 1)
    shown = {at + step for at, line in enumerate(lines) if line[0] != " " for step in reach}
    for at, line in enumerate(lines):
        if at in shown:
            yield line
        elif at == 0 or at - 1 in shown:
            yield "  ..."
