"""What `fit` and `evaluate` take as data, and how it becomes a run of feeds."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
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
from graphdrop.ops.checks import along
from graphdrop.runtime.feeds import by_name
from graphdrop.training.readers import Reader, is_reader, read
from graphdrop.transforms.batch_axes import BatchAxes

# Whole arrays, by name or in a tuple; or batches: an iterable, or a function from epoch to one.
Data: TypeAlias = Mapping[Any, Any] | Iterable[Any] | Callable[[int], Iterable[Any]] | Reader

# These keep the order of the rows apart from the weights, which the seed also fixes.
_SHUFFLING, _HOLDING_OUT = (1,), (2,)


class Batch(NamedTuple):
    feed: dict[str, Any]
    # The rows of the whole batch, of which a rank's feed holds a share.
    rows: int


class Position(NamedTuple):
    """How much of an epoch is done."""

    batches: int = 0
    rows: int = 0


def is_whole(data: Data) -> bool:
    """Whether `data` is arrays of all the rows, and not batches."""
    is_tuple_of_arrays = isinstance(data, tuple) and not all(
        isinstance(item, tuple | Mapping) for item in data
    )
    return isinstance(data, Mapping) or is_tuple_of_arrays or hasattr(data, "shape")


def stream(
    program: Program, data: Any, batch_size: int, needed: Sequence[str] = ()
) -> Callable[[int], Iterable[Any]]:
    """What gives an epoch's batches, for data that is not whole."""
    if isinstance(data, str | bytes) or not (isinstance(data, Iterable) or callable(data)):
        raise TypeError(
            f"data must be arrays by name or an iterable of batches, got {type(data).__name__}"
        )
    if is_reader(data):
        return lambda _: read(data, program.inputs, batch_size, program.fetches(needed))
    return lambda epoch: data if isinstance(data, Iterable) else data(epoch)


def as_feed(program: Program, arrays: Any, needed: Sequence[str] = ()) -> dict[str, Array]:
    """A dict of arrays, from a mapping, a lone array, or a sequence in the order of the inputs.

    The sequence may hold just those that are `needed`.
    """
    names = [x.name for x in program.inputs]
    if not isinstance(arrays, Mapping):
        arrays = arrays if isinstance(arrays, Sequence) else [arrays]
        given = needed if needed and len(arrays) != len(names) else names
        if len(arrays) != len(given):
            raise ValueError(
                f"expected an array for each of the inputs {given}, got {len(arrays)}; "
                "whole arrays go in a dict or a tuple, and any other iterable holds batches"
            )
        arrays = dict(zip(given, arrays, strict=True))
    named = by_name(arrays, program.lineage.input_names, names)
    return {name: indexable(named[name]) for name in names if name in named}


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
        if is_whole(data):
            return _Arrays(program, list(averaged), data, batch_size, shuffle)
        return _Stream(program, list(averaged), data, batch_size)

    @abstractmethod
    def epoch(self, number: int, done: Position) -> Iterator[Batch]:
        """What is left of an epoch. In a data-parallel program, this rank's rows of it."""

    def split(self, share: float) -> tuple[Batches, Batches]:
        """The rows to train on, and the `share` that is held out."""
        raise ValueError(
            "validation can be a share only of whole arrays; beside batches, give data of its own"
        )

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
        self._arrays = as_feed(program, data)
        self._size = integer("batch_size", batch_size, least=1)
        self._length = self._rows(self._arrays)
        self._use(range(self._length))
        sizes = [*self._found.sizes, *filter(self._has_all_rows, self._found.neighbours)]
        self._axes = {n: a for n, a in self._axes_with(sizes).items() if n in self._arrays}
        self._is_whole = self._check_alignment(shuffle, self._length > self._size)
        self._shuffle, self._splits_at_random = shuffle and not self._is_whole, False

    def _use(self, part: range) -> None:
        self._part, self.count = part, -(-len(part) // self._size)

    def split(self, share: float) -> tuple[Batches, Batches]:
        kept = self._length - round(share * self._length) if 0 < share < 1 else 0
        if not 0 < kept < self._length:
            raise ValueError(
                f"validation={share} must be a share between 0 and 1 that leaves some of the "
                f"{self._length} rows on each side"
            )
        self._is_whole, self._splits_at_random = self._check_alignment(True, True), self._shuffle
        training, held_out = copy(self), copy(self)
        training._use(range(kept))
        held_out._use(range(kept, self._length))
        held_out._shuffle = False
        return training, held_out

    def _has_all_rows(self, size: Dim) -> bool:
        return set(_lengths(self._arrays, self._axes_with([size]))) == {self._length}

    def _check_alignment(self, shuffle: bool, is_cut: bool) -> bool:
        """Refuse what would part an example's values. Say whether to feed the arrays untouched."""
        found, length = self._found, self._length
        is_cut, obstacle = is_cut or self.job is not None, found.obstacle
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
        return recent[-1] < min(self._size, len(self._part))

    def preview(self) -> Iterable[Batch]:
        return islice(self.epoch(0, Position()), 1)

    def epoch(self, number: int, done: Position) -> Iterator[Batch]:
        order = np.arange(self._length)
        if self._splits_at_random:  # Only now, since resuming may have brought another seed.
            self._shuffle_by(order, 0, _HOLDING_OUT)
        order = order[self._part.start : self._part.stop]
        if self._shuffle:
            self._shuffle_by(order, number, _SHUFFLING)
        for start in range(done.rows, len(order), self._size):
            rows = order[start : start + self._size]
            own, feed = self.job.shard(rows) if self.job else rows, dict(self._arrays)
            for name, axes in () if self._is_whole else self._axes.items():
                for axis in axes:
                    feed[name] = feed[name][along(axis, own)]
            yield Batch(feed, len(rows))

    def _shuffle_by(self, order: Array, number: int, purpose: tuple[int]) -> None:
        seed = np.random.SeedSequence([number, self._program.seed], spawn_key=purpose)
        np.random.default_rng(seed).shuffle(order)


class _Stream(Batches):
    def __init__(
        self, program: Program, averaged: Sequence[Variable], data: Any, batch_size: int
    ) -> None:
        super().__init__(program, averaged)
        self._source = stream(program, data, batch_size)
        self.is_single_use = isinstance(data, Iterator)
        self.count = length_hint(data) or None  # A loader may have `__len__` and yet not know.
        if self.job and self._found.obstacle:
            raise ShapeError(
                f"a batch cannot be shared out among ranks: {self._found.obstacle}. Declare that "
                "input with an axis for the batch, or feed each rank's rows in a loop of your own"
            )

    def epoch(self, number: int, done: Position) -> Iterator[Batch]:
        for arrays in islice(self._source(number), done.batches, None):
            feed = as_feed(self._program, arrays)
            rows = self._rows(feed)
            if self.job:
                for name in self._axes.keys() & feed.keys():
                    for axis in self._axes[name]:
                        feed[name] = self.job.shard(feed[name], axis)
            yield Batch(feed, rows)


def _lengths(feed: Mapping[str, Array], axes: Mapping[str, Sequence[int]]) -> list[int]:
    fed = ((feed[name], axis) for name in axes if name in feed for axis in axes[name])
    return [array.shape[axis] for array, axis in fed if axis < array.ndim]


def indexable(value: Any) -> Array:
    """`value` as an array. One on a GPU or on disk stays there."""
    return value if hasattr(value, "__cuda_array_interface__") else HOST.as_array(value)
