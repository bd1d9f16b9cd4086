"""A device that takes attention whole gives what the ordinary path does, in linear memory."""

import math
import re
import warnings

import numpy as np
import onnx
import pytest
from sweep import assert_close, run_once

import graphdrop as gd
from benchmarks.onnx_models import minilm, minilm_feed
from graphdrop import layers, ops
from graphdrop.base.errors import OutOfRangeError
from graphdrop.base.memory import HOST
from graphdrop.devices.interpreter import Interpreter
from graphdrop.ir.program import Run
from graphdrop.transforms.lowering import as_primitives
from graphdrop.transforms.runs import batch_runs

BOTH = ["attention", "attention_gradient"]


WHOLE, PLAIN = gd.Executor(), gd.Executor(jit=False)


def taken(program, fetches=None):
    lowered = WHOLE.lower(program, program.fetches(fetches))
    return [op.type for op in lowered.ops if not op.definition.is_primitive]


def feed_for(program, length=7):
    rng, feed = np.random.default_rng(0), {}
    for x in program.inputs:
        shape = [size if isinstance(size, int) else length for size in x.shape]
        values = rng.random(shape) < 0.6 if x.dtype == bool else rng.normal(size=shape)
        feed[x.name] = np.asarray(0.4 if x.name == "rate" else values, x.dtype)
    return feed


def assert_same(program, expected=BOTH, feed=None, precision=None):
    assert taken(program) == expected
    feed, results = feed or feed_for(program), []
    for executor in (WHOLE, PLAIN):
        program.draws = 3
        values, state = run_once(executor, program, feed)
        results.append([*values, *state.values()])
    for actual, wanted in zip(*results, strict=True):
        assert actual.dtype == wanted.dtype
        is_rounded = precision and actual.dtype.kind == "f"
        assert_close(actual.astype(precision) if is_rounded else actual, wanted)


def spelt_out(build, dtype="float32"):
    """The result of `build(q @ k.T, mask, bias) @ v`, and the gradients of q, k and v."""
    with gd.program_guard(gd.Program(seed=5)) as program:
        q, v = (gd.data(name, [2, "n", 4], dtype) for name in "qv")
        k, mask = gd.data("k", [1, 4, "n"], dtype), gd.data("mask", ["n", "n"], "bool")
        y = build(q @ k, mask, gd.data("bias", ["n"], dtype)) @ v
        program.outputs = [y, *gd.gradients(y * y, [q, k, v])]
    return program


def model(rate=0.25, dtype="float32", **options):
    with gd.program_guard(gd.Program(seed=3)) as program:
        x, padding = gd.data("x", [2, "n", 8], dtype), gd.data("padding", [2, "n"], "bool")
        y = layers.multi_head_attention(
            x, None, None, 2, rate, causal=True, key_padding_mask=padding, name="y", **options
        )
        program.outputs = loss = layers.mean(y * y)
        gd.optimizer.SGD(0.5).minimize(loss)
    return program


def or_zeros(weights):
    return layers.where(ops.isnan(weights), 0.0, weights)


@pytest.mark.parametrize(
    "build",
    [
        lambda s, m, b: layers.dropout(layers.softmax(s / 2 + b), 0.3, seed=9),
        lambda s, m, b: ops.dropout(layers.softmax(0.5 * s), gd.data("rate", []), offset=5),
        lambda s, m, b: layers.dropout(layers.softmax(s), 0.3, is_test=True),
        lambda s, m, b: layers.softmax(layers.where(m, -1.0, s + b)),
        lambda s, m, b: layers.softmax(layers.where(m, s, -1.0) + b),
        lambda s, m, b: or_zeros(layers.softmax(s + layers.where(m[0][:, None], 0.0, -math.inf))),
    ],
    ids=["frozen", "fed-rate", "test-mode", "filled", "filled-first", "is-nan"],
)
def test_results_gradients_and_masks_are_the_ordinary_ones(build):
    assert_same(spelt_out(build))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_layer_trains_and_predicts_alike(dtype):
    program = model(dtype=dtype, dropout_implementation="downgrade_in_infer")
    assert_same(program, precision=dtype)  # The weights are float32 either way.
    assert_same(gd.optimize_for_inference(program, ["y"]), ["attention"])
    assert taken(program.clone(keep_dropout=True)) == ["attention"]


def test_a_softmax_in_float32_within_float16():
    def build(scores, mask, bias):
        return or_zeros(layers.softmax((scores / 2.1 + bias).astype("float32")).astype(bias.dtype))

    # The ordinary path rounds after every op, so float32 on the same inputs is the reference.
    half, single = spelt_out(build, "float16"), spelt_out(build)
    assert taken(half) == BOTH
    feed = feed_for(half)
    for actual, wanted in zip(WHOLE.run(half, feed), PLAIN.run(single, feed), strict=True):
        assert actual.dtype == "float16"
        assert_close(actual, wanted)


def test_self_attention_on_one_value_sums_its_three_gradients():
    with gd.program_guard(gd.Program(seed=1)) as program:
        x = gd.data("x", [2, "n", 4])
        y = layers.softmax(layers.matmul(x, x, transpose_y=True)) @ x
        program.outputs = [*gd.gradients(y * x, x), *gd.gradients(y, x)]
    assert_same(program, [*BOTH, "attention_gradient"])


def test_a_discarded_row_of_nan_stays_out_of_the_gradients():
    with gd.program_guard(gd.Program()) as program:
        q, k, v = (gd.data(name, [1, "n", 4]) for name in "qkv")
        real = gd.data("real", ["n", 1], "bool")
        y = layers.softmax(ops.matmul(q, k, transpose_y=True) + layers.where(real, 0.0, -math.inf))
        program.outputs = gd.gradients(layers.where(real, y @ v, 0.0), [q, k, v])
    assert not feed_for(program)["real"].all()
    assert_same(program, BOTH)
    by_formula = Interpreter(as_primitives(WHOLE.lower(program, program.outputs)), HOST)
    feeds, sizes = WHOLE.compile(program).feeder.convert(list(feed_for(program).values()))
    found = by_formula(feeds, sizes, Run(program, 0))
    for actual, wanted in zip(found, PLAIN.run(program, feed_for(program)), strict=True):
        assert np.isfinite(actual).all()
        assert_close(actual, wanted)


def test_no_buffer_is_quadratic_and_the_steps_show_in_reports():
    program = model()

    def largest(executor):
        compiled = executor.compile(program)
        _, sizes = compiled.feeder.convert(compiled.feeder.arrange(feed_for(program, 500)))
        return max(sizes[buffer.size] for buffer in compiled.executable.plan.buffers)

    assert largest(WHOLE) == 2 * 500 * 8
    assert "attention_gradient [2,2,64,4]" in gd.explain(WHOLE, program)
    steps = gd.profile(WHOLE, program, feed_for(program), runs=1).steps
    assert [s.step.split()[0] for s in steps if s.step.startswith("attention")] == BOTH


def test_fit_and_monte_carlo_agree():
    feed, results = feed_for(model()), []
    for executor in (WHOLE, PLAIN):
        program = model()
        gd.fit(executor, program, [feed], epochs=2, progress=False)
        samples = gd.mc_predict(executor, program, feed, "y", 3).samples
        results.append([samples, *program.state.values()])
    for actual, wanted in zip(*results, strict=True):
        assert_close(actual, wanted)


@pytest.mark.parametrize(
    ("build", "is_whole"),
    [
        (lambda s, m, b: layers.dropout(layers.softmax(s), 0.3), True),
        (
            lambda s, m, b: layers.dropout(layers.softmax(s + layers.dropout(b, 0.5)), 0.3, seed=2),
            True,
        ),
        (
            lambda s, m, b: ops.dropout(layers.softmax(s), layers.dropout(b[0] * 0 + 0.4, 0.5)),
            False,
        ),
    ],
    ids=["only-the-mask-varies", "only-the-bias-varies", "the-rate-varies"],
)
def test_monte_carlo_takes_it_whole_for_all_its_runs(build, is_whole):
    program = spelt_out(build)
    clone = program.clone(keep_dropout=True)
    for fetch in (program.outputs[0].name, program.outputs[2].name):
        batched = batch_runs(WHOLE.lower(clone, [clone.var(fetch)]))
        assert any(op.definition is ops.attention for op in batched.varying.ops) == is_whole
        samples = gd.mc_predict(WHOLE, program, feed_for(program), fetch, 3).samples
        for clone.draws, sample in enumerate(samples):
            assert_close(sample, *PLAIN.run(clone, feed_for(program), [fetch]))


def test_a_failed_check_behind_a_whole_op_is_explained():
    program = spelt_out(lambda s, m, b: layers.softmax(s))
    checked = ops.check_range(program.outputs[0], low=8, high=9, what="context")
    assert taken(program, [checked]) == ["attention"]
    with pytest.raises(OutOfRangeError, match=r"context .* at \[0, 0, 0\]"):
        WHOLE.run(program, feed_for(program), [checked])


@pytest.mark.parametrize(
    ("also", "reason"),
    [
        (lambda w, y, q, b: w, "is fetched"),
        (lambda w, y, q, b: layers.mean(w), "is also read by the mean"),
        (lambda w, y, q, b: gd.gradients(y, b)[0], "is fetched"),
        (lambda w, y, q, b: gd.gradients([y, w], q)[0], "another gradient joins"),
        (lambda w, y, q, b: gd.gradients(w, q)[0], "is fetched"),
        (lambda w, y, q, b: gd.gradients(gd.gradients(y, q)[0] ** 2, q)[0], "is also read|joins"),
    ],
    ids=["fetched", "read", "bias-trains", "two-losses", "loss-on-weights", "second-order"],
)
def test_it_declines_and_says_why(also, reason):
    with gd.program_guard(gd.Program()) as program:
        q, k, v = (gd.data(name, [2, 4, 4]) for name in "qkv")
        bias = gd.data("bias", [4])
        weights = layers.softmax(q @ k + bias)
        y = weights @ v
        program.outputs = [y, also(weights, y, q, bias)]
    assert (taken(program), taken(program, [y])) == ([], ["attention"])
    *_, last = gd.explain(WHOLE, program).splitlines()
    assert re.match(f"not taken whole: the attention at .*({reason})", last)


@pytest.mark.parametrize(
    "build",
    [
        lambda s, m, b: layers.softmax(s, axis=1),
        lambda s, m, b: layers.softmax(b * s),
        lambda s, m, b: layers.softmax(s + s),
        lambda s, m, b: layers.where(m, 0.0, layers.softmax(s)),
        lambda s, m, b: layers.softmax(s + layers.tanh(s)),
        lambda s, m, b: layers.softmax(s + gd.data("more", [3, 1, 1, 1])),
        lambda s, m, b: layers.softmax(ops.stop_gradient(s)),
        lambda s, m, b: layers.dropout(layers.softmax(s), 0.5, axis=0),
    ],
)
def test_what_only_looks_like_attention_is_left(build):
    assert taken(spelt_out(build)) == []


def test_a_run_that_needs_no_values_is_left():
    program = spelt_out(lambda s, m, b: layers.softmax(s))
    assert taken(program, gd.gradients(program.outputs[0], program.var("v"))) == []


@pytest.mark.parametrize(("mask", "causal"), [("bool", 1), ("float", 0)])
def test_the_onnx_operator(tmp_path, mask, causal):
    stack = "float[2,2,5,4]"
    text = f"""<ir_version: 10, opset_import: ["": 23]>
        g ({stack} q, {stack} k, {stack} v, {mask}[5,5] m) => ({stack} y)
        {{ y = Attention<is_causal={causal}>(q, k, v, m) }}"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    program = gd.onnx.load(tmp_path / "model.onnx")
    program.outputs = ["y", *gd.gradients(program.var("y") ** 2, program.fetches(["q", "k", "v"]))]
    feed = feed_for(program)
    feed["m"][1] = False if mask == "bool" else -np.inf
    assert_same(program, feed=feed)
    assert taken(gd.optimize_for_inference(program, ["y"])) == ["attention"]


@pytest.mark.slow
def test_minilm_has_six():
    program, feed = gd.onnx.load(minilm()), minilm_feed(2, 9)
    for each in (program, gd.optimize_for_inference(program)):
        assert_same(each, ["attention"] * 6, feed)


@pytest.mark.peers
@pytest.mark.parametrize("options", [{"dynamo": False}, {}, {"opset_version": 23}], ids=str)
def test_pytorch_exports_are_found(tmp_path, options):
    import torch
    from torch.nn import functional

    class Four(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.heads = torch.nn.MultiheadAttention(4, 2, 0.2, batch_first=True)

        def forward(self, x, mask):
            x = self.heads(x, x, x, key_padding_mask=~mask[0, 0, :2])[0][None]
            x = functional.scaled_dot_product_attention(x, x, x, mask)
            x = functional.scaled_dot_product_attention(x, x, x, is_causal=True)
            scores = (x @ x.transpose(-1, -2) / 2).masked_fill(mask, -1e9)
            return functional.dropout(scores.softmax(-1), 0.2, self.training) @ x

    torch.manual_seed(0)
    inputs = torch.randn(2, 7, 4), torch.ones(1, 1, 7, 7, dtype=torch.bool)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(Four(), inputs, tmp_path / "model.onnx", verbose=False, **options)
    program = gd.onnx.load(tmp_path / "model.onnx")
    program.outputs = [*program.outputs, *gd.gradients(program.outputs[0] ** 2, program.inputs[0])]
    assert_same(program, ["attention"] * 4 + ["attention_gradient"] * 4)
