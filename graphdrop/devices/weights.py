"""The arrays that a plan takes from the state, and those that its set-up derives from them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import TypeAlias

from graphdrop.base.memory import BYTE, Memory
from graphdrop.compiler.plan import Plan
from graphdrop.compiler.steps import Pack, Step
from graphdrop.compiler.views import Buffer
from graphdrop.ir.sizes import Sizes
from graphdrop.ir.state import State
from graphdrop.ir.types import Array

# (the packed array, a shape) -> the array that was packed.
Unpacker: TypeAlias = Callable[[Array, tuple[int, ...]], Array]

_FEWEST_BYTES_GIVEN_UP = 1 << 16


class Weights:
    """Plans share what they derive, by its recipe, for as long as the state stays the same."""

    def __init__(
        self, plan: Plan, recipes: Mapping[Buffer, bytes], memory: Memory, written: Collection[str]
    ) -> None:
        self._setup, self._memory, self._written = plan.setup, memory, written
        used = dict.fromkeys(b for step in plan.steps for b in step.reads + step.writes)
        self._state = [buffer for buffer in used if buffer.kind == "state"]
        self._keys = {b: (memory, recipes[b]) for b in used if b.kind == "derived"}

    def arrays(
        self,
        state: State,
        sizes: Sizes,
        set_up: Callable[[Step, Mapping[Buffer, Array]], None],
        unpacker: Callable[[Pack], Unpacker | None],
    ) -> dict[Buffer, Array]:
        """Those that each run reads. Hold the state's lock.

        Set-up goes a step at a time, and the state then gives up a weight that is only needed
        packed. So a model never holds all its weights twice.
        """
        memory = self._memory
        live = state.resident([buffer.source for buffer in self._state], memory, self._written)
        shared, arrays = state.derived(), dict[Buffer, Array]()
        steps = self._steps_for({b for b, key in self._keys.items() if key not in shared})
        last_reader = {buffer: step for step in steps for buffer in step.reads}
        kept = [b for step in steps for b in step.writes if b in self._keys]
        homes = memory.together([sizes[b.nbytes] for b in kept])
        for step in steps:
            for buffer in step.reads:
                if buffer.kind == "state" and buffer not in arrays:
                    arrays[buffer] = state.borrowed(buffer.source, memory)
            for b in step.writes:
                arrays[b] = (
                    next(homes) if b in self._keys else memory.empty((sizes[b.nbytes],), BYTE)
                )
            set_up(step, arrays)
            for buffer in filter(self._keys.__contains__, step.writes):
                shared.setdefault(self._keys[buffer], arrays[buffer])
            if isinstance(step, Pack) and (source := step.b.buffer).kind == "state":
                is_large = arrays[source].nbytes >= _FEWEST_BYTES_GIVEN_UP
                if is_large and (unpack := unpacker(step)):
                    packed, shape = shared[self._keys[step.out]], arrays[source].shape
                    state.give_up(source.source, partial(unpack, packed, shape))
            arrays = {b: x for b, x in arrays.items() if last_reader.get(b, step) is not step}
        derived = {buffer: shared[key] for buffer, key in self._keys.items()}
        return dict(zip(self._state, live, strict=True)) | derived

    def _steps_for(self, wanted: set[Buffer]) -> list[Step]:
        steps = []
        for step in reversed(self._setup if wanted else ()):
            if not wanted.isdisjoint(step.writes):
                steps.append(step)
                wanted.update(step.reads)
        return steps[::-1]
