"""The CPU as a device: a plan's steps become a table that one native call runs."""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from graphdrop import ops
from graphdrop.base.garbage import collection_paused
from graphdrop.base.interruptions import NativeCall
from graphdrop.base.memory import HOST, Memory
from graphdrop.compiler.abilities import Abilities
from graphdrop.compiler.row_splitting import split_rows
from graphdrop.compiler.steps import Guard, Loop, Pack, Step
from graphdrop.compiler.views import Buffer
from graphdrop.devices.compiled import Addresses, CompiledPlan, Launch
from graphdrop.devices.cpu import jit, runtime
from graphdrop.devices.cpu.calling import WORK_PER_TASK, Argument, Call
from graphdrop.devices.cpu.clock import Readings
from graphdrop.devices.cpu.packed import packed_size, unpacker
from graphdrop.devices.cpu.panels import AXES_PER_SPAN
from graphdrop.devices.cpu.shares import Share, shares_call, shares_of
from graphdrop.devices.cpu.target import Target, host_target
from graphdrop.devices.memo import remembered
from graphdrop.devices.placement import default_threads
from graphdrop.devices.weights import Unpacker
from graphdrop.ir.definition import OpDef
from graphdrop.ir.sizes import Sizes
from graphdrop.ir.types import FLOAT32, Array
from graphdrop.transforms.lowering import Lowered

if TYPE_CHECKING:
    from graphdrop.devices.cpu.generators import Generators

# Enough tasks to even out the threads' loads, and few enough to make claiming them free.
_TASKS_PER_THREAD = 16
# Sharing a smaller step saves less than it costs to move its data between cores. So the helpers
# are woken only for a run with two such steps' worth.
_WORK_WORTH_THREADS = 8 * WORK_PER_TASK
# A buffer this large lies in several cores' caches. However little a step does to it, each core
# had better do its own part.
_SPREAD_BYTES = 1 << 15
# Some tens of milliseconds, beside which a return to Python costs nothing.
_WORK_BETWEEN_PAUSES = 1 << 26


@dataclass(frozen=True, eq=False)
class Cpu:
    target: Target
    threads: int
    memory: ClassVar[Memory] = HOST
    takes_whole: ClassVar[tuple[OpDef, ...]] = (ops.attention, ops.attention_gradient, ops.put_into)

    @staticmethod
    def of_this_machine(threads: int | None = None) -> Cpu:
        threads = threads or default_threads()
        return _devices.setdefault(threads, Cpu(host_target(), threads))

    def compile(self, lowered: Lowered) -> CpuPlan:
        return CpuPlan(lowered, self)


_devices: dict[int, Cpu] = {}


class CpuPlan(CompiledPlan):
    def __init__(self, lowered: Lowered, device: Cpu) -> None:
        size = functools.partial(packed_size, device.target)
        abilities = Abilities(AXES_PER_SPAN, size, has_epilogues=True)
        super().__init__(lowered, device.memory, abilities, repr(device.target))
        self._device = device
        self._split_rows = functools.cache(split_rows)
        self._code: dict[str, jit.Code] = {}
        # The calls that were worked out ahead, until `_prepare` takes them.
        self._ahead: dict[tuple[Step, Sizes], Call] = {}

    def call(self, step: Step, sizes: Sizes, threads: int | None = None) -> Call:
        if isinstance(step, Loop):
            return shares_call(self._shares(step, sizes), functools.partial(self.call, threads=1))
        return self._generators.call(step, sizes, threads or self._device.threads)

    @functools.cached_property
    def _generators(self) -> Generators:
        with jit.lock:
            from graphdrop.devices.cpu.generators import Generators

        return Generators(self._device.target)

    def source(self, step: Step, sizes: Sizes) -> str:
        if isinstance(step, Guard):
            return ""
        if isinstance(step, Loop):
            return "\n\n".join(self.source(each, sizes) for each in step.steps)
        source, arguments, _, _ = self.call(step, sizes)
        return "\n\n".join(dict.fromkeys([source, *(a for a in arguments if isinstance(a, str))]))

    @collection_paused()
    def _bind(self, sizes: Sizes) -> Any:
        if not self._code:  # Later sizes share most of their code with the first.
            steps = [step for step, _ in self._called(self.plan.setup + self.plan.steps, sizes)]
            key = ["calls", self._key, repr((self._device.threads, sorted(sizes.symbols.items())))]
            if self._key:
                build = functools.partial(self._linked_calls, steps, sizes)
                calls, code = remembered(key, build, [*self.places])
                self._code |= code
            else:
                calls = self._compiled_calls(steps, sizes)
            self._ahead.update(zip(((step, sizes) for step in steps), calls, strict=True))
        return super()._bind(sizes)

    def _compiled_calls(self, steps: Sequence[Step], sizes: Sizes) -> list[Call]:
        with jit.lock:
            from graphdrop.devices.cpu.parallel_jit import load_all

        calls: list[Call] = []

        def sources() -> Iterator[str]:
            for step in steps:
                calls.append(call := self.call(step, sizes))
                yield from (a for a in (call.source, *call.arguments) if isinstance(a, str))

        self._code |= load_all(sources(), self._device.target, self._device.threads)
        return calls

    def _linked_calls(
        self, steps: Sequence[Step], sizes: Sizes
    ) -> tuple[list[Call], dict[str, jit.Code]]:
        """The calls with a short name in place of each source, and the code by those names."""
        code: dict[str, jit.Code] = {}

        def named(source: str) -> str:
            loaded = self._loaded(source)
            code[loaded.key] = loaded
            return loaded.key

        return [
            Call(named(source), [named(a) if isinstance(a, str) else a for a in arguments], *work)
            for source, arguments, *work in self._compiled_calls(steps, sizes)
        ], code

    def _unpacker(self, step: Pack) -> Unpacker | None:
        return unpacker(step, self._device.target)

    def _prepare(self, steps: Sequence[Step | Call], sizes: Sizes, addresses: Addresses) -> Launch:
        rows, arguments, threads = list[list[int]](), list[int](), self._device.threads
        shared_work = sum(self._add(step, sizes, rows, arguments) for step in steps)
        helped = threads > 1 and shared_work >= 2 * _WORK_WORTH_THREADS
        return _Table(rows, arguments, addresses, threads if helped else 1).run

    def _timer(self, sizes: Sizes, addresses: Addresses) -> Launch:
        readings = Readings(len(self.plan.steps) + 1)
        pairs = zip(self.plan.steps, readings.calls[1:], strict=True)
        steps = [readings.calls[0], *(each for pair in pairs for each in pair)]
        launch = self._prepare(steps, sizes, addresses)

        def timed(seconds: Array) -> bool:
            passed: bool = launch()
            seconds[:] = readings.intervals()
            return passed

        return timed

    def _add(
        self,
        step: Step | Call,
        sizes: Sizes,
        rows: list[list[int]],
        arguments: list[int],
        turns: int = 1,
    ) -> int:
        """Add the step's rows to a table, and give the work in it that is worth sharing."""
        start = len(arguments)
        if isinstance(step, Guard):
            rows.append([runtime.GUARD, start, 0, 1])
            arguments.append(self.places[step.is_valid])
            return 0
        if isinstance(step, Loop) and not self._shares(step, sizes):
            if step.parts:  # One after the other, each has the cache to itself.
                return sum(self._add(part, sizes, rows, arguments, turns) for part in step.parts)
            arguments += runtime.loop_words(step.length, step.cursors, self.places, sizes)
            inner, turns = list[list[int]](), turns * sizes[step.length]
            work = sum(self._add(each, sizes, inner, arguments, turns) for each in step.steps)
            rows += [[runtime.FIRST_TURN, start, len(inner), 1], *inner]
            rows.append([runtime.NEXT_TURN, start, len(inner), 1])
            return work
        threads, is_spread = self._device.threads, False
        if not isinstance(step, Call):
            is_spread = turns == 1 and any(sizes[b.nbytes] >= _SPREAD_BYTES for b in step.writes)
            step = self._ahead.pop((step, sizes), None) or self.call(step, sizes)
        source, values, items, work = step
        per_task = max(-(-WORK_PER_TASK // work), items // (threads * _TASKS_PER_THREAD))
        per_task = per_task if items >= 2 * per_task else max(items, 1)
        per_task = min(per_task, items // threads) if is_spread and items >= threads else per_task
        rows.append([self._number(source), start, items, per_task])
        arguments += map(self._number, values)
        work *= items * turns
        return work if items > per_task and work >= _WORK_WORTH_THREADS else 0

    def _shares(self, loop: Loop, sizes: Sizes) -> list[Share]:
        lanes = self._device.target.lanes(FLOAT32)
        return shares_of(loop, sizes, self._device.threads, lanes, self._split_rows)

    def _called(self, steps: Sequence[Step], sizes: Sizes) -> Iterator[tuple[Step, int]]:
        """The steps that become calls, and how often each runs. A loop in shares is one."""
        for step in steps:
            if isinstance(step, Loop) and not self._shares(step, sizes):
                turns = 1 if step.parts else sizes[step.length]
                inner = self._called(step.parts or step.steps, sizes)
                yield from ((each, times * turns) for each, times in inner)
            elif not isinstance(step, Guard):
                yield step, 1

    def _work(self, step: Step, sizes: Sizes) -> int:
        work = 0
        for each, times in self._called([step], sizes):
            call = self._ahead[each, sizes] = self._ahead.get((each, sizes)) or self.call(
                each, sizes
            )
            work += times * call.items * call.work_per_item
        return work

    def _pauses(self, sizes: Sizes) -> list[int]:
        pauses, work = list[int](), 0
        if threading.current_thread() is threading.main_thread():  # No other runs handlers.
            for i, step in enumerate(self.plan.steps):
                if work >= _WORK_BETWEEN_PAUSES:
                    pauses, work = [*pauses, i], 0
                if any(buffer.kind == "state" for buffer in step.writes):
                    break
                work += self._work(step, sizes)
        return pauses

    def _number(self, argument: Argument) -> int:
        if not isinstance(argument, str):
            return self.places[argument] if isinstance(argument, Buffer) else argument
        return self._loaded(argument).address

    def _loaded(self, source: str) -> jit.Code:
        if source not in self._code:
            self._code[source] = jit.load(source, self._device.target)
        return self._code[source]


class _Table:
    """Steps and their arguments, in memory that native code reads. Only its maker runs it."""

    def __init__(
        self, rows: list[list[int]], arguments: list[int], addresses: Addresses, threads: int
    ) -> None:
        runtime.prepare(threads)
        self._arguments = np.array(arguments, np.int64)
        self._steps = np.array(rows, np.int64).reshape(-1, runtime.STEP_COLUMNS)
        self._steps[:, runtime.ARGUMENTS] *= self._arguments.itemsize
        self._steps[:, runtime.ARGUMENTS] += HOST.address(self._arguments)
        self._scratch = runtime.this_thread.scratch
        scratch, steps = HOST.address(self._scratch), HOST.address(self._steps)
        header = runtime.Header(scratch, steps, len(rows), ctypes.addressof(addresses))
        self._header = np.array(header, np.int64)
        self._table, self._threads = HOST.address(self._header), threads

    def run(self, *then: NativeCall) -> bool:
        if self._threads == 1:
            return runtime.run_table(self._table, then)
        return runtime.pool_of(self._threads).run(self._table, then)
