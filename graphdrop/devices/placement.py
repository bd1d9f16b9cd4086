"""This process's share of its machine, which shrinks when it joins a job of several ranks."""

from __future__ import annotations

import os
from typing import NamedTuple


class Placement(NamedTuple):
    # Its number among the ranks on this machine, which picks its GPU.
    local_rank: int = 0
    # Its share of the cores; None is all that it may run on.
    cores: int | None = None


current = Placement()


def allowed_cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def default_threads() -> int:
    """This process's share of the cores, or OMP_NUM_THREADS if that is less."""
    cores = current.cores or len(allowed_cores())
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(cores, int(limit)) if limit.isdecimal() and int(limit) else cores
