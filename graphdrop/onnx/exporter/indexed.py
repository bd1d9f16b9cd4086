"""The writers of the gathers and scatters, `cumsum` and `topk`."""

from __future__ import annotations

from typing import Any

from graphdrop import ops
from graphdrop.ir.op import Op
from graphdrop.ir.sizes import product
from graphdrop.ir.types import BOOL, FLOAT16, INT64
from graphdrop.ir.variable import Variable
from graphdrop.onnx.exporter.builder import Builder
from graphdrop.onnx.exporter.primitives import REDUCTION_OPSETS, folded_by_index, writes
from graphdrop.ops.checks import spliced


@writes(ops.cumsum)
def _cumsum(b: Builder, op: Op, x: str) -> str:
    flags = {key: 1 for key in ("exclusive", "reverse") if op.attrs[key]}
    return b.node("CumSum", x, b.constant(op.attrs["axis"]), **flags)


@writes(ops.topk, ops.arg_topk)
def _top_k(b: Builder, op: Op, x: str) -> list[str]:
    if op.attrs["k"] == 0:
        raise ValueError("ONNX's TopK needs a k of at least 1")
    settings = {"axis": op.attrs["axis"], "largest": int(op.attrs["largest"])}
    results = b.node_with("TopK", x, b.shape([op.attrs["k"]]), outputs=2, **settings)
    return results[-len(op.outputs) :]


@writes(ops.gather_elements, ops.take_along)
def _gather_elements(b: Builder, op: Op, x: str, index: str) -> str:
    return b.node("GatherElements", x, index, axis=op.attrs["axis"])


def _points(b: Builder, op: Op, index: str) -> str:
    return index if op.inputs[1].dtype == INT64 else b.cast(index, INT64)


def _has_coordinates(opset: int, x: Variable, index: Variable, *_: Variable, **attrs: Any) -> bool:
    return index.shape[-1] != 0


@writes(ops.gather_nd, when=_has_coordinates)
def _gather_nd(b: Builder, op: Op, x: str, index: str) -> str:
    return b.node("GatherND", x, _points(b, op, index), batch_dims=op.attrs["batch_dims"])


def _has_reduction(opset: int, x: Variable, *_: Variable, reduction: str, **attrs: Any) -> bool:
    """ONNX has no mean, and does not say which of two updates is the last.

    ONNX Runtime reduces no float16.
    """
    is_known = reduction in REDUCTION_OPSETS and opset >= REDUCTION_OPSETS[reduction]
    return reduction == "none" or (is_known and x.dtype not in (BOOL, FLOAT16))


def _can_scatter_points(opset: int, *inputs: Variable, **attrs: Any) -> bool:
    return _has_coordinates(opset, *inputs) and _has_reduction(opset, *inputs, **attrs)


@writes(ops.scatter_nd, when=_can_scatter_points)
@writes(ops.scatter_elements, when=_has_reduction)
def _scatter(b: Builder, op: Op, x: str, index: str, updates: str) -> str:
    settings = {key: value for key, value in op.attrs.items() if value != "none"}
    if op.definition is ops.scatter_elements:
        return b.node("ScatterElements", x, index, updates, **settings)
    return b.node("ScatterND", x, _points(b, op, index), updates, **settings)


@writes(ops.put)
def _put(b: Builder, op: Op, x: str, index: str) -> str:
    shape, (y,), axis, span = op.inputs[0].shape, op.outputs, op.attrs["axis"], op.attrs["span"]
    index = index if op.inputs[1].shape == shape else b.expand(index, shape)
    if span != 1:
        flat = spliced(y.shape, axis, product(shape[axis : axis + span]))
        x, index = b.reshape(x, flat), b.reshape(index, flat)
    return folded_by_index(b, x, index, axis, y.type, op.attrs["reduction"])
