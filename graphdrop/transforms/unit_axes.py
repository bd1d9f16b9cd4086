"""Which axis of a weight numbers its units, found by following it to the op that applies it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias, cast

from graphdrop import ops
from graphdrop.ir.op import Op, needed_ops
from graphdrop.ir.program import Program
from graphdrop.ir.sizes import symbols_in
from graphdrop.ir.variable import Variable
from graphdrop.ops.contraction import parsed_equation
from graphdrop.ops.convolution import CONVOLUTIONS
from graphdrop.ops.recurrent import RECURRENT
from graphdrop.ops.transposed_convolution import TRANSPOSED_CONVOLUTIONS

# For each axis of a value, the axes of the weight that it runs over.
_Sources: TypeAlias = list[frozenset[int]]

_LOOKUPS = (ops.embedding, ops.gather)
_PRODUCTS = (ops.matmul, ops.dot, ops.fc, ops.einsum)
_APPLIERS = (*_LOOKUPS, *_PRODUCTS, *CONVOLUTIONS, *TRANSPOSED_CONVOLUTIONS, *RECURRENT)


def unit_axis(program: Program, weight: Variable) -> int | tuple[int, ...]:
    """That of a table's rows, a bank's filters or a product's outputs. A stack has several."""
    forms = {weight: [frozenset({axis}) for axis in range(weight.ndim)]}
    uses = sorted(_uses(program.ops, forms), key=lambda use: use[0].definition not in _LOOKUPS)
    for _, axes in uses:
        if 0 < len(axes) < weight.ndim:
            return tuple(sorted(axes)) if len(axes) > 1 else min(axes)
    return 0 if weight.ndim > 2 else -1


def _uses(
    work: Sequence[Op], forms: dict[Variable, _Sources]
) -> Iterator[tuple[Op, frozenset[int]]]:
    """Each op that applies the weight, even once masked, scaled or moved, with its units' axes."""
    for op in (op for op in work if op.role == "forward"):
        if body := op.body:
            pairs = zip(op.inputs, body.inputs, strict=True)
            inside = {own: forms[x] for x, own in pairs if x in forms and own.ndim == x.ndim}
            yield from _uses(body.ops, inside)
            continue
        for position, x in enumerate(op.inputs):
            if x not in forms:
                continue
            if op.definition in _APPLIERS:
                units = _units_of(work, op, position)
                yield op, frozenset[int]().union(*(forms[x][axis] for axis in units))
            elif op.outputs and (sources := _carried(op, x, forms[x])):
                forms.setdefault(op.outputs[0], sources)


def _units_of(work: Sequence[Op], op: Op, position: int) -> list[int]:
    """The axes that number the units, of the op's input at `position`."""
    rank = op.inputs[position].ndim
    if op.definition in _LOOKUPS:
        return [op.attrs.get("axis", 0)] if position == 0 else []
    if op.definition in RECURRENT:
        return [0]
    if op.definition in CONVOLUTIONS:
        return [0] if position == 1 else []
    if op.definition in TRANSPOSED_CONVOLUTIONS:  # With a channel per group, each row is apart.
        is_depthwise = op.attrs["groups"] == op.inputs[1].shape[0]
        return ([0, 1] if is_depthwise else [1]) if position == 1 else []
    if op.definition is ops.einsum:
        subscripts, kept = parsed_equation(op.attrs["equation"], op.inputs)
        return [axis for axis, label in enumerate(subscripts[position]) if label in kept]
    if position > 1 or (position == 0 and not _is_fed(work, op.inputs[1])):
        return []
    is_transposed = op.attrs.get(("transpose_x", "transpose_y")[position], False)
    summed = rank - 1 if (position == 0) != is_transposed else rank - 2
    return [axis for axis in range(rank) if axis != summed]


def _is_fed(work: Sequence[Op], x: Variable) -> bool:
    read = (source for op in needed_ops(work, [x]) for source in op.inputs)
    return any(source.kind == "input" and source.ndim for source in (x, *read))


def _carried(op: Op, x: Variable, sources: _Sources) -> _Sources | None:
    """The sources of the op's result, if that is still a form of the weight."""
    y = op.outputs[0]
    if symbols_in(y.shape):
        return None
    if op.definition is ops.transpose:
        return [sources[axis] for axis in op.attrs["perm"]]
    if op.definition is not ops.reshape:
        return sources if y.ndim == x.ndim else None
    # [6, 4] has the spans 1 to 6 and 6 to 24, so its first axis is the first two of [2, 3, 4].
    old = list(zip(sources, _spans(x), strict=True))
    return [
        frozenset(axis for axes, (a, b) in old if max(a, c) < min(b, d) for axis in axes)
        for c, d in _spans(y)
    ]


def _spans(x: Variable) -> list[tuple[int, int]]:
    shape = cast(tuple[int, ...], x.shape)
    return [(math.prod(shape[:axis]), math.prod(shape[: axis + 1])) for axis in range(x.ndim)]
