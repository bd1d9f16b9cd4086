"""Data-parallel training: run one script under `mpiexec -n N`, and call `data_parallel`."""

from __future__ import annotations

from graphdrop.distributed.job import RankError, current_job
from graphdrop.distributed.parallelize import single_process, split_batch
from graphdrop.ir.program import Program
from graphdrop.ir.sizes import Size
from graphdrop.ir.types import Array

__all__ = ["RankError", "data_parallel", "rank", "shard", "single_process", "world_size"]


def data_parallel(program: Program, batch: Size | None = None) -> Program:
    """A program that each rank feeds its own rows, and that trains as one process would on all.

    Call it on every rank, after `minimize`. Rank 0's seed and state go to all of them. `batch`
    is the run-time size to split, such as `x.shape[1]`; by default, the inputs' first.
    """
    if not isinstance(program, Program):
        raise TypeError(f"data_parallel takes a Program, got {type(program).__name__}")
    ranks = current_job()
    parallel = split_batch(program, batch)
    ranks.follow_first(parallel)
    return parallel


def rank() -> int:
    """This process's number in the job, from 0."""
    return current_job().rank


def world_size() -> int:
    """How many ranks the job has: 1, if mpiexec did not start it."""
    return current_job().size


def shard(array: Array, axis: int = 0) -> Array:
    """This rank's rows of a whole batch. The ranks' shares differ by one row at most."""
    return current_job().shard(array, axis)
