"""Finds CuPy and a GPU, or says which part is missing and how to get it."""

from __future__ import annotations

from types import ModuleType

from graphdrop.base.errors import import_extra

_OLDER_CUDA = 'use ".[cuda12]" if `nvidia-smi` shows CUDA 12'


def cupy_and_gpu_count() -> tuple[ModuleType, int]:
    """CuPy, once it is known to have a driver and its libraries, and how many GPUs it sees."""
    try:
        cupy = import_extra("cupy", "cuda13")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"{error} ({_OLDER_CUDA})", name=error.name) from error
    count = _count_gpus(cupy.cuda.runtime)
    try:
        cupy.cuda.cublas, cupy.cuda.nvrtc.getVersion()
    except (ImportError, RuntimeError) as error:
        raise ImportError(
            'CuPy cannot load cuBLAS or NVRTC; `pip install ".[cuda13]"` in a clone of graphdrop '
            f"brings both ({_OLDER_CUDA}): {error}"
        ) from error
    return cupy, count


def _count_gpus(runtime: ModuleType) -> int:
    driver = runtime.driverGetVersion() // 1000
    if driver == 0:
        raise RuntimeError(
            "CuPy is installed, but there is no NVIDIA driver; install it with the system's "
            "package manager, or start the container with --gpus, until `nvidia-smi` works"
        )
    try:
        return int(runtime.getDeviceCount())
    except runtime.CUDARuntimeError as error:
        raise RuntimeError(
            f"the NVIDIA driver, which is for CUDA {driver}, offers CuPy no GPU ({error}); check "
            f"`nvidia-smi` and CUDA_VISIBLE_DEVICES, and that the extra installed is cuda{driver}"
        ) from error
