"""Averaging a program's losses and metrics over data."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from graphdrop.base.errors import ShapeError
from graphdrop.ir.program import FetchList, Program
from graphdrop.ir.types import Array
from graphdrop.ir.variable import Variable
from graphdrop.optimizer import losses
from graphdrop.runtime.executor import Executor
from graphdrop.training.batches import Batches, Data, Position

Metrics: TypeAlias = FetchList | Mapping[str, Variable | str]


@dataclass
class Means:
    """Running means of some scalars, with each batch weighted by its rows."""

    totals: dict[str, float] = field(default_factory=dict)
    rows: dict[str, int] = field(default_factory=dict)

    def add(self, labels: Iterable[str], values: Sequence[Array], rows: int) -> None:
        for label, value in zip(labels, values, strict=True):
            self.totals[label] = self.totals.get(label, 0.0) + value.item() * rows
            self.rows[label] = self.rows.get(label, 0) + rows

    def result(self) -> dict[str, float]:
        return {label: total / self.rows[label] for label, total in self.totals.items()}


def evaluate(
    executor: Executor,
    program: Program,
    data: Data,
    metrics: Metrics = None,
    *,
    batch_size: int = 32,
) -> dict[str, float]:
    """The mean over `data` of the loss and `metrics`, in test mode. It changes no state.

    >>> import graphdrop as gd
    >>> with gd.program_guard(gd.Program()) as program:
    ...     _ = gd.layers.mean(gd.data("x", [None]), name="average")
    >>> evaluate(gd.Executor(), program, {"x": [1, 2, 6]}, batch_size=2)
    {'average': 3.0}
    """
    check_arguments(executor, program)
    test = program if program.is_test else program.clone(for_test=True)
    fetches = measured(program, metrics)
    batches = Batches.of(program, fetches.values(), data, batch_size)
    return mean_over(batches, executor, test, fetches)


def check_arguments(executor: Executor, program: Program) -> None:
    if not isinstance(executor, Executor) or not isinstance(program, Program):
        raise TypeError(
            "expected an Executor and then a Program, "
            f"got {type(executor).__name__} and {type(program).__name__}"
        )


def mean_over(
    batches: Batches, executor: Executor, test: Program, fetches: Mapping[str, Variable]
) -> dict[str, float]:
    run, means = executor.compile(test, fetches.values()), Means()
    for feed, rows in batches.epoch(test.state.epoch, Position()):
        if rows:
            means.add(fetches, run(**feed), rows)
    if not means.rows:
        raise ValueError("there are no rows to evaluate")
    return means.result()


def measured(program: Program, metrics: Metrics) -> dict[str, Variable]:
    """The losses and then `metrics`, by default the scalar outputs, each under a label."""
    labelled: dict[str, Variable] = {}
    for number, loss in enumerate(losses(program)):
        labelled[f"loss{number or ''}" if loss.is_temporary else loss.name] = loss
    if isinstance(metrics, Mapping):
        chosen = {label: program.var(metric) for label, metric in metrics.items()}
    else:
        known = set(labelled.values())
        found = [x for x in program.fetches(metrics) if metrics is not None or _is_scalar(x)]
        chosen = {x.name: x for x in found if x not in known}
    for label, metric in chosen.items():
        if not _is_scalar(metric):
            raise ShapeError(f"a metric must be one number, got {metric!r}; take its mean")
        if labelled.setdefault(label, metric) is not metric:
            raise ValueError(f"{label!r} is the label of the loss; give {metric!r} another")
    if not labelled:
        raise ValueError("the program has no loss and no scalar output; name some as metrics")
    return labelled


def _is_scalar(x: Variable) -> bool:
    return all(size == 1 for size in x.shape)
