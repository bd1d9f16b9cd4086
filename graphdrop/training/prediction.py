"""`predict`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import starmap
from typing import cast

import numpy as np

from graphdrop.base.arguments import integer
from graphdrop.base.errors import ShapeError
from graphdrop.distributed.parallelize import is_data_parallel, single_process
from graphdrop.distributed.stages import needs_other_ranks
from graphdrop.ir.program import FetchList, Program
from graphdrop.ir.sizes import symbols_in
from graphdrop.ir.types import Array
from graphdrop.ops.checks import along
from graphdrop.runtime.executor import Executor
from graphdrop.training.batches import Data, as_feed, is_whole, stream
from graphdrop.training.evaluation import check_arguments
from graphdrop.training.rows import Cut, Footprint, batch_of, parts
from graphdrop.transforms.lowering import lower

# By default, as many rows run at once as keep the largest value within this.
BATCH_BYTES = 16 << 20
_SAMPLES_OF_A_READER = 256


def predict(
    executor: Executor,
    program: Program,
    data: Data,
    fetch_list: FetchList = None,
    *,
    batch_size: int | None = None,
) -> list[Array]:
    """The values of `fetch_list`, by default the outputs, for all rows of `data`, in test mode.

    `data` is as for `fit`, and needs no labels. It changes no state.

    >>> import graphdrop as gd
    >>> with gd.program_guard(gd.Program()) as program:
    ...     _ = gd.layers.dropout(gd.data("x", [None]), 0.5)
    >>> predict(gd.Executor(), program, {"x": [2, 4, 6]}, batch_size=2)
    [array([1., 2., 3.], dtype=float32)]
    """
    check_arguments(executor, program)
    size = None if batch_size is None else integer("batch_size", batch_size, least=1)
    names = tuple(y.name for y in program.fetches(fetch_list))
    key = (_Predictor, executor.device, executor.jit, names)
    predictor = program.plan(key, lambda: _Predictor(executor, program, names))
    predictor.test.seed, needed = program.seed, predictor.run.feeder.names
    if is_whole(data):
        return predictor.whole(program, as_feed(program, data, needed), size)
    batches = stream(program, data, size or _SAMPLES_OF_A_READER, needed)(0)
    results = [predictor.whole(program, as_feed(program, each, needed), size) for each in batches]
    if not results:
        raise ValueError("the data has no batches")
    fetches = program.fetches(names)
    batch = batch_of(program, fetches)
    axes = (y.shape.index(batch) if batch in y.shape else 0 for y in fetches)
    return [*map(_joined, names, zip(*results, strict=True), axes)]


class _Predictor:
    """A test clone and its plan. The program keeps this, so this must not keep the program."""

    def __init__(self, executor: Executor, program: Program, names: Sequence[str]) -> None:
        test = program.clone(for_test=True)
        self.test = single_process(test) if is_data_parallel(test) else test
        self.run, self._names = executor.compile(self.test, names), names
        self._inputs, self._fetches = self.run.feeder.inputs, self.test.fetches(names)
        self._has_fixed_rows = not symbols_in(tuple(x.shape[:1] for x in self._inputs))
        for y in self._fetches:
            if not (y.shape if self._has_fixed_rows else symbols_in(y.shape)):
                raise ShapeError(
                    f"predict gives a result for each row, and {y!r} has no axis for the rows. "
                    "Name the prediction in fetch_list; evaluate averages a loss or a metric"
                )
        self._footprint = Footprint(self._inputs, lower(self.test, self._fetches).ops)

    def whole(self, program: Program, feed: Mapping[str, Array], size: int | None) -> list[Array]:
        feeds = self.run.feeder.arrange(feed)
        if self._has_fixed_rows and (names := self._of_other_length(feed)):
            return self._in_fixed_batches(feed, names)
        if size is None and self._footprint.of(feeds) <= BATCH_BYTES:
            return self.run(**feed)
        (cut,) = program.plan((Cut, self._names), lambda: [self._cut(program)])
        if cut is None or not (rows := cut.rows(feed)):
            return self.run(**feed)
        size = size or self._footprint.rows_within(BATCH_BYTES, rows, feeds)
        return self._gathered(parts(feed, cut.input_axes, rows, size), cut.output_axes, rows)

    def _cut(self, program: Program) -> Cut | None:
        fetches = program.fetches(self._names)
        batch = None if is_data_parallel(program) else batch_of(program, fetches)
        cut = Cut.of(self.test, self._names, batch)
        # The test clone itself runs the parts, so no row may need to know its place.
        is_local = cut and not needs_other_ranks(lower(cut.program, cut.program.outputs))
        return cut if is_local else None

    def _of_other_length(self, feed: Mapping[str, Array]) -> list[str]:
        fed = ((x, feed[x.name].shape) for x in self._inputs)
        return [x.name for x, shape in fed if x.shape and shape and shape[0] != x.shape[0]]

    def _in_fixed_batches(self, feed: Mapping[str, Array], names: Sequence[str]) -> list[Array]:
        """For a program that takes so many rows and no other number. The last batch is padded."""
        sizes = {x.shape[0] for x in (*self.test.fetches(names), *self._fetches)}
        lengths = {len(feed[name]) for name in names}
        if len(sizes) > 1 or len(lengths) > 1 or 0 in sizes | lengths:
            return self.run(**feed)  # It says what does not fit.
        size, rows = cast(int, sizes.pop()), lengths.pop()

        def padded(own: slice, part: dict[str, Array]) -> tuple[slice, dict[str, Array]]:
            repeated = np.arange(size) % (own.stop - own.start)
            return own, part | {name: part[name][repeated] for name in names}

        batches = starmap(padded, parts(feed, dict.fromkeys(names, 0), rows, size))
        return self._gathered(batches, [0] * len(self._fetches), rows)

    def _gathered(
        self, batches: Iterator[tuple[slice, dict[str, Array]]], axes: Sequence[int], rows: int
    ) -> list[Array]:
        wholes: list[Array] = []
        for own, feed in batches:
            results = [*zip(self.run(**feed), axes, strict=True)]
            wholes = wholes or [
                np.empty((*y.shape[:axis], rows, *y.shape[axis + 1 :]), y.dtype)
                for y, axis in results
            ]
            for whole, (y, axis) in zip(wholes, results, strict=True):
                whole[along(axis, own)] = y[along(axis, slice(own.stop - own.start))]
        return wholes


def _joined(name: str, results: Sequence[Array], axis: int) -> Array:
    if len({(*y.shape[:axis], *y.shape[axis + 1 :]) for y in results}) > 1:
        raise ShapeError(
            f"the batches give {name!r} the shapes {sorted({y.shape for y in results})[:4]}, which "
            "differ in more than their rows; pad them alike, or predict each by itself"
        )
    return np.concatenate(results, axis)
