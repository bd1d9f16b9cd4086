"""What a loaded model keeps and becomes: names, sizes, weights and named ops."""

import numpy as np
import onnx
import pytest
from onnx import helper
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
    session,
)
from support import op_types

import graphdrop as gd
from graphdrop import layers


def test_the_interface_and_metadata_survive_passes_and_files(tmp_path):
    model = model_of(
        """(float[batch,3] z, int64[?] unused, float["a size",3] a)
            => (float[rows,3] both, float[batch,3] z, float[batch,3] first, float[batch,3] again)
        { first = Relu(z)  both = Concat<axis=0>(first, a)  again = Identity(first) }"""
    )
    helper.set_model_props(model, {"labels": "cat, dog", "автор": ""})
    model.doc_string, model.domain, model.model_version = "A model.", "org.example", 7
    program = loaded(model, tmp_path)
    assert [x.name for x in program.inputs] == ["z", "unused", "a"]
    assert [y.name for y in program.outputs] == ["both", "z", "first", "again"]
    assert not program.is_test
    gd.save(program, tmp_path / "stored")
    gd.onnx.save(gd.load(tmp_path / "stored"), tmp_path / "saved.onnx")
    saved = onnx.load(tmp_path / "saved.onnx")
    onnx.checker.check_model(saved, full_check=True)
    assert [saved.graph.input[0], saved.graph.input[2]] == list(model.graph.input)[::2]
    assert saved.graph.input[1].name == "unused"
    gd.onnx.save(gd.optimize_for_inference(program), tmp_path / "optimized.onnx")
    for copy in (saved, onnx.load(tmp_path / "optimized.onnx")):
        assert copy.graph.output == model.graph.output
        assert copy.metadata_props == model.metadata_props
        assert (copy.doc_string, copy.domain, copy.model_version) == ("A model.", "org.example", 7)
        assert copy.graph.name == "graph"


def test_numbers_as_names_do_not_meet_our_temporaries(tmp_path):
    text = """(float[n,4] "0") => (float[n,4] "1") {
        "3" = Gemm<transB=1, alpha=2.0>("0", "2")  "5" = Reciprocal("3")  "1" = Round("5") }"""
    model = model_of(text, **{"2": normal(4, 4)})
    program = assert_runs_alike(model, tmp_path, {"0": normal(3, 4)})
    assert [weight.name for weight in program.parameters()] == ["2"]
    assert gd.optimize_for_inference(program).outputs[0].name == "1"


SIZE_CHAINS = {
    "heads": (
        """s = Shape(x)  b = Gather(s, zero)  t = Gather(s, one)  w = Gather(s, two)
        half = Div(w, two)  b1 = Unsqueeze(b, first)  t1 = Unsqueeze(t, first)
        h1 = Unsqueeze(half, first)  target = Concat<axis=0>(b1, t1, second, h1)
        y = Reshape(x, target)""",
        "f32[n,t,2,3]",
    ),
    "rest": (
        "s = Shape<start=1, end=2>(x)  r = Concat<axis=0>(last, s)  y = Reshape(x, r)",
        "f32[6*n,t]",
    ),
    "product": (
        "s = Shape<end=2>(x)  p = ReduceProd(s)  r = Concat<axis=0>(p, last)  y = Reshape(x, r)",
        "f32[n*t,6]",
    ),
    "expand": (
        """s = Shape<end=1>(x)  r = Concat<axis=0>(s, last, last)  k = Shape(r)
        ones = ConstantOfShape<value=int64[1]{1}>(k)  minus = Mul(ones, last)  e = Equal(r, minus)
        target = Where(e, ones, r)  y = Expand(table, target)""",
        "f32[n,9,6]",
    ),
    "positions": (
        """t = Shape<start=1, end=2>(x)  rows = Slice(table, first, t, first)  y = Add(x, rows)""",
        "f32[n,t,6]",
    ),
    "from the back": (
        """t = Shape<start=1, end=2>(x)  back = Neg(t)  rows = Slice(table, back, end, first)
        y = Add(x, rows)""",
        "f32[n,t,6]",
    ),
    "causal mask": (
        """s = Shape(x)  t = Gather(s, one)  i = Range(zero, t, one)  rows = Unsqueeze(i, last)
        mask = GreaterOrEqual(rows, i)  y = Cast<to=1>(mask)""",
        "f32[t,t]",
    ),
    "through floats": (
        """s = Shape(x)  f = Cast<to=1>(s)  g = Mul(f, doubling)  h = Floor(g)  r = Cast<to=7>(h)
        y = ConstantOfShape<value=float[1]{3}>(r)""",
        "f32[n,2*t,6]",
    ),
    "pad to a multiple": (
        """t = Shape<start=1, end=2>(x)  over = Mod(t, four)  gap = Sub(four, over)
        more = Mod(gap, four)  pads = Concat<axis=0>(first, more)  y = Pad(x, pads, "", middle)""",
        None,
    ),
    "truncation": (
        """t = Shape<start=1, end=2>(x)  d = Sub(t, four)  q = Div(d, second)  r = Add(q, four)
        y = ConstantOfShape<value=float[1]{3}>(r)""",
        None,
    ),
    "as a number": (
        "t = Size(x)  f = Cast<to=1>(t)  root = Sqrt(f)  y = Div(x, root)",
        "f32[n,t,6]",
    ),
    "split": ("a, y = Split<axis=0, num_outputs=2>(x)", None),
    "reversed": ("y = Slice(x, last, start, middle, last)", "f32[n,t,6]"),
}
CHAIN_CONSTANTS = {
    **{name: np.int64(value) for value, name in enumerate(["zero", "one", "two"])},
    **{name: ints(value) for value, name in enumerate(["last", "first", "middle", "second"], -1)},
    **{"four": ints(4), "end": ints(2**63 - 1), "start": ints(-(2**63))},
    **{"doubling": floats(1, 2, 1), "table": normal(9, 6)},
}


@pytest.mark.parametrize(("body", "type"), SIZE_CHAINS.values(), ids=SIZE_CHAINS)
def test_run_time_sizes_stay_symbolic(tmp_path, exe, body, type):
    model = model_of(f"(float[n,t,6] x) => (float[] y) {{ {body} }}", **CHAIN_CONSTANTS)
    feeds = [{"x": normal(n, t, 6)} for n, t in [(2, 1), (3, 7), (5, 4)]]
    program = assert_runs_alike(model, tmp_path, *feeds, executor=exe)
    assert type in (None, str(program.outputs[0].type))
    assert "concat" not in op_types(program)


def test_a_length_past_the_position_table_names_the_node(tmp_path):
    body, _ = SIZE_CHAINS["positions"]
    model = model_of(f"(float[n,t,6] x) => (float[] y) {{ {body} }}", **CHAIN_CONSTANTS)
    with pytest.raises(gd.ShapeError, match=r"(?s)10 and 9.*the Add node 'y' of .*source.onnx"):
        NODES.run(loaded(model, tmp_path), {"x": normal(2, 10, 6)})


@pytest.mark.parametrize("opset", [7, 9, 10, 11, 13, 17])
def test_old_opsets_keep_their_meaning(tmp_path, opset):
    """Softmax once flattened its input, and bounds and axes were attributes."""
    clip = "Clip<min=0.05>(a)" if opset < 11 else "Clip(a, low)"
    body = f"a = Softmax(x)  b = {clip}  y = ReduceMean<axes=[1]>(b)  z = Softmax<axis=2>(x)"
    text = f"(float[n,3,4] x) => (float[] y, float[] z) {{ {body} }}"
    model = model_of(text, opset, low=np.float32(0.05))
    assert_runs_alike(model, tmp_path, {"x": normal(2, 3, 4)})


def test_initializers_that_old_files_list_as_inputs_are_weights(tmp_path):
    text = "(float[n,3] x, float[3,2] w) => (float[n,2] y) { y = MatMul(x, w) }"
    program = loaded(model_of(text, 8, w=normal(3, 2)), tmp_path)
    assert [[v.name for v in vs] for vs in (program.inputs, program.parameters())] == [["x"], ["w"]]


def test_a_models_own_functions_are_inlined(tmp_path):
    text = """(float[n] x) => (float[n] y) {
        h = local.twice<slope=0.5>(x)  y = local.twice<slope=3.0>(h) }
        <domain: "local", opset_import: ["": 18]>
        twice <slope> (a) => (b) { c = Add(a, a)  b = LeakyRelu<alpha: float=@slope>(c) }"""
    program = loaded(model_of(text), tmp_path)
    assert NODES.run(program, {"x": [-1, 1]})[0].tolist() == [-6, 4]


SPATIAL = {
    "conv 1d": "y = Conv<strides=[2], pads=[2, 1], dilations=[2], group=2>(row, w1, bias)",
    "conv same": 'y = Conv<strides=[2, 3], auto_pad="SAME_LOWER">(x, w2)',
    "transposed": """y = ConvTranspose<strides=[2, 3], pads=[1, 0, 0, 1], output_padding=[1, 2],
        group=2>(x, w2)""",
    "transposed same": 'y = ConvTranspose<strides=[2, 2], auto_pad="SAME_UPPER">(x, w2, bias)',
    "max pool": """y, at = MaxPool<kernel_shape=[3, 2], strides=[2, 2], ceil_mode=1,
        pads=[1, 0, 1, 0]>(x)  z = Cast<to=1>(at)""",
    "max pool by columns": """y, at = MaxPool<kernel_shape=[2, 2], storage_order=1>(x)
        z = Cast<to=1>(at)""",
    "average": """y = AveragePool<kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1,
        pads=[1, 1, 1, 1], count_include_pad=1>(x)""",
    "nearest": """y = Resize<mode="nearest", nearest_mode="floor",
        coordinate_transformation_mode="asymmetric">(x, "", scales)""",
    "linear": """s = Shape(x)  r = Add(s, growth)  y = Resize<mode="linear">(x, "", "", r)""",
    "instance norm": "y = InstanceNormalization(x, bias, bias)",
    "lrn": "y = LRN<size=3, alpha=0.5>(x)",
    "shuffle": 'y = DepthToSpace<blocksize=2, mode="CRD">(x)',
    "einsum": 'y = Einsum<equation="nchw,ncgw->nhg">(x, x)',
    "cumulative": "y = CumSum<reverse=1>(x, axis)",
    "reflect": 'y = Pad<mode="reflect">(x, pads)',
}


@pytest.mark.parametrize("body", SPATIAL.values(), ids=SPATIAL)
def test_images_of_any_size(tmp_path, body):
    outputs = "float[] y" + ", float[] z" * ("z =" in body)
    model = model_of(
        f"(float[n,4,h,w] x) => ({outputs}) {{ row = Reshape(x, flat)  {body} }}",
        flat=ints(0, 4, -1),
        w1=normal(4, 2, 3),
        w2=normal(4, 4, 3, 3),
        bias=normal(4),
        scales=floats(1, 1, 2, 0.7),
        growth=ints(0, 0, 3, -2),
        axis=np.int64(2),
        pads=ints(0, 0, 2, -1, 0, 0, 1, 3),
    )
    feeds = [{"x": normal(n, 4, h, w)} for n, h, w in [(1, 5, 10), (2, 8, 7)]]
    program = assert_runs_alike(model, tmp_path, *feeds)
    assert_agree(gd.Executor().run(program, feeds[1]), NODES.run(program, feeds[1]))


LAYER_NORM = """m = ReduceMean<axes=[{}]>(x)  d = Sub(x, m)  q = Pow(d, two)
    v = ReduceMean<axes=[{}]>(q)  e = Add(v, tiny)  r = Sqrt(e)  u = Div(d, r)
    s = Mul(u, gain)  y = Add(s, bias)"""
GELU = "a = Div(x, {})  e = Erf(a)  g = Add(e, one)  p = Mul(x, g)  y = Mul(p, half)"
IDIOMS = {
    "fc": ("p = MatMul(x, w)  y = Add(bias, p)", "fc", True),
    "fc with a matrix added": ("p = MatMul(x, w)  y = Add(p, w)", "fc", False),
    "layer norm": (LAYER_NORM.format(-1, -1), "layer_norm", True),
    "layer norm across rows": (LAYER_NORM.format(1, 1), "layer_norm", False),
    "layer norm of mixed axes": (LAYER_NORM.format(2, 1), "layer_norm", False),
    "gelu": (GELU.format("root"), "gelu", True),
    "gelu of another width": (GELU.format("two"), "gelu", False),
    "gelu by tanh": (
        """h = Mul(x, half)  c = Pow(x, three)  k = Mul(c, cubic)  s = Add(x, k)  a = Mul(s, slope)
        t = Tanh(a)  g = Add(t, one)  y = Mul(h, g)""",
        "gelu",
        True,
    ),
    "scale": ("y = Mul(half, x)", "scale", True),
}


@pytest.mark.parametrize(("body", "kind", "is_found"), IDIOMS.values(), ids=IDIOMS)
def test_chains_become_named_ops_only_where_they_are_those_ops(tmp_path, body, kind, is_found):
    scalars = {"one": 1, "two": 2, "three": 3, "half": 0.5, "tiny": 0.01, "root": 2**0.5}
    scalars |= {"cubic": 0.044715, "slope": (2 / np.pi) ** 0.5}
    model = model_of(
        f"(float[n,5,5] x) => (float[] y) {{ {body} }}",
        opset=11,
        **{name: np.float32(value) for name, value in scalars.items()},
        **{"w": normal(5, 5), "gain": normal(5), "bias": normal(5, seed=1)},
    )
    types = op_types(assert_runs_alike(model, tmp_path, {"x": normal(2, 5, 5)}))
    assert types == [kind] if is_found else kind not in types


def test_what_trains_and_what_does_not(tmp_path):
    model = model_of(
        """(float[n,2,4,4] x) => (float[n,1] y) {
            variance = Identity(gain)
            filters = Constant<value=float[2,2,1,1]{1,2,3,4}>()
            shift = Constant<value=float[4]{1,2,3,4}>()
            a = Conv(x, filters)  b = BatchNormalization(a, gain, zeros, zeros, variance)
            c = Mul(b, half)  d = Add(c, shift)  e = Resize(d, "", scales)  f = Dropout(e, rate)
            g = Add(f, mask)  h = Relu(g)  i = Flatten(h)  y = Gemm<transB=1>(i, w, bias) }""",
        gain=floats(1, 1),
        zeros=floats(0, 0),
        half=floats(0.5),
        scales=floats(1, 1, 0.5, 0.5),
        rate=np.float32(0.1),
        mask=floats(0, -np.inf),
        w=normal(1, 8),
        bias=floats(3),
        unused=normal(7),
    )
    program = assert_runs_alike(model, tmp_path, {"x": normal(3, 2, 4, 4)})
    weights = {weight.name for weight in program.parameters()}
    assert weights == {"filters", "gain", "zeros", "w", "bias"}
    assert set(program.state) - weights == {"zeros#0", "variance"}
    np.testing.assert_array_equal(program.state["w"], normal(1, 8))


@pytest.mark.parametrize("opset", [12, 15])
def test_a_training_batch_norm_keeps_its_mode_through_a_file(tmp_path, opset):
    old = "y, m, v, sm, sv = BatchNormalization<momentum=0.75>"
    node = old if opset < 14 else "y, m, v = BatchNormalization<momentum=0.75, training_mode=1>"
    text = f"(float[n,2] x) => (float[n,2] y) {{ {node}(x, g, b, mean, variance) }}"
    vectors = {"g": floats(1, 2), "b": floats(0, 1), "mean": floats(4, 4), "variance": floats(9, 9)}
    first, x = loaded(model_of(text, opset, **vectors), tmp_path), normal(6, 2)
    gd.onnx.save(first, tmp_path / "saved.onnx")
    for program in (first, gd.onnx.load(tmp_path / "saved.onnx")):
        frozen = gd.optimize_for_inference(program)
        assert_agree(NODES.run(frozen, {"x": x}), [(x - 4) / 3 * vectors["g"] + vectors["b"]])
        (y,) = NODES.run(program, {"x": x})
        np.testing.assert_allclose(y, (x - x.mean(0)) / x.std(0) * [1, 2] + [0, 1], atol=1e-4)
        np.testing.assert_allclose(program.state["mean"], 3 + x.mean(0) / 4, rtol=1e-6)


def test_a_loaded_model_takes_a_new_head_and_fine_tunes(tmp_path):
    model = model_of(
        """(float[n,1,6,6] x) => (float[n,3] old) {
            a = Conv<pads=[1,1,1,1]>(x, w, b)
            n = BatchNormalization(a, gain, shift, mean, variance)
            r = Relu(n)  p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)  features = Flatten(p)
            old = Gemm<transB=1>(features, head) }""",
        **{"w": normal(4, 1, 3, 3) / 3, "b": normal(4), "shift": normal(4, seed=1)},
        **{"gain": floats(1, 1, 1, 1), "mean": normal(4), "variance": floats(2, 2, 2, 2)},
        head=normal(3, 36),
    )
    program = loaded(model, tmp_path)
    before = dict(program.state)
    with gd.program_guard(program):
        logits = layers.fc(program.var("features"), 2, name="new")
        loss = layers.mean(layers.softmax_with_cross_entropy(logits, gd.data("y", [None], "int64")))
        gd.optimizer.Adam(0.02).minimize(loss)
    x = normal(64, 1, 6, 6)
    feed, executor = {"x": x, "y": (x[:, 0, :3].sum(axis=(1, 2)) > 0).astype(int)}, gd.Executor()
    losses = [executor.run(program, feed, [loss])[0] for _ in range(60)]
    assert losses[-1] < losses[0] / 10
    changed = {name for name, value in before.items() if (program.state[name] != value).any()}
    assert changed == {"w", "b", "gain", "shift"}
    gd.onnx.save(gd.optimize_for_inference(program, [logits]), path := tmp_path / "tuned.onnx")
    assert operators(path) == ["Conv", "Relu", "MaxPool", "Flatten", "Gemm"]
    assert_agree(session(path).run(None, {"x": x}), NODES.run(program, feed, [logits]))


@pytest.mark.parametrize("opset", [7, 10, 11])
@pytest.mark.parametrize("bound", ["min", "max"])
def test_a_float16_clip_with_one_bound_stays_float16(exe, tmp_path, opset, bound):
    clip = f"Clip<{bound}=0.5>(x)" if opset < 11 else f"Clip(x, {', ' * (bound == 'max')}half)"
    model = model_of(f"(float16[2] x) => (float16[2] y) {{ y = {clip} }}", opset, half=np.half(0.5))
    (y,) = exe.run(loaded(model, tmp_path), {"x": [0, 1]})
    np.testing.assert_array_equal(y, np.float16([0, 1]).clip(**{bound: 0.5}), strict=True)


def test_a_squeeze_without_axes_never_gives_another_shape(exe, tmp_path):
    program = loaded(model_of("(float[n,4,1] x) => (float[n,4] y) { y = Squeeze(x) }"), tmp_path)
    assert exe.run(program, {"x": normal(2, 4, 1)})[0].shape == (2, 4)
    with pytest.raises(ValueError, match=r"(?s)Squeeze with no axes.*n = 1"):
        exe.run(program, {"x": normal(1, 4, 1)})
    optimized = gd.optimize_for_inference(program)
    gd.testing.assert_same_outputs(program, optimized)
    gd.onnx.save(optimized, tmp_path / "again.onnx")
    assert session(tmp_path / "again.onnx").run(None, {"x": normal(1, 4, 1)})[0].shape == (4,)


def test_a_float16_power_does_not_round_a_wider_exponent(exe, tmp_path):
    model = model_of("(float16[1] x, int64[1] n) => (float16[1] y) { y = Pow(x, n) }")
    (y,) = exe.run(loaded(model, tmp_path), {"x": [-1], "n": [2049]})
    np.testing.assert_array_equal(y, np.float16([-1]), strict=True)
