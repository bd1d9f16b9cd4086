"""Where arrays live. The host's memory is defined here; a GPU's subclasses it."""

from __future__ import annotations

import ctypes
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from graphdrop.base.recycling import Recycler

CACHE_LINE = 64
BYTE = np.dtype(np.uint8)
_HUGE_PAGE = 1 << 21
_TLB_REACH = 1 << 23  # With small pages.
_WIDEST_ALIGNMENT = 256  # cuBLAS's.
_HEADER_BYTES = object.__basicsize__
_read_address = ctypes.c_int64.from_address


class Memory:
    """Allocates arrays in one place, and moves them between it and the host."""

    xp: Any = np  # The array library that computes on them.
    is_host = True

    def active(self) -> AbstractContextManager[object]:
        """A context in which `xp` allocates and computes here."""
        return nullcontext()

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        """An array that starts on a cache line, so that no vector load straddles two."""
        return aligned(np.empty, shape, dtype)

    def together(self, lengths: Sequence[int]) -> Iterator[Any]:
        """Arrays of so many bytes. In one block they get huge pages, which each alone may not.

        Each takes its memory only when it is reached and written.
        """
        if sum(lengths) < _TLB_REACH:
            return (self.empty((n,), BYTE) for n in lengths)
        *starts, end = accumulate((n + -n % _WIDEST_ALIGNMENT for n in lengths), initial=0)
        block = self.empty((end,), BYTE)
        return (block[start : start + n] for start, n in zip(starts, lengths, strict=True))

    def copy_in(self, array: Any) -> Any:
        """A contiguous copy, here, of an array that is here or on the host."""
        copy = self.empty(array.shape, array.dtype)
        copy[...] = array
        return copy

    def as_array(self, value: Any) -> Any:
        """Whatever a user fed, as an array here or on the host; a copy only if need be."""
        if isinstance(value, np.ndarray) and np.any(getattr(value, "mask", False)):
            raise ValueError("some of its elements are masked; fill them first")
        value = on_host(plain_tensor(value))
        speaks_only_dlpack = hasattr(value, "__dlpack__") and not hasattr(value, "__array__")
        array = np.from_dlpack(value) if speaks_only_dlpack else np.asarray(value)
        # A data frame with columns of several kinds gives objects, which may all be numbers.
        return np.array(array.tolist()).reshape(array.shape) if array.dtype == object else array

    def adopt(self, array: Any, dtype: np.dtype[Any]) -> Any:
        """`array` here, contiguous, aligned and of `dtype`; a copy only if need be."""
        return array if self.is_ready(array, dtype) else np.array(array, dtype, order="C")

    def placed(self, value: Any, dtype: np.dtype[Any]) -> Any:
        """A number or an array as an array here, at any strides. `active` must be entered."""
        return np.asarray(value, dtype)

    def is_ready(self, value: Any, dtype: np.dtype[Any]) -> bool:
        """Whether a kernel can read `value` as it is."""
        if type(value) is not np.ndarray or value.dtype != dtype:
            return False
        flags = value.flags
        return flags.c_contiguous and flags.aligned

    def to_host(self, array: Any) -> Any:
        return array

    def upload(self, source: Any, adopted: Any) -> None:
        """Bring `adopted`, which `adopt` made from the host's `source`, up to date with it."""

    def synchronize(self) -> None:
        """Wait for the work queued so far, so that another library may read the arrays."""

    def address(self, array: Any) -> int:
        # The first field of NumPy's array struct; `array.ctypes.data` takes six times as long.
        return _read_address(id(array) + _HEADER_BYTES).value

    def allocator(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Callable[[], Any]:
        """What makes the array for a result, run after run."""
        return self.recycler.results(shape, dtype)

    @cached_property
    def recycler(self) -> Recycler:
        return Recycler(self)


HOST = Memory()


def aligned(make: Callable[..., Any], shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    """A host array within a block from `make`, which is `np.empty` or `np.zeros`."""
    size = math.prod(shape) * dtype.itemsize
    # NumPy asks for huge pages, but gets them only for the aligned parts of a block.
    alignment = _HUGE_PAGE if size >= _HUGE_PAGE else CACHE_LINE
    block = make(size + alignment, np.uint8)
    return np.ndarray(shape, dtype, block, -HOST.address(block) % alignment)


def plain_tensor(value: Any) -> Any:
    """`value` without a gradient, and in float32 if it is PyTorch's or CuPy's bfloat16."""
    if is_cupy_array(value) and value.dtype.name == "bfloat16":
        with value.device:
            return value.astype(np.float32)
    torch = sys.modules.get("torch")  # Whoever has such a tensor has imported it.
    if torch is None or not isinstance(value, torch.Tensor):
        return value
    return value.detach().float() if value.dtype == torch.bfloat16 else value.detach()


def is_cupy_array(value: Any) -> bool:
    cupy = sys.modules.get("cupy")  # Whoever has such an array has imported it.
    return cupy is not None and isinstance(value, cupy.ndarray)


def on_host(value: Any) -> Any:
    """A CuPy array's copy, which NumPy refuses to make unasked. Other values pass through."""
    if not is_cupy_array(value):
        return value
    with value.device:  # So that the copy follows the work on that GPU's stream.
        return plain_tensor(value).get()
