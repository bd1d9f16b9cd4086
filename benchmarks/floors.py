"""The least time that a workload can take here: its arithmetic at peak rate, or its bytes."""

import ctypes
import functools
import math
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import graphdrop as gd
from benchmarks.models import Cnn
from benchmarks.workloads import SAMPLES
from graphdrop import ops
from graphdrop.devices.cpu import jit
from graphdrop.devices.cpu.emit import Cell, Function, Pointer
from graphdrop.devices.cpu.target import host_target
from graphdrop.ir.sizes import Size, Sizes

THREADS = len(os.sched_getaffinity(0))
_CHAINS, _TURNS = 12, 10_000_000
_LARGEST_COPY = 1 << 28
_PRODUCTS = (ops.fc, ops.matmul, ops.dot)
_CONVOLUTIONS = (ops.conv1d, ops.conv2d, ops.conv3d)
_TRANSPOSED = (ops.conv1d_transpose, ops.conv2d_transpose, ops.conv3d_transpose)


def floor(work):
    """In seconds. Sums that skipping zeros would spare are not counted."""
    is_real = isinstance(work.model, str)
    terms, elements = _counted(work) if is_real else (_terms(work), _elements(work))
    size = np.dtype(work.dtype).itemsize
    return max(terms * size / 4 / peak_terms_per_second(), copy_seconds(elements * size))


def _counted(work):
    """A real model's multiply-adds, as direct convolution takes them, and the elements it moves."""
    if work.kind == "imported":
        path, feed = work.onnx_file()
        program = gd.onnx.load(path)
    else:
        program = gd.load(work.program_file())
        feed = dict(zip((x.name for x in program.inputs), work.examples()[0], strict=True))
    shapes = (zip(x.shape, feed[x.name].shape, strict=True) for x in program.inputs)
    sizes = Sizes({s.name: n for pairs in shapes for s, n in pairs if isinstance(s, Size)})

    def count(x):
        return math.prod(sizes.of(x.shape))

    terms = weights = 0
    for op in (
        op for op in program.ops if op.definition in _PRODUCTS + _CONVOLUTIONS + _TRANSPOSED
    ):
        (a, b, *_), (y,) = op.inputs, op.outputs
        if op.definition in _PRODUCTS:
            is_flipped = op.attrs.get("transpose_y", False)
            terms += count(y) * sizes[b.shape[-1 if is_flipped or b.ndim == 1 else -2]]
        else:
            terms += count(a if op.definition in _TRANSPOSED else y) * math.prod(b.shape[1:])
        weights += count(b) * b.is_stored
    if work.kind == "finetuning":
        return 3 * terms, 6 * sum(map(count, program.parameters()))
    return terms * (SAMPLES if work.kind == "sampling" else 1), weights


def _terms(work):
    if work.kind == "attention":  # Two products forward and four backward, over half the square.
        return 3 * math.prod(work.shape) * work.shape[1]
    if work.model is None:
        return 0
    first, others = work.model.terms(0 if work.kind == "inference" else work.rate)
    (batch,) = work.shape
    if work.kind == "monte_carlo" and isinstance(work.model, Cnn):  # Its dropout comes late.
        return first + others + batch * work.model.terms_after_dropout(work.rate)
    if work.kind == "monte_carlo":
        return first + batch * others
    return batch * (2 * first + 3 * others if work.kind == "training" else first + others)


def _elements(work):
    """Those read and those written, at the least."""
    if work.kind in ("dropout", "block"):
        return math.prod(work.shape) * (4 if work.kind == "dropout" else 5)
    if work.kind == "attention":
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
    if traffic > _LARGEST_COPY:
        return copy_seconds(_LARGEST_COPY) * traffic / _LARGEST_COPY
    sources, targets = np.ones((2, THREADS, int(traffic) // 8 // THREADS), "float32")
    repeats = max(int(2e8 // max(traffic, 1e5)), 3)
    # Not `copyto`: memmove bypasses the cache at some sizes and is slower at others.
    return _on_every_core(lambda core: np.negative(sources[core], out=targets[core]), repeats)
