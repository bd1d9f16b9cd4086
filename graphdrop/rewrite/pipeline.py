"""Running passes in order, and the record of what each did."""

from __future__ import annotations

import html
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypeAlias

from graphdrop.base.errors import unknown_name
from graphdrop.inspection.diffing import Diff, diff
from graphdrop.ir.op import Op, nested_ops
from graphdrop.ir.program import Program, checked_program
from graphdrop.ir.registry import REGISTRY
from graphdrop.ir.variable import Variable
from graphdrop.ir.verify import VerifyError, verify
from graphdrop.rewrite.rules import Rule, Skipped, Together, recording_skips

Pass: TypeAlias = Callable[[Program], Program]


class Pipeline:
    """A pass made of others. It verifies the program after each, and names one that breaks it.

    >>> from graphdrop import parse, passes
    >>> pipeline = Pipeline([passes.merge_duplicates, passes.prune])
    >>> program = parse("input %x: f32[4]\\n%0 = exp(%x)\\n%1 = exp(%x)\\n%y = add(%0, %1)")
    >>> [step.diff.summary for step in pipeline.trace(program).steps]
    ['-1 exp', 'no change']
    """

    def __init__(self, passes: Iterable[Pass]) -> None:
        self.passes: list[Pass] = []
        for graph_pass in passes:
            if not callable(graph_pass):
                raise TypeError(f"a pass is a function from Program to Program, got {graph_pass!r}")
            self.passes += graph_pass.passes if isinstance(graph_pass, Pipeline) else [graph_pass]

    def __call__(self, program: Program) -> Program:
        for step in self._steps(program):
            program = step.after
        return program

    def __repr__(self) -> str:
        return f"Pipeline([{', '.join(map(_name_of, self.passes))}])"

    def trace(self, program: Program) -> Trace:
        """Run the passes, and keep all that happened on the way."""
        return Trace(program, list(self._steps(program)))

    def _steps(self, program: Program) -> Iterator[PassResult]:
        checked_program(program)
        verify(program)  # Or the first pass would take the blame.
        original = program
        for graph_pass in self.passes:
            step = _run(graph_pass, program, original)
            yield step
            program = step.after


@dataclass(frozen=True, eq=False, repr=False)
class PassResult:
    """One pass's work."""

    name: str
    before: Program
    after: Program
    seconds: float
    skipped: list[Skipped]

    @cached_property
    def diff(self) -> Diff:
        """The ops that it removed, added and changed."""
        return diff(self.before, self.after)

    def __repr__(self) -> str:
        return f"<Step {self.name}: {self.diff.summary}>"


@dataclass(frozen=True, eq=False, repr=False)
class Trace:
    """A pipeline's work, pass by pass. It prints as a table, and `trace[name]` is one step."""

    before: Program
    steps: list[PassResult]

    @property
    def after(self) -> Program:
        """The pipeline's result."""
        return self.steps[-1].after if self.steps else self.before

    def why(self, what: Op | Variable | str) -> str:
        """Why an op is still there. Give the op, its result, or a type such as "dropout"."""
        reasons: dict[str, dict[str, str]] = {}
        for step in self.steps:
            for rule, op, reason in step.skipped:
                reasons.setdefault(op.outputs[0].name, {})[rule] = reason
        lines = []
        for op in self._find(what):
            found = reasons.get(op.outputs[0].name, {}) if op.outputs else {}
            lines += [repr(op), f"  built at {op.location}"]
            lines += [f"  {rule}: {reason}" for rule, reason in found.items()]
            lines += [] if found else ["  no rule applies to it"]
        return "\n".join(lines) or f"no op is left for {what!r}"

    def __getitem__(self, key: str | int) -> PassResult:
        if not isinstance(key, str):
            return self.steps[key]
        for step in self.steps:
            if step.name == key:
                return step
        raise unknown_name("pass", key, [step.name for step in self.steps])

    def __repr__(self) -> str:
        width = max([len(step.name) for step in self.steps], default=0)
        return "\n".join(_row(step, width) for step in self.steps)

    def _repr_html_(self) -> str:
        width = max([len(step.name) for step in self.steps], default=0)
        return "".join(
            '<details><summary style="font-family: monospace; white-space: pre">'
            f"{html.escape(_row(step, width))}</summary>{step.diff.html()}</details>"
            for step in self.steps
        )

    def _find(self, what: Op | Variable | str) -> list[Op]:
        if isinstance(what, Op):
            what = what.outputs[0] if what.outputs else what.type
        name = what.name if isinstance(what, Variable) else what
        if isinstance(what, str) and what in REGISTRY:
            return [
                op for op in nested_ops(self.after.ops) if _is_called(op, name) or op.type == name
            ]
        programs = [self.before, *(step.after for step in self.steps)]
        every = (op for program in programs for op in nested_ops(program.ops))
        is_known = any(name in program.variables for program in programs)
        if not (is_known or any(_is_called(op, name) for op in every)):
            raise unknown_name("value or op type", name, [*self.after.variables, *REGISTRY])
        scope = self.after.ops if is_known else nested_ops(self.after.ops)
        return [op for op in scope if _is_called(op, name)]


def _is_called(op: Op, name: str) -> bool:
    return any(result.name == name for result in op.outputs)


def _row(step: PassResult, width: int) -> str:
    size, milliseconds = len(step.after.ops), step.seconds * 1000
    summary = "no change" if step.after is step.before else step.diff.summary
    return f"{step.name:<{width}} {size:>6} ops {milliseconds:>8.1f} ms  {summary}"


def _run(graph_pass: Pass, program: Program, original: Program) -> PassResult:
    name, start = _name_of(graph_pass), time.perf_counter()
    try:
        with recording_skips() as skipped:
            # These need not copy what is the pipeline's own.
            if isinstance(graph_pass, Rule | Together):
                result = graph_pass.detached(graph_pass.settled(program), original)
            else:
                result = graph_pass(program)
    except Exception as error:
        error.add_note(f"  in the pass {name}")
        raise
    seconds = time.perf_counter() - start
    if not isinstance(result, Program):
        raise TypeError(f"the pass {name} must return a Program, not {type(result).__name__}")
    try:
        if result is not program or not isinstance(graph_pass, Rule | Together):
            verify(result)
    except VerifyError as error:
        raise VerifyError(f"the pass {name} broke the program: {error}") from error
    return PassResult(name, program, result, seconds, skipped)


def _name_of(graph_pass: Pass) -> str:
    while isinstance(graph_pass, partial):
        graph_pass = graph_pass.func
    return getattr(graph_pass, "__name__", type(graph_pass).__name__)
