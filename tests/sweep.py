"""How a sample is run and judged, on any device."""

import numpy as np
from samples.sample import widened

import graphdrop as gd
from graphdrop.ir.sizes import Sizes

# Relative to the largest expected value: a few roundings in each format.
TOLERANCE = {"float16": 2e-3, "float32": 3e-6, "float64": 1e-13}


def assert_close(actual, expected):
    expected = np.asarray(expected)
    assert actual.shape == expected.shape
    if actual.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected, strict=True)
        return
    assert expected.dtype.kind == "f"
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=TOLERANCE[actual.dtype.name] * scale)


def run_once(executor, program, feed, fetch_list=None):
    """A run's results and the state after it. The state is then put back."""
    before = program.state.snapshot()
    results = executor.run(program, feed, fetch_list)
    after = dict(program.state)
    program.state.restore(before)
    return results, after


def assert_matches_formula(executor, sample, program, dtype):
    for feed in sample.feeds(dtype):
        (result,), state = run_once(executor, program, feed)
        with np.errstate(all="ignore"):
            assert_close(result, sample.formula(*widened(feed)))
        for name, expected in (sample.updates(*widened(feed)) if sample.updates else {}).items():
            assert_close(state[name], expected)
        fed = zip(program.inputs, feed.values(), strict=True)
        sizes = Sizes({str(s): n for x, a in fed for s, n in zip(x.shape, a.shape, strict=True)})
        (output,) = program.outputs
        assert (output.dtype, sizes.of(output.shape)) == (result.dtype, result.shape)


def with_gradients(sample, dtype):
    """The sample's program, whose outputs are its result and then the gradients of a loss."""
    program = sample.program(dtype)
    (output,) = program.outputs
    inputs = [x for x in program.inputs if x.dtype.kind == "f"]
    if inputs and output.dtype.kind == "f":
        loss = output if sample.gradient else gd.layers.tanh(output * 0.3 + 0.2)
        program.outputs = [output, *gd.gradients(loss, inputs)]
    return program


def assert_matches_node_by_node(executor, program, feeds):
    for feed in feeds:
        results, state = run_once(executor, program, feed)
        reference, expected_state = run_once(gd.Executor(jit=False), program, feed)
        for actual, expected in zip(results, reference, strict=True):
            assert actual.dtype == expected.dtype
            assert_close(actual, expected)
        for name, expected in expected_state.items():
            assert_close(state[name], expected)
