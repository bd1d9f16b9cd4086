"""The profile, and the printed plan and code."""

import inspect

import numpy as np
import pytest
from support import assert_same_state, batch, classifier

import graphdrop as gd
from graphdrop import layers


def test_each_step_maps_back_to_the_line_that_built_it(program):
    x = gd.data("x", [None, 300])
    line = inspect.currentframe().f_lineno
    product = layers.matmul(x, x, transpose_y=True)
    layers.softmax(product)
    found = gd.profile(gd.Executor(), program, {"x": np.ones((200, 300))}, runs=3)
    assert [(step.step, step.ops) for step in found.steps] == [
        ("matmul [200,300] @ [300,200]", ("matmul",)),
        ("kernel [200,200*]", ("softmax",)),
    ]
    assert found.by_line() == {
        f"{__file__}:{line + 1 + i}": step.seconds for i, step in enumerate(found.steps)
    }
    assert min(found.by_line().values()) > 0
    assert f"softmax at test_profiling.py:{line + 2}" in str(found)


def test_profiling_a_training_step_changes_nothing():
    program = classifier(gd.optimizer.Adam())
    before = program.state.snapshot()
    found = gd.profile(gd.Executor(), program, batch(), ["loss"])
    assert {"fc", "fc'", "adam"} <= {name for step in found.steps for name in step.ops}
    assert_same_state(program.state.snapshot(), before)


def test_the_plan_and_its_code_print(program):
    layers.exp(gd.data("x", [None]) * 2)
    feed = {"x": [1, 2, 3]}
    assert gd.explain(gd.Executor(), program, feed).splitlines() == [
        "0: kernel [3] for fill_constant, multiply, exp",
        "    v0: float32 = load(%x[1*i0])",
        "    v1: float32 = 2.0",
        "    v2: float32 = multiply(v0, v1)",
        "    v3: float32 = exp(v2)",
        "    store(result1[1*i0], v3)",
    ]
    assert gd.explain(gd.Executor(), program).startswith("0: kernel [64] ")
    assert "define void @entry" in gd.explain(gd.Executor(), program, feed, code=True)
    with pytest.raises(ValueError, match="jit=False has no kernels"):
        gd.explain(gd.Executor(jit=False), program, feed)
