"""Monte Carlo dropout: a prediction's uncertainty, from many runs with the masks left on."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphdrop.base.arguments import checked_integer, integer
from graphdrop.base.philox import STEP_BITS
from graphdrop.distributed.job import current_job
from graphdrop.distributed.parallelize import is_data_parallel
from graphdrop.distributed.stages import Staged
from graphdrop.ir.program import FetchList, Program, Run
from graphdrop.ir.sizes import product, with_symbols
from graphdrop.ir.types import FLOAT64, Array
from graphdrop.ir.variable import Variable
from graphdrop.runtime.executor import Executor
from graphdrop.runtime.feeds import Feeder
from graphdrop.training.evaluation import check_arguments
from graphdrop.transforms.runs import RUNS, batch_runs

# As many samples run at once as keep the largest value within this, and at least one.
CHUNK_BYTES = 16 << 20
_LEAST_BYTES_PER_SAMPLE = 1024  # Draws come in whole groups, however few are needed.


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
        return self._rounded(self.samples.std(axis=0, dtype=FLOAT64))

    def _rounded(self, statistic: Array) -> Array:
        return np.asarray(statistic, self.samples.dtype if self.samples.dtype.kind == "f" else None)


def mc_predict(
    executor: Executor,
    program: Program,
    feed: Mapping[Any, Any] | None,
    fetch: FetchList,
    samples: int,
    *,
    chunk_size: int | None = None,
) -> Prediction:
    """Sample `fetch` with every dropout live and all else in test mode. No state changes.

    Sample s is what `program.clone(keep_dropout=True)` gives when its `draws` is s, however
    many samples run at once. That is `chunk_size`, or by default what fits in bounded memory.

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
    key = (_Sampler, executor.device, executor.jit, fetches[0].name)
    sampler = program.plan(key, lambda: _Sampler(executor, program, fetches[0]))
    sampler.clone.seed = program.seed
    chunks = functools.partial(sampler.chunks, feed or {}, samples, chunk_size)
    if is_data_parallel(program):  # One rank cannot start again without the others.
        return Prediction(_joined(chunks(), samples))
    return Prediction(program.state.between_steps(lambda: _joined(chunks(), samples)))


class _Sampler:
    """The two plans behind one fetch: for what all samples share, and for a chunk of samples."""

    def __init__(self, executor: Executor, program: Program, fetch: Variable) -> None:
        self.clone = program.clone(for_test=True, keep_dropout=True)
        lowered = executor.lower(self.clone, [self.clone.var(fetch)])
        batched = batch_runs(lowered)
        if batched is None:
            raise ValueError(_why_nothing_varies(fetch, any(op.is_random for op in lowered.ops)))
        self._memory = executor.device.memory
        self._feeder = Feeder(self.clone, lowered, self._memory)
        self._shared, self._varying = map(executor.build, batched)
        results = (y for op in batched.varying.ops for y in op.outputs if y.shape[:1] == (RUNS,))
        self._row_bytes = {product(y.shape[1:]) * y.dtype.itemsize for y in results}

    def chunks(self, feed: Mapping[Any, Any], count: int, size: int | None) -> Iterator[Array]:
        feeds, sizes = self._feeder.convert(self._feeder.arrange(feed))
        feeds = [*feeds, *self._shared(feeds, sizes, Run(self.clone, 0))]
        largest = max(_LEAST_BYTES_PER_SAMPLE, *sizes.of(self._row_bytes))
        size = size or max(CHUNK_BYTES // largest, 1)
        if isinstance(self._varying, Staged):  # Ranks with unequal shards must take equal chunks.
            size = min(current_job().roll_call(f"draw {count} samples", size))
        for first in range(0, count, size):
            with_runs = with_symbols(sizes, (str(RUNS.name), min(size, count - first)))
            (chunk,) = self._varying(feeds, with_runs, Run(self.clone, first))
            yield self._memory.to_host(chunk)


def _joined(chunks: Iterator[Array], count: int) -> Array:
    first = next(chunks)
    if len(first) == count:
        return first
    samples, done = np.empty((count, *first.shape[1:]), first.dtype), len(first)
    samples[:done] = first
    for chunk in chunks:
        samples[done : done + len(chunk)] = chunk
        done += len(chunk)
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
