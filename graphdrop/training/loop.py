"""`fit`."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypeAlias, cast

import numpy as np

from graphdrop.base.arguments import flag, integer
from graphdrop.base.files import PathLike
from graphdrop.base.interruptions import HeldInterrupt
from graphdrop.ir.program import Program
from graphdrop.ir.types import Array
from graphdrop.ir.variable import Variable
from graphdrop.optimizer import losses
from graphdrop.runtime.executor import Executor
from graphdrop.runtime.non_finite import NonFinite
from graphdrop.storage import save
from graphdrop.training.batches import Batches, Data, Position
from graphdrop.training.checkpoints import first_not_finite, open_checkpoint
from graphdrop.training.evaluation import Means, Metrics, check_arguments, mean_over, measured
from graphdrop.training.history import VALIDATION, History
from graphdrop.training.progress import Progress
from graphdrop.training.steps import NotFiniteError, Steps
from graphdrop.training.stopping import Stopping

_RECENT_BATCHES = 8

# (the epoch that has just ended, its means by label) -> True to stop.
Callback: TypeAlias = Callable[[int, dict[str, float]], object]


class DivergedError(FloatingPointError, ValueError):
    """Training reached a loss, gradient or new value of the state that is NaN or infinite."""

    # What `find_non_finite` says of that step.
    finding: NonFinite | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return DivergedError, self.args  # An op cannot be pickled without its program.


def fit(
    executor: Executor,
    program: Program,
    data: Data,
    *,
    epochs: int = 1,
    batch_size: int = 32,
    shuffle: bool = True,
    metrics: Metrics = None,
    validation: Data | float | None = None,
    patience: int | None = None,
    monitor: str | None = None,
    higher_is_better: bool | None = None,
    checkpoint: PathLike | None = None,
    checkpoint_every: int | None = None,
    resume: bool = False,
    progress: bool = True,
    callback: Callback | None = None,
) -> History:
    """Train until `state.epoch` reaches `epochs`, from where the last `fit` left off.

    `data` is whole arrays, in a dict by name or a tuple, or an iterable of such batches, or a
    function from the epoch to one. `validation` is more data, or a share of these arrays. With
    `patience`, training stops once that many epochs have not bettered `monitor` there, and the
    best weights are put back. `checkpoint` is written after each epoch and every
    `checkpoint_every` steps, and read first if `resume`. After each epoch, `callback(epoch,
    means)` may return True to stop.

    >>> import graphdrop as gd
    >>> with gd.program_guard(gd.Program(seed=0)) as program:
    ...     error = gd.data("x", [None]) - gd.parameter("centre", 0.0)
    ...     _ = gd.optimizer.SGD(0.25).minimize(gd.layers.mean(error * error))
    >>> fit(gd.Executor(), program, {"x": [3, 5]}, epochs=3)
    <History: 3 epochs, loss 17 to 2>
    """
    check_arguments(executor, program)
    if program.is_test or not losses(program):
        raise ValueError("fit needs a training program on which an optimizer has called minimize")
    for option, value, needed, other in (
        ("patience", patience, "validation", validation),
        ("monitor", monitor, "patience", patience),
        ("higher_is_better", higher_is_better, "patience", patience),
        ("checkpoint_every", checkpoint_every, "checkpoint", checkpoint),
        ("resume", flag("resume", resume) or None, "checkpoint", checkpoint),
    ):
        if value is not None and other is None:
            raise ValueError(f"{option} has no effect without {needed}")
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be a function of the epoch and its means, got {callback!r}")
    fetches, stopping = measured(program, metrics), None
    if patience is not None:
        stopping = Stopping(program, fetches, patience, monitor, higher_is_better)
    batches = Batches.of(program, fetches.values(), data, batch_size, flag("shuffle", shuffle))
    held_out = None
    if isinstance(validation, Real):
        batches, held_out = batches.split(float(validation))
    elif validation is not None:
        held_out = Batches.of(program, fetches.values(), cast(Data, validation), batch_size)
    epochs = integer("epochs", epochs, least=0)
    if checkpoint_every is not None:
        integer("checkpoint_every", checkpoint_every, least=1)
    loop = _Loop(
        executor, program, fetches, batches, held_out, stopping, checkpoint, checkpoint_every
    )
    loop.open_checkpoint(resume)
    if 0 < epochs <= program.state.epoch and not resume:
        warnings.warn(
            f"fit has nothing to do: epochs={epochs} counts from the start of training, and "
            f"state.epoch is already {program.state.epoch}",
            stacklevel=2,
        )
    return loop.run(epochs, flag("progress", progress), callback)


@dataclass
class _Loop:
    executor: Executor
    program: Program
    fetches: dict[str, Variable]
    batches: Batches
    held_out: Batches | None
    stopping: Stopping | None
    checkpoint: PathLike | None
    checkpoint_every: int | None

    def __post_init__(self) -> None:
        self.job = self.batches.job
        self.is_first = self.job is None or self.job.rank == 0

    def open_checkpoint(self, resume: bool) -> None:
        if self.checkpoint is not None and self.is_first:
            open_checkpoint(self.checkpoint, self.program, resume)
        if self.job and resume:
            self.job.follow_first(self.program)

    def run(self, epochs: int, show: bool, callback: Callback | None) -> History:
        from tqdm.auto import tqdm  # Slow to import, and only training needs it.

        state, count, stopping = self.program.state, self.batches.count, self.stopping
        is_single_use = any(each.is_single_use for each in (self.batches, self.held_out) if each)
        if is_single_use and epochs - state.epoch > 1:
            raise ValueError(
                "an iterator lasts for one epoch; give a list, or a function from the epoch to one"
            )
        state.epoch = state.epoch  # Tells schedules that someone is counting the epochs.
        self.progress = progress = Progress.of(state)
        if progress.best and (not stopping or stopping.label != progress.best.label):
            progress.best = None
        self.steps = Steps(self.executor, self.program, list(self.fetches.values()))
        self.interrupt = HeldInterrupt()
        if self.held_out:
            self.test = self.program.clone(for_test=True)
            self._check_held_out(self.held_out)
        bar = tqdm(
            total=count and count * max(epochs, state.epoch),
            initial=(count or 0) * state.epoch + progress.position.batches,
            unit="step",
            disable=None if show and self.is_first else True,
        )
        try:
            with bar, self.interrupt:
                while state.epoch < epochs and not (stopping and stopping.is_due(progress.best)):
                    bar.set_description(f"epoch {state.epoch + 1}/{epochs}", refresh=False)
                    self._train(bar)
                    bar.set_postfix(means := self._end_epoch(), refresh=False)
                    self._save()
                    # Not any true value: a lambda that writes to a file returns a count.
                    answer = callback and callback(state.epoch - 1, dict(means))
                    if answer is True or answer is np.True_:
                        break
            # The next `fit` may validate on other data, so it starts with no score to beat.
            best, progress.best = progress.best, None
            if best:
                best.put_back(state)
        finally:
            progress.note_in(state)
        if self.job:  # So that no rank looks for the checkpoint before it is there.
            self.job.roll_call("finish fit")
        return History(progress.records, best.epoch if best else None)

    def _check_held_out(self, held_out: Batches) -> None:
        """Find validation data of the wrong type now, and not after an epoch's work."""
        for feed, _ in held_out.preview():
            feeder = self.executor.compile(self.test, self.fetches.values()).feeder
            feeder.convert(feeder.arrange(feed))

    def _train(self, bar: Any) -> None:
        progress, every, state = self.progress, self.checkpoint_every, self.program.state
        for feed, rows in self.batches.epoch(progress.epoch, progress.position):
            after = Position(progress.position.batches + 1, progress.position.rows + rows)
            recent = [*progress.recent, rows][-_RECENT_BATCHES:] if rows else progress.recent
            # Ctrl-C mostly arrives just after a step has been taken, with its results in flight.
            self.interrupt.hold_while(lambda step=state.iteration: state.iteration != step)  # type: ignore[misc]
            try:
                if rows:
                    progress.means.add(self.fetches, self._take_step(feed, recent), rows)
            finally:
                if not rows or state.iteration != progress.iteration:
                    progress.position, progress.iteration = after, state.iteration
                    progress.recent = recent
                self.interrupt.release()
            if every and progress.iteration % every == 0:
                self._save()
            if bar.update():
                bar.set_postfix(progress.means.result(), refresh=False)
        if not progress.position.rows:
            raise ValueError(f"the data has no rows in epoch {progress.epoch}")

    def _take_step(self, feed: dict[str, Any], recent: list[int]) -> list[Array]:
        try:
            # A short batch's variance is too low, and would weigh as much as a full one's.
            return self.steps.take(feed, moves_statistics=not self.batches.is_short(recent))
        except NotFiniteError as symptom:
            raise self._diverged(f"{symptom} in", self.steps.cause(feed)) from None
        except ValueError as error:
            error.add_note(f"  in {self._place()}")
            raise

    def _end_epoch(self) -> dict[str, float]:
        progress, means = self.progress, self.progress.means.result()
        if self.held_out:
            scores = mean_over(self.held_out, self.executor, self.test, self.fetches)
            means |= {VALIDATION + label: score for label, score in scores.items()}
        self.interrupt.hold_while(lambda: True)  # So that the epoch is recorded once.
        if self.stopping:
            progress.best = self.stopping.judge(progress.best, means)
        progress.records.append((progress.epoch, means))
        progress.position, progress.means = Position(), Means()
        self.program.state.epoch = progress.epoch = progress.epoch + 1
        self.interrupt.release()
        return means

    def _save(self) -> None:
        if self.checkpoint is not None:
            self._check_weights()
            self.progress.note_in(self.program.state)
            if self.is_first:
                save(self.program, self.checkpoint)

    def _check_weights(self) -> None:
        """No step stores such a value, but the code that yields the batches may have."""
        if name := first_not_finite(self.program):
            raise self._diverged(f"{name!r} is no longer finite before")

    def _diverged(self, symptom: str, finding: NonFinite | None = None) -> DivergedError:
        kept = "" if self.checkpoint is None else f"; {self.checkpoint} was not overwritten"
        cause = f"\n{finding}" if finding else ""
        error = DivergedError(f"training diverged: {symptom} {self._place()}{kept}{cause}")
        error.finding = finding
        return error

    def _place(self) -> str:
        progress = self.progress
        batch = progress.position.batches
        return f"step {progress.iteration} (batch {batch} of epoch {progress.epoch})"
