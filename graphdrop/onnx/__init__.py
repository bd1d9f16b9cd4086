"""ONNX files. The onnx package is imported only when one is used."""

from __future__ import annotations

import os

from graphdrop.base.errors import import_extra
from graphdrop.base.files import PathLike
from graphdrop.ir.program import Program

__all__ = ["load", "save"]


def load(path: PathLike) -> Program:
    """The model in an ONNX file, as a training program whose ops each have the file's mode.

    Its weights are parameters, and its inputs, outputs and other values keep their names.
    A node that graphdrop cannot run is an opaque op.
    """
    from graphdrop.onnx.loading import load_file

    return load_file(os.fspath(path))


def save(program: Program, path: PathLike, opset: int | None = None) -> None:
    """Write what computes `program.outputs`, with run-time sizes left symbolic.

    Each op keeps its mode, so export the result of `optimize_for_inference` to deploy a model.
    A loaded program keeps its file's opset, and the nodes that no pass has changed. Any other
    is written at opset 18, unless `opset` says otherwise.
    """
    import_extra("onnx", extra="onnx")
    from graphdrop.onnx.exporter.files import write_model
    from graphdrop.onnx.exporter.model import to_model

    write_model(path, *to_model(program, opset))
