"""Reads the clock between the steps of a table, which is how they are timed as a run has them."""

from __future__ import annotations

import functools
import time

import numpy as np

from graphdrop.base.memory import HOST
from graphdrop.devices.cpu.calling import Call, KernelFunction
from graphdrop.ir.types import INT32, INT64, Array


class Readings:
    """Each of `calls` fills in one."""

    def __init__(self, count: int) -> None:
        self._timespecs = np.zeros((count, 2), np.int64)
        self.calls = [Call(_source(), [HOST.address(each)], 1, 1) for each in self._timespecs]

    def intervals(self) -> Array:
        """The seconds from each to the next."""
        return np.diff(self._timespecs, axis=0) @ [1, 1e-9]


@functools.cache
def _source() -> str:
    code = KernelFunction()
    clock = code.value(time.CLOCK_MONOTONIC, INT32)
    code.call("clock_gettime", [clock, code.pointer(code.next_integer(), INT64)], INT32)
    return str(code)
