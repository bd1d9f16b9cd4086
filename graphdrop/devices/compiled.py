"""What running a plan takes on any device: memory for each buffer, and a table of addresses."""

from __future__ import annotations

import ctypes
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeAlias

import numpy as np

from graphdrop.compiler.lowering import Lowered
from graphdrop.compiler.plan import make_plan
from graphdrop.compiler.steps import Step
from graphdrop.compiler.views import Buffer
from graphdrop.devices.arrays import Interpreter
from graphdrop.ir.op import needed_ops
from graphdrop.ir.program import Run
from graphdrop.ir.sizes import Sizes
from graphdrop.ir.state import State
from graphdrop.ir.types import Array, DType
from graphdrop.memory import CACHE_LINE, Memory

# Where each of `plan.buffers` is. Feeds and results move from one run to the next.
Addresses: TypeAlias = "ctypes.Array[ctypes.c_int64]"
# Runs every step on the current addresses, and says whether all the guards passed. If so,
# it ends with the `NativeCall`s that it is given, in one go with its writes to state.
Launch: TypeAlias = Callable[..., bool]

_BINDINGS_KEPT = 128


@dataclass(slots=True)
class _Binding:
    """A plan with its sizes filled in."""

    addresses: Addresses
    setup: Launch
    launch: Launch
    # For each result: its place among the addresses, and what makes an array for it.
    results: list[tuple[int, Callable[[], Array]]]
    # The state's version, and its arrays, which must outlive their addresses here.
    version: int = -1
    weights: dict[Buffer, Array] = field(default_factory=dict)


class _Workspace(threading.local):
    """Scratch memory. Each thread has its own, so that many can run one plan at once."""

    def __init__(self, hosts: Sequence[Buffer], memory: Memory) -> None:
        self.arena: Array = None
        self.bindings: dict[Sizes, _Binding] = {}
        self.recycled: dict[int, list[Array]] = {}
        # The host's scalars, 8 bytes apart, and where kernels read them.
        self.scalars = np.zeros(len(hosts), np.int64)
        self.uploaded = memory.adopt(self.scalars, self.scalars.dtype)
        self.writers = [
            (self.scalars[i:].view(host.dtype).data, _host_function(host))
            for i, host in enumerate(hosts)
        ]


class CompiledPlan(ABC):
    """A lowered program as native code. A device supplies `_prepare`."""

    def __init__(self, lowered: Lowered, memory: Memory, axes_per_span: int = 1) -> None:
        self.plan = make_plan(lowered, axes_per_span)
        self.places = {buffer: place for place, buffer in enumerate(self.plan.buffers)}
        self._lowered = lowered
        self._memory = memory
        self._state, self._hosts, self._derived, constants = (
            [buffer for buffer in self.places if buffer.kind == kind]
            for kind in ("state", "host", "derived", "constant")
        )
        self._written = {op.inputs[0].name for op in lowered.ops if op.writes}
        self._constants = {buffer: memory.copy_in(buffer.source) for buffer in constants}
        self._workspace = _Workspace(self._hosts, memory)
        # A version of the state, and its arrays together with those derived from them.
        self._weights: tuple[int, dict[Buffer, Array]] = -1, {}

    @abstractmethod
    def source(self, step: Step, sizes: Sizes) -> str:
        """The code generated for a step, or "" if it needs none."""

    @abstractmethod
    def _prepare(self, steps: Sequence[Step], sizes: Sizes, addresses: Addresses) -> Launch:
        """Do all that can fail, such as compiling, and return what runs the steps."""

    def _wait(self) -> None:  # noqa: B027 (a device that runs ahead of the host overrides it)
        """Return once all that was launched has finished."""

    def _inspect(self, weights: Mapping[Buffer, Array], version: int) -> None:  # noqa: B027
        """Learn what helps of the weights, before a first run on them at some sizes."""

    def __call__(self, feeds: Sequence[Array], sizes: Sizes, run: Run) -> list[Array]:
        workspace, state = self._workspace, run.program.state
        binding = workspace.bindings.get(sizes) or self._bind(sizes)
        if binding.version != state.version:
            self._point_at(state, binding, sizes)
        addresses, address = binding.addresses, self._memory.address
        for place, feed in enumerate(feeds):
            addresses[place] = address(feed)
        results = []
        for place, allocate in binding.results:
            results.append(allocate())
            addresses[place] = address(results[-1])
        if self._hosts:
            for slot, compute in workspace.writers:
                slot[0] = compute(run)
            self._memory.upload(workspace.scalars, workspace.uploaded)
        if self._written:  # Other plans may have derived something from the old values.
            binding.version = state.version = state.version + 1
        if not (binding.launch(run.finish) if self._written else binding.launch()):
            self._explain_failure(feeds, sizes, run)
        return results

    def time_steps(self, feeds: Sequence[Array], sizes: Sizes, run: Run, runs: int) -> Array:
        """The seconds that each step takes, a row per run. The steps do update the state."""
        results = self(feeds, sizes, run)  # The addresses point into these.
        addresses = self._workspace.bindings[sizes].addresses
        launches = [self._prepare([step], sizes, addresses) for step in self.plan.steps]
        seconds = np.zeros((runs, len(launches)))
        for row in seconds:
            for i, launch in enumerate(launches):
                start = time.perf_counter()
                passed = launch()
                self._wait()
                row[i] = time.perf_counter() - start
                if not passed:
                    self._explain_failure(feeds, sizes, run)
        del results
        return seconds

    def _bind(self, sizes: Sizes) -> _Binding:
        workspace, memory = self._workspace, self._memory
        offsets, end = {}, 0
        for slot in self.plan.slots(sizes):
            offsets.update(dict.fromkeys(slot, end))
            # The spare line keeps buffers whose size is a power of two out of each other's sets.
            end += (max(sizes[buffer.nbytes] for buffer in slot) // CACHE_LINE + 2) * CACHE_LINE
        if workspace.arena is None or workspace.arena.size < end:
            workspace.bindings.clear()
            workspace.arena = None  # Let go of the old before asking for the new.
            workspace.arena = memory.empty((end,), np.dtype(np.uint8))
        elif len(workspace.bindings) >= _BINDINGS_KEPT:
            del workspace.bindings[next(iter(workspace.bindings))]
        addresses = (ctypes.c_int64 * len(self.places))()
        for buffer, offset in offsets.items():
            addresses[self.places[buffer]] = memory.address(workspace.arena) + offset
        for buffer, array in self._constants.items():
            addresses[self.places[buffer]] = memory.address(array)
        for i, buffer in enumerate(self._hosts):
            addresses[self.places[buffer]] = memory.address(workspace.uploaded) + 8 * i
        results = [
            (self.places[view.buffer], self._allocator(i, sizes.of(view.shape), view.buffer.dtype))
            for i, view in enumerate(self.plan.results)
        ]
        setup, launch = (
            self._prepare(s, sizes, addresses) for s in (self.plan.setup, self.plan.steps)
        )
        binding = _Binding(addresses, setup, launch, results)
        workspace.bindings[sizes] = binding
        return binding

    def _allocator(self, result: int, shape: tuple[int, ...], dtype: DType) -> Callable[[], Array]:
        recycled = self._workspace.recycled.setdefault(result, [])
        return self._memory.allocator(shape, dtype, recycled)

    def _point_at(self, state: State, binding: _Binding, sizes: Sizes) -> None:
        memory = self._memory
        with state.lock:
            version, weights = self._weights
            if is_stale := version != state.version:
                names = [buffer.source for buffer in self._state]
                weights = dict(
                    zip(self._state, state.resident(names, memory, self._written), strict=True)
                )
                weights |= {b: memory.empty((sizes[b.size],), b.dtype) for b in self._derived}
            for buffer, array in weights.items():
                binding.addresses[self.places[buffer]] = memory.address(array)
            if is_stale and self.plan.setup:
                binding.setup()
                self._wait()  # Another thread may be the first to read the results.
            self._inspect(weights | self._constants, state.version)
            self._weights = binding.version, binding.weights = state.version, weights
        for other in self._workspace.bindings.values():
            if other.version != binding.version:
                other.weights = {}  # They will look again before they run.

    def _explain_failure(self, feeds: Sequence[Array], sizes: Sizes, run: Run) -> NoReturn:
        """Kernels only report that a check failed. The reference says which, and on what."""
        guards = [op for op in self._lowered.ops if op.type == "guard"]
        ops = needed_ops(self._lowered.ops, (), set(guards))
        Interpreter(self._lowered, self._memory).evaluate(ops, (), feeds, sizes, run)
        places = ", ".join(f"the {op.attrs['what']} at {op.location}" for op in guards)
        raise ValueError(f"a computed value is just out of range, among: {places}")


def _host_function(buffer: Buffer) -> Callable[[Run], Any]:
    function, attrs = buffer.source.definition.host, buffer.source.attrs
    return (lambda run: function(run, **attrs)) if attrs else function
