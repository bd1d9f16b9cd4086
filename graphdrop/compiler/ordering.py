"""When each step runs."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from graphdrop.compiler.packing import PackedSize, pack_operands
from graphdrop.compiler.steps import (
    Access,
    Cursor,
    Guard,
    Instruction,
    Kernel,
    Pack,
    Step,
    nested_steps,
)
from graphdrop.compiler.views import Buffer, View
from graphdrop.ir.sizes import symbols_in, typical

_FIXED = ("state", "constant", "derived")


def order_updates(steps: list[Step]) -> list[Step]:
    """Each write to state goes after the old value's last reader, and no later than that."""
    return _with_early_updates(_with_safe_updates(steps))


def split_setup(steps: list[Step], packed_size: PackedSize | None) -> tuple[list[Step], list[Step]]:
    """The steps that work on weights alone, and the rest. In training, all are of the rest."""
    writers = Counter(buffer for step in steps for buffer in step.writes)
    if any(buffer.kind == "state" for buffer in writers):
        return [], steps
    setup: list[Step] = []
    rest: list[Step] = []
    for step in steps:
        is_setup = isinstance(step, Kernel) and _is_derived(step, writers)
        is_setup |= isinstance(step, Pack) and _is_fixed(step.b)
        (setup if is_setup else rest).append(step)
        for buffer in step.writes if is_setup else ():
            buffer.kind = "derived"
    if packed_size:
        packs, rest = pack_operands(rest, _is_fixed, packed_size)
        setup += packs
    kept = {buffer for step in rest for buffer in step.reads}
    for buffer in (buffer for step in setup for buffer in step.writes):
        buffer.kind = "derived" if buffer in kept else "temporary"
    return setup, rest


def hoisted(
    steps: Sequence[Step], cursors: Sequence[Cursor], packed_size: PackedSize | None
) -> tuple[list[Step], list[Step]]:
    """Of a loop's steps, the copying and packing that one turn can do for all, and the rest."""
    writers = Counter(buffer for step in steps for buffer in step.writes)
    moving = {cursor.row for cursor in cursors} | {b for b, count in writers.items() if count > 1}
    before: list[Step] = []
    rest: list[Step] = []
    for step in steps:
        is_fixed = moving.isdisjoint(step.reads + step.writes)
        (before if is_fixed else rest).append(step)
        moving.update(() if is_fixed else step.writes)
    if packed_size:
        packs, rest = pack_operands(rest, lambda b: b.buffer not in moving, packed_size)
        before += packs
    return before, rest


def recipes(setup: Sequence[Step]) -> dict[Buffer, bytes]:
    """For each derived buffer, a digest that is the same in any plan that computes the same."""
    digests: dict[Buffer, bytes] = {}
    for step in setup:
        assert isinstance(step, Kernel | Pack)
        digest = hashlib.sha256(repr(step.pattern).encode())
        for buffer in step.reads:
            source = hashlib.sha256(buffer.source).digest() if buffer.kind == "constant" else None
            digest.update(repr(source or digests.get(buffer, buffer.source)).encode())
        digests.update({b: digest.digest() + bytes([i]) for i, b in enumerate(step.writes)})
    return digests


def _is_fixed(view: View) -> bool:
    return view.buffer.kind in _FIXED and not symbols_in(tuple(view[1:]))


def _is_derived(kernel: Kernel, writers: Counter[Buffer]) -> bool:
    if not all(buffer.kind in _FIXED for buffer in kernel.reads):
        return False
    places = (tuple(step.access[1:]) for step in kernel.body if step.access)
    if symbols_in((kernel.shape, kernel.limit, *places)):
        return False
    largest = max((typical(buffer.size) for buffer in kernel.reads), default=0)
    return all(
        b.kind == "temporary" and writers[b] == 1 and isinstance(b.size, int) and b.size <= largest
        for b in kernel.writes
    )


def _with_safe_updates(steps: list[Step]) -> list[Step]:
    """Where updating in place would change what something reads, copy at the end instead."""
    last_read = {buffer: i for i, step in enumerate(steps) for buffer in step.reads}
    safe: list[Step] = []
    copies: list[Step] = []
    for i, step in enumerate(steps):
        for state in (buffer for buffer in step.writes if buffer.kind == "state"):
            assert isinstance(step, Kernel)
            if last_read.get(state, i) > i or _reads_elsewhere(step, state):
                staging = Buffer("temporary", state.dtype, state.size)
                step = _redirected(step, state, staging)
                copies.append(_copy(staging, state, step))
        safe.append(step)
    return safe + copies


def _reads_elsewhere(kernel: Kernel, buffer: Buffer) -> bool:
    """Whether one position of the kernel reads what another writes."""
    return (
        len({step.access for step in kernel.body if step.access and step.access.buffer is buffer})
        > 1
    )


def _redirected(kernel: Kernel, old: Buffer, new: Buffer) -> Kernel:
    def redirect(step: Instruction) -> Instruction:
        if step.function == "store" and step.access and step.access.buffer is old:
            return step._replace(access=step.access._replace(buffer=new))
        return step

    return replace(kernel, body=tuple(map(redirect, kernel.body)))


def _copy(source: Buffer, target: Buffer, like: Kernel) -> Kernel:
    load = Instruction("load", source.dtype, (), Access(source, 0, (1,)))
    store = Instruction("store", source.dtype, (0,), Access(target, 0, (1,)))
    return Kernel((source.size,), frozenset(), (load, store), like.origins)


def _with_early_updates(steps: list[Step]) -> list[Step]:
    """Move the optimizer's steps up, so that each gradient is used while still in the cache."""
    guards = (
        i for i, s in enumerate(steps) for each in nested_steps([s]) if isinstance(each, Guard)
    )
    last_guard = max(guards, default=-1)
    # Ctrl-C gets in only before the first write, so a step count waits for the first gradient.
    roles = {b: s.origins[-1].role for s in steps for b in s.writes if b.kind != "state"}
    gradients = {b for s in steps if _is_update(s) for b in s.reads if roles.get(b) == "backward"}
    first = next((i for i, s in enumerate(steps) if not gradients.isdisjoint(s.writes)), len(steps))
    earliest = max(last_guard, first)
    written: dict[Buffer, int] = {}
    touched: dict[Buffer, int] = {}
    times: list[int] = []
    for time, step in enumerate(steps):
        if _is_update(step):
            after = [written.get(buffer, -1) for buffer in step.reads]
            time = max(earliest, *after, *(touched.get(buffer, -1) for buffer in step.writes))
            time = min(time, len(times))
        times.append(time)
        written.update(dict.fromkeys(step.writes, time))
        for buffer in step.reads + step.writes:
            touched[buffer] = max(time, touched.get(buffer, -1))
    return [steps[i] for i in sorted(range(len(steps)), key=times.__getitem__)]


def _is_update(step: Step) -> bool:
    return isinstance(step, Kernel) and step.origins[-1].role == "update"
