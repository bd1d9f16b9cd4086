"""The onnx package's own test cases, for every operator that the importer reads."""

import functools
import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from harmless import nodes_in
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.reference import ReferenceEvaluator
from onnx_support import assert_agree, session
from support import ROOT

from graphdrop.onnx.backend import Backend
from graphdrop.onnx.importer.files import DTYPES
from graphdrop.onnx.importer.operators import EXPANDED, READERS, RENAMED

SUPPORTED = {*READERS, *EXPANDED, *RENAMED}
TESTED_VERSION = "1.24"


@functools.cache
def all_cases():
    """(name, model, inputs, outputs, tolerances). Making the node cases takes seconds."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        nodes = load_model_tests(kind="node")
    cases = [(c, c.model, *data) for c in nodes for data in c.data_sets]
    for case in load_model_tests(kind="simple"):
        folder = Path(case.model_dir)
        files = [
            sorted(folder.glob(f"test_data_set_0/{side}_*.pb")) for side in ("input", "output")
        ]
        model = onnx.load(folder / "model.onnx")
        if is_supported(model):
            cases.append((case, model, *([onnx.load_tensor(f) for f in side] for side in files)))
    return [
        (case.name, model, arrays(inputs), arrays(outputs), {"rtol": case.rtol, "atol": case.atol})
        for case, model, inputs, outputs in cases
        if is_supported(model)
    ]


def is_supported(model):
    """Judged from the model alone, so that the importer cannot excuse itself from a case."""
    graph = model.graph
    nodes = nodes_in(model)
    attributes = [attribute for node in nodes for attribute in node.attribute]
    elements = {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
    elements |= {a.i for a in attributes if a.name == "to"}
    elements |= {a.t.data_type for a in attributes if a.HasField("t")}
    kinds = {node.domain + node.op_type for node in nodes}
    return kinds <= SUPPORTED and elements <= DTYPES.keys()


def arrays(values):
    return [
        numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)
        for value in values
    ]


def named(model, inputs):
    return {value.name: array for value, array in zip(model.graph.input, inputs, strict=True)}


def lengthened(model, x, copies):
    """Enough of the first input to count draws by, which the model is made to accept."""
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n"
    return np.concatenate([x] * copies)


def check_dropout(run, model, inputs, expected):
    """The case has NumPy's mask. Any mask must drop at the rate, and rescale what it keeps."""
    x, ratio = lengthened(model, inputs[0], 500), inputs[1]
    y, *masks = run([x, *inputs[1:]])
    kept = masks[0] if masks else y != 0
    assert (y.dtype, kept.dtype) == (expected[0].dtype, bool)
    np.testing.assert_allclose(y, kept * x / (1 - ratio), rtol=1e-6)
    assert abs((~kept).mean() - ratio) < 5 * np.sqrt(ratio * (1 - ratio) / x.size)


def check_bernoulli(run, model, inputs, expected):
    count, chances = 4000, inputs[0]
    (y,) = run([lengthened(model, chances, count)])
    assert y.dtype == expected[0].dtype
    assert set(y) == {0, 1}
    # The expanded cases draw `uniform > chance`, which has the opposite chance.
    chances = chances if model.graph.node[0].op_type == "Bernoulli" else 1 - chances
    np.testing.assert_allclose(y.reshape(count, -1).mean(axis=0), chances, atol=3 / count**0.5)


def check_against_runtime(run, model, inputs, expected):
    """The case counts cells past the padding in an average, which no runtime or exporter does."""
    assert_agree(run(inputs), session(model).run(None, named(model, inputs)))


def check_against_float64(run, model, inputs, expected):
    """The case rounds inside its softmax. Ours must be no further than it from the true result."""
    (whole,) = (case[1] for case in all_cases() if case[0] == "test_attention_4d_causal_fp16")
    (exact,) = ReferenceEvaluator(whole).run(None, named(whole, [x.astype("f8") for x in inputs]))
    assert abs(run(inputs)[0] - exact).max() <= abs(expected[0] - exact).max()


# The cases whose stored result is not the only right one, with what is checked instead.
OTHER_CHECKS = {
    r"test_training_dropout(_default)?(_mask)?": check_dropout,
    r"test_bernoulli.*": check_bernoulli,
    r"test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        check_against_runtime
    ),
    r"test_attention_4d_causal_fp16(_expanded)?": check_against_float64,
}


def other_check(name):
    return next((check for names, check in OTHER_CHECKS.items() if re.fullmatch(names, name)), None)


def check_case(name, model, inputs, expected, tolerances, jit):
    def run(inputs):
        return Backend.run_model(model, inputs, jit=jit)

    if check := other_check(name):
        check(run, model, inputs, expected)
        return
    for actual, wanted in zip(run(inputs), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, **tolerances, strict=True)


@pytest.mark.parametrize("jit", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_every_case_of_supported_operators_and_types_passes(jit):
    failures = []
    for name, *case in all_cases():
        try:
            check_case(name, *case, jit)
        except (AssertionError, ValueError) as error:
            failures.append(f"{name}: {' '.join(str(error).split())[:300]}")
    assert not failures, "\n".join(failures)
    # The counts in the manual are those of one release of onnx.
    if onnx.__version__.startswith(TESTED_VERSION):
        manual, names = (ROOT / "docs" / "onnx.md").read_text(), {case[0] for case in all_cases()}
        assert f"{len(names):,} cases" in manual
        assert f"{sum(not other_check(name) for name in names):,} match" in manual
    assert len(all_cases()) > 1400


def test_the_manual_lists_the_operators():
    section = (ROOT / "docs" / "onnx.md").read_text().split("## Operators")[1].split("\n## ")[0]
    rows = [line.split("|")[2] for line in section.splitlines() if line.startswith("| ")]
    assert set(re.findall(r"\w+", " ".join(rows[1:]))) == SUPPORTED
