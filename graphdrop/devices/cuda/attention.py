"""Attention and its gradient by blocks of queries, so that few scores are in memory at once.

The op's own formula is compiled as a plan for one block. Each block's inputs are copied in, and
its results out. A block is consecutive in the scores, so its mask is the whole's at an offset.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from graphdrop import ops
from graphdrop.compiler.plan import Plan
from graphdrop.compiler.steps import Opaque, Step
from graphdrop.compiler.views import Buffer, View
from graphdrop.devices.cuda.blocks import blocks
from graphdrop.devices.cuda.calling import Call
from graphdrop.devices.cuda.copies import adding, copying
from graphdrop.devices.cuda.matmul import Gemm
from graphdrop.ir.definition import OpDef
from graphdrop.ir.op import Origin, needed_ops
from graphdrop.ir.scope import Building
from graphdrop.ir.sizes import Dim, Sizes, symbol
from graphdrop.ir.types import FLOAT16, TensorType
from graphdrop.ir.variable import Variable
from graphdrop.ops.attention import Given
from graphdrop.ops.primitives.casting import widened
from graphdrop.transforms.lowering import Expansion, Lowered

BLOCK_SCORES = 1 << 26

# Where a block starts on an axis, its size there, and its first row among those of its run.
_START, _SIZE, _FIRST = "#block.start{}", "#block.size{}", "#block.first"
# What a step comes to at some sizes.
_Stage: TypeAlias = Callable[[Sizes], Sequence[Any]]


class Attention:
    """An `attention` or `attention_gradient` that was taken whole."""

    def __init__(
        self,
        step: Opaque,
        make_plan: Callable[[Lowered], Plan],
        translate: Callable[[Step], _Stage],
    ) -> None:
        self._outside = {*step.reads, *step.writes}
        count = len(step.inputs) - len(step.attrs["given"])
        *by_query, k, v = step.inputs[:count]
        more = Given.of(step.attrs["given"], step.inputs[count:])
        # The axes that blocks are cut along: the stack's, and then the queries.
        self._shape = step.outputs[0].shape[:-1]
        self._run_axes = len(more.position.shape) if more.position else 0
        rank, stack = len(self._shape), self._shape[:-1]
        inputs = [_cut(x.broadcast((*self._shape, x.shape[-1])), rank) for x in by_query]
        inputs += [_cut(x.broadcast((*stack, *x.shape[-2:])), rank - 1) for x in (k, v)]
        for x in step.inputs[count:]:
            if x is more.position or not x.shape:
                inputs.append(_cut(x, len(x.shape)))
            else:  # It stays small along the axes that it is broadcast on.
                axes = x.broadcast((*self._shape, k.shape[-2])).axes
                inputs.append(
                    _cut(x.with_axes([(1, 0) if by == 0 else (n, by) for n, by in axes]), rank)
                )
        self._keys, self._plan = k.shape[-2], make_plan(_formula(step, inputs, count))
        read = {buffer for each in self._plan.steps for buffer in each.reads}
        fed = [(b, x) for b, x in zip(self._plan.feeds, inputs, strict=True) if b in read]
        self._scalars = {b: x.buffer for b, x in fed if not x.shape}
        self._stages: list[_Stage] = [
            copying(View.of(b, x.shape), x).calls for b, x in fed if x.shape
        ]
        self._stages += map(translate, self._plan.setup + self._plan.steps)
        # Every block of a head's queries has a part in the gradients of its keys and values.
        shared = [False] + [step.definition is ops.attention_gradient] * (len(step.outputs) - 1)
        self._stores, self._sums = [], []
        for y, result, is_shared in zip(step.outputs, self._plan.results, shared, strict=True):
            target = _cut(y, rank - is_shared)
            self._stores.append(copying(target, result).calls)
            self._sums.append(adding(target, result).calls if is_shared else self._stores[-1])

    def calls(self, sizes: Sizes) -> list[Call | Gemm]:
        shape, calls = sizes.of(self._shape), []
        for block in blocks(shape, BLOCK_SCORES // max(sizes[self._keys], 1)):
            own = {_FIRST: block.first % max(math.prod(shape[self._run_axes :]), 1)}
            own |= {_START.format(axis): at for axis, at in enumerate(block.start)}
            own |= {_SIZE.format(axis): size for axis, size in enumerate(block.shape)}
            inside = Sizes({**sizes.symbols, **own})
            stages = self._stages + (self._sums if block.start[-1] else self._stores)
            found = [call for stage in stages for call in stage(inside)]
            scratch = self._scratch({b for call in found for b in call.buffers}, inside)
            calls += [call.renamed(scratch) for call in found]
        return calls

    def _scratch(self, used: set[Buffer], sizes: Sizes) -> dict[Buffer, Buffer]:
        """One block's own buffers, whose sizes are numbers."""
        own = {
            b: Buffer("temporary", b.dtype, sizes[b.size], is_packed=b.is_packed)
            for b in used - self._outside
        }
        for life in self._plan.lifetimes:
            own |= {
                buffer: own[life.buffers[0]] for buffer in life.buffers if life.buffers[0] in own
            }
        return own | self._scalars


def _cut(view: View, axes: int) -> View:
    """A block's part of `view`, whose first `axes` are those of the blocks."""
    own, shift = view.axes, list[Dim]()
    for axis, (size, stride) in enumerate(own[:axes]):
        if size != 1:
            own[axis] = symbol(_SIZE.format(axis)), stride
            shift.append(symbol(_START.format(axis)) * stride)
    return view.with_axes(own, sum(shift))


def _formula(step: Opaque, inputs: Sequence[View], count: int) -> Lowered:
    """The op on one block. `inputs` has `count` operands, and then the optional ones."""
    origin, attrs = step.origins[0], dict(step.attrs)
    graph = _InBlock(all(x.buffer.dtype == FLOAT16 for x in inputs[count - 3 : count]))
    types = (TensorType(x.buffer.dtype, x.shape) for x in inputs)
    feeds = [graph.declare(f"x{i}", type, "input", origin.location) for i, type in enumerate(types)]
    with Building(graph, origin):
        wide = [widened(x) for x in feeds]
        operands, more = wide[:count], dict(zip(attrs["given"], wide[count:], strict=True))
        q, k, _ = operands[-3:]
        if attrs["causal"]:
            row, column = (ops.iota(shape=(q.shape[-2], k.shape[-2]), axis=a) for a in (0, 1))
            is_seen = column <= row + symbol(_START.format(q.ndim - 2))
            if "mask" in more and "fill" in more:
                more["fill"] = ops.where(is_seen, more["fill"], -math.inf)
            else:
                more.pop("fill", None)
            more["mask"] = more["mask"] & is_seen if "mask" in more else is_seen
        offset = attrs["offset"] + symbol(_FIRST) * k.shape[-2]
        attrs |= {"given": tuple(more), "causal": False, "offset": offset}
        results = list(graph.append(step.definition, [*operands, *more.values()], attrs, origin))
    return Lowered(needed_ops(graph.ops, results), feeds, [], results, [], graph)


class _InBlock(Expansion):
    """With float16 inputs, each product's operands are rounded to float16, for tensor cores."""

    def __init__(self, is_float16: bool) -> None:
        super().__init__()
        self._is_float16 = is_float16

    def append(
        self,
        definition: OpDef,
        inputs: Sequence[Variable],
        attrs: Mapping[str, Any],
        origin: Origin,
        names: Sequence[str] = (),
    ) -> tuple[Variable, ...]:
        if definition is ops.guard:  # The rate has been checked, and a check waits for the GPU.
            return (inputs[0],)
        if definition is ops.dot and self._is_float16:
            inputs = [widened(x.astype(FLOAT16)) for x in inputs]
        return super().append(definition, inputs, attrs, origin)
