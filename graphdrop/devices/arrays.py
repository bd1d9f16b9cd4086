"""Runs primitives one at a time on NumPy or CuPy. This is the reference for compiled code."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from graphdrop.base import philox
from graphdrop.base.errors import OutOfRangeError
from graphdrop.base.memory import Memory
from graphdrop.compiler.steps import REDUCTIONS, identity_of
from graphdrop.ir.op import Op
from graphdrop.ir.program import Run
from graphdrop.ir.sizes import Sizes, substitute
from graphdrop.ir.types import Array
from graphdrop.ir.variable import Variable
from graphdrop.ops.checks import axes_of
from graphdrop.ops.slicing import Bounds
from graphdrop.transforms.lowering import Lowered

# Scalar primitives go by NumPy's names, but for these.
_NUMPY_NAMES = {"less_than": "less"}
_MASK_BLOCKS_AT_ONCE = 1 << 14
_TERMS_AT_ONCE = 1 << 12


class Interpreter:
    """A lowered program, ready to run node by node in `memory`."""

    def __init__(self, lowered: Lowered, memory: Memory) -> None:
        self._lowered = lowered
        self._memory = memory
        self._primitives = Primitives(memory)

    def __call__(self, feeds: Sequence[Array], sizes: Sizes, run: Run) -> list[Array]:
        lowered, memory = self._lowered, self._memory
        updates = {op.inputs[0].name: op.inputs[1] for op in lowered.ops if op.writes}
        wanted = [*lowered.results, *updates.values()]
        with memory.active():
            values = self.evaluate(
                [op for op in lowered.ops if not op.writes], wanted, feeds, sizes, run
            )
            results = [memory.copy_in(values[variable]) for variable in lowered.results]
            new_state = {name: memory.copy_in(values[value]) for name, value in updates.items()}
        if new_state:
            run.program.state.replace(new_state, memory, run.finish)
        return results

    def evaluate(
        self,
        ops: Sequence[Op],
        wanted: Iterable[Variable],
        feeds: Sequence[Array],
        sizes: Sizes,
        run: Run,
    ) -> dict[Variable, Array]:
        """Run `ops`, letting go of each value after its last reader unless it is `wanted`."""
        lowered, xp = self._lowered, self._memory.xp
        state = run.program.state.resident([v.name for v in lowered.state], self._memory)
        declared = zip(lowered.feeds + lowered.state, [*feeds, *state], strict=True)
        values = {variable: array.reshape(sizes.of(variable.shape)) for variable, array in declared}
        last_reader: dict[Variable, Op | None] = {x: op for op in ops for x in op.inputs}
        last_reader.update(dict.fromkeys(wanted))
        with np.errstate(all="ignore"):
            for op in ops:
                (y,) = op.outputs
                if op.definition.host:
                    value = op.definition.host(run, **op.attrs)
                else:
                    attrs = {key: substitute(a, sizes.symbols) for key, a in op.attrs.items()}
                    value = self._primitives.apply(op, [values[x] for x in op.inputs], attrs)
                values[y] = xp.asarray(value, y.dtype)
                for x in op.inputs:
                    if last_reader[x] is op:
                        values.pop(x, None)
        return values


class Primitives:
    """A method for each primitive that is not simply the array library's function."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.xp = memory.xp

    def apply(self, op: Op, inputs: list[Array], attrs: dict[str, Any]) -> Array:
        if op.type == "guard":
            return self.guard(op, *inputs, **attrs)
        if op.type in REDUCTIONS:
            return self.reduce(op.type, inputs[0], attrs["dim"], attrs["keep_dim"])
        function = getattr(self, op.type, None) or getattr(
            self.xp, _NUMPY_NAMES.get(op.type, op.type)
        )
        return function(*inputs, **attrs)

    def fill_constant(self, shape: tuple[int, ...], dtype: str, value: float) -> Array:
        return self.xp.broadcast_to(self.xp.asarray(np.dtype(dtype).type(value)), shape)

    def constant(self, value: Array) -> Array:
        return value

    def iota(self, shape: tuple[int, ...], axis: int) -> Array:
        line = self.xp.arange(shape[axis], dtype=np.int64)
        trailing = len(shape) - 1 - axis % len(shape)
        return self.xp.broadcast_to(line.reshape((shape[axis],) + (1,) * trailing), shape)

    def cast(self, x: Array, dtype: str) -> Array:
        if x.dtype.kind != "f" or np.dtype(dtype).kind != "i":
            return x.astype(dtype)
        xp, limits, x = self.xp, np.iinfo(dtype), x.astype(np.float64)
        inside = xp.where(xp.abs(x) < -float(limits.min), x, 0).astype(dtype)
        return xp.where(x >= limits.max, limits.max, xp.where(x <= limits.min, limits.min, inside))

    def fmod(self, a: Array, b: Array) -> Array:
        if a.dtype.kind == "f":
            return self.xp.fmod(a, b)
        rest = self.xp.remainder(a, b)  # CuPy's fmod takes integers through float64.
        return self.xp.where((rest != 0) & ((a < 0) != (b < 0)), rest - b, rest)

    def truncate_divide(self, a: Array, b: Array) -> Array:
        return self.xp.floor_divide(a - self.fmod(a, b), b)

    def reduce(self, function: str, x: Array, dim: Any, keep_dim: bool) -> Array:
        axes = axes_of(dim, x.ndim)
        if function == "reduce_sum":
            wide = np.float64 if x.dtype.kind == "f" else x.dtype
            return x.sum(axis=axes, dtype=wide, keepdims=keep_dim)
        if x.size == 0:
            shape = x.sum(axis=axes, keepdims=keep_dim).shape
            return self.xp.full(shape, identity_of(function, x.dtype), x.dtype)
        return (x.max if function == "reduce_max" else x.min)(axis=axes, keepdims=keep_dim)

    def reshape(self, x: Array, shape: tuple[int, ...]) -> Array:
        return x.reshape(shape)

    def transpose(self, x: Array, perm: tuple[int, ...]) -> Array:
        return x.transpose(perm)

    def slice(self, x: Array, **slicing: Any) -> Array:
        return x[_subscript(x.ndim, **slicing)]

    def unslice(self, x: Array, shape: tuple[int, ...], **slicing: Any) -> Array:
        out = self.xp.zeros(shape, x.dtype)
        out[_subscript(x.ndim, **slicing)] = x
        return out

    def concat(self, *parts: Array, axis: int) -> Array:
        return self.xp.concatenate(parts, axis)

    def windows(self, x: Array, axis: int, size: int, stride: int, dilation: int) -> Array:
        taps = _taps(x.shape, axis, size, stride, dilation)
        return self.xp.stack([x[tap] for tap in taps], axis=-1)

    def overlap_add(self, x: Array, axis: int, length: int, stride: int, dilation: int) -> Array:
        shape = list(x.shape[:-1])
        shape[axis] = length
        out = self.xp.zeros(shape, x.dtype)
        for position, tap in enumerate(_taps(shape, axis, x.shape[-1], stride, dilation)):
            out[tap] += x[..., position]
        return out

    def take(self, x: Array, index: Array, axis: int) -> Array:
        return x[(builtins.slice(None),) * axis + (index,)]

    def put_add(self, x: Array, index: Array, axis: int, length: int) -> Array:
        """Sorts by index and sums each run, since CuPy's `add.at` adds in no fixed order."""
        xp, before, after = self.xp, x.shape[:axis], x.shape[axis + index.ndim :]
        order = xp.argsort(index.ravel(), kind="stable")
        places = index.ravel()[order]
        sums = x.reshape((math.prod(before), index.size, math.prod(after)))[:, order]
        reach = 1  # Each entry holds the sum of up to this many, ending with itself.
        while (in_run := places[reach:] == places[:-reach]).any():
            sums[:, reach:] += xp.where(in_run[:, None], sums[:, :-reach], 0)
            reach *= 2
        is_last = xp.ones(index.size, bool)
        is_last[:-1] = places[1:] != places[:-1]
        (ends,) = xp.nonzero(is_last)
        out = xp.zeros((sums.shape[0], length, sums.shape[2]), x.dtype)
        out[:, places[ends]] += sums[:, ends]
        return out.reshape((*before, length, *after))

    def dot(self, a: Array, b: Array) -> Array:
        if (depth := a.shape[-1]) <= _TERMS_AT_ONCE:
            return self.xp.matmul(a, b)
        # BLAS adds a matrix's product with a vector term by term, and so loses digits.
        cuts = (builtins.slice(k, k + _TERMS_AT_ONCE) for k in range(0, depth, _TERMS_AT_ONCE))
        return sum(self.xp.matmul(a[..., k], b[..., k, :]).astype(np.float64) for k in cuts)

    def guard(self, op: Op, x: Array, is_valid: Array, what: str, low: float, high: float) -> Array:
        if is_valid.all():
            return x
        position = tuple(np.argwhere(~self.memory.to_host(is_valid))[0].tolist())
        source = op.inputs[0]
        while source.producer and source.producer.type in ("reshape", "cast"):
            source = source.producer.inputs[0]
        place = f" at {list(position)}" if position else ""
        place += "" if source.kind == "result" else f" in {source.name!r}"
        value = self.memory.to_host(x)[position]
        raise OutOfRangeError(
            f"{what} {value!s}{place} is out of range: "
            f"expected {low} to {high}\n  built at {op.location}",
            what,
            value.item(),
        )

    def keep_mask(self, rate: Array, *counter: Array, **attrs: Any) -> Array:
        xp = self.xp
        high, low = philox.split_threshold(xp.floor(rate * 2.0**32 + 0.5).astype(np.int64))

        def keep(blocks: Array, pieces: Callable[[Array], Array]) -> Array:
            upper = pieces(blocks)
            kept, (tied, piece) = upper > high, xp.nonzero(upper == high)
            kept[tied, piece] = (
                pieces(blocks[tied] | philox.TIE)[xp.arange(len(tied)), piece] >= low
            )
            return kept

        return self._drawn(keep, bool, *counter, **attrs)

    def random_draws(self, *counter: Array, **attrs: Any) -> Array:
        def draws(blocks: Array, pieces: Callable[[Array], Array]) -> Array:
            upper = pieces(blocks).astype(np.int32) - 0x8000
            return upper * 0x10000 + pieces(blocks | philox.TIE)

        return self._drawn(draws, np.int32, *counter, **attrs)

    def _drawn(
        self,
        from_blocks: Callable[[Array, Callable[[Array], Array]], Array],
        dtype: type,
        key: Array,
        position: Array,
        shape: Any,
        stream: int,
        offset: int,
    ) -> Array:
        """`from_blocks(block numbers, what gives their 16-bit pieces)`, over a stream's blocks."""
        xp, count, per_block = self.xp, math.prod(shape), philox.DRAWS_PER_BLOCK
        if position.ndim:  # A row for each of several runs.
            where = (shape, stream, offset)
            return xp.stack([self._drawn(from_blocks, dtype, key, p, *where) for p in position])
        key = key.reshape(1).astype(np.uint64)
        position = position.reshape(1).astype(np.uint64) + (stream << philox.STEP_BITS)

        def pieces(blocks: Array) -> Array:
            return xp.stack(philox.philox(blocks, position, key), axis=1).view(np.uint16)

        first, end = offset // per_block, -(-(offset + count) // per_block)
        out = xp.empty((end - first, per_block), dtype)
        for start in range(first, end, _MASK_BLOCKS_AT_ONCE):
            length = min(_MASK_BLOCKS_AT_ONCE, end - start)
            blocks = xp.arange(length, dtype=np.uint64) + start
            out[start - first :][:length] = from_blocks(blocks, pieces)
        return out.ravel()[offset % per_block :][:count].reshape(shape)


def _subscript(
    rank: int, axes: Sequence[int], starts: Bounds, ends: Bounds, strides: Sequence[int] | None
) -> tuple[slice, ...]:
    index = [slice(None)] * rank
    for axis, *bounds in zip(axes, starts, ends, strides or [1] * len(axes), strict=True):
        index[axis] = slice(*bounds)
    return tuple(index)


def _taps(
    shape: Sequence[int], axis: int, size: int, stride: int, dilation: int
) -> list[tuple[slice, ...]]:
    """For each position within a window, the subscript that gives it for all windows."""
    reach = shape[axis] - (size - 1) * dilation
    starts = range(0, size * dilation, dilation)
    return [_subscript(len(shape), [axis], [at], [at + reach], [stride]) for at in starts]
