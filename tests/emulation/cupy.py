"""The part of CuPy's interface that graphdrop uses, with its signatures and its refusals."""

import ctypes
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

_DEVICE_TO_HOST, _PLAIN, _TRANSPOSED = 2, 0, 1


class _Module:
    def load(self, cubin):
        self._library, self._device_id = kernels.Library(cubin), machine.device_id

    def get_function(self, name):
        def launch(grid, block, args):
            assert machine.device_id == self._device_id
            machine.record("launch")
            self._library.launch(name, *grid, *block, args, machine.is_backward)

        return launch


def _copy_to_host(dst, src, size, kind, stream):
    assert (kind, stream) == (_DEVICE_TO_HOST, machine.get_current_stream().ptr)
    ctypes.memmove(dst, src, size)


def _gemm(element):
    """gemmStridedBatched as cuBLAS's manual defines it: column-major, with sizes in C ints."""

    def matrices(address, rows, columns, pitch, stride, count, operation=_PLAIN):
        if operation == _TRANSPOSED:
            return matrices(address, columns, rows, pitch, stride, count).swapaxes(1, 2)
        assert max(rows, 1) <= pitch < 2**31, "CUBLAS_STATUS_INVALID_VALUE"
        assert stride >= 0
        first = np.ctypeslib.as_array((element * 1).from_address(address))
        strides = [step * first.itemsize for step in (stride, 1, pitch)]
        return as_strided(first, (count, rows, columns), strides)

    def gemm(handle, transa, transb, m, n, k, alpha, *operands):
        a, lda, stride_a, b, ldb, stride_b, beta, c, ldc, stride_c, count = operands
        assert handle == Device(machine.device_id).cublas_handle
        assert all(0 < size < 2**31 for size in (m, n, k, count))
        assert element.from_address(beta).value == 0
        machine.record("gemm")
        left = matrices(a, m, k, lda, stride_a, count, transa)
        right = matrices(b, k, n, ldb, stride_b, count, transb)
        with np.errstate(all="ignore"):
            product = element.from_address(alpha).value * (left @ right)
        matrices(c, m, n, ldc, stride_c, count)[...] = product

    return gemm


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
        sgemmStridedBatched=_gemm(ctypes.c_float),
        dgemmStridedBatched=_gemm(ctypes.c_double),
    ),
    nvrtc=SimpleNamespace(getVersion=lambda: (0, 0)),
    pinned_memory=SimpleNamespace(is_memory_pinned=lambda data: data in machine.pinned),
    runtime=SimpleNamespace(
        CUDARuntimeError=CUDARuntimeError,
        driverGetVersion=lambda: 13000,
        getDeviceCount=lambda: 2,
        memcpyAsync=_copy_to_host,
        memcpyDeviceToHost=_DEVICE_TO_HOST,
    ),
)
