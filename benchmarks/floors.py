"""The least time that a workload can take here: its arithmetic at peak rate, or its bytes."""

import ctypes
import functools
import math
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from graphdrop.devices.cpu import jit
from graphdrop.devices.cpu.emit import Cell, Function, Pointer
from graphdrop.devices.cpu.target import host_target

THREADS = len(os.sched_getaffinity(0))
_CHAINS, _TURNS = 12, 10_000_000
# Multiply-adds for one input of the benchmark's size.
_IMPORTED_TERMS = {"minilm": 128 * 6 * (12 * 384 * 384 + 2 * 128 * 384), "resnet": 4.09e9}


def floor(work):
    """In seconds. Sums that skipping zeros would spare are not counted."""
    terms, size = _terms(work), np.dtype(work.dtype).itemsize
    return max(terms * size / 4 / peak_terms_per_second(), copy_seconds(_elements(work) * size))


def _terms(work):
    if work.kind == "imported":
        return _IMPORTED_TERMS[work.model]
    if work.model is None:
        return 0
    first, others = work.model.terms(0 if work.kind == "inference" else work.rate)
    (batch,) = work.shape
    if work.kind == "monte_carlo":
        return first + batch * others
    return batch * (2 * first + 3 * others if work.kind == "training" else first + others)


def _elements(work):
    """Those read and those written, at the least."""
    if work.kind in ("dropout", "block"):
        return math.prod(work.shape) * (4 if work.kind == "dropout" else 5)
    if work.kind == "imported":
        return 0
    weights = sum(math.prod(shape) for layer in work.model.shapes().values() for shape in layer)
    if work.kind == "training":
        return 6 * weights
    return min(weights, _terms(work))


def _on_every_core(job, repeats):
    """The best time that all cores take to call `job(core)` at once."""

    def timed(core):
        start = time.perf_counter()
        for _ in range(repeats):
            job(core)
        return (time.perf_counter() - start) / repeats

    with ThreadPoolExecutor(THREADS) as pool:
        return min(max(pool.map(timed, range(THREADS))) for _ in range(5))


@functools.cache
def peak_terms_per_second():
    """float32 multiply-adds, from a loop of nothing else."""
    target, dtype = host_target(), np.dtype("float32")
    code, lanes = Function("ptr %numbers"), target.lanes(dtype)
    places = [Pointer(code, "%numbers", dtype) + i * lanes for i in range(_CHAINS + 1)]
    factor, *sums = (Cell(place.load(lanes)) for place in places)
    with code.loop(0, _TURNS):
        for total in sums:
            total.value = factor.value.intrinsic("fmuladd", factor.value, total.value)
    for place, total in zip(places[1:], sums, strict=True):
        place.store(total.value)
    loaded, numbers = jit.load(str(code), target), np.zeros((THREADS, 1024), dtype)
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(loaded.address)
    seconds = _on_every_core(lambda core: function(numbers[core].ctypes.data), 1)
    return THREADS * _TURNS * _CHAINS * lanes / seconds


def copy_seconds(traffic):
    """The time to read half that many bytes and write the other half, in whichever cache fits."""
    sources, targets = np.ones((2, THREADS, int(traffic) // 8 // THREADS), "float32")
    repeats = max(int(2e8 // max(traffic, 1e5)), 3)
    # Not `copyto`: memmove bypasses the cache at some sizes and is slower at others.
    return _on_every_core(lambda core: np.negative(sources[core], out=targets[core]), repeats)
