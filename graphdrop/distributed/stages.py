"""Runs a data-parallel program on any device, as ordinary plans with exchanges between them.

Each exchange happens as early as it can, so that a run has few stages. Everything else happens
in the first stage that needs it, and every write to state in the last.
"""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field

from graphdrop.base.memory import Memory
from graphdrop.devices.device import Executable
from graphdrop.distributed.collectives import exchange
from graphdrop.distributed.job import current_job
from graphdrop.ir.op import Op
from graphdrop.ir.primitive import Kind, kind_of
from graphdrop.ir.program import Run
from graphdrop.ir.sizes import Sizes, symbols_in, with_symbols
from graphdrop.ir.types import Array
from graphdrop.ir.variable import Variable
from graphdrop.ops import guard, keep_mask
from graphdrop.ops.shards import SHARD, SHARD_START, SHARD_TOTAL, has_shard
from graphdrop.transforms.lowering import Lowered


def needs_other_ranks(lowered: Lowered) -> bool:
    """Whether a run exchanges values, or must know where its rows stand in the whole batch."""
    mentioned = symbols_in(tuple(value for op in lowered.ops for value in op.attrs.values()))
    unfed = mentioned - symbols_in(tuple(x.shape for x in lowered.feeds))
    exchanges = any(op.definition is exchange for op in lowered.ops)
    return exchanges or not unfed.isdisjoint((SHARD_START, SHARD_TOTAL))


@dataclass
class _Stage:
    ops: list[Op]
    # What it takes from the feeds, the state and earlier stages.
    reads: list[Variable]
    # The inputs of its `exchanges` or, in the last stage, the run's results.
    results: list[Variable]
    exchanges: list[Op]
    # What later stages read of it.
    handed_on: dict[Variable, None] = field(default_factory=dict)

    @functools.cached_property
    def feeds(self) -> list[Variable]:
        return [x for x in self.reads if not x.is_stored]

    def lowered(self, whole: Lowered) -> Lowered:
        state = [x for x in self.reads if x.is_stored]
        return Lowered(
            self.ops, self.feeds, state, [*self.results, *self.handed_on], [], whole.graph
        )


class Staged:
    """A lowered program that meets the other ranks. `build` makes each stage's executable."""

    def __init__(
        self, lowered: Lowered, build: Callable[[Lowered], Executable], memory: Memory
    ) -> None:
        self._stages = [(stage, build(stage.lowered(lowered))) for stage in _cut(lowered)]
        # Joining may change the executor's device, which must not happen between two stages.
        self._job, self._memory, self._feeds = current_job(), memory, lowered.feeds
        self._replicated = [x for x in lowered.feeds if not has_shard(x.shape)]
        self._shared_sizes = sorted(symbols_in(tuple(x.shape for x in lowered.feeds)) - {SHARD})
        exchanged = [str(op.outputs[0].type) for op in lowered.ops if op.definition is exchange]
        self._name = f"plan {zlib.crc32(' '.join(exchanged).encode()):08x}"

    def __call__(self, feeds: Sequence[Array], sizes: Sizes, run: Run) -> list[Array]:
        values = dict(zip(self._feeds, feeds, strict=True))
        purpose, state = self._describe(values, sizes, run), run.program.state
        rows = self._job.roll_call(f"run {purpose}", sizes.symbols.get(SHARD, 0), state)
        start, total = sum(rows[: self._job.rank]), sum(rows)
        sizes = with_symbols(sizes, (SHARD_START, start), (SHARD_TOTAL, total))
        for number, (stage, executable) in enumerate(self._stages):
            results = executable([values[x] for x in stage.feeds], sizes, run)
            values.update(zip(stage.handed_on, results[len(stage.results) :], strict=True))
            if stage.exchanges:
                self._job.roll_call(f"make exchange {number} of {purpose}")
            for op, own in zip(stage.exchanges, results, strict=False):
                function = op.attrs["function"]
                values[op.outputs[0]] = self._job.all_reduce(own, function, self._memory)
        if not run.program.is_test:  # Every rank has made the same update.
            self._job.agree_on(state)
        return results

    def _describe(self, values: dict[Variable, Array], sizes: Sizes, run: Run) -> str:
        """All that ranks must agree on, for their state to stay the same."""
        program, state = run.program, run.program.state
        facts = [f"step {run.step}", f"epoch {state.epoch}", f"seed {program.seed}"]
        if program.is_test:
            facts.append(f"schedules at {state.last_step}")
        facts += [f"{name} = {sizes.symbols[name]}" for name in self._shared_sizes]
        # Monte Carlo sampling also feeds in results, which may be one rank's part of a sum.
        for x in (x for x in self._replicated if x.name in program.lineage.input_names):
            checksum = zlib.crc32(self._memory.to_host(values[x]))
            facts.append(f"a feed for {x.name!r} with checksum {checksum:08x}")
        return f"{self._name} with {', '.join(facts)}"


def _cut(lowered: Lowered) -> list[_Stage]:
    earliest: dict[Op | None, int] = {None: 0}  # The first stage that can read an op's result.
    for op in lowered.ops:
        ready = max((earliest[x.producer] for x in op.inputs), default=0)
        earliest[op] = ready + (op.definition is exchange)
    stages: list[_Stage] = []
    homes: dict[Op, _Stage] = {}
    for number in range((last := max(earliest.values())) + 1):
        exchanges = [
            op for op in lowered.ops if op.definition is exchange and earliest[op] == number + 1
        ]
        roots = [op for op in lowered.ops if op.definition is guard and earliest[op] == number]
        roots += [op for op in lowered.ops if op.writes and number == last]
        wanted = lowered.results if number == last else [op.inputs[0] for op in exchanges]
        stage = _Stage(*_work_for(lowered.ops, wanted, roots, homes), list(wanted), exchanges)
        for x in stage.reads:
            if x.producer in homes:
                homes[x.producer].handed_on[x] = None
        homes.update({op: stage for op in stage.ops if not _is_repeated(op)})
        stages.append(stage)
    return stages


def _is_repeated(op: Op) -> bool:
    """Whether a later stage does better to repeat it than to be handed its result as an array."""
    return not op.inputs or kind_of(op) is Kind.VIEW or op.definition is keep_mask


def _work_for(
    ops: Sequence[Op], wanted: Iterable[Variable], roots: Iterable[Op], done: Container[Op]
) -> tuple[list[Op], list[Variable]]:
    """The ops still to do for `wanted` and `roots`, and the values that they start from."""
    read = dict.fromkeys(wanted)
    live, work = {*roots, *(x.producer for x in read)}, []
    for op in reversed(ops):
        if op in live and op not in done and op.definition is not exchange:
            work.append(op)
            read.update(dict.fromkeys(op.inputs))
            live.update(x.producer for x in op.inputs)
    own = set(work)
    return work[::-1], [x for x in read if x.producer not in own]
