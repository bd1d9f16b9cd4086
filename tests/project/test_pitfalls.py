"""Faults that other frameworks have had, in cases that cross several features."""

import inspect

import numpy as np
import onnxruntime
import pytest
from samples import all_samples
from support import DOWNGRADE, UPSCALE, assert_same_state, batch, onnx_runner, op_types
from sweep import with_gradients

import graphdrop as gd
from graphdrop import layers, passes
from graphdrop.ir.registry import REGISTRY

ONES = {"x": np.ones(1000, "float32")}
NODES = gd.Executor(jit=False)

# At p = 0.3. A rate of 0.5 would hide a mix-up of p and 1 - p.
each_factor = pytest.mark.parametrize(
    ("implementation", "factor"), [(DOWNGRADE, 0.7), (UPSCALE, 1)]
)


def dropped(rate, implementation=DOWNGRADE, dtype="float32"):
    return layers.dropout(gd.data("x", [None], dtype), rate, dropout_implementation=implementation)


def test_a_loaded_programs_test_clone_never_drops_and_the_program_still_does(
    exe, program, tmp_path
):
    dropped(0.5, UPSCALE)
    gd.save(program, tmp_path / "model")
    loaded = gd.load(tmp_path / "model")
    test = loaded.clone(for_test=True)
    np.testing.assert_array_equal([exe.run(test, ONES) for _ in range(2)], 1)
    assert set(exe.run(loaded, ONES)[0]) == set(exe.run(program, ONES)[0]) == {0, 2}


def test_every_op_with_a_mode_is_switched_by_a_test_clone():
    def has_mode(op):
        return "is_test" in inspect.signature(op.function).parameters

    ours = (op for op in REGISTRY.values() if op.function.__module__.startswith("graphdrop"))
    with_mode = {op.name for op in ours if has_mode(op) and not op.is_internal}
    samples = [sample for sample in all_samples() if sample.op in with_mode]
    # by_mode, which the data-parallel pass makes, is tested with that pass, and opaque_dropout,
    # which never runs, with ONNX files.
    assert {sample.op for sample in samples} | {"by_mode", "opaque_dropout"} == with_mode
    for sample in samples:
        *_, feed = sample.feeds()
        assert_test_clone_ignores_the_seed(with_gradients(sample, "float32"), feed)


def test_a_dropout_that_a_pass_made_is_switched_by_a_test_clone(program):
    layers.tanh(layers.relu(gd.data("x", [None])))
    noisy = passes.insert_dropout(program, "relu", 0.5)
    assert (NODES.run(noisy, ONES)[0] == 0).any()
    assert_test_clone_ignores_the_seed(noisy, ONES)


def assert_test_clone_ignores_the_seed(program, feed):
    test, results = program.clone(for_test=True), []
    assert not [op for op in test.ops if op.is_test is False or op.is_random]
    for test.seed in (1, 2):
        results.append(NODES.run(test, feed))
    np.testing.assert_equal(*results)


def test_evaluation_moves_no_weight_moment_or_running_statistic(exe, program):
    h = layers.batch_norm(layers.fc(gd.data("x", [None, 20]), 8), name="norm")
    logits = layers.fc(layers.dropout(h, 0.5), 5)
    loss = layers.mean(layers.softmax_with_cross_entropy(logits, gd.data("y", [None], "int64")))
    early = program.clone(for_test=True)
    gd.optimizer.Adam().minimize(loss)
    exe.run(program, batch())
    assert program.state["norm.mean"].any()
    late, before = program.clone(for_test=True), program.state.snapshot()
    for feed in (batch(seed=seed) for seed in range(10)):
        np.testing.assert_equal(exe.run(late, feed), exe.run(early, feed))
    assert_same_state(program.state.snapshot(), before)


def test_wanted_randomness_survives_onnx_runtimes_defaults_and_our_passes(program, tmp_path):
    layers.relu(dropped(0.5, UPSCALE))
    gd.onnx.save(gd.optimize_for_inference(program, keep_dropout=True), tmp_path / "live.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "live.onnx")
    again = gd.optimize_for_inference(gd.onnx.load(tmp_path / "live.onnx"), keep_dropout=True)
    for run in (lambda: session.run(None, ONES), lambda: NODES.run(again, ONES)):
        assert len({run()[0].tobytes() for _ in range(20)}) == 20


@each_factor
def test_the_scale_survives_every_conversion(exe, program, tmp_path, implementation, factor):
    dropped(0.3, implementation)
    for deployed in (program.clone(for_test=True), gd.optimize_for_inference(program)):
        results = [exe.run(deployed, ONES), onnx_runner(deployed, tmp_path / "model.onnx")(ONES)]
        results.append(exe.run(gd.onnx.load(tmp_path / "model.onnx"), ONES))
        np.testing.assert_array_equal(results, np.float32(factor))


def test_the_default_implementation_is_stored_and_printed(program, tmp_path):
    layers.dropout(gd.data("x", [None]), 0.5)
    gd.save(program, tmp_path / "model")
    stated = 'dropout_implementation="downgrade_in_infer"'
    assert b"downgrade_in_infer" in (tmp_path / "model").read_bytes()
    assert stated in str(gd.load(tmp_path / "model"))


def test_two_dropouts_of_one_value_stay_two_through_onnx(program, tmp_path):
    x = gd.data("x", [None])
    layers.dropout(x, 0.5), layers.dropout(x, 0.5)
    merged = passes.merge_duplicates(program)
    run_exported = onnx_runner(merged, tmp_path / "model.onnx")
    imported = passes.merge_duplicates(gd.onnx.load(tmp_path / "model.onnx"))
    assert op_types(merged).count("dropout") == op_types(imported).count("dropout") == 2
    feed = {"x": np.ones(10_000, "float32")}
    for first, second in (NODES.run(merged, feed), run_exported(feed), NODES.run(imported, feed)):
        assert np.mean(first == second) == pytest.approx(0.5, abs=0.03)


def test_a_cached_plan_draws_what_a_new_one_would(exe, program):
    dropped(0.5)
    masks = [exe.run(program, ONES)[0] for _ in range(10)]
    assert len(np.unique(masks, axis=0)) == 10
    for step, mask in enumerate(masks):
        unplanned = gd.parse(str(program))
        unplanned.state.iteration = step
        np.testing.assert_array_equal(exe.run(unplanned, ONES)[0], mask)


def test_masks_do_not_depend_on_how_threads_cut_the_work(program):
    """Sizes of 2^k and 3·2^k, with their neighbours, fall on both sides of every threshold."""
    dropped(0.3)
    (longest,) = NODES.run(program, {"x": np.ones(2**19 + 1, "float32")})
    middles = [multiple << power for power in range(2, 18) for multiple in (3, 4)]
    for executor in (gd.Executor(threads=count) for count in (1, 2, 8)):
        for size in (middle + step for middle in middles for step in (-1, 0, 1)):
            program.state.iteration = 0
            (y,) = executor.run(program, {"x": np.ones(size, "float32")})
            assert np.array_equal(y, longest[:size]), size


@pytest.mark.parametrize("implementation", [DOWNGRADE, UPSCALE])
def test_the_gradient_has_the_forward_mask_before_and_after_passes(exe, program, implementation):
    y = dropped(0.3, implementation)
    program.outputs = [y, *gd.gradients(layers.reduce_sum(y), program.inputs)]
    steps = [passes.simplify_dropout, passes.fold_constants, passes.merge_duplicates, passes.prune]
    live = gd.optimize_for_inference(program, keep_dropout=True)
    for each in (program, gd.Pipeline(steps)(program), live):
        value, gradient = exe.run(each, ONES)
        assert 0 < np.count_nonzero(value) < value.size
        np.testing.assert_array_equal(gradient, value)


@each_factor
def test_a_test_clones_gradient_is_the_same_after_the_rewrite(exe, program, implementation, factor):
    program.outputs = gd.gradients(dropped(0.3, implementation), program.inputs)
    test = program.clone(for_test=True)
    for each in (test, passes.simplify_dropout(test)):
        np.testing.assert_array_equal(exe.run(each, ONES), np.float32(factor))


@pytest.mark.parametrize("p", [0.0001, 0.9999])
def test_float16_stays_finite_at_extreme_rates(exe, program, p):
    dropped(p, UPSCALE, "float16")
    (y,) = exe.run(program, {"x": np.ones(200_000, "float16")})
    assert set(y) == {0, np.float16(1 / (1 - p))}


def test_layers_can_be_added_after_a_run(exe, program):
    h = layers.fc(gd.data("x", [None, 20]), 8)
    feed = {"x": batch()["x"]}
    (before,) = exe.run(program, feed)
    layers.fc(h, 3, name="head")
    (after,) = exe.run(program, feed)
    np.testing.assert_allclose(after, before @ program.state["head.w"], atol=1e-5)
