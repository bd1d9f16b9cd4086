"""What the compiler made of a program, and where its time goes."""

from __future__ import annotations

import os
import textwrap
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphdrop.base.arguments import integer
from graphdrop.compiler.printing import PlanPrinter, summary
from graphdrop.devices.compiled import CompiledPlan
from graphdrop.ir.op import Origin, nested_ops
from graphdrop.ir.program import FetchList, Program, Run
from graphdrop.ir.sizes import TYPICAL_SIZE, Sizes, symbols_in
from graphdrop.ir.types import Array
from graphdrop.runtime.executor import Executor
from graphdrop.transforms.autodiff import forward_op


@dataclass(frozen=True)
class Timing:
    """One step of a plan: its median time, and the ops and user's lines that it works for."""

    step: str
    seconds: float
    ops: tuple[str, ...]
    locations: tuple[str, ...]


@dataclass(frozen=True)
class Profile:
    """`steps` are in running order. It prints as a table, slowest first."""

    steps: tuple[Timing, ...]

    @property
    def seconds(self) -> float:
        return sum(step.seconds for step in self.steps)

    def by_line(self) -> dict[str, float]:
        """Seconds for each "file:line", slowest first. Lines fused into a step share it evenly."""
        totals: dict[str, float] = defaultdict(float)
        for step in self.steps:
            for location in step.locations:
                totals[location] += step.seconds / len(step.locations)
        return dict(sorted(totals.items(), key=lambda item: -item[1]))

    def __repr__(self) -> str:
        alike = Counter((s.step, s.ops, s.locations) for s in self.steps)
        totals = dict.fromkeys(alike, 0.0)
        for s in self.steps:
            totals[s.step, s.ops, s.locations] += s.seconds
        lines = [f"{'µs':>9} {'share':>6} {'count':>5}  {'step':<42} ops and lines"]
        for key, seconds in sorted(totals.items(), key=lambda item: -item[1]):
            step, ops, locations = key
            lines.append(
                f"{seconds * 1e6:9.1f} {seconds / self.seconds:6.1%} {alike[key]:5}  {step:<42} "
                f"{', '.join(ops)} at {', '.join(map(os.path.basename, locations))}"
            )
        return "\n".join([*lines, f"{self.seconds * 1e6:9.1f} in {len(self.steps)} steps"])


def profile(
    executor: Executor,
    program: Program,
    feed: Mapping[Any, Any] | None = None,
    fetch_list: FetchList = None,
    runs: int = 10,
) -> Profile:
    """Time each step of a run, `runs` times. The program's state is left as it was.

    On a GPU, each figure includes a wait for the step, which a whole run does not pay.
    """
    if isinstance(program, Program) and not program.is_test:  # Its steps write, so time a copy.
        program = program.extract(program.ops, program.declarations, program.outputs, snapshot=True)
    planned = _Planned(executor, program, fetch_list)
    feeds, sizes = planned.convert(feed or {})
    run = Run(program, program.draws if program.is_test else program.state.iteration)
    timed, runs = planned.executable, integer("runs", runs, least=1)
    seconds = np.median(timed.time_steps(feeds, sizes, run, runs), axis=0)
    return Profile(
        tuple(
            Timing(summary(step, sizes), float(median), *planned.sources(step.origins))
            for step, median in zip(timed.plan.steps, seconds, strict=True)
        )
    )


def explain(
    executor: Executor,
    program: Program,
    feed: Mapping[Any, Any] | None = None,
    fetch_list: FetchList = None,
    code: bool = False,
) -> str:
    """The fused steps of a run or, with `code`, their generated source. Nothing runs.

    The feed gives the run-time sizes. Without one, each is taken to be 64.
    """
    planned = _Planned(executor, program, fetch_list)
    plan, names = planned.executable.plan, symbols_in(tuple(x.shape for x in program.inputs))
    sizes = Sizes(dict.fromkeys(names, TYPICAL_SIZE)) if feed is None else planned.convert(feed)[1]
    printer, parts = PlanPrinter(plan, sizes), []
    for number, step in enumerate(plan.steps):
        ops, _ = planned.sources(step.origins)
        body = planned.executable.source(step, sizes) if code else "\n".join(printer.lines(step))
        parts += [f"{number}: {summary(step, sizes)} for {', '.join(ops)}"]
        parts += [textwrap.indent(body, "    ")] if body else []
    return "\n".join(parts + [f"not taken whole: {why}" for why in planned.executable.declined])


class _Planned:
    def __init__(self, executor: Executor, program: Program, fetch_list: FetchList) -> None:
        if not isinstance(executor, Executor):
            raise TypeError(f"expected an Executor, got {type(executor).__name__}")
        compiled = executor.compile(program, fetch_list)
        if not isinstance(compiled.executable, CompiledPlan):
            raise ValueError("an executor with jit=False has no kernels; use Executor(jit=True)")
        self.executable = compiled.executable
        self._feeder = compiled.feeder
        self._ops: dict[Origin, list[str]] = defaultdict(list)
        for op in program.ops:
            forward = forward_op(op, program)
            self._ops[op.origin].append(f"{forward.type}'" if forward else op.type)
            for inner in nested_ops(op.body.ops if op.body else ()):
                self._ops[op.origin._replace(location=inner.location)].append(inner.type)

    def convert(self, feed: Mapping[Any, Any]) -> tuple[list[Array], Sizes]:
        return self._feeder.convert(self._feeder.arrange(feed))

    def sources(self, origins: tuple[Origin, ...]) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The types of the ops behind a step, a gradient's with a prime, and their lines."""
        types = (type for origin in origins for type in self._ops[origin])
        locations = (origin.location for origin in origins)
        return tuple(dict.fromkeys(types)), tuple(dict.fromkeys(locations))
