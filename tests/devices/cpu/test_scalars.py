"""Casts, extremes, sums and booleans on whole vectors, against NumPy."""

import numpy as np
import pytest
from fences import FencedCpu, FencedMemory
from targets import each_target

import graphdrop as gd
from graphdrop import ops


def run(program, target, *feeds):
    return gd.Executor(FencedCpu(target, 2, FencedMemory(True))).compile(program)(*feeds)


@each_target
@pytest.mark.parametrize("source", ["float32", "float64"])
def test_a_cast_to_integers_saturates(program, target, source):
    edges = np.array([2**31, 2**63, 2.9, 0.5, 1e30], source)
    sizes = [*edges, *np.nextafter(edges, 0), *np.nextafter(edges, np.inf), np.inf]
    values = np.array([*sizes, *(-size for size in sizes), np.nan], source)
    x = gd.data("x", [None], source)
    program.outputs = [x.astype("int32"), x.astype("int64")]
    for found in run(program, target, values):
        limits = np.iinfo(found.dtype)
        whole = map(int, np.nan_to_num(values))
        assert found.tolist() == [min(max(each, limits.min), limits.max) for each in whole]


@each_target
def test_an_extreme_keeps_a_nan_from_any_position(program, target):
    x = gd.data("x", [None, None])
    program.outputs = [f(x, dim=axis) for f in (ops.reduce_max, ops.reduce_min) for axis in (0, 1)]
    values = np.random.default_rng(0).standard_normal((150, 150), "float32")
    values[np.diag_indices(140)] = np.nan
    values[141, :], values[:, 142], values[143, 143] = -np.inf, -np.inf, np.inf
    expected = [f(values, axis) for f in (np.max, np.min) for axis in (0, 1)]
    np.testing.assert_array_equal(run(program, target, values), expected)


@each_target
def test_many_booleans(program, target):
    a, b = (gd.data(name, ["n"], "bool") for name in "ab")
    program.outputs = [a & ~b, a ^ b]
    left, right = np.random.default_rng(0).random((2, 20_001)) < 0.5
    np.testing.assert_array_equal(run(program, target, left, right), [left & ~right, left ^ right])


@each_target
def test_sums_down_the_columns_take_every_row_once(program, target):
    x = gd.data("x", [None, 37])
    program.outputs = [ops.reduce_sum(x, dim=0), ops.cumsum(x, axis=0)]
    compiled = gd.Executor(FencedCpu(target, 2, FencedMemory(True))).compile(program)
    for rows in (0, 3, 4, 7, 118):
        values = np.random.default_rng(0).integers(-9, 9, (rows, 37))
        np.testing.assert_equal(compiled(values), [values.sum(0), values.cumsum(0)])
