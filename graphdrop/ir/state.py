"""A program's stored arrays and step counters."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from graphdrop.base.arguments import checked_integer
from graphdrop.base.errors import DTypeError, ShapeError, unknown_name
from graphdrop.base.interruptions import NativeCall, fork_safe_lock, in_one_go
from graphdrop.base.memory import CACHE_LINE, HOST, Memory, aligned
from graphdrop.base.philox import STEP_BITS
from graphdrop.ir.graph import repeated_name
from graphdrop.ir.types import Array, TensorType, type_of

T = TypeVar("T")


class Counters(NamedTuple):
    """How far training has come."""

    iteration: int = 0
    epoch: int = 0
    # The epoch in which the last completed step ran, if this state saw it run.
    last_epoch: int | None = None
    epoch_was_set: bool = False
    # The step that the weights come from, if early stopping has put back earlier ones.
    last_iteration: int | None = None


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


class _Entry(NamedTuple):
    type: TensorType
    location: str
    copies: dict[Memory, Array]  # One per memory that holds the current value.
    # Another state may have the same arrays, so whoever is to write them copies them first.
    is_shared: bool = False
    # If there is no copy, what makes one on the host from a plan's packed form of it.
    unpack: Callable[[], Array] | None = None

    def on_host(self) -> Array:
        if not self.copies:
            assert self.unpack
            return self.unpack()
        memory, array = next(iter(self.copies.items()))
        return memory.to_host(array)


class Pin(NamedTuple):
    """Keeps alive all that was handed out since an array was last replaced."""

    resident: dict[int, Array]
    # What plans have computed from the arrays of `version` alone, and share.
    derived: dict[Hashable, Array]
    version: int


class State(Mapping[str, Array]):
    """Arrays by name. Reading gives a read-only copy, and assignment is the only write."""

    __slots__ = (
        "__weakref__", "_counters", "_entries", "lock", "may_need_reminder", "pin", "version"
    )  # fmt: skip
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}
        self._counters = Counters()
        # Until someone sets the epoch, or has been told that a schedule is waiting for it.
        self.may_need_reminder = True
        # Held for a whole training run, so that nobody sees half a step.
        self.lock = fork_safe_lock()
        # Changes, under the lock, before the arrays that `resident` handed out are written.
        self.version = 0
        # A run takes this before it looks at `version`, so no plan need hold any weights.
        self.pin = Pin({}, {}, 0)

    @property
    def iteration(self) -> int:
        """The number of completed training runs. Setting it back replays their masks."""
        return self._counters.iteration

    @iteration.setter
    def iteration(self, value: int) -> None:
        value = checked_integer("iteration", value, STEP_BITS)
        with self.lock:
            if value != self.iteration:
                self._counters = self._counters._replace(
                    iteration=value, last_epoch=None, last_iteration=None
                )

    @property
    def epoch(self) -> int:
        """What an epoch schedule follows. `fit` sets it, and so must a loop of your own."""
        return self._counters.epoch

    @epoch.setter
    def epoch(self, value: int) -> None:
        value = checked_integer("epoch", value, STEP_BITS)
        with self.lock:
            self.counters = self._counters._replace(epoch=value, epoch_was_set=True)

    def __getitem__(self, name: str) -> Array:
        with self.lock:
            copy = np.array(self._entry(name).on_host())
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
        self.replace(self._fitted(values), HOST)

    def snapshot(self) -> Snapshot:
        with self.lock:
            return Snapshot(dict(self), self.counters)

    def restore(self, snapshot: Snapshot) -> None:
        self.replace(self._fitted(snapshot.arrays), HOST, self._setting(snapshot.counters))
        self.may_need_reminder &= not snapshot.counters.epoch_was_set

    # What follows is for programs and devices.

    @property
    def counters(self) -> Counters:
        return self._counters

    @counters.setter
    def counters(self, counters: Counters) -> None:
        checked_integer("iteration", counters.iteration, STEP_BITS)
        checked_integer("epoch", counters.epoch, STEP_BITS)
        for name in ("last_epoch", "last_iteration"):
            if (value := getattr(counters, name)) is not None:
                checked_integer(name, value, STEP_BITS)
        self._counters = counters
        self.may_need_reminder &= not counters.epoch_was_set

    @property
    def last_step(self) -> tuple[int, int]:
        """The iteration and epoch of the last completed training step, or else of the first."""
        iteration, epoch, last_epoch, _, last_iteration = self._counters
        return (
            max(iteration - 1, 0) if last_iteration is None else last_iteration,
            epoch if last_epoch is None else last_epoch,
        )

    def create(self, name: str, value: Array, location: str, is_fixed: bool = False) -> None:
        """If `is_fixed`, nobody will write `value`, so it is copied only to align it."""
        is_kept = is_fixed and value.flags.c_contiguous and not HOST.address(value) % CACHE_LINE
        with self.lock:
            if name in self._entries:
                raise repeated_name(name, self._entries[name].location, location)
            if value.ndim and not any(value.strides) and not any(value.flat[:1].tobytes()):
                array = aligned(np.zeros, value.shape, value.dtype)  # Its pages come when used.
            else:
                array = value if is_kept else HOST.copy_in(value)
            self._entries[name] = _Entry(type_of(value), location, {HOST: array}, is_kept)

    def take_over(self) -> None:
        """Nobody else has the arrays that were created as fixed, so a step may write them."""
        for name, entry in self._entries.items():
            is_writeable = all(array.flags.writeable for array in entry.copies.values())
            self._entries[name] = entry._replace(is_shared=not is_writeable)

    def branch(self, names: Iterable[str]) -> State:
        """A state of its own, that starts with these arrays and this one's counters."""
        branch = State()
        with self.lock:
            self.version += 1
            for name in names:
                entry = self._entries[name] = self._entries[name]._replace(is_shared=True)
                branch._entries[name] = entry._replace(copies=dict(entry.copies))
            branch.counters = self._counters
        return branch

    def views(self, names: Sequence[str]) -> dict[str, Array]:
        """Read-only arrays that keep their present values, at no cost until a step writes them."""
        views = [array.view() for array in self.branch(names).resident(names, HOST)]
        for view in views:
            view.flags.writeable = False
        return dict(zip(names, views, strict=True))

    def remove(self, name: str) -> None:
        with self.lock:
            del self._entries[name]
            self.version += 1
            self.pin = Pin({}, {}, self.version)

    def next_step(self) -> tuple[int, NativeCall]:
        """Its number, and what counts it as completed, however often that is called."""
        iteration, epoch, _, epoch_was_set, _ = self._counters
        return iteration, self._setting(Counters(iteration + 1, epoch, epoch, epoch_was_set))

    def between_steps(self, read: Callable[..., T], *arguments: Any) -> T:
        """`read(*arguments)`, on arrays that no other thread writes meanwhile.

        Readers do not wait for each other. One that a write overtook reads again, under the lock.
        """
        version = self.version
        try:
            result = read(*arguments)
            if version == self.version:
                return result
        except ValueError:
            if version == self.version:
                raise
        with self.lock:
            return read(*arguments)

    def replace(self, arrays: Mapping[str, Array], memory: Memory, *then: NativeCall) -> None:
        """Take over `arrays`, which must be contiguous, of the right types and unshared."""
        with self.lock:
            entries = {
                name: self._entries[name]._replace(
                    copies={memory: array}, is_shared=False, unpack=None
                )
                for name, array in arrays.items()
            }
            self.version += 1
            self.pin = Pin({}, {}, self.version)
            in_one_go([partial(self._entries.update, entries), *then])

    def resident(
        self, names: Sequence[str], memory: Memory, written: Collection[str] = ()
    ) -> list[Array]:
        """The live arrays in `memory`, valid until `version` changes.

        The caller may update those in `written` in place, so their other copies are dropped.
        """
        with self.lock:
            for name in names:
                entry = self._entries[name]
                if not entry.copies:
                    entry = entry._replace(copies={HOST: entry.on_host()}, unpack=None)
                    self._entries[name] = entry
                if memory not in entry.copies:
                    entry.copies[memory] = memory.copy_in(self[name])
                    self.version += 1
                if name in written and entry.is_shared:
                    self.replace({name: memory.copy_in(entry.copies[memory])}, memory)
                elif name in written and len(entry.copies) > 1:
                    self.replace({name: entry.copies[memory]}, memory)
            arrays = [self._entries[name].copies[memory] for name in names]
            self.pin.resident.update({id(array): array for array in arrays})
            return arrays

    def type_of(self, name: str) -> TensorType:
        return self._entry(name).type

    def borrowed(self, name: str, memory: Memory) -> Array:
        """`resident`, for one who is done with the array before it lets go of the lock."""
        entry = self._entries[name]
        if memory is HOST and set(entry.copies) <= {HOST}:
            return entry.on_host()
        return self.resident([name], memory)[0]

    def give_up(self, name: str, unpack: Callable[[], Array]) -> None:
        """Hold a value only in the form that `unpack` reads, unless a plan uses the array."""
        entry = self._entries[name]
        if set(entry.copies) <= {HOST} and id(entry.copies.get(HOST)) not in self.pin.resident:
            self._entries[name] = entry._replace(copies={}, unpack=unpack)

    def contents(self) -> list[tuple[str, Array, str]]:
        """What `create` would take to make each entry again. They may be the live arrays."""
        return [(name, entry.on_host(), entry.location) for name, entry in self._entries.items()]

    @property
    def nbytes(self) -> int:
        copies = (list(entry.copies.values()) for entry in list(self._entries.values()))
        return sum(
            array.nbytes for each in (*copies, list(self.pin.derived.values())) for array in each
        )

    def derived(self) -> dict[Hashable, Array]:
        """The pin's, emptied if the arrays have changed since. Hold the lock."""
        if self.pin.version != self.version:
            self.pin = Pin(self.pin.resident, {}, self.version)
        return self.pin.derived

    def _entry(self, name: str) -> _Entry:
        if name not in self._entries:
            raise unknown_name("state", name, self._entries)
        return self._entries[name]

    def _setting(self, counters: Counters) -> NativeCall:
        return partial(setattr, self, "_counters", counters)

    def _fitted(self, values: Mapping[str, Any]) -> dict[str, Array]:
        return {name: self._fitted_one(name, value) for name, value in values.items()}

    def _fitted_one(self, name: str, value: Any) -> Array:
        expected, array = self._entry(name).type, HOST.as_array(value)
        # Lists and Python numbers have no dtype of their own to disagree with.
        casting: Any = "equiv" if hasattr(value, "dtype") else "same_kind"
        complaint = f"state {name!r} is {expected}, got {type_of(array)}"
        if array.shape != expected.shape:
            raise ShapeError(complaint)
        if not np.can_cast(array.dtype, expected.dtype, casting):
            raise DTypeError(f"{complaint}; convert it with .astype({expected.dtype.name!r})")
        with np.errstate(over="ignore"):
            fitted = array.astype(expected.dtype, copy=False)
        if array.dtype != fitted.dtype:
            is_lost = np.isinf(fitted) if fitted.dtype.kind == "f" else np.True_
            if (is_lost & (fitted != array)).any():
                raise DTypeError(f"{complaint} that holds values too large for {expected.dtype}")
        return HOST.copy_in(fitted)
