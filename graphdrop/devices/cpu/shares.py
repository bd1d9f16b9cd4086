"""A loop as one kernel, whose items are shares of it. Each goes through all the turns.

A share is some rows of the batch, or one loop of a pair, or some rows of that.
It has a table of addresses of its own, on its thread's stack, which point at its first row.
Its arguments are: the numbers of buffers and of steps; each buffer, and how far its address moves;
the loop's words; each step's function, items, and where its arguments start; and then those.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from graphdrop.compiler.loop_pairs import is_plain
from graphdrop.compiler.row_splitting import SHARE, RowSplit
from graphdrop.compiler.steps import Kernel, Loop, MatMul, Step
from graphdrop.compiler.views import Buffer
from graphdrop.devices.cpu import runtime
from graphdrop.devices.cpu.calling import WORK_PER_TASK, Argument, Call, KernelFunction
from graphdrop.devices.cpu.emit import Cell, Pointer
from graphdrop.ir.sizes import Sizes, product, with_symbols
from graphdrop.ir.types import BOOL, INT64

_MOST_BUFFERS = 512
# Each share reads all the weights in every turn. Unless they stay in its core's own cache, it takes
# this many rows to keep the arithmetic ahead of that.
_CACHED_BYTES, _ROWS_FOR_UNCACHED = 1 << 19, 8


class Share(NamedTuple):
    """The rows of `loop` from `first` on. `sizes` tells `split.steps` how many they are."""

    loop: Loop
    split: RowSplit
    first: int
    sizes: Sizes


def shares_of(
    loop: Loop, sizes: Sizes, threads: int, lanes: int, split_of: Callable[[Loop], RowSplit | None]
) -> list[Share]:
    """There are none if the threads do better to share each step."""
    parts = loop.parts or (loop,)
    if threads < 2 or not is_plain(loop) or len(_buffers(loop)) > _MOST_BUFFERS:
        return []
    works = [sum(_rough_work(step, sizes, lanes) for step in part.steps) for part in parts]
    if sum(works) * sizes[loop.length] < 8 * WORK_PER_TASK:
        return []
    cuts = [_cut(part, split_of(part), sizes, threads // len(parts)) for part in parts]
    longest = max(work / len(cut) for work, cut in zip(works, cuts, strict=True))
    shares = [share for cut in cuts for share in cut]
    # To hand out a step, and wait for its end, takes about as long as a task.
    is_faster = longest <= sum(works) / threads + len(loop.steps) * WORK_PER_TASK
    return shares if is_faster and len(shares) > 1 else []


def _cut(loop: Loop, split: RowSplit | None, sizes: Sizes, threads: int) -> list[Share]:
    if split:
        whole = {b for step in loop.steps for b in step.reads if b not in split.bytes_per_row}
        is_cached = sum(sizes[b.nbytes] for b in whole if b.kind != "row") <= _CACHED_BYTES
        rows = sizes[split.rows]
        if (count := min(threads, rows // (1 if is_cached else _ROWS_FOR_UNCACHED))) > 1:
            return [
                Share(loop, split, first, with_symbols(sizes, (str(SHARE.name), end - first)))
                for first, end in pairwise(rows * i // count for i in range(count + 1))
            ]
    return [Share(loop, RowSplit(1, loop.steps, {}), 0, sizes)]


def _rough_work(step: Step, sizes: Sizes, lanes: int) -> int:
    """An estimate that takes no rendering."""
    if isinstance(step, Kernel):
        return 2 * len(step.body) * (sizes[product(step.shape)] // lanes + 1)
    assert isinstance(step, MatMul)
    outer, inner, rows, columns = sizes.of(step.out.shape)
    return outer * inner * (rows + 4) * -(-columns // lanes) * sizes[step.depth] // 2


def shares_call(shares: Sequence[Share], call_of: Callable[[Step, Sizes], Call]) -> Call:
    starts, blocks, work = list[int](), list[Argument](), WORK_PER_TASK
    for share in shares:
        calls = [call_of(step, share.sizes) for step in share.split.steps]
        starts.append(len(shares) + len(blocks))
        blocks += _arguments(share, calls)
        turn = sum(call.items * call.work_per_item for call in calls)
        work = max(work, turn * share.sizes[share.loop.length])
    return Call(_source(), [*starts, *blocks], len(shares), work)


def _buffers(loop: Loop) -> list[Buffer]:
    return list(dict.fromkeys(loop.reads + loop.writes))


def _arguments(share: Share, calls: Sequence[Call]) -> list[Argument]:
    loop, split, first, sizes = share
    places = {buffer: place for place, buffer in enumerate(_buffers(loop))}
    moved = {buffer: first * sizes[split.bytes_per_row.get(buffer, 0)] for buffer in places}
    words: list[Argument] = [len(places), len(calls)]
    words += (word for buffer in places for word in (buffer, moved[buffer]))
    cursors = [cursor._replace(first=cursor.first + moved[cursor.row]) for cursor in loop.cursors]
    words += runtime.loop_words(loop.length, cursors, places, sizes)
    rest: list[Argument] = []
    start = len(words) + 3 * len(calls)
    for call in calls:
        words += [call.source, call.items, start + len(rest)]
        rest += (places[a] if isinstance(a, Buffer) else a for a in call.arguments)
    return words + rest


@functools.cache
def _source() -> str:
    code = KernelFunction()
    arguments, shared = Pointer(code, "%arguments", INT64), Pointer(code, "%addresses", INT64)
    table = Pointer(code, code.allocate(f"[{_MOST_BUFFERS} x i64]"), INT64)
    with code.loop(code.begin, code.end) as share:
        own = arguments + (arguments + share).load()
        buffers, steps = own.load(), (own + 1).load()
        with code.loop(0, buffers) as place:
            pair = own + (place * 2 + 2)
            (table + place).store((shared + pair.load()).load() + (pair + 1).load())
        loop = own + (buffers * 2 + 2)
        rows = loop + runtime.loop_word_count(loop)
        goes_on = Cell(runtime.next_turn(code, loop, table, code.value(True, BOOL)))
        with code.repeat(lambda: goes_on.value):
            with code.loop(0, steps) as step:
                function, items, start = ((rows + (step * 3 + i)).load() for i in range(3))
                entry, zero = code.pointer(function, INT64).name, code.value(0, INT64)
                code.write(
                    f"call void {entry}(ptr %scratch, {own + start}, {table}, {zero}, {items})"
                )
            goes_on.value = runtime.next_turn(code, loop, table, code.value(False, BOOL))
    return str(code)
