"""How a layer's weights start, under the names of Paddle's `fluid.initializer`.

Random values come from the program's seed, unless an initializer has a `seed` other than 0.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from graphdrop.base.arguments import FINITE, checked_integer, flag, in_range, integer, number
from graphdrop.base.errors import ShapeError
from graphdrop.ir.scope import target_program
from graphdrop.ir.types import Array


class Fans(NamedTuple):
    """How many weights lead into one output, and out of one input."""

    inward: int
    outward: int


class Initializer(ABC):
    @abstractmethod
    def __call__(self, shape: tuple[int, ...], fans: Fans) -> Array:
        """The first value of a weight of this shape, in any float dtype."""


def _generator(seed: int) -> np.random.Generator:
    if checked_integer("seed", seed, 64):
        return np.random.default_rng(seed)
    return target_program().weight_generator()


def _centred(shape: tuple[int, ...], variance: float, uniform: bool, seed: int) -> Array:
    if flag("uniform", uniform):
        limit = math.sqrt(3 * variance)
        return _generator(seed).uniform(-limit, limit, shape)
    return _generator(seed).normal(0, math.sqrt(variance), shape)


@dataclass(frozen=True)
class Constant(Initializer):
    """`value` throughout. `force_cpu` only holds its place."""

    value: float = 0.0
    force_cpu: bool = False

    def __call__(self, shape: tuple[int, ...], fans: Fans) -> Array:
        return np.full(shape, number("value", self.value))


@dataclass(frozen=True)
class Uniform(Initializer):
    """From `low` to `high`, with `diag_val` at `diag_num` places, `diag_step + 1` apart."""

    low: float = -1.0
    high: float = 1.0
    seed: int = 0
    diag_num: int = 0
    diag_step: int = 0
    diag_val: float = 1.0

    def __call__(self, shape: tuple[int, ...], fans: Fans) -> Array:
        values = _generator(self.seed).uniform(self.low, self.high, shape)
        places = np.arange(integer("diag_num", self.diag_num, 0))
        places *= integer("diag_step", self.diag_step, 0) + 1
        if (places >= values.size).any():
            raise ShapeError(f"the diagonal of {self} does not fit into the shape {list(shape)}")
        values.flat[places] = self.diag_val
        return values


@dataclass(frozen=True)
class Normal(Initializer):
    """Normal, with mean `loc` and standard deviation `scale`."""

    loc: float = 0.0
    scale: float = 1.0
    seed: int = 0

    def __call__(self, shape: tuple[int, ...], fans: Fans) -> Array:
        loc, scale = number("loc", self.loc), in_range("scale", self.scale, FINITE)
        return loc + scale * self._standard(shape)

    def _standard(self, shape: tuple[int, ...]) -> Array:
        return _generator(self.seed).standard_normal(shape)


@dataclass(frozen=True)
class TruncatedNormal(Normal):
    """`Normal`, drawn again wherever it is over two deviations from `loc`."""

    def _standard(self, shape: tuple[int, ...]) -> Array:
        generator = _generator(self.seed)
        values = generator.standard_normal(shape)
        while (is_far := np.abs(values) > 2).any():
            values[is_far] = generator.standard_normal(is_far.sum())
        return values


@dataclass(frozen=True)
class Xavier(Initializer):
    """Glorot and Bengio's variance, 2 / (fan_in + fan_out); uniform, or else normal."""

    uniform: bool = True
    fan_in: int | None = None
    fan_out: int | None = None
    seed: int = 0

    def __call__(self, shape: tuple[int, ...], fans: Fans) -> Array:
        total = (self.fan_in or fans.inward) + (self.fan_out or fans.outward)
        return _centred(shape, 2 / max(total, 1), self.uniform, self.seed)


@dataclass(frozen=True)
class MSRA(Initializer):
    """He's variance for layers before a ReLU, 2 / fan_in; uniform, or else normal."""

    uniform: bool = True
    fan_in: int | None = None
    seed: int = 0

    def __call__(self, shape: tuple[int, ...], fans: Fans) -> Array:
        return _centred(shape, 2 / max(self.fan_in or fans.inward, 1), self.uniform, self.seed)


@dataclass(frozen=True, eq=False)
class NumpyArrayInitializer(Initializer):
    """A copy of `value`, which must have the weight's shape."""

    value: Any

    def __call__(self, shape: tuple[int, ...], fans: Fans) -> Array:
        if np.shape(self.value) != shape:
            raise ShapeError(f"expected the shape {list(shape)}, got {list(np.shape(self.value))}")
        return self.value


# Paddle's longer names.
ConstantInitializer, UniformInitializer, NormalInitializer = Constant, Uniform, Normal
TruncatedNormalInitializer, XavierInitializer, MSRAInitializer = TruncatedNormal, Xavier, MSRA
