"""One GPU's memory, as CuPy arrays."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from graphdrop.base.memory import HOST, Memory, on_host, plain_tensor
from graphdrop.devices.cuda.prelude import VECTOR_BYTES
from graphdrop.ir.types import Array, DType

# DLPack's numbers for a GPU's own memory, and for managed memory.
_DLPACK_GPU_TYPES = (2, 13)


class GpuMemory(Memory):
    """All work on it goes in order down one `stream`, whichever thread asks for it."""

    is_host = False

    def __init__(self, cupy: ModuleType, index: int) -> None:
        self.xp = cupy
        self.device = cupy.cuda.Device(index)
        self.stream = cupy.cuda.Stream.null
        self._process = os.getpid()

    @contextmanager
    def active(self) -> Iterator[None]:
        """If the caller is on another stream, each waits for what the other has queued."""
        if os.getpid() != self._process:
            raise RuntimeError(
                "this process was forked from one that uses the GPU, so CUDA keeps that GPU, and "
                "any weights trained on it, out of its reach; start it with multiprocessing's "
                '"spawn" method, or have it load a file that the parent saved'
            )
        with self.device:
            callers = self.xp.cuda.get_current_stream()
            if callers.ptr == self.stream.ptr:
                yield
                return
            self.stream.wait_event(callers.record())
            try:
                with self.stream:
                    yield
            finally:
                callers.wait_event(self.stream.record())

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        with self.active():
            return self.xp.empty(shape, dtype)

    def copy_in(self, array: Array) -> Array:
        with self.active():
            if not isinstance(array, np.ndarray):
                return self.xp.array(array, order="C")
            if self.xp.cuda.pinned_memory.is_memory_pinned(HOST.address(array)):
                array = array.copy()  # The GPU reads it later, when it may have been reused.
            # CuPy does not copy an array without axes but fills one, and so turns -0.0 into 0.0.
            return self.xp.array(np.atleast_1d(array), order="C").reshape(array.shape)

    def placed(self, value: Any, dtype: DType) -> Array:
        if isinstance(value, self.xp.ndarray):
            return self.xp.asarray(value, dtype)
        return self.copy_in(np.asarray(value, dtype))

    def as_array(self, value: Any) -> Array:
        if not isinstance(value, self.xp.ndarray):
            locate = getattr(value, "__dlpack_device__", None)
            if locate is None or locate()[0] not in _DLPACK_GPU_TYPES:
                return HOST.as_array(value)
            value = self.xp.from_dlpack(value)
        # Through the host, which waits for the other GPU's work and needs no link between them.
        return plain_tensor(value) if value.data.device_id == self.device.id else on_host(value)

    def adopt(self, array: Array, dtype: DType) -> Array:
        if isinstance(array, np.ndarray):
            return self.copy_in(HOST.adopt(array, dtype))
        if self.is_ready(array, dtype):
            return array
        xp = self.xp
        with self.active():
            converted = xp.array(array, dtype, order="C")
            may_overflow = dtype.kind == "f" and _largest(array.dtype) > _largest(dtype)
            if may_overflow and (xp.isinf(converted) & xp.isfinite(array)).any():
                raise FloatingPointError("overflow encountered in cast")
        return converted

    def is_ready(self, value: Any, dtype: DType) -> bool:
        if type(value) is not self.xp.ndarray or value.dtype != dtype:
            return False
        is_here = value.data.device_id == self.device.id
        return bool(is_here and value.flags.c_contiguous and value.data.ptr % VECTOR_BYTES == 0)

    def to_host(self, array: Array) -> Array:
        with self.active():
            return array.get()

    def upload(self, source: Array, adopted: Array) -> None:
        # CUDA takes its own copy of a small, pageable source, and does not wait for the GPU.
        adopted.set(source, self.stream)

    def synchronize(self) -> None:
        with self.active():
            self.stream.synchronize()

    def address(self, array: Array) -> int:
        return int(array.data.ptr)

    def allocator(self, shape: tuple[int, ...], dtype: DType) -> Callable[[], Array]:
        """CuPy's own pool does the recycling."""
        return partial(self.empty, shape, dtype)


def _largest(dtype: DType) -> float:
    if dtype.kind == "f":
        return float(np.finfo(dtype).max)
    return 1 if dtype.kind == "b" else np.iinfo(dtype).max
