"""CUDA kernels at the sizes where their division among threads changes, and at awkward values."""

import numpy as np
import pytest
from support import reference_mask
from sweep import assert_close, run_once

import graphdrop as gd
from graphdrop import layers, ops
from graphdrop.devices.cuda import calling, matmul
from graphdrop.ir.sizes import Sizes

RNG = np.random.default_rng


def on_gpu(program, fetches):
    return gd.Executor("gpu").compile(program, fetches)


def calls_of(compiled, *feeds):
    plan = compiled.executable
    return plan.calls(plan.plan.steps, compiled.feeder.convert(feeds)[1])


def working_bytes(compiled, **symbols):
    """The memory of a plan's temporaries, and the scratch that the GPU adds to it."""
    plan, sizes = compiled.executable, Sizes(symbols)
    arena = plan.plan.arena(sizes).nbytes
    scratch = plan.scratch(plan.calls(plan.plan.steps, sizes), sizes)
    return arena, max(span.stop for span in scratch.values())


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_reductions_over_rows_and_columns_of_every_length(cupy, program, dtype):
    x = gd.data("x", [None, None], dtype)
    fetches = [layers.reduce_sum(x, axis) for axis in (0, 1, None)]
    fetches += [x - layers.reduce_sum(x, 1, True), layers.reduce_max(x, 1), layers.reduce_min(x, 0)]
    reduce = on_gpu(program, fetches)
    for rows in (1, 3, 40, 1030):
        for columns in (1, 2, 4, 31, 33, 132, 257, 1024, 4100)[: None if rows < 1000 else 6]:
            a = RNG(0).integers(-9, 10, (rows, columns)).astype(dtype)
            expected = [a.sum(0), a.sum(1), a.sum(), a - a.sum(1)[:, None], a.max(1), a.min(0)]
            np.testing.assert_equal(reduce(a), expected)


@pytest.mark.parametrize(("width", "start"), [(16, 0), (16, 4), (16, 1), (17, 0)])
@pytest.mark.parametrize("offset", [0, 4, 6])
def test_vectors_are_used_only_where_aligned(cupy, program, width, start, offset):
    x = gd.data("x", [None, width])
    drop = on_gpu(program, [ops.dropout(x[:, start : start + 8], dropout_prob=0.5, offset=offset)])
    a = RNG(0).standard_normal((3, width), "float32")
    keep = reference_mask((3, 8), 0.5, program.seed, offset)
    np.testing.assert_array_equal(drop(a)[0], a[:, start : start + 8] * keep)
    is_aligned = width % 4 == start % 4 == offset % 4 == 0
    assert ("lanes_at<4>" in calls_of(drop, a)[-1].code.text) == is_aligned


@pytest.mark.parametrize("reverse", [False, True])
def test_a_loops_rows_need_not_be_aligned(cupy, program, reverse):
    x = gd.data("x", [3, 2, None])

    def inner(carry, row):
        return layers.concat([carry[:4] + row[:4], carry[4:]], 0), row[:4] * 2

    def outer(carry, rows):
        return layers.scan(inner, carry, rows, reverse=reverse)

    last, stacked = layers.scan(outer, x[0, 0], x, reverse=reverse)
    loop = on_gpu(program, [last, stacked])
    for width in (8, 7, 6):
        a = RNG(0).integers(-9, 10, (3, 2, width))
        expected = gd.Executor(jit=False).run(program, {"x": a}, [last, stacked])
        np.testing.assert_equal(loop(a), expected)


def test_long_rows_are_shared_by_a_block_and_read_16_bytes_at_a_time(cupy, program):
    softmax = on_gpu(program, [layers.softmax(gd.data("x", [None, None]))])
    (call,) = calls_of(softmax, np.ones((5, 8192)))
    assert call.blocks == 5
    assert "lanes_at<4>" in call.code.text


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [((3, 70_001), [1]), ((2, 140_000), [1]), ((5, 3001, 12), [0, 1]), ((2, 20_000, 3), [1])],
)
def test_few_long_reductions_are_shared_by_many_blocks(cupy, program, dtype, shape, axes):
    x = gd.data("x", shape, dtype)
    centred = x - layers.reduce_mean(x, axes, True)
    spread = layers.reduce_max(abs(centred), axes, True)
    fetches = [centred / spread, spread, layers.reduce_all(x < 4, axes)]
    normalize, a = on_gpu(program, fetches), RNG(0).standard_normal(shape).astype(dtype)
    expected = gd.Executor(jit=False).run(program, {"x": a}, fetches)
    reading = [c for c in calls_of(normalize, a) if any(b.kind == "feed" for b in c.buffers)]
    assert min(call.blocks for call in reading) >= 8
    for actual, value in zip(normalize(a), expected, strict=True):
        assert_close(actual, value)


def test_a_long_sum_keeps_its_precision(cupy, program):
    x = gd.data("x", [None, None])
    sums = on_gpu(program, [layers.reduce_sum(x), layers.reduce_sum(x, 1)])
    total, rows = sums(np.full((2, 1_000_000), 0.1, "float32"))
    np.testing.assert_allclose([total / 2, *rows], 100_000, rtol=2e-7)


@pytest.mark.parametrize("jit", [True, False])
@pytest.mark.parametrize("width", [1, 7, 64])
def test_sums_by_index_are_right_and_repeatable(cupy, program, jit, width):
    x, index = gd.data("x", ["n", width]), gd.data("i", ["n"], "int64")
    ops.scatter_add(x, index, axis=0, length=500)
    scatter = gd.Executor("gpu", jit).compile(program)
    values = RNG(0).standard_normal((3000, width), "float32")
    places = np.minimum(RNG(1).geometric(0.02, 3000), 499)
    expected = np.zeros((500, width))
    np.add.at(expected, places, values)
    expected = expected.astype("float32")
    first, again = (scatter(values, places)[0] for _ in range(2))
    np.testing.assert_array_equal(first, again)
    np.testing.assert_allclose(first, expected, rtol=0, atol=0 if jit else 3e-5)


@pytest.mark.parametrize("reduction", ["add", "mul", "max", "min"])
@pytest.mark.parametrize("is_shared", [True, False])
def test_runs_of_equal_indices_are_folded_across_chunks(cupy, program, reduction, is_shared):
    x = gd.data("x", [2, "n", 3], "int64")
    index = gd.data("i", ["n"] if is_shared else [2, "n", 3], "int32")
    put = on_gpu(program, [ops.segment_reduce(x, index, axis=1, length=50, reduction=reduction)])
    fold = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}[reduction]
    start = {"add": 0, "mul": 1, "max": -(2**63), "min": 2**63 - 1}[reduction]
    for count in (0, 1, 32, 33, 64, 513, 1100):
        values = RNG(0).integers(-9, 9, (2, count, 3)) * 2 + 1
        for spread in (1, 3, 50):
            places = RNG(1).integers(0, spread, Sizes({"n": count}).of(index.shape))
            expected = np.full((2, 50, 3), start)
            spread_out = places[:, None] if is_shared else places
            fold.at(expected, (np.arange(2)[:, None, None], spread_out, np.arange(3)), values)
            np.testing.assert_array_equal(put(values, places)[0], expected)


@pytest.mark.parametrize("axis", [0, 1])
def test_overlapping_windows_are_added_at_any_stride_and_dilation(cupy, program, axis):
    x, cases = gd.data("x", [None, None], "float64"), [(10, 5, 1), (4, 2, 3), (5, 6, 4), (3, 1, 9)]
    views = [ops.windows(x, axis=axis, size=n, stride=s, dilation=d) for n, s, d in cases]
    fetches = [gd.gradients(v, x, v * ops.iota(shape=v.shape, axis=-1))[0] for v in views]
    for shape in [(19, 19), (20, 44), (45, 20)]:
        feed = {"x": RNG(0).integers(-9, 10, shape)}
        expected = gd.Executor(jit=False).run(program, feed, fetches)
        np.testing.assert_equal(gd.Executor("gpu").run(program, feed, fetches), expected)


def test_long_running_sums_go_by_chunks(cupy, program):
    x = gd.data("x", [None, None], "int64")
    scan = on_gpu(program, [layers.cumsum(x * 3, 0), layers.cumsum(x, 1, reverse=True)])
    for shape in [(1, 257), (3, 20_000), (20_032, 2), (0, 300)]:
        a = RNG(0).integers(-9, 10, shape)
        np.testing.assert_equal(scan(a), [(a * 3).cumsum(0), a[:, ::-1].cumsum(1)[:, ::-1]])


def strided_gradient():
    x = gd.data("x", [2, 1, 20_000])
    return gd.gradients(
        ops.conv1d(x, gd.constant(np.ones((2, 1, 10), "float32")), stride=5) ** 2, x
    )


def scatter_onto_one_place():
    x = gd.data("x", [20_000])
    return [ops.scatter_add(x, (x * 0).astype("int64"), axis=0, length=100)]


def embedding_gradient():
    table = gd.parameter("table", np.ones((5000, 4), "float32"))
    tokens = abs(gd.data("x", [16_384]) * 100).astype("int64")
    return gd.gradients(ops.embedding(table, tokens) * tokens[:, None], table)


def running_sum():
    return [layers.cumsum(gd.data("x", [50_000]), 0)]


@pytest.mark.parametrize(
    "build", [strided_gradient, scatter_onto_one_place, embedding_gradient, running_sum]
)
def test_no_thread_takes_many_turns_and_their_order_changes_no_bit(emulated, program, build):
    fetches, outcomes = build(), []
    feed = {"x": RNG(0).standard_normal(program.var("x").shape)}
    for emulated.machine.is_backward in (False, True):
        outcomes.append(gd.Executor("gpu").run(program, feed, fetches)[0])
    assert 0 < emulated.machine.most_turns <= 1000  # The loops over a vector's lanes count too.
    np.testing.assert_array_equal(*outcomes)
    assert_close(outcomes[0], gd.Executor().run(program, feed, fetches)[0])


def test_no_bit_depends_on_the_order_or_number_of_blocks(emulated, program, monkeypatch):
    x, index = gd.data("x", ["n", 1028]), gd.data("i", ["n"], "int64")
    scale = gd.parameter("scale", np.ones(1028, "float32"))
    y = layers.dropout(layers.softmax(x * scale + layers.gather(x, index)), 0.3)
    loss = layers.mean(layers.square(layers.batch_norm(y)) * x)
    fetches = [y, *gd.gradients(loss, x)]
    gd.optimizer.Adam().minimize(loss)
    start, outcomes = program.state.snapshot(), []
    for is_backward, blocks in [
        (False, calling.MAX_BLOCKS),
        (True, calling.MAX_BLOCKS),
        (False, 3),
    ]:
        emulated.machine.is_backward = is_backward
        monkeypatch.setattr(calling, "MAX_BLOCKS", blocks)
        program.state.restore(start)
        program.plans.clear()
        results = on_gpu(program, fetches)(RNG(0).normal(size=(70, 1028)), np.arange(70) % 9)
        outcomes.append([*results, *program.state.values()])
    np.testing.assert_equal(outcomes[1:], outcomes[:1] * 2)


@pytest.mark.parametrize("width", [1024, 1 << 17])
def test_every_thread_sees_state_from_before_its_update(emulated, program, width):
    x, level = gd.data("x", [3, width]), gd.parameter("level", np.ones((3, 1), "float32"))
    total = gd.parameter("total", np.zeros((3, width), "float32"))
    shifted = x + level
    ops.assign.apply(total, shifted - layers.reduce_max(shifted, 1, True) + level)
    ops.assign.apply(level, level + layers.reduce_max(shifted, 1, True))
    gd.Executor("gpu").run(program, {"x": np.ones((3, width))}, [])
    assert (set(program.state["total"].flat), set(program.state["level"].flat)) == ({1}, {3})


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("stack", [(2, 3), (3, 2), (1, 1)])
def test_matrix_products_of_any_strides(cupy, program, dtype, stack):
    x = gd.data("x", [None] * 4, dtype)
    views = [
        x,
        layers.transpose(x, [0, 1, 3, 2]),
        layers.transpose(x, [0, 2, 1, 3]),
        layers.transpose(x, [1, 0, 2, 3]),
        x[:, :, 1:, 1:],
        x[:, :, ::-1],
        x[::-1],
        x[:, :, :1],
        x[..., :0],
        ops.broadcast_to(x[:, :, 0, None], shape=x.shape),
        ops.windows(x[:, :, 0], axis=2, size=3),
    ]
    fetches = [layers.matmul(v, v, flip, not flip) for v in views for flip in (False, True)]
    fetches.append(layers.matmul(x, x[:, 0, None], False, True))
    feed = {"x": RNG(0).integers(-4, 5, (*stack, 5, 7))}
    expected = gd.Executor(jit=False).run(program, feed, fetches)
    np.testing.assert_equal(gd.Executor("gpu").run(program, feed, fetches), expected)


def test_a_stack_is_one_call_of_cublas_and_a_regular_one_needs_no_copy(cupy, program):
    x = gd.data("x", [None, 4, None, 8])
    heads = layers.transpose(x, [0, 2, 1, 3])
    for a, copies in [(x, 0), (heads, 2)]:
        calls = calls_of(on_gpu(program, [layers.matmul(a, a, False, True)]), np.ones((3, 4, 5, 8)))
        assert [type(call) for call in calls] == [calling.Call] * copies + [matmul.Gemm]


@pytest.mark.parametrize("most", [1, 700, 4000])
@pytest.mark.parametrize(
    "options",
    [{"padding": 1}, {"stride": 2, "dilation": 2}, {"groups": 2}, {"data_format": "NHWC"}],
    ids=str,
)
def test_patches_are_multiplied_in_blocks(cupy, program, monkeypatch, most, options):
    monkeypatch.setattr(matmul, "BLOCK_ELEMENTS", most)
    x, w = gd.data("x", [None, 6, None, 6]), gd.data("w", [4, 6 // options.get("groups", 1), 3, 3])
    y = ops.conv2d(x, w, **options)
    fetches = [y, *gd.gradients(y * y, [x, w])]
    for batch in (1, 5):
        feed = {
            "x": RNG(0).integers(-2, 3, (batch, 6, 11, 6)),
            "w": RNG(1).integers(-2, 3, w.shape),
        }
        expected = gd.Executor(jit=False).run(program, feed, fetches)
        np.testing.assert_equal(gd.Executor("gpu").run(program, feed, fetches), expected)


def test_a_convolutions_scratch_does_not_hold_its_patches(emulated, program):
    x, w = gd.data("x", ["n", 64, 56, 56]), gd.data("w", [64, 64, 3, 3])
    y = ops.conv2d(x, w, padding=1)
    convolve = on_gpu(program, [y, *gd.gradients(y * y, [x, w])])
    arena, scratch = working_bytes(convolve, n=128)
    assert arena < 6 * (128 * 64 * 56 * 56 * 4)  # The patches alone are 9 times the input.
    assert scratch < 200e6


@pytest.mark.parametrize("kind", ["dense", "convolution", "attention"])
def test_float16_products_take_float16_operands(emulated, program, kind):
    x = gd.data("x", [None, 8, 8, 8], "float16")
    y = {
        "dense": lambda: layers.fc(layers.fc(x, 8), 8),
        "convolution": lambda: layers.conv2d(layers.conv2d(x, 8, 3, padding=1), 8, 3, stride=2),
        "attention": lambda: layers.scaled_dot_product_attention(*[x[:, 0]] * 3, 2, 0.5),
    }[kind]()
    fetches = [y, *gd.gradients(y * y, [x, *program.parameters()])]
    feed = {"x": RNG(0).standard_normal((3, 8, 8, 8))}
    emulated.machine.log.clear()
    results, _ = run_once(gd.Executor("gpu"), program, feed, fetches)
    assert {event for event, *_ in emulated.machine.log if "gemm" in event} == {"gemm float16"}
    for actual, expected in zip(results, gd.Executor().run(program, feed, fetches), strict=True):
        assert_close(actual, expected)


def test_float16_products_are_summed_in_float32_and_rounded_once(cupy, program):
    x, w, b = (
        gd.data(n, s, "float16") for n, s in {"x": [8, 4096], "w": [4096, 8], "b": [8]}.items()
    )
    (y,) = on_gpu(program, [ops.fc(x, w, b)])(np.full(x.shape, 17), np.ones(w.shape), [-65504] * 8)
    np.testing.assert_array_equal(y, 17 * 4096 - 65504)


def test_a_product_too_large_for_cublas_is_refused_by_its_line(cupy, program, monkeypatch):
    monkeypatch.setattr(matmul, "MAX_SIZE", 99)
    x = gd.data("x", [None, None])
    with pytest.raises(gd.ShapeError, match=r"below 2\*\*31.*\[2,100\] @ .*\n.*test_cuda_kernels"):
        on_gpu(program, [x @ x.T])(np.ones((2, 100)))


def test_float16_conversions_are_exact(cupy, program):
    halves = np.arange(1 << 16, dtype="uint16").view("float16")
    ordered = np.sort(halves[np.isfinite(halves)]).astype("float64")
    ties = np.append((ordered[1:] + ordered[:-1]) / 2, [65520, 1e30, np.inf, np.nan])
    cases = [(halves, "float32")]
    for wide in (ties.astype("float32"), ties):
        cases += [(x, "float16") for x in (wide, np.nextafter(wide, 0), np.nextafter(wide, np.inf))]
    for i, (x, dtype) in enumerate(cases):
        convert = on_gpu(program, [gd.data(f"x{i}", [None], x.dtype).astype(dtype)])
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(convert(**{f"x{i}": x})[0], x.astype(dtype), strict=True)


@pytest.mark.parametrize("jit", [True, False])
def test_awkward_values_give_the_cpus_results(cupy, program, jit):
    a, b, x = gd.data("a", [6], "int64"), gd.data("b", [6], "int64"), gd.data("x", [2, 4])
    low = -(2**63)
    feed = {
        "a": [7, low, -7, low, 2**62 + 1, -(2**62) - 1],
        "b": [0, -1, 2, 0, 10, 10],
        "x": [[1, np.nan, np.inf, -np.inf], [-1e30, 2.9, -2.9, 2**31]],
    }
    fetches = [a // b, a % b, a * b, a + low, -a, abs(a), a.astype("int32"), a.astype("float16")]
    fetches += [x.astype(dtype) for dtype in ("int32", "int64", "bool")]
    fetches += [layers.reduce_max(x, 1), layers.argmin(x, 1), layers.relu(x), x * -np.inf]
    fetches += [layers.dropout(x, 0.5, seed=3), x * -0.0]
    expected = gd.Executor().run(program, feed, fetches)
    np.testing.assert_equal(gd.Executor("gpu", jit).run(program, feed, fetches), expected)


def test_plain_arithmetic_has_numpys_bits_down_to_subnormals(cupy, program):
    a, b = gd.data("a", ["n"]), gd.data("b", ["n"])
    x, y = RNG(0).uniform(0.5, 2, (2, 4096)).astype("float32")
    x[::2] *= np.float32(1e-40)
    results = on_gpu(program, [a * b + a, a / b, layers.sqrt(a)])(x, y)
    np.testing.assert_equal(results, [x * y + x, x / y, np.sqrt(x)])


def test_addresses_past_2_to_the_32(cupy, program):
    x, sparse = gd.data("x", [None], "bool"), cupy.zeros(2**32 + 5, "bool")
    sparse[2**32 + 2] = True
    strided, gathered = on_gpu(program, [x[2 :: 2**30], x[gd.constant([2, 2**32 + 2])]])(sparse)
    assert (strided.tolist(), gathered.tolist()) == ([0, 0, 0, 0, 1], [0, 1])


@pytest.mark.gpu
def test_indices_past_2_to_the_31(real, program, pytestconfig):
    if pytestconfig.getoption("--emulate-gpu"):
        pytest.skip("half a billion threads are too many to emulate")
    size, tail = 2**31 + 8, 4096
    x = ops.broadcast_to(gd.data("x", [], "float16"), shape=(size,))
    y = layers.dropout(x, 0.3, name="y")
    (actual,) = gd.Executor("gpu").run(program, {"x": 1}, [y], return_numpy=False)
    expected = reference_mask([tail], 0.3, program.seed, offset=size - tail)
    np.testing.assert_array_equal(actual[-tail:].get(), expected)
