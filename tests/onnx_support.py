"""Small ONNX models written as text, and ONNX Runtime as the judge of what they compute."""

import copy

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper, parser

import graphdrop as gd

NODES = gd.Executor(jit=False)


def model_of(text, opset=18, **initializers):
    """`text` is a graph in ONNX's own text form, without its name."""
    version = max(4, helper.find_min_ir_version_for([helper.make_opsetid("", opset)]))
    header = f'<ir_version: {version}, opset_import: ["": {opset}, "local": 1]>'
    model = parser.parse_model(f"{header} graph {text}")
    tensors = [numpy_helper.from_array(np.asarray(v), name) for name, v in initializers.items()]
    model.graph.initializer.extend(tensors)
    return model


def written(model, folder):
    onnx.save(model, folder / "source.onnx")
    return folder / "source.onnx"


def loaded(model, folder):
    program = gd.onnx.load(written(model, folder))
    gd.verify(program)
    program.seed = 1
    return program


def session(source, rewrites=True):
    settings = onnxruntime.SessionOptions()
    if not rewrites:
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    settings.intra_op_num_threads, settings.log_severity_level = 1, 3
    is_model = isinstance(source, onnx.ModelProto)
    return onnxruntime.InferenceSession(
        source.SerializeToString() if is_model else source, settings
    )


def operators(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, "float32")


def assert_agree(actual, expected, tolerance=1e-5):
    """To `tolerance` of each output's largest value."""
    for got, wanted in zip(actual, expected, strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        largest = float(np.abs(wanted.astype("float64")).max(initial=0))
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * largest)


def ints(*values):
    return np.array(values, "int64")


def floats(*values):
    return np.array(values, "float32")


def without_source(program):
    """A copy knows no file, so the writers export all of it."""
    return copy.deepcopy(program)


def assert_runs_alike(model, folder, *feeds, executor=NODES):
    """As loaded, as optimized, and as written in both ways, it computes what ONNX Runtime does."""
    program, original = loaded(model, folder), session(model)
    optimized = gd.optimize_for_inference(program)
    gd.onnx.save(optimized, folder / "reused.onnx")
    gd.onnx.save(without_source(optimized), folder / "saved.onnx")
    files = [session(folder / name) for name in ("reused.onnx", "saved.onnx")]
    for feed in feeds:
        expected = original.run(None, feed)
        assert_agree(executor.run(program, feed), expected)
        assert_agree(executor.run(optimized, feed), expected)
        for saved in files:
            own = {x.name: feed[x.name] for x in saved.get_inputs()}
            assert_agree(saved.run(None, own), expected)
    return program
