"""Keeps a fork or a signal from catching a change to shared data halfway."""

from __future__ import annotations

import operator
import os
import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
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
