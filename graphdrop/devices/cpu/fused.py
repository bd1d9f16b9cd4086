"""Chooses how a fused kernel is rendered at some sizes, and gives its call."""

from __future__ import annotations

import math
from collections.abc import Sequence

from graphdrop.compiler.steps import Kernel, Opcode
from graphdrop.compiler.views import Buffer
from graphdrop.devices.cpu.calling import Call
from graphdrop.devices.cpu.loops import has_series, vector_axis
from graphdrop.devices.cpu.rendering import LONGEST_KEPT_ROW, Renderer, Variant
from graphdrop.devices.cpu.target import Target
from graphdrop.devices.cpu.turning import TurningRenderer, turned_axes
from graphdrop.devices.cpu.windows import WindowRenderer, tile_of, tiled_axes
from graphdrop.ir.primitive import Primitive
from graphdrop.ir.sizes import Dim, Sizes, product
from graphdrop.ir.types import BOOL, FLOAT32
from graphdrop.ops import maximum, minimum

# Several vectors at once take longer to compile, which only a large kernel repays.
_MOST_LANES, _WORTH_WIDENING = 32, 1 << 14
# Even the lanes that are masked off make a load or a store straddle cache lines.
_FEWEST_LANES = 8


class FusedKernel:
    """Gives the call that runs any kernel of one pattern."""

    def __init__(self, kernel: Kernel, target: Target) -> None:
        self._kernel, self._target, self._lanes = kernel, target, target.lanes(FLOAT32)
        self._turned = turned_axes(kernel)
        self._axis = axis = self._turned[0] if self._turned else vector_axis(kernel, self._lanes)
        self._tiled = tiled_axes(kernel, axis)
        self._rendered: dict[Variant, tuple[str, list[Dim], Dim]] = {}
        steps = [
            kernel.body[i].function for phase in kernel.phases for i in phase.before + phase.loop
        ]
        self._work_per_vector = 2 if self._tiled else sum(map(_work_of, steps))

    def call(self, buffers: Sequence[Buffer], sizes: Sizes) -> Call:
        shape = sizes.of(self._kernel.shape)
        if (variant := self._variant(shape)) not in self._rendered:
            kind = WindowRenderer if self._tiled else TurningRenderer if self._turned else Renderer
            renderer = kind(self._kernel, self._target, self._axis, variant)
            counts = renderer.item_counts.values()
            self._rendered[variant] = renderer.render(), list(renderer.sizes), product(counts)
        source, dims, count = self._rendered[variant]
        items, lanes = sizes[count], min(variant.lanes, self._lanes)
        work = (math.prod(shape) // max(items * lanes, 1) + 1) * self._work_per_vector
        return Call(source, [*buffers, *sizes.of(dims)], items, work)

    def _variant(self, shape: Sequence[int]) -> Variant:
        if self._axis is None:
            return Variant(1)
        if self._turned:
            return Variant(self._lanes, tile=((self._turned[1], self._lanes),))
        if self._tiled:
            return Variant(self._lanes, tile=tile_of(self._kernel, self._tiled, shape))
        keeps_rows = self._kernel.serial == {self._axis} and shape[self._axis] <= LONGEST_KEPT_ROW
        if self._kernel.shape[self._axis] in range(_FEWEST_LANES + 1):
            return Variant(min(self._lanes, _FEWEST_LANES), keeps_rows)
        if shape[self._axis] >= _WORTH_WIDENING and _is_on_flags(self._kernel, self._axis):
            return Variant(self._target.vector_bytes)
        return Variant(widest_lanes(self._kernel, self._target, self._axis, shape), keeps_rows)


def widest_lanes(kernel: Kernel, target: Target, axis: int, shape: Sequence[int]) -> int:
    lanes = target.lanes(FLOAT32)
    widest = min(4 * lanes, _MOST_LANES)
    is_large = shape[axis] >= 2 * widest and math.prod(shape) >= _WORTH_WIDENING
    # A running maximum waits for itself, as a series does, and is the same in any order.
    folds = {step.combiner for step in kernel.body if step.is_reduction and axis in kernel.serial}
    has_chain = has_series(kernel, axis) or (folds and folds <= {maximum, minimum})
    return widest if is_large and has_chain else lanes


def _is_on_flags(kernel: Kernel, axis: int) -> bool:
    """Whether it only streams booleans, of which a vector holds one in each byte."""
    accesses = (step.access for step in kernel.body if step.access)
    is_stream = all(a.strides[axis] == 1 and not a.buffer.is_packed for a in accesses)
    return is_stream and not kernel.serial and all(step.dtype == BOOL for step in kernel.body)


def _work_of(function: Primitive | Opcode) -> int:
    if isinstance(function, Primitive):
        return 10 if function.is_costly else 1
    return {"literal": 0, "index": 1, "load": 2}.get(function, 3)
