"""What `fit` and `evaluate` take as data, and how it becomes a run of feeds."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from operator import length_hint
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from graphdrop.base.arguments import integer
from graphdrop.base.errors import ShapeError
from graphdrop.base.memory import HOST
from graphdrop.distributed.job import current_job
from graphdrop.distributed.parallelize import is_data_parallel
from graphdrop.ir.program import Program
from graphdrop.ir.sizes import Dim
from graphdrop.ir.types import Array
from graphdrop.ir.variable import Variable
from graphdrop.runtime.feeds import by_name
from graphdrop.training.readers import Reader, is_reader, read
from graphdrop.transforms.batch_axes import BatchAxes

# Whole arrays, by name or in a tuple; or batches: an iterable, or a function from epoch to one.
Data: TypeAlias = Mapping[Any, Any] | Iterable[Any] | Callable[[int], Iterable[Any]] | Reader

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

    def __init__(self, program: Program, averaged: Sequence[Variable]) -> None:
        self._program = program
        self._names = [x.name for x in program.inputs]
        self.job = current_job() if is_data_parallel(program) else None
        self._found = BatchAxes.of(program, averaged)
        self._axes = self._axes_with(self._found.sizes)

    @staticmethod
    def of(
        program: Program,
        averaged: Iterable[Variable],
        data: Data,
        batch_size: int,
        shuffle: bool = False,
    ) -> Batches:
        """`data` in batches, over which the scalars `averaged` are to be averaged."""
        is_tuple_of_arrays = isinstance(data, tuple) and not all(
            isinstance(item, tuple | Mapping) for item in data
        )
        if isinstance(data, Mapping) or is_tuple_of_arrays or hasattr(data, "shape"):
            return _Arrays(program, list(averaged), data, batch_size, shuffle)
        if isinstance(data, str | bytes) or not (isinstance(data, Iterable) or callable(data)):
            raise TypeError(
                f"data must be arrays by name or an iterable of batches, got {type(data).__name__}"
            )
        if is_reader(data):
            return _Stream(
                program, list(averaged), lambda _: read(data, program.inputs, batch_size)
            )
        return _Stream(program, list(averaged), data)

    @abstractmethod
    def epoch(self, number: int, done: Position) -> Iterator[Batch]:
        """What is left of an epoch. In a data-parallel program, this rank's rows of it."""

    def preview(self) -> Iterable[Batch]:
        """The first batch, if it can be had without disturbing the data's source."""
        return ()

    def is_short(self, recent: Sequence[int]) -> bool:
        """Whether the last of batches with these rows is a remainder, or small beside the rest."""
        usual = max(recent)
        is_regular = 2 * usual * recent.count(usual) > sum(recent)
        return recent[-1] < (usual if is_regular else usual / 2)

    def _axes_with(self, sizes: Sequence[Dim]) -> dict[str, list[int]]:
        """The axes of each input that has one of `sizes`. Those with the first come first."""
        inputs, axes = self._program.inputs, dict[str, list[int]]()
        if not sizes:  # The batch has a fixed size.
            return {x.name: [0] for x in inputs if x.shape not in ((), (1,))}
        for size in sizes:
            for x in inputs:
                for axis, found in enumerate(self._found.shapes[x.name]):
                    if found == size and not isinstance(x.shape[axis], int):
                        axes.setdefault(x.name, []).append(axis)
        return axes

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
        named = by_name(arrays, self._program.lineage.input_names, self._names)
        return {name: _indexable(named[name]) for name in self._names if name in named}

    def _rows(self, feed: Mapping[str, Array]) -> int:
        lengths = _lengths(feed, self._axes)
        if not lengths:
            raise ShapeError(f"the data has no rows for any of the inputs {self._names}")
        return lengths[0]


class _Arrays(Batches):
    def __init__(
        self,
        program: Program,
        averaged: Sequence[Variable],
        data: Any,
        batch_size: int,
        shuffle: bool,
    ) -> None:
        super().__init__(program, averaged)
        self._arrays, self._size = self._by_name(data), integer("batch_size", batch_size, least=1)
        self._length = self._rows(self._arrays)
        self.count = -(-self._length // self._size)
        sizes = [*self._found.sizes, *filter(self._has_all_rows, self._found.neighbours)]
        self._axes = {n: a for n, a in self._axes_with(sizes).items() if n in self._arrays}
        self._is_whole = self._check_alignment(shuffle)
        self._shuffle = shuffle and not self._is_whole

    def _has_all_rows(self, size: Dim) -> bool:
        return set(_lengths(self._arrays, self._axes_with([size]))) == {self._length}

    def _check_alignment(self, shuffle: bool) -> bool:
        """Refuse what would part an example's values. Say whether to feed the arrays untouched."""
        found, length = self._found, self._length
        is_cut, obstacle = length > self._size or self.job is not None, found.obstacle
        if length in found.tables and length > 1:
            obstacle = f"{found.tables[length]} has a row for each of the {length} examples"
        if obstacle and (shuffle or is_cut):
            raise ShapeError(
                f"these arrays cannot be shuffled or cut into batches: {obstacle}. Give a list of "
                "ready batches, or [data] for a single one; each is fed as it is"
            )
        if obstacle:
            return True
        shapes = {name: self._arrays[name].shape for name in self._axes}
        if any(shapes[n][a:][:1] != (length,) for n, axes in self._axes.items() for a in axes):
            raise ShapeError(f"the arrays must all have the same number of rows, got {shapes}")
        # Where the size is fixed, nothing says which other axes of that length are the batch's.
        return not is_cut and all(isinstance(size, int) for size in found.sizes)

    def is_short(self, recent: Sequence[int]) -> bool:
        return recent[-1] < min(self._size, self._length)

    def preview(self) -> Iterable[Batch]:
        return islice(self.epoch(0, Position()), 1)

    def epoch(self, number: int, done: Position) -> Iterator[Batch]:
        order = np.arange(self._length)
        if self._shuffle:
            seed = np.random.SeedSequence([number, self._program.seed], spawn_key=_SHUFFLING)
            np.random.default_rng(seed).shuffle(order)
        for start in range(done.rows, self._length, self._size):
            rows = order[start : start + self._size]
            own, feed = self.job.shard(rows) if self.job else rows, dict(self._arrays)
            for name, axes in () if self._is_whole else self._axes.items():
                for axis in axes:
                    feed[name] = feed[name][(slice(None),) * axis + (own,)]
            yield Batch(feed, len(rows))


class _Stream(Batches):
    def __init__(self, program: Program, averaged: Sequence[Variable], data: Any) -> None:
        super().__init__(program, averaged)
        self._data = data
        self.is_single_use = isinstance(data, Iterator)
        self.count = length_hint(data) or None  # A loader may have `__len__` and yet not know.
        if self.job and self._found.obstacle:
            raise ShapeError(
                f"a batch cannot be shared out among ranks: {self._found.obstacle}. Declare that "
                "input with an axis for the batch, or feed each rank's rows in a loop of your own"
            )

    def epoch(self, number: int, done: Position) -> Iterator[Batch]:
        source = self._data if isinstance(self._data, Iterable) else self._data(number)
        for arrays in islice(source, done.batches, None):
            feed = self._by_name(arrays)
            rows = self._rows(feed)
            if self.job:
                for name in self._axes.keys() & feed.keys():
                    for axis in self._axes[name]:
                        feed[name] = self.job.shard(feed[name], axis)
            yield Batch(feed, rows)


def _lengths(feed: Mapping[str, Array], axes: Mapping[str, Sequence[int]]) -> list[int]:
    fed = ((feed[name], axis) for name in axes if name in feed for axis in axes[name])
    return [array.shape[axis] for array, axis in fed if axis < array.ndim]


def _indexable(value: Any) -> Array:
    """`value` as an array. One on a GPU or on disk stays there."""
    return value if hasattr(value, "__cuda_array_interface__") else HOST.as_array(value)
