"""The writers of the recurrent ops, whose weights are stored as ONNX's operators take them.

An op with masks, or with weights that are not simply stored, is written through its loop.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from graphdrop import ops
from graphdrop.base.memory import HOST
from graphdrop.devices.interpreter import apply_primitive
from graphdrop.ir.op import Op
from graphdrop.ir.primitive import Kind, kind_of
from graphdrop.ir.sizes import is_nonnegative, symbols_in
from graphdrop.ir.types import FLOAT16, FLOAT32, INT32, Array
from graphdrop.ir.variable import Variable
from graphdrop.onnx.exporter.builder import Builder
from graphdrop.onnx.exporter.primitives import writes
from graphdrop.onnx.standard import CELLS
from graphdrop.ops.primitives.sources import is_filled_with
from graphdrop.ops.recurrent import inputs_by_use

_KINDS = {cell.definition: kind for kind, cell in CELLS.items()}
_BIASES = ("bias_ih", "bias_hh")


def _fits(opset: int, x: Variable, *others: Variable, given: Sequence[str], **_: Any) -> bool:
    count = len(others) - len(given)
    optional = dict(zip(given, others[count:], strict=True))
    weights = [*others[count - 2 : count], *(optional[key] for key in _BIASES if key in optional)]
    is_plain = optional.keys() <= {*_BIASES, "lengths"}
    return is_plain and x.dtype in (FLOAT16, FLOAT32) and all(map(_stored_behind, weights))


@writes(*_KINDS, when=_fits)
def _one_direction(b: Builder, op: Op, *inputs: str) -> list[str]:
    results, _ = _layer(b, [op], dict(zip(op.inputs, inputs, strict=True)))
    return [results[y] for y in op.outputs]


def bidirectional_pairs(work: Sequence[Op]) -> dict[Op, Op]:
    """For each backward direction, an earlier forward one that can wait to share its node."""
    pairs: dict[Op, Op] = {}
    unread: dict[Hashable, Op] = {}
    for op in work:
        sources = {x.producer for x in op.inputs} if unread else ()
        unread = {key: each for key, each in unread.items() if each not in sources}
        if op.definition in _KINDS:
            lengths = inputs_by_use(op)[1].get("lengths")
            key = op.definition, op.inputs[0], op.outputs[0].type, lengths, *_settings(op).items()
            if not op.attrs["reverse"]:
                unread[key] = op
            elif key in unread:
                pairs[op] = unread.pop(key)
    return pairs


def write_both(
    b: Builder, forward: Op, backward: Op, names: Mapping[Variable, str], work: Sequence[Op]
) -> dict[Variable, str]:
    """The names of their results, and of the ops in `work` that join their outputs."""
    results, y = _layer(b, [forward, backward], names)
    halves = forward.outputs[0], backward.outputs[0]
    for op in (op for op in work if op.definition is ops.concat and op.attrs["axis"] in (2, -1)):
        if len(op.inputs) == 2 and all(a is b for a, b in zip(op.inputs, halves, strict=True)):
            joined = b.node("Transpose", y, perm=[2, 0, 1, 3])
            shape = op.outputs[0].shape
            results[op.outputs[0]] = b.reshape(joined, shape, shape[:2])
    return results


def _settings(op: Op) -> dict[str, Any]:
    if op.definition is ops.gru:
        return {"linear_before_reset": 1}
    return {"activations": ("Relu",)} if op.attrs.get("activation") == "relu" else {}


def _layer(
    b: Builder, directions: Sequence[Op], names: Mapping[Variable, str]
) -> tuple[dict[Variable, str], str]:
    """The names of the ops' results, and of the node's own Y [steps, directions, batch, size]."""
    op = directions[0]
    (x, *states, _, _), optional = inputs_by_use(op)
    batch, steps, size = op.outputs[0].shape
    lengths = ""
    if (given := optional.get("lengths")) is not None:
        lengths = names[given] if given.dtype == INT32 else b.cast(names[given], INT32)
    elif not is_nonnegative(steps - 1):
        # Without them, on no steps ONNX Runtime aborts or leaves the last states unset.
        lengths = b.expand(b.cast(b.shape([steps]), INT32), (batch,))
    firsts = [
        _first_state(b, [each.inputs[1 + i] for each in directions], names)
        for i in range(len(states))
    ]
    attributes = {"hidden_size": size, **_settings(op)}
    if "activations" in attributes:
        attributes["activations"] *= len(directions)
    if len(directions) == 2 or op.attrs["reverse"]:
        attributes["direction"] = "bidirectional" if len(directions) == 2 else "reverse"
    by_step = b.node("Transpose", names[x], perm=[1, 0, 2])
    inputs = [by_step, *_weights(b, directions), lengths, *firsts]
    while not inputs[-1]:
        inputs.pop()
    y, *lasts = b.node_with(_KINDS[op.definition], *inputs, outputs=len(op.outputs), **attributes)
    if lengths and any(firsts):  # ONNX Runtime gives a row of no steps a state of zeros.
        count = b.node("Unsqueeze", lengths, b.constant([1]))
        has_run = b.node("Greater", count, b.constant(0, INT32))
        lasts = [
            b.node("Where", has_run, last, first) if first else last
            for last, first in zip(lasts, firsts, strict=True)
        ]
    results = {}
    for at, each in enumerate(directions):
        index = b.constant(at)
        if len(directions) == 1:
            own = b.node("Squeeze", y, b.constant([1]))
        else:
            own = b.node("Gather", y, index, axis=1)
        results[each.outputs[0]] = b.node("Transpose", own, perm=[1, 0, 2])
        for state, last in zip(each.outputs[1:], lasts, strict=True):
            results[state] = b.node("Gather", last, index)
    return results, y


def _first_state(b: Builder, parts: Sequence[Variable], names: Mapping[Variable, str]) -> str:
    if all(is_filled_with(x, 0) for x in parts):
        return ""
    rows = [b.node("Unsqueeze", names[x], b.constant([0])) for x in parts]
    return b.node("Concat", *rows, axis=0) if len(rows) > 1 else rows[0]


def _weights(b: Builder, directions: Sequence[Op]) -> list[str]:
    """W, R and B."""
    order = np.argsort(CELLS[_KINDS[directions[0].definition]].gates)
    uses = [inputs_by_use(op) for op in directions]
    zeros = np.zeros_like(_array(b, uses[0][0][-1])[:, 0])

    def reordered(x: Variable | None) -> Array:
        blocks = np.split(zeros if x is None else _array(b, x), len(order))
        return np.concatenate([blocks[gate] for gate in order])

    def stored(letter: str, parts: Sequence[Sequence[Variable | None]]) -> str:
        sources = [x for each in parts for x in each if x is not None]
        if not sources:
            return ""
        array = np.stack([np.concatenate([*map(reordered, each)]) for each in parts])
        name = _stored_behind(sources[0])[0].name
        same = (other for other, held in b.weights.items() if other.startswith(name))
        first = next((other for other in same if np.array_equal(b.weights[other], array)), None)
        return first or b.weight(f"{name}.{letter}", array)

    return [
        stored("W", [[required[-2]] for required, _ in uses]),
        stored("R", [[required[-1]] for required, _ in uses]),
        stored("B", [[optional.get(key) for key in _BIASES] for _, optional in uses]),
    ]


def _stored_behind(x: Variable) -> list[Variable]:
    """The stored values that `x` only rearranges. None, if it takes more than that."""
    if (op := x.producer) is None:
        return [x] * x.is_stored
    is_move = kind_of(op) is Kind.VIEW or op.definition in (ops.concat, ops.split)
    found = [*map(_stored_behind, op.inputs)] if is_move and not symbols_in(x.shape) else []
    return [stored for each in found for stored in each] if all(found) else []


def _array(b: Builder, x: Variable) -> Array:
    if (op := x.producer) is None:
        return b.arrays[x.name]
    inputs = [_array(b, each) for each in op.inputs]
    if op.definition is ops.split:
        parts = np.split(inputs[0], np.cumsum(op.attrs["sections"][:-1]), op.attrs["axis"])
        return next(part for part, y in zip(parts, op.outputs, strict=True) if y is x)
    return apply_primitive(op, inputs, dict(op.attrs), HOST)
