"""Spares the building of a large graph the cost of Python's cycle collector."""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_pauses: list[None] = []


@contextmanager
def collection_paused() -> Iterator[None]:
    """For work that makes many lasting objects, which each collection would visit in vain."""
    if not gc.isenabled():
        yield
        return
    try:
        _pauses.append(None)
        gc.disable()
        yield
    finally:
        _resume()


def _resume() -> None:
    if _pauses:
        gc.enable()
        _pauses.clear()


os.register_at_fork(after_in_child=_resume)  # The thread that paused it may not be in the child.
