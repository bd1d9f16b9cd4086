"""Whether arrays are close, and in what words they are not."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphdrop.ir.types import FLOAT16, FLOAT32, FLOAT64, Array, type_of

# By the narrowest float that the computation passes through.
TOLERANCES = {FLOAT16: 1e-2, FLOAT32: 1e-4, FLOAT64: 1e-9}


class NoEvidenceError(AssertionError):
    """The feeds gave results that any two programs might share."""


class MismatchError(AssertionError):
    """Results differ on the feed of this number."""

    feed = 0


@dataclass(frozen=True)
class Tolerance:
    """Unless given, `rtol` is the `default`, and `atol` that share of a value's typical size."""

    default: float
    rtol: float | None = None
    atol: float | None = None

    def for_size(self, size: float) -> tuple[float, float]:
        rtol = self.default if self.rtol is None else self.rtol
        atol = self.default * size if self.atol is None else self.atol
        if not (rtol >= 0 and atol >= 0):
            raise ValueError(f"rtol and atol must be 0 or more, got {rtol} and {atol}")
        return rtol, atol

    def difference(self, actual: Array, expected: Array, size: float | None = None) -> str | None:
        """How a value differs, if it does by more than is allowed."""
        rtol, atol = self.for_size(_typical_size([expected]) if size is None else size)
        if type_of(actual) != type_of(expected):
            return f"is {type_of(actual)}, but was {type_of(expected)}"
        if expected.dtype.kind == "f":
            wide = actual.astype(FLOAT64), expected.astype(FLOAT64)
            is_off = ~np.isclose(*wide, rtol, atol, equal_nan=True)
            allowance = f" (rtol={rtol:.2g}, atol={atol:.2g})"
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


def assert_close(
    labels: Sequence[str],
    feeds: Sequence[Mapping[str, Any]],
    expected: Sequence[Sequence[Array]],
    actual: Sequence[Sequence[Array]],
    tolerance: Tolerance,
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
        for number, (inputs, results, value) in enumerate(zip(feeds, actual, wanted, strict=True)):
            if complaint := tolerance.difference(results[position], value, size):
                error = MismatchError(f"{label} {complaint}{_context(inputs)}{hint}")
                error.feed = number
                raise error
            largest = max(largest, float(_errors(results[position], value).max(initial=0)))
        is_nan = all(value.dtype.kind == "f" and np.isnan(value).all() for value in wanted)
        if is_nan and any(value.size for value in wanted):
            raise NoEvidenceError(f"there is nothing to compare: {label} is NaN throughout")
    return largest


def with_cause(error: MismatchError, cause: str) -> MismatchError:
    error.args = (f"{error}\n{cause}".rstrip(),)
    return error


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


def _context(feed: Mapping[str, Any]) -> str:
    shapes = ", ".join(f"{name}: {list(np.shape(value))}" for name, value in feed.items())
    return f"\n  fed {shapes}" if feed else ""
