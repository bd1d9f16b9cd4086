"""Operators of our own, which carry through PyTorch's tracing what it would take apart or lose."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from graphdrop import ops
from graphdrop.ir.variable import Variable
from graphdrop.torch.operators.table import Result, present, reads


def _operator(name: str, schema: str, shapes: Callable[..., Any]) -> Any:
    """An operator that can only be traced. `shapes` gives empty tensors like its results."""
    torch.library.define(f"graphdrop::{name}", schema)
    torch.library.register_fake(f"graphdrop::{name}", shapes)
    return getattr(torch.ops.graphdrop, name).default


def _like(x: Any, *_: Any) -> Any:
    return torch.empty_like(x)


def _sequence_and_states(x: Any, states: Any, *_: Any) -> list[Any]:
    return [x.new_empty(*x.shape[:2], states[0].shape[1]), *(s.new_empty(s.shape) for s in states)]


whole_dropout = _operator("dropout", "(Tensor x, float rate, str kind) -> Tensor", _like)
checked = _operator("checked", "(Tensor x, float low, float high, str what) -> Tensor", _like)
packed_rows = _operator("packed", "(Tensor x) -> Tensor", lambda x: x.new_empty(2, *x.shape[2:]))
recurrent_layer = _operator(
    "recurrent",
    "(Tensor x, Tensor[] states, Tensor[] weights, Tensor? lengths, str cell, bool reverse) "
    "-> Tensor[]",
    _sequence_and_states,
)


@reads("graphdrop::checked")
def _checked(result: Result, x: Variable, low: float, high: float, what: str) -> Variable:
    return ops.check_range(x, low=low, high=high, what=what)


@reads("graphdrop::packed")
def _packed(result: Result, x: Variable) -> Variable:
    raise ValueError("the size of a PackedSequence's data depends on values; unpack it first")


@reads("graphdrop::recurrent")
def _recurrent(
    result: Result,
    x: Variable,
    states: Sequence[Variable],
    weights: Sequence[Variable],
    lengths: Variable | None,
    cell: str,
    reverse: bool,
) -> Sequence[Variable]:
    given = ["bias_ih", "bias_hh"][: len(weights) - 2] + ["lengths"] * (lengths is not None)
    attrs: dict[str, Any] = {"given": given, "reverse": reverse}
    definition = {"lstm": ops.lstm, "gru": ops.gru}.get(cell, ops.simple_rnn)
    if definition is ops.simple_rnn:
        attrs["activation"] = cell.removeprefix("rnn_")
    return definition.apply(x, *states, *weights, *present(lengths), **attrs)
