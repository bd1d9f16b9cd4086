"""Says what a file is, once a reader has failed on it."""

from __future__ import annotations

import os
import re

from graphdrop.base.errors import FormatError
from graphdrop.base.files import PathLike

SAFETENSORS, ONNX, NUMPY = "a safetensors file", "an ONNX file", "a NumPy file"
_PADDLE, _PYTORCH = "one of Paddle's files", "a PyTorch file"
_ADVICE = {
    SAFETENSORS: "if graphdrop saved it, use graphdrop.load",
    ONNX: "use graphdrop.onnx.load, or on the command line a name that ends in .onnx",
    _PADDLE: "convert the model with paddle2onnx, and load the ONNX file",
    _PYTORCH: "load the module in PyTorch, and give it to graphdrop.torch.load",
    "a Git LFS pointer": "fetch the file itself with `git lfs pull`",
}
# Paddle's have no mark of their own.
_PADDLES_NAMES = re.compile(r"(\.pd(model|i?params|opt)|__model__|__params__)$")
# By how they start. The first that fits counts.
_STARTS = {
    SAFETENSORS: rb".{4}\0{4}\{",
    _PADDLE: rb'\{"base_code"',
    _PYTORCH: rb"PK\x03\x04.{26}[^\0]*/data\.pkl",
    NUMPY: rb"\x93NUMPY|PK\x03\x04.{26}[^\0]*?\.npy",
    "a zip archive": rb"PK\x03\x04",
    "a gzip archive": rb"\x1f\x8b\x08",
    "a Python pickle": rb"\x80[\x02-\x05][^\0]",
    "an HDF5 file": rb"\x89HDF",
    "a GGUF file": rb"GGUF",
    "a TensorFlow Lite file": rb".{4}TFL3",
    "a picture": rb"\x89PNG|\xff\xd8\xff|GIF8",
    "a PDF document": rb"%PDF",
    ONNX: rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a]",
    "a Git LFS pointer": rb"version https://git-lfs",
    "a web page": rb"(?i:\s*<(!doctype html|html))[^\0-\x08]*\Z",
    "a text file": rb"\xff\xfe[^\0]\0|[^\0-\x08\x0e-\x1f]+\Z",
}


def unreadable(path: PathLike, expected: str, reason: object) -> FormatError:
    """The error for a file that could not be read as the `expected` kind."""
    name = os.fsdecode(path)
    kind = _PADDLE if _PADDLES_NAMES.search(name) else _by_contents(name)
    if kind in (None, expected):
        return FormatError(f"{name} is damaged, or is not {expected}: {reason}")
    advice = f"; {_ADVICE[kind]}" if kind in _ADVICE else ""
    return FormatError(f"{name} is {kind}, not {expected}{advice}")


def _by_contents(path: str) -> str | None:
    if not os.path.isfile(path):  # A pipe cannot be read twice.
        return None
    with open(path, "rb") as file:
        start = file.read(512)
    return next((kind for kind, mark in _STARTS.items() if re.match(mark, start, re.DOTALL)), None)
