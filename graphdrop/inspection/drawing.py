"""Pictures of programs and diffs, through Graphviz.

Weights and plain numbers are written in their reader's box. A long program is set in columns,
like a newspaper, and a value that crosses to another column is named at both ends.
"""

from __future__ import annotations

import html
import importlib.util
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from graphdrop.base.errors import import_extra
from graphdrop.base.files import PathLike, write_atomically
from graphdrop.ir.body import turn_of
from graphdrop.ir.op import Op
from graphdrop.ir.printing import format_attrs, format_program, format_value, printable
from graphdrop.ir.program import Program
from graphdrop.ir.variable import Variable
from graphdrop.ops import fill_constant

FORMATS = ("svg", "png", "pdf")
MAX_OPS = 5000
MAX_OPS_IN_A_NOTEBOOK = 1000
_SHORTEST_COLUMN = 40
_LONGEST_LINE = 44
_MOST_INCHES = 150  # Keeps a bitmap within what viewers open.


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
_PORT = Look("#ddf4ff", "#0969da")
_REMOVED = Look("#ffd8d3", "#cf222e", "\N{MINUS SIGN} ")
_ADDED = Look("#c6f3ce", "#1a7f37", "+ ")
_CHANGED = Look("#fff3b8", "#9a6700", "~ ")
_FAINT = "#57606a"
_OTHER_OPERAND = "\N{MIDDLE DOT}"


@dataclass(frozen=True)
class Panel:
    """One program in a picture, with the ops that are not to look as their role says."""

    title: str
    program: Program
    looks: Mapping[Op, Look]


class Changes(Protocol):
    before: Program
    after: Program
    removed: list[Op]
    added: list[Op]
    changed: list[Op]

    @property
    def bodies(self) -> Mapping[Op, Changes]: ...


def of_program(program: Program, title: str = "") -> list[Panel]:
    """A panel for the program, and one for the body of each loop."""
    panels = [Panel(title, program, {op: _RANDOM for op in program.ops if op.is_random})]
    for op in (op for op in program.ops if op.body):
        panels += of_program(turn_of(op, program), _title(op))
    return panels


def of_changes(diff: Changes, title: str = "") -> list[Panel]:
    looks = dict.fromkeys(diff.added, _ADDED) | dict.fromkeys(diff.changed, _CHANGED)
    panels = [
        Panel(f"{title}before", diff.before, dict.fromkeys(diff.removed, _REMOVED)),
        Panel(f"{title}after", diff.after, looks),
    ]
    for op, inside in diff.bodies.items():
        panels += of_changes(inside, f"{_title(op)}, ") if op in looks else []
    return panels


def _title(loop: Op) -> str:
    return f"body of {_name(loop.outputs[0])}" if loop.outputs else "body"


def draw(program: Program, path: PathLike) -> None:
    """Write a picture of the graph, as .svg, .png or .pdf. It needs the extra `draw`."""
    save(of_program(program), path)


def _in_a_notebook(program: Program) -> str:
    picture, text = for_notebook(of_program(program)), format_program(program, arrays={})
    return (
        f"{picture}<details{'' if picture else ' open'}><summary>{html.escape(repr(program))}"
        f"</summary><pre>{html.escape(text)}</pre></details>"
    )


Program.draw, Program._repr_html_ = draw, _in_a_notebook


def save(panels: Sequence[Panel], path: PathLike) -> None:
    """Write the picture in the format that the path's suffix names."""
    format = Path(path).suffix.lower().removeprefix(".")
    if format not in FORMATS:
        raise ValueError(f"cannot draw to {path}: the name must end in .svg, .png or .pdf")
    write_atomically(path, [render(panels, format)], durable=False)


def for_notebook(panels: Sequence[Panel]) -> str:
    """An inline SVG, or nothing if there is too much to draw or nothing to draw with."""
    if _longest(panels) > MAX_OPS_IN_A_NOTEBOOK or not importlib.util.find_spec("pygraphviz"):
        return ""
    svg = render(panels, "svg").decode()
    return f'<div style="overflow: auto; max-height: 50em">{svg[svg.index("<svg") :]}</div>'


def render(panels: Sequence[Panel], format: str) -> bytes:
    if (size := _longest(panels)) > MAX_OPS:
        raise ValueError(f"cannot draw {size:,} ops, only {MAX_OPS:,}; prune the program first")
    # A box is about a fifth as tall as a column is wide, so this makes the picture squarish.
    columns = 1 if size <= _SHORTEST_COLUMN else max(2, round(math.sqrt(size / 6)))
    graph = import_extra("pygraphviz", extra="draw").AGraph(
        name="program",
        directed=True,
        strict=False,
        packmode=f"array_tu{columns if columns > 1 else len(panels)}",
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
    for row, panel in enumerate(panels):
        _Sheet(graph, panel, columns, first=row * columns).draw()
    graph.layout("dot")
    picture: bytes = graph.draw(format=format)
    return picture


class _Sheet:
    """Draws one panel, as clusters that are numbered from `first`."""

    def __init__(self, graph: Any, panel: Panel, columns: int, first: int) -> None:
        self.graph, self.panel, self.first = graph, panel, first
        program = panel.program
        boxed = [op for op in program.ops if not _is_written_inline(op, program)]
        self.columns = _in_columns(boxed, columns)
        self.home = {op: number for number, ops in enumerate(self.columns) for op in ops}
        # The node that a value's edges start from, in each column that has it.
        self.nodes: dict[tuple[int, str], str] = {}
        self.count = itertools.count()

    def draw(self) -> None:
        program, last = self.panel.program, len(self.columns) - 1
        for number, ops in enumerate(self.columns):
            heading = f"{self.panel.title} {number + 1}/{last + 1}" if last else self.panel.title
            self.number = number
            self.cluster = self.graph.add_subgraph(
                name=f"cluster{self.first + number}",
                label=f"<{_escaped(heading.strip())}>" if heading else "",
                color="#d0d7de" if heading else "none",
                style="rounded",
                sortv=self.first + number,
            )
            for value in program.declarations if number == 0 else ():
                if program.is_output(value):
                    self._output(value, self._source(value))
                elif value.kind == "input" and not program.readers(value):
                    self._source(value)
            for op in ops:
                self._op(op)
            if not len(self.cluster):  # Graphviz would leave it out, and shift the next row.
                self._node([], shape="plain")

    def _op(self, op: Op) -> None:
        program, look = self.panel.program, self.panel.looks.get(op, _ROLES[op.role])
        weights = [_described(x) for x in op.inputs if x.is_stored]
        lines = [_line(look.sign + op.type, bold=True)]
        lines += [_line(text, _FAINT) for text in [*self._numbers(op), *weights, *_settings(op)]]
        lines += [_line(_described(y)) for y in op.outputs]
        # Pictures get shared, so they name the file but not its folder.
        tooltip = f"{op!r}, built at {Path(op.location).name}"
        node = self._node(lines, look, tooltip, shape="box")
        for x in op.inputs:
            if x.producer in self.home or x.kind == "input":
                self.cluster.add_edge(self._source(x), node)
        for y in op.outputs:
            self.nodes[self.number, y.name] = node
            if program.is_output(y):
                self._output(y, node)
            readers = {self.home[reader] + 1 for reader in program.readers(y)}
            if others := sorted(readers - {self.number + 1}):
                label = f"{_name(y)} to {', '.join(map(str, others))}"
                self.cluster.add_edge(node, self._node([_line(label, _PORT.border)], shape="plain"))

    def _numbers(self, op: Op) -> list[str]:
        """The operands as in "(1, ·)", if any is a plain number."""
        operands = [
            format_value(x.producer.attrs["value"])
            if x.producer and x.producer not in self.home
            else _OTHER_OPERAND
            for x in op.inputs
        ]
        return [f"({', '.join(operands)})"] if set(operands) - {_OTHER_OPERAND} else []

    def _source(self, value: Variable) -> str:
        key = self.number, value.name
        if key not in self.nodes:
            if value.producer is None:
                self.nodes[key] = self._port(value.kind, value)
            else:
                label = f"{_name(value)} from {self.home[value.producer] + 1}"
                self.nodes[key] = self._node([_line(label, _PORT.border)], shape="plain")
        return self.nodes[key]

    def _output(self, value: Variable, source: str) -> None:
        self.cluster.add_edge(source, self._port("output", value))

    def _port(self, kind: str, value: Variable) -> str:
        text = _described(value) if kind != "output" else _name(value)
        tooltip = f"{kind} {value.name}: {value.type}"
        return self._node([_line(f"{kind} {text}")], _PORT, tooltip, shape="box")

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


def _longest(panels: Sequence[Panel]) -> int:
    return max(len(panel.program.ops) for panel in panels)


def _in_columns(ops: Sequence[Op], count: int) -> list[Sequence[Op]]:
    """Runs of about equal length, cut where the fewest values cross."""
    position = {op: at for at, op in enumerate(ops)}
    last_read = {x.producer: at for at, op in enumerate(ops) for x in op.inputs}
    steps = [0] * (len(ops) + 1)
    for op, end in last_read.items():
        if op in position:
            steps[position[op] + 1] += 1
            steps[end + 1] -= 1
    crossing, slack = list(itertools.accumulate(steps)), len(ops) // count // 8
    cuts = [0]
    for even in (len(ops) * number // count for number in range(1, count)):
        nearby = range(even - slack, even + slack + 1)
        cuts.append(min((crossing[at], abs(at - even), at) for at in nearby)[-1])
    return [ops[start:end] for start, end in itertools.pairwise([*cuts, len(ops)])]


def _is_written_inline(op: Op, program: Program) -> bool:
    if op.definition is not fill_constant or op.attrs["shape"]:
        return False
    (y,) = op.outputs
    return y.is_temporary and bool(program.readers(y)) and not program.is_output(y)


def _name(value: Variable) -> str:
    return f"%{value.name}" if value.is_temporary else value.name


def _settings(op: Op) -> list[str]:
    texts = [text for text in format_attrs(op, arrays={}) if not text.startswith("stream=")]
    return [text.removeprefix("dropout_implementation=") for text in texts]


def _described(value: Variable) -> str:
    return str(value.type) if value.is_temporary else f"{value.name}: {value.type}"


def _line(text: str, colour: str = "#1f2328", bold: bool = False) -> str:
    if len(text) > _LONGEST_LINE:  # The tooltip has all of it.
        third = _LONGEST_LINE // 3
        text = f"{text[:third]}\N{HORIZONTAL ELLIPSIS}{text[-2 * third :]}"
    markup = f"<b>{_escaped(text)}</b>" if bold else _escaped(text)
    return f'<font color="{colour}" point-size="{12 if bold else 10}">{markup}</font>'


def _escaped(text: str) -> str:
    """Graphviz reads entities, and backslash codes such as \\N, in labels and tooltips alike."""
    return html.escape(printable(text)).replace("\\", "\\\\")
