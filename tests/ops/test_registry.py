"""Sweeps every registered op through inference, both executors, autodiff, text and ONNX."""

import numpy as np
import pytest
from executors import ON_GPU
from samples import all_samples
from support import OLDER_TARGETS, onnx_runner, op_types
from sweep import (
    TOLERANCE,
    assert_close,
    assert_matches_formula,
    assert_matches_node_by_node,
    run_once,
    with_gradients,
)

import graphdrop as gd
from graphdrop.devices.cpu.device import Cpu
from graphdrop.ir.registry import REGISTRY
from graphdrop.transforms.lowering import lower

SAMPLES = all_samples()

each_sample = pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample.id)


def test_every_op_has_a_sample():
    own = {
        name: op
        for name, op in REGISTRY.items()
        if op.function.__module__.startswith("graphdrop")
        and op.function.__module__ != "graphdrop.distributed.collectives"  # They need a job.
        and op.function.__module__ != "graphdrop.ops.opaque"  # They never run.
    }
    # An internal op cannot stand alone, so it is enough that a sample's lowering has it.
    runs = (lower(p, p.outputs, whole=Cpu.takes_whole) for s in SAMPLES for p in [s.program()])
    lowered = {op.type for run in runs for op in run.ops}
    covered = {sample.op for sample in SAMPLES} | {n for n in lowered if own[n].is_internal}
    assert own.keys() - covered == set()


@each_sample
@pytest.mark.parametrize("dtype", TOLERANCE)
def test_values_and_types_match_the_formula(sample, dtype, exe):
    program = sample.program(dtype)
    assert sample.op in op_types(program)
    assert_matches_formula(exe, sample, program, dtype)


@each_sample
@pytest.mark.parametrize("target", OLDER_TARGETS, ids=lambda target: target.cpu)
def test_code_for_older_processors_matches_the_formula(sample, target):
    assert_matches_formula(gd.Executor(Cpu(target, threads=1)), sample, sample.program(), "float32")


@each_sample
@pytest.mark.parametrize("exe", ["jit", *ON_GPU], indirect=True)
def test_gradients_match_the_cpu_node_by_node(sample, exe):
    assert_matches_node_by_node(exe, with_gradients(sample, "float32"), sample.feeds())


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
    gradients = [*slopes, *gd.gradients(energy, program.fetches(names))]
    for feed in sample.feeds("float64"):
        if sample.gradient:
            actual, _ = run_once(executor, program, feed, slopes)
            for gradient, expected in zip(actual, sample.gradient(*feed.values()), strict=True):
                assert_close(gradient, expected)
            continue
        direction = {name: rng.standard_normal(feed[name].shape) for name in names}
        moved = (feed | {n: feed[n] + h * d for n, d in direction.items()} for h in (1e-6, -1e-6))
        aheads, behinds = (run_once(executor, program, each, [loss, energy])[0] for each in moved)
        values, _ = run_once(executor, program, feed, gradients)
        orders = values[: len(names)], values[len(names) :]
        for ahead, behind, order in zip(aheads, behinds, orders, strict=True):
            assert [g.shape for g in order] == [feed[name].shape for name in names]
            slope = sum((g * direction[n]).sum() for n, g in zip(names, order, strict=True))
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
