"""Running sums, scatters and top-k, at the sizes and values that the samples do not reach."""

import itertools

import numpy as np
import pytest
from executors import on_every_device
from samples.indexed import ranking, scattered_elements, scattered_points

import graphdrop as gd
from graphdrop import layers, ops
from graphdrop.base.errors import OutOfRangeError, ShapeError
from graphdrop.compiler.abilities import Abilities
from graphdrop.compiler.plan import make_plan
from graphdrop.ir.sizes import Sizes
from graphdrop.transforms.lowering import lower

RNG = np.random.default_rng
NAN, INF = np.nan, np.inf


def scratch_bytes(program, fetches, **sizes):
    plan, sizes = make_plan(lower(program, fetches), Abilities()), Sizes(sizes)
    return plan.arena(sizes).nbytes


@on_every_device
def test_long_running_sums_are_exact_across_their_chunks(program, exe):
    x = gd.data("x", ["n", 2], "int32")
    sums = [layers.cumsum(x, 0), layers.cumsum(x, 0, exclusive=True, reverse=True)]
    for length in (0, 1, 1024, 1025, 3000):
        terms = RNG(length).integers(-99, 99, (length, 2), "int32")
        forward, backward = exe.run(program, {"x": terms}, sums)
        np.testing.assert_array_equal(forward, terms.cumsum(0))
        np.testing.assert_array_equal(backward, terms.sum(0) - terms.cumsum(0))


@on_every_device
def test_a_running_sum_of_float32_is_rounded_once(program, exe):
    tenths = layers.fill_constant([1, 100_000], "float32", 0.1)
    sums, alone = exe.run(program, {}, [layers.cumsum(tenths), layers.cumsum(tenths, 0)])
    exact = np.arange(1, 100_001) * float(np.float32(0.1))
    np.testing.assert_array_equal(sums[0], exact.astype("float32"))
    np.testing.assert_array_equal(alone, np.full((1, 100_000), 0.1, "float32"))


@on_every_device
@pytest.mark.parametrize("largest", [True, False])
def test_topk_orders_ties_zeros_and_nan_for_any_k(program, exe, largest):
    x, room = gd.data("x", [3, "n"]), gd.data("room", ["k"])
    found = layers.topk(x, room.shape[0], largest=largest)
    for length, k in [(0, 0), (1, 1), (5, 0), (8, 8), (70, 1), (70, 33), (129, 129)]:
        rows = RNG(k).choice([NAN, INF, -INF, 0.0, -0.0, *range(-9, 9)], (3, length)).astype("f4")
        values, indices = exe.run(program, {"x": rows, "room": np.zeros(k, "f4")}, found)
        np.testing.assert_array_equal(indices, ranking(rows, k, largest), strict=True)
        assert values.tobytes() == np.take_along_axis(rows, indices, 1).tobytes()
    with pytest.raises(ShapeError, match="fewer than k"):
        exe.run(program, {"x": np.zeros((3, 2), "f4"), "room": np.zeros(3, "f4")}, found)


@on_every_device
def test_scatter_keeps_the_last_update_or_their_sum(program, exe):
    x, index = gd.data("x", [3, 2]), gd.data("index", [4, 1], "int32")
    updates = gd.data("updates", [4, 2])
    fetches = [layers.scatter(x, index, updates, overwrite=each) for each in (True, False)]
    fetches += [layers.scatter_nd(index, updates, [3, 2]), *gd.gradients(fetches[0], updates)]
    feed = {"x": [[7, 8]] * 3, "index": [[2], [0], [-1], [0]]}
    feed["updates"] = [[NAN, 1], [9, 9], [-0.0, -INF], [2, NAN]]
    last, summed, from_zeros, slopes = exe.run(program, feed, fetches)
    np.testing.assert_equal(last.tolist(), [[2, NAN], [7, 8], [-0.0, -INF]])
    np.testing.assert_array_equal(summed, [[11, NAN], [7, 8], [NAN, -INF]])
    np.testing.assert_array_equal(from_zeros, [[11, NAN], [0, 0], [NAN, -INF]])
    assert slopes.tolist() == [[0, 0], [0, 0], [1, 1], [1, 1]]
    with pytest.raises(OutOfRangeError, match=r"index 3 .*expected -3 to 2"):
        exe.run(program, feed | {"index": [[0], [3], [0], [0]]}, fetches)


def test_without_a_reduction_a_second_update_fails_the_run(program, exe):
    index = gd.data("index", [2, 1], "int64")
    ops.scatter_nd(gd.constant([True, False, False]), index, gd.constant([False, True]))
    assert exe.run(program, {"index": [[0], [2]]})[0].tolist() == [False, False, True]
    with pytest.raises(OutOfRangeError, match="updates to one place 2"):
        exe.run(program, {"index": [[1], [-2]]})


@on_every_device
def test_indices_may_reach_only_a_corner(program, exe):
    table, updates = RNG(0).normal(size=(4, 19)), RNG(1).normal(size=(6, 17))
    places = RNG(2).integers(-4, 4, updates.shape)
    x, index = gd.data("x", ["n", "m"], "float64"), gd.data("index", ["k", "l"], "int64")
    taken = ops.gather_elements(x, index)
    fetches = [taken, *gd.gradients(taken, x, gd.constant(updates))]
    fetches.append(ops.scatter_elements(x, index, gd.constant(updates), reduction="max"))
    picked, slopes, peaks = exe.run(program, {"x": table, "index": places}, fetches)
    np.testing.assert_array_equal(picked, table[places, np.arange(17)])
    np.testing.assert_allclose(slopes, scattered_elements(0 * table, places, updates, 0, "add"))
    np.testing.assert_array_equal(peaks, scattered_elements(table, places, updates, 0, "max"))


def test_a_product_has_the_right_slope_and_curvature_at_zeros(program):
    updates = gd.data("updates", [3])
    product = layers.put_along_axis(gd.constant([2.0]), gd.constant([0, 0, 0]), updates, 0, "mul")
    (slopes,) = gd.gradients(product, updates)
    rows = [gd.gradients(slopes[i], updates)[0] for i in range(3)]
    for a, b, c in itertools.product([0, 3], [0, 5], [0, 7]):
        first, *second = gd.Executor(jit=False).run(
            program, {"updates": [a, b, c]}, [slopes, *rows]
        )
        np.testing.assert_allclose(first / 2, [b * c, a * c, a * b])
        np.testing.assert_allclose(
            np.array(second) / 2, [[0, c, b], [c, 0, a], [b, a, 0]], atol=1e-6
        )


def test_ties_for_a_maximum_share_its_gradient_with_the_old_value(program, exe):
    x, updates = gd.data("x", [2]), gd.data("updates", [4])
    peaks = layers.put_along_axis(x, gd.constant([0, 0, 0, 1]), updates, 0, "amax")
    slopes = exe.run(
        program, {"x": [5, 0], "updates": [5, 1, 5, 2]}, gd.gradients(peaks, [x, updates])
    )
    np.testing.assert_allclose(np.concatenate(slopes) * 3, [1, 0, 1, 0, 1, 3])


def test_a_scatter_by_max_needs_no_more_memory_than_its_table(program):
    inputs = gd.data("x", [2708, 64]), gd.data("i", ["n", 1], "int64"), gd.data("u", ["n", 64])
    peaks = ops.scatter_nd(*inputs, reduction="max")
    assert scratch_bytes(program, [peaks], n=10_000) < 2 * 2708 * 64 * 4


@pytest.mark.parametrize("exe", ["jit", "emulated-jit"], indirect=True)
def test_sums_into_a_large_table_are_exact_without_a_float64_copy_of_it(program, exe):
    x, index = gd.data("x", ["n", 64]), gd.data("index", ["n"], "int64")
    sums = ops.scatter_add(x, index, axis=0, length=16_384)
    assert scratch_bytes(program, [sums], n=100) < 16_384 * 64
    for count in (0, 300):
        terms, rows = (
            RNG(0).standard_normal((count, 64), "f4"),
            RNG(1).choice([0, 9, 16_383], count),
        )
        exact = scattered_points(np.zeros((16_384, 64)), rows[:, None], terms.astype("f8"), "add")
        (actual,) = exe.run(program, {"x": terms, "index": rows})
        np.testing.assert_array_equal(actual, exact.astype("float32"))


def test_no_bit_depends_on_the_threads(program):
    x, index = gd.data("x", ["n"]), gd.data("index", ["n", 1], "int64")
    fetches = [layers.cumsum(x), layers.scatter_nd(index, x, [50])]
    fetches += layers.topk(layers.reshape(x, [100, -1]), 9)
    feed = {
        "x": RNG(0).standard_normal(400_000, "f4"),
        "index": RNG(1).integers(0, 50, (400_000, 1)),
    }
    one, three = (gd.Executor(threads=count).run(program, feed, fetches) for count in (1, 3))
    np.testing.assert_equal(one, three)


def test_each_monte_carlo_run_has_its_own_indices(program, exe):
    x = gd.data("x", [None, 9])
    noisy = layers.dropout(x, 0.5)
    values, indices = layers.topk(layers.cumsum(noisy), 3)
    moved = layers.put_along_axis(x, indices, values, 1, "amin")
    both = layers.concat([noisy, layers.take_along_axis(moved, indices[:, ::-1], 1)], 1)
    rows = RNG(0).standard_normal((2, 9), "float32")
    samples = gd.mc_predict(exe, program, {"x": rows}, both, samples=4).samples
    sums = samples[..., :9].astype("f8").cumsum(-1).astype("f4")
    expected = np.take_along_axis(np.minimum(sums, rows), ranking(sums, 3)[..., ::-1], -1)
    np.testing.assert_array_equal(samples[..., 9:], expected)


@pytest.mark.parametrize(
    ("build", "complaint"),
    [
        (lambda x, i: layers.topk(x, 4), "fewer than k"),
        (lambda x, i: layers.topk(x, i), "k cannot be a Variable"),
        (lambda x, i: layers.cumsum(x, 2), "no axis 2"),
        (lambda x, i: layers.gather_nd(x, i), "must hold coordinates"),
        (lambda x, i: layers.gather_nd(x, x[:, :1]), "expected integers"),
        (lambda x, i: layers.scatter(x, i, x), "a vector or a column"),
        (lambda x, i: layers.scatter(x, i[:, 0], x[:1]), "do not match the indices"),
        (lambda x, i: layers.put_along_axis(x, i, 1, 0, "sum"), "reduce must be one of"),
        (lambda x, i: layers.take_along_axis(x, i[0], 0), "same number of axes"),
    ],
)
def test_bad_arguments_are_named(build, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        build(gd.data("x", [2, 3]), gd.data("i", [2, 3], "int64"))


def test_a_k_of_zero_is_not_exported(program, tmp_path):
    layers.topk(gd.data("x", [3]), 0)
    with pytest.raises(ValueError, match="k of at least 1"):
        gd.onnx.save(program, tmp_path / "model.onnx")


@pytest.mark.peers
@pytest.mark.parametrize("reduce", ["add", "mul", "mean", "amax", "amin"])
def test_scatters_and_their_gradients_are_pytorchs_at_ties_and_zeros(program, exe, reduce):
    torch = pytest.importorskip("torch")
    shapes = {"x": (40, 3), "updates": (40, 6)}
    feed = {name: RNG(shape).integers(-2, 3, shape).astype("f8") for name, shape in shapes.items()}
    index, weights = RNG(2).integers(0, 3, (40, 6)), RNG(3).normal(size=(40, 3))
    x, updates = (gd.data(name, shape, "float64") for name, shape in shapes.items())
    y = layers.put_along_axis(x, gd.constant(index), updates, 1, reduce)
    actual = exe.run(program, feed, [y, *gd.gradients(y, [x, updates], gd.constant(weights))])
    x, updates = (torch.tensor(array, requires_grad=True) for array in feed.values())
    kind = {"add": "sum", "mul": "prod"}.get(reduce, reduce)
    y = x.scatter_reduce(1, torch.tensor(index), updates, kind)
    y.backward(torch.tensor(weights))
    for ours, theirs in zip(actual, [y.detach(), x.grad, updates.grad], strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-12)


@pytest.mark.peers
@pytest.mark.parametrize("largest", [True, False])
def test_topk_and_cumsum_are_pytorchs(program, exe, largest):
    torch = pytest.importorskip("torch")
    rows = RNG(0).standard_normal((2, 27_000), "float32")
    rows[1, 77] = NAN
    x = gd.data("x", [None, None])
    fetches = [*layers.topk(x, 300, largest=largest), layers.cumsum(x)]
    expected = [*torch.tensor(rows).topk(300, largest=largest), torch.tensor(rows).cumsum(1)]
    for ours, theirs in zip(exe.run(program, {"x": rows}, fetches), expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


@on_every_device
@pytest.mark.parametrize("largest", [True, False])
def test_topk_orders_the_ends_of_the_integers(program, exe, largest):
    row = [0, -(2**31), 2**31 - 1, -1, 2**31 - 1, 1, -(2**31), 0]
    _, indices = layers.topk(gd.data("x", [8], "int32"), 7, largest=largest)
    expected = sorted(range(8), key=row.__getitem__, reverse=largest)[:7]
    assert exe.run(program, {"x": row}, [indices])[0].tolist() == expected


@on_every_device
@pytest.mark.parametrize("index_shape", [["n"], ["n", 2]])
def test_a_replacing_scatter_may_have_no_updates(program, exe, index_shape):
    inputs = gd.data("x", [2, 2]), gd.data("i", index_shape, "int64"), gd.data("u", ["n", 2])
    y = ops.scatter(*inputs, reduction="last")
    for count, expected in [(0, [[1, 2], [3, 4]]), (3, [[1, 2], [14, 15]])]:
        index, updates = np.ones((count, *index_shape[1:]), "i8"), np.arange(10, 10 + 2 * count)
        feed = {"x": [[1, 2], [3, 4]], "i": index, "u": updates.reshape(count, 2).astype("f4")}
        assert exe.run(program, feed, [y])[0].tolist() == expected


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_the_gradient_of_a_resize_holds_one_table_of_sums_for_all_taps(program, mode):
    x = gd.data("x", [2, 8, 40, 40])
    y = ops.resize(x, sizes=(12, 12), mode=mode)
    slopes = gd.gradients(y, x, gd.data("g", y.shape))
    arena = make_plan(lower(program, slopes), Abilities()).arena(Sizes({}))
    assert arena.nbytes < 3 * (2 * 8 * 40 * 40 * 4)


@pytest.mark.parametrize("mode", ["edge", "reflect", "wrap"])
def test_margins_on_several_axes_meet_in_the_corners(program, exe, mode):
    margins = [(1, 0), (2, 3), (9, 1), (1, 2)]
    x, values = gd.data("x", [2, 4, 3, 5]), np.arange(120).reshape(2, 4, 3, 5)
    y = ops.pad(x, paddings=sum(margins, ()), mode=mode)
    found, counts = exe.run(program, {"x": values}, [y, *gd.gradients(y, x)])
    expected = np.pad(values, margins, mode)
    np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(counts.ravel(), np.bincount(expected.ravel()))
