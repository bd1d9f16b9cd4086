"""Run on every rank of a job. Each check asserts, and rank 0 prints its name once all passed."""

import contextlib
import os
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import threadpoolctl
from mpi4py import MPI

import graphdrop as gd
from graphdrop import distributed, layers
from graphdrop.distributed.job import current_job
from ranks.models import MODELS, built

WORLD = MPI.COMM_WORLD
EARLY = gd.Executor()  # Made before the process has joined the job.
NODES = gd.Executor(jit=False)
# Rows of each rank, in turn: even, uneven, and with empty shards at either end.
SHARDS = [[3, 3, 3], [1, 5, 2], [0, 4, 0], [2, 0, 3], [4, 1, 0]]


def own_rows(rows):
    rows = rows[: WORLD.size]
    start = sum(rows[: WORLD.rank])
    return sum(rows), slice(start, start + rows[WORLD.rank])


def assert_same_on_all_ranks(program):
    facts = program.seed, program.state.counters, [a.tobytes() for a in program.state.values()]
    assert all(other == facts for other in WORLD.allgather(facts))


def assert_close(actual, expected, tolerance):
    for a, b in zip(actual, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)


def follow(name, executor, dtype, tolerance):
    alone, batch = built(name, dtype)
    program = distributed.data_parallel(built(name, dtype, seed=1 + WORLD.rank)[0])
    for step, rows in enumerate(SHARDS):
        total, own = own_rows(rows)
        whole = batch(total, step)
        feeds = [{k: v[part] for k, v in whole.items()} for part in (own, slice(None))]
        for feed in feeds:
            feed["y"] = feed["y"].ravel()
        tests = program.clone(for_test=True), alone.clone(for_test=True)
        for ours, theirs in [(program, alone), tests][: 1 + (step == 3)]:
            assert_close(executor.run(ours, feeds[0]), NODES.run(theirs, feeds[1]), tolerance)
        assert_same_on_all_ranks(program)
    assert_close(program.state.values(), alone.state.values(), tolerance)


def attention_taken_whole_follows_one_process():
    with gd.program_guard(gd.Program(seed=1)) as alone:
        y = layers.multi_head_attention(gd.data("x", [None, 3, 4]), None, None, 2, 0.4)
        alone.outputs = loss = layers.mean(y * y)
        gd.optimizer.SGD(0.5).minimize(loss)
    program, whole = distributed.data_parallel(alone), gd.Executor()
    types = [op.type for op in whole.lower(program, program.outputs).ops]
    assert {"attention", "attention_gradient"} <= set(types)
    for rows in SHARDS:
        total, own = own_rows(rows)
        x, before = np.random.default_rng(total).normal(size=(total, 3, 4)), alone.state.snapshot()
        expected = [*NODES.run(alone, {"x": x}), *alone.state.values()]
        alone.state.restore(before)
        assert_close([*whole.run(program, {"x": x[own]}), *program.state.values()], expected, 1e-5)


def masks_are_the_rows_that_one_process_draws():
    with gd.program_guard(gd.Program()) as alone:
        x = gd.data("x", [None, None])
        alone.outputs = [layers.dropout(x, 0.5), layers.gaussian_dropout(x, 0.5)]
    program = distributed.data_parallel(alone)
    alone.seed = program.seed
    sampling = [p.clone(keep_dropout=True) for p in (program, alone)]
    for ours, theirs in [(program, alone), sampling]:
        for rows in SHARDS:
            total, own = own_rows(rows)
            ones, step = np.ones((total, 13)), alone.state.iteration
            expected = EARLY.run(theirs, {"x": ones})
            alone.state.iteration = step
            for found, whole in zip(EARLY.run(ours, {"x": ones[own]}), expected, strict=True):
                np.testing.assert_array_equal(found, whole[own])


def masks_differ_where_the_batch_is_not_first():
    with gd.program_guard(gd.Program(seed=1)) as alone:
        x = gd.data("x", [None, None, 50])
        layers.dropout(x, 0.5)
    program = distributed.data_parallel(alone, batch=x.shape[1])
    steps = [EARLY.run(program, {"x": np.ones((20, 4, 50))})[0].ravel() for _ in range(2)]
    masks = np.concatenate(WORLD.allgather(steps))
    agreement = (masks[:, None] == masks).mean(axis=-1)[np.triu_indices(len(masks), 1)]
    assert np.abs(agreement - 0.5).max() < 5 * 0.5 / 4000**0.5


def ranks_start_from_rank_0():
    original, _ = built("cnn", seed=10 + WORLD.rank)
    original.state.iteration, original.state.epoch = 7 + WORLD.rank, 2 + WORLD.rank
    program = distributed.data_parallel(original)
    assert (program.seed, program.state.iteration, program.state.epoch) == (10, 7, 2)
    assert_close(program.state.values(), built("cnn", seed=10)[0].state.values(), 0)


def a_nan_on_one_rank_reaches_every_maximum():
    with gd.program_guard(gd.Program()) as alone:
        layers.reduce_max(gd.data("x", [None, None]), dim=0)
    x = np.where(np.arange(WORLD.size + 1) == WORLD.rank, np.nan, WORLD.rank)
    (peaks,) = EARLY.run(distributed.data_parallel(alone), {"x": [x]})
    np.testing.assert_array_equal(peaks, [np.nan] * WORLD.size + [WORLD.size - 1])


def fit_shards_its_data():
    alone, batch = built("cnn")
    options = {"epochs": 2, "batch_size": 8, "validation": batch(9, 1), "patience": 5}
    for data in (batch(17), [batch(7), batch(1)]):  # The last batch leaves a shard empty.
        alone, program = built("cnn")[0], distributed.data_parallel(built("cnn")[0])
        expected = gd.fit(NODES, alone, data, **options)
        assert_close(gd.fit(EARLY, program, data, **options).values(), expected.values(), 1e-5)
        assert_same_on_all_ranks(program)
    assert_close(*(gd.evaluate(NODES, p, batch(5)).values() for p in (program, alone)), 1e-5)


def fit_shards_a_later_axis():
    def build():
        with gd.program_guard(gd.Program(seed=1)) as program:
            h = layers.fc(gd.data("x", [None, None, 3])[-1], 1) * gd.data("mask", [1, None]).T
            error = layers.square_error_cost(h, gd.data("y", [None]))
            gd.optimizer.SGD(0.1).minimize(layers.mean(error))
        return program

    x = np.random.default_rng(0).normal(size=(7, 7, 3))
    whole = {"x": x, "mask": x[:1, :, 0], "y": x[-1, :, 1]}
    for data in (whole, [whole]):
        programs = distributed.data_parallel(build()), build()
        assert_close(
            *(gd.fit(NODES, p, data, epochs=2, batch_size=4)["loss"] for p in programs), 1e-5
        )


def a_nan_gradient_on_one_rank_stops_the_step_on_all():
    with gd.program_guard(gd.Program(seed=1)) as alone:
        h = gd.data("x", [None]) * gd.parameter("w", 1.0)
        gd.optimizer.Adam().minimize(layers.mean(layers.sqrt(h * h)))
    program = distributed.data_parallel(alone)
    with pytest.raises(gd.DivergedError, match="gradient of 'w' is nan in step 0"):
        gd.fit(EARLY, program, {"x": [1, 2, 0]})
    assert (program.state["w"], program.state.iteration) == (1, 0)


def monte_carlo_reduces_over_all_ranks():
    with gd.program_guard(gd.Program(seed=1)) as alone:
        x = gd.data("x", [None, 300])
        h = layers.dropout(x, 0.5)
        fetches = [layers.mean(h), layers.reduce_max(h, dim=0) - layers.mean(x), h - layers.mean(h)]
    program = distributed.data_parallel(alone)
    # The ranks' shards are uneven, so each alone would choose another size of chunk.
    with mock.patch.object(gd.uncertainty.monte_carlo, "CHUNK_BYTES", 8000):
        for rows, fetch in zip(SHARDS[1:], fetches, strict=False):
            total, own = own_rows(rows)
            whole = np.random.default_rng(0).normal(size=(total, 300))
            expected = gd.mc_predict(NODES, alone, {"x": whole}, fetch, 7).samples
            found = gd.mc_predict(EARLY, program, {"x": whole[own]}, fetch, 7).samples
            assert_close(found, expected[:, own] if fetch.ndim == 2 else expected, 1e-5)


def state_that_differs_between_ranks_is_noticed():
    alone, batch = built("extremes")
    program = distributed.data_parallel(alone)
    state, test = program.state, program.clone(for_test=True)
    NODES.run(program, batch(2))
    with mock.patch.object(current_job(), "_compare", None):  # Steps alone need no comparing.
        for each in (program, test, program):
            NODES.run(each, batch(2))
    bias = state["logits.b"]
    for assigners in ([0], [WORLD.size - 1], range(WORLD.size)):
        if WORLD.rank in assigners:
            state["logits.b"] = bias + 1 + WORLD.rank
        for each in (test, program):
            with pytest.raises(distributed.RankError, match=r"differs .* in \['logits.b'\]"):
                NODES.run(each, batch(2))
        if WORLD.rank in assigners:
            state["logits.b"] = bias
        NODES.run(test, batch(2))
    assert state.iteration == 3


def only_rank_0_prints_and_saves():
    program, batch = built("cnn")
    folder, screen = Path(f"rank{WORLD.rank}"), Path(f"screen{WORLD.rank}")
    folder.mkdir()
    with screen.open("w") as terminal, contextlib.redirect_stderr(terminal):
        terminal.isatty = lambda: True
        gd.fit(NODES, distributed.data_parallel(program), batch(5), checkpoint=folder / "run")
    assert bool(screen.read_text()) == bool(os.listdir(folder)) == (WORLD.rank == 0)


def ranks_share_the_cores():
    cores = len(os.sched_getaffinity(0))
    assert EARLY.device.threads == max(cores // WORLD.size, 1)
    assert gd.Executor(threads=3).device.threads == 3
    blas = [pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"]
    assert {pool["num_threads"] for pool in blas} <= {EARLY.device.threads}


def gpu_ranks_take_a_device_each():
    from emulation import cupy

    sys.modules["cupy"] = cupy
    executor = gd.Executor("gpu")
    assert executor.device.memory.device.id == WORLD.rank % 2
    follow("extremes", executor, "float32", 1e-5)


CHECKS = {
    **{
        f"{name}_follows_one_process": partial(follow, name, NODES, "float64", 1e-11)
        for name in MODELS
    },
    "compiled_cnn_follows_one_process": partial(follow, "cnn", EARLY, "float32", 1e-5),
    "float16_follows_one_process": partial(follow, "cnn", NODES, "float16", 1e-2),
    **{
        check.__name__: check
        for check in (
            masks_are_the_rows_that_one_process_draws,
            masks_differ_where_the_batch_is_not_first,
            attention_taken_whole_follows_one_process,
            ranks_start_from_rank_0,
            a_nan_on_one_rank_reaches_every_maximum,
            fit_shards_its_data,
            fit_shards_a_later_axis,
            a_nan_gradient_on_one_rank_stops_the_step_on_all,
            monte_carlo_reduces_over_all_ranks,
            state_that_differs_between_ranks_is_noticed,
            only_rank_0_prints_and_saves,
            ranks_share_the_cores,
        )
    },
}

if __name__ == "__main__":
    assert (distributed.rank(), distributed.world_size()) == (WORLD.rank, WORLD.size)
    for name in sys.argv[1:] or CHECKS:
        (CHECKS.get(name) or globals()[name])()
        WORLD.Barrier()
        if WORLD.rank == 0:
            print(name, flush=True)
    if WORLD.rank == 0:
        print("all passed")
