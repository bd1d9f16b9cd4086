"""Concrete dropout, which learns its rate, and the Gaussian loss, which learns the noise."""

import numpy as np
import pytest
from scipy import stats
from support import reference_mask

import graphdrop as gd
from graphdrop import layers

X = np.random.default_rng(0).normal(size=(50, 6))


def test_a_cold_concrete_mask_is_dropouts(exe, program):
    y = layers.concrete_dropout(gd.data("x", [None, 6]), 0.3, temperature=1e-6, axis=1)
    expected = X * reference_mask((1, 6), 0.3, seed=1) / 0.7
    np.testing.assert_allclose(exe.run(program, {"x": X}, [y])[0], expected, rtol=1e-6)


def test_the_rate_has_no_gradient_in_test_mode(exe, program):
    y = layers.concrete_dropout(gd.data("x", [None, 6]), name="drop")
    slopes = gd.gradients(y * y, program.var("drop.logit"))
    assert exe.run(program, {"x": X}, slopes)[0] != 0
    assert exe.run(program.clone(for_test=True), {"x": X}, slopes)[0] == 0


def test_the_regularizer_is_the_papers(exe, program):
    w = gd.parameter("w", X[:6])
    y = layers.concrete_dropout(gd.data("x", [None, 6, 4], "float64"), 0.2, axis=[0, 1])
    fetches = [
        layers.learned_rate(y),
        layers.concrete_regularizer(y, 50),
        layers.concrete_regularizer(y, 50, w, length_scale=3),
        layers.concrete_regularizer(layers.concrete_dropout(w, 0.2), 50),
    ]
    entropy, squares = stats.bernoulli(0.2).entropy(), (X[:6] ** 2).sum()
    expected = [0.2, -6 * entropy / 50, (9 * squares / 1.6 - 6 * entropy) / 50, -36 * entropy / 50]
    np.testing.assert_allclose(exe.run(program, {"x": np.ones((1, 6, 4))}, fetches), expected)


def test_the_rate_settles_where_the_expected_loss_is_least(program):
    """E[(m / (1 - p) - 1)**2] / 2 is about p / (2 * (1 - p)), against the entropy's pull."""
    y = layers.concrete_dropout(gd.data("x", [None, 1], "float16"), 0.4, temperature=0.02)
    misfit = layers.mean(layers.square(y.astype("float32") - 1)) / 2
    rate = gd.schedules.Cosine("iteration", 0.1, 0, 300)
    gd.optimizer.Adam(rate).minimize(misfit + layers.concrete_regularizer(y, rows=2))
    step = gd.Executor().compile(program, [layers.learned_rate(y)])
    learned = [step(np.ones((4000, 1), "float16")) for _ in range(300)][-1][0]
    p = np.linspace(0.01, 0.99, 999)
    best = p[np.argmin(p / (1 - p) - stats.bernoulli(p).entropy())]
    assert learned == pytest.approx(best, abs=0.015)


def test_concrete_layers_can_share_a_rate_and_live_in_an_op(program):
    @gd.op
    def twice_dropped(x):
        once = layers.concrete_dropout(x, param_attr="shared")
        return layers.concrete_dropout(once, param_attr="shared")

    y = twice_dropped(gd.data("x", [None, 6]))
    gd.optimizer.SGD(0.1).minimize(layers.mean(y * y))
    start = program.state["shared"]
    gd.Executor().run(program, {"x": X})
    assert [x.name for x in program.parameters()] == ["shared"]
    assert program.state["shared"] < start


def test_the_gaussian_loss_learns_each_rows_noise(program):
    x = gd.data("x", [None, 1])
    variance = layers.exp(layers.fc(x, 1, name="noise"))
    losses = layers.gaussian_nll_loss(layers.fc(x, 1), gd.data("y", [None]), variance, beta=0.5)
    gd.optimizer.Adam(0.05).minimize(layers.mean(losses))
    inputs, noise = np.random.default_rng(0).normal(size=(2, 4000))
    data = inputs, inputs + noise * np.exp((0.8 * inputs - 1) / 2)
    gd.fit(gd.Executor(), program, data, epochs=300, batch_size=4000)
    learned = program.state["noise.w"].item(), program.state["noise.b"].item()
    assert learned == pytest.approx((0.8, -1), abs=0.1)


def test_beta_only_weighs_and_a_floored_variance_keeps_its_gradient(exe, program):
    mean, variance = (gd.data(name, [2], "float64") for name in "mv")
    losses = layers.gaussian_nll_loss(
        mean, mean.astype("int64") * 0, variance, epsilon=0.25, beta=0.5
    )
    results = exe.run(
        program, {"m": [3, 3], "v": [4, 0]}, [losses, *gd.gradients(losses, variance)]
    )
    v = np.array([4, 0.25])
    expected = [(np.log(v) + 9 / v) / 2 * v**0.5, (1 / v - 9 / v**2) / 2 * v**0.5]
    np.testing.assert_allclose(results, expected)
    with pytest.raises(ValueError, match="variance -1.0 .* in 'v' is out of range"):
        exe.run(program, {"m": [3, 3], "v": [4, -1]}, [losses])


def test_wrong_arguments_name_the_cause(program):
    x = gd.data("x", [None, 3])
    for build, message in [
        (lambda: layers.concrete_dropout(x, 0), "must start above 0 and below 1"),
        (lambda: layers.concrete_dropout(x, gd.schedules.Fixed(0.1)), "must be a number"),
        (lambda: layers.concrete_dropout(x, temperature=0), "temperature must be finite and above"),
        (lambda: layers.learned_rate(layers.dropout(x, 0.5)), "is the result of dropout"),
        (lambda: layers.gaussian_nll_loss(x[:, 0], x[:, 0], x[:, :1]), "too many variances"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            build()
    assert not program.state
    with pytest.raises(ValueError, match="rows must be above 0"):
        layers.concrete_regularizer(layers.concrete_dropout(x), 0)


@pytest.mark.peers
def test_the_gaussian_loss_matches_pytorch(program):
    import torch

    feed = {"m": X, "y": X[::-1].copy(), "v": np.maximum(X[:, :1], 0)}
    inputs = [gd.data(name, value.shape, "float64") for name, value in feed.items()]
    loss = layers.reduce_sum(layers.gaussian_nll_loss(*inputs, epsilon=0.01))
    tensors = [torch.tensor(value, requires_grad=True) for value in feed.values()]
    theirs = torch.nn.functional.gaussian_nll_loss(*tensors, eps=0.01, reduction="sum")
    ours = gd.Executor().run(program, feed, [loss, *gd.gradients(loss, inputs)])
    for actual, expected in zip(ours, [theirs, *torch.autograd.grad(theirs, tensors)], strict=True):
        np.testing.assert_allclose(actual, expected.detach(), rtol=1e-10)
