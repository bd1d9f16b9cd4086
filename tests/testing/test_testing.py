"""The assertions must fail when they should, and say why."""

import pickle

import numpy as np
import pytest
from support import assert_same_state, batch, classifier

import graphdrop as gd
from graphdrop import layers, ops, passes
from graphdrop.testing import (
    assert_gradients,
    assert_graph,
    assert_pass,
    assert_same_outputs,
    diff,
    made_up_feeds,
    op_counts,
)

X = "input %x: f32[n,4]\n"
FORK = X + "%0 = exp(%x)\n%1 = sin(%x)\n%2 = relu(%0)\n%3 = relu(%1)\n%y = subtract(%2, %3)"


@gd.rule(ops.dropout)
def scale_by_p(op):
    return layers.scale(op.inputs[0], op.attrs["dropout_prob"])


def of_x(body):
    return gd.parse(X + body)


def test_op_counts():
    counts = op_counts(gd.parse(FORK))
    assert (counts["relu"], counts["dropout"], counts.total()) == (2, 0, 5)


def test_assert_graph_ignores_numbering_and_the_order_of_independent_ops():
    body = "%3 = sin(%x)\n%0 = relu(%3)\n%9 = exp(%x)\n%1 = relu(%9)\n%y = subtract(%1, %0)"
    assert_graph(gd.parse(FORK), body)
    assert_graph(gd.parse(FORK), "program(seed=5)\n" + body)
    training = classifier(gd.optimizer.Adam())
    assert_graph(training, str(training))


@pytest.mark.parametrize(
    "expected",
    [
        FORK.replace("%2, %3", "%3, %2"),
        FORK.replace("relu(%1)", "relu(%0)"),
        FORK.replace("%y", "%z"),
        FORK.replace("n,4", "n,5"),
        FORK + "\noutput %y, %0",
        "parameter %w: f32[2]\n" + FORK,
        "program(is_test=True)\n" + FORK,
    ],
)
def test_assert_graph_sees_each_kind_of_difference(expected):
    with pytest.raises(AssertionError):
        assert_graph(gd.parse(FORK), expected)


def test_a_name_counts_only_if_both_graphs_give_one():
    hidden, other = FORK.replace("%0", "%hidden"), FORK.replace("%0", "%other")
    assert_graph(gd.parse(FORK), hidden)
    assert_graph(gd.parse(hidden), FORK)
    assert diff(gd.parse(FORK), gd.parse(hidden))
    for wrong in (other, FORK.replace("%1", "%hidden"), other.replace("%2, %3", "%3, %2")):
        with pytest.raises(AssertionError):
            assert_graph(gd.parse(hidden), wrong)


def test_a_failed_assert_graph_reads_as_a_short_diff():
    chain = [f"%{i + 1} = tanh(%{i})" for i in range(200)]
    text = "\n".join(["%0 = relu(%x)", *chain])
    with pytest.raises(AssertionError) as failure:
        assert_graph(of_x(text), text.replace("%100 = tanh", "%100 = sin"))
    assert str(failure.value).splitlines() == [
        "the graphs differ (- expected, + actual):",
        "  ...",
        "  %99: f32[n,4] = tanh(%98)",
        "- %100: f32[n,4] = sin(%99)",
        "+ %100: f32[n,4] = tanh(%99)",
        "  %101: f32[n,4] = tanh(%100)",
        "  ...",
    ]


def test_diff_sees_into_large_constants():
    def holding(last):
        with gd.program_guard(gd.Program()) as program:
            gd.constant([0.0] * 999 + [last])
        return program

    assert not diff(holding(1), holding(1))
    assert diff(holding(1), holding(2)).summary == "~1 constant"


@pytest.mark.parametrize("detach", [lambda p: p, lambda p: gd.parse(str(p))], ids=["pass", "text"])
def test_diff_tells_removed_added_and_changed_ops_apart(detach):
    before = classifier().clone(for_test=True)
    simplified = passes.simplify_dropout(before)
    assert diff(before, detach(simplified)).summary == "-2 dropout, +2 scale"
    assert diff(classifier(), detach(before)).summary == "~2 dropout"
    folded = detach(passes.fold_scale(simplified))
    assert diff(simplified, folded).summary == "-2 scale, ~2 fc"
    assert not diff(folded, passes.fold_scale(simplified))


def test_a_right_pass_an_idle_one_and_one_that_scales_by_p():
    before = classifier().clone(for_test=True)
    before.outputs = ["logits"]
    assert_pass(passes.simplify_dropout, before)
    with pytest.raises(AssertionError, match=r"(?s)merge_duplicates made no change.*no earlier op"):
        assert_pass(passes.merge_duplicates, before)
    wrong = r"(?s)after scale_by_p, the output 'logits' differs.*largest error \d.* at \[\d, \d\]"
    with pytest.raises(AssertionError, match=wrong):
        assert_pass(gd.Pipeline([passes.prune, scale_by_p, passes.fold_scale]), before)
    with pytest.raises(AssertionError, match=r"(?s)- %0.*scale=0.8.*\+ %0.*scale=0.2"):
        assert_graph(scale_by_p(before), str(passes.simplify_dropout(before)))
    with pytest.raises(AssertionError, match="simplify_dropout changed the graph"):
        assert_pass(passes.simplify_dropout, before, changes=False)


def test_a_pass_must_leave_its_input_and_keep_its_outputs():
    def in_place(program):
        program.state["hidden.b"] = program.state["hidden.b"] + 1
        return program.clone()

    with pytest.raises(AssertionError, match="in_place changed its input"):
        assert_pass(in_place, classifier())
    with pytest.raises(
        AssertionError, match=r"changed the outputs from \['loss'\] to \['hidden'\]"
    ):
        assert_pass(lambda program: passes.prune(program, "hidden"), classifier())


def test_the_failure_names_the_output_and_its_largest_error():
    before, after = (of_x(f"%same = exp(%x)\n%y = scale(%x, scale={s})") for s in (2, 3))
    with pytest.raises(AssertionError) as failure:
        assert_same_outputs(before, after, {"x": [[0, 1, -5, 2]]}, rtol=0, atol=1.5)
    assert str(failure.value).splitlines() == [
        "the output 'y' differs in 2 of 4 elements (rtol=0, atol=1.5)",
        "  largest error 5 at [0, 2]: expected -10.0, got -15.0",
        "  fed x: [1, 4]",
    ]


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ("%y = scale(%x, scale=1e-9)", "%y = scale(%x, scale=1.01e-9)", "differs"),
        ("%y = abs(%x)", "%y = sqrt(%x)", "got nan"),
        ("%0 = relu(%x)", "%7 = abs(%x)", "differs"),
        ("%y = reduce_sum(%x)", "%y = reduce_sum(%x, keep_dim=True)", r"is f32\[1,1\], but was"),
        ("%y = relu(%x)", '%y = cast(%x, dtype="float64")', "is f64"),
        ("%y = argmax(%x)", "%y = argmin(%x)", "differs"),
        ("%y = relu(%x)", "%z = relu(%x)", "no value named 'z'"),
        ("%y = relu(%x)", "%0 = reshape(%x, shape=[3, 4])\n%y = relu(%0)", "the second fails"),
        ("%y = reduce_max(%x, dim=0)", "%y = reduce_min(%x, dim=0)", "differs"),
        ("", "", "nothing to compare"),
        ("%y = slice(%x, axes=[1], starts=[0], ends=[0])", None, "nothing to compare"),
        ("%0 = scale(%x, scale=0, bias=-1)\n%y = log(%0)\n%z = exp(%x)", None, "'y' is NaN"),
        ("%y = dropout(%x, dropout_prob=0.3)", "%y = dropout(%x, dropout_prob=0.3, stream=1)", "y"),
    ],
)
def test_assert_same_outputs_fails(before, after, message):
    with pytest.raises(AssertionError, match=message):
        assert_same_outputs(of_x(before), of_x(before if after is None else after))


def test_a_few_huge_entries_do_not_hide_the_rest():
    body = '%0 = constant(value=array("f32[4]", [-1e30, 0, 0, {}]))\n%y = add(%x, %0)'
    with pytest.raises(AssertionError, match="differs"):
        assert_same_outputs(of_x(body.format(0)), of_x(body.format(0.01)))


def test_it_replays_masks_and_changes_no_state():
    training = classifier(gd.optimizer.Adam())
    gd.Executor(jit=False).run(training, batch())
    monte_carlo = training.clone(keep_dropout=True)
    later = monte_carlo.clone()
    later.draws, state = 9, training.state.snapshot()
    assert assert_same_outputs(training, training.clone()).feeds == 3
    assert assert_same_outputs(monte_carlo, later, batch()).feeds == 1
    assert_gradients(training)
    assert_same_state(training.state.snapshot(), state)
    assert (monte_carlo.draws, later.draws) == (0, 9)
    with pytest.raises(AssertionError, match="only one is a test program"):
        assert_same_outputs(training, gd.optimize_for_inference(training))


def test_it_compares_what_training_programs_update():
    slow, fast = (classifier(gd.optimizer.SGD(rate)) for rate in (0.1, 0.11))
    assert_same_outputs(slow, fast, fetch_list=["loss"])
    for other in (fast, classifier()):
        with pytest.raises(AssertionError, match="the updated 'hidden.w' differs"):
            assert_same_outputs(slow, other)


def test_made_up_tokens_masks_labels_and_rates_are_valid(program):
    ids, types, keep = (gd.data(name, [None, None], "int64") for name in ("ids", "types", "keep"))
    h = layers.embedding(ids, [50, 4]) + layers.embedding(types, [2, 4])
    h += gd.parameter("positions", np.ones([6, 4], "float32"))[: ids.shape[1]]
    h += ((1 - keep).astype("float32") * -3e38)[..., None]
    h = layers.dropout(layers.reduce_max(h, dim=1), gd.data("p", []))
    layers.softmax_with_cross_entropy(h, gd.data("label", [None], "int32"))
    feeds = made_up_feeds(program)
    assert [len(feed["ids"]) for feed in feeds] == [3, 1, 8]
    for feed in feeds:
        assert np.isfinite(gd.Executor(jit=False).run(program, feed)).all()
    seen = {name: set(np.concatenate([f[name].ravel() for f in feeds])) for name in feeds[0]}
    assert seen["types"] == seen["keep"] == {0, 1}
    assert len(seen["ids"]) > 20
    assert seen["label"] == {0, 1, 2, 3}


def test_made_up_sizes_fit_the_ops(program):
    image = gd.data("image", [None, 3, None, None])
    pooled = layers.pool2d(layers.conv2d(image, 2, 11, stride=4), 3, pool_stride=2)
    gd.ops.fc(pooled, gd.parameter("w", np.ones([2 * 6 * 6, 5], "float32")))
    layers.reshape(gd.data("flat", [None]), [100, 100])
    for feed in made_up_feeds(program):
        gd.Executor(jit=False).run(program, feed)


def test_made_up_feeds_complete_a_given_one_or_say_that_they_cannot():
    (feed, *_) = made_up_feeds(classifier(), given={"x": np.ones([11, 20])})
    assert (feed["x"].min(), feed["y"].shape) == (1, (11,))
    with pytest.raises(ValueError, match=r"cannot make up sizes with 4\*n == 6, which reshape"):
        made_up_feeds(of_x("%y = reshape(%x, shape=[6])"))
    with pytest.raises(ValueError, match="no input named 'z'"):
        made_up_feeds(classifier(), given={"z": 1})


def test_assert_gradients_accepts_right_ones(program):
    x = layers.dropout(gd.data("x", [None, 2]), gd.data("p", []))
    h = layers.batch_norm(layers.fc(x, 3, act="relu"), epsilon=0.1)
    layers.log(layers.softmax(h * gd.constant([1.0, 2, 3])))
    assert_gradients(program)


@pytest.mark.parametrize(
    "gradient",
    [
        lambda g, y, x: [g * 2.001 * x],
        lambda g, y, x: [2 * x],
        lambda g, y, x: [g[::-1] * 2 * x],
        lambda g, y, x: [None],
    ],
)
def test_assert_gradients_refuses_wrong_ones(program, gradient):
    @gd.op(grad=gradient)
    def squared(x):
        return x * x

    squared(gd.parameter("w", [1.0, 2.0, 3.0])) * gd.data("x", [None, 3])
    assert_gradients(program, inputs=["x"])
    with pytest.raises(AssertionError, match="the gradient for 'w' is wrong"):
        assert_gradients(program)


@pytest.mark.parametrize("body", ["%y = argmax(%x)", "%0 = scale(%x, bias=-99)\n%y = log(%0)"])
def test_assert_gradients_fails_with_nothing_to_check(body):
    with pytest.raises(AssertionError, match="nothing to check"):
        assert_gradients(of_x(body))


def test_a_failure_names_the_first_value_whose_difference_lasts():
    text = """
        input %x: f32[n]
        %lost = scale(%x, scale={})
        %0 = abs(%lost)
        %{} = scale(%0, scale={})
        %2 = tanh(%{})
        %y = add(%2, %x)
    """
    before, after = gd.parse(text.format(1, 1, 2, 1)), gd.parse(text.format(-1, 7, 3, 7))
    with pytest.raises(AssertionError) as error:
        gd.testing.assert_same_outputs(before, after)
    assert "the first value that differs is '7'" in str(error.value)
    assert "before: %1: f32[n] = scale(%0, scale=2" in str(error.value)


def test_a_failure_names_the_pass_and_the_weight_or_gradient_at_fault(program):
    loss = layers.mean(layers.tanh(layers.fc(gd.data("x", [None, 3]), 2, name="fc")))
    other = pickle.loads(pickle.dumps(program))
    other.state["fc.b"] = [1, 0]
    with pytest.raises(AssertionError, match=r"first value that differs is 'fc\.b'"):
        gd.testing.assert_same_outputs(program, other)
    gd.optimizer.SGD(0.1).minimize(loss)

    @gd.rule("transpose")
    def spoil(op):
        return op.inputs[0].T * 2 if op.outputs[0].name in program.variables else None

    pipeline = gd.Pipeline([gd.passes.remove_identities, spoil, gd.passes.merge_scales])
    with pytest.raises(
        AssertionError, match=r"(?s)after spoil, the updated 'fc.w'.*= transpose\(%x"
    ):
        gd.testing.assert_pass(pipeline, program)
