"""Keeps a fork or a signal from catching a change to shared data halfway."""

from __future__ import annotations

import operator
import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from types import FrameType
from typing import TypeAlias

# A callable that runs no Python code, such as a `partial` of a native function.
NativeCall: TypeAlias = Callable[[], object]

_registering = threading.RLock()
_locks: weakref.WeakSet[threading.RLock] = weakref.WeakSet()
_held_for_fork = ExitStack()


def in_one_go(calls: Iterable[NativeCall]) -> bool:
    """Make `calls` until one fails by returning something true, and say whether none did.

    Python runs signal handlers, Ctrl-C's among them, only between bytecodes. Here are none.
    """
    return not any(map(operator.call, calls))


class HeldInterrupt:
    """A context in which Ctrl-C can be made to wait for some bookkeeping."""

    def __init__(self) -> None:
        self._must_wait: Callable[[], bool] = bool
        self._is_pending = False

    def __enter__(self) -> None:
        # Only the main thread runs handlers, and only one written in Python can be called later.
        handler = signal.getsignal(signal.SIGINT)
        is_main = threading.current_thread() is threading.main_thread()
        self._handler = handler if is_main and callable(handler) else None
        if self._handler:
            signal.signal(signal.SIGINT, self._handle)

    def __exit__(self, *exception: object) -> None:
        if self._handler and signal.getsignal(signal.SIGINT) == self._handle:
            signal.signal(signal.SIGINT, self._handler)
        self.release()

    def hold_while(self, must_wait: Callable[[], bool]) -> None:
        """A Ctrl-C that comes when `must_wait()` is true takes effect at `release`."""
        self._must_wait = must_wait

    def release(self) -> None:
        self._must_wait = bool
        if self._is_pending:
            self._handle(signal.SIGINT, None)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self._is_pending = self._must_wait()
        if self._handler and not self._is_pending:
            self._handler(number, frame)


def fork_safe_lock() -> threading.RLock:
    """A lock that `fork` waits for, so that a child finds it free and what it guards whole."""
    lock = threading.RLock()
    with _registering:
        _locks.add(lock)
    return lock


def _take_all() -> None:
    """Their users nest them in no fixed order, so let go of all rather than wait for ever."""
    patience = 0.01
    while True:
        with ExitStack() as held:
            held.enter_context(_registering)
            for lock in list(_locks):
                if not lock.acquire(timeout=patience):
                    break
                held.callback(lock.release)
            else:
                _held_for_fork.push(held.pop_all())
                return
        with lock:  # Its holder may have been waiting for one of the others.
            patience *= 2


def _release_all() -> None:
    _held_for_fork.pop_all().close()


os.register_at_fork(before=_take_all, after_in_parent=_release_all, after_in_child=_release_all)
