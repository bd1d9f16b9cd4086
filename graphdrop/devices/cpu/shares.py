"""A loop as one kernel, whose items are shares of the batch. Each goes through all the turns.

A share has a table of addresses of its own, on its thread's stack, which point at its first row.
Its arguments are: the numbers of buffers and of steps; each buffer, and how far its address moves;
the loop's words; each step's function, items, and where its arguments start; and then those.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from itertools import pairwise

from graphdrop.compiler.row_splitting import SHARE, RowSplit
from graphdrop.compiler.steps import Loop, Step
from graphdrop.compiler.views import Buffer
from graphdrop.devices.cpu import runtime
from graphdrop.devices.cpu.calling import WORK_PER_TASK, Argument, Call, KernelFunction
from graphdrop.devices.cpu.emit import Cell, Pointer
from graphdrop.ir.sizes import Sizes, with_symbols
from graphdrop.ir.types import BOOL, INT64

_MOST_BUFFERS = 512
# Each share reads all the weights in every turn. Unless they stay in its core's own cache, it takes
# this many rows to keep the arithmetic ahead of that.
_CACHED_BYTES, _ROWS_FOR_UNCACHED = 1 << 19, 8


def share_count(loop: Loop, split: RowSplit, sizes: Sizes, threads: int, work: int) -> int:
    """How many shares to make. With 1, the threads do better to share each step."""
    if len(_buffers(loop)) > _MOST_BUFFERS or work < 8 * WORK_PER_TASK:
        return 1
    whole = {b for step in loop.steps for b in step.reads if b not in split.bytes_per_row}
    is_cached = sum(sizes[b.nbytes] for b in whole if b.kind != "row") <= _CACHED_BYTES
    count = min(threads, sizes[split.rows] // (1 if is_cached else _ROWS_FOR_UNCACHED))
    has_small_turns = work < 4 * threads * WORK_PER_TASK * sizes[loop.length]
    return count if count == threads or has_small_turns else 1


def shares_call(
    loop: Loop, split: RowSplit, sizes: Sizes, count: int, call_of: Callable[[Step, Sizes], Call]
) -> Call:
    ends = [sizes[split.rows] * i // count for i in range(count + 1)]
    starts, blocks, work = list[int](), list[Argument](), 0
    for first, end in pairwise(ends):
        own = with_symbols(sizes, (str(SHARE.name), end - first))
        calls = [call_of(step, own) for step in split.steps]
        starts.append(count + len(blocks))
        blocks += _arguments(loop, split, sizes, first, calls)
        work = max(work, sum(call.items * call.work_per_item for call in calls))
    return Call(_source(), [*starts, *blocks], count, max(work * sizes[loop.length], WORK_PER_TASK))


def _buffers(loop: Loop) -> list[Buffer]:
    return list(dict.fromkeys(loop.reads + loop.writes))


def _arguments(
    loop: Loop, split: RowSplit, sizes: Sizes, first: int, calls: Sequence[Call]
) -> list[Argument]:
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
