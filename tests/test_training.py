import numpy as np
import pytest
from support import UPSCALE, batch, classifier

import graphdrop as gd
from graphdrop import layers
from graphdrop.optimizer import SGD, Adam, Momentum


def by_sgd(w, g, slots, t):
    return w - 0.1 * g


def by_momentum(w, g, slots, t):
    slots[0] = 0.8 * slots[0] + g
    return w - 0.1 * slots[0]


def by_adam(w, g, slots, t):
    slots[:] = 0.9 * slots[0] + 0.1 * g, 0.999 * slots[1] + 0.001 * g**2
    return w - 0.1 * slots[0] / (1 - 0.9**t) / (np.sqrt(slots[1] / (1 - 0.999**t)) + 1e-8)


@pytest.mark.parametrize(
    ("optimizer", "formula"),
    [(SGD(0.1), by_sgd), (Momentum(0.1, 0.8), by_momentum), (Adam(0.1), by_adam)],
)
def test_optimizers_follow_their_formulas(exe, program, optimizer, formula):
    w, slots = np.linspace(-2, 2, 19), [0, 0]
    optimizer.minimize(layers.reduce_sum(gd.parameter("w", w) ** 4) / 40)
    program.state.iteration = 1000  # Each optimizer keeps its own count.
    for t in range(1, 8):
        exe.run(program)
        w = formula(w, w**3 / 10, slots, t)
    np.testing.assert_allclose(program.state["w"], w, rtol=1e-12, atol=1e-14)


def test_a_whole_networks_gradient_matches_finite_differences(exe):
    program = classifier(implementation=UPSCALE, dtype="float64")
    (gradient,) = gd.gradients(program.var("loss"), program.var("hidden.w"))
    start, direction = program.state["hidden.w"], np.random.default_rng(0).normal(size=(20, 33))

    def at(step, fetch):
        program.state["hidden.w"], program.state.iteration = start + step * direction, 5
        return exe.run(program, batch(), [fetch])[0]

    slope = (at(1e-6, "loss") - at(-1e-6, "loss")) / 2e-6
    assert (at(0, gradient) * direction).sum() == pytest.approx(slope, rel=1e-6)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_both_executors_follow_one_loss_curve(dtype):
    curves = []
    for executor in (gd.Executor(), gd.Executor(jit=False)):
        program = classifier(Adam(0.03), dtype=dtype)
        curves.append([executor.run(program, batch(50, seed))[0] for seed in range(40)])
    np.testing.assert_allclose(*curves, rtol=100 * np.finfo(dtype).eps)
    (without_dropout,) = executor.run(program.clone(for_test=True), batch(500, seed=99))
    assert without_dropout < 0.7 * curves[0][0]


def test_only_the_listed_parameters_train(exe):
    program = classifier()
    _, pairs = SGD(0.1).minimize(program.var("loss"), parameter_list=["logits.w"])
    before = program.state.snapshot().arrays
    exe.run(program, batch())
    changed = [
        p.name for p in program.parameters() if (program.state[p.name] != before[p.name]).any()
    ]
    assert changed == [param.name for param, _ in pairs] == ["logits.w"]


def test_a_fed_learning_rate(exe, program):
    SGD(gd.data("rate", [1])).minimize(gd.parameter("w", 1.0) * 2)
    exe.run(program, {"rate": 0.25})
    assert program.state["w"] == 0.5


def test_minimize_refuses_what_cannot_train():
    program = classifier(SGD(0.1))
    before = str(program)
    with pytest.raises(ValueError, match="minimized twice"):
        Adam().minimize(gd.parse(before).var("loss"))
    with pytest.raises(ValueError, match="a test program cannot train"):
        Adam().minimize(program.clone(for_test=True).var("loss"))
    with pytest.raises(gd.ShapeError, match="must be one number"):
        Adam().minimize(program.var("logits"))
    assert str(program) == before
    with pytest.raises(ValueError, match=r"'hidden\.w' is already updated"):
        Adam().minimize(program.var("loss") * 2)
    with pytest.raises(ValueError, match="no gradient reaches"):
        Adam().minimize(layers.mean(gd.data("x", [3])))


def test_minimize_warns_of_a_frozen_mask():
    loss = layers.mean(layers.dropout(gd.parameter("w", [1.0, 2.0]), 0.5, seed=0))
    with pytest.warns(UserWarning, match=r"Program\(seed="):
        SGD(0.1).minimize(loss)


def test_gradients_are_zero_where_none_flows_and_refused_for_integers(exe, program):
    x, unused = gd.data("x", [2]), gd.data("unused", [None])
    found = exe.run(program, {"x": [1, 2], "unused": [5]}, gd.gradients([x * x, x], [x, unused]))
    np.testing.assert_equal(found, [[3, 5], [0]])
    with pytest.raises(TypeError, match="only floats have gradients"):
        gd.gradients(x, gd.data("i", [2], "int64"))
