"""The part of CuPy's interface that graphdrop uses, with its signatures and its refusals."""

import ctypes
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
from numpy.lib.stride_tricks import as_strided

from emulation import kernels
from emulation.arrays import FUNCTIONS, on_device
from emulation.arrays import array as array
from emulation.arrays import asarray as asarray
from emulation.arrays import empty as empty
from emulation.arrays import from_dlpack as from_dlpack
from emulation.arrays import ndarray as ndarray
from emulation.machine import CUDARuntimeError, Device, Stream, machine

globals().update({name: on_device(getattr(np, name)) for name in FUNCTIONS})

_DEVICE_TO_HOST, _PLAIN, _TRANSPOSED, _DEFAULT = 2, 0, 1, -1
_TYPES = {0: "float32", 1: "float64", 2: "float16"}
# The sums' type, then those of a, b and c.
_SUPPORTED = [(68, 0, 0, 0), (68, 2, 2, 0), (70, 1, 1, 1)]


class _Module:
    def load(self, cubin):
        self._library, self._device_id = kernels.Library(cubin), machine.device_id

    def get_function(self, name):
        def launch(grid, block, args):
            assert machine.device_id == self._device_id
            machine.record("launch")
            turns = self._library.launch(name, *grid, *block, args, machine.is_backward)
            machine.most_turns = max(machine.most_turns, turns)

        return launch


def _copy_to_host(dst, src, size, kind, stream):
    assert (kind, stream) == (_DEVICE_TO_HOST, machine.get_current_stream().ptr)
    ctypes.memmove(dst, src, size)


def _matrices(address, type, pitch, stride, count, rows, columns, operation=_PLAIN):
    if operation == _TRANSPOSED:
        return _matrices(address, type, pitch, stride, count, columns, rows).swapaxes(1, 2)
    size = np.dtype(_TYPES[type]).itemsize
    assert max(rows, 1) <= pitch < 2**31, "CUBLAS_STATUS_INVALID_VALUE"
    assert (stride >= 0, address % size) == (True, 0)
    first = np.frombuffer((ctypes.c_char * size).from_address(address), _TYPES[type])
    return as_strided(first, (count, rows, columns), [step * size for step in (stride, 1, pitch)])


def _gemm(handle, transa, transb, m, n, k, alpha, *operands):
    """cublasGemmStridedBatchedEx as its manual defines it: column-major, with sizes in C ints."""
    a, b, (beta, *c), (count, sums, algorithm) = (
        operands[start:end] for start, end in pairwise([0, 4, 8, 13, None])
    )
    assert {type(word) for word in (transa, transb, m, n, k, alpha, *operands)} == {int}
    assert (handle, algorithm) == (Device(machine.device_id).cublas_handle, _DEFAULT)
    assert all(0 < size < 2**31 for size in (m, n, k, count))
    assert (sums, a[1], b[1], c[1]) in _SUPPORTED, "CUBLAS_STATUS_NOT_SUPPORTED"
    machine.record(f"gemm {_TYPES[a[1]]}")
    left, right = _matrices(*a, count, m, k, transa), _matrices(*b, count, k, n, transb)
    out = _matrices(*c, count, m, n)
    alpha, beta = (_matrices(factor, c[1], 1, 0, 1, 1, 1).item() for factor in (alpha, beta))
    with np.errstate(all="ignore"):
        product = alpha * np.matmul(left, right, dtype=out.dtype)
        out[...] = product + beta * out if beta else product


cuda = SimpleNamespace(
    Device=Device,
    Module=_Module,
    Stream=Stream,
    get_current_stream=machine.get_current_stream,
    compiler=SimpleNamespace(
        compile_using_nvrtc=lambda source, options: (kernels.build(source), {})
    ),
    cublas=SimpleNamespace(
        CUBLAS_OP_N=_PLAIN,
        CUBLAS_OP_T=_TRANSPOSED,
        CUBLAS_COMPUTE_32F=68,
        CUBLAS_COMPUTE_64F=70,
        CUBLAS_GEMM_DEFAULT=_DEFAULT,
        gemmStridedBatchedEx=_gemm,
    ),
    nvrtc=SimpleNamespace(getVersion=lambda: (0, 0)),
    pinned_memory=SimpleNamespace(is_memory_pinned=lambda data: data in machine.pinned),
    runtime=SimpleNamespace(
        CUDARuntimeError=CUDARuntimeError,
        CUDA_R_16F=2,
        CUDA_R_32F=0,
        CUDA_R_64F=1,
        driverGetVersion=lambda: 13000,
        getDeviceCount=lambda: 2,
        memcpyAsync=_copy_to_host,
        memcpyDeviceToHost=_DEVICE_TO_HOST,
    ),
)
