"""Dropout's relatives, and the statistics of them all. Every bound is five standard errors."""

from functools import partial

import numpy as np
import pytest
from scipy import special, stats
from support import UPSCALE, onnx_runner, op_types, reference_mask

import graphdrop as gd
from graphdrop import layers, ops
from graphdrop.compiler.steps import Kernel, Mask
from graphdrop.ops.normals import standard_normal
from graphdrop.schedules import Fixed

MASKING = {
    "dropout": partial(layers.dropout, dropout_implementation=UPSCALE),
    "spatial_dropout": layers.spatial_dropout,
    "drop_path": layers.drop_path,
    "drop_connect": layers.drop_connect,
}
FAMILY = MASKING | {
    "alpha_dropout": layers.alpha_dropout,
    "gaussian_dropout": layers.gaussian_dropout,
    "gaussian_noise": layers.gaussian_noise,
}
# Its rate is learned, so it takes only a number to start from.
CONCRETE = {"concrete": lambda x, rate, **named: layers.concrete_dropout(x, 0.3, **named)}
each_member = pytest.mark.parametrize("layer", (FAMILY | CONCRETE).values(), ids=FAMILY | CONCRETE)
N = 200_000
# Every member draws anew for each element of this shape.
ONES = {"x": np.ones((N, 1, 1), "float32")}
SMALL = {"x": np.random.default_rng(0).standard_normal((9, 4, 5), "float32")}


def net(layer, rate=0.3, seed=1, dtype="float32"):
    with gd.program_guard(gd.Program(seed=seed)) as program:
        layer(gd.data("x", [None] * 3, dtype), rate, name="y")
    return program


def run(program, feed=ONES):
    return gd.Executor().run(program, feed)[0].astype("float64").ravel()


def assert_independent(a, b):
    for statistic in (np.asarray, lambda x: np.abs(x - x.mean())):
        assert abs(np.corrcoef(statistic(a), statistic(b))[0, 1]) < 5 / len(a) ** 0.5


@pytest.mark.parametrize("layer", MASKING.values(), ids=MASKING)
@pytest.mark.parametrize("p", [0.01, 0.3, 0.9])
def test_the_drop_rate_is_p_and_the_mean_is_kept(layer, p):
    y = run(net(layer, Fixed(p)))
    assert abs((y == 0).mean() - p) < 5 * (p * (1 - p) / N) ** 0.5
    assert abs(y.mean() - 1) < 5 * (p / (1 - p) / N) ** 0.5


@each_member
def test_elements_ops_steps_and_seeds_are_independent(layer):
    program = net(layer)
    y, next_step = run(program), run(program)
    for lag in (1, 2, 8, 256, 1 << 16):
        assert_independent(y[lag:], y[:-lag])
    assert_independent(y, next_step)
    next_seed = run(net(layer, seed=2))
    assert_independent(y, next_seed)
    assert_independent(next_step, next_seed)
    program.state.iteration, program.outputs = 0, layer(program.var("x"), 0.3)
    next_op = run(program)
    assert_independent(y, next_op)
    assert_independent(next_step, next_op)


@pytest.mark.parametrize(
    ("layer", "rate", "stddev"),
    [(layers.gaussian_dropout, 0.1, 1 / 3), (layers.gaussian_noise, 0.1, 0.1)],
)
def test_noise_is_normal_with_the_stated_spread(layer, rate, stddev):
    z = (run(net(layer, rate)) - 1) / stddev
    assert abs(z.mean()) < 5 / N**0.5
    assert abs(z.std() - 1) < 5 / (2 * N) ** 0.5
    assert stats.kstest(z, "norm").pvalue > 1e-3


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-6), ("float64", 3e-13)])
def test_normals_are_the_quantiles_of_their_draws_into_the_tails(exe, program, dtype, tolerance):
    steps = np.geomspace(1, 2**31, 5000).astype("int64") - 1
    draws = np.concatenate([steps, -1 - steps, 2**31 - 1 - steps, steps - 2**31])
    standard_normal(gd.data("draws", [None], "int32"), np.dtype(dtype))
    expected = special.ndtri((draws + 2**31 + 0.5) / 2**32)
    np.testing.assert_allclose(exe.run(program, {"draws": draws})[0], expected, 0, tolerance)


def test_alpha_dropout_gives_the_published_values():
    x = np.resize(np.float32([1, -1]), (1000, 1, 1))
    values = np.unique(run(net(layers.alpha_dropout, 0.5), {"x": x}))
    np.testing.assert_allclose(values, [-0.7791939, -0.1072110, 1.6655988], atol=2e-7)


def test_alpha_dropout_keeps_mean_and_variance():
    x = np.random.default_rng(0).standard_normal((N, 1, 1), "float32")
    y = run(net(layers.alpha_dropout), {"x": x})
    assert abs(y.mean()) < 5 / N**0.5
    assert abs(y.std() - 1) < 5 / (2 * N) ** 0.5


@pytest.mark.parametrize("rate", [float, Fixed], ids=["typed", "scheduled"])
def test_boundary_rates(exe, rate):
    for layer in FAMILY.values():
        np.testing.assert_array_equal(exe.run(net(layer, rate(0)), SMALL)[0], SMALL["x"])
    program = net(layers.alpha_dropout, rate(1))
    program.outputs = [*program.outputs, *gd.gradients(program.var("y"), program.var("x"))]
    np.testing.assert_array_equal(exe.run(program, {"x": SMALL["x"] * np.inf}), 0)


@pytest.mark.parametrize(
    ("layer", "value", "message"),
    [
        (layers.alpha_dropout, 1.5, "dropout_prob must be from 0 to 1"),
        (layers.gaussian_dropout, 1.0, "dropout_prob must be at least 0 and below 1"),
        (layers.gaussian_noise, -0.5, "stddev must be finite and not negative"),
    ],
)
def test_a_rate_out_of_range_is_refused_however_it_comes(exe, program, layer, value, message):
    with pytest.raises(ValueError, match=message):
        net(layer, value)
    with pytest.raises(ValueError, match=message):
        exe.run(net(layer, Fixed(value)), SMALL)
    layer(gd.data("x", [None] * 3), gd.data("rate", []))
    for fed in (value, np.inf, np.nan):
        with pytest.raises(ValueError, match=f"{fed} in 'rate' is out of range"):
            exe.run(program, SMALL | {"rate": fed})


@pytest.mark.parametrize(
    ("layer", "mask_shape"),
    [
        (partial(MASKING["dropout"], axis=[2, 1]), (1, 4, 5)),
        (partial(MASKING["dropout"], axis=-1), (1, 1, 5)),
        (partial(MASKING["dropout"], axis=[]), (1, 1, 1)),
        (layers.spatial_dropout, (9, 4, 1)),
        (partial(layers.spatial_dropout, data_format="NLC"), (9, 1, 5)),
        (layers.drop_path, (9, 1, 1)),
        (layers.drop_connect, (9, 4, 5)),
    ],
)
def test_a_mask_varies_along_its_axes_only(exe, layer, mask_shape):
    expected = SMALL["x"] * reference_mask(mask_shape, 0.3, seed=1) / 0.7
    np.testing.assert_allclose(exe.run(net(layer), SMALL)[0], expected, rtol=1e-6)


def test_wrong_arguments_name_the_cause():
    x = gd.data("x", [3, 4])
    with pytest.raises(ValueError, match="1 to 3 spatial axes"):
        layers.spatial_dropout(x, 0.5)
    with pytest.raises(ValueError, match="no data_format named 'CHW'"):
        layers.spatial_dropout(x[None], 0.5, data_format="CHW")
    with pytest.raises(ValueError, match="no axis 2"):
        layers.dropout(x, 0.5, axis=2)
    with pytest.raises(ValueError, match="is the result of gaussian_noise"):
        layers.dropout_mask(layers.gaussian_noise(x, 0.5))


def test_todays_paddle_spelling_is_the_same_op():
    today = net(partial(layers.dropout, dropout_implementation="downscale_in_infer"))
    assert str(today) == str(net(layers.dropout))


@pytest.mark.parametrize("layer", [layers.dropout, layers.spatial_dropout, layers.alpha_dropout])
def test_the_mask_can_be_fetched(exe, layer):
    program = net(layer, Fixed(0.3))
    mask = layers.dropout_mask(program.var("y"), name="mask")
    for _ in range(2):
        y, kept = exe.run(program, SMALL)
        assert (kept.dtype, len(np.unique(y[~kept])), len(np.unique(y[kept]))) == (
            bool,
            1,
            kept.sum(),
        )
    steps = gd.Executor().compile(program).executable.plan.steps
    assert sum(isinstance(step, Mask) for step in steps) == 1
    assert exe.run(gd.optimize_for_inference(program, [mask]), SMALL)[0].all()


@each_member
def test_test_mode_is_the_identity_and_inference_keeps_nothing(exe, layer):
    program = net(layer, Fixed(0.3))
    y, x = program.var("y"), program.var("x")
    fetches = [y, *gd.gradients(y, x)]
    value, slope = exe.run(program.clone(for_test=True), SMALL, fetches)
    np.testing.assert_array_equal(value, SMALL["x"])
    np.testing.assert_array_equal(slope, 1)
    assert op_types(gd.optimize_for_inference(program, [layers.relu(y)])) == ["relu"]


@each_member
def test_a_loaded_program_draws_on_where_the_saved_one_stood(layer, tmp_path):
    program = net(layer, gd.schedules.Linear("iteration", 0.2, 0.6, 2))
    run(program, SMALL)
    gd.save(program, tmp_path / "model")
    np.testing.assert_array_equal(run(gd.load(tmp_path / "model"), SMALL), run(program, SMALL))


@each_member
def test_it_fuses_with_its_neighbours(layer, program):
    x = gd.data("x", [1000, 1, 1])
    layers.relu(layer(x * 2, 0.3) + x)
    steps = gd.Executor().compile(program).executable.plan.steps
    assert [type(step) for step in steps] == [Mask, Kernel]


@pytest.mark.parametrize("definition", [ops.alpha_dropout, ops.gaussian_dropout])
def test_an_offset_gives_a_shard_its_part_and_a_seed_freezes(exe, program, definition):
    x, attrs = gd.data("x", [40]), {"dropout_prob": 0.3, "seed": 0}
    definition(x, **attrs), definition(x[13:], offset=13, **attrs)
    whole, _ = exe.run(program, {"x": np.ones(40)})
    np.testing.assert_array_equal(exe.run(program, {"x": np.ones(40)})[1], whole[13:])


@each_member
def test_a_live_export_has_the_same_distribution_and_varies(layer, tmp_path):
    model = gd.optimize_for_inference(net(layer, Fixed(0.3)), keep_dropout=True)
    run_exported = onnx_runner(model, tmp_path / "model.onnx")
    first, second = (run_exported(ONES)[0].ravel() for _ in range(2))
    assert_independent(first, second)
    assert stats.ks_2samp(first.round(4), run(model).astype("float32").round(4)).pvalue > 1e-7


@pytest.mark.peers
def test_alpha_dropout_matches_pytorch():
    import torch

    x = np.resize([1.5, -0.5], (1000, 1, 1))
    theirs = torch.nn.functional.alpha_dropout(torch.tensor(x), 0.3, training=True).unique()
    ours = np.unique(run(net(layers.alpha_dropout, dtype="float64"), {"x": x}))
    np.testing.assert_allclose(ours, theirs, rtol=1e-12)
