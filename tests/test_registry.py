"""Sweeps every registered op through inference, both executors, autodiff, text and ONNX."""

import numpy as np
import pytest
from samples import all_samples
from samples.sample import widened
from support import OLDER_TARGETS, onnx_runner, op_types

import graphdrop as gd
from graphdrop.compiler.lowering import lower
from graphdrop.devices.cpu.device import Cpu
from graphdrop.ir.op import REGISTRY
from graphdrop.ir.sizes import Sizes

SAMPLES = all_samples()
# Relative to the largest expected value: a few roundings in each format.
TOLERANCE = {"float16": 2e-3, "float32": 3e-6, "float64": 1e-13}

each_sample = pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.id)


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


def assert_matches_formula(executor, sample, dtype):
    program = sample.program(dtype)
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


def test_every_op_has_a_sample():
    own = {
        name: op for name, op in REGISTRY.items() if op.function.__module__.startswith("graphdrop")
    }
    # An internal op cannot stand alone, so it is enough that a sample's lowering has it.
    lowered = {op.type for s in SAMPLES for p in [s.program()] for op in lower(p, p.outputs).ops}
    covered = {sample.op for sample in SAMPLES} | {n for n in lowered if own[n].is_internal}
    assert own.keys() - covered == set()


@each_sample
@pytest.mark.parametrize("dtype", TOLERANCE)
def test_values_and_types_match_the_formula(sample, dtype, exe):
    assert sample.op in op_types(sample.program())
    assert_matches_formula(exe, sample, dtype)


@each_sample
@pytest.mark.parametrize("target", OLDER_TARGETS, ids=lambda target: target.cpu)
def test_code_for_older_processors_matches_the_formula(sample, target):
    assert_matches_formula(gd.Executor(Cpu(target, threads=1)), sample, "float32")


@each_sample
def test_compiled_gradients_match_node_by_node(sample):
    program = with_gradients(sample, "float32")
    for feed in sample.feeds("float32"):
        compiled, _ = run_once(gd.Executor(), program, feed)
        reference, _ = run_once(gd.Executor(jit=False), program, feed)
        for actual, expected in zip(compiled, reference, strict=True):
            assert_close(actual, expected)


@each_sample
def test_gradients_match_finite_differences(sample):
    """Along a random direction: the slope, and then the slope of the gradient itself."""
    program = with_gradients(sample, "float64")
    output, *slopes = program.outputs
    names = [x.name for x in program.inputs if x.dtype.kind == "f"]
    if not slopes:
        assert not names or output.dtype.kind != "f"
        return
    executor, rng = gd.Executor(jit=False), np.random.default_rng(0)
    loss = gd.layers.reduce_sum(gd.layers.tanh(output * 0.3 + 0.2))
    energy = sum(gd.layers.reduce_sum(slope * slope) for slope in slopes)
    orders = [(loss, slopes), (energy, gd.gradients(energy, program.fetches(names)))]
    for feed in sample.feeds("float64"):
        if sample.gradient:
            actual, _ = run_once(executor, program, feed, slopes)
            for gradient, expected in zip(actual, sample.gradient(*feed.values()), strict=True):
                assert_close(gradient, expected)
            continue
        for scalar, gradients in orders:
            direction = {name: rng.standard_normal(feed[name].shape) for name in names}
            ahead, behind = (
                run_once(
                    executor,
                    program,
                    feed | {n: feed[n] + h * d for n, d in direction.items()},
                    [scalar],
                )[0][0]
                for h in (1e-6, -1e-6)
            )
            values, _ = run_once(executor, program, feed, gradients)
            assert [g.shape for g in values] == [feed[name].shape for name in names]
            slope = sum((g * direction[n]).sum() for n, g in zip(names, values, strict=True))
            noise = 1e-8 * (1 + abs(ahead))
            np.testing.assert_allclose(slope, (ahead - behind) / 2e-6, rtol=1e-5, atol=noise)


@each_sample
def test_text_round_trip(sample):
    program = with_gradients(sample, "float32")
    parsed = gd.parse(str(program))
    gd.verify(parsed)
    assert str(parsed) == str(program)
    parsed.state.update(program.state)
    *_, feed = sample.feeds()
    executor = gd.Executor(jit=False)
    np.testing.assert_equal(run_once(executor, parsed, feed), run_once(executor, program, feed))


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("sample", [s for s in SAMPLES if s.inputs], ids=lambda sample: sample.id)
def test_onnx_runtime_agrees(sample, dtype, tmp_path):
    program = with_gradients(sample, dtype) if dtype == "float32" else sample.program(dtype)
    program = program.clone(for_test=True) if sample.is_random else program
    run_exported = onnx_runner(program, tmp_path / "model.onnx")
    for feed in sample.feeds(dtype):
        expected, _ = run_once(gd.Executor(jit=False), program, feed)
        for actual, value in zip(run_exported(feed), expected, strict=True):
            assert actual.dtype == value.dtype
            assert_close(actual, value)
