"""The primitives that draw. `base/philox.py` defines the bits."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from graphdrop.base import philox
from graphdrop.ir.definition import require_at_least
from graphdrop.ir.primitive import Kind, primitive
from graphdrop.ir.sizes import Dim, Shape
from graphdrop.ir.types import BOOL, INT32, Array, DType, TensorType
from graphdrop.ir.variable import Variable
from graphdrop.ops.checks import broadcast, dim_of, shape_of

_MASK_BLOCKS_AT_ONCE = 1 << 14


def _kept(xp: Any, rate: Array, *counter: Array, **attrs: Any) -> Array:
    high, low = philox.split_threshold(xp.floor(philox.threshold(rate)).astype(np.int64))

    def keep(blocks: Array, pieces: Callable[[Array], Array]) -> Array:
        upper = pieces(blocks)
        kept, (tied, piece) = upper > high, xp.nonzero(upper == high)
        if len(tied):
            lower = pieces(blocks[tied] | philox.TIE)
            kept[tied, piece] = lower[xp.arange(len(tied)), piece] >= low
        return kept

    return _over_blocks(xp, keep, bool, *counter, **attrs)


@primitive(Kind.RANDOM, reference=_kept, is_internal=True)
def keep_mask(
    rate: Variable, key: Variable, position: Variable, *, shape: Shape, stream: int, offset: Dim
) -> TensorType:
    """True, with chance 1 - `rate`, for each element from index `offset` of the stream on."""
    return _drawn(BOOL, key, position, shape, offset)


def _whole_draws(xp: Any, *counter: Array, **attrs: Any) -> Array:
    def draws(blocks: Array, pieces: Callable[[Array], Array]) -> Array:
        upper = pieces(blocks).astype(np.int32) - 0x8000
        return upper * 0x10000 + pieces(blocks | philox.TIE)

    return _over_blocks(xp, draws, np.int32, *counter, **attrs)


@primitive(Kind.RANDOM, reference=_whole_draws, is_internal=True)
def random_draws(
    key: Variable, position: Variable, *, shape: Shape, stream: int, offset: Dim
) -> TensorType:
    """The 32-bit draws that `keep_mask` compares with its rate, less 2**31 so as to fit int32."""
    return _drawn(INT32, key, position, shape, offset)


def _drawn(
    dtype: DType, key: Variable, position: Variable, shape: Shape, offset: Dim
) -> TensorType:
    """The axes of the keys and the positions, broadcast together, come first."""
    require_at_least(dim_of("offset", offset), 0, "the offset is negative")
    return TensorType(dtype, (*broadcast(key.shape, position.shape), *shape_of(shape)))


def _over_blocks(
    xp: Any,
    from_blocks: Callable[[Array, Callable[[Array], Array]], Array],
    dtype: type,
    key: Array,
    position: Array,
    shape: Any,
    stream: int,
    offset: int,
) -> Array:
    """`from_blocks(block numbers, what gives their 16-bit pieces)`, over a stream's blocks."""
    count, per_block = math.prod(shape), philox.DRAWS_PER_BLOCK
    if key.ndim or position.ndim:  # A row for each of several runs or turns.
        both = np.broadcast_shapes(key.shape, position.shape)
        key, position = xp.broadcast_to(key, both), xp.broadcast_to(position, both)
        rows = xp.empty((*key.shape, *shape), dtype)
        for i in range(len(rows)):
            counter = xp.asarray(key[i]), xp.asarray(position[i])
            rows[i] = _over_blocks(xp, from_blocks, dtype, *counter, shape, stream, offset)
        return rows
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
