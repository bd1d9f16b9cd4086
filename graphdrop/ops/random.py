"""Dropout, and the draws that its family shares. `base/philox.py` defines the bits."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from graphdrop.base import philox
from graphdrop.base.arguments import checked_integer, choice, flag
from graphdrop.ir.definition import OpDef, op
from graphdrop.ir.sizes import Dim, Shape
from graphdrop.ir.types import FLOAT64, INT64
from graphdrop.ir.variable import Variable
from graphdrop.ops.checks import FLOATS, axes_of, common_dtype, same_shape
from graphdrop.ops.elementwise import scale
from graphdrop.ops.primitives.casting import widened
from graphdrop.ops.primitives.draws import keep_mask, random_draws
from graphdrop.ops.primitives.reductions import Axes
from graphdrop.ops.primitives.scalar import where
from graphdrop.ops.primitives.sources import run_position, run_seed
from graphdrop.ops.promotion import as_variable
from graphdrop.ops.rates import checked_rate
from graphdrop.schedules import Schedule

DOWNGRADE, UPSCALE = IMPLEMENTATIONS = ("downgrade_in_infer", "upscale_in_train")


def mask_shape(shape: Shape, axis: Axes) -> Shape:
    """The shape of a mask that varies along `axis` of `shape`, and is shared along the rest."""
    varies = axes_of(axis, len(shape))
    return tuple(size if i in varies else 1 for i, size in enumerate(shape))


class Draws(NamedTuple):
    """Where an op's randomness comes from: afresh on each run or, given a `seed`, the same."""

    shape: Shape
    seed: int | None
    stream: int
    offset: Dim

    @classmethod
    def of(cls, x: Variable, seed: Any, axis: Axes, stream: Any, offset: Dim) -> Draws:
        """The draws for `x`, from the attributes that the whole family has."""
        common_dtype(FLOATS, x)
        seed = None if seed is None else checked_integer("seed", seed, 64)
        stream = checked_integer("stream", stream, philox.STREAM_BITS)
        return cls(mask_shape(x.shape, axis), seed, stream, offset)

    def mask(self, rate: float | Variable) -> Variable:
        """Which elements to keep."""
        return self._through(keep_mask, as_variable(rate, FLOAT64))

    def integers(self) -> Variable:
        return self._through(random_draws)

    def counter(self) -> tuple[Variable, Variable, int]:
        """Philox's key, and the position and the stream that make up its counter."""
        if self.seed is None:
            return run_seed(), run_position(), self.stream
        key, position = (as_variable(philox.signed(x), INT64) for x in (self.seed, philox.FROZEN))
        return key, position, 0

    def _through(self, generator: OpDef, *rate: Variable) -> Variable:
        key, position, stream = self.counter()
        return generator(*rate, key, position, shape=self.shape, stream=stream, offset=self.offset)


def same_draws(op: OpDef, g: Variable, rate: Sequence[Variable], **attrs: Any) -> list[Any]:
    """The gradient of an op that is linear in its first input: itself, with the same draws."""
    return [op(g, *rate, **attrs), *[None] * len(rate)]


def _dropout_gradient(g: Variable, y: Variable, x: Variable, *rate: Variable, **attrs: Any) -> Any:
    return same_draws(dropout, g, rate, **attrs)


@op
def uniform_draws(*, shape: Shape, stream: int | None = None, offset: Dim = 0) -> Variable:
    """An int32 per element, uniform over all its values, and new on each run."""
    stream = checked_integer("stream", stream, philox.STREAM_BITS)
    return Draws(shape, None, stream, offset).integers()


@op(grad=_dropout_gradient)
def dropout(
    x: Variable,
    rate: Variable | None = None,
    *,
    dropout_prob: float | Schedule | None = None,
    is_test: bool | None = None,
    seed: int | None = None,
    dropout_implementation: str = DOWNGRADE,
    axis: Axes = None,
    stream: int | None = None,
    offset: Dim = 0,
) -> Variable:
    """Zero each element with a probability given as `dropout_prob` or as the input `rate`."""
    draws, p = Draws.of(x, seed, axis, stream, offset), checked_rate(rate, dropout_prob)
    return _dropped(x, p, draws.mask, is_test, dropout_implementation)


def _keyed_gradient(g: Variable, y: Variable, x: Variable, *rest: Variable, **attrs: Any) -> Any:
    return same_draws(keyed_dropout, g, rest, **attrs)


@op(grad=_keyed_gradient)
def keyed_dropout(
    x: Variable,
    rate: Variable,
    key: Variable,
    position: Variable,
    *,
    is_test: bool = False,
    dropout_implementation: str = DOWNGRADE,
    stream: int = 0,
    offset: Dim = 0,
) -> Variable:
    """`dropout` with its `Draws.counter` as inputs, as an op that a device takes whole needs.

    A vector of positions has one for each row of the first axis, which then counts runs.
    """
    if (key.dtype, key.shape, position.dtype) != (INT64, (), INT64) or position.ndim > 1:
        raise TypeError(f"expected an int64 key and positions, got {key!r} and {position!r}")
    shape, _, stream, offset = Draws.of(x, None, None, stream, offset)
    same_shape(position.shape, shape[: position.ndim], "expected a position for each run")
    mask = partial(keep_mask, shape=shape[position.ndim :], stream=stream, offset=offset)
    p = checked_rate(rate, None)
    return _dropped(x, p, lambda p: mask(p, key, position), is_test, dropout_implementation)


def _dropped(
    x: Variable,
    p: float | Variable,
    mask: Callable[[float | Variable], Variable],
    is_test: bool | None,
    implementation: str,
) -> Variable:
    choice("dropout_implementation", implementation, IMPLEMENTATIONS)
    if flag("is_test", is_test):
        return x if implementation == UPSCALE else downscaled(x, p)
    keep = mask(p)
    if implementation == DOWNGRADE:
        return where(keep, x, 0)
    if isinstance(p, Variable):  # At p = 1 the factor is infinite, and nothing is kept.
        return where(keep, x * (1 / (1 - p)).astype(x.dtype), 0)
    return where(keep, x * (1 / (1 - p) if p < 1 else 0.0), 0)


def downscaled(x: Variable, p: float | Variable) -> Variable:
    """`x * (1 - p)`: what `downgrade_in_infer` computes in test mode."""
    if not isinstance(p, Variable):
        return scale(x, scale=1 - p)
    wide = widened(x)
    return (wide * (1 - p).astype(wide.dtype)).astype(x.dtype)
