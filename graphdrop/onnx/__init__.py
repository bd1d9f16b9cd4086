"""ONNX files. The onnx package is imported only when one is used."""

from __future__ import annotations

from graphdrop.errors import import_extra
from graphdrop.files import PathLike, write_atomically
from graphdrop.ir.program import Program

__all__ = ["save"]


def save(program: Program, path: PathLike, opset: int = 18) -> None:
    """Write what computes `program.outputs`, with run-time sizes left symbolic.

    Each op keeps its mode, so export the result of `optimize_for_inference` to deploy a model.
    """
    import_extra("onnx", extra="onnx")
    from graphdrop.onnx.export import to_model

    write_atomically(path, [to_model(program, opset).SerializeToString()])
