"""Compiles a large plan's kernels on several cores. llvmlite takes one lock for all that it does,
so the others work in processes of their own. What one of them fails to do is compiled here.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Iterable

from graphdrop.devices.cpu import jit
from graphdrop.devices.cpu.target import Target

# A helper starts in the time that it takes to compile a quarter of this.
BYTES_PER_HELPER = 200_000
_MOST_HELPERS = 7
_SCRIPT = os.path.join(os.path.dirname(__file__), "codegen.py")


def load_all(sources: Iterable[str], target: Target, threads: int) -> dict[str, jit.Code]:
    """The code of those that were not in the cache. Helpers begin while `sources` are rendered."""
    waiting, loaded = queue.SimpleQueue[str | None](), dict[str, jit.Code]()
    helpers, seen, size = list[threading.Thread](), set[str](), 0
    compiled = dict[str, bytes]()
    # In a frozen or embedded interpreter, the executable is some other program.
    is_python = os.path.basename(sys.executable or "").startswith("python")
    most = min(threads - 1, _MOST_HELPERS) if is_python else 0
    try:
        for source in sources:
            if source not in seen and most and not jit.is_compiled(source, target):
                waiting.put(source)
                size += len(source)
            seen.add(source)
            if len(helpers) < min(most, size // BYTES_PER_HELPER):
                helper = threading.Thread(
                    target=_help, args=(waiting, compiled, target), daemon=True
                )
                helper.start()
                helpers.append(helper)
        for source in _drained(waiting):
            loaded[source] = jit.load(source, target)
    finally:
        list(_drained(waiting))
        for _ in helpers:
            waiting.put(None)
    for helper in helpers:
        helper.join()
    return loaded | {source: jit.linked(source, target, compiled[source]) for source in compiled}


def _drained(waiting: queue.SimpleQueue[str | None]) -> Iterable[str]:
    with contextlib.suppress(queue.Empty):
        while source := waiting.get_nowait():
            yield source


def _help(
    waiting: queue.SimpleQueue[str | None], compiled: dict[str, bytes], target: Target
) -> None:
    command, pipe = [sys.executable, "-P", _SCRIPT], subprocess.PIPE
    paths = os.environ | {"PYTHONPATH": os.pathsep.join(filter(os.path.isabs, sys.path))}
    with (
        contextlib.suppress(OSError, EOFError, pickle.UnpicklingError),
        subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=paths
        ) as child,
    ):
        assert child.stdin
        assert child.stdout
        try:
            while source := waiting.get():
                pickle.dump(jit.job(source, target), child.stdin)
                child.stdin.flush()
                compiled[source] = pickle.load(child.stdout)
        finally:
            child.kill()  # A fork may have left the pipe open elsewhere.
