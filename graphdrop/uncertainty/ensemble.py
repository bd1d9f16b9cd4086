"""A deep ensemble of dropout networks for a table, which the scikit-learn estimators train.

The members are one program: each weight has a first axis for them. Each holds out some rows, so a
small table is all trained on and yet all has predictions to calibrate with.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from graphdrop import layers, ops
from graphdrop.base.arguments import BELOW_ONE, FINITE, in_range, integer
from graphdrop.ir.program import Program
from graphdrop.ir.scope import program_guard
from graphdrop.ir.types import FLOAT32, FLOAT64, Array
from graphdrop.ir.variable import Variable
from graphdrop.layers.declarations import constant, data, parameter
from graphdrop.ops.random import UPSCALE
from graphdrop.optimizer import AdamW
from graphdrop.runtime.executor import Executor
from graphdrop.training import fit, predict

MEMBERS = 8
# From this many rows on, all members can spare the same ones: an eighth, up to a limit.
_LARGE_TABLE, _MOST_HELD_OUT = 4000, 2000
# Learned radial basis functions for each column, and the most for a whole table.
_BUMPS, _MOST_BUMPS = 4, 128
# Past this many rows, the default regularization eases and the default steps grow more slowly.
_SMALL_TABLE = 1500
_RESTARTS, _WARM_UP = 4, 0.05
_MOST_ROUNDING = 1e-3  # Of a column's standard deviation.


@dataclass(frozen=True)
class Settings:
    hidden_layer_sizes: Sequence[int]
    dropout_prob: float
    weight_decay: float
    learning_rate: float
    steps: int
    batch_size: int

    @staticmethod
    def for_rows(rows: int, given: Mapping[str, Any]) -> Settings:
        """The `given` settings, checked, with defaults that suit the table in place of None."""
        size = max(rows / _SMALL_TABLE, 1)
        defaults = {
            "dropout_prob": 0.1 / size**0.5,
            "weight_decay": 0.2 / size,
            "steps": min(200 + 12 * rows, round(4000 * size**0.5)),
        }
        values: dict[str, Any] = {
            key: defaults.get(key) if value is None else value for key, value in given.items()
        }
        widths = np.atleast_1d(values["hidden_layer_sizes"]).tolist()
        return Settings(
            [integer("hidden_layer_sizes", width, least=1) for width in widths],
            in_range("dropout_prob", values["dropout_prob"], BELOW_ONE),
            in_range("weight_decay", values["weight_decay"], FINITE),
            in_range("learning_rate", values["learning_rate"], FINITE),
            integer("steps", values["steps"], least=1),
            integer("batch_size", values["batch_size"], least=1),
        )


class Task(NamedTuple):
    """What the members' outputs [members, rows, `width`] mean."""

    width: int
    # (outputs, targets) -> the loss.
    loss: Callable[[Variable, Variable], Variable]
    # outputs -> each member's estimate of the targets.
    estimate: Callable[[Variable], Variable]


class HeldOut(NamedTuple):
    """Some rows, and their outputs [members, rows, width] from members that never saw them."""

    rows: Array
    outputs: Array


class Ensemble:
    def __init__(self, x: Array, width: int, settings: Settings, seed: int) -> None:
        self._settings, self._seed = settings, seed
        self._centre, self._scale = _standardizing(x)
        self._bumps = min(_BUMPS, _MOST_BUMPS // x.shape[1])
        with np.errstate(over="ignore", invalid="ignore"):
            rounding = abs(x.astype(FLOAT32) - x) * self._scale
        # The narrowest that keeps the table's differences.
        self.dtype = "float32" if rounding.max() < _MOST_ROUNDING else "float64"
        self._whitening = _whitening((x - self._centre) * self._scale) if self._bumps else None
        sizes = [x.shape[1] * (1 + self._bumps), *settings.hidden_layer_sizes, width]
        self._weights = _initial_weights(x.shape[1], sizes, np.random.default_rng([seed, 0]))

    def program(self, dtype: str, finish: Callable[[Variable], object]) -> Program:
        """A test program that takes the table `x`, in which `finish` is built on the outputs."""
        with program_guard(Program(self._seed, is_test=True)) as program:
            finish(self._outputs(data("x", ["rows", len(self._centre)], dtype)))
        return program

    def train(self, x: Array, targets: Array, originals: Array, task: Task) -> HeldOut:
        """Train with warm restarts, each four times as long as the last, and keep the best.

        A member that holds out a row also holds out its copies, which have it in `originals`.
        """
        rng, settings, executor = np.random.default_rng([self._seed, 1]), self._settings, Executor()
        rows, absent = _holding_out(np.unique(originals), rng)
        unseen = (rows[(absent == member).any(axis=0)] for member in range(MEMBERS))
        own = [np.flatnonzero(~np.isin(originals, each)) for each in unseen]
        order, targets = _batches(own, settings.batch_size, rng), targets.astype(FLOAT32)

        def batches(restart: int) -> Iterator[tuple[Array, ...]]:
            steps = math.ceil(settings.steps / 4 ** (_RESTARTS - 1 - restart))
            done = np.arange(steps, dtype=FLOAT32)[:, None]
            rates = np.minimum((done + 1) / (_WARM_UP * steps), 1) * (1 - done / steps)
            for rate, batch in zip(rates * settings.learning_rate, order, strict=False):
                yield x.take(batch, axis=0), targets.take(batch, axis=0), rate

        with program_guard(Program(self._seed)) as program:
            outputs = self._outputs(data("x", [MEMBERS, "rows", x.shape[1]], FLOAT64))
            loss = task.loss(outputs, data("y", [MEMBERS, "rows", targets.shape[1]]))
            decay = settings.weight_decay
            AdamW(
                data("rate", [1]), beta2=0.99, weight_decay=decay, apply_decay_param_fun=_is_matrix
            ).minimize(loss)
        test = self.program("float64", lambda y: (ops.identity(y), task.estimate(y)))
        results, recurring = [], _recurring_share(originals)

        def judge(*_: object) -> None:
            test.state.update(weights := {name: program.state[name] for name in self._weights})
            found = predict(executor, test, x[rows])
            outputs, estimates = (y[absent, np.arange(len(rows))] for y in found)
            surplus = estimates.var(axis=0, ddof=1) * surplus_share(len(absent))
            errors = np.square(estimates.mean(axis=0) - targets[rows]) - surplus
            if_seen = np.square(found[1].mean(axis=0) - targets[rows])
            results.append((np.mean(errors + recurring * (if_seen - errors)), weights, outputs))

        fit(executor, program, batches, epochs=_RESTARTS, progress=False, callback=judge)
        _, self._weights, outputs = min(results, key=lambda result: result[0])
        return HeldOut(rows, outputs.astype(FLOAT64))

    def _outputs(self, x: Variable) -> Variable:
        """Whitening shows small differences between columns, and bumps show bends along one."""
        w = {name: parameter(name, value) for name, value in self._weights.items()}
        # In float32, a column such as a timestamp would lose its differences before it is centred.
        z = (x.astype(FLOAT64) - constant(self._centre, FLOAT64)) * constant(self._scale, FLOAT64)
        white = z if self._whitening is None else z @ constant(self._whitening, FLOAT64)
        h = white.astype(FLOAT32) * w["gain"]
        if self._bumps:
            repeated = layers.concat([z.astype(FLOAT32)] * self._bumps, axis=-1)
            bumps = layers.exp(-layers.square(repeated * w["slope"] + w["shift"]))
            h = layers.concat([h, bumps], axis=-1)
        for i in range(depth := len(self._settings.hidden_layer_sizes)):
            h = (layers.relu if i else layers.gelu)(h @ w[f"layer{i}.w"] + w[f"layer{i}.b"])
            h = layers.dropout(h, self._settings.dropout_prob, dropout_implementation=UPSCALE)
        return h @ w[f"layer{depth}.w"] + w[f"layer{depth}.b"]


def original_rows(table: Array) -> Array:
    """For each row, the first of which it is a copy, as after oversampling, or else itself.

    In a table of a few categories rows agree by chance, and new rows will be among them too. So a
    row has copies only if independent columns would be expected to give it less than once.
    """
    expected = np.full(len(table), float(len(table)))
    for column in table.T:
        _, values, counts = np.unique(column, return_inverse=True, return_counts=True)
        expected *= counts[values] / len(table)
    _, firsts, kinds = np.unique(table, axis=0, return_index=True, return_inverse=True)
    return np.where(expected < 1, firsts[kinds.ravel()], np.arange(len(table)))


def _recurring_share(originals: Array) -> float:
    """The Good-Turing chance that a new row is a copy. Where most rows are, they were resampled."""
    share = float(np.mean(np.bincount(originals)[originals] > 1))
    return share if share < 0.5 else 0.0


def surplus_share(members: int) -> float:
    """The share of the members' variance by which the mean of these few errs more than all's."""
    return 1 / members - 1 / MEMBERS


def _standardizing(x: Array) -> tuple[Array, Array]:
    """Each column's mean and scale. That is 0 if it varies only by rounding, as 0.1 + 0.2 does."""
    size = np.maximum(abs(x).max(axis=0), np.finfo(FLOAT64).tiny)
    x = x / size  # Or its squares might overflow.
    varies = np.ptp(x, axis=0) > 8 * np.finfo(FLOAT64).eps
    return x.mean(axis=0) * size, 1 / np.where(varies, x.std(axis=0) * size, np.inf)


def _whitening(z: Array) -> Array:
    """A ZCA matrix. A direction that the rows hardly show is not blown up, but left out."""
    rows, columns = z.shape
    variances, axes = np.linalg.eigh(z.T @ z / rows)
    variances, ridge = np.maximum(variances, 0), np.clip((columns / rows) ** 2, 1e-6, 1)
    return axes * (np.sqrt(variances) * (1 + ridge) / (variances + ridge)) @ axes.T


def _initial_weights(
    columns: int, sizes: Sequence[int], rng: np.random.Generator
) -> dict[str, Array]:
    weights: dict[str, Array] = {"gain": np.ones((MEMBERS, 1, columns))}
    if bumps := sizes[0] - columns:
        weights["slope"] = rng.normal(size=(MEMBERS, 1, bumps))
        weights["shift"] = rng.uniform(-1.5, 1.5, (MEMBERS, 1, bumps))
    for i, (inputs, units) in enumerate(pairwise(sizes)):
        spread = inputs**-0.5 * (0.1 if i == len(sizes) - 2 else 1)
        weights[f"layer{i}.w"] = rng.normal(0, spread, (MEMBERS, inputs, units))
        weights[f"layer{i}.b"] = np.zeros((MEMBERS, 1, units))
    return {name: value.astype(FLOAT32) for name, value in weights.items()}


def _is_matrix(name: str) -> bool:
    return name.endswith(".w")


def _holding_out(rows: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """Some of `rows`, and in a column for each the members that do not train on it."""
    order = rng.permutation(rows)
    if len(rows) >= _LARGE_TABLE:
        held = order[: min(len(rows) // 8, _MOST_HELD_OUT)]
        return held, np.repeat(np.arange(MEMBERS)[:, None], len(held), axis=1)
    turn, first = np.divmod(np.arange(len(rows)), MEMBERS)  # Each pair comes up equally often.
    return order, np.stack([first, (first + 1 + (turn + 1) % (MEMBERS - 1)) % MEMBERS])


def _batches(own: Sequence[Array], size: int, rng: np.random.Generator) -> Iterator[Array]:
    """Rows [members, `size`] without end. Each member goes through its `own`, shuffled."""
    steps = math.ceil(max(map(len, own)) / size)
    while True:
        yield from np.stack(
            [np.resize(rng.permutation(rows), (steps, size)) for rows in own], axis=1
        )
