"""The passes that move scales and batch norms into the weights of convolutions and the like."""

from functools import partial

import numpy as np
import pytest
from support import DOWNGRADE, onnx_runner, op_types

import graphdrop as gd
from graphdrop import layers, passes
from graphdrop.layers import batch_norm, fc, flatten, relu, tanh
from graphdrop.testing import assert_pass, op_counts

conv = partial(layers.conv2d, num_filters=4, filter_size=3, padding=1)
up = partial(layers.conv2d_transpose, num_filters=6, filter_size=3, stride=2)
shrink = partial(layers.scale, scale=0.7)


def trained(build, dtype="float32"):
    """A test program on images, none of whose weights or statistics is 0 or 1."""
    with gd.program_guard(gd.Program(seed=1, is_test=True)) as program:
        program.outputs = build(gd.data("x", [None, 4, 4, 4], dtype))
    rng = np.random.default_rng(0)
    for name, value in program.state.items():
        low, high = (0.5, 2) if name.endswith("variance") else (-0.7, 0.7)
        program.state[name] = rng.uniform(low, high, value.shape).astype(value.dtype)
    return program


def chain(*steps):
    def build(x):
        for step in steps:
            x = step(x)
        return x

    return build


def read_twice(first, second):
    return lambda x: [h := first(x), second(h)]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([conv, batch_norm, relu], ["conv2d", "relu"]),
        ([partial(conv, groups=2, bias_attr=False), batch_norm, batch_norm], ["conv2d"]),
        ([partial(conv, data_format="NHWC"), partial(batch_norm, data_layout="NHWC")], ["conv2d"]),
        ([up, batch_norm], ["conv2d_transpose"]),
        ([partial(up, groups=2, bias_attr=False), batch_norm], ["conv2d_transpose"]),
        ([partial(fc, size=3), partial(batch_norm, epsilon=0.5)], ["fc"]),
        ([lambda x: fc(x, 3, 2), partial(batch_norm, data_layout="NHWC")], ["fc"]),
    ],
)
def test_fold_batch_norm(steps, expected, dtype):
    after = assert_pass(passes.fold_batch_norm, trained(chain(*steps), dtype))
    assert op_types(after) == expected
    assert set(after.state) == {weight.name for weight in after.parameters()}


@pytest.mark.parametrize(
    "build",
    [
        batch_norm,
        chain(conv, relu, batch_norm),
        read_twice(conv, batch_norm),
        chain(conv, partial(batch_norm, data_layout="NHWC")),
        chain(lambda x: fc(x, 4, 2), batch_norm),
        lambda x: batch_norm(gd.ops.conv2d(x, gd.data("w", [2, 4, 1, 1]))),
        chain(*[partial(conv, param_attr="tied"), batch_norm] * 2),
    ],
    ids=["first", "relu", "read-twice", "conv-other-axis", "fc-other-axis", "fed-weight", "tied"],
)
def test_fold_batch_norm_leaves_alone(build):
    assert_pass(passes.fold_batch_norm, trained(build), changes=False)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_neither_pass_folds_what_training_changes(is_frozen, program):
    h = conv(layers.scale(gd.data("x", [None, 4, 4, 4]), 0.7))
    loss = layers.mean(tanh(shrink(batch_norm(h, is_test=is_frozen))))
    gd.optimizer.SGD(0.1).minimize(loss)
    assert_pass(passes.fold_batch_norm, program, changes=False)
    assert_pass(passes.fold_scale, program, changes=False)


def test_batch_statistics_are_not_folded_even_with_no_optimizer(program):
    shrink(batch_norm(conv(gd.data("x", [None, 4, 4, 4]))))
    assert_pass(passes.fold_batch_norm, program, changes=False)
    assert_pass(passes.fold_scale, program, changes=False)


def test_a_weight_that_would_overflow_is_not_folded():
    program = trained(chain(conv, partial(batch_norm, epsilon=0, name="norm")), "float16")
    program.state["norm.variance"] = [1e-12, 1, 1, 1]
    assert op_types(passes.fold_batch_norm(program)) == ["conv2d", "batch_norm"]


def pool(pool_type, **options):
    return partial(layers.pool2d, pool_size=3, pool_type=pool_type, pool_padding=1, **options)


def pad(value):
    return partial(layers.pad, paddings=[0, 0, 0, 0, 1, 1, 1, 1], pad_value=value)


@pytest.mark.parametrize(
    "steps",
    [
        [shrink, conv],
        [shrink, pool("max"), relu, pool("avg"), flatten, partial(fc, size=3)],
        [shrink, pad(0), layers.leaky_relu, conv],
        [tanh, shrink, batch_norm],
        [conv, relu, pool("max", global_pooling=True), shrink],
        [batch_norm, relu, shrink, tanh],
        [layers.layer_norm, shrink, tanh],
        [partial(layers.scale, scale=3), relu, shrink, conv],
        [partial(layers.scale, scale=-3), shrink, conv],
        [conv, partial(layers.scale, scale=-3), relu, shrink, partial(layers.scale, scale=2)],
        [partial(layers.scale, scale=0), pool("max"), conv],
    ],
)
def test_fold_scale_reaches_the_weights(steps):
    assert "scale" not in op_types(assert_pass(passes.fold_scale, trained(chain(*steps))))


@pytest.mark.parametrize(
    "build",
    [
        chain(shrink, pad(1), conv),
        chain(shrink, layers.relu6, conv),
        chain(partial(layers.scale, scale=-1), pool("max"), conv),
        chain(partial(layers.scale, scale=0), batch_norm),
        chain(shrink, layers.layer_norm),
        chain(partial(layers.layer_norm, scale=False, shift=False), shrink),
        read_twice(chain(conv, relu), shrink),
        read_twice(chain(shrink, relu), conv),
    ],
)
def test_fold_scale_leaves_alone(build):
    assert_pass(passes.fold_scale, trained(build), changes=False)


@pytest.mark.parametrize("is_forward", [False, True])
def test_a_long_chain_of_scales_is_folded_at_once(is_forward):
    links = [partial(layers.scale, scale=0.999), relu] * 300
    program = trained(chain(*links, conv) if is_forward else chain(conv, *links))
    after = assert_pass(passes.fold_scale, program)
    assert op_counts(after) == {"relu": 300, "conv2d": 1}
    assert sum(name.count("scaled") for name in after.state) == (1 if is_forward else 2)


def cnn():
    drop = partial(layers.dropout, dropout_prob=0.3)
    h = batch_norm(conv(drop(gd.data("x", [None, 3, None, None]))), "relu")
    h = batch_norm(drop(conv(drop(h), groups=2)), "relu") + drop(batch_norm(conv(h), "relu"))
    h = layers.pool2d(drop(h), 2, pool_stride=2)
    return drop(fc(layers.pool2d(h, pool_type="avg", global_pooling=True), 5, act="relu"))


def transformer():
    ids = gd.data("x", [None, None], "int64")
    h = layers.layer_norm(layers.embedding(ids, [9, 8]), begin_norm_axis=-1)
    h = layers.dropout(h, 0.3)
    seen = layers.multi_head_attention(
        h, h, h, 2, 0.3, causal=True, key_padding_mask=ids == 0, dropout_implementation=DOWNGRADE
    )
    return fc(h + layers.dropout(seen, 0.3), 5, 2)


@pytest.mark.parametrize(
    ("build", "draw"),
    [
        (cnn, lambda rng, size: rng.standard_normal((size, 3, size, 5), "float32")),
        (transformer, lambda rng, size: rng.integers(0, 9, (size, size + 1))),
    ],
)
def test_a_trained_model_ends_with_no_scale_or_batch_norm(build, draw, program, tmp_path):
    y, exe, rng = build(), gd.Executor(jit=False), np.random.default_rng(0)
    gd.optimizer.Adam(0.02).minimize(layers.mean(layers.square(y - 1)))
    for _ in range(5):
        exe.run(program, {"x": draw(rng, 4)})
    model = gd.optimize_for_inference(program, [y])
    assert not {"dropout", "scale", "batch_norm"} & set(op_types(model))
    gd.save(model, tmp_path / "model.safetensors")
    loaded = gd.load(tmp_path / "model.safetensors")
    run_exported = onnx_runner(model, tmp_path / "model.onnx")
    for feed in ({"x": draw(rng, size)} for size in (2, 7)):
        expected = exe.run(program.clone(for_test=True), feed, [y])
        assert np.any(expected)
        np.testing.assert_allclose(gd.Executor().run(loaded, feed), expected, atol=1e-5)
        np.testing.assert_allclose(run_exported(feed), expected, atol=1e-5)


@pytest.mark.parametrize("is_forward", [True, False])
def test_a_factor_that_float16_weights_would_lose_is_not_folded(is_forward):
    steps = [partial(layers.scale, scale=2e-6), partial(fc, size=3, bias_attr=False)]
    program = trained(chain(*(steps if is_forward else steps[::-1])), "float16")
    feed = {"x": np.random.default_rng(0).uniform(0, 5000, (2, 4, 4, 4))}
    assert_pass(passes.fold_scale, program, feed=feed, changes=False)


def test_a_scaled_weight_that_would_overflow_is_not_folded():
    program = trained(chain(partial(layers.scale, scale=1e5), partial(fc, size=3, name="y")))
    program.state["y.w"] = program.state["y.w"] * np.float32(1e36)
    feed = {"x": np.full((1, 4, 4, 4), 1e-20)}
    assert_pass(passes.fold_scale, program, feed=feed, changes=False)
