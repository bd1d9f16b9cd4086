"""Between arrays and what ONNX Runtime takes and gives: also strings, sequences and maps."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import GraphProto, TensorProto, TypeProto, helper

from graphdrop.ir.types import Array
from graphdrop.onnx import graphs

_WORDS = np.array(["a", "the", "monday", "Two words", "1"], object)
_MOST_WIDTHS = 6


class Inputs:
    """A graph's inputs. A program has floats in place of those that it has no type for."""

    def __init__(self, graph: GraphProto) -> None:
        self._types = {x.name: graphs.copied(x.type) for x in graph.input}
        # The shapes to try for the tensors whose rank is not declared. Weights hint at the sizes.
        self.guesses: list[tuple[int, ...]] = [(2, 3)]
        if not all(type.tensor_type.HasField("shape") for type in self._types.values()):
            widths = dict.fromkeys(size for tensor in graph.initializer for size in tensor.dims)
            for n in [*list(widths)[:_MOST_WIDTHS], 4]:
                self.guesses += [(3, n), (n,), (2, 1, n), (1, n, 8), (1, n, 8, 8)]
            self.guesses.append(())

    def fitted(
        self, feed: Mapping[str, Any], given: Mapping[str, Array], guess: tuple[int, ...]
    ) -> dict[str, Any]:
        return {
            name: _given(given[name], type) if name in given else _made(feed[name], type, guess)
            for name, type in self._types.items()
            if name in feed
        }


def _given(array: Array, type: TypeProto) -> Any:
    """With the leeway that the executor gives a feed."""
    if type.HasField("optional_type"):
        return _given(array, type.optional_type.elem_type)
    if type.HasField("sequence_type"):
        return [_given(row, type.sequence_type.elem_type) for row in np.atleast_1d(array)]
    if not type.HasField("tensor_type"):
        return array
    dtype, rank = helper.tensor_dtype_to_np_dtype(type.tensor_type.elem_type), _rank(type)
    if rank == array.ndim + 1 or (rank == array.ndim - 1 and array.shape[-1] == 1):
        array = array.reshape((*array.shape, 1)[:rank])
    if array.dtype.kind in "biu" or (array.dtype.kind, dtype.kind) in (("f", "f"), ("U", "O")):
        converted = np.asarray(array).astype(dtype)
        return converted if dtype.kind in "fO" or np.array_equal(converted, array) else array
    return array


def _rank(type: TypeProto) -> int | None:
    return len(type.tensor_type.shape.dim) if type.tensor_type.HasField("shape") else None


def _made(array: Array, type: TypeProto, guess: tuple[int, ...]) -> Any:
    if type.HasField("optional_type"):
        return _made(array, type.optional_type.elem_type, guess)
    if type.HasField("sequence_type"):
        return [_made(array + step, type.sequence_type.elem_type, guess) for step in range(3)]
    if type.HasField("map_type"):
        keys = _WORDS if type.map_type.key_type == TensorProto.STRING else range(3)
        return {key: float(array) + step for step, key in enumerate(keys)}
    if _rank(type) != array.ndim:
        dims = type.tensor_type.shape.dim
        shape = guess if _rank(type) is None else tuple(max(d.dim_value, 0) or 2 for d in dims)
        array = (array + np.sin(np.arange(math.prod(shape)) * 1.7) / 2).reshape(shape)
    dtype = helper.tensor_dtype_to_np_dtype(type.tensor_type.elem_type)
    if dtype.kind == "O":
        return np.asarray(_WORDS[(abs(array) * 10).astype(int) % len(_WORDS)], object)
    if array.dtype.kind == "f" and dtype.kind != "f":
        # Bytes are data, and wider integers may well be indices.
        array = (abs(array) * 100).astype(int) % (128 if dtype.itemsize == 1 else 2)
    return np.asarray(array).astype(dtype)


def flattened(value: Any) -> tuple[Array, str]:
    """An output as one array, and the shapes and keys that this loses."""
    if isinstance(value, np.ndarray):
        return value, "a tensor"
    if not isinstance(value, list | dict):
        return np.array([] if value is None else value), "nothing" if value is None else "a number"
    items = dict(enumerate(value)) if isinstance(value, list) else value
    parts = {key: flattened(item) for key, item in items.items()}
    layout = ", ".join(f"{key}: {inner} {list(a.shape)}" for key, (a, inner) in parts.items())
    return np.concatenate([a.ravel() for a, _ in parts.values()] or [[]]), f"{{{layout}}}"
