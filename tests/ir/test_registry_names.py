"""A user's op keeps its name, in programs and in files, when a built-in op comes to share it."""

import numpy as np
import pytest

import graphdrop as gd
from graphdrop import layers
from graphdrop.ir.registry import BUILT_IN, REGISTRY, RESERVED

X = np.array([[1, 2, 3]], "float32")


@pytest.fixture
def own_cumsum(monkeypatch):
    monkeypatch.setitem(REGISTRY, "cumsum", REGISTRY["cumsum"])

    @gd.op
    def cumsum(x):
        return x * 10

    return cumsum


def program_of(*functions):
    with gd.program_guard(gd.Program()) as program:
        x = gd.data("x", [1, 3])
        for function in functions:
            x = function(x)
    return program


def running_sum(x):
    return layers.cumsum(x, axis=1)


def test_every_reserved_name_is_an_op():
    assert BUILT_IN.keys() >= RESERVED


def test_a_file_remembers_whose_op_it_has(own_cumsum, exe, tmp_path):
    for function, expected in [(own_cumsum, [[10, 20, 30]]), (running_sum, [[1, 3, 6]])]:
        gd.save(program_of(function), tmp_path / "model")
        assert exe.run(gd.load(tmp_path / "model"), {"x": X})[0].tolist() == expected


def test_a_built_in_op_never_stands_in_for_a_users(own_cumsum, tmp_path):
    gd.save(program_of(own_cumsum), tmp_path / "model")
    REGISTRY["cumsum"] = BUILT_IN["cumsum"]
    with pytest.raises(gd.FormatError, match="'cumsum' is an op of your own"):
        gd.load(tmp_path / "model")


def test_a_file_cannot_hold_both(own_cumsum, tmp_path):
    with pytest.raises(ValueError, match="your op 'cumsum' and graphdrop's"):
        gd.save(program_of(own_cumsum, running_sum), tmp_path / "model")


def test_a_rule_tells_them_apart(own_cumsum):
    program, ours = program_of(own_cumsum, running_sum), gd.ops.cumsum
    for kind, left in [("cumsum", ours), (ours, own_cumsum), (layers.cumsum, own_cumsum)]:
        rewritten = gd.rule(kind)(lambda op: -op.inputs[0])(program)
        assert {op.definition for op in rewritten.ops} == {left, gd.ops.negative}
