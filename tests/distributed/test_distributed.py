"""The data-parallel pass, and real jobs of two and three ranks."""

import re
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from ranks.models import MODELS, built
from support import classifier, op_types

import graphdrop as gd
from benchmarks.loopback import mpiexec
from graphdrop import layers
from graphdrop.distributed import parallelize
from graphdrop.distributed.parallelize import single_process, split_batch
from graphdrop.inspection.diffing import diff
from graphdrop.ir.sizes import substitute
from graphdrop.optimizer import SGD, Adam
from graphdrop.transforms.lowering import lower

NODES = gd.Executor(jit=False)


def all_reduces(program):
    return [op for op in program.ops if op.type == "all_reduce"]


def test_the_pass_shows_in_the_text_and_in_a_diff():
    program = classifier(Adam())
    before, parallel = str(program), split_batch(program)
    assert str(program) == before
    assert str(parallel.var("logits").type) == "f32[shard,5]"
    assert str(parallel).count("offset=33*shard_start") == 2  # Forward and backward.
    loss, bucket = all_reduces(parallel)
    assert loss.role == "forward"
    assert sorted(x.shape for x in bucket.inputs) == sorted(p.shape for p in program.parameters())
    added = [line for line in str(diff(program, parallel)).splitlines() if line[:1] == "+"]
    assert sum("all_reduce(" in line for line in added) == 2


@pytest.mark.parametrize("name", MODELS)
def test_the_result_is_valid_parses_back_and_is_not_split_twice(name):
    parallel = split_batch(built(name)[0])
    gd.verify(parallel)
    assert str(gd.parse(str(parallel))) == str(split_batch(parallel)) == str(parallel)


def test_an_offset_that_follows_the_batch_size_follows_the_whole_batch():
    with gd.program_guard(gd.Program(seed=1)) as program:
        x = gd.data("x", [None, 4])
        gd.ops.dropout(x, dropout_prob=0.5, offset=4 * x.shape[0])
    (op,) = split_batch(program).ops
    offset = substitute(op.attrs["offset"], {"shard": 2, "shard_start": 3, "shard_total": 10})
    assert offset == 4 * 10 + 4 * 3


def test_buckets_fill_up_and_a_shared_weight_travels_once(monkeypatch):
    monkeypatch.setattr(parallelize, "BUCKET_ELEMENTS", 150)
    _, *buckets = all_reduces(split_batch(classifier(SGD(0.1))))
    assert [sum(np.prod(x.shape) for x in op.inputs) for op in buckets] == [660, 33 + 165, 5]

    w, h = gd.parameter("w", np.eye(3, dtype="float32")), gd.data("x", [None, 3])
    SGD(0.1).minimize(layers.mean(h @ w @ w @ w))
    _, bucket = all_reduces(split_batch(gd.default_main_program()))
    assert [x.shape for x in bucket.inputs] == [(3, 3)]


def test_batch_norm_keeps_its_test_mode_and_deploys_without_mpi():
    program, batch = built("cnn")
    NODES.run(program, batch(9))
    parallel = gd.parse(str(split_batch(program)))
    parallel.state.update(program.state)
    expected = NODES.run(program.clone(for_test=True), batch(4), ["logits", "loss"])
    test = parallel.clone(for_test=True)
    assert "exchange" not in op_types(lower(test, [test.var("logits")]))
    np.testing.assert_array_equal(NODES.run(test, batch(4), ["logits"])[0], expected[0])
    model = gd.optimize_for_inference(parallel, ["logits", "loss"])
    assert {"all_reduce", "by_mode", "dropout"}.isdisjoint(op_types(model))
    assert "shard" not in str(model)
    for found, value in zip(NODES.run(model, batch(4)), expected, strict=True):
        np.testing.assert_allclose(found, value, atol=1e-5)


def test_single_process_trains_as_the_original():
    program, batch = built("cnn", "float64")
    undone = single_process(split_batch(built("cnn", "float64")[0]))
    for step in range(3):
        np.testing.assert_allclose(
            *(NODES.run(p, batch(5, step)) for p in (undone, program)), 1e-12
        )


MIXERS = {
    "slice": lambda x, ids: x[1:],
    "slice ": lambda x, ids: x[::-1],
    "concat": lambda x, ids: layers.concat([x, x]),
    "matmul": lambda x, ids: layers.matmul(x, x, transpose_y=True),
    "gather": lambda x, ids: layers.gather(x, ids),
    "reshape": lambda x, ids: layers.reshape(x, [6, -1]),
    "pad": lambda x, ids: layers.pad(x, [1, 0, 0, 0]),
    "subtract": lambda x, ids: ids[:, None] - ids[None],
    "add": lambda x, ids: layers.reshape(x, [-1]) + layers.reshape(x.T, [-1]),
}


@pytest.mark.parametrize("type", MIXERS)
def test_any_other_mixing_of_rows_is_refused_by_name(program, type):
    MIXERS[type](gd.data("x", [None, 6]), gd.data("ids", [None], "int64"))
    with pytest.raises(ValueError, match=rf"(?s)this {type.strip()} among.*test_distributed\.py"):
        split_batch(program)


def test_a_program_with_no_batch_is_refused(program):
    x = gd.data("x", [8, None])
    with pytest.raises(ValueError, match="found no batch"):
        split_batch(program)
    with pytest.raises(TypeError, match="an input's run-time size"):
        split_batch(program, batch=8)
    assert split_batch(program, batch=x.shape[1]).inputs[0].shape[1].name == "shard"


def test_the_pass_must_come_after_minimize():
    loss = split_batch(classifier()).var("loss")
    with pytest.raises(ValueError, match="call minimize before data_parallel"):
        SGD(0.1).minimize(loss)
    with pytest.raises(ValueError, match="call data_parallel last"):
        gd.gradients(loss, loss.program.var("hidden.w"))


def succeeded(job):
    assert job.returncode == 0, f"{job.stdout}\n{job.stderr}"
    return job.stdout


@pytest.mark.parametrize("ranks", [pytest.param(2, marks=pytest.mark.slow), 3])
def test_ranks_pass_every_check(ranks, tmp_path):
    output = succeeded(mpiexec(ranks, "-m", "ranks.checks", folder=tmp_path))
    assert output.endswith("ranks_share_the_cores\nall passed\n")


@pytest.mark.slow
def test_every_op_that_keeps_rows_apart_is_split_rightly():
    counts, _, refused = succeeded(mpiexec(2, "-m", "ranks.every_op")).partition(":")
    assert int(re.search(r"split (\d+)", counts)[1]) > 150
    # Their samples cut or join along the batch.
    assert {name.split("-")[0] for name in refused.split()} == {"concat", "slice", "unslice"}


@pytest.mark.usefixtures("emulated")
def test_gpu_ranks_take_a_device_each_and_pass_through_the_host():
    assert "all passed" in succeeded(
        mpiexec(2, "-m", "ranks.checks", "gpu_ranks_take_a_device_each")
    )


RESUMING = """
import sys, graphdrop as gd
from ranks.models import built
program, batch = built("cnn", "float64", seed=int(sys.argv[3]))
program = gd.distributed.data_parallel(gd.load(sys.argv[1]) if sys.argv[2] == "load" else program)
def batches(epoch):
    for step in range(5):
        if program.state.iteration == 8 and sys.argv[2] == "start":
            sys.exit()
        yield batch(7, 5 * epoch + step)
gd.fit(gd.Executor(jit=False), program, batches, epochs=3, checkpoint=sys.argv[1],
       checkpoint_every=1, resume=sys.argv[2] == "resume")
"""


def test_a_checkpoint_from_two_ranks_resumes_on_one_or_three(tmp_path):
    def batches(epoch):
        return (batch(7, 5 * epoch + step) for step in range(5))

    straight, batch = built("cnn", "float64")
    gd.fit(NODES, straight, batches, epochs=3)
    succeeded(mpiexec(2, "-c", RESUMING, tmp_path / "two", "start", 1))
    assert gd.load(tmp_path / "two").state.iteration == 8
    ways = {"one": (1, "load"), "three": (3, "resume")}
    for name, (ranks, how) in ways.items():
        path = shutil.copy(tmp_path / "two", tmp_path / name)
        succeeded(mpiexec(ranks, "-c", RESUMING, path, how, 99))
    plain, _ = built("cnn", "float64", seed=99)
    gd.fit(NODES, plain, batches, epochs=3, checkpoint=tmp_path / "two", resume=True)
    for resumed in (plain, *(gd.load(tmp_path / name) for name in ways)):
        assert resumed.state.counters == straight.state.counters
        for name, expected in straight.state.items():
            np.testing.assert_allclose(resumed.state[name], expected, rtol=0, atol=1e-12)


def is_running(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.mark.parametrize(
    ("ranks", "mishap", "cause"),
    [
        (3, "exception", "OSError: the disk is gone.*rank 2 failed"),
        (2, "bad label", "label 77 .*rank 1 failed"),
        (2, "nan", "the loss is nan in step 5"),
        (3, "killed", "Killed|signal 9"),
        (2, "exit", "rank 0 came to run .* step 5.*rank 1 came to exit"),
        (2, "less data", "rank 1 came to finish fit"),
        (2, "another step", "rank 0 came to run .* step 5.*rank 1 came to run .* step 100"),
        (2, "another epoch", "rank 0 came to run .* epoch 0.*rank 1 came to run .* epoch 3"),
        (2, "another model", "rank 1 came to start on program"),
    ],
)
def test_a_mishap_on_one_rank_ends_the_job_with_its_cause(ranks, mishap, cause, tmp_path):
    job = mpiexec(ranks, "-m", "ranks.mishaps", mishap, tmp_path / "run")
    assert job.returncode != 0
    assert re.search(cause, job.stderr + job.stdout, re.S), job.stderr
    if mishap != "another model":
        assert gd.load(tmp_path / "run").state.iteration == 4
    processes = re.findall(r"process (\d+)", job.stdout)
    deadline = time.monotonic() + 10
    while any(map(is_running, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert len(processes) == ranks
    assert not any(map(is_running, processes))


def test_a_rank_that_fails_before_it_joins_ends_the_job_and_loses_nothing(tmp_path):
    code = """
import atexit, os, sys
log = open(sys.argv[1] + os.environ["PMI_RANK"], "w")
log.write("results")
atexit.register(log.write, ", and the rest")
import graphdrop as gd
assert os.environ["PMI_RANK"] == "0", "no data here"
gd.distributed.rank()
"""
    job = mpiexec(2, "-c", code, tmp_path / "log")
    assert job.returncode != 0
    assert "no data here" in job.stderr
    assert (tmp_path / "log1").read_text() == "results, and the rest"


def test_shard_says_what_it_cannot_cut():
    code = """
import numpy as np, pytest, graphdrop as gd
pytest.raises(TypeError, gd.distributed.shard, {"x": np.ones(4)}).match("one array, got dict")
pytest.raises(gd.ShapeError, gd.distributed.shard, np.ones(4), 1).match("no axis 1")
"""
    succeeded(mpiexec(1, "-c", code))


def test_ranks_that_feed_different_rates_or_lengths_are_told():
    code = """
import numpy as np, graphdrop as gd
rank = gd.distributed.rank()
gd.layers.mean(gd.data("x", [None, None]) * gd.data("rate", []))
program = gd.distributed.data_parallel(gd.default_main_program())
gd.Executor(jit=False).run(program, {"x": np.ones((1, 4 + rank % 2)), "rate": rank // 2})
"""
    purposes = re.findall(
        r"rank (\d) came to .* n1 = (\d), .*'rate'", mpiexec(3, "-c", code).stderr
    )
    assert set(purposes) == {("0", "4"), ("1", "5"), ("2", "4")}
