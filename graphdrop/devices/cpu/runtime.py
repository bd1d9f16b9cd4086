"""The native loop that runs a plan's steps, and the threads that help it.

A step too large for one thread is posted as a job of tasks, which threads claim one by one:
the caller from the front and the helpers from the back, so that each tends to meet the same
memory in successive steps. Nobody waits for a helper that has claimed nothing, so one that is
asleep or descheduled costs only its share. Helpers spin briefly between jobs, then sleep.
"""

from __future__ import annotations

import ctypes
import functools
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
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

# The words of a pool. `UNCLAIMED` holds the first task left and, above it, the end of those left.
# `FINISHED` counts all the tasks that helpers have ever done. Words that change at different times
# lie two cache lines apart, since a processor fetches lines in pairs.
_UNCLAIMED, _STEP, _FINISHED, _IS_RUNNING, _ADDRESSES = 0, 1, 16, 32, 33
_POOL_WORDS = 48

_SPINS_BEFORE_YIELDING = 200
_SPINS_BEFORE_SLEEPING = 2_000


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.scratch = HOST.empty((SCRATCH_BYTES,), UINT8)


this_thread = _ThisThread()


class Pool:
    """Helper threads. One run at a time has them; any other meanwhile runs on its own thread."""

    def __init__(self, threads: int) -> None:
        self._words = HOST.empty((_POOL_WORDS,), INT64)
        self._words[:] = 0
        self._address = HOST.address(self._words)
        self._in_use = threading.Lock()
        self._sleepers: list[threading.Lock] = []
        work = _native(_helper_source, None, ctypes.c_int64, ctypes.c_int64)
        for _ in range(threads - 1):
            arguments = work, HOST.empty((SCRATCH_BYTES,), UINT8)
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

    def _help(self, work: Callable[[int, int], None], scratch: Array) -> None:
        alarm = threading.Lock()
        alarm.acquire()
        while True:
            work(HOST.address(scratch), self._address)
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
    shared, has_pool = _Shared(code, code.pointer(pool, INT64), target), pool.differs(0)
    passed = Cell(code.value(True, BOOL))
    with code.when(has_pool):
        shared.store(_ADDRESSES, addresses)
        shared.store(_IS_RUNNING, 1)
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
            shared.post(step, tasks=(items + per_task - 1) // per_task)
        with code.when(function.equals(GUARD)):
            passed.value = code.pointer((table + arguments.load()).load(), UINT8).load().differs(0)
        with code.when(~is_call & function.differs(GUARD)):
            is_first = function.equals(FIRST_TURN)
            goes_on = next_turn(code, arguments, table, is_first)
            index.value += is_first.select(
                goes_on.select(0, items + 1), goes_on.select(-(items + 1), 0)
            )
    with code.when(has_pool):
        shared.store(_IS_RUNNING, 0)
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


def _helper_source(target: Target) -> str:
    code = Function("ptr %scratch, ptr %pool")
    shared = _Shared(code, Pointer(code, "%pool", INT64), target)
    spins = Cell(code.value(0, INT64))
    with (
        code.repeat(
            lambda: (spins.value < _SPINS_BEFORE_SLEEPING) | shared.load(_IS_RUNNING).differs(0)
        ),
        shared.claim(spins, from_front=False),
    ):
        code.assign(f"atomicrmw add {shared.words + _FINISHED}, i64 1 acq_rel")
    return str(code)


def _call(code: Function, step: Pointer, addresses: Value, begin: Value, end: Value) -> None:
    function, arguments = (code.pointer((step + i).load(), INT64) for i in (FUNCTION, ARGUMENTS))
    table = code.pointer(addresses, INT64)
    code.write(f"call void {function.name}(ptr %scratch, {arguments}, {table}, {begin}, {end})")


class _Shared:
    """Writes the code that works on a pool's words."""

    def __init__(self, code: Function, words: Pointer, target: Target) -> None:
        self.code, self.words, self.target = code, words, target

    def load(self, word: int) -> Value:
        return self.code.emit(f"load atomic i64, {self.words + word} acquire, align 8", INT64)

    def store(self, word: int, value: Value | int) -> None:
        value = self.code.value(value, INT64)
        self.code.write(f"store atomic {value}, {self.words + word} release, align 8")

    def post(self, step: Pointer, tasks: Value) -> None:
        """Keep a step's first task, offer the others, and go on until all are finished.

        Each line that passes between cores takes long, so the caller counts its own tasks apart.
        """
        code = self.code
        awaited, spins = Cell(self.load(_FINISHED) + tasks - 1), Cell(code.value(0, INT64))
        self.store(_STEP, code.emit(f"ptrtoint {step} to i64", INT64))
        self.store(_UNCLAIMED, tasks << 32 | 1)
        self._do(step, code.value(0, INT64))
        with (
            code.repeat(lambda: self.load(_FINISHED) < awaited.value),
            self.claim(spins, from_front=True),
        ):
            awaited.value -= 1

    @contextmanager
    def claim(self, spins: Cell, from_front: bool) -> Iterator[None]:
        """Claim a task and do it, and then what this encloses. If none is left, pause."""
        code, unclaimed = self.code, self.load(_UNCLAIMED)
        first, end = unclaimed & 0xFFFFFFFF, unclaimed >> 32
        with code.when(first < end):
            task, rest = (first, unclaimed + 1) if from_front else (end - 1, unclaimed - (1 << 32))
            swap = code.assign(
                f"cmpxchg {self.words + _UNCLAIMED}, {unclaimed}, {rest} acq_rel acquire"
            )
            # The job is read only after the claim, which keeps it from being replaced.
            with code.when(code.emit(f"extractvalue {{i64, i1}} {swap}, 1", BOOL)):
                self._do(code.pointer(self.load(_STEP), INT64), task)
                yield
                spins.value = code.value(0, INT64)
        with code.when(first >= end):
            self._pause(spins)

    def _do(self, step: Pointer, task: Value) -> None:
        per_task = (step + ITEMS_PER_TASK).load()
        stop = ((task + 1) * per_task).at_most((step + ITEMS).load())
        _call(self.code, step, self.load(_ADDRESSES), task * per_task, stop)

    def _pause(self, spins: Cell) -> None:
        spins.value += 1
        if self.target.is_x86:
            self.code.call_void("llvm.x86.sse2.pause")
        with self.code.when(spins.value > _SPINS_BEFORE_YIELDING):
            self.code.call("sched_yield", [], INT32)
