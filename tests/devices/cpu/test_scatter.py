"""The CPU's own kernel for scattering single elements, between fences."""

import numpy as np
import pytest
from fences import FencedCpu, FencedMemory
from samples.indexed import scattered_elements
from targets import each_target
from test_matmul import whole_numbers

import graphdrop as gd
from graphdrop import ops
from graphdrop.base.errors import OutOfRangeError
from graphdrop.compiler.steps import Opaque
from graphdrop.devices.cpu.target import host_target

# The shape of x, the axis, and the number of updates to a line.
CASES = [((37,), 0, 20), ((3, 70), 1, 2), ((9, 131), 0, 9), ((2, 40, 3, 5), 1, 4), ((4, 3), 1, 0)]


def scattering(rank, axis, reduction, dtype="float32", target=None, at_end=True, turns=False):
    with gd.program_guard(gd.Program()) as program:
        x, index, updates = (
            gd.data(name, [None] * rank, kind)
            for name, kind in (("x", dtype), ("index", "int32"), ("updates", dtype))
        )
        x = ops.transpose(x, perm=range(rank)[::-1]) if turns else x
        ops.scatter(x, index, updates, axis=axis, reduction=reduction)
    device = FencedCpu(target or host_target(), 2, FencedMemory(at_end))
    compiled = gd.Executor(device).compile(program)
    assert any(isinstance(step, Opaque) for step in compiled.executable.plan.steps)
    return compiled


def check(reduction, dtype, target=None, at_end=True):
    rng = np.random.default_rng(0)
    for shape, axis, count in CASES:
        x, length = whole_numbers(shape).astype(dtype), shape[axis]
        index = rng.random(shape).argsort(axis).take(range(count), axis)
        index = index if reduction == "none" else rng.integers(0, length // 2, index.shape)
        index -= length * rng.integers(0, 2, index.shape)
        updates = whole_numbers(index.shape, seed=1).astype(dtype)
        expected = scattered_elements(x, index, updates, axis, reduction)
        for turns in (False, True):
            run = scattering(len(shape), axis, reduction, dtype, target, at_end, turns)
            np.testing.assert_array_equal(run(x.T if turns else x, index, updates)[0], expected)


@pytest.mark.parametrize("reduction", ["none", "last", "add", "max"])
@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_against_one_element_at_a_time(reduction, dtype):
    check(reduction, dtype)


@each_target
def test_sums_on_every_processor(target):
    check("add", "float32", target, at_end=False)


@pytest.mark.parametrize("length", [3, 1 << 22])
def test_many_updates_to_one_place_cost_no_accuracy(length):
    count = 300_000
    (y,) = scattering(1, 0, "add")(np.ones(length), np.full(count, 2), np.full(count, 0.1))
    np.testing.assert_allclose(y[:3], [1, 1, 30_001], rtol=2e-7)


@pytest.mark.parametrize("reduction", ["none", "last", "add"])
@pytest.mark.parametrize("culprit", [70, -71, 2**31 - 1])
def test_an_index_out_of_range_fails_the_run(reduction, culprit):
    index = np.zeros((300, 1), int)
    index[-1] = culprit
    with pytest.raises(OutOfRangeError, match=rf"index {culprit} at \[299, 0\]"):
        scattering(2, 1, reduction)(np.ones((300, 70)), index, np.ones(index.shape))


def test_a_second_update_is_noticed_in_any_column_even_if_it_is_the_same():
    index = np.arange(3)[:, None].repeat(100, 1)
    index[2, 99] = -5
    with pytest.raises(OutOfRangeError, match=r"updates to one place 2 at \[0, 99\]"):
        scattering(2, 0, "none")(np.ones((5, 100)), index, np.ones(index.shape))
