"""The native loop that runs a plan's steps, and the threads that help it.

A step too large for one thread is cut into tasks, and each thread is dealt a stretch of them. So
it meets the same part of the data in successive steps, while that is still in its own cache. One
that runs out steals from the far end of another's. Nobody waits for a helper that has claimed
nothing, so one that is asleep costs only its share. Helpers spin briefly between steps, then sleep.
"""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from graphdrop.base.interruptions import NativeCall, in_one_go
from graphdrop.base.memory import HOST
from graphdrop.compiler.steps import Cursor
from graphdrop.compiler.views import Buffer
from graphdrop.devices.cpu import jit
from graphdrop.devices.cpu.calling import SCRATCH_BYTES
from graphdrop.devices.cpu.emit import UINT8, Cell, Function, Pointer, Value
from graphdrop.devices.cpu.target import Target, host_target
from graphdrop.ir.sizes import Dim, Sizes
from graphdrop.ir.types import BOOL, INT32, INT64, Array


class Header(NamedTuple):
    """The words at a table's address. Each argument of a native call costs as much as a kernel."""

    scratch: int  # The running thread's.
    steps: int
    length: int
    addresses: int


# The columns of a step.
FUNCTION, ARGUMENTS, ITEMS, ITEMS_PER_TASK = range(4)
STEP_COLUMNS = 4
# What stands for the function in the other steps. A guard's one argument is its buffer's place.
# A loop's steps, whose number is `ITEMS`, lie between a `FIRST_TURN` and a `NEXT_TURN`. Those
# share their arguments, which are the `loop_words`.
GUARD, FIRST_TURN, NEXT_TURN = range(3)


_CURSOR_WORDS = 5

# Words that change at different times lie this far apart, since lines are fetched in pairs.
_APART = 16
# The words of a pool. `FINISHED` counts all the tasks that helpers have ever done.
_IS_RUNNING, _ADDRESSES, _THREADS, _FINISHED, _FIRST_QUEUE = 0, 1, 2, _APART, 2 * _APART
# Those of a thread's queue. `UNCLAIMED` holds the first task left and, above it, their end.
_UNCLAIMED, _STEP = 0, 1

_SPINS_BEFORE_YIELDING = 200
_SPINS_BEFORE_SLEEPING = 2_000


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.scratch = HOST.empty((SCRATCH_BYTES,), UINT8)


this_thread = _ThisThread()


class Pool:
    """Helper threads. One run at a time has them; any other meanwhile runs on its own thread."""

    def __init__(self, threads: int) -> None:
        self._words = HOST.empty((_FIRST_QUEUE + threads * _APART,), INT64)
        self._words[:] = 0
        self._words[_THREADS] = threads
        self._address = HOST.address(self._words)
        self._in_use = threading.Lock()
        self._sleepers: list[threading.Lock] = []
        work = _native(_helper_source, None, *[ctypes.c_int64] * 3)
        for number in range(1, threads):
            arguments = work, number, HOST.empty((SCRATCH_BYTES,), UINT8)
            threading.Thread(
                target=self._help, args=arguments, name="graphdrop", daemon=True
            ).start()

    def run(self, table: int, then: Sequence[NativeCall]) -> bool:
        if not self._in_use.acquire(blocking=False):
            return run_table(table, then)
        try:
            while self._sleepers:
                self._sleepers.pop().release()
            return run_table(table, then, self._address)
        finally:
            self._in_use.release()

    def _help(self, work: Callable[[int, int, int], None], number: int, scratch: Array) -> None:
        alarm = threading.Lock()
        alarm.acquire()
        while True:
            work(HOST.address(scratch), self._address, number)
            self._sleepers.append(alarm)
            alarm.acquire()


@functools.cache
def pool_of(threads: int) -> Pool:
    return Pool(threads)


os.register_at_fork(after_in_child=pool_of.cache_clear)  # A child has no helpers.


def run_table(table: int, then: Sequence[NativeCall], pool: int = 0) -> bool:
    """Run the steps, on this thread alone if there is no pool, and say if all guards passed."""
    if then:
        return in_one_go([functools.partial(_runner(), table, pool), *then])
    return not _runner()(table, pool)


def prepare(threads: int) -> None:
    """Compile and start now what a run would otherwise have to."""
    _runner()
    if threads > 1:
        pool_of(threads)


@functools.cache
def _runner() -> Callable[[int, int], int]:
    return _native(_runner_source, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)


def _native(source: Callable[[Target], str], *types: type | None) -> Callable[..., int]:
    code = jit.load(source(host_target()), host_target())
    function = ctypes.CFUNCTYPE(*types)(code.address)  # type: ignore[arg-type]
    function.code = code  # type: ignore[attr-defined]
    return function


def _runner_source(target: Target) -> str:
    code = Function("ptr %header, i64 %pool", "i64")
    header, pool = Pointer(code, "%header", INT64), Value(code, "%pool", INT64)
    scratch, steps, count, addresses = ((header + i).load() for i in range(len(Header._fields)))
    code.write(f"%scratch = inttoptr {scratch} to ptr")
    shared, has_pool = code.pointer(pool, INT64), pool.differs(0)
    passed = Cell(code.value(True, BOOL))
    with code.when(has_pool):
        _publish(shared + _ADDRESSES, addresses)
        _publish(shared + _IS_RUNNING, 1)
    index, table = Cell(code.value(0, INT64)), code.pointer(addresses, INT64)
    with code.repeat(lambda: (index.value < count) & passed.value):
        step = code.pointer(steps, INT64) + index.value * STEP_COLUMNS
        function, arguments = (
            (step + FUNCTION).load(),
            code.pointer((step + ARGUMENTS).load(), INT64),
        )
        items, per_task = (step + ITEMS).load(), (step + ITEMS_PER_TASK).load()
        is_call, is_shared = function > NEXT_TURN, has_pool & (items > per_task)
        index.value += 1
        with code.when(is_call & ~is_shared):
            _call(code, step, addresses, code.value(0, INT64), items)
        with code.when(is_call & is_shared):
            _share(_Worker(shared, 0, target), step, (items + per_task - 1) // per_task)
        with code.when(function.equals(GUARD)):
            passed.value = code.pointer((table + arguments.load()).load(), UINT8).load().differs(0)
        with code.when(~is_call & function.differs(GUARD)):
            is_first = function.equals(FIRST_TURN)
            goes_on = next_turn(code, arguments, table, is_first)
            index.value += is_first.select(
                goes_on.select(0, items + 1), goes_on.select(-(items + 1), 0)
            )
    with code.when(has_pool):
        _publish(shared + _IS_RUNNING, 0)
    code.give_back((~passed.value).resized(INT64))  # Whether a guard failed.
    return str(code)


def loop_words(
    length: Dim, cursors: Sequence[Cursor], places: Mapping[Buffer, int], sizes: Sizes
) -> list[int]:
    """A loop's arguments: the turn, the numbers of turns and of cursors, and then each cursor."""
    words = [0, sizes[length], len(cursors)]
    for row, base, first, step, alternates in cursors:
        words += [places[row], places[base], sizes[first], sizes[step], 1 if alternates else -1]
    return words


def loop_word_count(words: Pointer) -> Value:
    count: Value = (words + 2).load() * _CURSOR_WORDS + 3
    return count


def next_turn(code: Function, words: Pointer, table: Pointer, is_first: Value) -> Value:
    """Count a loop's turn and move its cursors. Gives whether there is such a turn."""
    turn = is_first.select(0, words.load() + 1)
    words.store(turn)
    with code.loop(3, loop_word_count(words), _CURSOR_WORDS) as at:
        row, base, first, step, mask = ((words + (at + i)).load() for i in range(_CURSOR_WORDS))
        (table + row).store((table + base).load() + first + (turn & mask) * step)
    goes_on: Value = turn < (words + 1).load()
    return goes_on


def _share(caller: _Worker, step: Pointer, tasks: Value) -> None:
    """Deal out a step's tasks, take part, and wait until all are finished."""
    code, threads, finished = caller.code, caller.threads, caller.pool + _FINISHED
    awaited = _observe(finished) + tasks - 1
    # Its own queue comes last, so a helper that sees tasks there has its own already.
    with code.loop(0, threads) as i:
        number = threads - 1 - i
        first, end = ((tasks * n + threads - 1) // threads for n in (number, number + 1))
        first = first.at_least(1)  # The caller keeps that one, and so need not claim it.
        with code.when(first < end):
            _publish(caller.queue(number) + _STEP, code.emit(f"ptrtoint {step} to i64", INT64))
            _publish(caller.queue(number) + _UNCLAIMED, end << 32 | first)
    caller.do(step, code.value(0, INT64))
    caller.empty_queue()
    with code.repeat(lambda: _observe(finished) + caller.done.value < awaited):
        caller.steal_or_pause()


def _helper_source(target: Target) -> str:
    code = Function("ptr %scratch, ptr %pool, i64 %number")
    pool = Pointer(code, "%pool", INT64)
    helper = _Worker(pool, Value(code, "%number", INT64), target)
    spins, done = helper.spins, helper.done
    with code.repeat(
        lambda: (spins.value < _SPINS_BEFORE_SLEEPING) | _observe(pool + _IS_RUNNING).differs(0)
    ):
        helper.empty_queue()
        with code.when(done.value.equals(0)):
            helper.steal_or_pause()
        with code.when(done.value > 0):
            code.assign(f"atomicrmw add {pool + _FINISHED}, {done.value} acq_rel")
            done.value = spins.value = code.value(0, INT64)
    return str(code)


def _call(code: Function, step: Pointer, addresses: Value, begin: Value, end: Value) -> None:
    function, arguments = (code.pointer((step + i).load(), INT64) for i in (FUNCTION, ARGUMENTS))
    table = code.pointer(addresses, INT64)
    code.write(f"call void {function.name}(ptr %scratch, {arguments}, {table}, {begin}, {end})")


def _observe(word: Pointer) -> Value:
    return word.code.emit(f"load atomic i64, {word} acquire, align 8", INT64)


def _publish(word: Pointer, value: Value | int) -> None:
    word.code.write(f"store atomic {word.code.value(value, INT64)}, {word} release, align 8")


def _has_tasks(unclaimed: Value) -> Value:
    return (unclaimed & 0xFFFFFFFF) < (unclaimed >> 32)


class _Worker:
    """Writes the code by which one thread of a pool claims tasks. It counts those `done`."""

    def __init__(self, pool: Pointer, number: Value | int, target: Target) -> None:
        self.code, self.pool, self.number, self.target = pool.code, pool, number, target
        self.threads = (pool + _THREADS).load()
        self.done, self.spins = (Cell(self.code.value(0, INT64)) for _ in range(2))
        # How far on from its own the next queue to steal from is. At `threads`, all were empty.
        self.victim = Cell(self.code.value(1, INT64))

    def queue(self, number: Value | int) -> Pointer:
        return self.pool + (number * _APART + _FIRST_QUEUE)

    def empty_queue(self) -> None:
        own = self.queue(self.number)
        with self.code.repeat(lambda: _has_tasks(_observe(own + _UNCLAIMED))):
            self._claim(own, _observe(own + _UNCLAIMED), from_front=True)
            self.victim.value = self.code.value(1, INT64)

    def steal_or_pause(self) -> None:
        """Having found a queue empty, it does not look again, which would slow the owner down."""
        code, is_idle = self.code, self.victim.value >= self.threads
        with code.when(~is_idle):
            queue = self.queue((self.victim.value + self.number) % self.threads)
            unclaimed = _observe(queue + _UNCLAIMED)
            self.victim.value += (~_has_tasks(unclaimed)).resized(INT64)
            with code.when(~_has_tasks(_observe(self.queue(self.number) + _UNCLAIMED))):
                self._claim(queue, unclaimed, from_front=False)
        with code.when(is_idle):
            self.spins.value += 1
            if self.target.is_x86:
                code.call_void("llvm.x86.sse2.pause")
            with code.when(self.spins.value > _SPINS_BEFORE_YIELDING):
                code.call("sched_yield", [], INT32)

    def do(self, step: Pointer, task: Value) -> None:
        per_task = (step + ITEMS_PER_TASK).load()
        stop = ((task + 1) * per_task).at_most((step + ITEMS).load())
        _call(self.code, step, _observe(self.pool + _ADDRESSES), task * per_task, stop)

    def _claim(self, queue: Pointer, unclaimed: Value, from_front: bool) -> None:
        code, first, end = self.code, unclaimed & 0xFFFFFFFF, unclaimed >> 32
        with code.when(first < end):
            task, rest = (first, unclaimed + 1) if from_front else (end - 1, unclaimed - (1 << 32))
            swap = code.assign(f"cmpxchg {queue + _UNCLAIMED}, {unclaimed}, {rest} acq_rel acquire")
            # The step is read only after the claim, which keeps it from being replaced.
            with code.when(code.emit(f"extractvalue {{i64, i1}} {swap}, 1", BOOL)):
                self.do(code.pointer(_observe(queue + _STEP), INT64), task)
                self.done.value += 1
