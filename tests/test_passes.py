import numpy as np
import pytest
from support import DOWNGRADE, UPSCALE, assert_same_state, batch, classifier, op_types

import graphdrop as gd
from graphdrop import layers, ops, passes

X = {"x": np.random.default_rng(0).standard_normal((5, 4)).astype("float32")}
DECLARATIONS = """
program(is_test=True)
input %x: f32[n,4]
parameter %w: f32[4,4]
parameter %b: f32[4]
"""


def applied(graph_pass, before, feed=X):
    """The pass's result, once it is known to compute the same and to leave its input alone."""
    text, state = str(before), before.state.snapshot()
    after = graph_pass(before)
    gd.verify(after)
    assert str(before) == text
    assert_same_state(before.state.snapshot(), state)
    assert [y.name for y in after.outputs] == [y.name for y in before.outputs]
    surviving = [name for name in after.variables if name in before.variables]
    expected = gd.Executor(jit=False).run(before, feed, surviving)
    before.state.restore(state)
    for actual, value in zip(gd.Executor().run(after, feed, surviving), expected, strict=True):
        np.testing.assert_allclose(actual, value, rtol=1e-5, atol=1e-6)
    return after


@pytest.mark.parametrize(
    ("implementation", "expected"),
    [(DOWNGRADE, ["scale", "fc", "relu", "scale", "fc"]), (UPSCALE, ["fc", "relu", "fc"])],
)
def test_simplify_dropout(implementation, expected):
    before = classifier(implementation=implementation).clone(for_test=True)
    after = applied(passes.simplify_dropout, before, batch())
    assert op_types(after)[:-2] == expected
    assert after.state is before.state


def test_simplify_dropout_leaves_a_live_op():
    before = classifier(gd.optimizer.Adam())
    assert str(applied(passes.simplify_dropout, before, batch())) == str(before)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("%y = DROP(%x)", ["identity"]),
        ("%0 = relu(%x)\n%1 = DROP(%0)\n%y = DROP(%1)", ["relu"]),
        ("%h = relu(%x)\n%y = DROP(%h)", ["relu", "identity"]),
        ("%0 = relu(%x)\n%y = DROP(%0)\n%z = DROP(%0)", ["relu", "identity"]),
        ("%0 = DROP(%x)\n%y = add(%0, %0)", ["add"]),
    ],
)
def test_outputs_keep_their_names_when_dropout_goes(body, expected):
    text = body.replace("DROP(", "dropout(")
    lines = [
        f'{line[:-1]}, dropout_prob=0.3, dropout_implementation="{UPSCALE}")'
        if "dropout" in line
        else line
        for line in text.splitlines()
    ]
    before = gd.parse(DECLARATIONS + "\n".join(lines))
    assert op_types(applied(passes.simplify_dropout, before)) == expected


def test_gradients_survive_the_rewrite(program):
    x = gd.data("x", [None, 4])
    program.outputs = gd.gradients(layers.dropout(x, 0.3), x)
    after = applied(passes.simplify_dropout, program.clone(for_test=True))
    assert "dropout" not in op_types(after)
    np.testing.assert_allclose(gd.Executor().run(after, X)[0], 0.7)


@pytest.mark.parametrize(
    ("body", "scales_left"),
    [
        ("%0 = scale(%x, scale=0.7)\n%y = fc(%0, %w, %b)", 0),
        ("%0 = scale(%x, scale=0.7)\n%1 = scale(%0, scale=-2)\n%y = matmul(%1, %w)", 0),
        ("%0 = scale(%x, scale=0.7)\n%1 = relu(%0)\n%y = matmul(%w, %1, transpose_y=True)", 0),
        ("%0 = fc(%x, %w, %b)\n%1 = relu(%0)\n%y = scale(%1, scale=0.7)", 0),
        ("%0 = fc(%x, %w, %b)\n%1 = scale(%0, scale=0.7)\n%y = fc(%1, %w, %b)", 0),
        ("%0 = scale(%x, scale=0.7)\n%y = fc(%0, %w)\n%z = fc(%0, %w, %b)", 0),
        ("%0 = scale(%x, scale=0.7, bias=1)\n%y = fc(%0, %w, %b)", 1),
        ("%0 = scale(%x, scale=-0.7)\n%1 = relu(%0)\n%y = fc(%1, %w, %b)", 1),
        ("%0 = fc(%x, %w, %b)\n%1 = tanh(%0)\n%y = scale(%1, scale=0.7)", 1),
        ("%h = fc(%x, %w, %b)\n%y = scale(%h, scale=0.7)\noutput %h, %y", 1),
        ("%0 = fc(%x, %w, %b)\n%1 = scale(%0, scale=0.7)\n%y = add(%0, %1)", 1),
    ],
)
def test_fold_scale(body, scales_left):
    after = applied(passes.fold_scale, gd.parse(DECLARATIONS + body))
    assert op_types(after).count("scale") == scales_left
    assert set(after.state) == {variable.name for variable in after.parameters()}


def test_fold_scale_leaves_a_weight_that_trains(program):
    loss = layers.mean(layers.fc(layers.scale(gd.data("x", [None, 4]), 0.5), 3))
    gd.optimizer.SGD(0.1).minimize(loss)
    assert str(applied(passes.fold_scale, program)) == str(program)


def test_prune_keeps_the_updates_of_a_training_program_only():
    program = classifier(gd.optimizer.SGD(0.1))
    assert "sgd" in op_types(passes.prune(program, ["hidden"]))
    pruned = passes.prune(program.clone(for_test=True), ["hidden"])
    assert op_types(pruned) == ["dropout", "fc", "relu"]
    assert [v.name for v in pruned.declarations] == ["x", "hidden.w", "hidden.b"]


@pytest.mark.parametrize("implementation", [DOWNGRADE, UPSCALE])
def test_optimize_for_inference_gives_a_frozen_plain_network(exe, implementation):
    program = classifier(gd.optimizer.Adam(), implementation)
    exe.run(program, batch())
    model = gd.optimize_for_inference(program, ["logits"])
    assert (op_types(model), [x.name for x in model.inputs]) == (["fc", "relu", "fc"], ["x"])
    assert len(model.state) == 4
    expected = exe.run(program.clone(for_test=True), batch(7), ["logits"])
    exe.run(program, batch())
    np.testing.assert_allclose(
        exe.run(model, batch(7), [program.var("logits")]), expected, atol=1e-6
    )


@pytest.mark.parametrize(("implementation", "inputs"), [(DOWNGRADE, ["x", "p"]), (UPSCALE, ["x"])])
def test_a_fed_rate_stays_an_input_only_if_inference_needs_it(program, implementation, inputs):
    layers.dropout(gd.data("x", [3]), gd.data("p", []), dropout_implementation=implementation)
    model = gd.optimize_for_inference(program)
    assert [x.name for x in model.inputs] == inputs
    (y,) = gd.Executor().run(model, {"x": np.ones(3), "p": 0.25})
    np.testing.assert_array_equal(y, 0.75 if implementation == DOWNGRADE else 1)


def test_a_rule_that_changes_values_must_run_before_minimize(program):
    @gd.rule(ops.add)
    def use_product(op):
        return op.inputs[0] * op.inputs[1]

    loss = layers.mean(gd.data("x", [4]) + gd.parameter("w", np.ones(4, "float32")))
    assert op_types(use_product(program)) == ["multiply", "mean"]
    gd.optimizer.SGD(0.1).minimize(loss)
    with pytest.raises(ValueError, match="run it before minimize"):
        use_product(program)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda op: layers.relu(op.inputs[0]), "never settles"),
        (lambda op: op.inputs[0][:, :2], r"replaced f32\[n,4\] with f32\[n,2\]"),
        (lambda op: None, "must return Variables or Skip"),
        (lambda op: op.inputs[0] * gd.parameter("new", 1.0), "needs reads_weights"),
    ],
)
def test_a_faulty_rule_is_reported(function, message):
    program = gd.parse(DECLARATIONS + "%y = relu(%x)")
    with pytest.raises((ValueError, TypeError), match=message):
        gd.rule(ops.relu)(function)(program)
    assert list(program.state) == ["w", "b"]
