"""Rules of one's own, pipelines and their traces."""

import cProfile
import functools
import pstats
import subprocess
import sys

import numpy as np
import pytest
from support import ROOT, classifier, op_types

import graphdrop as gd
from graphdrop import layers, ops, passes
from graphdrop.passes.inference import SIMPLIFICATIONS
from graphdrop.testing import op_counts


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
        (lambda op: layers.relu(layers.relu(op.inputs[0])), "never settles"),
        (lambda op: op.inputs[0][:, :2], r"replaced f32\[n,4\] with f32\[n,2\]"),
        (lambda op: op, "must return a Variable per result, or Skip"),
        (lambda op: op.inputs[0] * gd.parameter("new", 1.0), "needs reads_weights"),
    ],
)
def test_a_faulty_rule_is_reported(function, message):
    program = gd.parse("input %x: f32[n,4]\n%y = relu(%x)")
    with pytest.raises((ValueError, TypeError), match=message):
        gd.rule(ops.relu)(function)(program)
    assert not program.state


@pytest.mark.parametrize("tidy", SIMPLIFICATIONS.passes, ids=lambda tidy: tidy.__name__)
def test_tidying_does_not_hide_that_an_op_has_a_gradient(program, tidy):
    x, w = gd.data("x", [4]), gd.parameter("w", np.ones(4, "float32"))
    spare, total = x + w, x + w
    loss = layers.mean(layers.scale(layers.scale(total, 2), 3))
    gd.optimizer.SGD(0.1).minimize(loss)
    program.outputs = [loss, layers.relu(spare)]
    for kind in (ops.add, ops.scale):
        with pytest.raises(ValueError, match="run it before minimize"):
            gd.rule(kind)(lambda op: layers.tanh(op.inputs[0]))(tidy(program))


def test_a_rule_may_take_many_sweeps_while_the_program_shrinks():
    @gd.rule(ops.abs)
    def absorb_negation(op):
        before = op.inputs[0].producer
        return layers.abs(before.inputs[0]) if before else gd.Skip("it reads the input")

    x = gd.data("x", [4])
    for _ in range(120):
        x = -x
    assert op_types(absorb_negation(abs(x).program)) == ["abs"]


def test_a_trace_has_each_passs_program_changes_and_time():
    before = classifier(gd.optimizer.Adam())
    trace = passes.trace_inference(before, ["logits"])
    step = trace["simplify_dropout"]
    assert [op.type for op in step.diff.removed] == ["dropout", "dropout"]
    assert [op.type for op in step.diff.added] == ["scale", "scale"]
    assert (op_counts(step.before)["dropout"], op_counts(step.after)["dropout"]) == (2, 0)
    assert step.seconds > 0
    assert trace[0].before is before
    assert op_types(trace.after) == ["fc", "relu", "fc"]
    rows = {row.split()[0]: row for row in str(trace).splitlines()}
    assert rows["fold_scale"].endswith("-2 scale, ~2 fc")
    assert rows["merge_duplicates"].endswith("no change")


def test_a_trace_says_why_a_dropout_is_still_there(program):
    kept = layers.dropout(layers.dropout(gd.data("x", [4]), 0.1, is_test=True, name="gone"), 0.3)
    trace = gd.Pipeline([passes.simplify_dropout]).trace(program)
    answer = trace.why("dropout")
    assert "simplify_dropout: it still draws a mask" in answer
    assert f"built at {kept.location}" in answer
    assert answer == trace.why(kept) == trace.why(kept.name) == trace.why(kept.producer)
    assert trace.why("gone").endswith("no rule applies to it")
    assert trace.why("relu") == "no op is left for 'relu'"
    with pytest.raises(ValueError, match="closest are .'dropout'"):
        trace.why("dropuot")


def test_a_pipeline_names_the_pass_that_broke_the_program():
    def reverse(program):
        broken = program.clone()
        broken._ops.reverse()
        return broken

    pipeline = gd.Pipeline([passes.merge_duplicates, reverse, passes.prune])
    with pytest.raises(gd.VerifyError, match=r"the pass reverse broke.*read before it is computed"):
        pipeline(classifier())


def test_a_pipeline_names_the_pass_that_fails_or_returns_nothing():
    def forgetful(program):
        program.clone()

    with pytest.raises(TypeError, match="the pass forgetful must return a Program, not NoneType"):
        gd.Pipeline([forgetful])(classifier())
    with pytest.raises(ValueError, match=r"(?s)no value named 'typo'.*in the pass prune"):
        gd.Pipeline([functools.partial(passes.prune, fetch_list="typo")])(classifier())
    with pytest.raises(TypeError, match="a pass is a function"):
        gd.Pipeline(["prune"])


def test_the_custom_pass_examples_own_tests_pass():
    command = [sys.executable, "-m", "pytest", "-q", "examples/test_custom_pass.py"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stdout


def test_the_work_of_optimizing_grows_linearly():
    def calls(blocks):
        with gd.program_guard(gd.Program(seed=1)) as program:
            h = gd.data("x", [None, 4])
            for _ in range(blocks):
                h = layers.batch_norm(layers.fc(layers.dropout(h, 0.1), 4)).T.T
                h = layers.tanh(h) + layers.tanh(h) * layers.exp(gd.constant(0.0))
        with cProfile.Profile() as profile:
            str(passes.trace_inference(program))
        return pstats.Stats(profile).total_calls

    calls(1)  # Fills the caches.
    assert calls(20) < 4.1 * calls(5)


@pytest.mark.parametrize(
    "decorator", [gd.rule, gd.rule(), gd.rule("relu"), gd.rule(layers.relu), gd.rule(ops.relu)]
)
def test_a_rule_names_its_ops_in_any_way_and_may_decline_with_none(decorator):
    @decorator
    def use_tanh(op):
        if op.type == "relu":
            return layers.tanh(op.inputs[0])

    program = gd.parse("input %x: f32[4]\n%0 = relu(%x)\n%y = exp(%0)")
    assert op_types(use_tanh(program)) == ["tanh", "exp"]


def test_a_misspelt_type_of_op_is_refused():
    with pytest.raises(ValueError, match="closest are .'dropout'"):
        gd.rule("dropuot")


@pytest.mark.parametrize("tidy", SIMPLIFICATIONS.passes, ids=lambda tidy: tidy.__name__)
def test_a_pass_that_changes_nothing_still_gives_a_program_of_its_own(tidy):
    program = gd.parse("input %x: f32[n,4]\nparameter %w: f32[4]\n%y = add(%x, %w)")
    is_snapshot = tidy is passes.fold_scale or getattr(tidy, "reads_weights", False)
    for run in (tidy, gd.Pipeline([tidy]), gd.Pipeline([passes.merge_duplicates, tidy])):
        result = run(program)
        assert result is not program
        assert (result.state is not program.state) == is_snapshot


def test_each_program_of_a_trace_keeps_its_own_weights():
    trace = passes.trace_inference(classifier(), ["logits"])
    for step in trace.steps:
        gd.testing.assert_same_outputs(step.after, trace.after)


def test_a_rule_may_declare_an_input():
    @gd.rule("dropout")
    def feed_the_rate(op):
        if len(op.inputs) == 1:
            return layers.dropout(op.inputs[0], gd.data("p", []))

    program = gd.parse("input %x: f32[4]\n%y = dropout(%x, dropout_prob=0.5)")
    (y,) = gd.Executor(jit=False).run(feed_the_rate(program), {"x": np.ones(4), "p": 0.0})
    assert y.tolist() == [1, 1, 1, 1]


def test_a_rebuilt_dropout_keeps_its_mask_and_a_new_one_is_refused_under_a_gradient(program):
    layers.dropout(gd.data("x", [None, 8]), 0.5)
    h = layers.fc(program.outputs[0], 8)
    loss = layers.mean(layers.relu(layers.dropout(h, gd.data("rate", []))))

    def moved(build):
        @gd.rule("relu", preserves_values=True)
        def move(op):
            dropout = op.inputs[0].producer
            if dropout.type == "dropout":
                return build(dropout, layers.relu(dropout.inputs[0]))

        return move

    fresh = moved(lambda dropout, x: layers.dropout(x, dropout.inputs[1]))
    with pytest.raises(AssertionError, match="after move, the output"):
        gd.testing.assert_pass(fresh, program, feed={"rate": 0.5})
    gd.optimizer.SGD(0.1).minimize(loss)
    gd.testing.assert_pass(moved(gd.rewrite.rebuilt), program, feed={"rate": 0.5})
    with pytest.raises(ValueError, match="move gives dropout a new mask.*rewrite.rebuilt"):
        fresh(program)
