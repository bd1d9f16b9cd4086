import warnings

import numpy as np
import pytest
from support import DOWNGRADE, UPSCALE, batch, classifier, op_types

import graphdrop as gd
from graphdrop import layers, passes
from graphdrop.schedules import Exponential
from graphdrop.testing import assert_pass, assert_same_outputs, op_counts

X = {"x": np.random.default_rng(0).standard_normal((5, 4)).astype("float32")}
FILL = 'fill_constant(shape=[], dtype="float32", value='
SCHEDULE = Exponential("iteration", 0.5, 0.9)
DECLARATIONS = """
program(is_test=True)
input %x: f32[n,4]
parameter %w: f32[4,4]
parameter %b: f32[4]
"""


def applied(graph_pass, before, expected=None, changes=True):
    """`assert_pass`, and that every name that survives keeps its value."""
    before = gd.parse(DECLARATIONS + before) if isinstance(before, str) else before
    after = assert_pass(graph_pass, before, expected, changes=changes)
    surviving = [name for name in after.variables if name in before.variables]
    assert_same_outputs(before, after, fetch_list=surviving)
    return after


@pytest.mark.parametrize(
    ("implementation", "expected"),
    [(DOWNGRADE, ["scale", "fc", "relu", "scale", "fc"]), (UPSCALE, ["fc", "relu", "fc"])],
)
def test_simplify_dropout(implementation, expected):
    before = classifier(implementation=implementation).clone(for_test=True)
    after = applied(passes.simplify_dropout, before)
    assert op_types(after)[:-2] == expected
    assert after.state is before.state


def test_simplify_dropout_leaves_a_live_op():
    applied(passes.simplify_dropout, classifier(gd.optimizer.Adam()), changes=False)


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
        ("%0 = fc(%x, %w, %b)\n%1 = scale(%0, scale=0.7)\n%y = fc(%1, %w, %b)", 1),
        ("%0 = scale(%x, scale=0.7)\n%y = fc(%0, %w)\n%z = fc(%0, %w, %b)", 1),
        ("%0 = scale(%x, scale=0.7)\n%y = fc(%0, %w)\n%z = matmul(%0, %b)", 0),
        ("%0 = scale(%x, scale=0.7, bias=1)\n%y = fc(%0, %w, %b)", 1),
        ("%0 = scale(%x, scale=-0.7)\n%1 = relu(%0)\n%y = fc(%1, %w, %b)", 1),
        ("%0 = fc(%x, %w, %b)\n%1 = tanh(%0)\n%y = scale(%1, scale=0.7)", 1),
        ("%h = fc(%x, %w, %b)\n%y = scale(%h, scale=0.7)\noutput %h, %y", 1),
        ("%0 = fc(%x, %w, %b)\n%1 = scale(%0, scale=0.7)\n%y = add(%0, %1)", 1),
    ],
)
def test_fold_scale(body, scales_left):
    after = applied(passes.fold_scale, body, changes=not scales_left)
    assert op_counts(after)["scale"] == scales_left
    assert set(after.state) == {variable.name for variable in after.parameters()}


def test_fold_scale_leaves_a_weight_that_trains(program):
    loss = layers.mean(layers.fc(layers.scale(gd.data("x", [None, 4]), 0.5), 3))
    gd.optimizer.SGD(0.1).minimize(loss)
    applied(passes.fold_scale, program, changes=False)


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


def test_leftover_randomness_is_reported(program):
    x = gd.data("x", [3])
    layers.dropout(x, 0.3) + gd.ops.uniform_draws(shape=[3]).astype("float32")
    with pytest.warns(
        UserWarning, match=r"(?s)still random: its uniform_draws.*test_passes"
    ) as seen:
        gd.optimize_for_inference(program)
    assert [warning.filename for warning in seen] == [__file__]
    with warnings.catch_warnings(action="error"):
        gd.optimize_for_inference(program, keep_dropout=True)


@pytest.mark.parametrize(
    "line",
    [
        "%0 = identity(%x)",
        "%0 = scale(%x, scale=1)",
        '%0 = cast(%x, dtype="float32")',
        "%0 = reshape(%x, shape=[n, 4])",
        "%0 = broadcast_to(%x, shape=[n, 4])",
        "%0 = transpose(%x, perm=[0, -1])",
        "%0 = concat(%x)",
        "%0 = slice(%x, axes=[1], starts=[0], ends=[9])",
        f"%1 = {FILL}1)\n%0 = multiply(%1, %x)",
        f"%1 = {FILL}0)\n%0 = subtract(%x, %1)",
        '%1 = fill_constant(shape=[], dtype="bool", value=True)\n%2 = exp(%x)\n'
        "%0 = where(%1, %x, %2)",
        '%1 = fill_constant(shape=[], dtype="bool", value=False)\n%2 = exp(%x)\n'
        "%0 = where(%1, %2, %x)",
    ],
)
def test_remove_identities(line):
    applied(passes.remove_identities, f"{line}\n%y = tanh(%0)", "%y = tanh(%x)")


@pytest.mark.parametrize(
    "body",
    [
        "%y = identity(%x)",
        "%h = relu(%x)\n%y = identity(%h)",
        "%y = stop_gradient(%x)",
        "%y = scale(%x, scale=1, bias=1)",
        "%y = transpose(%w, perm=[1, 0])",
        "%y = slice(%w, axes=[0], starts=[None], ends=[None], strides=[-1])",
        f"%1 = {FILL}0)\n%y = subtract(%1, %x)",
        '%1 = fill_constant(shape=[4, 4], dtype="float32", value=1)\n%y = multiply(%b, %1)',
    ],
)
def test_remove_identities_leaves_what_only_looks_like_one(body):
    applied(passes.remove_identities, body, changes=False)


@pytest.mark.parametrize(
    ("graph_pass", "first", "second", "expected"),
    [
        (
            passes.merge_scales,
            "scale=2, bias=1",
            "scale=3, bias=4",
            "scale(%t, scale=6.0, bias=7.0)",
        ),
        (
            passes.merge_scales,
            "scale=2, bias=1, bias_after_scale=False",
            "scale=3, bias=4, bias_after_scale=False",
            "scale(%t, scale=6.0, bias=18.0)",
        ),
        (passes.merge_scales, "scale=4", "scale=0.25", "identity(%t)"),
        (passes.merge_scales, "scale=1e-30", "scale=1e-30", None),
        (passes.merge_scales, "bias=1e7", "bias=-1e7", None),
        (passes.merge_reshapes, "shape=[6 * n]", "shape=[n, 6]", "reshape(%t, shape=[n, 6])"),
        (passes.merge_reshapes, "shape=[6 * n]", "shape=[n, 2, 3]", "identity(%t)"),
        (
            passes.merge_transposes,
            "perm=[1, 0, 2]",
            "perm=[0, 2, 1]",
            "transpose(%t, perm=[1, 2, 0])",
        ),
        (passes.merge_transposes, "perm=[1, -1, 0]", "perm=[-1, 0, 1]", "identity(%t)"),
    ],
)
def test_merging_a_pair(graph_pass, first, second, expected):
    (kind,) = (definition.name for definition in graph_pass.types)
    text = f"input %t: f32[n,2,3]\n%0 = {kind}(%t, {first})\n%y = {kind}(%0, {second})"
    applied(graph_pass, text, expected and f"%y = {expected}", changes=bool(expected))
    applied(graph_pass, f"{text}\noutput %y, %0", changes=False)
    applied(graph_pass, f"{text}\n%z = relu(%0)", changes=False)


def test_integer_scales_round_so_they_stay_apart():
    body = "input %i: i64[n]\n%0 = scale(%i, scale=0.5)\n%y = scale(%0, scale=2)"
    applied(passes.merge_scales, body, changes=False)


def test_merge_duplicates():
    body = """
        %0 = fc(%x, %w, %b)
        %1 = fc(%x, %w, %b)
        %2 = fc(%x, %w)
        %y = softmax(%0)
        %z = softmax(%1)
        %other_axis = softmax(%1, axis=0)
        %third = softmax(%1)
    """
    expected = """
        %0 = fc(%x, %w, %b)
        %2 = fc(%x, %w)
        %y = softmax(%0)
        %z = identity(%y)
        %other_axis = softmax(%0, axis=0)
        %third = identity(%y)
        output %2, %y, %z, %other_axis, %third
    """
    applied(passes.merge_duplicates, body, expected)


def test_two_dropouts_stay_two_draws(program):
    x = gd.data("x", [10_000])
    a, b = layers.dropout(x, 0.5), layers.dropout(x, 0.5)
    applied(passes.merge_duplicates, program, changes=False)
    model = gd.optimize_for_inference(program, [a, b], keep_dropout=True)
    first, second = gd.Executor(jit=False).run(model, {"x": np.ones(10_000)})
    assert np.mean(first == second) == pytest.approx(0.5, abs=0.025)


def test_fold_constants():
    before = gd.parse(f"""{DECLARATIONS}
        %0 = iota(shape=[4])
        %1 = cast(%0, dtype="float32")
        %2 = scale(%1, scale=2, bias=1)
        %total = reduce_sum(%2)
        %3 = exp(%b)
        %y = add(%3, %2)
    """)
    expected = """
        %2 = constant(value=array("f32[4]", [1, 3, 5, 7]))
        %total = fill_constant(shape=[], dtype="float32", value=16.0)
        %3 = exp(%b)
        %y = add(%3, %2)
    """
    assert applied(passes.fold_constants, before, expected).state is before.state


def with_a_huge_value(h, _):
    return layers.reduce_sum(layers.sin(layers.broadcast_to(h, [10**10, 4])), 0), None


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda c, x: layers.dropout(c, 0.5), "new draws"),
        (lambda c, x: layers.dropout(c, SCHEDULE, is_test=True), "the step"),
        (lambda c, x: layers.broadcast_to(c, x.shape), "run-time size"),
        (lambda c, x: layers.gather(c, gd.constant([7])), "it would fail: index 7"),
        (lambda c, x: layers.broadcast_to(c, [10**12, 4]), "more bytes"),
        (lambda c, x: gd.constant(np.ones([500, 1])) + gd.constant(np.ones(500)), "more bytes"),
        (lambda c, x: layers.reduce_sum(gd.ops.iota(shape=[10**15])), "not all constant"),
        (lambda c, x: layers.scan(with_a_huge_value, c, length=2)[0], "computing it"),
    ],
)
def test_fold_constants_says_why_it_leaves_an_op(build, reason):
    y = build(gd.constant([1.0, 2, 3, 4]), gd.data("x", [None, 4]))
    trace = gd.Pipeline([passes.fold_constants]).trace(y.program)
    assert trace.after.var(y).producer.type == y.producer.type
    assert reason in trace.why(y)


def test_fold_weights_stores_what_replaces_a_weight_but_no_second_copy(program):
    generator, x = np.random.default_rng(0), gd.data("x", [None, 64])
    own, tied = (gd.parameter(n, generator.random((64, 64), "float32")) for n in ("own", "tied"))
    x @ layers.scale(own.T, 2) @ tied @ tied.T
    after = applied(passes.fold_weights, program)
    assert op_counts(after) == {"matmul": 3, "transpose": 1}
    assert set(after.state) == {"own.folded", "tied"}
    np.testing.assert_array_equal(after.state["own.folded"], 2 * program.state["own"].T)


def test_fold_weights_leaves_a_weight_that_trains(program):
    gd.optimizer.SGD(0.1).minimize(layers.mean(layers.exp(gd.parameter("w", [1.0, 2.0]))))
    applied(passes.fold_weights, program, changes=False)


@pytest.mark.parametrize(
    ("graph_pass", "step", "ops_left"),
    [
        (passes.merge_scales, lambda x: layers.scale(x, 1.001), 2),
        (passes.merge_transposes, lambda x: x.T, 1),
        (passes.remove_identities, layers.identity, 1),
        (passes.merge_duplicates, layers.tanh, 151),
    ],
)
def test_long_chains_settle(program, graph_pass, step, ops_left):
    ends = [gd.data("x", [3, 3])] * 2
    for _ in range(150):
        ends = [step(x) for x in ends]
    ends[0] + ends[1]
    tidy = gd.Pipeline([graph_pass, passes.merge_duplicates])
    assert len(applied(tidy, program).ops) == ops_left


def test_a_long_chain_of_constants_folds(program):
    total = gd.constant(0)
    for _ in range(150):
        total += 1
    assert [op.attrs["value"] for op in applied(passes.fold_constants, program).ops] == [150]


def test_an_update_that_a_rule_builds_is_kept(exe):
    @gd.rule("relu")
    def remember_input(op):
        (x,) = op.inputs
        gd.ops.assign.apply(x.program.var("seen"), x)
        return gd.layers.abs(x)

    after = remember_input(gd.parse("input %x: f32[2]\nstate %seen: f32[2]\n%y = relu(%x)"))
    exe.run(after, {"x": [-1, 2]})
    assert after.state["seen"].tolist() == [-1, 2]
