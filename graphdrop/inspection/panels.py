"""What a picture shows: which ops of which programs, how they look, and which stand for many."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

from graphdrop.base.arguments import integer
from graphdrop.base.errors import unknown_name
from graphdrop.inspection.boxes import Box, crossings, grouped, positions
from graphdrop.inspection.repeats import Repeat, find_repeats
from graphdrop.ir.body import turn_of
from graphdrop.ir.op import Op
from graphdrop.ir.printing import format_attrs
from graphdrop.ir.program import Program
from graphdrop.ir.variable import Variable
from graphdrop.ops import fill_constant

# A picture of no more boxes than this is left whole.
SMALL = 40


class Look(NamedTuple):
    fill: str
    border: str
    sign: str = ""  # So that no mark rests on colour alone.


_ROLES = {
    "forward": Look("#f6f8fa", "#8c959f"),
    "backward": Look("#f3e8ff", "#8250df"),
    "update": Look("#d8f5f2", "#1b7c83"),
}
_RANDOM = Look("#ffe7d1", "#bc4c00")
_REMOVED = Look("#ffd8d3", "#cf222e", "\N{MINUS SIGN} ")
_ADDED = Look("#c6f3ce", "#1a7f37", "+ ")
CHANGED = Look("#fff3b8", "#9a6700", "~ ")


@dataclass(frozen=True)
class Panel:
    """One program in a picture."""

    title: str
    program: Program
    # For the ops that are not to look as their role says.
    looks: Mapping[Op, Look]
    boxes: Sequence[Box]
    # The ops to keep where there are too many. None for all.
    essential: Set[Op] | None = None
    # The name of the value that the picture is about.
    centre: str | None = None
    is_condensed: bool = False
    # For a box of a block's first copy, the repeat; for an op of a later copy, its twin there.
    repeats: Mapping[Box, Repeat] = field(default_factory=dict)
    folded: Mapping[Op, Op] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        title: str,
        program: Program,
        looks: Mapping[Op, Look],
        essential: Set[Op] | None = None,
    ) -> Panel:
        boxes = [Box([op], op.inputs) for op in program.ops if not is_written_inline(op, program)]
        return cls(title, program, looks, boxes, essential)

    def look(self, op: Op) -> Look:
        return self.looks.get(op, _ROLES[op.role])


class Changes(Protocol):
    before: Program
    after: Program
    removed: list[Op]
    added: list[Op]
    changed: list[Op]
    twins: Mapping[Op, Op]

    @property
    def bodies(self) -> Mapping[Op, Changes]: ...


def of_program(program: Program, title: str = "") -> list[Panel]:
    """A panel for the program, and one for the body of each loop."""
    panels = [Panel.of(title, program, {op: _RANDOM for op in program.ops if op.is_random})]
    for op in (op for op in program.ops if op.body):
        panels += of_program(turn_of(op, program), _title(op))
    return panels


def of_changes(diff: Changes, title: str = "") -> list[Panel]:
    """Both programs. What is essential is each change and the ops next to it, on both sides."""
    # A plain number has no box, so its reader shows the change.
    numbers = (op for op in diff.changed if op in diff.twins and is_written_inline(op, diff.after))
    changed = [*diff.changed, *(r for op in numbers for r in diff.after.readers(op.outputs[0]))]
    looks = dict.fromkeys(changed, CHANGED) | dict.fromkeys(diff.added, _ADDED)
    old = _near(diff.before, diff.removed)
    new = _near(diff.after, [*looks])
    new.update(op for op, twin in diff.twins.items() if twin in old)
    old.update(twin for op, twin in diff.twins.items() if op in new)
    is_marked = bool(old or new)
    panels = [
        Panel.of(
            f"{title}before",
            diff.before,
            dict.fromkeys(diff.removed, _REMOVED),
            old if is_marked else None,
        ),
        Panel.of(f"{title}after", diff.after, looks, new if is_marked else None),
    ]
    for op, inside in diff.bodies.items():
        panels += of_changes(inside, f"{_title(op)}, ") if op in looks else []
    return panels


def _title(loop: Op) -> str:
    return f"body of {name_of(loop.outputs[0])}" if loop.outputs else "body"


def around(panels: Sequence[Panel], value: Variable | str, depth: int) -> list[Panel]:
    """The ops up to `depth` before and after a value, in each panel that has it."""
    name, found = value.name if isinstance(value, Variable) else value, []
    integer("depth", depth, least=1)
    for panel in panels:
        if (x := panel.program.variables.get(name)) is not None:
            near = _within(depth, panel.program, [x], [x])
            boxes = [box for box in panel.boxes if box.last in near]
            found.append(replace(panel, boxes=boxes, centre=name))
    if not found:
        raise unknown_name("value", name, {n: None for p in panels for n in p.program.variables})
    return found


def _near(program: Program, ops: Sequence[Op]) -> set[Op]:
    inputs, outputs = [x for op in ops for x in op.inputs], [y for op in ops for y in op.outputs]
    return {*ops, *_within(1, program, inputs, outputs)}


def _within(
    depth: int, program: Program, ends: Iterable[Variable], starts: Iterable[Variable]
) -> set[Op]:
    """The ops up to `depth` before the `ends` or after the `starts`."""
    before, after = set[Op](), set[Op]()
    for _ in range(min(depth, len(program.ops))):
        producers = {x.producer for x in ends if x.producer} - before
        readers = {op for y in starts for op in program.readers(y)} - after
        before |= producers
        after |= readers
        ends = [x for op in producers for x in op.inputs]
        starts = [y for op in readers for y in op.outputs]
    return before | after


def condensed(panels: Sequence[Panel]) -> Sequence[Panel]:
    """If they are large, only their essential ops, and once each block that always has some.

    If that leaves too many boxes, ops share them.
    """
    if longest(panels) <= SMALL:
        return panels
    plain = [_condensed(panel, panel.boxes) for panel in panels]
    if sum(len(panel.boxes) for panel in plain) <= SMALL:
        return plain
    return [_condensed(panel, _shared_boxes(panel)) for panel in panels]


def _shared_boxes(panel: Panel) -> list[Box]:
    def mark(op: Op) -> Hashable:
        """A changed op needs a box of its own, to show its settings."""
        return op if panel.look(op) is CHANGED else panel.look(op)

    return grouped([box.last for box in panel.boxes], panel.program, mark)


def longest(panels: Sequence[Panel]) -> int:
    return max(len(panel.boxes) for panel in panels)


def _condensed(panel: Panel, boxes: Sequence[Box]) -> Panel:
    position, crossing = positions(boxes), crossings(boxes)
    essential = {
        b for b in boxes if panel.essential is None or not panel.essential.isdisjoint(b.ops)
    }

    def key(op: Op) -> Hashable:
        """All that a box shows of it, but for names."""
        operands = (
            settings_of(x.producer)
            if x.producer and is_written_inline(x.producer, panel.program)
            else x.type
            for x in op.inputs
        )
        return op.definition, panel.look(op), settings_of(op), op.body and op.body.key, *operands

    def wiring(start: int, length: int) -> list[int]:
        """Where in the block each operand comes from, or -1 for outside it."""
        sources = (x.producer for op in _ops(boxes[start : start + length]) for x in op.inputs)
        return [max(position.get(op, -1) - start, -1) for op in sources]

    def fitted(repeat: Repeat, slack: int) -> Repeat:
        first, length, _ = repeat
        start = min(range(first, first + slack + 1), key=lambda at: crossing[at + length])
        model = wiring(start, length)
        blocks = range(start, start + length * repeat.times, length)
        alike = itertools.takewhile(lambda at: wiring(at, length) == model, blocks)
        return Repeat(start, length, len(list(alike)))

    repeats, folded = dict[Box, Repeat](), dict[Op, Op]()
    for repeat in find_repeats([tuple(map(key, box.ops)) for box in boxes], fitted):
        starts = range(repeat.start, repeat.end, repeat.length)
        block, *later = copies = [boxes[start : start + repeat.length] for start in starts]
        if not any(map(essential.isdisjoint, copies)):
            repeats.update(dict.fromkeys(block, repeat))
            folded.update(zip(_ops(itertools.chain(*later)), itertools.cycle(_ops(block))))
    kept = [box for box in boxes if box in repeats or (box in essential and box.last not in folded)]
    is_condensed = len(kept) < len(panel.boxes)
    return replace(panel, boxes=kept, is_condensed=is_condensed, repeats=repeats, folded=folded)


def _ops(boxes: Iterable[Box]) -> list[Op]:
    return [op for box in boxes for op in box.ops]


def is_written_inline(op: Op, program: Program) -> bool:
    if op.definition is not fill_constant or op.attrs["shape"]:
        return False
    (y,) = op.outputs
    return y.is_temporary and bool(program.readers(y)) and not program.is_output(y)


def name_of(value: Variable) -> str:
    return f"%{value.name}" if value.is_temporary else value.name


def settings_of(op: Op) -> tuple[str, ...]:
    texts = [text for text in format_attrs(op, arrays={}) if not text.startswith("stream=")]
    return tuple(text.removeprefix("dropout_implementation=") for text in texts)
