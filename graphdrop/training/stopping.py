"""Early stopping: what `fit` watches, and the best weights so far."""

from __future__ import annotations

import math
from dataclasses import dataclass

from graphdrop.base.arguments import flag, integer
from graphdrop.base.errors import unknown_name
from graphdrop.ir.program import Program
from graphdrop.ir.state import Snapshot, State
from graphdrop.ir.types import Array
from graphdrop.ir.variable import Variable
from graphdrop.optimizer import losses
from graphdrop.training.checkpoints import trained_names
from graphdrop.training.history import VALIDATION


@dataclass
class Best:
    """The epoch with the best validation score so far."""

    epoch: int
    last_iteration: int
    # What was monitored, and how well it did. Lower is better.
    label: str
    score: float
    # How many epochs have since failed to beat it.
    misses: int
    arrays: dict[str, Array]

    def put_back(self, state: State) -> None:
        """Restore the weights, and have test clones scale by the rate that those trained at."""
        step = state.counters._replace(last_epoch=self.epoch, last_iteration=self.last_iteration)
        state.restore(Snapshot(self.arrays, step))


class Stopping:
    """`fit`'s arguments of these names, checked against the labels of its `fetches`."""

    def __init__(
        self,
        program: Program,
        fetches: dict[str, Variable],
        patience: int,
        monitor: str | None,
        higher_is_better: bool | None,
    ) -> None:
        monitor = next(iter(fetches)) if monitor is None else str(monitor)
        label = monitor if monitor in fetches else monitor.removeprefix(VALIDATION)
        if label not in fetches:
            raise unknown_name("loss or metric", monitor, fetches)
        if higher_is_better is None and fetches[label] not in set(losses(program)):
            raise ValueError(f"{label!r} is not a loss, so say higher_is_better=True or False")
        self._sign = -1 if flag("higher_is_better", higher_is_better or False) else 1
        self._program, self._patience = program, integer("patience", patience, least=1)
        self.label = VALIDATION + label

    def judge(self, best: Best | None, means: dict[str, float]) -> Best:
        """The better of `best` and the epoch that has just ended with these `means`."""
        state, score = self._program.state, self._sign * means[self.label]
        score = math.inf if math.isnan(score) else score
        if best and best.score <= score:
            best.misses += 1
            return best
        arrays = {name: state[name] for name in trained_names(self._program)}
        return Best(state.epoch, state.iteration - 1, self.label, score, 0, arrays)

    def is_due(self, best: Best | None) -> bool:
        return best is not None and best.misses >= self._patience
