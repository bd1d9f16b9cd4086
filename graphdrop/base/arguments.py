"""Checks of plain arguments."""

from __future__ import annotations

import math
import numbers
import operator
import sys
from collections.abc import Sequence
from typing import Any


def number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    return float(value)


def exact_number(name: str, value: Any) -> float:
    """`number`, except that an integer stays one: a float holds only 53 of its bits."""
    rounded = number(name, value)
    return int(value) if isinstance(value, numbers.Integral) else rounded


def integer(name: str, value: Any, least: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if least is not None and int(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return int(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return value


def choice(name: str, value: Any, options: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, got {value!r}")
    return value


def checked_integer(name: str, value: Any, bits: int) -> int:
    """`value` as an int, if it is one from 0 to 2**bits - 1."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not 0 <= operator.index(value) < 1 << bits:
        raise ValueError(f"{name} must be from 0 to 2**{bits} - 1, got {value}")
    return operator.index(value)


# Upper limits. No rate is below 0.
BELOW_ONE, FINITE = math.nextafter(1, 0), sys.float_info.max
_RANGES = {BELOW_ONE: "at least 0 and below 1", FINITE: "finite and not negative"}


def positive(what: str, value: Any) -> float:
    if not 0 < (checked := number(what, value)) <= FINITE:
        raise ValueError(f"{what} must be finite and above 0, got {value}")
    return checked


def in_range(what: str, value: Any, high: float) -> float:
    """`value`, if it is a number from 0 to `high`."""
    if not 0 <= (checked := number(what, value)) <= high:
        expected = _RANGES.get(high) or f"from 0 to {high:g}"
        raise ValueError(f"{what} must be {expected}, got {value}")
    return checked
