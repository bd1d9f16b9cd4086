import pickle

import numpy as np
import pytest
from support import UPSCALE, assert_same_state, batch, classifier

import graphdrop as gd
from graphdrop import layers, schedules
from graphdrop.optimizer import SGD, Adagrad, Adam, AdamW, Momentum, RMSProp


def by_sgd(w, g, slots, t):
    return w - 0.1 * g


def by_momentum(w, g, slots, t):
    slots[0] = 0.8 * slots[0] + g
    return w - 0.1 * slots[0]


def by_nesterov(w, g, slots, t):
    slots[0] = 0.8 * slots[0] + g
    return w - 0.1 * (g + 0.8 * slots[0])


def by_adam(w, g, slots, t):
    slots[:] = 0.9 * slots[0] + 0.1 * g, 0.999 * slots[1] + 0.001 * g**2
    return w - 0.1 * slots[0] / (1 - 0.9**t) / (np.sqrt(slots[1] / (1 - 0.999**t)) + 1e-8)


def by_adagrad(w, g, slots, t):
    slots[0] += g**2
    return w - 0.1 * g / (np.sqrt(slots[0]) + 1e-6)


def by_rmsprop(w, g, slots, t):
    slots[0] = 0.95 * slots[0] + 0.05 * g**2
    return w - 0.1 * g / np.sqrt(slots[0] + 1e-6)


def by_schedules(w, g, slots, t):
    slots[0] = 0.9 * 0.5 ** (t - 1) * slots[0] + g
    return w - 0.1 * 0.8 ** (t - 1) * slots[0]


def penalized(formula):
    return lambda w, g, slots, t: formula(w, g + 0.3 * w, slots, t)


def clipped(formula):
    return lambda w, g, slots, t: formula(w, g * min(1, 1.3 / np.linalg.norm(g)), slots, t)


def from_iteration_1000(start, gamma):
    return schedules.Map("iteration", {0: 0} | {1000 + i: start * gamma**i for i in range(7)})


FORMULAS = {
    "sgd": (SGD(0.1), by_sgd),
    "momentum": (Momentum(0.1, 0.8), by_momentum),
    "nesterov": (Momentum(0.1, 0.8, use_nesterov=True), by_nesterov),
    "adam": (Adam(0.1), by_adam),
    "adamw": (AdamW(0.1), lambda w, g, *rest: by_adam(w * (1 - 0.1 * 0.01), g, *rest)),
    "adagrad": (Adagrad(0.1), by_adagrad),
    "rmsprop": (RMSProp(0.1), by_rmsprop),
    "sgd-decay": (SGD(0.1, weight_decay=0.3), penalized(by_sgd)),
    "adam-decay": (Adam(0.1, weight_decay=0.3), penalized(by_adam)),
    "clip": (SGD(0.1, grad_clip=1.3), clipped(by_sgd)),
    "clip-then-decay": (
        Momentum(0.1, 0.8, grad_clip=1.3, weight_decay=0.3),
        clipped(penalized(by_momentum)),
    ),
    "schedules": (
        Momentum(from_iteration_1000(0.1, 0.8), from_iteration_1000(0.9, 0.5)),
        by_schedules,
    ),
}


@pytest.mark.parametrize(("optimizer", "formula"), FORMULAS.values(), ids=FORMULAS)
def test_optimizers_follow_their_formulas(exe, program, optimizer, formula):
    w, slots = np.linspace(-2, 2, 19), [0, 0]
    # In two parameters, so that a norm must span both.
    whole = layers.concat([gd.parameter("a", w[:7]), gd.parameter("b", w[7:])])
    optimizer.minimize(layers.reduce_sum(whole**4) / 40)
    program.state.iteration = 1000  # Each optimizer keeps its own count.
    for t in range(1, 8):
        exe.run(program)
        w = formula(w, w**3 / 10, slots, t)
    found = np.concatenate([program.state["a"], program.state["b"]])
    np.testing.assert_allclose(found, w, rtol=1e-12, atol=1e-14)


@pytest.mark.peers
@pytest.mark.parametrize(
    ("ours", "name", "options"),
    [
        (AdamW(0.01, weight_decay=0.2, grad_clip=0.5), "AdamW", {}),
        (Adam(0.01, weight_decay=0.2, grad_clip=0.5), "Adam", {}),
        (
            Momentum(0.01, 0.9, True, weight_decay=0.2, grad_clip=0.5),
            "SGD",
            {"momentum": 0.9, "nesterov": True},
        ),
    ],
)
def test_optimizers_follow_pytorch(program, ours, name, options):
    import torch

    starts = np.random.default_rng(0).normal(size=(2, 6, 6))
    product = gd.parameter("a", starts[0]) @ gd.parameter("b", starts[1])
    ours.minimize(layers.reduce_sum(layers.tanh(product)))
    a, b = (torch.tensor(start, requires_grad=True) for start in starts)
    theirs = getattr(torch.optim, name)([a, b], lr=0.01, weight_decay=0.2, **options)
    for _ in range(20):
        gd.Executor().run(program)
        theirs.zero_grad()
        (a @ b).tanh().sum().backward()
        torch.nn.utils.clip_grad_norm_([a, b], 0.5)  # It adds 1e-6 to the norm.
        theirs.step()
    np.testing.assert_allclose(program.state["a"], a.detach(), atol=1e-7, rtol=0)


def test_decay_reaches_only_the_chosen_parameters(exe, program):
    loss = (gd.parameter("fc.w", 2.0) + gd.parameter("fc.b", 2.0)) * 0
    AdamW(0.5, weight_decay=0.5, apply_decay_param_fun=lambda n: n.endswith(".w")).minimize(loss)
    exe.run(program)
    assert (program.state["fc.w"], program.state["fc.b"]) == (1.5, 2)


def test_a_gradient_whose_square_overflows_is_clipped(exe, program):
    w = gd.parameter("w", np.zeros(2, "float32"))
    SGD(1.0, grad_clip=5.0).minimize(layers.reduce_sum(w * gd.data("x", [2])))
    exe.run(program, {"x": [3e25, 4e25]})
    np.testing.assert_allclose(program.state["w"], [-3, -4], rtol=1e-6)


def test_a_zero_gradient_survives_clipping_and_max_norm(exe, program):
    loss = layers.reduce_sum(gd.parameter("w", np.zeros((2, 2))) ** 2)
    SGD(0.1, grad_clip=1.0, max_norm=1.0).minimize(loss)
    exe.run(program)
    assert not program.state["w"].any()


@pytest.mark.parametrize("max_norm", [0.8, {"table.w": 0.8, "conv.w": 0.8}], ids=["all", "named"])
def test_max_norm_limits_each_units_incoming_weights(exe, max_norm):
    def after_a_step(max_norm):
        with gd.program_guard(gd.Program(seed=3)) as program:
            rows = layers.embedding(gd.data("ids", [None, 4, 4], "int64"), [9, 3], name="table")
            h = layers.conv2d(rows, 12, 2, name="conv")
            Momentum(0.1, 0.9, max_norm=max_norm).minimize(
                layers.mean(layers.tanh(layers.fc(h, 6, name="fc")))
            )
        for name in ("table.w", "conv.w", "fc.w"):  # So that some units are within the limit.
            weight = program.state[name]
            sizes = np.geomspace(0.05, 4, weight.size, dtype="float32")
            program.state[name] = weight * sizes.reshape(weight.shape, order="FC"[name != "fc.w"])
        exe.run(program, {"ids": np.arange(32).reshape(2, 4, 4) % 9})
        return program.state

    free, held = after_a_step(None), after_a_step(max_norm)
    for name, incoming in {"table.w": 1, "conv.w": (1, 2, 3), "fc.w": 0}.items():
        norms = np.sqrt((free[name] ** 2).sum(incoming, keepdims=True))
        assert norms.min() < 0.8 < norms.max()
        is_limited = not isinstance(max_norm, dict) or name in max_norm
        expected = free[name] * np.minimum(1, 0.8 / norms) if is_limited else free[name]
        np.testing.assert_allclose(held[name], expected, rtol=1e-5, atol=1e-7)
    np.testing.assert_allclose(held["conv.b"], free["conv.b"], rtol=1e-6)


def looked_up(table):
    return gd.ops.embedding(table, gd.data("ids", [None], "int64"))


def fed(*shape):
    return gd.data("x", [None, *shape])


# How a weight of some shape is used, and the axes that hold one unit's incoming weights.
USES = {
    "masked table": ((4, 6), lambda w: looked_up(layers.drop_connect(w, 0.5)), 1),
    "chain": ((4, 6), lambda w: looked_up(layers.gaussian_noise(w * 2, 1).astype("float64")), 1),
    "turned table": ((4, 6), lambda w: looked_up(w.T), 0),
    "columns": ((4, 6), lambda w: gd.ops.gather(w, gd.data("ids", [None], "int64"), axis=1), 0),
    "gemm": ((4, 6), lambda w: fed(6) @ layers.drop_connect(w, 0.5).T, 1),
    "transpose_y": ((4, 6), lambda w: layers.matmul(fed(6), w, transpose_y=True), 1),
    "on the left": ((4, 6), lambda w: w @ fed(6).T, 1),
    "factor": ((4, 6), lambda w: fed(4) @ (w @ gd.parameter("v", np.ones((6, 2), "float32"))), 0),
    "stack": ((2, 4, 6), lambda w: fed(2, 1, 4) @ w, 1),
    "reshaped": ((2, 3, 4), lambda w: fed(6) @ layers.reshape(w, [6, 4]), (0, 1)),
    "einsum": ((4, 2, 3), lambda w: layers.einsum("bhd,uhd->bu", fed(2, 3), w), (1, 2)),
    "transposed": ((3, 4, 2, 2), lambda w: gd.ops.conv2d_transpose(fed(3, 2, 2), w), (0, 2, 3)),
    "depthwise transposed": (
        (3, 2, 2),
        lambda w: gd.ops.conv1d_transpose(fed(3, 2), w, groups=3),
        2,
    ),
    "filters last": (
        (2, 2, 3, 4),
        lambda w: gd.ops.conv2d(fed(3, 2, 2), layers.transpose(w, [3, 2, 0, 1])),
        (0, 1, 2),
    ),
}


@pytest.mark.parametrize("case", USES)
def test_max_norm_finds_the_units_through_whatever_the_weight_passes(program, case):
    shape, use, incoming = USES[case]
    start = np.random.default_rng(0).uniform(1, 5, shape).astype("float32")
    SGD(0.0, max_norm=1.0).minimize(layers.mean(use(gd.parameter("w", start))))
    feed = {x.name: np.ones((1, *x.shape[1:]), x.dtype) for x in program.inputs}
    restored = pickle.loads(pickle.dumps(program))
    gd.Executor(jit=False).run(restored, feed)
    expected = start / np.sqrt((start**2).sum(incoming, keepdims=True))
    np.testing.assert_allclose(restored.state["w"], expected, rtol=1e-6)


@pytest.mark.parametrize("optimizer", [SGD(1e-4), Momentum(1e-4, 0.0), AdamW(1e-4, weight_decay=0)])
def test_float16_weights_add_up_steps_too_small_for_float16(exe, program, optimizer):
    optimizer.minimize(layers.reduce_sum(gd.parameter("w", np.ones(2, "float16"))))
    for _ in range(50):
        exe.run(program)
    assert np.float16(1) - np.float16(1e-4) == 1
    np.testing.assert_array_equal(program.state["w"], np.full(2, 0.995, "float16"), strict=True)
    program.state["w"] = np.array([3, 0.995], "float16")  # The master must not bring back the old.
    exe.run(program)
    (master,) = (array for name, array in program.state.items() if name.endswith(".w.master"))
    np.testing.assert_allclose(master, [3 - 1e-4, 0.995 - 1e-4], rtol=3e-6)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: SGD(-1), ValueError, "learning_rate must be finite and not negative"),
        (lambda: SGD("0.1"), TypeError, "learning_rate must be a number"),
        (lambda: SGD(1, grad_clip=0), ValueError, "grad_clip must be finite and above 0"),
        (lambda: Adam(max_norm={"w": -1}), ValueError, "max_norm must be finite and above 0"),
        (lambda: AdamW(weight_decay=np.nan), ValueError, "weight_decay must be finite"),
        (lambda: Adam(beta1=1), ValueError, "beta1 must be at least 0 and below 1"),
        (lambda: Adam(decay=1), TypeError, "decay"),
        (lambda: classifier(SGD(1, max_norm={"hidden": 1})), ValueError, "'hidden.w'"),
    ],
)
def test_bad_settings_are_refused_by_name(build, error, message):
    with pytest.raises(error, match=message):
        build()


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


def test_both_executors_give_a_transformer_the_same_gradients(program):
    x = gd.data("x", [None, None, 32], "float64")
    h = layers.multi_head_attention(x, num_heads=4, dropout_prob=0.1, causal=True)
    h = layers.fc(layers.layer_norm(x + h, begin_norm_axis=-1), 48, 2, act="gelu")
    gradients = gd.gradients(layers.reduce_sum(h * h), program.parameters())
    # Enough tokens for the weights' products to take the path of real models.
    feed, found = {"x": np.random.default_rng(0).normal(size=(9, 37, 32))}, []
    for executor in (gd.Executor(), gd.Executor(jit=False)):
        program.state.iteration = 0
        found.append(executor.run(program, feed, gradients))
    for compiled, reference in zip(*found, strict=True):
        np.testing.assert_allclose(compiled, reference, rtol=0, atol=1e-9)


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
    before = program.state.snapshot()
    assert before.arrays["w"] == 0.5
    with pytest.raises(ValueError, match="learning_rate nan"):
        exe.run(program, {"rate": np.nan})
    assert_same_state(program.state.snapshot(), before)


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


def test_the_optimizers_parameter_list_is_a_default_and_no_grad_set_takes_from_it():
    a, b, c = (gd.parameter(name, [1.0]) for name in "abc")
    optimizer = SGD(0.1, parameter_list=[a, "b"], name="descent")
    with pytest.raises(ValueError, match=r"use layers\.stop_gradient"):
        optimizer.minimize(a * b * c, no_grad_set={a * b})
    _, pairs = optimizer.minimize(a * b * c, no_grad_set={"a"})
    assert [param.name for param, _ in pairs] == ["b"]
    assert "descent.step" in a.program.state


def test_a_given_gradient_of_another_shape_is_named_as_that():
    with gd.program_guard(gd.Program()):
        y = gd.layers.tanh(x := gd.data("x", [2, 3]), name="y")
        with pytest.raises(gd.ShapeError, match="gradient given for 'y' does not match its shape"):
            gd.gradients(y, x, gd.data("slope", [4, 3]))
