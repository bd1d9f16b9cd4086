"""Work that another thread does meanwhile. It pays only for native code, which frees the GIL."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")


@contextmanager
def meanwhile(work: Callable[[], T]) -> Iterator[Callable[[], T]]:
    """Gives what waits for the result. The thread has ended when the block has.

    A pool of threads would refuse the work once the main thread has ended, as for a last save.
    """
    future = Future[T]()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    thread = threading.Thread(target=run, name="graphdrop", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # There are too many threads, or Python is shutting down.
        result = work
    else:
        result = future.result
    try:
        yield result
    finally:
        if thread.is_alive():
            thread.join()
