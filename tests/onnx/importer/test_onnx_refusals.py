"""Files that cannot be read get a FormatError that says why, quickly and in little memory."""

import os
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import AttributeProto, helper
from onnx_support import loaded, model_of, normal, written

import graphdrop as gd
from graphdrop.onnx.importer import checking
from graphdrop.onnx.importer import files as reading
from graphdrop.onnx.importer.operators import READERS

LOCAL = '<domain: "local", opset_import: ["": 18, "local": 1]>'


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('y = Gelu<approximate="sigmoid">(x)', "approximate='sigmoid' is not supported"),
        ('y = Pad<mode="mirror">(x, pair)', "mode='mirror' is not supported"),
        ('y = MaxPool<kernel_shape=[2], auto_pad="FULL">(x)', "auto_pad='FULL' is not supported"),
        ('y = MaxPool<kernel_shape=[2], auto_pad="VALID", pads=[1,1]>(x)', "cannot go with"),
        ("y = Mod<fmod=2>(x, x)", "fmod=2 is not supported"),
        ("y = Relu<slope=2>(x)", "Unrecognized attribute: slope"),
        ("y = Transpose<perm=[0, 1]>(x)", "perm must list each of the 3 axes"),
        ("y = Add(x, pair)", "expected one dtype, got float32 and int64"),
        ("y = Relu(missing)", "missing"),
        ("y = Dropout(x, rate)", "dropout_prob must be from 0 to 1, got 1.5"),
    ],
)
def test_a_node_that_cannot_be_followed_is_named(tmp_path, body, message):
    text = f"(float[n,2,4] x, int64[2] shape) => (float[] y) {{ [culprit] {body} }}"
    model = model_of(text, 20, pair=np.array([1, 1]), w=normal(4), rate=np.float32(1.5))
    with pytest.raises(gd.FormatError, match=message) as error:
        loaded(model, tmp_path)
    assert "culprit" in str(error.value)


@pytest.mark.parametrize("opset", [0, 99])
def test_an_opset_out_of_range_is_refused(tmp_path, opset):
    model = model_of("(float[2] x) => (float[2] y) { y = Dropout(x) }")
    model.opset_import[0].version = opset
    with pytest.raises(gd.FormatError, match=f"expected an opset from 1 to .*got {opset}"):
        loaded(model, tmp_path)


def linear_model():
    return model_of("(float[n,30] x) => (float[n,30] y) { y = MatMul(x, w) }", w=normal(30, 30))


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-40], lambda b: b"<html>" + b])
def test_a_damaged_file_is_refused(tmp_path, damage):
    (path := tmp_path / "model.onnx").write_bytes(damage(linear_model().SerializeToString()))
    with pytest.raises(gd.FormatError, match="model.onnx is damaged, or is not an ONNX file"):
        gd.onnx.load(path)


def test_a_missing_file_gets_the_usual_error(tmp_path):
    with pytest.raises(FileNotFoundError):
        gd.onnx.load(tmp_path / "absent.onnx")


@pytest.fixture
def external(tmp_path):
    """A model whose weight is in a file beside it."""
    (folder := tmp_path / "model").mkdir()
    onnx.save(linear_model(), folder / "m.onnx", save_as_external_data=True, location="m.data")
    return folder / "m.onnx"


def test_external_data_is_found_from_any_working_folder(external, monkeypatch):
    for folder, path in [
        ("/", external),
        (external.parent, "m.onnx"),
        (external.parent.parent, "model/m.onnx"),
    ]:
        monkeypatch.chdir(folder)
        np.testing.assert_array_equal(gd.onnx.load(path).state["w"], normal(30, 30))


def test_missing_external_data_is_named_with_its_folder(external, monkeypatch):
    monkeypatch.chdir(external.parent)
    os.remove("m.data")
    with pytest.raises(gd.FormatError) as error:
        gd.onnx.load("m.onnx")
    assert str(external.parent / "m.data") in str(error.value)


@pytest.mark.parametrize(
    "route", ["parent", "absolute", "link", "linked folder", "missing", "short"]
)
def test_external_data_is_never_read_from_outside_the_folder(external, route):
    folder, outside = external.parent, external.parent.parent / "outside.data"
    (folder / "m.data").rename(outside)
    os.symlink(outside, folder / "link")
    os.symlink(outside.parent, folder / "up")
    (folder / "short").write_bytes(outside.read_bytes()[:100])
    routes = {
        "parent": "../outside.data",
        "absolute": str(outside),
        "linked folder": "up/outside.data",
    }
    model = onnx.load(external, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = routes.get(route, route)
    external.write_bytes(model.SerializeToString())
    with pytest.raises(gd.FormatError, match="cannot read the tensor 'w'"):
        gd.onnx.load(external)


def test_a_tensor_larger_than_its_data_is_refused(tmp_path):
    for dims, message in [([1 << 15, 1 << 15], "cannot read the tensor"), ([1 << 40], "hold over")]:
        model = linear_model()
        model.graph.initializer[0].dims[:] = dims
        with pytest.raises(gd.FormatError, match=message):
            loaded(model, tmp_path)


def test_a_small_file_cannot_repeat_its_data_without_end(external, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "MAX_REPEATED_BYTES", 10 * normal(30, 30).nbytes)
    overlapping = onnx.load(external, load_external_data=False)
    for number in range(11):
        overlapping.graph.initializer.append(overlapping.graph.initializer[0])
        overlapping.graph.initializer[-1].name = f"w{number}"
    external.write_bytes(overlapping.SerializeToString())
    copies = " ".join(f"w{i} = Identity(w)" for i in range(12))
    total = ", ".join(f"w{i}" for i in range(12))
    text = f"() => (float[30,30] y) {{ {copies}  y = Sum({total}) }}"
    for path in (external, written(model_of(text, w=normal(30, 30)), tmp_path)):
        with pytest.raises(gd.FormatError, match="copies of the same tensors take over"):
            gd.onnx.load(path)


@pytest.mark.parametrize(
    "body",
    [
        "a = ConstantOfShape<value=float[1]{1}>(huge)  b = Exp(a)  y = ReduceSum<keepdims=0>(b)",
        "a = Range(zero, many, one)  b = Cast<to=1>(a)  y = ReduceSum<keepdims=0>(b)",
        "a = Tile(w, huge)  y = ReduceMax<keepdims=0>(a)",
        "a = Range(zero, many, one)  y = Reshape(x, a)",
    ],
)
@pytest.mark.parametrize("opset", [11, 18])
def test_a_huge_declared_tensor_is_never_filled(tmp_path, body, opset):
    numbers = {"zero": 0, "one": 1, "many": 10**12, "huge": [10**6, 10**6]}
    text = f"(float[n] x) => (float[] y) {{ {body} }}"
    path = written(model_of(text, opset, w=normal(2, 2), **numbers), tmp_path)
    tracemalloc.start()
    try:
        gd.onnx.save(gd.optimize_for_inference(gd.onnx.load(path)), tmp_path / "saved.onnx")
        assert tracemalloc.get_traced_memory()[1] < 1 << 25
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("depth", "call", "message"),
    [
        (1, "b = local.f0(a)", "calls itself"),
        (40, "c = local.f{0}(a)  b = local.f{0}(c)", f"over {checking.MAX_NODES} nodes"),
        (2000, "b = local.f{0}(a)", "nest over"),
    ],
)
def test_functions_that_would_not_inline_are_refused(tmp_path, depth, call, message):
    functions = [f"{LOCAL} f{i} (a) => (b) {{ {call.format(i + 1)} }}" for i in range(depth)]
    last = f"{LOCAL} f{depth} (a) => (b) {{ b = Relu(a) }}"
    text = " ".join(["(float[n] x) => (float[n] y) { y = local.f0(x) }", *functions, last])
    with pytest.raises(gd.FormatError, match=message):
        loaded(model_of(text), tmp_path)


def varied_model():
    return model_of(
        """(float[n,2,6,6] x) => (float[] y) {
            a = Conv<pads=[1,1,1,1], strides=[2,1], group=1>(x, w, b)
            c = BatchNormalization(a, b, b, b, b)
            d = MaxPool<kernel_shape=[2,2], ceil_mode=1>(c)
            e = Resize<mode="linear">(d, scales, scales)
            s = Shape(e)  first = Slice(s, zero, one)  r = Concat<axis=0>(first, rest)
            f = Reshape(e, r)
            g, mask = Dropout<ratio=0.3>(f)  h, i = Split<axis=1>(g)  j = Gather<axis=1>(h, one)
            k = Transpose<perm=[1,0]>(i)  l = Mul(k, k)  m = Softmax<axis=0>(l)
            y = Gemm<transB=0>(m, j) }""",
        opset=11,
        **{"w": normal(2, 2, 3, 3), "b": abs(normal(2)), "scales": np.float32([1, 1, 2, 2])},
        **{"zero": [0], "one": [1], "rest": [-1]},
    )


def mutate(model, rng):
    """Change one thing that the parser would accept."""
    graph, number = model.graph, int(rng.choice([-(2**63), -2, -1, 0, 1, 3, 70, 2**31, 2**63 - 1]))
    node, other = (graph.node[i] for i in rng.integers(len(graph.node), size=2))
    tensor = graph.initializer[rng.integers(len(graph.initializer))]
    match rng.integers(6):
        case 0:
            node.op_type = rng.choice(sorted(READERS))
            del node.attribute[:]
        case 1 if node.input:
            node.input[rng.integers(len(node.input))] = rng.choice(["", tensor.name, *other.output])
        case 2 if node.attribute:
            attribute = node.attribute[rng.integers(len(node.attribute))]
            if attribute.type == AttributeProto.INTS:
                attribute.ints[0] = number
            else:
                attribute.CopyFrom(helper.make_attribute(attribute.name, number))
        case 3:
            value = np.full(rng.choice([1, 2, 4], rng.integers(3)), number)
            dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
            tensor.CopyFrom(onnx.numpy_helper.from_array(value.astype(dtype), tensor.name))
        case 4:
            graph.input[0].type.tensor_type.shape.dim[rng.integers(4)].dim_value = number
        case _:
            model.opset_import[0].version = rng.integers(7, 25)


@pytest.mark.parametrize("rounds", [60, pytest.param(3000, marks=pytest.mark.slow)])
def test_altered_models_load_or_get_a_format_error(tmp_path, rounds):
    rng, outcomes = np.random.default_rng(0), set()
    contents = np.frombuffer(varied_model().SerializeToString(), "uint8")
    for _ in range(rounds):
        model, flipped = varied_model(), contents.copy()
        mutate(model, rng)
        flipped[rng.integers(len(contents))] = rng.integers(256)
        for data in (model.SerializeToString(), flipped.tobytes()):
            (tmp_path / "altered.onnx").write_bytes(data)
            try:
                gd.verify(gd.onnx.load(tmp_path / "altered.onnx"))
                outcomes.add("loaded")
            except gd.FormatError:
                outcomes.add("refused")
    assert outcomes == {"loaded", "refused"}
