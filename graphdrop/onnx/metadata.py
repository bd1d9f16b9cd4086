"""Carries what a model says of itself through `program.metadata`, from one file to the next.

Its `metadata_props` keep their keys. The rest goes under keys that start with "onnx:".
"""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from onnx import ModelProto, ValueInfoProto, helper

from graphdrop.ir.program import Program
from graphdrop.passes.set_dropout_rate import CALIBRATED_AT

_PREFIX = "onnx:"
_FIELDS = ("doc_string", "domain", "model_version", "graph.name", "graph.doc_string")
_AXIS_NAMES = _PREFIX + "output_axes"
_INPUT_TYPES = _PREFIX + "input_types"


def metadata_of(model: ModelProto) -> dict[str, str]:
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    for path in _FIELDS:
        if value := getattr(*_field(model, path)):
            metadata[_PREFIX + path] = str(value)
    # An input's names become the program's sizes, but an output's sizes are inferred afresh.
    names = {y.name: [dim.dim_param for dim in _dims(y)] for y in model.graph.output}
    if named := {output: axes for output, axes in names.items() if any(axes)}:
        metadata[_AXIS_NAMES] = json.dumps(named)
    return metadata


def note_input_types(metadata: dict[str, str], inputs: Sequence[ValueInfoProto]) -> None:
    """For the inputs whose types a program cannot express."""
    if inputs:
        metadata[_INPUT_TYPES] = json.dumps({x.name: x.SerializeToString().hex() for x in inputs})


def input_types(metadata: Mapping[str, str]) -> dict[str, ValueInfoProto]:
    noted = json.loads(metadata.get(_INPUT_TYPES, "{}"))
    return {name: ValueInfoProto.FromString(bytes.fromhex(data)) for name, data in noted.items()}


def add_metadata(model: ModelProto, program: Program) -> None:
    rest = {key: value for key, value in program.metadata.items() if key != _INPUT_TYPES}
    if CALIBRATED_AT in rest:  # A program that is read from the file counts its steps from 0.
        rest[CALIBRATED_AT] = str(int(rest[CALIBRATED_AT]) - program.state.iteration)
    for path in _FIELDS:
        if _PREFIX + path in rest:
            owner, name = _field(model, path)
            setattr(owner, name, type(getattr(owner, name))(rest.pop(_PREFIX + path)))
    names = json.loads(rest.pop(_AXIS_NAMES, "{}"))
    for output in model.graph.output:
        if len(axes := names.get(output.name, ())) == len(_dims(output)):
            for dim, name in zip(_dims(output), axes, strict=True):
                if name and dim.dim_param:
                    dim.dim_param = name
    helper.set_model_props(model, rest)


def _field(model: ModelProto, path: str) -> tuple[Any, str]:
    *owners, name = path.split(".")
    return functools.reduce(getattr, owners, model), name


def _dims(value: ValueInfoProto) -> Sequence[Any]:
    return list(value.type.tensor_type.shape.dim)
