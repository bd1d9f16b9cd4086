"""Which ops share a box, in a picture that has too many for one each.

All of one op's gradient is a box, and so is an optimizer's update. Auxiliary ops, which are views,
constants, and arithmetic on indices and masks, join the one box that reads them.
"""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from graphdrop.ir.op import Op, needed_ops
from graphdrop.ir.primitive import Kind, kind_of
from graphdrop.ir.program import Program
from graphdrop.ir.variable import Variable
from graphdrop.transforms.autodiff import forward_op


@dataclass(frozen=True, eq=False)
class Box:
    ops: Sequence[Op]
    # The values that come in by an arrow, or are written in the box.
    inputs: Sequence[Variable]
    # What its ops are together. Without one, it is drawn as its last op.
    summary: str = ""

    @property
    def last(self) -> Op:
        return self.ops[-1]


def grouped(ops: Sequence[Op], program: Program, mark: Callable[[Op], Hashable]) -> list[Box]:
    """Only ops with the same `mark` share a box."""
    floats = [y for op in ops for y in op.outputs if y.dtype.kind == "f"]
    # Integers that lead to no float are what the program is about.
    indexing = set(needed_ops(ops, floats)).difference(y.producer for y in floats)
    subjects = {op: _subject(op, program) for op in ops}
    hosts: dict[Op, Op] = {}
    for op, following in reversed([*itertools.zip_longest(ops, ops[1:])]):
        subject = subjects[op] or op
        is_auxiliary = subject in indexing or kind_of(subject) is Kind.VIEW or not subject.inputs
        candidates = set[Op]()
        if op.role != "forward" and following and subjects[op] is subjects[following]:
            candidates = {hosts[following]}
        elif is_auxiliary and not any(map(program.is_output, op.outputs)):
            readers = (reader for y in op.outputs for reader in program.readers(y))
            candidates = {hosts[reader] for reader in readers if _has_arrow(op, reader)}
        host = candidates.pop() if len(candidates) == 1 else op
        hosts[op] = host if (host.role, mark(host)) == (op.role, mark(op)) else op
    members: dict[Op, list[Op]] = {op: [] for op in ops if hosts[op] is op}
    for op in ops:
        members[hosts[op]].append(op)
    return [_box(group, subjects[host]) for host, group in members.items()]


def _subject(op: Op, program: Program) -> Op | None:
    """The op whose gradient it is part of. That of a weight's view counts as its reader's."""
    subject = forward_op(op, program)
    if subject and kind_of(subject) is Kind.VIEW and subject.inputs[0].is_stored:
        return next(iter(program.readers(subject.outputs[0])), subject)
    return subject


def _box(ops: Sequence[Op], subject: Op | None) -> Box:
    inside, role, summary = set(ops), ops[-1].role, ""
    inputs = (x for op in ops for x in op.inputs if _has_arrow(x.producer, op))
    if role == "backward":
        summary = f"{subject.type} gradient" if subject else "gradient"
    elif role == "update":
        summary = f"{statistics.mode(op.type for op in ops)} update"
    return Box(ops, [x for x in dict.fromkeys(inputs) if x.producer not in inside], summary)


def _has_arrow(source: Op | None, reader: Op) -> bool:
    """That a gradient reads its op's values, and an update the gradients, goes without saying."""
    return reader.role == "forward" or (source is not None and source.role == reader.role)


def positions(boxes: Sequence[Box]) -> dict[Op | None, int]:
    return {op: at for at, box in enumerate(boxes) for op in box.ops}


def crossings(boxes: Sequence[Box]) -> list[int]:
    """For a cut before each box, and one at the end, how many ops' results would cross it."""
    position = positions(boxes)
    last_read = {x.producer: at for at, box in enumerate(boxes) for x in box.inputs}
    steps = [0] * (len(boxes) + 1)
    for op, end in last_read.items():
        if op in position:
            steps[position[op] + 1] += 1
            steps[end + 1] -= 1
    return list(itertools.accumulate(steps))
