"""What `fit` and `evaluate` take as data, and how it becomes a run of feeds."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from operator import length_hint
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from graphdrop.distributed.job import current_job
from graphdrop.distributed.parallelize import is_data_parallel
from graphdrop.errors import ShapeError, unknown_name
from graphdrop.ir.program import Program
from graphdrop.ir.sizes import SHARD, symbol
from graphdrop.ir.types import Array
from graphdrop.ir.variable import Variable
from graphdrop.memory import HOST
from graphdrop.ops.checks import integer

# Whole arrays, by name or in a tuple; or batches: an iterable, or a function from epoch to one.
Data: TypeAlias = Mapping[Any, Any] | Iterable[Any] | Callable[[int], Iterable[Any]]

_SHUFFLING = (1,)  # Keeps the order of the rows apart from the weights, which the seed also fixes.


class Batch(NamedTuple):
    feed: dict[str, Any]
    # The rows of the whole batch, of which a rank's feed holds a share.
    rows: int


class Position(NamedTuple):
    """How much of an epoch is done."""

    batches: int = 0
    rows: int = 0


class Batches(ABC):
    """Data that can be gone through, epoch after epoch."""

    count: int | None  # The batches in an epoch, if that is known.
    is_single_use = False

    def __init__(self, program: Program) -> None:
        self._program = program
        self._names = [x.name for x in program.inputs]
        self.job = current_job() if is_data_parallel(program) else None
        self._axes = _batch_axes(program.inputs, self.job is not None)

    @staticmethod
    def of(program: Program, data: Data, batch_size: int, shuffle: bool = False) -> Batches:
        is_tuple_of_arrays = isinstance(data, tuple) and not all(
            isinstance(item, tuple | Mapping) for item in data
        )
        if isinstance(data, Mapping) or is_tuple_of_arrays or hasattr(data, "shape"):
            return _Arrays(program, data, batch_size, shuffle)
        if isinstance(data, str | bytes) or not (isinstance(data, Iterable) or callable(data)):
            raise TypeError(
                f"data must be arrays by name or an iterable of batches, got {type(data).__name__}"
            )
        return _Stream(program, data)

    @abstractmethod
    def epoch(self, number: int, done: Position) -> Iterator[Batch]:
        """What is left of an epoch. In a data-parallel program, this rank's rows of it."""

    def preview(self) -> Iterable[Batch]:
        """The first batch, if it can be had without disturbing the data's source."""
        return ()

    def _by_name(self, arrays: Any) -> dict[str, Any]:
        """A feed as a dict of arrays, from a mapping, a sequence in order, or a lone array."""
        if not isinstance(arrays, Mapping):
            arrays = arrays if isinstance(arrays, Sequence) else [arrays]
            if len(arrays) != len(self._names):
                raise ValueError(
                    f"expected an array for each of the inputs {self._names}, got {len(arrays)}; "
                    "whole arrays go in a dict or a tuple, and any other iterable holds batches"
                )
            arrays = dict(zip(self._names, arrays, strict=True))
        named = {key.name if isinstance(key, Variable) else key: arrays[key] for key in arrays}
        for name in named.keys() - self._program.lineage.input_names:
            raise unknown_name("input", name, self._names)
        return {name: _indexable(named[name]) for name in self._names if name in named}

    def _rows(self, feed: Mapping[str, Array]) -> int:
        lengths = {
            name: feed[name].shape[axis]
            for name, axis in self._axes.items()
            if name in feed and axis < feed[name].ndim
        }
        if not lengths:
            raise ShapeError(f"the data has no rows for any of the inputs {self._names}")
        return next(iter(lengths.values()))  # type: ignore[no-any-return]


class _Arrays(Batches):
    def __init__(self, program: Program, data: Any, batch_size: int, shuffle: bool) -> None:
        super().__init__(program)
        self._arrays, self._shuffle = self._by_name(data), shuffle
        self._axes = {name: axis for name, axis in self._axes.items() if name in self._arrays}
        self._length = self._rows(self._arrays)
        shapes = {name: self._arrays[name].shape for name in self._axes}
        if any(shapes[name][axis:][:1] != (self._length,) for name, axis in self._axes.items()):
            raise ShapeError(f"the arrays must all have the same number of rows, got {shapes}")
        self._size = integer("batch_size", batch_size, least=1)
        self.count = -(-self._length // self._size)

    def preview(self) -> Iterable[Batch]:
        return islice(self.epoch(0, Position()), 1)

    def epoch(self, number: int, done: Position) -> Iterator[Batch]:
        order = np.arange(self._length)
        if self._shuffle:
            seed = np.random.SeedSequence([number, self._program.seed], spawn_key=_SHUFFLING)
            np.random.default_rng(seed).shuffle(order)
        for start in range(done.rows, self._length, self._size):
            rows = order[start : start + self._size]
            own = self.job.shard(rows) if self.job else rows
            taken = {
                name: self._arrays[name][(slice(None),) * axis + (own,)]
                for name, axis in self._axes.items()
            }
            yield Batch(self._arrays | taken, len(rows))


class _Stream(Batches):
    def __init__(self, program: Program, data: Any) -> None:
        super().__init__(program)
        self._data = data
        self.is_single_use = isinstance(data, Iterator)
        self.count = length_hint(data) or None  # A loader may have `__len__` and yet not know.

    def epoch(self, number: int, done: Position) -> Iterator[Batch]:
        source = self._data if isinstance(self._data, Iterable) else self._data(number)
        for arrays in islice(source, done.batches, None):
            feed = self._by_name(arrays)
            rows = self._rows(feed)
            if self.job:
                for name in self._axes.keys() & feed.keys():
                    feed[name] = self.job.shard(feed[name], self._axes[name])
            yield Batch(feed, rows)


def _batch_axes(inputs: Sequence[Variable], is_parallel: bool) -> dict[str, int]:
    """The axis along which each input that has rows is cut into batches."""
    if is_parallel:
        return {x.name: x.shape.index(symbol(SHARD)) for x in inputs if symbol(SHARD) in x.shape}
    with_rows = [x for x in inputs if x.shape[:1] and not isinstance(x.shape[0], int)]
    # Failing that, the batch has a fixed size.
    return {x.name: 0 for x in with_rows or inputs if x.shape not in ((), (1,))}


def _indexable(value: Any) -> Array:
    """`value` as an array. One on a GPU or on disk stays there."""
    return value if hasattr(value, "__cuda_array_interface__") else HOST.as_array(value)
