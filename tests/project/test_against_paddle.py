"""Dropout wherever it is deterministic, and the layers whose conventions are Paddle's own."""

import numpy as np
import pytest
from support import DOWNGRADE, UPSCALE

import graphdrop as gd
from graphdrop import layers

pytestmark = pytest.mark.peers

MODES = {DOWNGRADE: "downscale_in_infer", UPSCALE: "upscale_in_train"}
X, G = np.random.default_rng(0).standard_normal((2, 4, 6, 9, 8))


@pytest.fixture
def paddle():
    return pytest.importorskip("paddle")


def on_graphdrop(exe, build, x):
    """The result, and the gradient of its sum weighted by as much of G as it needs."""
    variable = gd.data("x", x.shape, x.dtype)
    y = build(variable)
    weights = gd.constant(np.resize(G, y.shape), x.dtype)
    return exe.run(y.program, {"x": x}, [y, *gd.gradients(y, variable, weights)])


def on_paddle(paddle, build, x):
    tensor = paddle.to_tensor(x, stop_gradient=False)
    y = build(tensor)
    (y * paddle.to_tensor(np.resize(G, y.shape).astype(x.dtype))).sum().backward()
    return y.numpy(), tensor.grad.numpy()


def assert_close(ours, theirs, rtol, atol=0):
    for actual, expected in zip(ours, theirs, strict=True):
        gap = np.abs(actual - expected).max() / max(np.abs(expected).max(), 1)
        print(f"largest difference: {gap:.1e}")
        np.testing.assert_allclose(actual, expected, rtol, atol, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("implementation", MODES)
@pytest.mark.parametrize(
    ("p", "is_test"), [(0, False), (1, False), (0, True), (0.35, True), (0.75, True), (1, True)]
)
def test_dropout_without_chance(p, is_test, implementation, dtype, exe, paddle):
    x, mode = X.astype(dtype), MODES[implementation]
    ours = on_graphdrop(exe, lambda x: layers.dropout(x, p, is_test, None, None, implementation), x)
    theirs = on_paddle(
        paddle, lambda x: paddle.nn.functional.dropout(x, p, training=not is_test, mode=mode), x
    )
    # Paddle holds the rate in float32, which cannot hold 0.35.
    assert_close(ours, theirs, rtol=2**-23 if (p, implementation) == (0.35, DOWNGRADE) else 0)


@pytest.mark.parametrize("axis", [None, [0, 1]])
@pytest.mark.parametrize("implementation", MODES)
def test_dropout_where_both_keep(implementation, axis, exe, paddle):
    paddle.seed(0)
    x, mode = X.astype("float32"), MODES[implementation]
    ours = on_graphdrop(
        exe, lambda x: layers.dropout(x, 0.3, dropout_implementation=implementation, axis=axis), x
    )
    theirs = on_paddle(paddle, lambda x: paddle.nn.functional.dropout(x, 0.3, axis, mode=mode), x)
    is_kept = (ours[0] != 0) & (theirs[0] != 0)
    assert 0.2 < is_kept.mean() < 0.8
    assert_close([y[is_kept] for y in ours], [y[is_kept] for y in theirs], rtol=2**-22)


def test_alpha_dropout_takes_the_same_two_values(exe, paddle):
    x = np.ones(1000, "float32")
    ours, _ = on_graphdrop(exe, lambda x: layers.alpha_dropout(x, 0.3), x)
    theirs, _ = on_paddle(paddle, lambda x: paddle.nn.functional.alpha_dropout(x, 0.3), x)
    assert_close([np.unique(ours)], [np.unique(theirs)], rtol=2**-22)


def test_batch_norm_and_its_running_statistics(exe, program, paddle):
    x, norm = (X * 2 + 3).astype("float32"), paddle.nn.BatchNorm2D(6)
    ours = on_graphdrop(exe, lambda x: layers.batch_norm(x, name="y"), x)
    assert_close(ours, on_paddle(paddle, norm, x), 0, 5e-6)
    running = program.state["y.mean"], program.state["y.variance"]
    assert_close(running, [norm._mean.numpy(), norm._variance.numpy()], 1e-6)
    norm.eval()
    tested = exe.run(program.clone(for_test=True), {"x": x}, ["y"])
    assert_close(tested, [norm(paddle.to_tensor(x)).numpy()], 0, 5e-6)


@pytest.mark.parametrize("pool_type", ["max", "avg"])
@pytest.mark.parametrize("padding", ["SAME", "VALID", [1, 0, 2, 1], [2, 1]])
def test_the_forms_of_padding(padding, pool_type, exe, paddle):
    w, functional = np.random.default_rng(1).standard_normal((5, 6, 3, 4)), paddle.nn.functional

    def ours(x):
        h = layers.conv2d(x, 5, (3, 4), 2, padding, param_attr=w, bias_attr=False)
        return layers.pool2d(h, 3, pool_type, 2, padding)

    def theirs(x):
        h = functional.conv2d(x, paddle.to_tensor(w), stride=2, padding=padding)
        return getattr(functional, f"{pool_type}_pool2d")(h, 3, 2, padding)

    # Paddle's gradient of an average rounds 1 / 9 to float32, so it is no reference in float64.
    count = 2 if pool_type == "max" else 1
    assert_close(on_graphdrop(exe, ours, X)[:count], on_paddle(paddle, theirs, X)[:count], 0, 1e-13)
