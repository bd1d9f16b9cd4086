"""The two kinds of model file that the commands take."""

from __future__ import annotations

import warnings
from pathlib import Path

from graphdrop import onnx, storage
from graphdrop.base.errors import import_extra
from graphdrop.cli import reports
from graphdrop.ir.program import Program


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def read(path: Path) -> Program:
    return onnx.load(path) if is_onnx(path) else storage.load(path)


def data_files(path: Path) -> set[Path]:
    """The other files that hold a model's weights."""
    if not is_onnx(path):
        return set()
    import_extra("onnx", extra="onnx")
    from graphdrop.onnx.importer import files

    return set(files.outline_of(path).data_files)


def is_checkpoint(program: Program, path: Path) -> bool:
    """In any other file, a live dropout was left live on purpose."""
    return not program.is_test and not is_onnx(path)


def warn_if_no_dropout(program: Program, path: Path) -> None:
    if not reports.dropouts(program):
        reason = f"{path} has no dropout to keep; passes.insert_dropout adds some"
        warnings.warn(reason, stacklevel=1)
