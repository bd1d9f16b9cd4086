"""Attention by blocks gives what the ops that spell it out do, node by node."""

import numpy as np
import pytest
from attention_programs import attention, causal, feed_for, filled, masked, or_zeros
from fences import FencedCpu, FencedMemory
from sweep import assert_close, run_once
from targets import TARGETS

import graphdrop as gd
from graphdrop import layers, ops
from graphdrop.base.memory import HOST
from graphdrop.devices.cpu.device import Cpu
from graphdrop.devices.cpu.target import host_target
from graphdrop.devices.interpreter import Interpreter
from graphdrop.ir.sizes import Sizes
from graphdrop.transforms.lowering import as_primitives

PLAIN = gd.Executor(jit=False)
# Queries and keys: none, fewer than a vector, and several groups and blocks with a part over.
LENGTHS = [(0, 3), (3, 0), (1, 1), (5, 19), (101, 530)]


class ByFormula:
    """A device that takes attention whole, and interprets the whole op's formula."""

    memory, takes_whole = HOST, Cpu.takes_whole

    def compile(self, lowered):
        return Interpreter(as_primitives(lowered), HOST)


def fenced(target=None, threads=2, at_end=True):
    return gd.Executor(FencedCpu(target or host_target(), threads, FencedMemory(at_end)))


def assert_plain(executor, program, feed):
    assert "attention_gradient" in [op.type for op in executor.lower(program, program.outputs).ops]
    (found, _), (wanted, _) = (run_once(each, program, feed) for each in (executor, PLAIN))
    for actual, expected in zip(found, wanted, strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("weigh", [causal, masked, or_zeros, filled])
def test_every_length_stays_inside_its_buffers(weigh):
    program, executor = attention(weigh), fenced()
    for lengths in LENGTHS:
        feed = feed_for(program, *lengths)
        feed["mask"][:1] = False
        assert_plain(executor, program, feed)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
@pytest.mark.parametrize(("dtype", "depth"), [("float32", 3), ("float64", 512), ("float32", 48)])
@pytest.mark.parametrize("weigh", [causal, masked])
def test_every_processor_dtype_and_depth(target, dtype, depth, weigh):
    program = attention(weigh, dtype, depth=depth)
    for lengths in [*LENGTHS, (400, 256)]:
        feed = feed_for(program, *lengths)
        feed["q"] /= depth**0.5
        assert_plain(fenced(target, at_end=depth != 48), program, feed)


@pytest.mark.parametrize("rate", [0.0, 0.3, 1.0])
def test_the_masks_are_philoxs(program, rate):
    q, v = (gd.data(name, [2, 300, 300]) for name in "qv")
    y = ops.dropout(layers.softmax(q @ q), dropout_prob=rate, seed=5) @ v
    eyes = np.tile(np.eye(300), (2, 1, 1))
    program.outputs = [y, *gd.gradients(y, v, v)]
    assert "attention_gradient" in gd.explain(gd.Executor(), program)
    forward, backward = gd.Executor().run(program, {"q": 0 * eyes, "v": eyes})
    (expected,) = PLAIN.run(program, {"q": 0 * eyes, "v": eyes}, [y])
    np.testing.assert_array_equal(forward != 0, expected != 0)
    np.testing.assert_array_equal(backward.swapaxes(1, 2) != 0, expected != 0)
    assert abs(np.mean(forward == 0) - rate) < 0.01


@pytest.mark.parametrize("weigh", [causal, masked])
def test_any_number_of_threads_gives_the_same_bits(weigh):
    program = attention(weigh)
    feed = feed_for(program, 600, 700)
    alone, *others = (run_once(gd.Executor(threads=n), program, feed)[0] for n in (1, 2, 5))
    for results in others:
        assert [x.tobytes() for x in results] == [x.tobytes() for x in alone]


@pytest.mark.parametrize("weigh", [causal, masked])
@pytest.mark.parametrize(
    ("name", "place"), [("v", (0, -1, 2)), ("k", (0, 3, -1)), ("q", (1, 0, 0))]
)
def test_a_nan_spreads_as_far_in_spite_of_skipped_blocks(weigh, name, place):
    program = attention(weigh)
    feed = feed_for(program, 60, 600)
    feed[name][place] = np.nan
    (found, _), (wanted, _) = (run_once(e, program, feed) for e in (gd.Executor(), PLAIN))
    assert_close(found[0], wanted[0])
    assert_close(found[3], wanted[3])
    for actual, expected in zip(found[1:3], wanted[1:3], strict=True):
        is_finite = np.isfinite(actual + expected)
        assert_close(actual[is_finite], expected[is_finite])
        assert np.isnan(actual).any((1, 2)).tolist() == np.isnan(expected).any((1, 2)).tolist()


def test_zeroed_rows_still_show_a_nan_among_the_values():
    program = attention(or_zeros)
    feed = feed_for(program, 5, 300)
    feed["k"][0, 0, 1] = feed["v"][0, 290, 2] = np.nan
    (y,), (expected,) = (e.run(program, feed, program.outputs[:1]) for e in (gd.Executor(), PLAIN))
    assert np.isnan(expected).sum() == 5
    assert_close(y, expected)


def test_discarded_queries_and_hidden_keys_leave_no_nan_in_the_gradients():
    program = attention(masked, discards=True)
    feed = feed_for(program, 50, 300)
    feed["g"][:, 7], feed["mask"][:, 11] = 0, False
    wanted, _ = run_once(PLAIN, program, feed)
    feed["q"][:, 7] = feed["k"][..., 11] = np.nan
    for executor in (gd.Executor(), gd.Executor(ByFormula())):
        for actual, expected in zip(run_once(executor, program, feed)[0], wanted, strict=True):
            assert_close(actual, expected)


def positions(scores):
    rows, columns = (ops.iota(shape=(size,)) for size in scores.shape[-2:])
    return rows[:, None], columns[None]


@pytest.mark.parametrize(
    ("bias_of", "is_linear"),
    [
        (lambda i, j, row: layers.where(j - i <= 0, 0.0, -np.inf), True),
        (lambda i, j, row: layers.where((j <= i + 3) & (i - j < 9), 0.0, -1e9), True),
        (lambda i, j, row: abs(i - j).astype("float32") * -0.1, True),
        (
            lambda i, j, row: layers.where(ops.broadcast_to(row, shape=(i + j).shape), 0.0, -9.0),
            True,
        ),
        (lambda i, j, row: layers.where((j <= i) & row, 0.0, -9.0), False),
        (lambda i, j, row: layers.where(i + j < 20, 0.0, -9.0), False),
        (lambda i, j, row: layers.where(j <= 2 * i, 0.0, -9.0), False),
    ],
    ids=["causal", "window", "distance", "padding", "both", "antidiagonal", "steeper"],
)
def test_a_mask_that_repeats_takes_linear_memory(bias_of, is_linear):
    program = attention(
        lambda s, m, b: ops.masked_softmax(s + bias_of(*positions(s), m[0][None])), depth=4
    )
    executor = fenced()
    for lengths in [(1, 0), (1, 1), (5, 19), (70, 33)]:
        feed = feed_for(program, *lengths)
        assert_plain(executor, program, feed)
    buffers, sizes = executor.compile(program).executable.plan.buffers, Sizes({"n": 999, "m": 999})
    assert all(sizes[b.size] < 999**2 for b in buffers if b.kind == "temporary") == is_linear
