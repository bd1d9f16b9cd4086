"""Exports run in ONNX Runtime at every opset, with named ops as ONNX's own operators."""

import numpy as np
import onnx
import pytest
from onnx_support import assert_agree, normal, operators
from support import DOWNGRADE, UPSCALE, batch, classifier, onnx_runner, op_types

import graphdrop as gd
from graphdrop import layers
from graphdrop.distributed.parallelize import split_batch
from graphdrop.onnx.exporter.model import NEWEST_OPSET, OLDEST_OPSET

NODES = gd.Executor(jit=False)


@pytest.mark.parametrize("opset", range(OLDEST_OPSET, NEWEST_OPSET + 1))
def test_a_network_is_written_as_its_own_operators_and_read_back(tmp_path, program, opset):
    x = layers.conv2d(gd.data("x", [None, 3, 9, 9]), 4, 3, padding=1)
    x = layers.lrn(layers.leaky_relu(layers.batch_norm(x)), 3)
    x = layers.pool2d(layers.pool2d(x, 2, "max", 2, ceil_mode=True), 3, "avg", 1, 1)
    x = layers.gelu(layers.layer_norm(layers.fc(layers.flatten(x), 6, name="hidden")))
    layers.softmax(x)
    for name, value in dict(program.state).items():
        program.state[name] = (
            abs(normal(*value.shape)) if "variance" in name else normal(*value.shape)
        )
    model, path, feed = program.clone(for_test=True), tmp_path / "m.onnx", {"x": normal(2, 3, 9, 9)}
    assert_agree(onnx_runner(model, path, opset=opset)(feed), NODES.run(model, feed))
    wanted = {"Conv", "BatchNormalization", "LeakyRelu", "LRN", "MaxPool", "AveragePool", "Gemm"}
    wanted |= {kind for kind in ("LayerNormalization", "Gelu") if onnx.defs.has(kind, opset)}
    assert wanted <= set(operators(path))
    again = gd.onnx.load(path)
    assert_agree(NODES.run(again, feed), NODES.run(model, feed))
    assert again.var("hidden").producer.type == "fc"
    assert opset < 17 or op_types(again) == op_types(model)
    assert {w.name for w in again.parameters()} == {w.name for w in model.parameters()}


@pytest.mark.parametrize("opset", [OLDEST_OPSET - 1, NEWEST_OPSET + 1])
def test_other_opsets_are_refused(tmp_path, program, opset):
    layers.relu(gd.data("x", [2]))
    with pytest.raises(ValueError, match="opset must be from 13 to 28"):
        gd.onnx.save(program, tmp_path / "m.onnx", opset)


@pytest.mark.parametrize("opset", [13, 22])
def test_windows_of_every_kind_agree_in_onnx_runtime(tmp_path, opset):
    """Whether they are written as one operator or, where it cannot say the same, as a formula."""
    rng, path, kinds = np.random.default_rng(opset), tmp_path / "m.onnx", []
    for _ in range(60):
        size, stride, dilation = (rng.integers(1, top, 2).tolist() for top in (4, 4, 3))
        margins = [int(rng.integers(length)) for length in size for _ in range(2)]
        padding = ["SAME", "SAME_LOWER", margins, margins][rng.integers(4)]
        layout, (is_fixed, ceil_mode, exclusive) = rng.choice(["NCHW", "NHWC"]), rng.random(3) < 0.5
        with gd.program_guard(gd.Program(seed=1)) as program:
            x = gd.data("x", [None, 8, 7, 8] if is_fixed else [None, 8, None, 8])
            layers.conv2d(x, 4, size, stride, padding, dilation, 2, data_format=str(layout))
            for kind in ("max", "avg"):
                options = {"ceil_mode": bool(ceil_mode), "exclusive": bool(exclusive)}
                options |= {"data_format": str(layout), "dilation": dilation}
                layers.pool2d(x, size, kind, stride, padding, **options)
        feed = {"x": normal(2, 8, 7, 8)}
        assert_agree(onnx_runner(program, path, opset=opset)(feed), NODES.run(program, feed))
        kinds += operators(path)
    assert all(20 < kinds.count(kind) <= 60 for kind in ("Conv", "MaxPool"))
    assert 5 < kinds.count("AveragePool") < 60


def test_float16_softplus_stays_finite_in_onnx_runtime(tmp_path, program):
    layers.softplus(gd.data("x", [None], "float16"))
    x = np.float16([-200, -5, 0, 3, 89, 60_000])
    (y,) = onnx_runner(program, tmp_path / "model.onnx")({"x": x})
    np.testing.assert_allclose(y, np.logaddexp(0, x.astype("float64")), rtol=1e-3, atol=1e-7)


def test_a_constant_does_not_come_back_as_a_weight(tmp_path, program):
    gd.data("x", [None, 3]) * gd.parameter("w", normal(3)) + normal(3, seed=1)
    gd.onnx.save(program, tmp_path / "m.onnx")
    assert [weight.name for weight in gd.onnx.load(tmp_path / "m.onnx").parameters()] == ["w"]


@pytest.mark.parametrize(("opset", "ir_version"), [(13, 7), (18, 8), (21, 10)])
def test_onnx_has_a_symbolic_batch_and_the_oldest_ir_version(tmp_path, opset, ir_version):
    program, path = classifier().clone(for_test=True), tmp_path / "model.onnx"
    model = gd.optimize_for_inference(program, ["logits", "loss"])
    run_exported = onnx_runner(model, path, opset=opset)
    for size in (1, 9):
        expected = gd.Executor().run(program, batch(size), ["logits", "loss"])
        for actual, value in zip(run_exported(batch(size)), expected, strict=True):
            np.testing.assert_allclose(actual, value, atol=1e-5)
    exported = onnx.load(path)
    assert exported.ir_version == ir_version
    assert exported.graph.input[0].type.tensor_type.shape.dim[0].dim_param
    assert [output.name for output in exported.graph.output] == ["logits", "loss"]


@pytest.mark.parametrize(("implementation", "value"), [(DOWNGRADE, 0.7), (UPSCALE, 1)])
def test_the_scale_survives_export(program, tmp_path, implementation, value):
    layers.dropout(gd.data("x", [None]), 0.3, dropout_implementation=implementation)
    for model in (program.clone(for_test=True), gd.optimize_for_inference(program)):
        (y,) = onnx_runner(model, tmp_path / "model.onnx")({"x": np.ones(5, "float32")})
        np.testing.assert_allclose(y, value)


@pytest.mark.parametrize("shape", [[None], [4000]])
def test_live_dropouts_stay_random_and_apart_in_onnx_runtime(program, tmp_path, shape):
    x = gd.data("x", shape)
    layers.dropout(x, 0.25), layers.dropout(x, 0.25)
    run_exported = onnx_runner(program, tmp_path / "model.onnx")
    masks = np.concatenate([run_exported({"x": np.ones(4000, "float32")}) for _ in range(3)])
    np.testing.assert_allclose(masks.mean(axis=1), 0.75, atol=0.04)
    np.testing.assert_allclose(np.corrcoef(masks), np.eye(6), atol=0.09)


def test_a_data_parallel_program_is_written_for_one_process(tmp_path):
    program = classifier(gd.optimizer.SGD(0.1))
    run_exported = onnx_runner(split_batch(program).clone(for_test=True), tmp_path / "m.onnx")
    assert_agree(run_exported(batch()), NODES.run(program.clone(for_test=True), batch()))


def test_temporaries_come_back_as_temporaries(tmp_path):
    model = gd.optimize_for_inference(classifier(), ["logits"])
    gd.onnx.save(model, tmp_path / "m.onnx")
    assert not gd.testing.diff(model, gd.onnx.load(tmp_path / "m.onnx"))


def test_no_initializer_is_left_unread_for_the_runtime_to_warn_about(tmp_path, program):
    layers.dropout(gd.data("x", [None, 6]), 0.3)
    gd.onnx.save(program, tmp_path / "m.onnx")
    graph = onnx.load(tmp_path / "m.onnx").graph
    assert {t.name for t in graph.initializer} <= {x for node in graph.node for x in node.input}
