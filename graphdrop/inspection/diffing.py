"""What differs between two graphs."""

from __future__ import annotations

import html
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from graphdrop.base.files import PathLike
from graphdrop.inspection import drawing, panels
from graphdrop.inspection.matching import Matching
from graphdrop.inspection.repeats import find_repeats
from graphdrop.ir.attributes import attrs_key
from graphdrop.ir.body import turn_of
from graphdrop.ir.op import Op
from graphdrop.ir.printing import INDENT, format_head, format_op, format_program
from graphdrop.ir.program import Program
from graphdrop.ir.variable import Variable

CONTEXT_LINES = 1
_SCREEN_LINES = 60
# What differs between one layer's lines and the next one's.
_NAMES = re.compile(r'%"(?:[^"\\]|\\.)*"|%[^\s:,()]+|stream=\d+|"#\d+"')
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
    stayed but have other attributes or weights. Each list includes the ops inside loops."""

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
        # For each loop of `after` that has a twin, how their bodies differ.
        self.bodies = {
            op: Diff(turn_of(twins[op], before), turn_of(op, after), loose_names=True)
            for op in after.ops
            if op.body and op in twins
        }
        self._kept = kept
        self.twins: Mapping[Op, Op] = twins
        for inside in self.bodies.values():
            self.removed += inside.removed
            self.added += inside.added
            self.changed += inside.changed

    @cached_property
    def lines(self) -> list[str]:
        """Both programs' text, with each line marked "-", "+" or " "."""
        old, new = _text(self.before), _text(self.after, self._names)
        lines = []
        for line in _merged([*old], [*new]):
            sign, loop = line[0], new.get(line[2:]) or old.get(line[2:])
            if loop is None or loop in self._kept:
                lines.append(line)
                continue
            if loop in self.bodies:
                sign, inside = " ", self.bodies[loop].lines
            else:
                inside = [f"{sign} {each}" for each in format_op(loop, {}).split("\n")[1:-1]]
            indent = INDENT * (loop in self.bodies)
            lines += [
                f"{line} {{",
                *(each[:2] + indent + each[2:] for each in inside),
                f"{sign} }}",
            ]
        return lines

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

    def draw(
        self,
        path: PathLike,
        around: Variable | str | None = None,
        depth: int = drawing.DEPTH,
        *,
        whole: bool = False,
    ) -> None:
        """As `Program.draw`, for both programs. Of large ones, only the changes in context."""
        drawing.save(panels.of_changes(self), path, around, depth, whole)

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
        return "\n".join(_folded([*_excerpt(self.lines)])) if self else "no change"

    def _repr_html_(self) -> str:
        return drawing.for_notebook(panels.of_changes(self)) + self.html()


def _settings(op: Op) -> object:
    return attrs_key(op.attrs), [(x.name, x.type) for x in op.inputs if x.is_stored]


def _text(program: Program, names: Mapping[str, str] | None = None) -> dict[str, Op | None]:
    """The lines outside loops' bodies, each with the loop that it is the head of, if any."""
    _header, *lines = format_program(program, {}, names).split("\n")
    loops = {format_head(op, {}, names): op for op in program.ops if op.body}
    heads = (line.removesuffix(" {") for line in lines if not line.startswith((INDENT, "}")))
    return {head: loops.get(head) for head in heads}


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


def _folded(lines: list[str]) -> list[str]:
    """If they are many, the lines with each block of changes that repeats given once."""
    keys = [_NAMES.sub("", line) for line in lines]
    for repeat in reversed(find_repeats(keys)) if len(lines) > _SCREEN_LINES else ():
        block = f"{repeat.length} lines come" if repeat.length > 1 else "line comes"
        note = f"  ... the last {block} {repeat.times} times in all, under other names"
        lines[repeat.start + repeat.length : repeat.end] = [note]
    return lines
