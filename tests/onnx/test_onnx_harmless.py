"""Any valid file opens. Optimized, it has no dropout, is no larger, and is a fixed point."""

import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from harmless import assert_harmless, nodes_in
from onnx import helper
from onnx.backend.test.loader import load_model_tests
from onnx_support import (
    NODES,
    assert_agree,
    assert_runs_alike,
    floats,
    ints,
    loaded,
    model_of,
    normal,
    operators,
    without_source,
    written,
)
from onnx_support import session as onnx_session
from support import op_types

import graphdrop as gd

LOCAL = '<domain: "local", opset_import: ["": 18, "local": 1]>'
TENSORS = {"w": normal(4, 4), "b": normal(4), "rate": np.float32(0.5), "on": np.True_}
TENSORS |= {"zero": ints(0), "one": ints(1), "three": np.int64(3), "step": np.float32(0.05)}
X = {"x": normal(3, 4)}


def graph(body, opset=18, inputs="float[n,4] x", outputs="float[?,?] y", after="", **tensors):
    return model_of(f"({inputs}) => ({outputs}) {{ {body} }} {after}", opset, **TENSORS | tensors)


def branches(then, otherwise):
    return f"""<then_branch = t () => (float[?,?] p) {{ {then} }},
                else_branch = f () => (float[?,?] q) {{ {otherwise} }}>"""


POSITIVE = "m = ReduceSum<keepdims=0>(x)  c = Greater(m, step)"
HIDING = {
    "If": graph(
        f"""{POSITIVE}  y = If(c) {
            branches("d = Dropout(x, rate, on)  p = Relu(d)", "q = Dropout(x, rate, on)")
        }"""
    ),
    "Loop": graph(
        """y = Loop(three, on, x) <body = g (int64 i, bool go, float[?,4] h) => (bool more,
            float[?,4] next) { more = Identity(go)  a = MatMul(h, w)
            r = Constant<value=float{0.3}>()
            d, kept = Dropout(a, r, on)  k = Cast<to=1>(kept)  next = Mul(d, k) }>"""
    ),
    "a Loop that values end": graph(
        """y = Loop(three, on, x) <body = g (int64 i, bool go, float[?,4] h) => (bool more,
            float[?,4] next) { a = MatMul(h, w)  next = Dropout(a, rate, on)
            m = ReduceMax<keepdims=0>(next)  more = Greater(m, step) }>"""
    ),
    "Scan": graph(
        """last, y = Scan<num_scan_inputs=1, body = g (float[4] h, float[4] row) => (float[4] next,
            float[4] out) { d = Dropout<ratio=0.2>(row)  next = Add(h, d)
                            out = Tanh(next) }>(b, x)""",
        opset=11,
    ),
    "functions": graph(
        "h = local.outer(x, w)  y = local.outer(h, w)",
        after=f"""{LOCAL} outer (a, k) => (z) {{ m = MatMul(a, k)  i = local.inner(m)
                z = Relu(i) }}
            {LOCAL} inner (a) => (z) {{ t = Tanh(a)  r = Constant<value=float{{0.3}}>()
                live = Constant<value=bool{{1}}>()  z = Dropout(t, r, live) }}""",
    ),
    "a function that cannot be read": graph(
        "y = local.f(x)",
        after=f"{LOCAL} f (a) => (z) {{ d = Dropout(a)  i = NonZero(d)  z = Cast<to=1>(i) }}",
    ),
    "a branch that sizes decide": graph(
        f"""s = Shape<start=1>(x)  c = Greater(s, one)
            y = If(c) {
            branches("a = MatMul(x, w)  d = Dropout(a, rate, on)  p = Relu(d)", "q = Neg(x)")
        }"""
    ),
    "a value of unknown rank": graph(
        """g = com.microsoft.QuickGelu(x)  s = Shape(x)  c = Compress(s, keep)  r = Reshape(g, c)
           d = Dropout(r, rate, on)  y = Relu(d)""",
        keep=np.array([True, True]),
    ),
    "sizes that depend on values": graph(
        """i = NonZero(x)  f = Cast<to=1>(i)  d = Dropout(f, rate, on)  s = Shape(d)
           t = Transpose(d)  y = Reshape(t, s)"""
    ),
    "between quantized nodes": graph(
        """q = QuantizeLinear(x, step, middle)  a = DequantizeLinear(q, step, middle)
           d = Dropout(a)  k = DequantizeLinear(bytes, step, middle)  y = MatMul(d, k)""",
        middle=np.uint8(128),
        bytes=np.arange(120, 136, dtype="uint8").reshape(4, 4),
    ),
    "in a sequence": graph(
        """d = Dropout(x)  s = SplitToSequence(d)  c = ConcatFromSequence<axis=1>(s)
           y = Dropout(c, rate, on)"""
    ),
    "read for its shape": graph(
        """a = MatMul(x, w)  d = Dropout(a, rate, on)  s = Shape(d)  e = Expand(b, s)
           y = Add(e, d)"""
    ),
}
HIDING["a value of unknown rank"].opset_import.append(helper.make_opsetid("com.microsoft", 1))


@pytest.mark.parametrize("model", HIDING.values(), ids=HIDING)
def test_dropout_is_found_everywhere(model, tmp_path):
    assert "Dropout" in [node.op_type for node in nodes_in(model)]
    assert_harmless(written(model, tmp_path), tmp_path, X, {"x": -abs(normal(2, 4))})


@pytest.mark.parametrize("model", HIDING.values(), ids=HIDING)
def test_a_saved_program_keeps_its_opaque_ops(model, tmp_path):
    gd.save(loaded(model, tmp_path), tmp_path / "saved")
    program = gd.load(tmp_path / "saved")
    assert not gd.testing.diff(program, gd.parse(str(program)))
    assert_harmless(tmp_path / "source.onnx", tmp_path, X, program=program, is_reused=False)


def test_a_damaged_node_is_refused_on_export(tmp_path):
    text = str(loaded(HIDING["If"], tmp_path))
    with pytest.raises(gd.FormatError, match="opaque op's node is damaged"):
        gd.onnx.save(gd.parse(re.sub(r'(node=array\("\S+ \[)\d+', r"\g<1>9", text)), tmp_path / "m")
    assert not (tmp_path / "m").exists()


def test_a_value_of_no_type_is_called_that(tmp_path):
    assert "'g' is a value of no known type" in str(
        loaded(HIDING["a value of unknown rank"], tmp_path)
    )


@pytest.mark.parametrize("model", HIDING.values(), ids=HIDING)
def test_loading_and_saving_changes_no_node(model, tmp_path):
    gd.onnx.save(loaded(model, tmp_path), tmp_path / "saved.onnx")
    saved = onnx.load(tmp_path / "saved.onnx")
    assert list(saved.graph.node) == list(model.graph.node)
    assert (saved.functions, saved.opset_import) == (model.functions, model.opset_import)


@pytest.mark.parametrize(
    "name", ["Loop", "a Loop that values end", "a function that cannot be read"]
)
def test_dropout_inside_a_node_can_be_kept_live(name, tmp_path):
    model = gd.optimize_for_inference(loaded(HIDING[name], tmp_path), keep_dropout=True)
    gd.onnx.save(model, tmp_path / "live.onnx")
    run = onnx_session(tmp_path / "live.onnx").run
    assert len({run(None, X)[0].tobytes() for _ in range(4)}) > 1


UNCHANGED = {
    "ReduceMean": graph("y = ReduceMean<axes=[1]>(x)", 11),
    "Gather": graph("y = Gather<axis=1>(x, order)", order=ints(-1, 2)),
    "Gemm": graph("[named] y = Gemm<transB=1, alpha=1.0>(x, w, b)", 9),
    "Gelu": graph('y = Gelu<approximate="tanh">(x)', 20),
    "Softmax": graph("y = Softmax<axis=0>(x)", 11),
    "float16": graph(
        "a = Cast<to=10>(x)  m = MatMul(a, h)  r = Relu(m)  y = Cast<to=1>(r)",
        h=np.eye(4, dtype="e")
    ),
    "a spelt-out norm": graph(
        """m = ReduceMean<axes=[-1]>(x)  c = Sub(x, m)  p = Pow(c, two)
           v = ReduceMean<axes=[-1]>(p)
           e = Add(v, step)  s = Sqrt(e)  q = Div(c, s)  g = Mul(q, b)  y = Add(g, b)""",
        11,
        two=np.float32(2),
    ),
    "bytes that are cast": graph(
        "f = Cast<to=1>(image)  y = Add(f, x)", inputs="float[n,4] x, uint8[n,4] image"
    ),
}  # fmt: skip


@pytest.mark.parametrize("model", UNCHANGED.values(), ids=UNCHANGED)
def test_what_no_pass_changes_is_written_as_it_came(model, tmp_path):
    image = {"image": np.full((3, 4), 200, "uint8")} if len(model.graph.input) > 1 else {}
    saved = assert_harmless(written(model, tmp_path), tmp_path, X | image)
    for part in ("node", "input", "output"):
        assert list(getattr(saved.graph, part)) == list(getattr(model.graph, part))
    assert (saved.opset_import, saved.ir_version) == (model.opset_import, model.ir_version)
    assert all(tensor in model.graph.initializer for tensor in saved.graph.initializer)


def test_narrow_integers_that_are_cast_run_and_keep_their_type(tmp_path):
    program, image = loaded(UNCHANGED["bytes that are cast"], tmp_path), np.full((3, 4), 200, "u1")
    np.testing.assert_array_equal(NODES.run(program, X | {"image": image})[0], X["x"] + 200)
    gd.onnx.save(without_source(program), tmp_path / "saved.onnx")
    assert operators(tmp_path / "saved.onnx") == ["Cast", "Add"]
    (y,) = onnx_session(tmp_path / "saved.onnx").run(None, X | {"image": image})
    np.testing.assert_array_equal(y, X["x"] + 200)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Det(x)", "cannot run Det: its operator is not supported"),
        ("y = local.Unknown(x)", "cannot run local.Unknown"),
        ("y = Reshape(x, shape)", "depends on the input 'shape'"),
        ("y = LayerNormalization<stash_type=16>(x, b)", "stash_type=16 is not supported"),
        ("y = Identity(text)", "its input 'text' is string"),
    ],
)
def test_running_an_opaque_op_is_an_error_that_names_it(body, message, tmp_path, exe):
    inputs = "float[n,4] x, int64[2] shape, string[n] text"
    model = graph(f"[culprit] {body}  z = Relu(x)", inputs=inputs, outputs="float[] y, float[] z")
    program = loaded(model, tmp_path)
    with pytest.raises(ValueError, match=f"(?s){message}.*'culprit'"):
        exe.run(program, X)
    np.testing.assert_array_equal(exe.run(program, X, ["z"])[0], X["x"].clip(min=0))


def test_a_batch_norm_with_statistics_for_each_position(tmp_path):
    body, values = "y = BatchNormalization<spatial=0>(x, s, s, s, s)", abs(normal(2, 4)) + 1
    model = graph(body, 7, "float[n,2,4] x", "float[n,2,4] y", s=values)
    assert_runs_alike(model, tmp_path, {"x": normal(3, 2, 4)})


def test_a_batch_norm_in_a_body_stops_training(tmp_path):
    def model(norm):
        choice = branches(f"{norm}(x, b, b, b, v)", "q = Dropout(x)")
        return graph(f"{POSITIVE}  y = If(c) {choice}", v=abs(normal(4)) + 1)

    path = written(model("p, mean, var = BatchNormalization<training_mode=1>"), tmp_path)
    feed = {"x": abs(X["x"])}
    assert_harmless(path, tmp_path, feed, reference=model("p = BatchNormalization"))


def test_an_attention_mask_keeps_its_form(tmp_path):
    body = """i = Cast<to=1>(x)  s = Shape(x)  e = Expand(i, s)  m = Mul(e, rate)
              p = MatMul(x, w)  j = Cast<to=1>(p)  a = Add(j, m)  y = Softmax(a)"""
    saved = assert_harmless(written(graph(body), tmp_path), tmp_path, X)
    assert [node.output[0] for node in saved.graph.node] == [*"isempay"]


def test_what_is_still_random_is_named(tmp_path):
    model = graph(f"{POSITIVE}  y = If(c) {branches('p = RandomNormalLike(x)', 'q = Dropout(x)')}")
    with pytest.warns(UserWarning, match="(?s)still random.*holds RandomNormalLike"):
        gd.optimize_for_inference(loaded(model, tmp_path))


def test_an_if_on_run_time_sizes_runs(tmp_path):
    choice = branches("p = Relu(x)", "q = Neg(x)")
    model = graph(f"s = Shape<end=1>(x)  c = Greater(s, one)  y = If(c) {choice}")
    program = assert_runs_alike(model, tmp_path, X, {"x": normal(1, 4)})
    assert "opaque" not in op_types(program)


@pytest.mark.parametrize("kind", ["relu", "dropout", "scale", "fc"])
def test_a_users_changes_are_never_written_as_they_came(kind, tmp_path):
    """Each rule leaves the names in place, so only the ops can tell."""
    body = "a = Gemm<transB=1>(x, w, b)  r = Relu(a)  d = Dropout(r)  s = Mul(d, rate)  y = Tanh(s)"
    program = loaded(graph(body), tmp_path)
    program.state["b"] = floats(1, 2, 3, 4)
    for change in (lambda op: op.inputs[0], lambda op: gd.layers.sigmoid(op.inputs[0])):
        changed = gd.rule(kind)(change)(program)
        for model in (changed, gd.optimize_for_inference(changed)):
            gd.onnx.save(model, tmp_path / "saved.onnx")
            assert_agree(onnx_session(tmp_path / "saved.onnx").run(None, X), NODES.run(model, X))


def test_copies_of_one_tensor_part_when_they_are_assigned(tmp_path):
    program = loaded(graph("v = Identity(w)  a = MatMul(x, w)  y = MatMul(a, v)"), tmp_path)
    for stored in (1, 2):
        gd.onnx.save(program, tmp_path / "saved.onnx")
        assert len(onnx.load(tmp_path / "saved.onnx").graph.initializer) == stored
        assert_agree(onnx_session(tmp_path / "saved.onnx").run(None, X), NODES.run(program, X))
        program.state["v"] = normal(4, 4, seed=1)


def test_a_computed_shape_becomes_a_constant(tmp_path):
    body = "s = Shape<end=2>(x)  t = Concat<axis=0>(s, heads)  y = Reshape<allowzero=1>(x, t)"
    model = graph(body, inputs="float[n,l,4] x", outputs="float[n,l,2,2] y", heads=ints(2, 2))
    feeds = ({"x": normal(*shape)} for shape in [(2, 3, 4), (2, 0, 4)])
    assert len(assert_harmless(written(model, tmp_path), tmp_path, *feeds).graph.node) == 1


LOOP_BLOCKS = [
    "{y}u = Unsqueeze({a}, one)  {y}h = GRU<hidden_size=4>({y}u, gates, gates) "
    "{y} = Reshape({y}h, rows)",
    "{y}l, {y} = Scan<num_scan_inputs=1, body = g (float[4] {y}h, float[4] {y}r) => "
    "(float[4] {y}n, float[4] {y}o) {{ {y}d = Dropout({y}h, rate, on)  {y}m = MatMul({y}d, w) "
    "{y}n = Add({y}m, {y}r)  {y}o = Tanh({y}n) }}>(b, {a})",
    "{y} = Loop(three, on, {a}) <body = g (int64 {y}i, bool {y}g, float[?,4] {y}h) => "
    "(bool {y}c, float[?,4] {y}n) {{ {y}c = Identity({y}g)  {y}m = Mul({y}h, rate) "
    "{y}s = Add({y}m, {b})  {y}n = Dropout({y}s) }}>",
]


def random_graph(rng, more_blocks):
    """A chain of blocks on [n,4], each of which may read any earlier value."""
    blocks = [
        "{y} = Dropout({a}, rate, on)",
        "{y} = Dropout({a})",
        "{y} = Add({a}, {b})",
        "{y} = Mul({a}, rate)",
        "{y} = Mul({a}, b)",
        "{y} = Tanh({a})",
        "{y} = Relu({a})",
        "{y} = Identity({a})",
        "{y} = MatMul({a}, w)",
        "{y} = MatMul({a}, w{y})",
        "{y} = Gemm<transB=1>({a}, w{y}, b)",
        "{y} = BatchNormalization({a}, b, b, b, var)",
        "{y} = Softmax({a})",
        "{y}g = Gather(w{y}, first)  {y} = Add({a}, {y}g)",
        "{y}t = Transpose({a})  {y} = Transpose({y}t)",
        "{y}s = Shape({b})  {y}f = Flatten<axis=0>({a})  {y} = Reshape({y}f, {y}s)",
        "{y}s = Shape({a})  {y}e = Expand(b, {y}s)  {y} = Sub({b}, {y}e)",
        "{y}l, {y}r = Split<axis=1>({a}, halves)  {y} = Concat<axis=1>({y}r, {y}l)",
        "{y}q = QuantizeLinear({a}, fine)  {y}d = DequantizeLinear({y}q, fine) "
        "{y} = Max({y}d, {a})",
        "{y}s = SequenceConstruct({a}, {b})  {y} = SequenceAt({y}s, first)",
        "{y}c = Constant<value=float[4]{{1,2,3,4}}>()  {y}k = Exp({y}c)  {y} = Div({a}, {y}k)",
        *more_blocks,
    ]
    names, lines = ["x"], []
    for number in range(rng.integers(2, 14)):
        operands = {"a": rng.choice(names[-2:]), "b": rng.choice(names), "y": f"v{number}"}
        lines.append(rng.choice(blocks).format(**operands))
        names.append(operands["y"])
    weights = {f"w{name}": normal(4, 4, seed=i) / 2 for i, name in enumerate(names)}
    outputs = ", ".join(
        f"float[n,4] {y}" for y in dict.fromkeys([names[-1], rng.choice(names[1:])])
    )
    weights |= {"var": abs(normal(4)) + 1, "halves": ints(2, 2), "first": np.int64(0)}
    weights |= {"gates": normal(1, 12, 4), "rows": ints(-1, 4)}
    model = graph(
        " ".join(lines), rng.choice([13, 17, 21]), outputs=outputs, fine=np.float32(1e-7), **weights
    )
    used = {name for node in nodes_in(model) for name in node.input}
    tensors = [tensor for tensor in model.graph.initializer if tensor.name in used]
    del model.graph.initializer[:]
    model.graph.initializer.extend(tensors)
    return model


@pytest.mark.parametrize(
    ("count", "more_blocks"),
    [
        pytest.param(40, LOOP_BLOCKS, id="40 with loops"),
        pytest.param(600, LOOP_BLOCKS, id="600 with loops", marks=pytest.mark.slow),
        pytest.param(600, [], id="600", marks=pytest.mark.slow),
    ],
)
def test_random_graphs(count, more_blocks, tmp_path):
    for seed in range(count):
        model = random_graph(np.random.default_rng(seed), more_blocks)
        try:
            assert_harmless(written(model, tmp_path), tmp_path, X)
        except Exception as error:
            error.add_note(f"seed {seed}:\n{onnx.printer.to_text(model.graph)}")
            raise


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        ("y = Add(x, x)  z = Add(x, x)", "yz"),
        ("y = Relu(x)  z = Relu(x)  u = Relu(x)", "yzu"),
        ("t = Add(x, x)  s = Shape(t)  e = Expand(b, s)  y = Sub(x, e)", "y"),
        ("t = Neg(x)  s = Shape(t)  y = Expand(b, s)", "y"),
        ("m = Mul(x, b)  t = Add(m, x)  s = Shape(t)  e = Expand(b, s)  y = Sub(m, e)", "y"),
    ],
)
def test_equal_outputs_and_the_shapes_of_dead_values_add_no_bytes(body, outputs, tmp_path):
    declared = ", ".join(f"float[n,4] {y}" for y in outputs)
    tensors = {"b": normal(4)} if "b," in body else {}
    model = model_of(f"(float[n,4] x) => ({declared}) {{ {body} }}", 18, **tensors)
    assert_harmless(written(model, tmp_path), tmp_path, X)


# Without the Dropout or the training mode that gave them, further outputs take nodes or data.
GROWS = re.compile(r"test_(batchnorm_\w+_training_mode|(training_)?dropout_\w*mask\w*)")


def backend_models():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield from ((case.name, case.model) for case in load_model_tests(kind="node"))
    data = Path(onnx.__file__).parent / "backend" / "test" / "data"
    for path in sorted(data.rglob("*.onnx")):
        yield str(path.relative_to(data)), onnx.load(path)


@pytest.mark.filterwarnings("ignore:the inference model is still random")
@pytest.mark.parametrize("every", [25, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_every_model_of_the_backend_suite(every, tmp_path):
    failures = {}
    for name, model in list(backend_models())[::every]:
        try:
            assert_harmless(written(model, tmp_path), tmp_path, is_reused=not GROWS.fullmatch(name))
        except Exception as error:
            failures[name] = repr(error)[:200]
    assert failures == {}


TWO = {"inputs": "float[a,4] x, float[c,4] z"}
UNEVEN = {"x": normal(1, 4), "z": normal(3, 4)}


def test_a_sum_with_zeros_that_may_broadcast_stays(tmp_path):
    model = graph("s = Shape(z)  t = ConstantOfShape(s)  u = Add(x, t)  y = Relu(u)", **TWO)
    assert_harmless(written(model, tmp_path), tmp_path, UNEVEN)


def test_what_is_assumed_of_a_value_read_for_its_shape_is_checked(tmp_path):
    model = graph("t = Add(x, z)  s = Shape(t)  y = Expand(b, s)", **TWO)
    assert_harmless(written(model, tmp_path), tmp_path, UNEVEN)
    program = assert_runs_alike(model, tmp_path, {"x": normal(3, 4), "z": normal(3, 4)})
    with pytest.raises(gd.ShapeError, match="add"):
        NODES.run(program, UNEVEN)
