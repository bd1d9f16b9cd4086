"""One node in, one op, one node out, with ONNX Runtime as the judge of both files."""

import itertools

import numpy as np
import pytest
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
    without_source,
)
from support import onnx_runner, op_types

import graphdrop as gd
from graphdrop import layers

TENSORS = {
    **{"w": normal(4, 3, 3, 4), "b": normal(3), "gain": normal(4), "shift": normal(4, seed=1)},
    **{"scales": floats(1, 1, 2, 0.5), "sizes": ints(9, 4), "roi": floats(0.1, -0.2, 0.9, 0.7)},
    **{"pads": ints(0, 0, 2, 1, 0, 0, 1, 3), "repeats": ints(1, 2, 1, 3), "one": floats(1.5)},
    **{"axis": np.array(-2), "order": np.array([[3, -4, 1, 2]])},
    **{"points": np.array([[0, 3], [-1, 0], [0, 1], [0, 2]]), "same": np.array([[1, 1, -3, 0]])},
    **{"row": normal(1, 4, seed=2)},
}
NODES_AND_OPS = [
    ("ConvTranspose<strides=[2, 3], pads=[1, 0, 2, 1], output_padding=[1, 2]>(x, w, b)", 13),
    ('ConvTranspose<strides=[3, 2], auto_pad="SAME_LOWER", group=2>(x, w)', 18),
    ("ConvTranspose<dilations=[2, 1]>(x, w, b)", 22),
    ('Resize(x, "", scales)', 13),
    ('Resize<mode="linear", antialias=1>(x, "", scales)', 18),
    ('Resize<mode="cubic", axes=[2, 3], exclude_outside=1>(x, "", "", sizes)', 18),
    ('Einsum<equation="nchw,nkhw->nck">(x, x)', 13),
    ('Einsum<equation="nchw,c,c->wn">(x, gain, one)', 18),
    ("Tile(x, repeats)", 13),
    ('Pad<mode="edge">(x, pads)', 13),
    ('Pad<mode="reflect">(x, pads)', 13),
    ('Pad<mode="wrap">(x, pads)', 19),
    ("Pad(x, pads, fed)", 13),
    ("InstanceNormalization(x, gain, shift)", 13),
    ("GroupNormalization<num_groups=2, epsilon=0.1>(x, gain, shift)", 21),
    ("RMSNormalization<epsilon=0.1>(last, gain)", 23),
    ("CumSum<exclusive=1, reverse=1>(x, axis)", 14),
    ("GatherElements<axis=1>(last, same)", 13),
    ("GatherND(x, points)", 13),
    ("ScatterND(last, points, gain)", 13),
    ('ScatterND<reduction="mul">(last, points, gain)', 16),
    ("ScatterElements<axis=-1>(last, order, row)", 13),
    ('ScatterElements<axis=1, reduction="min">(last, same, row)', 18),
]


def one_node(node, opset, shape="n,4,h,w", **tensors):
    text = f"(float[{shape}] x, float[n,4] last, float fed) => (float[] y) {{ y = {node} }}"
    return model_of(text, opset, **TENSORS | tensors)


def feed_of(*shape):
    return {"x": normal(*shape), "last": normal(shape[0], 4), "fed": np.array(2.5, "float32")}


@pytest.mark.parametrize(("node", "opset"), NODES_AND_OPS)
def test_a_node_is_one_op_and_is_written_as_itself(tmp_path, node, opset):
    model, path = one_node(node, opset), tmp_path / "saved.onnx"
    program = loaded(model, tmp_path)
    assert len([kind for kind in op_types(program) if kind != "constant"]) == 1
    run_exported = onnx_runner(without_source(program), path, opset=opset)
    assert [kind for kind in operators(path) if kind != "Constant"] == [model.graph.node[0].op_type]
    for feed in (feed_of(1, 4, 5, 6), feed_of(2, 4, 8, 7)):
        expected = session(model).run(None, feed)
        assert_agree(NODES.run(program, feed), expected)
        assert_agree(run_exported(feed), expected)


def test_top_k_of_a_run_time_size_is_one_op_and_is_written_as_itself(tmp_path):
    text = """(float[n,m] x) => (float[] y, int64[] i) {
        s = Shape<end=1>(x)  k = Min(s, five)  y, i = TopK<axis=0, largest=0>(x, k) }"""
    feeds = ({"x": normal(rows, 3).round()} for rows in (2, 30))
    program = assert_runs_alike(model_of(text, five=ints(5)), tmp_path, *feeds)
    assert op_types(program) == ["topk"]
    assert operators(tmp_path / "saved.onnx").count("TopK") == 1


def test_a_product_over_a_run_time_size(tmp_path):
    model = model_of("(float[n,m] x) => (float[] y) { y = ReduceProd(x, axis) }", axis=ints(1))
    assert_runs_alike(model, tmp_path, {"x": normal(2, 5)}, {"x": normal(3, 1)})


@pytest.mark.parametrize(
    ("node", "opset"),
    [
        ("GroupNormalization<num_groups=1>(x, one, zero)", 18),
        ("InstanceNormalization(first, one, zero)", 18),
        ("RMSNormalization(x, one)", 23),
    ],
)
def test_a_norms_weights_train_even_with_one_element(tmp_path, node, opset):
    body = f"first = ReduceMax(x, axis)  y = {node}"
    weights = {"one": floats(2), "zero": floats(0), "axis": ints(1)}
    model = model_of(f"(float[n,4,5] x) => (float[] y) {{ {body} }}", opset, **weights)
    program = assert_runs_alike(model, tmp_path, {"x": normal(2, 4, 5)})
    assert {w.name for w in program.parameters()} == {x for x in ("one", "zero") if x in node}


def test_group_normalization_of_opset_18_has_a_weight_for_each_group(tmp_path):
    node, pair = "GroupNormalization<num_groups=2>(x, gain, shift)", floats(2, -3)
    model = one_node(node, 18, gain=pair, shift=pair + 1)
    program = assert_runs_alike(model, tmp_path, feed_of(2, 4, 3, 5))
    assert op_types(program) == ["group_norm"]
    assert "InstanceNormalization" in operators(tmp_path / "saved.onnx")


@pytest.mark.parametrize("shape", ["n,4,5,6", "n,4,h,w"])
@pytest.mark.parametrize("auto_pad", ["NOTSET", "SAME_UPPER"])
def test_a_transposed_convolution_to_a_given_shape(tmp_path, shape, auto_pad):
    node = f'ConvTranspose<strides=[2, 2], output_shape=[12, 13], auto_pad="{auto_pad}">(x, w, b)'
    assert_runs_alike(one_node(node, 18, shape), tmp_path, feed_of(2, 4, 5, 6))
    assert "ConvTranspose" in operators(tmp_path / "saved.onnx")


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(
    ("kind", "opset", "scales"),
    [
        ("Resize", 10, (0.6, 0.7)),
        ("Resize", 10, (0.6, 1.7)),
        ("Resize", 10, (2.5, 1 / 3)),
        ("Upsample", 9, (2.5, 1.3)),
        ("Upsample", 7, (1.5, 2.0)),
    ],
)
def test_old_resizing_keeps_its_meaning(tmp_path, kind, opset, scales, mode):
    given = f", scales={[1.0, 1.0, *scales]}>(x)" if opset == 7 else ">(x, scales)"
    model = one_node(f'{kind}<mode="{mode}"{given}', opset, scales=floats(1, 1, *scales))
    assert_runs_alike(model, tmp_path, feed_of(1, 4, 5, 10), feed_of(2, 4, 12, 7))


def test_nearest_of_opset_10_rounds_up_where_it_shrinks(tmp_path):
    model = model_of("(float[5] x) => (float[3] y) { y = Resize(x, by) }", 10, by=floats(0.6))
    assert NODES.run(loaded(model, tmp_path), {"x": np.arange(5)})[0].tolist() == [0, 2, 4]


HALVES = {
    "by a product": "g = Mul(f, half)  k = Floor(g)",
    "by a quotient": "k = Div(f, two)",
    "rounded up": "g = Mul(f, half)  k = Ceil(g)",
    "to nearest": "g = Div(f, two)  i = Add(g, half)  k = Floor(i)",
}


@pytest.mark.parametrize("halving", HALVES.values(), ids=HALVES)
def test_resizing_to_half_of_a_run_time_size(tmp_path, halving):
    text = f"""(float[n,4,h,w] x) => (float[] y) {{
        front = Shape<end=2>(x)  s = Shape<start=2>(x)  f = Cast<to=1>(s)  {halving}
        r = Cast<to=7>(k)  sizes = Concat<axis=0>(front, r)
        y = Resize<mode="linear">(x, "", "", sizes) }}"""
    model = model_of(text, half=np.float32(0.5), two=np.float32(2))
    program = assert_runs_alike(
        model, tmp_path, {"x": normal(1, 4, 5, 8)}, {"x": normal(2, 4, 6, 3)}
    )
    assert op_types(program) == ["resize"]


COORDINATES = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners"]
COORDINATES += ["asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize"]


@pytest.mark.parametrize("rounds", [4, pytest.param(30, marks=pytest.mark.slow)])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resizing_of_every_kind_agrees_in_onnx_runtime(tmp_path, mode, rounds):
    """Whether it is written as Resize or, where that would not give the same, as its formula."""
    rng, path, kinds = np.random.default_rng(len(mode)), tmp_path / "m.onnx", []

    def pick(*options):
        return options[rng.integers(len(options))]

    for coordinates, _ in itertools.product(COORDINATES, range(rounds)):
        shape, axes = pick(
            *[([2, 3, 8, 6], [3, 2])] * 3, ([2, 8, 6, 3], [1, 2]), ([2, 3, 8], [2]), ([8, 6], [0])
        )
        options = {"mode": mode, "coordinates": coordinates, "axes": axes}
        options |= {"exclude_outside": pick(False, True), "antialias": pick(False, False, True)}
        options["rounding"] = pick("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
        if pick(False, True):
            options["scales"] = [pick(0.25, 0.5, 0.6, 1, 1.1, 1.5, 2) for _ in axes]
        else:
            options["sizes"] = [pick(1, 3, 4, 6, 7, 11, 14) for _ in axes]
            options["aspect_ratio"] = pick("stretch", "stretch", "not_larger", "not_smaller")
        if coordinates == "tf_crop_and_resize":
            options |= {"roi": [-0.13] * len(axes) + [0.82] * len(axes), "extrapolation_value": 9}
        with gd.program_guard(gd.Program()) as program:
            layers.resize(gd.data("x", shape), **options)
        feed, run_exported = (
            {"x": normal(*shape)},
            onnx_runner(program, path, opset=pick(13, 19, 19)),
        )
        assert_agree(run_exported(feed), NODES.run(program, feed))
        kinds += operators(path)
    assert rounds < kinds.count("Resize") < rounds * len(COORDINATES)


@pytest.mark.parametrize("size", [{"scales": 1.3}, {"scales": 1.01}, {"sizes": [0]}])
def test_sizes_that_onnx_runtime_would_treat_otherwise(tmp_path, program, size):
    """In float32, 90 * 1.3 is less than 117."""
    layers.resize(gd.data("x", [2, 3, 90]), mode="linear", **size)
    feed = {"x": normal(2, 3, 90)}
    assert_agree(onnx_runner(program, tmp_path / "m.onnx")(feed), NODES.run(program, feed))
