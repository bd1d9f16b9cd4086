"""Writes a program as an ONNX model."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, cast

import onnx
from onnx import helper, numpy_helper

from graphdrop.compiler.lowering import Lowered, lower
from graphdrop.ir.definition import OpDef
from graphdrop.ir.program import Program
from graphdrop.ir.sizes import Size
from graphdrop.ir.variable import Variable
from graphdrop.onnx import named_forms  # noqa: F401 (it fills FORMS)
from graphdrop.onnx.builder import Builder
from graphdrop.onnx.forms import CONDITIONS, FORMS
from graphdrop.onnx.metadata import add_metadata
from graphdrop.onnx.reading import MAX_FILE_BYTES
from graphdrop.ops.checks import integer

OLDEST_OPSET = 13
NEWEST_OPSET = 28  # The newest that ONNX Runtime accepts.


def to_model(program: Program, opset: int) -> onnx.ModelProto:
    if not isinstance(program, Program):
        raise TypeError(f"expected a Program, got {type(program).__name__}")
    if not OLDEST_OPSET <= integer("opset", opset) <= NEWEST_OPSET:
        raise ValueError(f"opset must be from {OLDEST_OPSET} to {NEWEST_OPSET}, got {opset}")
    outputs = list(dict.fromkeys(program.outputs))
    if not outputs:
        raise ValueError("the program has no outputs to export")

    def has_form(definition: OpDef, inputs: Sequence[Variable], attrs: Mapping[str, Any]) -> bool:
        applies = CONDITIONS.get(definition)
        return definition in FORMS and (applies is None or applies(opset, *inputs, **attrs))

    lowered = lower(program, outputs, keep=has_form, update=False)
    if (
        sum(math.prod(cast(Any, v.shape)) * v.dtype.itemsize for v in lowered.state)
        > MAX_FILE_BYTES
    ):
        raise ValueError("the weights take over 2 GiB, which is more than an ONNX file holds")
    # An input that nothing at all reads is part of the interface, as it was in a loaded file.
    needed = {variable.name for variable in lowered.feeds}
    inputs = [x for x in program.inputs if x.name in needed or not program.readers(x)]
    builder = Builder(opset, program, inputs)
    _name_outputs(builder, _add_nodes(builder, lowered), outputs)
    with program.state.lock:
        weights = [numpy_helper.from_array(program.state[v.name], v.name) for v in lowered.state]
    graph = helper.make_graph(
        builder.nodes,
        "graphdrop",
        [_described(variable) for variable in inputs],
        [_described(variable) for variable in outputs],
        weights + builder.initializers,
    )
    opsets = [helper.make_opsetid("", opset)]
    oldest = helper.find_min_ir_version_for(opsets)  # Runtimes refuse an IR newer than theirs.
    model = helper.make_model(
        graph, opset_imports=opsets, ir_version=oldest, producer_name="graphdrop"
    )
    add_metadata(model, program.metadata)
    return model


def _add_nodes(builder: Builder, lowered: Lowered) -> list[str]:
    names = {variable: variable.name for variable in lowered.feeds + lowered.state}
    for op in lowered.ops:
        try:
            if op.definition not in FORMS:
                raise ValueError("ONNX has nothing like it")
            results = FORMS[op.definition](builder, op, *(names[x] for x in op.inputs))
            names.update(
                zip(op.outputs, [results] if isinstance(results, str) else results, strict=True)
            )
        except ValueError as error:
            raise ValueError(
                f"cannot export {op.type}: {error}\n  built at {op.location}"
            ) from None
    return [names[result] for result in lowered.results]


def _name_outputs(builder: Builder, results: Sequence[str], outputs: Sequence[Variable]) -> None:
    """Give each result its output's name, through an Identity if it needs to keep its own."""
    computed = {name for node in builder.nodes for name in node.output}
    renamed: dict[str, str] = {}
    for result, output in zip(results, outputs, strict=True):
        if result != output.name:
            is_free = result in computed and result not in renamed
            renamed[result if is_free else builder.node("Identity", result)] = output.name
    for node in builder.nodes:
        for names in (node.input, node.output):
            names[:] = [renamed.get(name, name) for name in names]


def _described(variable: Variable) -> onnx.ValueInfoProto:
    shape = [size.name or str(size) if isinstance(size, Size) else size for size in variable.shape]
    element = helper.np_dtype_to_tensor_dtype(variable.dtype)
    return helper.make_tensor_value_info(variable.name, element, shape)
