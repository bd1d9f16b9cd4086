"""PyTorch's tensors and dtypes, as ours."""

from __future__ import annotations

from typing import Any

import torch

from graphdrop.base.errors import DTypeError
from graphdrop.ir.types import BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, INT64, Array, DType

_DTYPES = {
    torch.bool: BOOL,
    torch.uint8: INT32,
    torch.int8: INT32,
    torch.int16: INT32,
    torch.int32: INT32,
    torch.int64: INT64,
    torch.bfloat16: FLOAT32,
    torch.float16: FLOAT16,
    torch.float32: FLOAT32,
    torch.float64: FLOAT64,
}


def dtype_of(tensor: Any) -> DType:
    if tensor.dtype not in _DTYPES:
        raise DTypeError(f"graphdrop has no dtype for {tensor.dtype}")
    return _DTYPES[tensor.dtype]


def private_copy(tensor: Any) -> Any:
    """A copy on the CPU, in float32 if it was in bfloat16."""
    dtype = torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype
    layout = torch.contiguous_format
    return tensor.detach().to("cpu", dtype, copy=True, memory_format=layout)


def array_of(tensor: Any) -> Array:
    """The same memory, if we have the dtype."""
    return tensor.detach().to("cpu", getattr(torch, dtype_of(tensor).name)).numpy()
