"""Checks gradients against finite differences."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphdrop.ir.body import Body
from graphdrop.ir.op import Op, needed_ops
from graphdrop.ir.program import FetchList, Program, checked_program
from graphdrop.ir.scope import program_guard
from graphdrop.ir.types import FLOAT64, Array, DType, TensorType
from graphdrop.ir.variable import Variable
from graphdrop.layers.declarations import data
from graphdrop.runtime.executor import Executor
from graphdrop.testing.made_up import Uses, made_up_feeds
from graphdrop.transforms.autodiff import gradients
from graphdrop.transforms.lowering import lower

STEP = 1e-6
# A step along one direction may cross a kink, such as relu's, so most must agree, not all.
DIRECTIONS = 3
# Moves the weights off the kinks on which a bias of zero would put them.
JITTER = 1e-3


def assert_gradients(
    program: Program,
    targets: FetchList = None,
    inputs: FetchList = None,
    feed: Mapping[Any, Any] | None = None,
    rtol: float = 1e-5,
    atol: float = 1e-7,
) -> None:
    """Assert that `gradients(targets, inputs)` agrees with central differences.

    `targets` default to the float outputs, and `inputs` to the parameters and float inputs
    behind them, but for rates. It works on a float64 copy, under one mask, and changes nothing.
    """
    __tracebackhide__ = True
    fetches = checked_program(program).fetches(targets)
    fetches = [y for y in fetches if y.dtype.kind == "f" or targets is not None]
    sources = _default_inputs(program, fetches) if inputs is None else program.fetches(inputs)
    if not (fetches and sources):
        raise AssertionError("there is nothing to check: no float target with a float input")
    for x in sources:
        if x.kind == "result":
            raise ValueError(f"only inputs and stored values can be varied, and {x!r} is neither")
    slopes = _Slopes(program, fetches, sources)
    unchecked = dict.fromkeys(x.name for x in sources)
    for point in made_up_feeds(slopes.forward, slopes.targets + slopes.sources, feed):
        for name, pairs in slopes.at(point).items():
            finite = [(exact, numeric) for exact, numeric in pairs if np.isfinite(numeric)]
            wrong = [pair for pair in finite if not np.isclose(*pair, rtol, atol)]
            if 2 * len(wrong) > len(finite):
                raise AssertionError(
                    f"the gradient for {name!r} is wrong: along a random direction it gives a "
                    f"slope of {wrong[0][0]:.6g}, where finite differences give {wrong[0][1]:.6g}"
                )
            if finite:
                unchecked.pop(name, None)
    for name in unchecked:
        raise AssertionError(f"there is nothing to check: the slope for {name!r} is never finite")


class _Slopes:
    """The slopes of a random weighted sum of the targets: by the gradient, and by differences."""

    def __init__(
        self, program: Program, targets: Sequence[Variable], sources: Sequence[Variable]
    ) -> None:
        self.generator, self.executor = np.random.default_rng(0), Executor(jit=False)
        self.forward = _in_float64(program, targets, self.generator)
        self.targets = [y.name for y in targets]
        self.sources = [x.name for x in sources]
        self.backward = self.forward.clone()
        with program_guard(self.backward):
            results = self.backward.fetches(self.targets)
            self.weights = [
                data(self.backward.fresh_name("#weight"), [None] * y.ndim, FLOAT64) for y in results
            ]
            self.gradients = gradients(results, self.backward.fetches(self.sources), self.weights)

    def at(self, feed: Mapping[str, Any]) -> dict[str, list[tuple[float, float]]]:
        results = self._run(self.forward, feed, self.targets)
        weights = [self.generator.normal(size=y.shape) for y in results]
        weighted = {**feed, **{w.name: v for w, v in zip(self.weights, weights, strict=True)}}
        exact = self._run(self.backward, weighted, self.gradients)
        slopes: dict[str, list[tuple[float, float]]] = {}
        for name, gradient in zip(self.sources, exact, strict=True):
            for _ in range(DIRECTIONS if gradient.size else 0):
                direction = self.generator.normal(size=gradient.shape)
                ahead, behind = (self._moved(feed, name, s * direction) for s in (STEP, -STEP))
                with np.errstate(invalid="ignore"):
                    parts = zip(weights, ahead, behind, strict=True)
                    rise = sum(np.vdot(weight, a - b) for weight, a, b in parts)
                    pair = float(np.vdot(gradient, direction)), float(rise / (2 * STEP))
                slopes.setdefault(name, []).append(pair)
        return slopes

    def _moved(self, feed: Mapping[str, Any], name: str, step: Array) -> list[Array]:
        if name in feed:
            moved = np.asarray(feed[name], FLOAT64).reshape(step.shape) + step
            return self._run(self.forward, {**feed, name: moved}, self.targets)
        state = self.forward.state
        value = state[name]
        state[name] = np.asarray(value + step)
        results = self._run(self.forward, feed, self.targets)
        state[name] = value
        return results

    def _run(self, program: Program, feed: Mapping[str, Any], fetches: FetchList) -> list[Array]:
        program.draws = 0
        return self.executor.run(program, feed, fetches)


def _default_inputs(program: Program, targets: Sequence[Variable]) -> list[Variable]:
    lowered = lower(program, targets, update=False)
    rates = Uses(lowered).guards
    read = {*lowered.results, *(x for op in lowered.ops for x in op.inputs)}
    return [
        program.var(x.name)
        for x in lowered.feeds + lowered.state
        if x.dtype.kind == "f" and x.kind != "state" and x in read and x not in rates
    ]


def _in_float64(
    program: Program, targets: Sequence[Variable], generator: np.random.Generator
) -> Program:
    """The ops behind `targets`, each in its own mode, in a program that never updates state."""
    copy = Program(program.seed, is_test=True)
    copy.state.counters = program.state.counters
    for x in program.declarations:
        if x.kind == "input":
            copy.declare(x.name, _wide_type(x), x.kind, x.location)
            continue
        value = program.state[x.name].astype(_widened(x.dtype))
        if x.kind == "parameter":
            value += JITTER * generator.normal(size=value.shape)
        copy.store(x.name, value, x.kind, x.location)
    for op in needed_ops(program.ops, targets):
        inputs, names = copy.fetches([x.name for x in op.inputs]), [y.name for y in op.outputs]
        copy.append(op.definition, inputs, _wide_attrs(op), op.origin, names)
    return copy


def _wide_attrs(op: Op) -> dict[str, Any]:
    attrs = dict(op.attrs)
    for key, value in attrs.items():
        if isinstance(value, np.ndarray):
            attrs[key] = value.astype(_widened(value.dtype))
        elif isinstance(value, Body):
            attrs[key] = value.with_attrs(_wide_attrs, _wide_type)
        elif key == "dtype" and isinstance(value, str):
            attrs[key] = _widened(np.dtype(value)).name
    return attrs


def _wide_type(x: Variable) -> TensorType:
    return TensorType(_widened(x.dtype), x.shape)


def _widened(dtype: DType) -> DType:
    return FLOAT64 if dtype.kind == "f" else dtype
