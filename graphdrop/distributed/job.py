"""This process's part in an MPI job. It is the only module that talks to mpi4py.

Every collective starts with a roll call, at which each rank says what it has come for, and a
rank that exits answers one last time. So ranks that part ways get an error rather than wait.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import os
import re
import reprlib
import signal
import sys
import zlib
from typing import TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from graphdrop.base.errors import import_extra
from graphdrop.base.memory import Memory
from graphdrop.devices import placement
from graphdrop.ir.printing import format_program
from graphdrop.ir.program import Program
from graphdrop.ir.state import State
from graphdrop.ir.types import Array
from graphdrop.ops.checks import along, axis_of
from graphdrop.storage import extras

T = TypeVar("T")

_EXIT = "exit"


class RankError(RuntimeError):
    """The ranks of a job no longer do the same thing."""


class Job:
    """All the ranks that mpiexec started, or this process alone."""

    def __init__(self) -> None:
        self._mpi = import_extra("mpi4py.MPI", "mpi")
        self._world = self._mpi.COMM_WORLD.Dup()  # So that the user's messages never meet ours.
        self.rank: int = self._world.rank
        self.size: int = self._world.size
        self._breakup: str | None = None
        # Each state's `version` when the ranks were last known to have the same arrays.
        self._agreed: WeakKeyDictionary[State, int] = WeakKeyDictionary()
        if self.size > 1:
            self._share_machine()
            atexit.register(self._leave)

    def roll_call(self, purpose: str, number: int = 0, state: State | None = None) -> list[int]:
        """Each rank's `number`, once all have come with the same `purpose` and `state`.

        The state's arrays are compared only if some rank's may have changed since they last were.
        """
        if self._breakup is not None:
            raise RankError(self._breakup)
        is_changed = state is not None and state.version != self._agreed.get(state)
        own = np.array([zlib.crc32(purpose.encode()), number, is_changed], np.int64)
        answers = np.empty((self.size, len(own)), np.int64)
        self._world.Allgather(own, answers)
        checksums, numbers, changes = answers.T.tolist()
        if len(set(checksums)) > 1:
            purposes = self._world.allgather(purpose)
            firsts = {purposes.index(other): other for other in purposes}
            lines = "".join(f"\n  rank {rank} came to {other}" for rank, other in firsts.items())
            self._breakup = f"the ranks are out of step:{lines}"
            raise RankError(self._breakup)
        if state is not None and any(changes) and self.size > 1:
            self._compare(state)
        return list(numbers)

    def _compare(self, state: State) -> None:
        first, *others = self._world.allgather({n: zlib.crc32(a) for n, a in state.items()})
        for rank, other in enumerate(others, 1):
            if names := sorted({name for name, _ in first.items() ^ other.items()}):
                raise RankError(
                    f"the state of rank {rank} differs from rank 0's in {reprlib.repr(names)}; "
                    "assign the same values on every rank"
                )
        self.agree_on(state)

    def agree_on(self, state: State) -> None:
        """Note that all the ranks now have the same arrays."""
        self._agreed[state] = state.version

    def broadcast(self, purpose: str, value: T) -> T:
        """Rank 0's `value`."""
        self.roll_call(purpose)
        pickling = import_extra("mpi4py.util.pkl5", "mpi")  # It has no limit of 2 GiB.
        shared: T = pickling.Intracomm(self._world).bcast(value)
        return shared

    def shard(self, array: Array, axis: int = 0) -> Array:
        if not hasattr(array, "ndim"):
            raise TypeError(f"shard takes one array, got {type(array).__name__}")
        axis = axis_of(axis, array.ndim)
        rows = array.shape[axis]
        start, end = (-(-rows * rank // self.size) for rank in (self.rank, self.rank + 1))
        return array[along(axis, slice(start, end))]

    def follow_first(self, program: Program) -> None:
        """Take rank 0's seed and state."""
        state, extra = program.state, extras(program.state)
        own = (program.seed, program.draws, state.snapshot(), extra.notes) if self.rank == 0 else ()
        shared = self.broadcast(f"start on program {_fingerprint(program):08x}", own)
        if shared and self.rank != 0:
            program.seed, program.draws, snapshot, extra.notes = shared
            state.restore(snapshot)

    def all_reduce(self, array: Array, function: str, memory: Memory) -> Array:
        """The sum, max or min of the ranks' arrays. It may overwrite `array`."""
        if function == "sum" and (memory.is_host or self._is_cuda_aware):
            memory.synchronize()
            self._world.Allreduce(self._mpi.IN_PLACE, array)
            return array
        own = memory.to_host(array)
        if function == "sum":
            self._world.Allreduce(self._mpi.IN_PLACE, own)
            return memory.copy_in(own)
        # MPI's own max and min leave open what becomes of a NaN, which ranks must agree on.
        everyones = np.empty((self.size, *own.shape), own.dtype)
        self._world.Allgather(own, everyones)
        return memory.copy_in(getattr(everyones, function)(axis=0))

    @functools.cached_property
    def _is_cuda_aware(self) -> bool:
        # MPICH and Open MPI both have this extension, which mpi4py does not wrap.
        query = getattr(ctypes.CDLL(self._mpi.__file__), "MPIX_Query_cuda_support", None)
        return query is not None and bool(query())

    def _share_machine(self) -> None:
        machine = self._world.Split_type(self._mpi.COMM_TYPE_SHARED)
        allowed = placement.allowed_cores()
        # Ranks that the launcher has bound to cores of their own need not share them again.
        rivals = sum(not allowed.isdisjoint(other) for other in machine.allgather(allowed))
        cores = min(max(len(allowed) // rivals, 1), placement.default_threads())
        placement.current = placement.Placement(machine.rank, cores)
        import_extra("threadpoolctl", "mpi").threadpool_limits(cores, "blas")
        machine.Free()

    def _leave(self) -> None:
        if self._mpi.Is_finalized():
            return
        if error := _announced_failure(self.rank):
            import_extra("mpi4py.run", "mpi").set_abort_status(error)
        elif self._breakup is None:
            with contextlib.suppress(RankError):  # Those still at work report it.
                self.roll_call(_EXIT)


def _fingerprint(program: Program) -> int:
    """Equal for programs that differ only in their seed, state and numbering of results."""
    constants: dict[str, Array] = {}
    _, _, text = format_program(program, constants).partition("\n")
    checksum = zlib.crc32(re.sub(r"%\d+", "%", text).encode())
    for array in constants.values():
        checksum = zlib.crc32(array, checksum)
    return checksum


@functools.cache
def current_job() -> Job:
    """The job, which the first call joins. Every rank must make that call."""
    return Job()


def _announced_failure(rank: object) -> BaseException | None:
    """The exception that nobody caught, if that is why this process is exiting."""
    error: BaseException | None = getattr(sys, "last_value", None)
    if error is not None:
        sys.stdout.flush()
        print(f"rank {rank} failed, which ends the job", file=sys.stderr, flush=True)
    return error


@atexit.register
def _fail_before_joining() -> None:
    """MPICH's mpiexec lets the others wait for a rank that exits early, but not for one killed."""
    rank = os.environ.get("PMI_RANK")
    if rank is not None and not current_job.cache_info().currsize and _announced_failure(rank):
        # C's exit handlers run last, when Python has run its own and has closed its files.
        libc = ctypes.CDLL(None)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        libc["__cxa_atexit"](libc["raise"], ctypes.c_void_p(signal.SIGTERM), None)
