"""The gradient of a `scan` is a scan the other way, which carries the carries' gradients.

It reads *residuals*: the values of each forward turn that depend on a carry. A copy of the scan
stacks those, and lowering merges the copy with the original. All else is computed again, and a
mask is drawn again from its stream and its turn.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import TypeAlias

from graphdrop import ops
from graphdrop.ir.body import Body
from graphdrop.ir.op import Op, downstream, needed_ops
from graphdrop.ir.program import Program
from graphdrop.ir.scope import Building, target_program
from graphdrop.ir.variable import Variable
from graphdrop.ops.primitives.loops import inputs_of, results_of
from graphdrop.ops.primitives.sources import filled_like

# (a program, its results with their gradients, some inputs) -> the gradients of those.
Sweep: TypeAlias = Callable[
    [Program, Sequence[tuple[Variable, Variable]], Sequence[Variable]], Sequence[Variable | None]
]


def scan_gradients(
    op: Op, reaching: Mapping[Variable, Variable], varying: Container[Variable], sweep: Sweep
) -> list[tuple[Variable, Variable]]:
    """The gradients of the `varying` inputs, given those `reaching` some of the results."""
    turn, inputs = op.attrs["body"].as_program(target_program())
    forward, results, count = turn.ops, turn.outputs, op.attrs["carries"]
    outer = dict(zip(inputs, op.inputs, strict=True))
    given = [i for i, y in enumerate(op.outputs) if y in reaching]
    active = _active(forward, inputs, results, count, [x in varying for x in op.inputs], given)
    seeded = [i for i in active if i < count] + [i for i in given if i >= count]
    seeds = dict(zip(seeded, turn.stand_ins([results[i].type for i in seeded]), strict=True))
    found = sweep(turn, [(results[i], seeds[i]) for i in seeded], [inputs[i] for i in active])
    with Building(turn):
        gradients = {
            i: filled_like(inputs[i], 0) if dx is None else dx
            for i, dx in zip(active, found, strict=True)
            if dx is not None or i < count
        }
    if not gradients:
        return []
    tied = downstream(forward, inputs[:count])
    backward = [each for each in turn.ops if tied.isdisjoint(each.outputs)]
    backward = needed_ops(backward, gradients.values())
    read = {*gradients.values(), *(x for each in backward for x in each.inputs)}
    residuals = [x for x in turn.variables.values() if x in tied and x in read]
    if residuals:
        saving = Body(
            inputs, needed_ops(forward, results[:count] + residuals), results[:count] + residuals
        )
        stacks = ops.scan.apply(*op.inputs, **{**op.attrs, "body": saving, "sums": 0})[count:]
        outer |= zip(residuals, stacks, strict=True)
    for i, seed in seeds.items():
        outer[seed] = reaching[op.outputs[i]] if i in given else filled_like(op.outputs[i], 0)
    own, theirs = inputs_of(inputs, op.attrs), results_of(range(len(results)), op.attrs)
    carries, stacked, wholes = ([seeds[i] for i in part if i in seeds] for part in theirs)
    slices = residuals + [x for x in own.stacks + stacked if x in read]
    taken = carries + slices + [x for x in own.wholes + wholes if x in read]
    outputs = ops.scan.apply(
        *(outer[x] for x in taken),
        body=Body(taken, backward, list(gradients.values())),
        length=op.attrs["length"],
        carries=len(carries),
        slices=len(slices),
        sums=sum(i >= count + op.attrs["slices"] for i in gradients),
        reverse=not op.attrs["reverse"],
    )
    return [(op.inputs[i], dx) for i, dx in zip(gradients, outputs, strict=True)]


def _active(
    work: Sequence[Op],
    inputs: Sequence[Variable],
    results: Sequence[Variable],
    carries: int,
    varies: Sequence[bool],
    given: Iterable[int],
) -> list[int]:
    """The places of the inputs that vary, in some turn, and that a given result depends on."""
    varying, reached = {i for i, does in enumerate(varies) if does}, set(given)
    while True:
        values = downstream(work, [inputs[i] for i in varying])
        behind = {results[i] for i in reached}
        behind.update(x for op in needed_ops(work, behind) for x in op.inputs)
        known = len(varying) + len(reached)
        varying.update(i for i in range(carries) if results[i] in values)
        reached.update(i for i in range(carries) if inputs[i] in behind)
        if len(varying) + len(reached) == known:
            floats = (i for i in sorted(varying) if inputs[i].dtype.kind == "f")
            return [i for i in floats if (i in reached if i < carries else inputs[i] in behind)]
