"""graphdrop behind the `onnx.backend` interface, which the onnx package's own tests drive.

Those tests feed shapes and axes as inputs. A program needs them when it is built, so each run
loads the model with just those feeds as constants.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, numpy_helper
from onnx.backend import base

from graphdrop.base.errors import FormatError
from graphdrop.ir.program import Program
from graphdrop.ir.types import Array
from graphdrop.onnx.importer.evaluation import NotKnownError
from graphdrop.onnx.importer.model import to_program
from graphdrop.runtime.executor import Executor


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device == "CPU"

    @classmethod
    def prepare(cls, model: ModelProto, device: str = "CPU", **options: Any) -> PreparedModel:
        """`options` are the Executor's."""
        return PreparedModel(model, Executor(device.lower(), **options))


class PreparedModel(base.BackendRep):
    def __init__(self, model: ModelProto, executor: Executor) -> None:
        self._model, self._executor = model, executor
        stored = {tensor.name for tensor in model.graph.initializer}
        self._names = [value.name for value in model.graph.input if value.name not in stored]

    def run(self, inputs: Sequence[Array], **options: Any) -> tuple[Array, ...]:
        feed = dict(zip(self._names, inputs, strict=True))
        program = self._program(feed)
        return tuple(self._executor.run(program, {x.name: feed[x.name] for x in program.inputs}))

    def _program(self, feed: Mapping[str, Array]) -> Program:
        model = copy.deepcopy(self._model)
        while True:
            try:
                return to_program(copy.deepcopy(model), source=model.graph.name, strict=True)
            except FormatError as error:
                cause = error.__cause__
                if not (isinstance(cause, NotKnownError) and cause.culprit.kind == "input"):
                    raise
                name = cause.culprit.name
                model.graph.initializer.append(
                    numpy_helper.from_array(np.asarray(feed[name]), name)
                )
