"""Runs programs."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from graphdrop.base.arguments import flag, integer
from graphdrop.devices import placement
from graphdrop.devices.device import Device, Executable, find_device
from graphdrop.devices.interpreter import Interpreter
from graphdrop.distributed.stages import Staged, needs_other_ranks
from graphdrop.ir.definition import OpDef
from graphdrop.ir.program import FetchList, Program, Run, checked_program
from graphdrop.ir.scope import default_main_program
from graphdrop.ir.types import Array
from graphdrop.ir.variable import Variable
from graphdrop.runtime.feeds import Feeder
from graphdrop.runtime.recall import remembered_lowering
from graphdrop.transforms.lowering import Lowered, lower

_FEED_TYPES = (dict, Mapping, type(None))  # The first is by far the quickest to test for.


class Executor:
    """Runs programs on a device: as fused kernels or, with `jit=False`, node by node.

    `threads=None` uses the cores this process may run on, or OMP_NUM_THREADS if that is set.

    >>> import graphdrop as gd
    >>> with gd.program_guard(gd.Program()) as program:
    ...     y = gd.layers.relu(gd.data("x", [None]))
    >>> Executor().run(program, {"x": [-1, 2]}, [y])
    [array([0., 2.], dtype=float32)]
    """

    __slots__ = ("_device", "_jit", "_placement", "_request")

    def __init__(
        self, device: str | Device = "cpu", jit: bool = True, threads: int | None = None
    ) -> None:
        threads = None if threads is None else integer("threads", threads, least=1)
        if not isinstance(device, str) and not hasattr(device, "memory"):
            raise TypeError(f"the device must be a name such as 'cpu', got {device!r}")
        self._request, self._jit = (device, threads), flag("jit", jit)
        self._find_device()

    def __repr__(self) -> str:
        device, threads = self._request
        return f"Executor({device!r}, jit={self._jit}, threads={threads})"

    def __reduce__(self) -> tuple[Any, ...]:
        device, threads = self._request
        return Executor, (device, self._jit, threads)

    def _find_device(self) -> None:
        (device, threads), self._placement = self._request, placement.current
        self._device = find_device(device, threads) if isinstance(device, str) else device

    @property
    def device(self) -> Device:
        if self._placement is not placement.current:  # The process has since joined a job.
            self._find_device()
        return self._device

    @property
    def jit(self) -> bool:
        return self._jit

    def lower(self, program: Program, fetches: Sequence[Variable]) -> Lowered:
        """A run's primitives, and the ops that the device takes whole."""
        return lower(program, fetches, whole=self._whole)

    @property
    def _whole(self) -> Collection[OpDef]:
        return self.device.takes_whole if self._jit else ()

    def build(self, lowered: Lowered) -> Executable:
        """What runs a lowered program here. It is for tools that transform the primitives."""
        if needs_other_ranks(lowered):
            return Staged(lowered, self.build_alone, self.device.memory)
        return self.build_alone(lowered)

    def build_alone(self, lowered: Lowered) -> Executable:
        device = self.device
        return device.compile(lowered) if self._jit else Interpreter(lowered, device.memory)

    def run(
        self,
        program: Program | None = None,
        feed: Mapping[Any, Any] | None = None,
        fetch_list: FetchList = None,
        return_numpy: bool = True,
    ) -> list[Array]:
        """The values of `fetch_list`, by default the outputs. A training program also trains.

        Fetches see the state from before the update, and a run that fails changes nothing.
        """
        if not isinstance(feed, _FEED_TYPES):
            raise TypeError(f"feed must map input names to arrays, got {type(feed).__name__}")
        program = default_main_program() if program is None else program
        runner = self._runner(program, fetch_list, return_numpy)
        return runner.run(program, runner.feeder.arrange(feed or {}))

    def compile(
        self, program: Program, fetch_list: FetchList = None, return_numpy: bool = True
    ) -> CompiledProgram:
        """A callable that does what `run` does, with the least overhead."""
        return CompiledProgram(program, self._runner(program, fetch_list, return_numpy))

    def _runner(self, program: Program, fetch_list: FetchList, return_numpy: bool) -> Runner:
        checked_program(program)
        fetches = None if fetch_list is None else program.fetches(fetch_list)
        names = fetches and tuple([variable.name for variable in fetches])
        key = (self.device, self._jit, return_numpy, fetches is None, names or None)
        runner: Runner | None = program.plans.get(key)
        if runner is None:
            fetches = program.outputs if fetches is None else fetches
            # The interpreter is the reference, so it takes nothing from the disk cache.
            lowering = remembered_lowering if self._jit else lower
            lowered = lowering(program, fetches, whole=self._whole)
            runner = Runner(program, lowered, self, return_numpy)
            program.plans.add(key, runner)
        return runner


class Runner:
    """A program planned for some fetches. The program holds it, so it does not hold the program."""

    def __init__(
        self,
        program: Program,
        lowered: Lowered,
        executor: Executor,
        return_numpy: bool,
    ) -> None:
        device = executor.device
        self.feeder = Feeder(program, lowered, device.memory)
        self.executable = executor.build(lowered)
        # A bound method is called faster than its object.
        self._execute: Executable = getattr(self.executable, "__call__")  # noqa: B004, B009
        self._state, self._trains = program.state, not program.is_test
        # One rank cannot run again without the others.
        is_alone = not isinstance(self.executable, Staged)
        self._read: Callable[..., list[Array]] = (
            program.state.between_steps if is_alone else operator.call
        )
        self._is_random = any(op.is_random for op in lowered.ops)
        self._to_host = (
            device.memory.to_host if return_numpy and not device.memory.is_host else None
        )

    def run(self, program: Program, values: Sequence[Any], plain: Run | None = None) -> list[Array]:
        """Run on one value for each of `feeder.inputs`. A caller may keep the `plain` Run."""
        feeds, sizes = self.feeder.convert(values)
        if self._trains:
            state = self._state
            with state.lock:
                step, finish = state.next_step()
                results = self._execute(feeds, sizes, Run(program, step, finish))
                finish()  # For a program that writes nothing.
        elif self._is_random:
            with program.next_draw() as draw:
                results = self._read(self._execute, feeds, sizes, Run(program, draw))
        else:
            results = self._read(self._execute, feeds, sizes, plain or Run(program, 0))
        return list(map(self._to_host, results)) if self._to_host else results


class CompiledProgram:
    """A program planned for some fetches. Call it with feeds, in order or by name."""

    def __init__(self, program: Program, runner: Runner) -> None:
        self._program, self._runner, self._plain = program, runner, Run(program, 0)
        self.feeder, self.executable = runner.feeder, runner.executable

    def __call__(self, /, *values: Any, **named: Any) -> list[Array]:
        if named or len(values) != len(self.feeder.names):
            return self._runner.run(self._program, self._by_name(values, named))
        return self._runner.run(self._program, values, self._plain)

    def __repr__(self) -> str:
        return f"<CompiledProgram of {len(self._program.ops)} ops, fed {self.feeder.names}>"

    def _by_name(self, values: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        names = [variable.name for variable in self._program.inputs]
        if len(values) > len(names) or not named.keys().isdisjoint(names[: len(values)]):
            raise TypeError(
                f"expected one feed for each of {self.feeder.names}, "
                f"got {len(values)} in order and {list(named)} by name"
            )
        return self.feeder.arrange({**dict(zip(names, values, strict=False)), **named})
