import pickle

import numpy as np
import pytest
from support import assert_same_state

import graphdrop as gd
from graphdrop import layers

INF, NAN = np.inf, np.nan
SEEN = np.array([[True, False], [True, True]])
X = [[0, 1], [2, 100]]


def found_in(build, exe=None, **feed):
    feed = {"x": X} | feed
    build(*(gd.data(name, [None, 2]) for name in feed))
    return gd.find_non_finite(exe or gd.Executor(), gd.default_main_program(), feed)


def test_it_names_the_op_its_line_and_its_inputs_ranges(exe):
    found = found_in(lambda x: layers.softmax(layers.exp(x, name="y") * 0), exe)
    assert found.op is gd.default_main_program().var("y").producer
    assert str(found).split("\n  ") == [
        "exp makes an infinity",
        "%y: f32[n0,2] = exp(%x)",
        "%x is 0 to 100",
        f"built at {found.op.location}",
    ]
    assert found.op.location.startswith(__file__)


CULPRITS = {
    "log": lambda x: x * layers.log(x),
    "sqrt": lambda x: layers.softmax(layers.where(SEEN, layers.sqrt(x - 1), -INF)),
    "exp": lambda x: layers.tanh(layers.exp(x)),
    "divide": lambda x: 1 / (1 + layers.exp(x)) + x / x,
    "cast": lambda x: (x * 1e3).astype("float16"),
    "softmax": lambda x: layers.softmax(layers.where(x > 1, x, -INF)),
    "multiply": lambda x: x * layers.where(x > 1, x, -INF),
    "acos": lambda x: layers.binary_cross_entropy(layers.acos(x), x * 0),
    "asin": lambda x: layers.argmax(layers.asin(x)),
}


@pytest.mark.parametrize("culprit", CULPRITS)
def test_the_cause_is_told_from_what_follows_and_from_what_does_no_harm(culprit):
    assert found_in(CULPRITS[culprit]).op.type == culprit


@pytest.mark.parametrize(
    "build",
    [
        lambda x, mask: layers.softmax(x + mask),
        lambda x, mask: layers.softmax(x + np.where(SEEN, 0, -INF)),
        lambda x, mask: layers.softmax(x + layers.log(layers.exp(mask))),
        lambda x, mask: layers.log_softmax(layers.where(SEEN, x, -INF)),
        lambda x, mask: layers.where(x > 1, layers.sqrt(x - 1), 0),
        lambda x, mask: layers.pad(x, [0, 0, 1, 0], -INF),
        lambda x, mask: x[:0] + layers.reduce_sum(layers.cast(x > 1, "int64")),
    ],
)
def test_what_is_meant_is_passed_over(build):
    assert found_in(build, mask=np.where(SEEN, 0, -INF)) is None


def test_a_fed_mask_does_not_take_the_blame():
    mask = np.where(SEEN, 0, -INF)
    assert found_in(lambda x, m: layers.softmax(m + layers.exp(x)), mask=mask).op.type == "exp"


@pytest.mark.parametrize("bad", [NAN, INF, -INF])
def test_a_feed_or_weight_that_holds_one_is_named(program, bad):
    found = found_in(lambda x: layers.fc(x, 2, name="fc"), x=[[1, bad]])
    assert (found.op, found.value.name) == (None, "x")
    assert str(found).startswith("the feed 'x' already holds")
    program.state["fc.b"] = [bad, 0]
    assert "the parameter 'fc.b'" in str(gd.find_non_finite(gd.Executor(), program, {"x": X}))


def test_a_gradient_is_looked_at_even_if_nothing_reads_it():
    found = found_in(lambda x: gd.gradients(layers.sqrt(x, name="root"), x))
    assert (found.op.role, found.op.origin.serves) == ("backward", "root")


def test_it_sees_the_next_steps_masks_and_updates_and_changes_nothing(exe, program):
    kept = layers.dropout(gd.parameter("w", [1.0]), 0.5)
    gd.optimizer.SGD(1e-3).minimize(layers.log(kept))
    verdicts = set()
    for step in range(6):
        program.state.iteration, program.state["w"] = step, [1.0]
        before, found = program.state.snapshot(), gd.find_non_finite(exe, program)
        assert_same_state(program.state.snapshot(), before)
        verdicts.add((found and found.op.type, exe.run(program, {}, [kept])[0].item()))
    assert verdicts == {("log", 0), (None, 1)}


def test_fit_gives_the_same_finding(program):
    gd.optimizer.Adam().minimize(layers.mean(gd.data("x", [None]) * gd.parameter("w", [1.0])))
    with pytest.raises(gd.DivergedError, match="adam makes an infinity, in the new value") as error:
        gd.fit(gd.Executor(), program, [{"x": [1e25]}])
    assert error.value.finding.op is gd.find_non_finite(gd.Executor(), program, {"x": [1e25]}).op
    assert str(pickle.loads(pickle.dumps(error.value))) == str(error.value)


@pytest.mark.parametrize(("reverse", "turn"), [(False, 1), (True, 0)])
def test_it_looks_inside_a_loop(exe, reverse, turn):
    def body(total, row):
        total = layers.exp(total + layers.reduce_sum(row), name="grown")
        return total, total * 0

    found = found_in(
        lambda x: layers.scan(body, gd.constant(0.0), x / 25 + 1, reverse=reverse),
        exe,
        x=[[99, 1], [2, 99]],
    )
    assert (found.op.type, found.value.name, found.turns) == ("exp", "grown", (turn,))
    assert f"in turn {turn} of a loop" in str(found)


def test_it_looks_inside_nested_loops_and_their_gradients():
    w = gd.parameter("w", 1.0)

    def over_row(total, row):
        return layers.scan(lambda c, x: (c + layers.sqrt(x * w), ()), total, row)[0], ()

    def build(x):
        gd.optimizer.SGD(0.1).minimize(layers.scan(over_row, gd.constant(0.0), x)[0])

    found = found_in(build, x=[[1, 2], [3, 4], [0, 5]])
    assert (found.op.type, found.op.role, found.turns) == ("divide", "backward", (2, 0))
    program = gd.default_main_program()
    assert gd.find_non_finite(gd.Executor(), program, {"x": [[1, 2]]}) is None
    assert gd.find_non_finite(gd.Executor(), program, {"x": np.ones((0, 2))}) is None
    assert gd.find_non_finite(gd.Executor(), program, {"x": [[1, NAN]]}).value.name == "x"


def test_a_loop_keeps_its_masks_while_it_is_probed(program):
    _, kept = layers.scan(lambda c, _: (c, layers.dropout(c, 0.2)), gd.constant([1.0]), length=30)
    test = program.clone(keep_dropout=True)
    with gd.program_guard(program):
        layers.scan(lambda c, x: (c, 1 / x), gd.constant(0.0), kept)
    first_dropped = gd.Executor().run(test, {}, [kept])[0].argmin()
    assert gd.find_non_finite(gd.Executor(), program.clone(keep_dropout=True)).turns == (
        first_dropped,
    )
