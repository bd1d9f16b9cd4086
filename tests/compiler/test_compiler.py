"""Fusion, ordering and generated code, against the node-by-node reference and NumPy."""

from collections import Counter

import numpy as np
import pytest
from llvmlite import binding as llvm
from scipy import special
from support import AARCH64, AVX2, SSE, batch, classifier
from targets import AVX512, each_target

import graphdrop as gd
from graphdrop import layers, ops
from graphdrop.compiler.allocation import Lifetime, allocate
from graphdrop.compiler.steps import Guard, Kernel
from graphdrop.compiler.views import Buffer
from graphdrop.devices.cpu import jit
from graphdrop.devices.cpu.device import Cpu
from graphdrop.ir.sizes import Sizes


def random_step(rng, pool):
    """One more value, from those in `pool`. It may not fit their shapes."""
    x, y = (pool[-1 - min(rng.geometric(0.4) - 1, len(pool) - 1)] for _ in "xy")
    axis, keep = int(rng.integers(max(x.ndim, 1))), bool(rng.integers(2))
    axes = [a for a in range(x.ndim) if rng.random() < 0.5]
    steps = [
        lambda: x + y,
        lambda: layers.tanh(x * y),
        lambda: layers.sigmoid(x) - 0.3,
        lambda: layers.dropout(x, 0.3),
        lambda: layers.dropout(x, 0.3, axis=axes),
        lambda: layers.softmax(x, axis=axis),
        lambda: x - layers.reduce_mean(x, axes, True),
        lambda: layers.reduce_mean(x, axes, keep),
        lambda: layers.reduce_max(x, axis, keep),
        lambda: layers.transpose(x, rng.permutation(x.ndim).tolist()),
        lambda: layers.flatten(x, axis),
        lambda: layers.unsqueeze(x, axis),
        lambda: x[(slice(None),) * axis + (slice(None, None, int(rng.choice([-1, 2]))),)],
        lambda: layers.concat([x, y], axis),
        lambda: layers.tanh(layers.matmul(x, y, keep, not keep) * 0.1),
        lambda: layers.gather(x, gd.constant([0, 0]), axis=axis),
        lambda: x + ops.iota(shape=x.shape, axis=axis) * 0.01,
        lambda: ops.windows(x, axis=axis, size=2),
    ]
    return steps[rng.integers(len(steps))]()


@pytest.mark.parametrize("seed", range(60))
def test_random_programs_match_the_reference(seed, program):
    rng = np.random.default_rng(seed)
    rows, columns = int(rng.choice([2, 33, 300])), int(rng.choice([2, 16, 21]))
    is_fixed = rng.random() < 0.5
    shapes = [[rows, columns], [rows, 1], [rows, 3, columns]]
    feed = {f"x{i}": rng.standard_normal(shape) for i, shape in enumerate(shapes)}
    weights = [gd.parameter(f"w{i}", rng.standard_normal(s)) for i, s in enumerate([[columns]] * 2)]
    inputs = [
        gd.data(n, [rows if is_fixed else "n", *x.shape[1:]], "float64") for n, x in feed.items()
    ]
    pool, sizes = [*weights, *inputs[::-1]], Sizes({"n": rows})
    while len(pool) < 22:
        try:
            with program.transaction():
                value = random_step(rng, pool)
                needs = [need for op in program.ops for need in op.signature.requirements]
                if np.prod(sizes.of(value.shape)) > 1e5 or not all(n.holds(sizes) for n in needs):
                    raise gd.ShapeError
            pool.append(value)
        except gd.ShapeError:
            pass
    fetches = [pool[i] for i in rng.integers(len(pool), size=3)] + pool[-1:]
    loss = sum(layers.mean(layers.tanh(x)) for x in [*fetches, weights[0]])
    fetches += gd.gradients(loss, inputs)
    gd.optimizer.Momentum(0.1, 0.9).minimize(loss)
    start, outcomes = program.state.snapshot(), []
    for executor in (gd.Executor(), gd.Executor(jit=False)):
        program.state.restore(start)
        outcomes.append([*executor.run(program, feed, fetches), *program.state.values()])
    for actual, expected in zip(*outcomes, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-11, strict=True)


def kernels_of(program):
    steps = gd.Executor().compile(program).executable.plan.steps
    return [step for step in steps if isinstance(step, Kernel)]


def arena_of(program, fetches=None):
    plan = gd.Executor().compile(program, fetches).executable.plan
    return plan.arena(Sizes({"n0": 100, "n1": 100}))


def test_a_chain_with_dropout_and_row_reductions_is_one_kernel(program):
    x, b = gd.data("x", [None, 50]), gd.data("b", [50])
    layers.dropout(layers.softmax(layers.gelu(x + b)), 0.1) + gd.data("r", [None, 50])
    assert len(kernels_of(program)) == 1


def test_updates_are_in_place_and_after_every_check():
    plan = gd.Executor().compile(classifier(gd.optimizer.Adam())).executable.plan
    writes = [i for i, step in enumerate(plan.steps) if any(b.kind == "state" for b in step.writes)]
    assert max(i for i, step in enumerate(plan.steps) if isinstance(step, Guard)) < min(writes)
    for step in (plan.steps[i] for i in writes):
        assert {b for b in step.writes if b.kind == "state"} <= set(step.reads)


def test_temporaries_share_memory(program):
    h = gd.data("x", [None, 64])
    for _ in range(20):
        h = layers.fc(h, 64, act="relu")
    assert arena_of(program).nbytes // (100 * 64 * 4) == 2


def test_a_kernel_writes_over_the_input_that_it_has_finished_with(program):
    layers.fc(layers.fc(gd.data("x", [None, 64]), 64, act="softmax"), 5)
    assert list(Counter(arena_of(program).offsets.values()).values()) == [2, 1]


def test_temporaries_that_live_at_once_never_overlap():
    rng = np.random.default_rng(0)
    lives = [
        Lifetime([Buffer("temporary", np.dtype("float32"), int(size))], i, i + int(length))
        for i, (size, length) in enumerate(
            zip(2 ** rng.uniform(0, 16, 400), rng.geometric(0.05, 400), strict=True)
        )
    ]
    offsets, nbytes = allocate(lives, Sizes({}))
    most = 0
    for time in range(400):
        live = [life.buffers[0] for life in lives if life.first <= time <= life.last]
        spans = sorted((offsets[b], offsets[b] + b.nbytes) for b in live)
        edges = [0, *(edge for span in spans for edge in span), nbytes]
        assert edges == sorted(edges)
        most = max(most, sum(b.nbytes for b in live))
    assert nbytes < 1.5 * most


def test_normalization_and_rectifier_keep_only_their_input_for_the_gradient(program):
    h = x = gd.data("x", [None, 16, 16, 32])
    for _ in range(6):
        h = layers.relu6(layers.batch_norm(layers.tanh(h), data_layout="NHWC"))
    fetches = gd.gradients(h * h, [x, *program.parameters()])
    assert arena_of(program, fetches).nbytes < 9 * (100 * 16 * 16 * 32 * 4)
    feed = {"x": np.random.default_rng(0).standard_normal((3, 16, 16, 32))}
    results = [gd.Executor(jit=jit).run(program, feed, fetches) for jit in (True, False)]
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4 * abs(expected).max())


def test_a_large_dropouts_result_is_computed_again_rather_than_kept(program):
    h = x = gd.data("x", [None, None, 64])
    for _ in range(6):
        h = layers.fc(layers.dropout(layers.tanh(h), 0.3), 64, num_flatten_dims=2)
    fetches = gd.gradients(h * h, [x, *program.parameters()])
    assert arena_of(program, fetches).nbytes < 2 * 6 * (100 * 100 * 64 * 4)
    feed, results = {"x": np.random.default_rng(0).standard_normal((3, 5, 64))}, []
    for executor in (gd.Executor(), gd.Executor(jit=False)):
        program.state.iteration = 0
        results.append(executor.run(program, feed, fetches))
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * abs(expected).max())


def test_what_is_derived_from_weights_follows_them(exe, program):
    x, w = gd.data("x", [None, 3]), gd.parameter("w", np.ones((3, 2), "float32"))
    y = x @ layers.exp(w)
    gd.optimizer.SGD(0.1).minimize(layers.mean(y))
    predict, feed = exe.compile(program.clone(for_test=True), [y]), np.eye(3)
    setup = gd.Executor().compile(program.clone(for_test=True), [y]).executable.plan.setup
    assert [type(step).__name__ for step in setup] == ["Kernel", "Pack"]
    for change in (
        lambda: None,
        lambda: exe.run(program, {"x": feed}),
        lambda: exe.run(program, {"x": feed}),
        lambda: program.state.update({"w": np.zeros((3, 2), "float32")}),
    ):
        change()
        for rows in (3, 2):
            expected = np.exp(program.state["w"])[:rows]
            np.testing.assert_allclose(predict(feed[:rows])[0], expected, rtol=1e-6)


@each_target
@pytest.mark.parametrize("stride", [2, 3, 4, 5])
def test_strided_reads(target, stride, program):
    gd.data("x", [None, None])[:, 1::stride] + 1
    for length in (2, 33, 16 * stride + 2, 200):
        x = np.arange(3.0 * length).reshape(3, length)
        (y,) = gd.Executor(Cpu(target, 1)).run(program, {"x": x})
        np.testing.assert_array_equal(y, x[:, 1::stride] + 1)


@each_target
@pytest.mark.parametrize("shape", [(3, 70), (200, 97), (5, 4096), (5, 4097)])
def test_every_variant_of_a_kernel_agrees(target, shape, program):
    x = gd.data("x", [None, None])
    y = layers.dropout(layers.softmax(x), 0.3)
    fetches = [y, layers.softmax(x, axis=0), *gd.gradients(y * y, x)]
    feed, results = {"x": np.random.default_rng(0).standard_normal(shape)}, []
    for executor in (gd.Executor(Cpu(target, 2)), gd.Executor(jit=False)):
        program.state.iteration = 0
        results.append(executor.run(program, feed, fetches))
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-6 * abs(expected).max())


@each_target
@pytest.mark.parametrize("columns", [7, 16, 301])
def test_a_flag_for_each_row_chooses_the_whole_row(target, columns, program):
    rng = np.random.default_rng(0)
    feed = {"x": rng.normal(size=(70, columns)), "t": rng.normal(size=(columns, 70))}
    feed |= {"w": rng.normal(size=(columns, columns)), "n": rng.normal(size=(70, 1))}
    feed = {name: array.astype("float32") for name, array in feed.items()}
    feed["m"] = rng.random((70, 1)) < 0.5

    def chosen(where, exp, x, t, w, n, m):
        both = m & (n > 0)
        return [where(m, x, 0), where(n > 0, exp(x), 1), where(both, t.T, 2), where(m, x @ w, 3)]

    inputs = [gd.data(name, array.shape, array.dtype) for name, array in feed.items()]
    fetches = chosen(layers.where, layers.exp, *inputs)
    for y, expected in zip(fetches, chosen(np.where, np.exp, *feed.values()), strict=True):
        (actual,) = gd.Executor(Cpu(target, 1)).run(program, feed, [y])
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-4)


def test_updates_that_read_each_other_see_the_old_values(exe, program):
    a, b = gd.parameter("a", np.arange(40.0)), gd.parameter("b", -np.arange(40.0).reshape(4, 10))
    ops.assign.apply(a, layers.reshape(b, [40]))
    ops.assign.apply(b, layers.reshape(a, [10, 4]).T)
    exe.run(program)
    np.testing.assert_array_equal(program.state["a"], -np.arange(40))
    np.testing.assert_array_equal(program.state["b"], np.arange(40).reshape(10, 4).T)


@pytest.mark.parametrize("far", [2**63 - 1, 2**64, -(2**64)])
def test_slices_with_bounds_and_steps_past_64_bits(exe, program, far):
    x, array = gd.data("x", [None, None]), np.arange(15.0).reshape(3, 5)
    cuts = [np.s_[far:, :-2], np.s_[::far], np.s_[far::-1, 1::far]]
    results = exe.run(program, {"x": array}, [x[cut] for cut in cuts])
    np.testing.assert_equal(results, [array[cut] for cut in cuts])


def test_a_long_sum_keeps_its_precision(exe, program):
    x = gd.data("x", [None, None])
    sums = [layers.reduce_sum(x), layers.reduce_sum(x, 1), layers.reduce_sum(x.T, 0)]
    total, *rows = exe.run(program, {"x": np.full((2, 3_000_000), 0.1, "float32")}, sums)
    np.testing.assert_allclose([total / 2, *np.ravel(rows)], 300_000, rtol=2e-7)


@each_target
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["exp", "log", "tanh", "erf"])
def test_functions_are_within_4_ulp_over_the_whole_range(target, dtype, name, program):
    rng = np.random.default_rng(0)
    any_bits = np.frombuffer(rng.bytes(800_000), dtype)
    usual = [rng.uniform(-limit, limit, 50_000) for limit in (1, 6, 110, 750)]
    specials = [0, -0.0, 1, np.inf, -np.inf, np.nan]
    x = np.concatenate([any_bits, np.concatenate([*usual, specials]).astype(dtype)])
    getattr(layers, name)(gd.data("x", [None], dtype))
    (actual,) = gd.Executor(Cpu(target, 1)).run(program, {"x": x})
    with np.errstate(all="ignore"):
        expected = (getattr(np, name, special.erf))(x.astype("float64")).astype(dtype)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    np.testing.assert_array_max_ulp(actual[finite], expected[finite], 4)


@each_target
def test_float16_conversions_are_exact(target, program):
    halves = np.arange(1 << 16, dtype="uint16").view("float16")
    ordered = np.sort(halves[np.isfinite(halves)]).astype("float64")
    ties = np.append((ordered[1:] + ordered[:-1]) / 2, [65520, 1e30, np.inf, np.nan])
    executor = gd.Executor(Cpu(target, 1))
    with np.errstate(all="ignore"):
        cases = [(halves, "float32")]
        for wide in (ties.astype("float32"), ties):
            cases.append(
                (
                    np.concatenate([wide, np.nextafter(wide, 0), np.nextafter(wide, np.inf)]),
                    "float16",
                )
            )
        for i, (x, dtype) in enumerate(cases):
            y = gd.data(f"x{i}", [None], x.dtype).astype(dtype)
            np.testing.assert_array_equal(
                executor.run(program, {f"x{i}": x}, [y])[0], x.astype(dtype)
            )


def test_each_float16_op_rounds_once_even_when_fused(exe, program):
    x = gd.data("x", [None], "float16")
    values = np.linspace(-2, 2, 999).astype("float16")
    (y,) = exe.run(program, {"x": values}, [layers.scale((x + 1000) - 1000, 0.3, 0.7)])
    expected = ((values + 1000) - 1000).astype("float32") * 0.3 + 0.7
    np.testing.assert_array_equal(y, expected.astype("float16"), strict=True)


def test_awkward_integers_and_nan_match_numpy(exe, program):
    a, b, x = gd.data("a", [4], "int64"), gd.data("b", [4], "int64"), gd.data("x", [2, 3])
    low = -(2**63)
    feed = {
        "a": [7, low, -7, low],
        "b": [0, -1, 2, 0],
        "x": [[1, np.nan, np.inf], [-1e30, 2.9, -2.9]],
    }
    fetches = [
        a // b,
        a % b,
        x.astype("int32"),
        layers.reduce_max(x, 1),
        layers.argmax(x, 1),
        layers.relu(x),
    ]
    expected = [[0, low, -4, 0], [0, 0, 1, 0], [[1, 0, 2**31 - 1], [-(2**31), 2, -2]]]
    expected += [np.float32([np.nan, 2.9]), [1, 1], np.maximum(np.float32(feed["x"]), 0)]
    np.testing.assert_equal(exe.run(program, feed, fetches), list(map(np.asarray, expected)))


@pytest.mark.parametrize("target", [SSE, AVX2, AVX512, AARCH64], ids=lambda target: target.cpu)
def test_kernels_for_other_processors_need_only_the_c_library(target, monkeypatch):
    objects, load = [], jit.load
    monkeypatch.setattr(
        jit,
        "load",
        lambda s, t: (
            objects.append(jit.compile_object(s, t)) or type("Code", (), {"address": 1})
            if t is target
            else load(s, t)
        ),
    )
    program = classifier(gd.optimizer.Adam(), dtype="float16")
    z = gd.data("z", [None, 300], "float64")
    layers.dropout(layers.softmax(z.astype("float32")), 0.5)
    (z @ z.T).astype("float16"), z[:1] @ gd.constant(np.ones((300, 9)))
    for each, feed in ((program, batch()), (z.program, {"z": np.ones((300, 300))})):
        compiled = gd.Executor(Cpu(target, 1)).compile(each)
        compiled.executable._bind(compiled.feeder.convert(list(feed.values()))[1])
    assert len(objects) > 10
    for code in objects:
        sections = llvm.ObjectFileRef.from_data(code).sections()
        (table,) = (section.data() for section in sections if section.name() == b".strtab")
        names = {name for name in table.split(b"\0") if name[:1] not in (b"", b".", b"$", b"<")}
        assert names <= {b"entry", b"pow", b"memset", b"_GLOBAL_OFFSET_TABLE_"}


@pytest.mark.parametrize("perm", [(1, 0, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3), (1, 0, 3, 2)])
@pytest.mark.parametrize("rows", [4, 8, 16, 64])
@pytest.mark.parametrize("is_left", [True, False])
def test_a_product_reads_a_shuffle_that_a_reduction_makes(program, exe, perm, rows, is_left):
    """The copy that shuffles runs in the reduction's kernel, and so over the reduction's axes."""
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(4, 4, 4, 4, 3)), rng.normal(size=(256 // rows, 5))
    sums = layers.reduce_sum(gd.data("x", x.shape, "float64"), dim=-1)
    matrix = layers.reshape(layers.transpose(sums, perm), [rows, -1])
    y = matrix @ gd.constant(w) if is_left else (gd.constant(w.T) @ matrix.T).T
    expected = x.sum(-1).transpose(perm).reshape(rows, -1) @ w
    np.testing.assert_allclose(exe.run(program, {"x": x}, [y])[0], expected, atol=1e-12)


def test_a_gradient_rule_gives_an_entry_per_input(program):
    @gd.op(grad=lambda g, y, x, *rest: g * 2 * x)
    def squared_first(x, *rest):
        return x * x

    x = gd.data("x", [2])
    (slope,) = gd.Executor().run(program, {"x": [1, 3]}, gd.gradients(squared_first(x), x))
    assert slope.tolist() == [2, 6]
    with pytest.raises(ValueError, match="gradient of squared_first .* 2 inputs, got 1"):
        gd.gradients(squared_first(x, x), x)
