"""On random programs, everything agrees with the untouched program run node by node."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, note, settings
from random_programs import WIDTH, programs
from support import onnx_runner

import graphdrop as gd
from graphdrop import passes
from graphdrop.passes.inference import SIMPLIFICATIONS
from graphdrop.testing import assert_graph, assert_pass, assert_same_outputs, made_up_feeds


def tolerance(program):
    """Absolute as well, since a random program may well compute x - x."""
    bound = 1e-4 if program.var("x").dtype == "float32" else 1e-10
    return {"rtol": bound, "atol": bound}


def each_pass_agrees(program):
    for graph_pass in SIMPLIFICATIONS.passes:
        assert_pass(graph_pass, program, changes=None, **tolerance(program))


def the_pipeline_agrees(program):
    for keep_dropout in (False, True):
        model = gd.optimize_for_inference(program, keep_dropout=keep_dropout)
        original = program.clone(for_test=True, keep_dropout=keep_dropout)
        survivors = [name for name in model.variables if name in original.variables]
        assert_same_outputs(original, model, fetch_list=survivors, **tolerance(program))
        assert [y.name for y in model.outputs] == [y.name for y in program.outputs]
        assert keep_dropout or not any(op.is_random for op in model.ops)


def compiled_code_agrees(program):
    # The made-up batches are too small to fill a tile or to be cut into chunks.
    tall = {"x": np.random.default_rng(0).normal(size=(131, WIDTH))}
    for feed in (None, tall):
        assert_same_outputs(program, program, feed, executor=gd.Executor(), **tolerance(program))


def files_agree(program):
    with tempfile.TemporaryDirectory() as folder:
        gd.save(program, saved := Path(folder, "model.safetensors"))
        loaded = gd.load(saved)
        assert_graph(loaded, str(program))
        assert_same_outputs(program, loaded, rtol=0, atol=0)
        if program.var("x").dtype != "float32":  # ONNX Runtime lacks many ops in float64.
            return
        test = program.clone(for_test=True)  # ONNX has no way to repeat a mask.
        run = onnx_runner(test, exported := Path(folder, "model.onnx"))
        for feed in made_up_feeds(test, test.outputs + test.inputs):  # A file keeps unread inputs.
            expected = gd.Executor(jit=False).run(test, feed)
            for actual, value in zip(run(feed), expected, strict=True):
                np.testing.assert_allclose(actual, value, **tolerance(program))
        assert_same_outputs(test, gd.onnx.load(exported), **tolerance(program))


QUICK = {each_pass_agrees: 12, the_pipeline_agrees: 40, compiled_code_agrees: 10, files_agree: 25}


@pytest.mark.filterwarnings("ignore:.*has its own seed")
@pytest.mark.parametrize("effort", [1, pytest.param(25, marks=pytest.mark.slow)])
@pytest.mark.parametrize("check", QUICK, ids=lambda check: check.__name__)
def test_random_programs(check, effort):
    @settings(
        max_examples=QUICK[check] * effort,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(programs())
    def holds(program):
        note(str(program))
        check(program)

    holds()


def test_every_pass_that_keeps_values_is_checked():
    exported = {value for value in vars(passes).values() if callable(value)}
    others = {passes.optimize_for_inference, passes.trace_inference, passes.insert_dropout}
    others.add(passes.set_dropout_rate)  # It changes what training computes.
    others.add(passes.inline_ops)  # Random programs have no op of a user's.
    assert exported - others == set(SIMPLIFICATIONS.passes)
