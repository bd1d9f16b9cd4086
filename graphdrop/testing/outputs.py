"""Compares what two programs compute."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from graphdrop.ir.program import FetchList, Program
from graphdrop.ir.types import FLOAT16, FLOAT32, FLOAT64, Array, type_of
from graphdrop.ir.variable import Variable
from graphdrop.runtime.executor import Executor
from graphdrop.testing.graphs import checked_program
from graphdrop.testing.made_up import FeedMaker

# By the narrowest float that the computation passes through.
TOLERANCES = {FLOAT16: 1e-2, FLOAT32: 1e-4, FLOAT64: 1e-9}


class NoEvidenceError(AssertionError):
    """The feeds gave results that any two programs might share."""


class Agreement(NamedTuple):
    """What a comparison covered, and the largest absolute error that it let pass."""

    outputs: list[str]
    feeds: int
    largest_error: float


def assert_same_outputs(
    before: Program,
    after: Program,
    feed: Mapping[Any, Any] | None = None,
    fetch_list: FetchList = None,
    rtol: float | None = None,
    atol: float | None = None,
    *,
    executor: Executor | None = None,
) -> Agreement:
    """Assert that `after` computes what `before` does, under the same masks.

    Inputs that `feed` lacks are made up, at several batch sizes. Without a `fetch_list` it
    compares the outputs of `after` and, for training programs, the state after a step. Neither
    program changes. Both run node by node, unless an `executor` is given for `after`.

    `rtol` defaults to `TOLERANCES`, and `atol` to that share of the output's typical size.
    """
    __tracebackhide__ = True
    old, new = _paired_fetches(checked_program(before), checked_program(after), fetch_list)
    updated = _updated(before, after) if fetch_list is None else []
    labels = [f"the output {y.name!r}" for y in new] + [f"the updated {name!r}" for name in updated]
    if not labels:
        raise AssertionError("there is nothing to compare: no outputs and no updates")
    reference = Executor(jit=False)
    feeds, expected = FeedMaker(before, old, feed).accepted(
        _replayer(before, before, reference, old, updated)
    )
    try:
        actual = list(map(_replayer(after, before, executor or reference, new, updated), feeds))
    except ValueError as error:
        raise AssertionError(f"only the first program runs; the second fails: {error}") from error
    hint = "\n  only one is a test program; compare with a clone(for_test=True) of the other"
    hint *= before.is_test != after.is_test
    default = tolerance_of(before, old)
    largest = assert_close(labels, feeds, expected, actual, default, rtol, atol, len(new), hint)
    if not any(np.isfinite(value).any() for results in expected for value in results):
        raise NoEvidenceError("there is nothing to compare: no output has a finite element")
    return Agreement([y.name for y in new], len(feeds), largest)


def assert_close(
    labels: Sequence[str],
    feeds: Sequence[Mapping[str, Any]],
    expected: Sequence[Sequence[Array]],
    actual: Sequence[Sequence[Array]],
    default: float,
    rtol: float | None,
    atol: float | None,
    outputs: int,
    hint: str = "",
) -> float:
    """The largest error in each feed's results, of which those after the `outputs` are state."""
    __tracebackhide__ = True
    largest = 0.0
    # A weight that starts at zero may get only rounding noise, so the state is sized as a whole.
    state_size = _typical_size([array for results in expected for array in results[outputs:]])
    for position, label in enumerate(labels):
        wanted = [results[position] for results in expected]
        size = _typical_size(wanted) if position < outputs else state_size
        tolerance = _Tolerance(
            default if rtol is None else rtol, default * size if atol is None else atol
        )
        for inputs, results, value in zip(feeds, actual, wanted, strict=True):
            if complaint := tolerance.complaint(results[position], value):
                raise AssertionError(f"{label} {complaint}{_context(inputs)}{hint}")
            largest = max(largest, float(_errors(results[position], value).max(initial=0)))
        is_nan = all(value.dtype.kind == "f" and np.isnan(value).all() for value in wanted)
        if is_nan and any(value.size for value in wanted):
            raise NoEvidenceError(f"there is nothing to compare: {label} is NaN throughout")
    return largest


@dataclass(frozen=True)
class _Tolerance:
    rtol: float
    atol: float

    def __post_init__(self) -> None:
        if not (self.rtol >= 0 and self.atol >= 0):
            raise ValueError(f"rtol and atol must be 0 or more, got {self.rtol} and {self.atol}")

    def complaint(self, actual: Array, expected: Array) -> str | None:
        if type_of(actual) != type_of(expected):
            return f"is {type_of(actual)}, but was {type_of(expected)}"
        if expected.dtype.kind == "f":
            wide = actual.astype(FLOAT64), expected.astype(FLOAT64)
            is_off = ~np.isclose(*wide, self.rtol, self.atol, equal_nan=True)
            allowance = f" (rtol={self.rtol:.2g}, atol={self.atol:.2g})"
        else:
            is_off, allowance = np.asarray(actual != expected), ""
        if not is_off.any():
            return None
        errors = np.where(is_off, _errors(actual, expected), -1)
        worst = np.unravel_index(errors.argmax(), errors.shape)
        return (
            f"differs in {is_off.sum()} of {is_off.size} elements{allowance}\n"
            f"  largest error {errors[worst]:.3g} at {list(map(int, worst))}: "
            f"expected {expected[worst]!s}, got {actual[worst]!s}"
        )


def _errors(actual: Array, expected: Array) -> Array:
    if expected.dtype == object:
        return np.asarray(actual != expected, FLOAT64)
    is_same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    with np.errstate(all="ignore"):
        return np.where(is_same, 0, np.abs(actual.astype(FLOAT64) - expected))


def _typical_size(arrays: Sequence[Array]) -> float:
    """Small outputs get a small allowance, and a few huge entries do not widen it."""
    sizes = np.abs(
        np.concatenate([[], *(array.ravel() for array in arrays if array.dtype != object)])
    )
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    return float(max(np.median(sizes), min(sizes.max(), 1))) if sizes.size else 0.0


def tolerance_of(program: Program, fetches: Sequence[Variable]) -> float:
    values = [*fetches, *(x for op in program.needed_ops(fetches) for x in op.inputs)]
    return max([TOLERANCES.get(value.dtype, 0.0) for value in values], default=0.0)


def _paired_fetches(
    before: Program, after: Program, fetch_list: FetchList
) -> tuple[list[Variable], list[Variable]]:
    if fetch_list is not None:
        items = [fetch_list] if isinstance(fetch_list, Variable | str) else fetch_list
        names = [item.name if isinstance(item, Variable) else item for item in items]
        old = before.fetches(names)
    elif _goes_by_position(before, after):
        return before.outputs, after.outputs
    else:
        names = [y.name for y in after.outputs]
        if before.lineage is after.lineage or not any(y.is_temporary for y in before.outputs):
            names += [y.name for y in before.outputs if y.name in after.variables]
        names = list(dict.fromkeys(names))
        old = _found(before, names, "first")
    return old, _found(after, names, "second")


def _found(program: Program, names: Sequence[str], which: str) -> list[Variable]:
    if missing := [name for name in names if name not in program.variables]:
        raise AssertionError(f"the {which} program has no value named {missing[0]!r} to compare")
    return program.fetches(names)


def _goes_by_position(before: Program, after: Program) -> bool:
    """Programs that were built apart need not number their temporaries alike."""
    old, new = before.outputs, after.outputs
    if before.lineage is after.lineage or len(old) != len(new):
        return False
    return all(
        a.name == b.name or ((a.is_temporary or b.is_temporary) and a.ndim == b.ndim)
        for a, b in zip(old, new, strict=True)
    )


def _updated(before: Program, after: Program) -> list[str]:
    """The state of both that either updates."""
    if before.is_test or after.is_test:
        return []
    names = dict.fromkeys(x.name for op in before.ops + after.ops for x in op.writes)
    return [name for name in names if name in before.state and name in after.state]


def _replayer(
    program: Program,
    like: Program,
    executor: Executor,
    fetches: Sequence[Variable],
    updated: Sequence[str],
) -> Callable[[Mapping[str, Any]], list[Array]]:
    """Gives a feed's results, from the state as it is now and with the masks that `like` is at."""
    copy = program.extract(program.ops, program.declarations, program.outputs, snapshot=True)
    written = {x.name: copy.state[x.name] for op in copy.ops for x in op.writes}

    def run(feed: Mapping[str, Any]) -> list[Array]:
        copy.state.update(written)
        copy.state.counters, copy.draws = like.state.counters, like.draws
        wanted = {x.name: feed[x.name] for x in copy.inputs if x.name in feed}
        results = executor.run(copy, wanted, fetches)
        return results + [(copy if n in copy.state else program).state[n] for n in updated]

    return run


def _context(feed: Mapping[str, Any]) -> str:
    shapes = ", ".join(f"{name}: {list(np.shape(value))}" for name, value in feed.items())
    return f"\n  fed {shapes}" if feed else ""
