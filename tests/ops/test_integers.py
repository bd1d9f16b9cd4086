"""No integer goes through a float, or wraps on its way into a program."""

import numpy as np
import pytest
from onnx_support import loaded, model_of

import graphdrop as gd
from graphdrop import layers, ops

LARGE = 2**62 + 1


def test_int32_compares_exactly_with_what_it_cannot_hold(exe, program):
    i, empty = gd.data("i", [1], "int32"), gd.data("empty", ["n", 0])
    n = empty.shape[0]
    results = [i == np.array([2**32 + 1]), i == 2**32 + 1, i >= n, i > -(2**40)]
    results += [ops.check_range(i, low=0, high=n, what="id") == 1]
    found = exe.run(program, {"i": [1], "empty": np.empty((2**32 + 1, 0), "float32")}, results)
    assert np.concatenate(found).tolist() == [False, False, False, True, True]


@pytest.mark.parametrize(
    "build",
    [
        lambda i: i + np.array([2**32 + 1]),
        lambda i: layers.where(i > 0, i, [2**31]),
        lambda i: layers.concat([i, np.array([-(2**31) - 1])]),
        lambda i: i.astype("int64") * np.array([2**63], "uint64"),
        lambda i: gd.constant([2**32], "int32"),
        lambda i: gd.constant(np.array([np.nan]), "int64"),
        lambda i: gd.constant(2**70, "int64"),
        lambda i: layers.pad(i, [1, 0], 2**31),
        lambda i: layers.arange(2**31 - 1, 2**31 + 1, dtype="int32"),
        lambda i: layers.arange(0, 2**64, 2**62),
    ],
)
def test_a_number_that_does_not_fit_is_refused(build):
    with pytest.raises(ValueError, match="does not fit in int"):
        build(gd.data("i", [1], "int32"))


def test_int64_attributes_keep_every_bit(exe, program):
    i = gd.data("i", [1], "int64")
    results = [
        layers.pad(i, [1, 0], LARGE)[:1],
        layers.scale(i, LARGE),
        layers.scale(i, bias=LARGE - 1),
        layers.clip(i, LARGE, LARGE + 1),
        gd.constant([LARGE, 1.0], "int64")[:1],
        layers.arange(LARGE, LARGE + 1),
    ]
    program.outputs = results
    for copy in (program, gd.parse(str(program)), gd.optimize_for_inference(program)):
        assert np.concatenate(exe.run(copy, {"i": [1]})).tolist() == [LARGE] * len(results)


def test_imported_pad_and_clip_keep_every_bit(exe, tmp_path):
    text = """(int64[1] x) => (int64[2] y, int64[1] z) {
        y = Pad(x, pads, large)
        z = Clip(x, large, large)
    }"""
    program = loaded(model_of(text, pads=[1, 0], large=LARGE), tmp_path)
    assert [y.tolist() for y in exe.run(program, {"x": [1]})] == [[LARGE, 1], [LARGE]]


@pytest.mark.parametrize(
    ("op", "build"),
    [
        ("fill_constant", lambda n: layers.fill_constant([], "int32", n)),
        ("fill_constant", lambda n: layers.fill_constant([], "int32", -n)),
        ("fill_constant", lambda n: layers.fill_constant([], "int64", n * 2**40)),
        ("fill_constant", lambda n: gd.constant([1], "int32") + n),
        ("arange", lambda n: layers.arange(n - 1, n + 1, dtype="int32")),
    ],
)
def test_a_run_time_size_that_does_not_fit_fails_by_name(exe, program, op, build):
    build(gd.data("empty", ["n", 0]).shape[0])
    assert exe.run(program, {"empty": np.empty((3, 0), "float32")})[0].any()
    with pytest.raises(ValueError, match=rf"(?s){op}.*does not fit in int.*n = 4294967297"):
        exe.run(program, {"empty": np.empty((2**32 + 1, 0), "float32")})
