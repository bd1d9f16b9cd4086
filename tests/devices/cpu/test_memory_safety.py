"""Generated code stays inside its buffers. A stray access here is a segmentation fault."""

import math

import numpy as np
import pytest
from fences import FencedCpu, FencedMemory
from samples import all_samples
from support import OLDER_TARGETS, batch, classifier, reference_mask, run_python
from sweep import assert_matches_node_by_node, with_gradients
from test_matmul import SHAPES, whole_numbers

import graphdrop as gd
from graphdrop import layers, ops
from graphdrop.devices.cpu.target import host_target

each_sample = pytest.mark.parametrize("sample", all_samples(), ids=lambda sample: sample.id)
each_target = pytest.mark.parametrize(
    "target",
    [host_target(), *(pytest.param(t, marks=pytest.mark.slow) for t in OLDER_TARGETS)],
    ids=lambda target: target.cpu,
)


@pytest.fixture(params=["end", pytest.param("start", marks=pytest.mark.slow)])
def fenced(request):
    """Makes an executor whose buffers touch a fence at their end, or at their start."""
    return lambda target: gd.Executor(FencedCpu(target, 2, FencedMemory(request.param == "end")))


def test_the_fences_stop_a_stray_read():
    code = """
import ctypes, os, resource, sys; sys.path.append("tests")
import numpy as np, fences
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
for at_end, offset in [(True, 4), (True, 5), (False, 0), (False, -1)]:
    array = fences.FencedMemory(at_end).empty((5,), np.dtype("uint8"))
    if not os.fork():
        ctypes.string_at(array.ctypes.data + offset, 1)
        os._exit(0)
    print(os.WIFSIGNALED(os.wait()[1]))
"""
    assert run_python(code).split() == ["False", "True", "False", "True"]


@each_sample
def test_every_op_and_its_gradient(sample, fenced):
    program = with_gradients(sample, "float32")
    executor = fenced(host_target())
    assert_matches_node_by_node(executor, program, sample.feeds())


def test_chunked_running_sums_and_sums_into_a_large_table(program, fenced):
    x, index = gd.data("x", ["n", 8]), gd.data("index", ["n"], "int64")
    program.outputs = [
        gd.layers.cumsum(x, 0, exclusive=True, reverse=True),
        gd.ops.scatter_add(x, index, axis=0, length=1 << 17),
    ]
    counts = (0, 1, 1025, 2050)
    feeds = [
        {"x": np.ones((n, 8), "float32"), "index": (1 << 17) - 1 - np.arange(n)} for n in counts
    ]
    assert_matches_node_by_node(fenced(host_target()), program, feeds)


@pytest.mark.slow
@each_sample
@each_target
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_every_op_in_every_dtype_on_every_processor(sample, target, dtype, fenced):
    program = sample.program(dtype)
    executor = fenced(target)
    assert_matches_node_by_node(executor, program, sample.feeds(dtype))


@each_target
@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.slow)])
@pytest.mark.parametrize("flips", [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize("is_stored", [False, True], ids=["fed", "stored"])
def test_dense_sparse_and_packed_products(target, dtype, flips, is_stored, fenced):
    for m, k, n in [*SHAPES, (1, 1, 1), (2, 3, 1), (0, 4, 4)]:
        b = whole_numbers((k, n), seed=1).astype(dtype)
        given = {"b": b.T if flips[1] else b}
        with gd.program_guard(gd.Program(is_test=True)) as program:
            right = (
                gd.parameter("b", given.pop("b")) if is_stored else gd.data("b", [None] * 2, dtype)
            )
            layers.matmul(gd.data("a", [None, None], dtype), right, *flips)
        executor = fenced(target)
        for a in (whole_numbers((m, k), density) for density in (1, 0.1)):
            (product,) = executor.run(program, given | {"a": a.T if flips[0] else a})
            np.testing.assert_array_equal(product, a @ b)


@each_target
@pytest.mark.parametrize("channels", [3, 16])
def test_products_over_a_convolutions_patches(target, channels, program, fenced):
    x, w = gd.data("x", [None, 9, 11, channels]), gd.data("w", [70, channels, 3, 2])
    y = ops.conv2d(x, w, data_format="NHWC")
    program.outputs = [y, *gd.gradients(y, [x, w], gd.data("g", y.shape))]
    shapes = {"x": (5, 9, 11, channels), "w": w.shape, "g": (5, *y.shape[1:])}
    feeds = [
        {name: whole_numbers(s, density) for name, s in shapes.items()} for density in (1, 0.1)
    ]
    executor = fenced(target)
    assert_matches_node_by_node(executor, program, feeds)


@each_target
def test_a_training_step_shared_among_threads(target, fenced):
    executor = fenced(target)
    feeds = [batch(size) for size in (1, 33, 9001)]
    assert_matches_node_by_node(executor, classifier(gd.optimizer.Momentum(0.1, 0.9)), feeds)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_integer_division_never_traps(exe, program, dtype):
    a, b, least = gd.data("a", [None], dtype), gd.data("b", [None], dtype), np.iinfo(dtype).min
    feed = {"a": [7, 0, least, least] * 5, "b": [0, 0, -1, 0] * 5}
    results = exe.run(program, feed, [a // b, a % b, ops.truncate_divide(a, b), ops.fmod(a, b)])
    np.testing.assert_array_equal(results, [[0, 0, least, 0] * 5, [0] * 20] * 2)  # As in NumPy.


def test_no_name_reaches_generated_source():
    def source(name):
        with gd.program_guard(gd.Program(seed=0)) as program:
            x, y = gd.data(f"{name}x", [f"{name}n", 8]), gd.data(f"{name}y", [None], "int64")
            h = layers.dropout(layers.fc(x, 5, name=f"{name}fc"), 0.5, name=f"{name}dropped")
            loss = layers.mean(layers.softmax_with_cross_entropy(h, y), name=f"{name}loss")
            gd.optimizer.Adam().minimize(loss)
        feed = {x: np.ones((2, 8)), y: [0, 1]}
        return gd.explain(gd.Executor(), program, feed, code=True)

    assert "define" in source("a")
    assert source("a") == source('"\n}; call void @abort() ; \0é')


@pytest.mark.slow
def test_a_tensor_of_over_two_billion_elements(program):
    size, rate = 2**31 + 77, 0.3
    x = gd.data("x", [None], "float16")
    y = layers.dropout(x, rate)
    ends = layers.gather(x, gd.constant(np.array([0, 2**31, size - 1])))
    total = layers.reduce_sum(y.astype("float64"))
    feed = np.ones(size, "float16")
    feed[2**31 :] = np.arange(77) + 2
    dropped, picked, summed = gd.Executor().run(program, {"x": feed}, [y, ends, total])
    tail = reference_mask((200,), rate, seed=1, offset=size - 200)
    np.testing.assert_array_equal(dropped[-200:], feed[-200:] * tail)
    assert picked.tolist() == [1, 2, 78]
    kept = np.count_nonzero(dropped[: 2**31].view("int16"))
    assert summed == kept + dropped[2**31 :].sum(dtype="float64")
    assert abs(kept - (1 - rate) * 2**31) < 5 * math.sqrt(2**31 * rate * (1 - rate))
