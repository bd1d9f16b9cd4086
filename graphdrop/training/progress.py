"""How far `fit` has come. It is kept in the state's notes, and so in every checkpoint."""

from __future__ import annotations

import json
from dataclasses import dataclass, field

import numpy as np

from graphdrop.ir.state import State
from graphdrop.storage import extras
from graphdrop.training.batches import Position
from graphdrop.training.evaluation import Means
from graphdrop.training.stopping import Best

_RECORD, _BEST = "fit", "fit.best."


@dataclass
class Progress:
    # The state's counters when this was last true of it.
    epoch: int
    iteration: int
    position: Position = field(default_factory=Position)
    means: Means = field(default_factory=Means)
    records: list[tuple[int, dict[str, float]]] = field(default_factory=list)
    best: Best | None = None
    # The rows of the last few batches, which tell whether the next is a short one.
    recent: list[int] = field(default_factory=list)

    @classmethod
    def of(cls, state: State) -> Progress:
        """Where `fit` left off, unless something else has moved the state's counters since."""
        notes = extras(state).notes
        found = json.loads(notes[_RECORD].tobytes()) if _RECORD in notes else None
        if not found or (found["epoch"], found["iteration"]) != (state.epoch, state.iteration):
            return cls(state.epoch, state.iteration)
        kept = {k.removeprefix(_BEST): v for k, v in notes.items() if k.startswith(_BEST)}
        return cls(
            state.epoch,
            state.iteration,
            Position(*found["position"]),
            Means(**found["means"]),
            [(epoch, means) for epoch, means in found["records"]],
            found["best"] and Best(**found["best"], arrays=kept),
            found.get("recent", []),
        )

    def note_in(self, state: State) -> None:
        best = self.best and {k: v for k, v in vars(self.best).items() if k != "arrays"}
        record = json.dumps({**vars(self), "means": vars(self.means), "best": best})
        kept = self.best.arrays if self.best else {}
        notes = {_BEST + name: array for name, array in kept.items()}
        extras(state).notes = {**notes, _RECORD: np.frombuffer(record.encode(), np.uint8)}
