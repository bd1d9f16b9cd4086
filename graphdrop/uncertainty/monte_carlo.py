"""Monte Carlo dropout: a prediction's uncertainty, from many runs with the masks left on."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any, TypeAlias

import numpy as np

from graphdrop.base.arguments import checked_integer, flag, integer
from graphdrop.base.philox import STEP_BITS
from graphdrop.distributed.job import current_job
from graphdrop.distributed.parallelize import is_data_parallel
from graphdrop.distributed.stages import Staged
from graphdrop.ir.program import FetchList, Program, Run
from graphdrop.ir.sizes import product, with_symbols
from graphdrop.ir.types import FLOAT64, Array, type_of
from graphdrop.ir.variable import Variable
from graphdrop.ops.checks import along
from graphdrop.ops.shards import SHARD_START
from graphdrop.runtime.executor import Executor
from graphdrop.runtime.feeds import Feeder
from graphdrop.training.batches import indexable
from graphdrop.training.evaluation import check_arguments
from graphdrop.training.rows import Cut, Footprint, batch_of, parts
from graphdrop.transforms.runs import RUNS, batch_runs

# As many samples run at once as keep the largest value within this, and at least one.
CHUNK_BYTES = 16 << 20
_LEAST_BYTES_PER_SAMPLE = 1024  # Draws come in whole groups, however few are needed.
_BAR: dict[str, Any] = {
    "desc": "sampling",
    "delay": 1,
    "bar_format": "{l_bar}{bar}| {elapsed}<{remaining}",
}

# Some samples, after their place among all.
_Chunk: TypeAlias = tuple[tuple[slice, ...], Array]


@dataclass(frozen=True, eq=False)
class Prediction:
    """`samples` has the sample axis first. `mean` and `std` are taken along it."""

    samples: Array

    @functools.cached_property
    def mean(self) -> Array:
        return self._rounded(self.samples.mean(axis=0, dtype=FLOAT64))

    @functools.cached_property
    def std(self) -> Array:
        """The root of the mean squared distance from `mean`."""
        return self._rounded(np.sqrt(moments(self.samples)[1]))

    def __repr__(self) -> str:
        summary = f"{len(self.samples)} samples of {type_of(self.mean)}"
        if self.samples.size:
            summary += f", mean {self.mean.min():.3g} to {self.mean.max():.3g}"
            summary += f", std {self.std.min():.3g} to {self.std.max():.3g}"
        return f"<Prediction: {summary}>"

    def _rounded(self, statistic: Array) -> Array:
        return np.asarray(statistic, self.samples.dtype if self.samples.dtype.kind == "f" else None)


def moments(samples: Array) -> tuple[Array, Array]:
    """The mean and variance along the first axis, in float64, with no copy of all the samples."""
    mean = samples.mean(axis=0, dtype=FLOAT64)
    step = max(CHUNK_BYTES // (mean.nbytes or 1), 1)
    blocks = (samples[first : first + step] - mean for first in range(0, len(samples), step))
    return mean, sum(np.square(block).sum(axis=0) for block in blocks) / len(samples)


def mc_predict(
    executor: Executor,
    program: Program,
    feed: Mapping[Any, Any] | None,
    fetch: FetchList,
    samples: int,
    *,
    chunk_size: int | None = None,
    progress: bool = True,
) -> Prediction:
    """Sample `fetch` with every dropout live and all else in test mode. No state changes.

    Sample s is what `program.clone(keep_dropout=True)` gives when its `draws` is s, however
    many samples run at once. That is `chunk_size`, or by default what fits in bounded memory.
    A large feed runs some rows at a time, with the same masks.

    >>> import graphdrop as gd
    >>> with gd.program_guard(gd.Program(seed=1)) as program:
    ...     y = gd.layers.dropout(gd.data("x", [None]), 0.2)
    >>> prediction = mc_predict(gd.Executor(), program, {"x": [1]}, y, samples=100_000)
    >>> f"{prediction.mean[0]:.2f} +- {prediction.std[0]:.2f}"
    '0.80 +- 0.40'
    """
    check_arguments(executor, program)
    if not isinstance(feed, Mapping | None):
        raise TypeError(f"feed must map input names to arrays, got {type(feed).__name__}")
    samples = checked_integer("samples", integer("samples", samples, least=1), STEP_BITS)
    chunk_size = None if chunk_size is None else integer("chunk_size", chunk_size, least=1)
    fetches = program.fetches(fetch)
    if len(fetches) != 1:
        raise ValueError(f"mc_predict samples one value, got {fetches}")
    name, show = fetches[0].name, flag("progress", progress)
    key = (_Sampler, executor.device, executor.jit, name)
    sampler = program.plan(key, lambda: _Sampler(executor, program, name))
    sampler.clone.seed = program.seed
    if is_data_parallel(program):  # One rank cannot start again without the others.
        chunks = sampler.chunks(feed or {}, samples, chunk_size)
        return Prediction(_joined(chunks, samples, show and current_job().rank == 0))
    sample = functools.partial(
        _sampled, executor, program, sampler, feed or {}, samples, chunk_size, show
    )
    return Prediction(program.state.between_steps(sample))


def _sampled(
    executor: Executor,
    program: Program,
    sampler: _Sampler,
    feed: Mapping[Any, Any],
    count: int,
    chunk_size: int | None,
    show: bool,
) -> Array:
    """All rows at once or, if one sample of them is too large, some at a time."""
    name, feeds = sampler.name, sampler.feeder.arrange(feed)
    if not all(hasattr(value, "shape") for value in feeds):
        feeds, _ = sampler.feeder.convert(feeds)
    feed = dict(zip(sampler.feeder.names, feeds, strict=True))

    def by_rows() -> tuple[Cut, _Sampler] | tuple[None, None]:
        cut = Cut.of(sampler.clone, [name], batch_of(program, [program.var(name)]))
        return (cut, _Sampler(executor, cut.program, name, is_part=True)) if cut else (None, None)

    cut = part = None
    if sampler.footprint.of(feeds) > CHUNK_BYTES:
        cut, part = program.plan((Cut, executor.device, executor.jit, name), by_rows)
    if cut is None or part is None or not (rows := cut.rows(feed)):
        return _joined(sampler.chunks(feed, count, chunk_size), count, show)
    part.clone.seed, (axis,) = program.seed, cut.output_axes
    feed = {key: indexable(value) for key, value in feed.items()}
    size = sampler.footprint.rows_within(CHUNK_BYTES, rows, feeds)
    chunks = (
        ((runs, *along(axis, own)), chunk)
        for own, some in parts(feed, cut.input_axes, rows, size)
        for (runs,), chunk in part.chunks(some, count, chunk_size, (SHARD_START, own.start))
    )
    return _joined(chunks, count, show, {axis + 1: rows})


class _Sampler:
    """The two plans behind one fetch: for what all samples share, and for a chunk of samples."""

    def __init__(
        self, executor: Executor, program: Program, name: str, is_part: bool = False
    ) -> None:
        self.clone, self.name = program.clone(for_test=True, keep_dropout=True), name
        lowered = executor.lower(self.clone, [fetch := self.clone.var(name)])
        batched = batch_runs(lowered)
        if batched is None:
            raise ValueError(_why_nothing_varies(fetch, any(op.is_random for op in lowered.ops)))
        self._memory = executor.device.memory
        self.feeder = Feeder(self.clone, lowered, self._memory)
        self.footprint = Footprint(self.feeder.inputs, lowered.ops)
        build = executor.build_alone if is_part else executor.build
        self._shared, self._varying = map(build, batched)
        results = (y for op in batched.varying.ops for y in op.outputs if y.shape[:1] == (RUNS,))
        self._row_bytes = {product(y.shape[1:]) * y.dtype.itemsize for y in results}

    def chunks(
        self, feed: Mapping[Any, Any], count: int, size: int | None, *place: tuple[str, int]
    ) -> Iterator[_Chunk]:
        feeds, sizes = self.feeder.convert(self.feeder.arrange(feed))
        sizes = with_symbols(sizes, *place) if place else sizes
        feeds = [*feeds, *self._shared(feeds, sizes, Run(self.clone, 0))]
        largest = max(_LEAST_BYTES_PER_SAMPLE, *sizes.of(self._row_bytes))
        size = size or max(CHUNK_BYTES // largest, 1)
        if isinstance(self._varying, Staged):  # Ranks with unequal shards must take equal chunks.
            size = min(current_job().roll_call(f"draw {count} samples", size))
        for first in range(0, count, size):
            with_runs = with_symbols(sizes, (str(RUNS.name), min(size, count - first)))
            (chunk,) = self._varying(feeds, with_runs, Run(self.clone, first))
            yield (slice(first, first + len(chunk)),), self._memory.to_host(chunk)


def _joined(
    chunks: Iterator[_Chunk], count: int, show: bool, lengths: Mapping[int, int] | None = None
) -> Array:
    """All samples. `lengths` has those of the other axes that the chunks cover a part of."""
    _, first = head = next(chunks)
    shape = tuple({**dict(enumerate(first.shape)), 0: count, **(lengths or {})}.values())
    if first.shape == shape:
        return first
    from tqdm.auto import tqdm  # Slow to import.

    samples = np.empty(shape, first.dtype)
    with tqdm(total=samples.size, disable=None if show else True, **_BAR) as bar:
        for place, chunk in chain([head], chunks):
            samples[place] = chunk
            bar.update(chunk.size)
    return samples


def _why_nothing_varies(fetch: Variable, has_masks: bool) -> str:
    if has_masks:
        return (
            f"every dropout before {fetch!r} has its own seed=, which freezes its mask, so all "
            "samples would be the same; give the seed to the Program instead"
        )
    return (
        f"no dropout comes before {fetch!r}, so all samples would be the same. "
        "optimize_for_inference removes dropout unless given keep_dropout=True. An export made "
        "in eval mode has lost its dropout: passes.insert_dropout(program, after, dropout_prob) "
        "puts it back."
    )
