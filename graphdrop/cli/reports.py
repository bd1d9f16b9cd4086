"""What the command line says about programs and results: as text, and as data for JSON."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, cast

import numpy as np

from graphdrop import ops
from graphdrop.inspection.diffing import Diff
from graphdrop.ir.body import Body
from graphdrop.ir.formula import leaves
from graphdrop.ir.op import Op, needed_ops
from graphdrop.ir.printing import format_attrs, format_name, format_value
from graphdrop.ir.program import Program
from graphdrop.ir.types import FOREIGN, Array, type_of
from graphdrop.ir.variable import Variable
from graphdrop.ops.noise import FAMILY
from graphdrop.ops.opaque import OPAQUE
from graphdrop.optimizer import losses
from graphdrop.rewrite.pipeline import Trace
from graphdrop.testing import op_counts

# Each compares its first input, a prediction, with labels.
_CRITERIA = (
    ops.softmax_with_cross_entropy,
    ops.cross_entropy,
    ops.sigmoid_cross_entropy_with_logits,
    ops.binary_cross_entropy,
    ops.square_error_cost,
    ops.gaussian_nll_loss,
)
_MOST_SUGGESTIONS = 6


def summarize(program: Program) -> str:
    by_type = op_counts(program)
    counts = ", ".join(f"{count} {type}" for type, count in by_type.most_common())
    rows = {
        "mode": [_mode(program)],
        "inputs": [f"{format_name(x.name)}: {x.type}" for x in program.inputs],
        "outputs": [f"{format_name(y.name)}: {y.type}" for y in program.outputs],
        "ops": [f"{by_type.total():,}" + (f": {counts}" if counts else "")],
        "parameters": [_totals(program, "parameter")],
        "other state": [_totals(program, "state")],
        "dropouts": [_dropout_line(*pair) for pair in dropouts(program)],
    }
    if opaque := Counter((op.attrs["operator"], op.attrs["why"]) for op in _opaque(program)):
        rows["opaque ops"] = [f"{n} {operator}: {why}" for (operator, why), n in opaque.items()]
    return "\n".join(
        f"{'' if number else heading:<13}{line}"
        for heading, lines in rows.items()
        for number, line in enumerate(lines or ["none"])
    )


def describe(program: Program) -> dict[str, Any]:
    return {
        "mode": _mode(program),
        "is_test": program.is_test,
        "seed": program.seed,
        "inputs": [_value(x) for x in program.inputs],
        "outputs": [_value(y) for y in program.outputs],
        "parameter_count": sum(map(_elements, program.parameters())),
        "state": [{**_value(v), "kind": v.kind} for v in program.declarations if v.is_stored],
        "op_counts": op_counts(program),
        "dropouts": [_dropout(*pair) for pair in dropouts(program)],
        "opaque": [_op(op) for op in _opaque(program)],
        "ops": [_op(op) for op in program.ops],
    }


def dropouts(program: Program) -> list[tuple[Op, Op]]:
    """The dropouts in either mode, their relatives, and any other op that is random.

    Each comes after the program's op that holds it in its formula or body, or else after itself.
    """
    forward = [op for op in program.ops if op.role == "forward" and op.outputs]
    whole = (ops.opaque_dropout,)  # Its formula no longer tells that it holds any.
    pairs = ((h, op) for h in forward for op in ([h] if h.definition in whole else leaves([h])))
    return [
        (h, op)
        for h, op in pairs
        if (op.is_random and not op.body) or op.definition in (*FAMILY, *whole)
    ]


def count_live_dropouts(program: Program) -> int:
    return sum(op.is_test is False for _, op in dropouts(program))


def size_lines(report: Mapping[str, Any]) -> Iterator[str]:
    """The sizes of the ONNX files that `optimize` read and wrote."""
    sides = [report[side] for side in ("before", "after") if side in report]
    for unit in ("nodes", "bytes") if sides else ():
        yield f"{unit:<13}" + ", now ".join(f"{side[unit]:,}" for side in sides)
    if report.get("dropout_only"):
        yield "\nOnly the dropout was removed: the other passes would have made the file larger."


def outputs_a_loss(program: Program) -> bool:
    minimized = {loss.producer for loss in losses(program)}
    behind = needed_ops(program.ops, program.outputs)
    return any(op in minimized or op.definition in _CRITERIA for op in behind)


def predictions(program: Program) -> list[Variable]:
    """What a training program is likely to predict, the likeliest first."""
    forward = [op for op in program.ops if op.role == "forward"]
    found = [op.inputs[0] for op in reversed(forward) if op.definition in _CRITERIA]
    sources = {x: {x} for x in program.inputs}
    trained, met, named = set(program.parameters()), [], []
    for op in forward:
        fed = set[Variable]().union(*(sources.get(x, ()) for x in op.inputs))
        sources.update(dict.fromkeys(op.outputs, fed))
        if not trained.isdisjoint(op.inputs):
            trained.update(op.outputs)
            named += [y for y in op.outputs if y.shape and not y.is_temporary]
            # In a loss that is written out, the prediction is where the labels join in.
            met += [x for x in op.inputs if x in trained and set() < sources.get(x, fed) < fed]
    return list(dict.fromkeys((found or met[-1:]) + named[::-1]))[:_MOST_SUGGESTIONS]


def describe_steps(trace: Trace) -> list[dict[str, Any]]:
    return [
        {"name": step.name, "seconds": step.seconds, "ops": len(step.after.ops), **_ops(step.diff)}
        for step in trace.steps
    ]


def describe_diff(diff: Diff, has_settings: bool) -> dict[str, Any]:
    """Beside the graphs, two files may differ in their mode, their masks and their weights."""
    before, after = diff.before, diff.after
    settings: dict[str, list[int]] = {"is_test": [before.is_test, after.is_test]}
    if all(any(op.is_random for op in side.ops) for side in (before, after)):
        settings["seed"] = [before.seed, after.seed]
    settings = {key: pair for key, pair in settings.items() if has_settings and pair[0] != pair[1]}
    weights = [
        name
        for name in before.state
        if name in after.state
        and not np.array_equal(before.state[name], after.state[name], equal_nan=True)
    ]
    same = not (diff or settings or weights)
    return {"same": same, **_ops(diff), "settings": settings, "weights": weights}


def diff_lines(diff: Diff, report: Mapping[str, Any]) -> Iterator[str]:
    if report["same"]:
        yield "no change"
    if diff:
        yield from [*str(diff).split("\n"), "", f"ops: {diff.summary}"]
    for key, (old, new) in report["settings"].items():
        yield f"{key}: {old}, then {new}"
    if report["weights"]:
        yield f"weights with other values: {', '.join(map(format_name, report['weights']))}"


def describe_arrays(arrays: Mapping[str, Array], with_values: bool) -> dict[str, Any]:
    return {
        name: {"dtype": array.dtype.name, "shape": array.shape}
        | ({"values": _plain(array.tolist())} if with_values else {})
        for name, array in arrays.items()
    }


def list_arrays(arrays: Mapping[str, Array], with_values: bool) -> str:
    return "\n".join(
        f"{format_name(name)}: {type_of(array)}" + (f"\n{array}" if with_values else "")
        for name, array in arrays.items()
    )


def _opaque(program: Program) -> list[Op]:
    return [op for op in program.ops if op.definition in OPAQUE]


def _mode(program: Program) -> str:
    """An ONNX model always loads as a training program, so there the ops must tell."""
    if program.is_test:
        return "test"
    trains = any(op.is_test is False or op.writes for op in program.ops)
    return "training" if trains else "inference"


def _dropout(holder: Op, op: Op) -> dict[str, Any]:
    """The values inside a formula have no names, so those of the op that holds it are given."""
    own = {key: value for key, value in _op(op).items() if key in ("type", "attrs")}
    inside = {} if holder is op else {"inside": holder.type}
    return {**_op(holder), **own, **inside, "is_live": op.is_random}


def _dropout_line(holder: Op, op: Op) -> str:
    if op.definition in OPAQUE:
        kind = op.attrs["operator"]
        if op.definition is ops.opaque_dropout and kind != "Dropout":
            kind = f"Dropout in {kind}"
        mode = "test mode" if op.is_test else "live"
        return f"{format_name(op.outputs[0].name)}: {kind}, opaque, {mode}"
    attrs = [text for text in format_attrs(op, {}) if not text.startswith(("is_test=", "stream="))]
    fed = [f"rate from {format_name(rate.name)}" for rate in op.inputs[1:]]
    kind = op.type
    if holder is not op:
        kind, fed = f"{op.type} in {holder.type}", ["fed rate"] * len(fed)
    mode = "live" if op.is_random else "test mode"
    return f"{format_name(holder.outputs[0].name)}: {', '.join([kind, mode, *fed, *attrs])}"


def _totals(program: Program, kind: str) -> str:
    values = [value for value in program.declarations if value.kind == kind]
    size = sum(_elements(value) * value.dtype.itemsize for value in values)
    count = sum(map(_elements, values))
    return f"{count:,} in {len(values):,} arrays, {size:,} bytes" if values else "none"


def _elements(value: Variable) -> int:
    return math.prod(cast(tuple[int, ...], value.shape))


def _value(value: Variable) -> dict[str, Any]:
    dtype = "foreign" if value.dtype == FOREIGN else value.dtype.name
    return {"name": value.name, "dtype": dtype, "shape": _plain(value.shape)}


def _op(op: Op) -> dict[str, Any]:
    return {
        "type": op.type,
        "role": op.role,
        "inputs": [x.name for x in op.inputs],
        "outputs": [_value(y) for y in op.outputs],
        "attrs": {key: _plain(value) for key, value in op.attrs.items()},
    }


def _ops(diff: Diff) -> dict[str, list[dict[str, Any]]]:
    groups = {"removed": diff.removed, "added": diff.added, "changed": diff.changed}
    return {key: [_op(op) for op in group] for key, group in groups.items()}


def _plain(value: Any) -> Any:
    """`value` as JSON can hold it. The rest, such as a run-time size or NaN, becomes its text."""
    if isinstance(value, Body):
        inputs, results = [_value(x) for x in value.inputs], [y.name for y in value.results]
        return {"inputs": inputs, "ops": [_op(op) for op in value.ops], "outputs": results}
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    if isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return format_value(value, arrays={})
