"""`layers.scan`, mostly against the same body unrolled."""

import copy
import pickle

import numpy as np
import pytest
from executors import on_every_device
from numpy.testing import assert_allclose, assert_array_equal
from support import reference_mask

import graphdrop as gd
from graphdrop import layers, ops, passes
from graphdrop.compiler.row_splitting import split_rows
from graphdrop.compiler.steps import Loop, MatMul
from graphdrop.distributed.parallelize import split_batch
from graphdrop.ir.op import nested_ops
from graphdrop.rewrite import rule

UPSCALE = "upscale_in_train"


def unrolled(body, init, xs, reverse=False):
    carry, ys = init, {}
    for t in range(xs.shape[0])[:: -1 if reverse else 1]:
        carry, ys[t] = body(carry, xs[t])
    return carry, layers.concat([ys[t][None] for t in sorted(ys)])


def recurrent(scan, h, xs, w):
    return scan(lambda h, x: (layers.tanh(x @ w + h @ w.T), h), h, xs)


def swapping(scan, h, xs, w):
    (a, b), ys = scan(
        lambda c, x: ((c[1], layers.sin(c[0] * x)), c[0] + c[1]), (h, h * 2), xs, True
    )
    return a - b, ys


def aliased(scan, h, xs, w):
    def body(carry, x):
        both = layers.tanh(carry[0] + carry[1] * x + carry[2] + carry[3][:1])
        return (both, both, x, w[:2]), both

    carry, ys = scan(body, (h, h, h, h), xs)
    return sum(carry), ys


def without_recurrence(scan, h, xs, w):
    return scan(lambda h, x: (h, layers.softmax(x @ w) * h), h, xs)


def with_invariant_results(scan, h, xs, w):
    return scan(lambda h, x: (h * x, layers.exp(w)), h, xs)


def with_repeated_rows(scan, h, xs, w):
    """Every turn's row is the same memory, which the loop must not take for its own."""
    row = layers.tanh(h @ w)
    last, ys = scan(lambda h, x: (x, h * x), h, layers.broadcast_to(row, xs.shape))
    return last + row, ys


def averaging_its_carries(scan, h, xs, w):
    """The mean gives the gradient's loop repeated rows."""
    _, ys = scan(lambda h, x: (layers.tanh(x @ w), h), h, xs)
    return (layers.reduce_mean(ys, dim=0),)


def counting(scan, h, xs, w):
    def body(carry, x):
        h, count = carry
        return (layers.tanh(h + x * layers.gather(w, count % 3)), count + 1), h

    (h, _), ys = scan(body, (h, gd.constant(0)), xs)
    return h, ys


def looking_up(scan, h, xs, w):
    def body(h, x):
        return layers.tanh(h + layers.gather(w, layers.argmax(h + x, axis=1))), h

    return scan(body, h, xs)


def nested(scan, h, xs, w):
    def outer(h, x):
        _, rows = scan(lambda v, row: (layers.tanh(v @ w + row[None]), v[0]), h[:1], x + h, True)
        return rows, layers.reduce_sum(rows)

    return scan(outer, h, xs)


def nested_over_a_result(scan, h, xs, w):
    """The inner loop reads what the outer one stacks."""

    def outer(h, x):
        rows = layers.tanh(h * x)
        last, _ = scan(lambda v, row: (layers.sin(v + row), v), w[0], rows)
        return layers.sin(rows) + last, rows

    return scan(outer, h, xs)


def bulky(scan, h, xs, w):
    """Each turn's intermediates, and its share of a gradient, dwarf what it takes and gives."""
    wide = layers.sin(w[0][:, None] * np.linspace(0, 9, 500))

    def body(h, x):
        seen = layers.reduce_mean(layers.tanh(x[..., None] * wide), dim=-1)
        h = layers.tanh(h + seen)
        return h, layers.reduce_mean(layers.cos(h[..., None] + wide), dim=-1)

    return scan(body, h, xs)


def with_inner_gradient(scan, h, xs, w):
    def body(h, x):
        (slope,) = gd.gradients(layers.reduce_sum(layers.tanh(h @ w - x) ** 2), h)
        return h - 0.1 * slope, slope

    return scan(body, h, xs)


def looped(body, init, xs, reverse=False):
    return layers.scan(body, init, xs, reverse=reverse)


def with_two_orders(model, scan, steps):
    with gd.program_guard(gd.Program(seed=1)) as program:
        shapes = {"h": [2, 3], "xs": [steps, 2, 3], "w": [3, 3]}
        inputs = [gd.data(name, shape, "float64") for name, shape in shapes.items()]
        results = model(scan, *inputs)
        first = gd.gradients(sum(layers.reduce_sum(layers.sin(y)) for y in results), inputs)
        second = gd.gradients(sum(layers.reduce_sum(g * g) for g in first), inputs)
        program.outputs = [*results, *first, *second]
    return program


def feed_of(steps):
    rng = np.random.default_rng(0)
    shapes = {"h": (2, 3), "xs": (steps, 2, 3), "w": (3, 3)}
    return {name: rng.normal(0, 0.7, shape) for name, shape in shapes.items()}


MODELS = [
    *(recurrent, swapping, aliased, without_recurrence, with_invariant_results),
    *(counting, looking_up, nested, bulky, with_inner_gradient),
    *(with_repeated_rows, averaging_its_carries, nested_over_a_result),
]


@pytest.mark.parametrize("model", MODELS)
def test_values_and_two_orders_of_gradients_match_the_unrolled_body(model, exe):
    program = with_two_orders(model, looped, "t")
    for steps in (1, 4):
        expected = gd.Executor(jit=False).run(
            with_two_orders(model, unrolled, steps), feed_of(steps)
        )
        for actual, wanted in zip(exe.run(program, feed_of(steps)), expected, strict=True):
            assert_allclose(actual, wanted, rtol=1e-9, atol=1e-12)


@on_every_device
def test_no_turns_leave_the_carry_and_give_no_gradient_to_the_rest(exe):
    feed = feed_of(0)
    last, ys, for_h, for_xs, for_w, *_ = exe.run(with_two_orders(recurrent, looped, "t"), feed)
    assert_array_equal(last, feed["h"])
    assert ys.shape == for_xs.shape == (0, 2, 3)
    assert_allclose(for_h, np.cos(feed["h"]))
    assert_array_equal(for_w, np.zeros((3, 3)))


@pytest.mark.parametrize("model", MODELS)
def test_the_text_parses_back(model):
    program = with_two_orders(model, looped, "t")
    again = gd.parse(str(program))
    assert str(again) == str(program)
    assert not gd.testing.diff(program, again)


def test_values_may_be_nested_or_absent_and_a_length_may_be_a_size(exe):
    x = gd.data("x", ["n"])
    body = lambda c, _: ({"a": c["b"][0], "b": (c["a"] + c["b"][0], None)}, [c["a"], None])  # noqa: E731
    last, (numbers, nothing) = layers.scan(body, {"a": 0, "b": (1, None)}, length=x.shape[0] + 2)
    found = exe.run(x.program, {"x": np.zeros(5)}, [numbers, last["a"]])
    assert [y.tolist() for y in found] == [[0, 1, 1, 2, 3, 5, 8], 13]
    assert nothing is last["b"][1] is None


def dropping(rate=0.5, **options):
    xs = gd.data("xs", ["t", "n", 40])

    def body(h, x):
        h = layers.dropout(h * 0 + x, rate, **options)
        return h, (h, layers.dropout(x, rate, **options))

    _, (inside, lifted) = layers.scan(body, xs[0], xs, reverse=True)
    return xs, inside, lifted


@on_every_device
def test_each_turn_draws_with_its_own_key_forward_and_backward(program, exe):
    xs, *dropped = dropping()
    slopes = [gd.gradients(layers.reduce_sum(y), xs)[0] for y in dropped]
    found = exe.run(program, {"xs": np.ones((3, 2, 40), "float32")}, [*dropped, *slopes])
    for turn in range(3):
        key = (0x2545F4914F6CDD1D * program.seed + 0x5851F42D4C957F2D * (turn + 1)) % 2**64
        for stream in (0, 1):
            expected = reference_mask((2, 40), 0.5, key, stream=stream)
            assert_array_equal(found[stream][turn], expected)
            assert_array_equal(found[2 + stream][turn], expected)


def test_masks_in_nested_loops_all_differ(program, exe):
    def outer(_, x):
        return None, layers.scan(lambda h, row: (h * 0 + layers.dropout(row, 0.5), h), x[0], x)[1]

    _, ys = layers.scan(outer, None, gd.data("xs", [4, 5, 64]))
    (masks,) = exe.run(program, {"xs": np.ones((4, 5, 64), "float32")}, [ys])
    assert len(np.unique(masks[:, 1:].reshape(16, 64), axis=0)) == 16


def test_modes_and_monte_carlo_reach_inside(program, exe):
    _, inside, lifted = dropping(0.25)
    feed, y = {"xs": np.ones((3, 2, 40), "float32")}, inside + 2 * lifted
    test, live = program.clone(for_test=True), program.clone(keep_dropout=True)
    assert [p.ops[-4].is_test for p in (program, test, live)] == [False, True, False]
    assert_allclose(exe.run(test, feed, [y])[0], 2.25)
    samples = gd.mc_predict(exe, program, feed, y, 3).samples
    assert_array_equal(samples, [exe.run(live, feed, [y])[0] for _ in range(3)])
    model = gd.optimize_for_inference(program, [y])
    assert "dropout" not in str(model)
    assert_allclose(exe.run(model, feed)[0], 2.25)


def layered():
    xs = gd.data("xs", ["t", "n", 4])

    def body(h, x):
        h = layers.fc(layers.dropout(h, 0.5), 4, act="relu") + layers.fc(x, 4)
        return h, h

    last, _ = layers.scan(body, xs[0], xs, name="last")
    return layers.mean(last * last)


def layered_feed(steps=5):
    return {"xs": np.random.default_rng(0).normal(size=(steps, 3, 4)).astype("float32")}


def test_layers_in_a_body_have_one_set_of_weights_which_trains_and_is_saved(program, exe, tmp_path):
    gd.testing.assert_gradients(program, [loss := layered()])
    gd.optimizer.Adam(0.05).minimize(loss)
    assert [p.name for p in program.parameters()] == ["fc_0.w", "fc_0.b", "fc_1.w", "fc_1.b"]
    losses = [exe.run(program, layered_feed(), [loss])[0] for _ in range(60)]
    assert losses[-1] < losses[0] / 5
    gd.save(program, tmp_path / "model")
    twins = gd.load(tmp_path / "model"), copy.deepcopy(program), pickle.loads(pickle.dumps(program))
    (expected,) = exe.run(program, layered_feed(), [loss])
    assert [exe.run(twin, layered_feed(), [loss.name])[0] for twin in twins] == [expected] * 3


def test_a_dropouts_scale_folds_into_the_weight_beside_it(program):
    layered()
    model = gd.optimize_for_inference(program, ["last"])
    assert [op.type for op in model.ops[-1].body.ops] == ["fc", "relu", "fc", "add"]
    assert_allclose(model.state["fc_0.w.scaled"], program.state["fc_0.w"] / 2)
    gd.testing.assert_same_outputs(program.clone(for_test=True), model, fetch_list=["last"])


@rule("relu")
def use_gelu(op):
    return layers.gelu(op.inputs[0])


def test_a_users_rule_reaches_inside_and_the_diff_shows_where(program):
    loss = layered()
    after = use_gelu(program)
    changes = gd.testing.diff(program, after)
    assert changes.summary == "-1 relu, +1 gelu, ~1 scan"
    marked = [line.split()[0] + line.split("= ")[1][:4] for line in changes.lines if line[0] != " "]
    assert marked == ["-relu", "+gelu"]
    gd.optimizer.SGD(0.1).minimize(loss)
    with pytest.raises(ValueError, match="gradient is already built"):
        use_gelu(program)


def test_dropout_can_be_inserted_inside(program):
    layered()
    after = passes.insert_dropout(program, "relu", 0.3)
    dropouts = [op.attrs for op in nested_ops(after.ops) if op.definition is ops.dropout]
    assert [(a["dropout_prob"], a["stream"]) for a in dropouts] == [(0.5, 0), (0.3, 1)]


def test_a_users_op_may_hold_a_loop_and_be_held_by_one(program, exe):
    @gd.op
    def noisy_layer(x):
        return layers.dropout(layers.fc(x, 4), 0.5, dropout_implementation=UPSCALE)

    @gd.op
    def stack_of_them(xs):
        return layers.scan(lambda h, x: (layers.tanh(noisy_layer(h) + x), None), xs[0], xs)[0]

    y = stack_of_them(gd.data("xs", ["t", "n", 4]))
    assert len(program.parameters()) == 2
    opened = passes.inline_ops(program).clone(keep_dropout=True)
    assert {"scan", "dropout"} < {op.type for op in nested_ops(opened.ops)}
    runs = [exe.run(p, layered_feed(), [y]) for p in (opened, program.clone(keep_dropout=True))]
    assert_array_equal(*runs)
    gd.testing.assert_gradients(program, [y])
    assert "dropout" not in str(gd.optimize_for_inference(program))


def plan_of(program, fetches):
    return gd.Executor().compile(program, fetches).executable.plan


def test_only_the_recurrent_products_are_left_in_the_two_loops(program):
    gd.optimizer.SGD(0.1).minimize(loss := layered())
    steps = plan_of(program, [loss]).steps
    loops = [step for step in steps if isinstance(step, Loop)]
    assert [sum(isinstance(step, MatMul) for step in loop.steps) for loop in loops] == [1, 1]
    # The input's product, and each weight's gradient.
    assert sum(isinstance(step, MatMul) for step in steps) == 3


def test_a_carry_that_is_not_stacked_takes_no_memory_per_turn(program):
    x = gd.data("x", ["n", 8])
    last, _ = layers.scan(lambda h, _: (layers.cos(h), h), x[0], length=x.shape[0])
    buffers = plan_of(program, [last]).buffers
    assert all(isinstance(b.size, int) for b in buffers if b.kind == "temporary")


@on_every_device
def test_a_check_that_fails_in_a_turn_names_the_value_and_changes_nothing(program, exe):
    table = gd.parameter("table", np.ones((3, 2), "float32"))
    body = lambda i, step: (i + step, layers.reduce_sum(layers.gather(table, i)))  # noqa: E731
    _, ys = layers.scan(body, 0, gd.data("steps", [None], "int64"))
    gd.optimizer.SGD(1.0).minimize(layers.reduce_sum(ys))
    with pytest.raises(ValueError, match=r"index 7 .*out of range"):
        exe.run(program, {"steps": [1, 6, 0]}, [ys])
    assert_array_equal(program.state["table"], np.ones((3, 2)))
    exe.run(program, {"steps": [1, 0, 0]}, [ys])
    assert_array_equal(program.state["table"][:, 0], [0, -1, 1])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda h, x: h, r"must return \(carry, y\)"),
        (lambda h, x: ((h, h), None), "a carry like init"),
        (lambda h, x: (h[:, :2], None), "changes the type of a carry"),
        (lambda h, x: (h.astype("float64"), None), "changes the type of a carry"),
        (lambda h, x: (layers.batch_norm(h), None), "cannot update state"),
    ],
)
def test_a_bad_body_is_refused_and_leaves_nothing_behind(program, body, message):
    h, xs = gd.data("h", [2, 4]), gd.data("xs", [None, 2, 4])
    before = str(program)
    with pytest.raises((TypeError, ValueError), match=message) as caught:
        layers.scan(body, h, xs)
    assert "test_scan.py" in str(caught.value)
    assert (str(program), len(program.state)) == (before, 0)


def test_sequences_must_agree_and_a_bodys_values_stay_inside(program):
    a, b, leaked = gd.data("a", [None]), gd.data("b", [None]), []
    _, ys = layers.scan(lambda _, x: (None, leaked.append(x[0] + x[1]) or leaked[0]), None, (a, b))
    with pytest.raises(ValueError, match="differ in length"):
        gd.Executor().run(program, {"a": [1, 2], "b": [1]}, [ys])
    with pytest.raises(ValueError, match="outside the formula, the loop's body"):
        a + leaked[0]
    with pytest.raises(TypeError, match="or a length"):
        layers.scan(lambda c, _: (c, None), a)


HEAD = "input %x: f32[t]\n%y = scan(%x, length=t, slices=1) {\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEAD + "input %r: f32[]\noutput %r", "never closed"),
        (HEAD + "input %r: f32[]\n}", "must follow the output line"),
        (HEAD + "input %r: f32[]\noutput %x\n}", "no value"),
        (HEAD + "input %r: f32[2]\noutput %r\n}", "takes another input"),
        (HEAD + "parameter %w: f32[]", "before the loop"),
        (HEAD * 10, "nest over"),
        ("input %x: f32[]\n%y = relu(%x) {\ninput %r: f32[]\noutput %r\n}", "attributes"),
        ("input %x: f32[3]\n%y = scan(%x, length=3, body=1)", "body in braces"),
        ("}", "closing brace"),
    ],
)
def test_bad_text_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        gd.parse(text)


def rows_apart(h, x, w):
    return layers.tanh(h @ w + x)


def rows_swapped(h, x, w):
    return layers.tanh(h[::-1] @ w + x)


def rows_shifted(h, x, w):
    return layers.tanh(layers.concat([h[1:], h[:1]]) @ w + x)


def rows_as_columns(h, x, w):
    return layers.tanh(h @ w + x + h.T)


def rows_numbered(h, x, w):
    return layers.tanh(h @ w + x * layers.arange(64)[:, None].astype("float32"))


def first_row_for_all(h, x, w):
    return layers.tanh(h @ w + x * h[:1])


@pytest.mark.parametrize(
    "turn",
    [rows_apart, rows_swapped, rows_shifted, rows_as_columns, rows_numbered, first_row_for_all],
)
def test_threads_take_their_own_rows_only_where_no_row_meets_another(program, turn):
    xs, w = gd.data("xs", [None, 64, 64]), gd.data("w", [64, 64])
    _, ys = layers.scan(lambda h, x: (turn(h, layers.dropout(x, 0.5), w),) * 2, xs[0], xs)
    fetches = [ys, *gd.gradients(ys, [xs, w])]
    loops = [step for step in plan_of(program, fetches).steps if isinstance(step, Loop)]
    assert (split_rows(loops[0]) is not None) == (turn in (rows_apart, rows_numbered))
    rng, live, runs = np.random.default_rng(0), program.clone(keep_dropout=True), []
    feed = {"xs": rng.normal(size=(20, 64, 64)), "w": rng.normal(0, 0.1, (64, 64))}
    for threads in (1, 3):
        live.draws = 0
        runs.append(gd.Executor(threads=threads).run(live, feed, fetches))
    np.testing.assert_equal(*runs)


def test_what_only_the_loss_reads_is_not_needed_to_predict(program, exe):
    xs, labels = gd.data("xs", ["t", 4]), gd.data("labels", ["t", 4])

    def body(carry, rows):
        h = layers.tanh(carry[0] + rows[0])
        return (h, carry[1] + layers.reduce_sum(h * rows[1] * gd.parameter("w", 2.0))), h

    (_, loss), ys = layers.scan(body, (np.zeros(4, "float32"), 0.0), (xs, labels))
    gd.optimizer.SGD(0.1).minimize(loss)
    model, feed = gd.optimize_for_inference(program, [ys]), {"xs": np.ones((2, 4))}
    assert [x.name for x in model.declarations] == ["xs"]
    for each in (model, program.clone(for_test=True)):
        assert_allclose(exe.run(each, feed, [ys])[0][:, 0], np.tanh([1, 1 + np.tanh(1)]), rtol=1e-6)


def test_python_floats_beside_float64_are_float64(program, exe):
    xs = gd.data("xs", [None], "float64")
    (total, last), _ = layers.scan(lambda c, x: ((c[0] + c[1] * x, 0.3), None), (0.1, 0.7), xs)
    found = exe.run(program, {"xs": [1 / 3, 1.0]}, [total, last])
    assert_allclose(found, [0.1 + 0.7 / 3 + 0.3, 0.3], rtol=1e-15)


def test_a_long_chain_of_noisy_turns_stacks_no_noise(program):
    def turn(h, rate):
        return layers.gaussian_noise(layers.dropout(h, 0.1), 0.1) * rate, None

    last, _ = layers.scan(turn, gd.data("h", [1000]), gd.data("rates", [10_000]))
    assert max(b.size for b in plan_of(program, [last]).buffers) <= 10_000


def test_folding_leaves_a_long_loop_on_constants_alone(program):
    def chain(length):
        inner = lambda h, _: layers.scan(lambda h, _: (layers.cos(h), None), h, length=length)  # noqa: E731
        return layers.scan(inner, 1.0, length=length)[0]

    program.outputs = [chain(3), chain(1000)]
    short, long = gd.optimize_for_inference(program).outputs
    assert (short.producer.body, long.producer.type) == (None, "scan")


@pytest.mark.parametrize(
    ("turn", "cause"),
    [
        (lambda h, x: (h - layers.mean(h), None), r"or a sum over it, at .*test_scan.py"),
        (lambda h, x: (h / h.shape[0], None), "its body needs the whole batch"),
        (lambda h, x: (h, layers.where(x[0] > 0, layers.reduce_sum(h), 1)), "a sum over it"),
        (lambda h, x: (h, layers.reduce_sum(h) * layers.reduce_sum(h)), "a sum over it"),
        (lambda h, x: (h, x / layers.reduce_sum(h)), "a sum over it"),
    ],
)
def test_ranks_say_what_in_a_body_they_cannot_split(program, turn, cause):
    layers.scan(turn, gd.data("h", ["n", 4]), gd.data("xs", [5, 4]))
    with pytest.raises(ValueError, match=cause):
        split_batch(program)


def test_each_op_of_a_body_has_its_own_line(program, exe):
    def turn(total, x):
        root = layers.sqrt(x)
        return total + root, layers.gather(table, total.astype("int64"))

    table, line = gd.constant([1.0, 2.0]), turn.__code__.co_firstlineno
    layers.scan(turn, 0.0, gd.data("xs", [None]))
    found = gd.find_non_finite(exe, program, {"xs": [0.0, -1.0]})
    assert found.op.location == f"{__file__}:{line + 1}"
    with pytest.raises(ValueError, match=rf"out of range.*\n.*test_scan.py:{line + 2}$"):
        exe.run(program, {"xs": [9.0, 0.0]})


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_header_with_an_unknown_setting_is_refused_quietly():
    with pytest.raises(gd.FormatError, match="sead"):
        gd.parse("program(sead=1)")


def test_passes_take_a_weight_whose_size_the_body_leaves_open():
    program = gd.parse("""
        input %xs: f32[t,n,4]
        parameter %w: f32[4,4]
        %ys = scan(%xs, %w, length=t, slices=1) {
          input %x: f32[n,4]
          input %w: f32[4,n]
          %0 = scale(%x, scale=0.5)
          %1 = fc(%0, %w)
          output %1
        }
    """)
    program.state["w"], xs = np.eye(4, dtype="float32"), np.ones((2, 4, 4), "float32")
    assert_allclose(gd.Executor().run(gd.optimize_for_inference(program), {"xs": xs})[0], xs / 2)


def dropping_a_carry():
    def turn(h, x):
        return layers.tanh(layers.fc(layers.dropout(h, 0.25, name="dropped"), 4) + x), h

    xs = gd.data("xs", ["t", "n", 4])
    return layers.identity(layers.scan(turn, layers.zeros_like(xs[0]), xs)[1], name="y")


def test_a_rule_cannot_give_a_differentiated_loop_a_new_mask(program):
    @rule("dropout", preserves_values=True)
    def redraw(op):
        is_old = op.attrs["stream"] == 0
        return layers.dropout(op.inputs[0], 0.25) if is_old else None

    loss = layers.mean(dropping_a_carry())
    assert gd.testing.diff(program, redraw(program)).summary == "~1 scan, ~1 dropout"
    gd.optimizer.SGD(0.1).minimize(loss)
    with pytest.raises(ValueError, match="redraw gives dropout a new mask"):
        redraw(program)


def test_a_mismatch_names_the_turn_and_the_value_inside(program):
    @rule("dropout")
    def scale_by_p(op):
        return layers.scale(op.inputs[0], op.attrs["dropout_prob"])

    dropping_a_carry()
    test, feed = program.clone(for_test=True), {"xs": np.ones((3, 2, 4), "float32")}
    for wrong in (scale_by_p, gd.Pipeline([passes.remove_identities, scale_by_p])):
        with pytest.raises(AssertionError, match=r"differs is 'dropped', in turn 1 of a loop"):
            gd.testing.assert_same_outputs(test, wrong(test), feed)


def test_counts_reasons_and_diffs_see_inside(program):
    dropping_a_carry()
    assert gd.testing.op_counts(program)["dropout"] == 1
    with pytest.raises(KeyError, match="'dropped' is inside a loop"):
        program.var("dropped")
    assert "simplify_dropout: " in gd.Pipeline([passes.simplify_dropout]).trace(program).why(
        "dropped"
    )
    changes = gd.testing.diff(program, gd.optimize_for_inference(program))
    assert {op.type for op in changes.removed} == {"dropout", "identity"}


@on_every_device
def test_masks_drawn_inside_the_loop_are_those_drawn_ahead_of_it(exe):
    def chain(width):
        with gd.program_guard(gd.Program(seed=1)) as program:
            h, xs = gd.data("h", [9, 30]), gd.data("xs", [3, width])
            last, _ = layers.scan(
                lambda h, x: (layers.dropout(layers.sin(h), 0.3) + x[0], None), h, xs
            )
            program.outputs = [last, *gd.gradients(last, h)]
        return exe.run(program, {"h": np.ones(h.shape, "f"), "xs": np.ones(xs.shape, "f")})

    assert_allclose(chain(1), chain(100), rtol=1e-6)
