"""Kernels that fill or copy views, for the steps that need an operand in another layout."""

from __future__ import annotations

from typing import Any

from graphdrop import ops
from graphdrop.compiler.kernels import collapsed
from graphdrop.compiler.steps import Access, Instruction, Kernel, Opcode
from graphdrop.compiler.views import Buffer, View
from graphdrop.devices.cuda.fused import FusedKernel
from graphdrop.ir.sizes import Shape, product
from graphdrop.ir.types import DType


def scratch(dtype: DType, shape: Shape) -> View:
    """Row-major memory outside the plan. It lasts from the first call that uses it to the last."""
    return View.of(Buffer("temporary", dtype, product(shape)), shape)


def filling(target: View, value: Any) -> FusedKernel:
    return _storing(target, Instruction("literal", target.buffer.dtype, value=value))


def copying(target: View, source: View) -> FusedKernel:
    return _storing(target, _load(source))


def adding(target: View, source: View) -> FusedKernel:
    return _storing(target, _load(source), "accumulate")


def _storing(target: View, value: Instruction, opcode: Opcode = "store") -> FusedKernel:
    store = Instruction(opcode, value.dtype, (0,), _access(target), ops.add)
    return FusedKernel(collapsed(Kernel(target.shape, frozenset(), (value, store), ())))


def _load(source: View) -> Instruction:
    return Instruction("load", source.buffer.dtype, (), _access(source))


def _access(view: View) -> Access:
    return Access(view.buffer, view.offset, view.strides)
