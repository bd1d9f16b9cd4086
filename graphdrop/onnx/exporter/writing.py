"""Hands each op of a lowering to its writer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from graphdrop.base.errors import located, reason_at
from graphdrop.ir.definition import OpDef
from graphdrop.ir.op import Op
from graphdrop.ir.variable import Variable
from graphdrop.onnx.exporter import images as image_writers  # noqa: F401 (they add to WRITERS)
from graphdrop.onnx.exporter import indexed as indexed_writers  # noqa: F401
from graphdrop.onnx.exporter import opaque as opaque_writer  # noqa: F401
from graphdrop.onnx.exporter.builder import Builder
from graphdrop.onnx.exporter.primitives import CONDITIONS, WRITERS
from graphdrop.onnx.exporter.recurrent import bidirectional_pairs, write_both
from graphdrop.transforms.lowering import Keep


def with_a_writer(opset: int) -> Keep:
    """What a lowering for this opset is to leave whole."""

    def has_writer(definition: OpDef, inputs: Sequence[Variable], attrs: Mapping[str, Any]) -> bool:
        applies = CONDITIONS.get(definition, lambda *_, **__: True)
        return bool(WRITERS.get(definition)) and applies(opset, *inputs, **attrs)

    return has_writer


def write_ops(b: Builder, ops: Sequence[Op], names: dict[Variable, str]) -> None:
    """Add their nodes, and to `names` what those call their results."""
    forward_of = bidirectional_pairs(ops)
    waiting = set(forward_of.values())
    for op in ops:
        if op in forward_of:
            names |= write_both(b, forward_of[op], op, names, ops)
        elif op not in waiting and op.outputs[0] not in names:
            names.update(zip(op.outputs, _written(b, op, names), strict=True))


def _written(b: Builder, op: Op, names: Mapping[Variable, str]) -> list[str]:
    try:
        if WRITERS.get(op.definition) is None:
            raise ValueError("ONNX has nothing like it")
        results = WRITERS[op.definition](b, op, *(names[x] for x in op.inputs))
    except ValueError as error:
        reason = f"cannot export {op.type}: {reason_at(error, op.location)}"
        raise located(ValueError(reason), op.location) from None
    return [results] if isinstance(results, str) else results
