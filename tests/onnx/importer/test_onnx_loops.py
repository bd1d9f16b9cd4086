"""Scan and Loop, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from harmless import assert_harmless, in_test_mode, nodes_in
from onnx import numpy_helper
from onnx_support import (
    NODES,
    assert_agree,
    assert_runs_alike,
    ints,
    loaded,
    model_of,
    normal,
    session,
    written,
)
from support import op_types

import graphdrop as gd
from graphdrop import layers
from graphdrop.ir.op import nested_ops

TENSORS = {"w": normal(3, 3) / 2, "b": normal(3), "yes": np.True_, "no": np.False_}
TENSORS |= {name: np.int64(n) for n, name in enumerate(["zero", "one", "two", "three"])}
TENSORS |= {"endless": np.int64(2**63 - 1), "front": ints(0), "rate": np.float32(0.5)}


def scan(attributes, row="float[?,3]", opset=16):
    return model_of(
        f"""(float[t,n,3] x, float[t,n,3] z, {row} h)
            => ({row} last, float[?,?,?] y, float[?,?,?] u)
        {{ last, y, u = Scan<num_scan_inputs=2, {attributes} body = g ({row} a, {row} r, {row} s)
            => ({row} next, {row} p, {row} q) {{
                m = MatMul(a, w)  k = Add(m, r)  next = Tanh(k)  p = Mul(next, s)  q = Neg(a) }}>
            (h, x, z) }}""",
        opset,
        w=TENSORS["w"],
    )


SCANS = {
    "plain": scan("", opset=9),
    "backward": scan("scan_input_directions=[1, 1], scan_output_directions=[1, 0],", opset=11),
    "both ways": scan("scan_input_directions=[0, 1], scan_output_directions=[0, 1],"),
    "other axes": scan("scan_input_axes=[1, -2], scan_output_axes=[-1, 1],", opset=21),
}


@pytest.mark.parametrize("name", SCANS)
def test_a_scan(name, tmp_path):
    first = normal(4 if "axes" in name else 2, 3)
    feed = {"x": normal(4, 2, 3), "z": normal(4, 2, 3, seed=1), "h": first}
    assert "opaque" not in op_types(assert_runs_alike(SCANS[name], tmp_path, feed))
    saved = assert_harmless(written(SCANS[name], tmp_path), tmp_path)
    assert saved.graph.node == SCANS[name].graph.node


@pytest.mark.parametrize("lengths", ['""', "lengths"])
def test_a_scan_of_opset_8_has_a_batch(lengths, tmp_path):
    model = model_of(
        f"""(float[n,t,3] x, float[n,3] h, int64[n] lengths) => (float[n,3] last, float[n,t,3] y)
        {{ last, y = Scan<num_scan_inputs=2, directions=[0, 1], body = g (float[3] a, float[3] r,
            float[3] s) => (float[3] next, float[3] p) {{ next = Add(a, r)  p = Mul(next, s) }}>
            ({lengths}, h, x, x) }}""",
        8,
    )
    feed = {"x": normal(2, 4, 3), "h": normal(2, 3), "lengths": ints(4, 2)}
    assert_agree(NODES.run(loaded(model, tmp_path), feed), session(model).run(None, feed))


STEP = "r = Gather(x, i)  m = MatMul(h, w)  k = Add(m, r)  next = Tanh(k)"


def loop(limit, starts, condition, step=STEP, first="zero", count="Add(j, one)", opset=17):
    """`j` is a counter of its own, and `t` the length of `x`."""
    return model_of(
        f"""(float[t,n,3] x, float[n,3] h0) => (int64 turns, float[?,?] last, float[?,?,?] y) {{
            s = Shape(x)  t = Gather(s, zero)  any = Less(zero, t)
            turns, last, same, y = Loop({limit}, {starts}, {first}, h0, t) <body = g (int64 i,
                bool go, int64 j, float[?,3] h, int64 end) => (bool more, int64 after,
                float[?,3] next, int64 still, float[?,3] out) {{
                    after = {count}  {step}  out = Neg(h)  still = Identity(end)  {condition} }}>
        }}""",
        opset,
        **TENSORS,
    )


ALWAYS, FREE = "more = Identity(go)", "m = MatMul(h, w)  next = Add(m, b)"
# Each with its number of turns.
LOOPS = {
    "a size": ("t", loop("t", '""', ALWAYS, opset=11)),
    "a constant": ("3", loop("three", "yes", "more = Identity(yes)", FREE)),
    "never": ("0", loop("three", "no", ALWAYS, FREE)),
    "once": ("1", loop("endless", "yes", "more = Identity(no)", FREE)),
    "as Keras writes": (
        "t",
        loop(
            "t",
            "any",
            """a = Cast<to=1>(i)  e = Cast<to=1>(t)  c = Less(a, e)  d = Less(after, end)
               more = And(c, d)""",
            STEP.replace("x, i", "x, j"),
        ),
    ),
    "at least once": (None, loop('""', "yes", "more = Greater(t, after)", FREE)),
    "in twos": (
        None,
        loop("endless", "any", "more = LessOrEqual(after, t)", FREE, count="Add(j, two)"),
    ),
    "counting down": (
        "t",
        loop(
            '""',
            "any",
            "more = Greater(after, zero)",
            STEP.replace("x, i", "x, after"),
            "t",
            "Sub(j, one)",
        ),
    ),
    "a moving slice": (
        "t",
        loop(
            "t",
            "yes",
            ALWAYS,
            """a = Unsqueeze(j, front)  e = Unsqueeze(after, front)  c = Slice(x, a, e)
               r = Squeeze(c, front)  next = Add(h, r)""",
        ),
    ),
    "nested": (
        "t",
        loop(
            "t",
            "yes",
            ALWAYS,
            """r = Gather(x, i)
               next = Loop(two, yes, h) <body = f (int64 i2, bool go2, float[?,3] a)
               => (bool more2, float[?,3] c) { more2 = Identity(go2)  d = Dropout(a, rate, yes)
               e = Add(d, r)  c = Tanh(e) }>""",
        ),
    ),
}


def feed_of(steps):
    return {"x": normal(steps, 2, 3), "h0": normal(2, 3)}


@pytest.mark.parametrize(("count", "model"), LOOPS.values(), ids=LOOPS)
def test_a_loop_whose_turns_follow_from_sizes(count, model, tmp_path):
    program, runtime = loaded(model, tmp_path), session(in_test_mode(model))
    (op,) = (op for op in program.ops if op.body)
    assert op.attrs["carries"] == 1
    assert count is None or str(op.attrs["length"]) == count
    for steps in (0, 1, 4, 5):
        *lasts, y = NODES.run(program.clone(for_test=True), feed_of(steps))
        *expected, rows = runtime.run(None, feed_of(steps))
        assert_agree([*lasts, y], [*expected, rows.reshape(-1, 2, 3)])
    assert_harmless(written(model, tmp_path), tmp_path, feed_of(4))


UNREADABLE = {
    "must follow from constants": loop(
        "t", "yes", "e = ReduceSum<keepdims=0>(next)  more = Less(e, rate)"
    ),
    "does not compare a counter": loop("t", "yes", "e = Mul(i, i)  more = Less(e, t)"),
    "changes a carry": loop("t", "yes", ALWAYS, "next = Concat<axis=0>(h, h)"),
    "holds NonZero": loop(
        "t", "yes", ALWAYS, "z = NonZero(h)  e = Size(z)  c = Cast<to=1>(e)  next = Add(h, c)"
    ),
    "nothing limits": loop("endless", "yes", ALWAYS, FREE),
}


@pytest.mark.parametrize(("why", "model"), UNREADABLE.items(), ids=UNREADABLE)
def test_any_other_loop_is_opaque(why, model, tmp_path):
    (op,) = (op for op in loaded(model, tmp_path).ops if op.type == "opaque")
    assert why in op.attrs["why"]
    assert_harmless(written(model, tmp_path), tmp_path)


def test_a_long_loop_on_constants_is_not_run_on_loading(tmp_path):
    model = model_of(
        """() => (float y) { y = Loop(many, "", rate) <body = g (int64 i, bool go, float a) =>
           (bool more, float c) { more = Identity(go)  c = Cos(a) }> }""",
        many=np.int64(2**30),
        rate=TENSORS["rate"],
    )
    assert assert_harmless(written(model, tmp_path), tmp_path).graph.node == model.graph.node


def test_weights_inside_a_body_keep_their_names_and_train(tmp_path):
    model = loop("t", "yes", ALWAYS, STEP.replace("h, w", "h, own"))
    body = model.graph.node[-1].attribute[0].g
    body.initializer.append(numpy_helper.from_array(normal(3, 3), "own"))
    saved = assert_harmless(written(model, tmp_path), tmp_path)
    assert saved.graph.node[-1].attribute[0].g.initializer == body.initializer
    program, feed = loaded(model, tmp_path), feed_of(4)
    with gd.program_guard(program):
        last = program.var("last")
        gd.optimizer.SGD(1e-3).minimize(layers.reduce_sum(last))
    NODES.run(program, feed)
    gd.onnx.save(gd.optimize_for_inference(program, last), tmp_path / "trained.onnx")
    fall = session(model).run(["last"], feed)[0] - session(tmp_path / "trained.onnx").run(
        None, feed
    )
    step = program.state["own"] - normal(3, 3)
    np.testing.assert_allclose(fall.sum(), (step**2).sum() / 1e-3, rtol=0.03)


DROPS = {
    "Dropout": "d = Dropout(h, rate, yes)",
    "spelt out": """u = RandomUniformLike(h)  c = Less(u, rate)  f = Cast<to=1>(c)
                    g = Mul(h, f)  d = Div(g, rate)""",
}


@pytest.mark.parametrize("drop", DROPS.values(), ids=DROPS)
def test_dropout_in_a_body_is_ours(drop, tmp_path):
    model = loop("t", "yes", ALWAYS, f"{drop}  next = Add(d, b)")
    program = loaded(model, tmp_path)
    (dropout,) = (op for op in nested_ops(program.ops) if op.is_random and not op.body)
    assert (dropout.type, dropout.attrs["dropout_prob"]) == ("dropout", 0.5)
    plain = loop("t", "yes", ALWAYS, "next = Add(h, b)")
    saved = assert_harmless(written(model, tmp_path), tmp_path, feed_of(4), reference=plain)
    assert "RandomUniformLike" not in [node.op_type for node in nodes_in(saved)]
    gd.onnx.save(gd.optimize_for_inference(program, keep_dropout=True), tmp_path / "live.onnx")
    again = gd.onnx.load(tmp_path / "live.onnx")
    assert [op.type for op in nested_ops(again.ops) if op.is_random] == ["scan", "dropout"]


def test_a_change_to_a_body_is_not_written_as_it_came(tmp_path):
    program = loaded(LOOPS["a size"][1], tmp_path)
    changed = gd.rule("tanh")(lambda op: layers.sigmoid(op.inputs[0]))(program)
    gd.onnx.save(changed, path := tmp_path / "saved.onnx")
    assert "Sigmoid" in [node.op_type for node in nodes_in(onnx.load(path))]
    assert_agree(session(path).run(None, feed_of(3)), NODES.run(changed, feed_of(3)))


@pytest.mark.parametrize("axes", ["batch_axis=0, time_axis=1", "batch_axis=1, time_axis=0"])
def test_reversed_sequences(axes, tmp_path):
    model = model_of(
        f"(float[3,3,2] x, int64[3] n) => (float[3,3,2] y) {{ y = ReverseSequence<{axes}>(x, n) }}"
    )
    assert_runs_alike(model, tmp_path, {"x": normal(3, 3, 2), "n": ints(3, 0, 2)})


def test_our_own_loop_loads_back_and_still_takes_no_turns(tmp_path):
    def turn(h, row):
        return layers.fc(h, 3, act="tanh") + row, h

    with gd.program_guard(gd.Program(seed=0)) as original:
        x, first = gd.data("x", ["t", "n", 3]), gd.data("h0", ["n", 3])
        original.outputs = layers.scan(turn, first, x, reverse=True)
    gd.onnx.save(original, path := tmp_path / "model.onnx")
    assert_harmless(path, tmp_path, feed_of(0), feed_of(3))
    assert_agree(NODES.run(gd.onnx.load(path), feed_of(3)), NODES.run(original, feed_of(3)))


def test_a_recurrent_node_in_a_body(tmp_path):
    step = """u = Unsqueeze(h, front)  v = Unsqueeze(w, front)
              all, end2 = RNN<hidden_size=3>(x, v, v, "", "", u)  next = Squeeze(end2, front)"""
    assert_runs_alike(loop("t", "yes", ALWAYS, step), tmp_path, feed_of(3))
