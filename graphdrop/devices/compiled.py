"""What running a plan takes on any device: memory for each buffer, and a table of addresses."""

from __future__ import annotations

import ctypes
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NoReturn, TypeAlias

import numpy as np

from graphdrop.base.bounded import BoundedCache
from graphdrop.base.errors import OutOfRangeError
from graphdrop.base.garbage import collection_paused
from graphdrop.base.memory import CACHE_LINE, Memory
from graphdrop.compiler.abilities import Abilities
from graphdrop.compiler.ordering import recipes
from graphdrop.compiler.plan import Plan, make_plan
from graphdrop.compiler.steps import Pack, Step
from graphdrop.compiler.views import Buffer
from graphdrop.devices.interpreter import Interpreter
from graphdrop.devices.memo import constants_of, remembered, token
from graphdrop.devices.weights import Unpacker, Weights
from graphdrop.ir.op import needed_ops, nested_ops
from graphdrop.ir.program import Run
from graphdrop.ir.sizes import Sizes
from graphdrop.ir.state import Pin, State
from graphdrop.ir.types import Array
from graphdrop.ops.primitives.effects import guard
from graphdrop.transforms.lowering import Lowered, as_primitives

# Where each of `plan.buffers` is. Feeds and results move from one run to the next.
Addresses: TypeAlias = "ctypes.Array[ctypes.c_int64]"
# Runs some steps on the current addresses, and says whether all their guards passed. If so,
# it ends with the `NativeCall`s that it is given, in one go with its writes to state.
Launch: TypeAlias = Callable[..., bool]

_BINDINGS_KEPT = 128
_SMALLEST_SHARED_CONSTANT = 1 << 20


@dataclass(slots=True)
class _Binding:
    """A plan with its sizes filled in. It holds no large array, so keeping it costs little."""

    addresses: Addresses
    setup: dict[Step, Launch]
    # The steps: first any parts after which a signal's handler may run, and then the rest.
    parts: list[Launch]
    launch: Launch
    # For each result: its place among the addresses, and what makes an array for it.
    results: list[tuple[int, Callable[[], Array]]]
    # The temporaries' places among the addresses, and their offsets in an arena of that size.
    places: Array
    offsets: Array
    arena_bytes: int
    # The host's scalars, 8 bytes apart, where kernels read them, and what computes each.
    scalars: Array
    uploaded: Array
    writers: list[tuple[memoryview, Callable[[Run], Any]]]
    # What the addresses were last made for: an arena's address, and a version of the state.
    arena: int = -1
    version: int = -1


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.bindings = BoundedCache[Sizes, _Binding](_BINDINGS_KEPT)


class CompiledPlan(ABC):
    """A lowered program as native code. A device supplies `_prepare`."""

    @collection_paused()
    def __init__(
        self, lowered: Lowered, memory: Memory, abilities: Abilities, device_key: str = ""
    ) -> None:
        """Given a `device_key`, which must tell its `abilities`, the plan is kept on disk."""
        is_kept = bool(lowered.key and device_key)

        def planned() -> tuple[Plan, dict[Buffer, bytes], str]:
            plan = make_plan(lowered, abilities)
            return plan, recipes(plan.setup), token() if is_kept else ""

        key = ["plan", lowered.key, device_key]
        self.plan, digests, self._key = (
            remembered(key, planned, constants_of(lowered.ops)) if is_kept else planned()
        )
        self.places = {buffer: place for place, buffer in enumerate(self.plan.buffers)}
        self._lowered, self.declined = lowered, lowered.declined
        self._memory = memory
        self._hosts, constants = (
            [buffer for buffer in self.places if buffer.kind == kind]
            for kind in ("host", "constant")
        )
        self._written = {op.inputs[0].name for op in lowered.ops if op.writes}
        self._constants = {buffer: _resident(buffer.source, memory) for buffer in constants}
        self._weights = Weights(self.plan, digests, memory, self._written)
        self._thread, self._recycler, self._round = _PerThread(), memory.recycler, -1
        weakref.finalize(self, self._recycler.release).atexit = False

    @abstractmethod
    def source(self, step: Step, sizes: Sizes) -> str:
        """The code generated for a step, or "" if it needs none."""

    @abstractmethod
    def _prepare(self, steps: Sequence[Step], sizes: Sizes, addresses: Addresses) -> Launch:
        """Do all that can fail, such as compiling, and return what runs the steps."""

    def _pauses(self, sizes: Sizes) -> list[int]:
        """The steps before which a long run stops to let Ctrl-C in. No write comes before any."""
        return []

    def _unpacker(self, step: Pack) -> Unpacker | None:
        """What gives back the array that `step` packs, if it packs all of one."""
        return None

    def _wait(self) -> None:  # noqa: B027 (a device that runs ahead of the host overrides it)
        """Return once all that was launched has finished."""

    def __call__(
        self,
        feeds: Sequence[Array],
        sizes: Sizes,
        run: Run,
        instead: Callable[[_Binding], bool] | None = None,
    ) -> list[Array]:
        """One run. `instead` takes the place of launching the steps, once all is in place."""
        state, recycler, bindings = run.program.state, self._recycler, self._thread.bindings
        if self._round == recycler.round:
            recycler.end_round()
        self._round = recycler.round
        # The binding and the arena are this run's alone, even if a signal's handler makes another.
        binding = bindings.pop(sizes, None) or self._bind(sizes)
        arena, pin = recycler.arena(binding.arena_bytes), state.pin
        if binding.arena != arena.address:
            self._place_temporaries(binding, arena.address)
        if binding.version != state.version:
            pin = self._point_at(state, binding, sizes)
        addresses, address = binding.addresses, self._memory.address
        for place, feed in enumerate(feeds):
            addresses[place] = address(feed)
        results = []
        for place, make in binding.results:
            results.append(make())
            addresses[place] = address(results[-1])
        if self._hosts:
            for slot, compute in binding.writers:
                slot[0] = compute(run)
            self._memory.upload(binding.scalars, binding.uploaded)
        if instead:
            passed = instead(binding)
        elif binding.parts and not self._launch_parts(state, binding, sizes):
            passed = False
        elif self._written:  # Other plans may have derived something from the old values.
            binding.version = state.version = state.version + 1
            passed = binding.launch(run.finish)
        else:
            passed = binding.launch()
        bindings[sizes] = binding
        if arena.is_kept:
            recycler.idle_arenas.append(arena)
        del pin
        if not passed:
            self._explain_failure(feeds, sizes, run)
        return results

    def time_steps(self, feeds: Sequence[Array], sizes: Sizes, run: Run, runs: int) -> Array:
        """The seconds that each step takes, a row per run. The steps do update the state."""
        seconds = np.zeros((runs, len(self.plan.steps)))

        def timed(binding: _Binding) -> bool:
            timer = self._timer(sizes, binding.addresses)
            return all(map(timer, [seconds[0], *seconds]))  # The first turn only warms up.

        self(feeds, sizes, run, timed)
        return seconds

    def _timer(self, sizes: Sizes, addresses: Addresses) -> Launch:
        """A launch of all the steps, which fills the array that it is given with their times."""
        launches = [self._prepare([step], sizes, addresses) for step in self.plan.steps]

        def one_by_one(seconds: Array) -> bool:
            for i, launch in enumerate(launches):
                start = time.perf_counter()
                passed = launch()
                self._wait()
                seconds[i] = time.perf_counter() - start
                if not passed:
                    return False
            return True

        return one_by_one

    def _launch_parts(self, state: State, binding: _Binding, sizes: Sizes) -> bool:
        """A signal's handler may change the state between two. A step then starts again, whole."""
        passed = all(part() for part in binding.parts)
        if self._written and binding.version != state.version:
            self._point_at(state, binding, sizes)
            steps = self.plan.steps[: self._pauses(sizes)[-1]]
            return self._prepare(steps, sizes, binding.addresses)()
        return passed

    def _bind(self, sizes: Sizes) -> _Binding:
        memory, steps = self._memory, self.plan.steps
        self._thread.bindings.make_room()
        offsets, end = self.plan.arena(sizes)
        addresses = (ctypes.c_int64 * len(self.places))()
        for buffer, array in self._constants.items():
            addresses[self.places[buffer]] = memory.address(array)
        scalars = np.zeros(len(self._hosts), np.int64)
        uploaded = memory.adopt(scalars, scalars.dtype)
        for i, buffer in enumerate(self._hosts):
            addresses[self.places[buffer]] = memory.address(uploaded) + 8 * i
        spans = pairwise([0, *self._pauses(sizes), len(steps)])
        *parts, launch = (
            self._prepare(steps[start:stop], sizes, addresses) for start, stop in spans
        )
        return _Binding(
            addresses=addresses,
            setup={step: self._prepare([step], sizes, addresses) for step in self.plan.setup},
            parts=parts,
            launch=launch,
            results=[
                (self.places[y.buffer], memory.allocator(sizes.of(y.shape), y.buffer.dtype))
                for y in self.plan.results
            ],
            places=np.array([self.places[buffer] for buffer in offsets], np.int64),
            offsets=np.array(list(offsets.values()), np.int64),
            arena_bytes=end + CACHE_LINE,
            scalars=scalars,
            uploaded=uploaded,
            writers=[
                (scalars[i:].view(host.dtype).data, _host_function(host))
                for i, host in enumerate(self._hosts)
            ],
        )

    def _place_temporaries(self, binding: _Binding, arena: int) -> None:
        np.asarray(binding.addresses)[binding.places] = binding.offsets + arena
        binding.arena = arena

    def _point_at(self, state: State, binding: _Binding, sizes: Sizes) -> Pin:
        def set_up(step: Step, arrays: Mapping[Buffer, Array]) -> None:
            self._point(binding, arrays)
            binding.setup[step]()
            self._wait()  # The arrays may be freed next, or read by another thread.

        with state.lock:
            self._point(binding, self._weights.arrays(state, sizes, set_up, self._unpacker))
            binding.version = state.version
            return state.pin

    def _point(self, binding: _Binding, arrays: Mapping[Buffer, Array]) -> None:
        for buffer, array in arrays.items():
            binding.addresses[self.places[buffer]] = self._memory.address(array)

    def _explain_failure(self, feeds: Sequence[Array], sizes: Sizes, run: Run) -> NoReturn:
        """Kernels only report that a check failed. The reference says which, and on what."""
        lowered = as_primitives(self._lowered)
        guards = [op for op in nested_ops(lowered.ops) if op.definition is guard]
        ops = needed_ops(lowered.ops, (), {*guards, *(op for op in lowered.ops if op.body)})
        Interpreter(lowered, self._memory).evaluate(ops, (), feeds, sizes, run)
        places = ", ".join(f"the {op.attrs['what']} at {op.location}" for op in guards)
        raise OutOfRangeError(f"a computed value is just out of range, among: {places}")


def _resident(constant: Array, memory: Memory) -> Array:
    """A small one is worth a copy that starts on a cache line. Plans share a large one."""
    is_large = constant.nbytes >= _SMALLEST_SHARED_CONSTANT
    return memory.adopt(constant, constant.dtype) if is_large else memory.copy_in(constant)


def _host_function(buffer: Buffer) -> Callable[[Run], Any]:
    definition, attrs = buffer.source
    function: Callable[..., Any] = definition.host
    return (lambda run: function(run, **attrs)) if attrs else function
