"""A program's stored arrays and step counters."""

from __future__ import annotations

import operator
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from graphdrop.errors import DTypeError, ShapeError, unknown_name
from graphdrop.ir.graph import repeated_name
from graphdrop.ir.types import Array, TensorType, type_of
from graphdrop.memory import HOST, Memory
from graphdrop.philox import STEP_BITS


def checked_integer(name: str, value: Any, bits: int) -> int:
    """`value` as an int, if it is one from 0 to 2**bits - 1."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not 0 <= operator.index(value) < 1 << bits:
        raise ValueError(f"{name} must be from 0 to 2**{bits} - 1, got {value}")
    return operator.index(value)


class Counters(NamedTuple):
    """How far training has come."""

    iteration: int = 0
    epoch: int = 0
    # The epoch in which the last completed step ran, if this state saw it run.
    last_epoch: int | None = None
    epoch_was_set: bool = False


@dataclass(frozen=True)
class Snapshot:
    """A copy of a State at one moment."""

    arrays: Mapping[str, Array]
    counters: Counters

    @property
    def iteration(self) -> int:
        return self.counters.iteration

    @property
    def epoch(self) -> int:
        return self.counters.epoch


@dataclass(slots=True)
class _Entry:
    type: TensorType
    location: str
    copies: dict[Memory, Array]  # One per memory that holds the current value.


class State(Mapping[str, Array]):
    """Arrays by name. Reading gives a read-only copy, and assignment is the only write."""

    __slots__ = (
        "_entries",
        "_epoch",
        "_epoch_was_set",
        "_iteration",
        "_last_epoch",
        "lock",
        "may_need_reminder",
        "notes",
        "version",
    )
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}
        self._iteration, self._epoch, self._last_epoch, self._epoch_was_set = Counters()
        # Until someone sets the epoch, or has been told that a schedule is waiting for it.
        self.may_need_reminder = True
        # What `fit` needs in order to resume. No op reads it, and a checkpoint holds it.
        self.notes: dict[str, Array] = {}
        # Held for a whole training run, so that nobody sees half a step.
        self.lock = threading.RLock()
        # Changes whenever the arrays that `resident` handed out may have been replaced or written.
        self.version = 0

    @property
    def iteration(self) -> int:
        """The number of completed training runs. Setting it back replays their masks."""
        return self._iteration

    @iteration.setter
    def iteration(self, value: int) -> None:
        if checked_integer("iteration", value, STEP_BITS) != self._iteration:
            self._iteration, self._last_epoch = operator.index(value), None

    @property
    def epoch(self) -> int:
        """What an epoch schedule follows. `fit` sets it, and so must a loop of your own."""
        return self._epoch

    @epoch.setter
    def epoch(self, value: int) -> None:
        self._epoch = checked_integer("epoch", value, STEP_BITS)
        self._epoch_was_set, self.may_need_reminder = True, False

    def __getitem__(self, name: str) -> Array:
        with self.lock:
            memory, array = next(iter(self._entry(name).copies.items()))
            copy = np.array(memory.to_host(array))
        copy.flags.writeable = False
        return copy

    def __setitem__(self, name: str, value: Any) -> None:
        self.update({name: value})

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        entries = ", ".join(f"{name!r}: {entry.type}" for name, entry in self._entries.items())
        return f"State({{{entries}}}, iteration={self.iteration}, epoch={self.epoch})"

    def update(self, values: Mapping[str, Any]) -> None:
        """Assign several arrays: all of them, or none if one does not fit."""
        self.replace({name: self._fitted(name, value) for name, value in values.items()}, HOST)

    def snapshot(self) -> Snapshot:
        with self.lock:
            return Snapshot(dict(self), self.counters)

    def restore(self, snapshot: Snapshot) -> None:
        with self.lock:
            self.update(snapshot.arrays)
            self.counters = snapshot.counters

    # What follows is for programs and devices.

    @property
    def counters(self) -> Counters:
        return Counters(self._iteration, self._epoch, self._last_epoch, self._epoch_was_set)

    @counters.setter
    def counters(self, counters: Counters) -> None:
        checked_integer("iteration", counters.iteration, STEP_BITS)
        checked_integer("epoch", counters.epoch, STEP_BITS)
        checked_integer("last_epoch", counters.last_epoch or 0, STEP_BITS)
        self._iteration, self._epoch, self._last_epoch, self._epoch_was_set = counters
        self.may_need_reminder &= not counters.epoch_was_set

    @property
    def last_step(self) -> tuple[int, int]:
        """The iteration and epoch of the last completed training step, or else of the first."""
        with self.lock:
            epoch = self._epoch if self._last_epoch is None else self._last_epoch
            return max(self._iteration - 1, 0), epoch

    def create(self, name: str, value: Array, location: str) -> None:
        with self.lock:
            if name in self._entries:
                raise repeated_name(name, self._entries[name].location, location)
            self._entries[name] = _Entry(type_of(value), location, {HOST: HOST.copy_in(value)})

    def remove(self, name: str) -> None:
        with self.lock:
            del self._entries[name]

    def advance(self) -> None:
        self._iteration += 1
        self._last_epoch = self._epoch

    def replace(self, arrays: Mapping[str, Array], memory: Memory) -> None:
        """Take over `arrays`, which must be contiguous, of the right types and unshared."""
        with self.lock:
            for name, array in arrays.items():
                self._entries[name].copies = {memory: array}
            self.version += 1

    def resident(
        self, names: Sequence[str], memory: Memory, written: Collection[str] = ()
    ) -> list[Array]:
        """The live arrays in `memory`, valid until `version` changes.

        The caller may update those in `written` in place, so their other copies are dropped.
        """
        with self.lock:
            for name in names:
                entry = self._entries[name]
                if memory not in entry.copies:
                    entry.copies[memory] = memory.copy_in(self[name])
                    self.version += 1
                if name in written and len(entry.copies) > 1:
                    self.replace({name: entry.copies[memory]}, memory)
            return [self._entries[name].copies[memory] for name in names]

    def _entry(self, name: str) -> _Entry:
        if name not in self._entries:
            raise unknown_name("state", name, self._entries)
        return self._entries[name]

    def _fitted(self, name: str, value: Any) -> Array:
        expected, array = self._entry(name).type, np.asarray(value)
        # Lists and Python numbers have no dtype of their own to disagree with.
        casting: Any = "equiv" if hasattr(value, "dtype") else "same_kind"
        complaint = f"state {name!r} is {expected}, got {type_of(array)}"
        if array.shape != expected.shape:
            raise ShapeError(complaint)
        if not np.can_cast(array.dtype, expected.dtype, casting):
            raise DTypeError(f"{complaint}; convert it with .astype({expected.dtype.name!r})")
        return HOST.copy_in(array.astype(expected.dtype, copy=False))
