"""Writes a program as an ONNX model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, cast

import onnx
from onnx import helper

from graphdrop.base.arguments import integer
from graphdrop.base.errors import located
from graphdrop.distributed.parallelize import is_data_parallel, single_process
from graphdrop.ir.definition import OpDef
from graphdrop.ir.op import Op, needed_ops
from graphdrop.ir.program import Program
from graphdrop.ir.sizes import Size, symbols_in
from graphdrop.ir.types import Array
from graphdrop.ir.variable import Variable
from graphdrop.onnx.exporter import images as image_writers  # noqa: F401 (they add to WRITERS)
from graphdrop.onnx.exporter import indexed as indexed_writers  # noqa: F401
from graphdrop.onnx.exporter.builder import Builder
from graphdrop.onnx.exporter.primitives import CONDITIONS, WRITERS
from graphdrop.onnx.metadata import add_metadata
from graphdrop.transforms.lowering import lower

OLDEST_OPSET = 13
NEWEST_OPSET = 28  # The newest that ONNX Runtime accepts.


def to_model(program: Program, opset: int) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """The model, and the values of its initializers that have no data yet."""
    if not isinstance(program, Program):
        raise TypeError(f"expected a Program, got {type(program).__name__}")
    if not OLDEST_OPSET <= integer("opset", opset) <= NEWEST_OPSET:
        raise ValueError(f"opset must be from {OLDEST_OPSET} to {NEWEST_OPSET}, got {opset}")
    program = single_process(program) if is_data_parallel(program) else program
    opsets = [helper.make_opsetid("", opset)]
    oldest = helper.find_min_ir_version_for(opsets)  # Runtimes refuse an IR newer than theirs.
    model = helper.make_model(
        _to_graph(program, opset),
        opset_imports=opsets,
        ir_version=oldest,
        producer_name="graphdrop",
    )
    add_metadata(model, program.metadata)
    names = [tensor.name for tensor in model.graph.initializer if tensor.name in program.state]
    return model, program.state.views(names)


def _to_graph(program: Program, opset: int) -> onnx.GraphProto:
    outputs = list(dict.fromkeys(program.outputs))
    if not outputs:
        raise ValueError("the program has no outputs to export")

    def has_writer(definition: OpDef, inputs: Sequence[Variable], attrs: Mapping[str, Any]) -> bool:
        applies = CONDITIONS.get(definition)
        return bool(WRITERS.get(definition)) and (
            applies is None or applies(opset, *inputs, **attrs)
        )

    # The values on the way are fetched only to learn which nodes should carry their names.
    inner = [y for op in needed_ops(program.ops, outputs) for y in op.outputs if not y.is_temporary]
    lowered = lower(program, outputs + inner, keep=has_writer, update=False)
    results = lowered.results[: len(outputs)]
    ops = needed_ops(lowered.ops, results)
    read = {*results, *(x for op in ops for x in op.inputs)}
    fed = {x.name for x in lowered.feeds if x in read or symbols_in(x.shape)}
    # An input that nothing at all reads is part of the interface, as it was in a loaded file.
    inputs = [x for x in program.inputs if x.name in fed or not program.readers(x)]
    builder = Builder(opset, program, inputs)
    names = _add_nodes(builder, ops, lowered.feeds + lowered.state)
    twins = zip(outputs + inner, lowered.results, strict=True)
    _give_names(builder, {own: names[twin] for own, twin in twins if twin in names}, outputs)
    return helper.make_graph(
        builder.nodes,
        "graphdrop",
        [_described(variable) for variable in inputs],
        [_described(variable) for variable in outputs],
        [_without_data(x) for x in lowered.state if x in read] + builder.initializers,
    )


def _add_nodes(
    builder: Builder, ops: Sequence[Op], declared: Sequence[Variable]
) -> dict[Variable, str]:
    """Write `ops`, and return what the graph calls each value."""
    names = {variable: variable.name for variable in declared}
    for op in ops:
        try:
            if WRITERS.get(op.definition) is None:
                raise ValueError("ONNX has nothing like it")
            results = WRITERS[op.definition](builder, op, *(names[x] for x in op.inputs))
        except ValueError as error:
            raise located(ValueError(f"cannot export {op.type}: {error}"), op.location) from None
        results = [results] if isinstance(results, str) else results
        names.update(zip(op.outputs, results, strict=True))
    return names


def _give_names(
    builder: Builder, written: Mapping[Variable, str], outputs: Sequence[Variable]
) -> None:
    """Name nodes' results after the program's values. An output gets an Identity if need be."""
    free = {name for node in builder.nodes for name in node.output}
    renamed: dict[str, str] = {}
    required = set(outputs)
    for variable, name in written.items():
        if name in free:
            free.remove(name)
            renamed[name] = variable.name
        elif variable in required and name != variable.name:
            renamed[builder.node("Identity", name)] = variable.name
    for node in builder.nodes:
        for names in (node.input, node.output):
            names[:] = [renamed.get(name, name) for name in names]


def _without_data(weight: Variable) -> onnx.TensorProto:
    element = helper.np_dtype_to_tensor_dtype(weight.dtype)
    return onnx.TensorProto(
        name=weight.name, data_type=element, dims=cast(Sequence[int], weight.shape)
    )


def _described(variable: Variable) -> onnx.ValueInfoProto:
    shape = [size.name or str(size) if isinstance(size, Size) else size for size in variable.shape]
    element = helper.np_dtype_to_tensor_dtype(variable.dtype)
    return helper.make_tensor_value_info(variable.name, element, shape)
