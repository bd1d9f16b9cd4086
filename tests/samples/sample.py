"""How a sample is described, built and fed."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import graphdrop as gd

SEED = 7
# Run-time sizes: empty, single, and no multiple of any vector.
SIZES = [{"n": 0, "m": 3}, {"n": 1, "m": 1}, {"n": 3, "m": 37}, {"n": 67, "m": 5}]


@dataclass(frozen=True)
class Input:
    shape: tuple
    draw: Callable
    dtype: str | None = None  # None takes the float dtype under test.


def real(*shape):
    return Input(shape, lambda rng, size: rng.normal(0, 1.5, size))


def between(low, high, *shape):
    return Input(shape, lambda rng, size: rng.uniform(low, high, size))


def positive(*shape):
    return between(0.2, 3, *shape)


def whole(low, high, *shape, dtype="int64"):
    return Input(shape, lambda rng, size: rng.integers(low, high, size), dtype)


def boolean(*shape):
    return Input(shape, lambda rng, size: rng.random(size) < 0.5, "bool")


class Sample:
    """`build` maps Variables to results as `formula` maps arrays. `op` is the type it shows.

    A sample that updates state gives `updates`, a formula for the new state by name. One whose
    masks another runtime cannot repeat is `is_random`. One whose gradient is by design not its
    slope gives `gradient`, a formula for that of the sum of its result.
    """

    def __init__(
        self,
        op,
        build,
        formula,
        *inputs,
        label="",
        updates=None,
        is_random=False,
        gradient=None,
        sizes=SIZES,
    ):
        self.op, self.build, self.formula, self.inputs = op, build, formula, inputs
        self.updates, self.is_random, self.gradient, self.sizes = (
            updates,
            is_random,
            gradient,
            sizes,
        )
        self.id = f"{op}-{label}" if label else op

    def program(self, dtype="float32"):
        with gd.program_guard(gd.Program(seed=SEED)) as program:
            inputs = [
                gd.data(f"x{i}", x.shape, x.dtype or dtype) for i, x in enumerate(self.inputs)
            ]
            program.outputs = self.build(*inputs)
        return program

    def feeds(self, dtype="float32"):
        rng = np.random.default_rng(SEED)
        for sizes in self.sizes:
            yield {
                f"x{i}": np.asarray(
                    x.draw(rng, [sizes.get(s, s) for s in x.shape]), x.dtype or dtype
                )
                for i, x in enumerate(self.inputs)
            }


def widened(feed):
    """The arrays of `feed`, with floats in float64, for a formula to work on."""
    return [x.astype("float64") if x.dtype.kind == "f" else x for x in feed.values()]
