"""Pictures of programs and diffs, through Graphviz.

Weights and plain numbers are written in their reader's box. A long program is set in columns,
like a newspaper, and a value that crosses to another column is named at both ends. One whose
op is left out is named where it enters.
"""

from __future__ import annotations

import html
import importlib.util
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from graphdrop.base.errors import import_extra
from graphdrop.base.files import PathLike, write_atomically
from graphdrop.inspection.boxes import Box, crossings
from graphdrop.inspection.panels import (
    CHANGED,
    SMALL,
    Look,
    Panel,
    condensed,
    is_written_inline,
    longest,
    name_of,
    of_program,
    settings_of,
)
from graphdrop.inspection.panels import around as neighbourhood
from graphdrop.ir.op import Op
from graphdrop.ir.printing import format_program, format_value, printable
from graphdrop.ir.program import Program
from graphdrop.ir.variable import Variable
from graphdrop.ops import scale

FORMATS = ("svg", "png", "pdf")
MAX_OPS = 5000
MAX_OPS_IN_A_NOTEBOOK = 1000
DEPTH = 3
_LONGEST_LINE, _LONGEST_BRIEF_LINE = 44, 24
_MOST_NAMED = 4  # Of the ops that share another's box.
_SCREEN = 1920, 1080
# Brief boxes: the lengths to try for a column, the columns of a row, and the most that might fit.
_COLUMNS, _ROW, _SCREENFUL = (16, 20, 10), 8, 100
_MOST_INCHES = 150  # Keeps a bitmap within what viewers open.
_PORT = Look("#ddf4ff", "#0969da")
_INK, _FAINT = "#1f2328", "#57606a"
_OTHER_OPERAND = "\N{MIDDLE DOT}"
_MORE = "\N{HORIZONTAL ELLIPSIS}"


def draw(
    program: Program,
    path: PathLike,
    around: Variable | str | None = None,
    depth: int = DEPTH,
    *,
    whole: bool = False,
) -> None:
    """Write a picture of the graph, as .svg, .png or .pdf. It needs the extra `draw`.

    `around` limits it to `depth` ops before and after that value. Otherwise a large graph's
    repeated blocks are drawn once, unless it is wanted `whole`.
    """
    save(of_program(program), path, around, depth, whole)


def _in_a_notebook(program: Program) -> str:
    picture, text = for_notebook(of_program(program)), format_program(program, arrays={})
    return (
        f"{picture}<details{'' if picture else ' open'}><summary>{html.escape(repr(program))}"
        f"</summary><pre>{html.escape(text)}</pre></details>"
    )


Program.draw, Program._repr_html_ = draw, _in_a_notebook


def save(
    panels: Sequence[Panel], path: PathLike, around: Variable | str | None, depth: int, whole: bool
) -> None:
    """Write the picture in the format that the path's suffix names."""
    format = Path(path).suffix.lower().removeprefix(".")
    if format not in FORMATS:
        raise ValueError(f"cannot draw to {path}: the name must end in .svg, .png or .pdf")
    if around is not None:
        panels = neighbourhood(panels, around, depth)
    elif not whole:
        panels = condensed(panels)
    write_atomically(path, [render(panels, format)], durable=False)


def for_notebook(panels: Sequence[Panel]) -> str:
    """An inline SVG, or nothing if there is too much to draw or nothing to draw with."""
    if not importlib.util.find_spec("pygraphviz"):
        return ""
    if longest(panels := condensed(panels)) > MAX_OPS_IN_A_NOTEBOOK:
        return ""
    svg = render(panels, "svg").decode()
    return f'<div style="overflow: auto; max-height: 50em">{svg[svg.index("<svg") :]}</div>'


def render(panels: Sequence[Panel], format: str) -> bytes:
    if (size := longest(panels)) > MAX_OPS:
        raise ValueError(f"cannot draw {size:,} ops, only {MAX_OPS:,}; draw around one value")
    if any(panel.is_condensed for panel in panels):
        lengths = _COLUMNS if size <= _SCREENFUL else _COLUMNS[:1]
        tries = ([_by_block(panel, length) for panel in panels] for length in lengths)
        graph = min((_laid_out(panels, columns, is_brief=True) for columns in tries), key=_screens)
    else:  # A box is about a fifth as tall as a column is wide, so this makes the picture squarish.
        count = 1 if size <= SMALL else max(2, round(math.sqrt(size / 6)))
        columns = [_in_columns(panel.boxes, count) for panel in panels]
        graph = _laid_out(panels, columns, is_brief=False)
    picture: bytes = graph.draw(format=format)
    return picture


def _screens(graph: Any) -> float:
    """How many screens it takes, across or down."""
    *_, width, height = map(float, graph.graph_attr["bb"].split(","))
    return max(width / _SCREEN[0], height / _SCREEN[1])


def _laid_out(panels: Sequence[Panel], columns: list[list[Sequence[Box]]], is_brief: bool) -> Any:
    most, total = max(map(len, columns)), sum(map(len, columns))
    # Each panel starts a row, unless all fit into one.
    width = total if most == 1 or (is_brief and total <= _ROW) else most
    if is_brief and width > _ROW:
        width = math.ceil(width / math.ceil(width / max(_ROW, math.sqrt(5 * total))))
    graph = import_extra("pygraphviz", extra="draw").AGraph(
        name="program",
        directed=True,
        strict=False,
        packmode=f"array_tu{width}",
        pack=16,
        ordering="in",  # Arrows come into a box in the order of its operands.
        ranksep=0.22,
        nodesep=0.2,
        pad=0.1,
        size=_MOST_INCHES,
        fontname="Helvetica",
    )
    graph.node_attr.update(fontname="Helvetica", fontsize=11, height=0.2, margin="0.1,0.03")
    graph.edge_attr.update(color=_FAINT, arrowsize=0.6)
    first = 0
    for panel, runs in zip(panels, columns, strict=True):
        blanks = 0 if width == total else -len(runs) % width
        _Sheet(graph, panel, runs, first, is_brief).draw(blanks)
        first += len(runs) + blanks
    graph.layout("dot")
    return graph


class _Sheet:
    """Draws one panel, as clusters that are numbered from `first`."""

    def __init__(
        self, graph: Any, panel: Panel, columns: list[Sequence[Box]], first: int, is_brief: bool
    ) -> None:
        self.graph, self.panel, self.columns, self.first = graph, panel, columns, first
        self.is_brief = is_brief
        self.home = {op: at for at, boxes in enumerate(columns) for box in boxes for op in box.ops}
        # The node that a value's edges start from, in each column that has it.
        self.nodes: dict[tuple[int, str], str] = {}
        self.count = itertools.count()
        # What reads each box's results, and the outputs among them, also in the folded copies.
        self.readers: dict[Variable, set[Op]] = defaultdict(set)
        self.outputs: dict[Variable, list[Variable]] = defaultdict(list)
        for box in panel.boxes:
            for x in box.inputs:
                self.readers[self._drawn(x)].add(box.last)
        for y in dict.fromkeys(panel.program.outputs):
            self.outputs[self._drawn(y)].append(y)

    def draw(self, blanks: int) -> None:
        """The columns, and then as many empty ones as fill their row."""
        program = self.panel.program
        for number, boxes in enumerate([*self.columns, *[()] * blanks]):
            heading = self._heading(number)
            is_repeated = bool(boxes) and boxes[0] in self.panel.repeats
            self.number = number
            self.cluster = self.graph.add_subgraph(
                name=f"cluster{self.first + number}",
                label=f"<{heading}>" if heading else "",
                color=_PORT.border if is_repeated else "#d0d7de" if heading else "none",
                style="rounded,dashed" if is_repeated else "rounded",
                sortv=self.first + number,
            )
            for value in program.declarations if number == 0 else ():
                if self.panel.centre not in (None, value.name):
                    continue
                if program.is_output(value):
                    self._output(value, self._source(value))
                elif not program.readers(value) and (value.kind == "input" or self.panel.centre):
                    self._source(value)
            self.last: str | None = None
            for box in boxes:
                self.last = self._box(box)
            if not len(self.cluster):  # Graphviz would leave it out, and shift the next row.
                self._node([], shape="plain")

    def _heading(self, number: int) -> str:
        if number >= (count := len(self.columns)):
            return ""
        heading = _escaped(f"{self.panel.title} {f'{number + 1}/{count}' * (count > 1)}".strip())
        repeats = [self.panel.repeats.get(boxes[0]) if boxes else None for boxes in self.columns]
        if (repeat := repeats[number]) is None:
            return heading
        shared = [at + 1 for at, other in enumerate(repeats) if other == repeat]
        span = f" (columns {shared[0]} to {shared[-1]})" * (len(shared) > 1)
        return f"{heading}{', ' * bool(heading)}<b>{repeat.times} times</b>{span}"

    def _drawn(self, value: Variable) -> Variable:
        """`value`, or its twin in the copy of a repeated block that is drawn."""
        op = value.producer
        if op is None or op not in self.panel.folded:
            return value
        return self.panel.folded[op].outputs[[y.name for y in op.outputs].index(value.name)]

    def _box(self, box: Box) -> str:
        panel, op = self.panel, box.last
        # Pictures get shared, so they name the file but not its folder.
        tooltip = f"{op!r}, built at {Path(op.location).name}"
        if len(box.ops) > 1:
            counts = Counter(each.type for each in box.ops).most_common()
            tooltip = f"{', '.join(f'{n} {type}' for type, n in counts)}, ending in {tooltip}"
        emphasis = self._emphasis(op.outputs)
        node = self._node(self._text(box), panel.look(op), tooltip, shape="box", **emphasis)
        for x in box.inputs:
            if not (x.is_stored or self._is_number(x)) or (x.is_stored and x.name == panel.centre):
                self.cluster.add_edge(self._source(x), node)
        if not op.outputs:
            self._stack(node)
        for y in (y for each in box.ops for y in each.outputs):
            self.nodes[self.number, y.name] = node
            if y in self.outputs:
                self._output(y, node)
            columns = sorted(
                {self.home[reader] + 1 for reader in self.readers[y]} - {self.number + 1}
            )
            unseen = (
                r for r in panel.program.readers(y) if panel.folded.get(r, r) not in self.home
            )
            if others := [*map(str, columns), *[_MORE] * any(unseen)]:
                label = f"{name_of(y)} to {', '.join(others)}" if columns else _MORE
                self.cluster.add_edge(node, self._note(label))
        return node

    def _text(self, box: Box) -> list[str]:
        *others, op = box.ops
        title = _line(self.panel.look(op).sign + (box.summary or op.type), bold=True)
        if box.summary and others:
            return [title, _line(f"{len(box.ops)} ops", _FAINT)]
        before = f"after {', '.join(dict.fromkeys(each.type for each in others))}"
        if len(others) > _MOST_NAMED or len(before) > _LONGEST_BRIEF_LINE:
            before = f"after {len(others)} ops"
        details = [before] * bool(others) + self._details(op)
        results = [_line(self._described(y)) for y in op.outputs]
        return [title, *(self._line(text, _FAINT) for text in details), *results]

    def _details(self, op: Op) -> list[str]:
        """A brief box has only what may have changed, what is updated, or a rate or scale."""
        weights = [x for x in op.inputs if x.is_stored and x.name != self.panel.centre]
        numbers, settings = self._numbers(op), settings_of(op)
        if not self.is_brief or self.panel.look(op) is CHANGED:
            return [*numbers, *map(self._described, weights), *settings]
        if not op.outputs:
            return [x.name for x in op.writes[:1]]
        return [*numbers, *settings[: op.is_test is not None or op.definition is scale]]

    def _described(self, value: Variable) -> str:
        text = f"{value.name}: {value.type}"
        is_too_long = self.is_brief and value.kind == "result" and len(text) > _LONGEST_BRIEF_LINE
        return str(value.type) if value.is_temporary or is_too_long else text

    def _line(self, text: str, colour: str = _INK) -> str:
        if self.is_brief and len(text) > _LONGEST_BRIEF_LINE:
            text = _MORE + text[1 - _LONGEST_BRIEF_LINE :]
        return _line(text, colour)

    def _emphasis(self, values: Sequence[Variable]) -> dict[str, str]:
        return {"penwidth": "4"} if self.panel.centre in [y.name for y in values] else {}

    def _is_number(self, value: Variable) -> bool:
        return value.producer is not None and is_written_inline(value.producer, self.panel.program)

    def _numbers(self, op: Op) -> list[str]:
        """The operands as in "(1, ·)", if any is a plain number."""
        operands = [
            format_value(x.producer.attrs["value"])
            if x.producer and self._is_number(x)
            else _OTHER_OPERAND
            for x in op.inputs
        ]
        return [f"({', '.join(operands)})"] if set(operands) - {_OTHER_OPERAND} else []

    def _source(self, value: Variable) -> str:
        drawn = self._drawn(value)
        key = self.number, drawn.name
        if key not in self.nodes:
            if drawn.producer is None:
                self.nodes[key] = self._port(value.kind, value)
            elif drawn.producer in self.home:
                self.nodes[key] = self._note(
                    f"{name_of(drawn)} from {self.home[drawn.producer] + 1}"
                )
            else:
                self.nodes[key] = self._note(f"{_MORE} {name_of(value)}")
                self._stack(self.nodes[key])
        return self.nodes[key]

    def _stack(self, node: str) -> None:
        """Put it below the last box, or unconnected pieces would lie side by side."""
        if self.last and self.is_brief:
            self.cluster.add_edge(self.last, node, style="invis")

    def _note(self, text: str) -> str:
        return self._node([self._line(text, _PORT.border)], shape="plain")

    def _output(self, value: Variable, source: str) -> None:
        first, *others = self.outputs[value]
        more = f" and {len(others)} like it" if others else ""
        self.cluster.add_edge(source, self._port("output", first, more))

    def _port(self, kind: str, value: Variable, more: str = "") -> str:
        text = self._described(value) if kind != "output" else name_of(value) + more
        tooltip = f"{kind} {value.name}: {value.type}"
        return self._node(
            [_line(f"{kind} {text}")], _PORT, tooltip, shape="box", **self._emphasis([value])
        )

    def _node(
        self, lines: Sequence[str], look: Look | None = None, tooltip: str = " ", **attrs: str
    ) -> str:
        name = f"n{self.first}_{next(self.count)}"  # Users' names stay out of Graphviz's syntax.
        if look:
            attrs.update(style="rounded,filled", fillcolor=look.fill, color=look.border)
        rows = "".join(f"<tr><td>{line}</td></tr>" for line in lines or [" "])
        label = f'<<table border="0" cellspacing="0" cellpadding="1">{rows}</table>>'
        twice = _escaped(tooltip).replace("\\", "\\\\")  # A tooltip's backslashes are read twice.
        self.cluster.add_node(name, label=label, tooltip=twice, **attrs)
        return name


def _by_block(panel: Panel, length: int) -> list[Sequence[Box]]:
    """Columns, of which each repeated block has its own."""
    runs = [[*run] for _, run in itertools.groupby(panel.boxes, panel.repeats.get)]
    columns = [part for run in runs for part in _in_columns(run, math.ceil(len(run) / length))]
    return columns or [()]


def _in_columns(boxes: Sequence[Box], count: int) -> list[Sequence[Box]]:
    """Runs of about equal length, cut where the fewest values cross."""
    crossing, slack = crossings(boxes), len(boxes) // count // 8
    cuts = [0]
    for even in (len(boxes) * number // count for number in range(1, count)):
        nearby = range(even - slack, even + slack + 1)
        cuts.append(min((crossing[at], abs(at - even), at) for at in nearby)[-1])
    return [boxes[start:end] for start, end in itertools.pairwise([*cuts, len(boxes)])]


def _line(text: str, colour: str = _INK, bold: bool = False) -> str:
    if len(text) > _LONGEST_LINE:  # The tooltip has all of it.
        third = _LONGEST_LINE // 3
        text = f"{text[:third]}{_MORE}{text[-2 * third :]}"
    markup = f"<b>{_escaped(text)}</b>" if bold else _escaped(text)
    return f'<font color="{colour}" point-size="{12 if bold else 10}">{markup}</font>'


def _escaped(text: str) -> str:
    """Graphviz reads entities, and backslash codes such as \\N, in labels and tooltips alike."""
    return html.escape(printable(text)).replace("\\", "\\\\")
