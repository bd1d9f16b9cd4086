"""Joins two loops that do not depend on each other, such as the directions of a recurrent layer.

A device may then run them side by side. Only two are joined, since both hold their memory at once.
"""

from __future__ import annotations

from collections.abc import Sequence

from graphdrop.compiler.steps import Guard, Kernel, Loop, MatMul, Step


def with_loops_paired(steps: Sequence[Step]) -> list[Step]:
    """`steps`, with each loop joined to the next one if it can wait for that."""
    paired: list[Step] = []
    last = None  # The place of a loop that is still single.
    for step in steps:
        if isinstance(step, Loop):
            if last is not None and (joined := _joined(paired[last:], step)):
                paired[last:], last = joined, None
                continue
            last = len(paired)
        paired.append(step)
    return paired


def is_plain(loop: Loop) -> bool:
    return all(isinstance(step, Kernel | MatMul) for step in loop.steps)


def _joined(steps: Sequence[Step], second: Loop) -> list[Step] | None:
    """`steps` begin with the first loop. Those that must follow it go after the pair."""
    first, *between = steps
    assert isinstance(first, Loop)
    if first.length != second.length or not (is_plain(first) and is_plain(second)):
        return None
    before: list[Step] = []
    after: list[Step] = []
    read, written = set(first.reads), set(first.writes)
    for step in [*between, second]:
        if written.isdisjoint(step.reads + step.writes) and read.isdisjoint(step.writes):
            before.append(step)
        elif step is second or isinstance(step, Guard):  # Any later step may rely on a guard.
            return None
        else:
            after.append(step)
            read.update(step.reads)
            written.update(step.writes)
    cursors, turn = first.cursors + second.cursors, first.steps + second.steps
    origins = tuple(dict.fromkeys(first.origins + second.origins))
    return [*before[:-1], Loop(first.length, cursors, turn, origins, (first, second)), *after]
