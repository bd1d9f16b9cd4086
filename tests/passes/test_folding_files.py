"""Each way in which ONNX files scale and shift channels, with ONNX Runtime as the judge."""

import re

import numpy as np
import onnx
import pytest
from onnx_support import assert_agree, ints, loaded, model_of, normal, operators, session

import graphdrop as gd

SHAPES = {
    **dict.fromkeys(("g", "b", "m", "c"), (6,)),
    **{"W": (4, 6), "T": (6, 4), "S": (4, 4), "K": (6, 4, 3, 3), "U": (4, 3, 3, 3)},
    **{"p": (6, 1, 1), "q": (1, 6, 1, 1), "column": (6, 1), "row": (5,)},
}
SETTINGS = {"to": ints(1, 6, 1, 1), "axes": ints(1, 2), "flat": ints(-1, 6)}
NORM = "y = BatchNormalization(h, g, b, m, v)"
MATRIX, ROWS, IMAGE = (4, 4), (2, 4, 4), (2, 4, 7, 7)


def optimized_operators(body, shape, folder, dtype="float32"):
    """Of the written file, which is no larger than its source and agrees with it."""
    arrays = {name: normal(*size, seed=i) for i, (name, size) in enumerate(SHAPES.items())}
    arrays |= {"v": 0.5 + normal(6) ** 2, "half": np.float32(0.5), "huge": np.float32(1.5 * 2**23)}
    names = re.findall(r"\w+", body)
    used = {name: arrays[name].astype(dtype) for name in names if name in arrays}
    used |= {name: SETTINGS[name] for name in names if name in SETTINGS}
    element = "float" if dtype == "float32" else dtype
    source = model_of(f"({element}{list(shape)} x) => ({element}[] y) {{ {body} }}", **used)
    source = onnx.shape_inference.infer_shapes(source)
    program = gd.optimize_for_inference(loaded(source, folder))
    assert not any(step.diff for step in gd.passes.trace_inference(program).steps)
    gd.onnx.save(program, folder / "saved.onnx")
    feed = {"x": normal(*shape).astype(dtype)}
    results = (session(model).run(None, feed) for model in (folder / "saved.onnx", source))
    assert_agree(*results, tolerance=1e-5 if dtype == "float32" else 4e-3)
    saved = onnx.load(folder / "saved.onnx")
    stored = sum(onnx.numpy_helper.to_array(t).nbytes for t in saved.graph.initializer)
    assert stored <= sum(array.nbytes for array in used.values())
    return " ".join(operators(folder / "saved.onnx"))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    ("body", "shape", "expected"),
    [
        (f"h = MatMul(x, W) {NORM}", MATRIX, "Gemm"),
        (f"h = Gemm<transB=1, alpha=0.5, beta=2.0>(x, T, c) {NORM}", MATRIX, "Gemm"),
        (f"h = Gemm<transA=1>(x, W, c) {NORM}", MATRIX, "Gemm Add"),
        (f"h = MatMul(T, x) {NORM}", ROWS, "MatMul Add"),
        (f'h = Einsum<equation="bi,oi->bo">(x, T) {NORM}', MATRIX, "Einsum Add"),
        (
            f"a = MatMul(x, W) e = Add(a, c) h = Transpose<perm=[0,2,1]>(e) {NORM}",
            ROWS,
            "MatMul Add Transpose",
        ),
        (f"a = MatMul(x, W) h = Reshape(a, flat) {NORM}", ROWS, "MatMul Add Reshape"),
        ("h = MatMul(x, W) y = Mul(g, h)", ROWS, "MatMul"),
        (f"a = Conv(x, K) h = Add(p, a) {NORM}", IMAGE, "Conv"),
        (f"h = ConvTranspose<group=2, strides=[2,2]>(x, U) {NORM}", IMAGE, "ConvTranspose"),
        ("a = Conv(x, K, c) h = Div(a, p) y = Sub(q, h)", IMAGE, "Conv"),
        (
            "a = Conv(x, K) r = Reshape(g, to) s = Unsqueeze(b, axes) h = Mul(r, a) y = Sub(h, s)",
            IMAGE,
            "Conv",
        ),
        (
            "t = Transpose<perm=[0,3,1,2]>(x) a = Conv(t, K) h = Transpose<perm=[0,2,3,1]>(a) "
            "d = Sub(h, m) r = Sqrt(v) i = Reciprocal(r) e = Mul(d, i) f = Mul(e, g) y = Add(f, b)",
            (2, 7, 7, 4),
            "Transpose Conv Transpose",
        ),
        (
            "a = Conv(x, K) t = Transpose<perm=[0,2,3,1]>(a) e = Mul(t, g) "
            "y = Transpose<perm=[0,3,1,2]>(e)",
            IMAGE,
            "Conv",
        ),
        # These must stay.
        ("h = Conv(x, K) y = Mul(h, row)", IMAGE, "Conv Mul"),
        ("h = Conv(x, K) y = Mul(h, g)", (2, 4, 8, 8), "Conv Mul"),
        ("h = MatMul(x, W) y = Div(g, h)", MATRIX, "MatMul Div"),
        ("h = MatMul(x, W) y = Mul(h, column)", (6, 4), "MatMul Mul"),
        (
            "a = Mul(x, half) h = MatMul(a, S) t = Tanh(h) y = MatMul(t, S)",
            MATRIX,
            "Mul MatMul Tanh MatMul",
        ),
        (
            "a = MatMul(x, S) i = Mul(a, half) t = Transpose<perm=[0,2,1]>(x) e = MatMul(i, t) "
            "y = Softmax(e)",
            ROWS,
            "MatMul Mul Transpose MatMul Softmax",
        ),
        (
            "a = MatMul(x, S) e = MatMul(a, x) s = Mul(e, half) y = Softmax(s)",
            ROWS,
            "MatMul MatMul Mul Softmax",
        ),
        ("a = MatMul(x, S) s = Mul(a, half) y = Softmax(s)", ROWS, "MatMul Softmax"),
    ],
)
def test_what_is_left_of_a_chain(body, shape, expected, dtype, tmp_path):
    assert optimized_operators(body, shape, tmp_path, dtype) == expected


def test_rounding_by_a_large_shift_stays(tmp_path):
    body = "a = Conv(x, K, c) h = Add(a, huge) y = Sub(h, huge)"
    assert optimized_operators(body, IMAGE, tmp_path) == "Conv Add Sub"


def test_constants_fold_as_weights_do(program):
    x, weight, gain = gd.data("x", [None, 4]), normal(4, 6), normal(6)
    program.outputs = [gd.layers.tanh((x @ gd.constant(weight) - gain) * gd.constant(gain))]
    folded = gd.testing.assert_pass(gd.passes.fold_batch_norm, program)
    assert [op.type for op in folded.ops] == ["fc", "tanh"]


@pytest.mark.parametrize("opset", [13, 18])
def test_a_mean_is_one_node(opset, program, tmp_path):
    program.outputs = [gd.layers.reduce_mean(gd.data("x", [None, None, 3]), dim=1)]
    gd.onnx.save(program, tmp_path / "mean.onnx", opset=opset)
    assert operators(tmp_path / "mean.onnx") == ["ReduceMean"]
    x = normal(2, 5, 3)
    assert_agree(session(tmp_path / "mean.onnx").run(None, {"x": x}), [x.mean(1)])
