"""Convolutions and pools beside their definitions, tap by tap, between guard pages.

The numbers are small and whole, so their sums are exact in any order.
"""

import itertools

import numpy as np
import pytest
from fences import FencedCpu, FencedMemory
from targets import TARGETS, each_target_if_slow
from test_matmul import whole_numbers

import graphdrop as gd
from graphdrop import ops
from graphdrop.compiler.steps import MatMul
from graphdrop.devices.cpu.target import host_target
from graphdrop.devices.cpu.winograd import METHODS
from graphdrop.ir.sizes import Sizes

# Image, filters, window, groups, stride, dilation, and the padding before and after.
CASES = {
    "depthwise": ((2, 11, 19, 20), 20, (3, 3), 20, 1, 1, (1, 1)),
    "depthwise, strided": ((3, 12, 23, 33), 33, (5, 3), 33, 2, 1, (2, 1)),
    "depthwise, wide": ((2, 9, 14, 8), 8, (2, 11), 8, 1, 2, (10, 11)),
    "depthwise, long": ((1, 1300, 9), 9, (4,), 9, 1, 1, (3, 0)),
    "two filters a channel": ((2, 7, 9, 12), 24, (3, 3), 12, 1, 1, (1, 1)),
    "groups": ((2, 8, 7, 12), 18, (3, 2), 3, 2, 1, (1, 0)),
    "narrow groups": ((2, 6, 9, 54), 72, (3, 2), 18, 1, 1, (1, 0)),
    "narrow groups, strided": ((2, 21, 40), 16, (5,), 8, 2, 1, (2, 1)),
    "stride and dilation share a factor": ((2, 41, 5), 7, (5,), 1, 4, 2, (3, 2)),
    "stride and dilation share none": ((2, 14, 13, 3), 4, (3, 4), 1, 3, 2, (2, 1)),
    "more padding than window": ((2, 5, 6, 9), 17, (3, 3), 1, 2, 1, (4, 5)),
    "strided, with taps that miss the image": ((2, 20, 3, 5), 4, (3, 3), 1, 3, 4, (4, 4)),
    "large enough for margins": ((3, 40, 41, 8), 5, (3, 2), 1, 1, 1, (1, 2)),
    "few pointwise filters": ((3, 9, 11, 17), 6, (1, 1), 1, 1, 1, (0, 0)),
    "strided, in three dimensions": ((2, 7, 6, 9, 5), 4, (3, 2, 3), 1, 2, 1, (1, 0)),
    "three dimensions": ((2, 5, 6, 7, 8), 9, (3, 3, 3), 1, 1, 1, (1, 1)),
}


def by_taps(x, w, g, groups, stride, dilation, padding):
    """The result and both gradients, with channels last."""
    rank, (filters, depth, *window) = x.ndim - 2, w.shape
    framed = np.pad(x, [(0, 0), *[padding] * rank, (0, 0)])
    y, for_framed, for_w = np.zeros_like(g), np.zeros_like(framed), np.zeros_like(w)
    for tap, group in itertools.product(np.ndindex(*window), range(groups)):
        places = [
            slice(j * dilation, j * dilation + (n - 1) * stride + 1, stride)
            for j, n in zip(tap, g.shape[1:-1], strict=True)
        ]
        seen = (slice(None), *places, slice(group * depth, (group + 1) * depth))
        own = slice(group * filters // groups, (group + 1) * filters // groups)
        y[..., own] += framed[seen] @ w[own, :, *tap].T
        for_framed[seen] += g[..., own] @ w[own, :, *tap]
        for_w[own, :, *tap] = np.tensordot(g[..., own], framed[seen], [range(rank + 1)] * 2)
    return y, for_framed[:, *(slice(padding[0], padding[0] + n) for n in x.shape[1:-1])], for_w


def convolution(image, filters, window, groups, stride, dilation, padding, sizes=None):
    """A program of the result and both gradients. Only `g` is fed with channels last."""
    rank = len(window)
    with gd.program_guard(gd.Program()) as program:
        x = gd.data("x", [None, image[-1], *(sizes or image[1:-1])])
        w = gd.data("w", [filters, image[-1] // groups, *window])
        steps = {"stride": stride, "dilation": dilation, "padding": padding * rank}
        y = getattr(ops, f"conv{rank}d")(x, w, groups=groups, **steps)
        g = gd.data("g", [y.shape[0], *y.shape[2:], filters])
        g = ops.transpose(g, perm=(0, rank + 1, *range(1, rank + 1)))
        program.outputs = [y, *gd.gradients(y, [x, w], g)]
    return program


def check(executor, program, image, filters, window, groups, stride, dilation, padding):
    places = [
        (n + sum(padding) - (k - 1) * dilation - 1) // stride + 1
        for n, k in zip(image[1:-1], window, strict=True)
    ]
    x, g = whole_numbers(image), whole_numbers((image[0], *places, filters), seed=1)
    w = whole_numbers((filters, image[-1] // groups, *window), seed=2)
    y, for_x, for_w = by_taps(x, w, g, groups, stride, dilation, padding)
    x, y, for_x = (np.moveaxis(each, -1, 1) for each in (x, y, for_x))
    results = executor.run(program, {"x": x, "w": w, "g": g})
    for actual, expected in zip(results, (y, for_x, for_w), strict=True):
        np.testing.assert_array_equal(actual, expected)


def fenced(target=None, at_end=True):
    return gd.Executor(FencedCpu(target or host_target(), 3, FencedMemory(at_end)))


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_the_result_and_both_gradients(case):
    program = convolution(*case)
    for executor in (fenced(), fenced(at_end=False), gd.Executor(jit=False)):
        check(executor, program, *case)


def test_narrow_groups_lie_side_by_side_in_both_factors():
    plan = gd.Executor().compile(convolution(*CASES["narrow groups"])).executable.plan
    sums = [k for k in plan.kernels if any(step.function is ops.multiply for step in k.body)]
    loads = [s.access for kernel in sums for s in kernel.body if s.function == "load"]
    assert [kernel.shape[-1] for kernel in sums] == [18] * 3
    assert {access.strides[-1] for access in loads} == {1}


@each_target_if_slow
def test_depthwise_at_run_time_sizes(target):
    (*_, channels), *settings = CASES["depthwise"]
    program = convolution(*CASES["depthwise"], sizes=[None, None])
    for image in [(1, 1, 1), (2, 3, 19)]:
        check(fenced(target), program, (*image, channels), *settings)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_on_every_processor(case):
    for target in TARGETS.values():
        check(fenced(target), convolution(*case), *case)


@pytest.mark.parametrize(
    "case",
    [
        ((1, 56, 56, 96), 96, (31, 31), 96, 1, 1, (15, 15)),
        ((1, 56, 56, 96), 96, (7, 7), 96, 2, 1, (3, 3)),
        ((1, 40, 40, 40, 32), 32, (3, 3, 3), 1, 1, 1, (1, 1)),
        ((1, 64, 64, 32), 32, (5, 5), 1, 2, 1, (2, 2)),
    ],
)
def test_no_buffer_holds_the_patches(case):
    executable = gd.Executor().compile(convolution(*case)).executable
    sizes = Sizes(dict.fromkeys(executable.plan.feeds[0].size.symbols, 4))
    largest = max(sizes[buffer.size] for buffer in executable.plan.buffers)
    assert largest < 2.5 * 4 * np.prod(case[0])


def three_by_three(channels, filters, groups=1, sizes=(None, None), padding=1):
    return convolution((*sizes, 0, channels), filters, (3, 3), groups, 1, 1, (padding,) * 2, sizes)


def by_winograd(program, shapes):
    """How many of the program's products go that way."""
    compiled = gd.Executor().compile(program)
    x, w, g = map(np.zeros, shapes)
    _, sizes = compiled.feeder.convert([np.moveaxis(x, -1, 1), w, g])
    products = [step for step in compiled.executable.plan.steps if isinstance(step, MatMul)]
    return sum(bool(method.image_of(step, sizes)) for step in products for method in METHODS)


def normal_results(executor, program, shapes, groups, padding, spoil=None, dilation=1):
    """Pairs of what is computed and what should be, for the result and the two gradients."""
    rng = np.random.default_rng(0)
    x, w, g = (rng.standard_normal(shape, "float32") for shape in shapes)
    if spoil:
        spoil(x, w, g)
    with np.errstate(invalid="ignore"):
        y, for_x, for_w = by_taps(
            *(a.astype(float) for a in (x, w, g)), groups, 1, dilation, (padding,) * 2
        )
    x, y, for_x = (np.moveaxis(each, -1, 1) for each in (x, y, for_x))
    return zip(executor.run(program, {"x": x, "w": w, "g": g}), (y, for_x, for_w), strict=True)


@each_target_if_slow
@pytest.mark.parametrize(
    ("channels", "filters", "groups"), [(16, 16, 1), (150, 83, 1), (26, 40, 2)]
)
def test_winograd_is_within_its_bound(target, channels, filters, groups):
    program = three_by_three(channels, filters, groups)
    for batch, height, width in [(1, 3, 3), (3, 13, 22), (0, 8, 8), (9, 4, 131)]:
        shapes = [(batch, height, width, channels), (filters, channels // groups, 3, 3)]
        shapes.append((batch, height, width, filters))
        for actual, wanted in normal_results(fenced(target), program, shapes, groups, 1):
            assert abs(actual - wanted).max(initial=0) <= 1e-5 * abs(wanted).max(initial=0)
    assert by_winograd(program, shapes) == 3


@pytest.mark.parametrize("fault", [np.inf, np.nan])
@pytest.mark.parametrize("spoiled", range(3), ids=list("xwg"))
def test_winograd_leaves_what_is_not_finite_where_it_was(fault, spoiled):
    def spoil(*arrays):
        arrays[spoiled][1, 2, 1, 0] = arrays[spoiled][-1, -1, -1, -1] = fault

    # Padded, a filter that is not finite would meet zeros in one gradient's formula alone.
    shapes = [(2, 13, 9, 20), (24, 20, 3, 3), (2, 11, 7, 24)]
    program = three_by_three(20, 24, sizes=(13, 9), padding=0)
    pairs = list(normal_results(fenced(at_end=False), program, shapes, 1, 0, spoil))
    assert by_winograd(program, shapes) == 3
    for actual, wanted in pairs[:: 2 if spoiled == 1 else 1]:
        np.testing.assert_allclose(actual, wanted, atol=5e-4)


@pytest.mark.parametrize(("dilation", "height", "width"), [(2, 15, 25), (3, 23, 38), (5, 19, 41)])
def test_winograd_interleaves_the_squares_of_a_dilated_convolution(dilation, height, width):
    def spoil(x, w, g):
        x[1, 7, 9, 5] = g[0, -1, -2, 3] = np.inf

    shapes = [(2, height, width, 20), (70, 20, 3, 3), (2, height, width, 70)]
    program = convolution(shapes[0], 70, (3, 3), 1, 1, dilation, (dilation,) * 2)
    for at_end in (True, False):
        pairs = normal_results(fenced(at_end=at_end), program, shapes, 1, dilation, spoil, dilation)
        for actual, wanted in pairs:
            largest = abs(wanted[np.isfinite(wanted)]).max()
            np.testing.assert_allclose(actual, wanted, atol=1e-5 * largest)
    assert by_winograd(program, shapes) == 3


@pytest.mark.parametrize("slices", [1, 2, 3])
def test_winograd_takes_a_volume_slice_by_slice(slices):
    def spoil(x, w, g):
        x[1, 2, 3, 4, 5] = np.inf

    shapes = [(2, 5, 9, 10, 21), (13, 21, slices, 3, 3), (2, 6 - slices, 7, 8, 13)]
    program = convolution(shapes[0], 13, (slices, 3, 3), 1, 1, 1, (0, 0))
    for actual, wanted in normal_results(fenced(), program, shapes, 1, 0, spoil):
        np.testing.assert_allclose(
            actual, wanted, atol=1e-5 * abs(wanted[np.isfinite(wanted)]).max()
        )
    assert by_winograd(program, shapes) == 3


def test_an_image_gives_the_same_bits_in_any_batch_on_any_threads(program):
    gd.layers.conv2d(gd.data("x", [None, 32, 10, 10]), 130, 3, padding=1, act="relu")
    x, test = (
        np.random.default_rng(0).standard_normal((9, 32, 10, 10)),
        program.clone(for_test=True),
    )
    (whole,) = gd.Executor(threads=1).run(test, {"x": x})
    for threads, part in [(2, slice(1)), (3, slice(4, 9))]:
        np.testing.assert_array_equal(
            gd.Executor(threads=threads).run(test, {"x": x[part]})[0], whole[part]
        )


def test_many_terms_cost_a_depthwise_gradient_no_accuracy():
    program = convolution((1, 1_000_000, 8), 8, (3,), 8, 1, 1, (0, 0))
    x = np.full((1, 8, 1_000_000), 0.1, "float32")
    feed = {"x": x, "w": np.ones((8, 1, 3)), "g": np.ones((1, 999_998, 8), "float32")}
    (for_w,) = gd.Executor().run(program, feed, program.outputs[2:])
    np.testing.assert_allclose(for_w, 99_999.8, rtol=3e-6)


@pytest.mark.parametrize("kind", ["max", "avg"])
@pytest.mark.parametrize(
    ("size", "stride", "padding"), [(5, 1, 2), (13, 1, 6), (4, 3, 1), (9, 9, 5), (1280, 1280, 0)]
)
def test_large_pools(kind, size, stride, padding, program):
    x = gd.data("x", [2, 3, 7, 6])
    settings = {"pool_size": size, "pool_stride": stride, "pool_padding": padding}
    y = ops.pool2d(x, pool_type=kind, ceil_mode=True, **settings)
    program.outputs = [y, *gd.gradients(y, x, gd.data("g", y.shape))]
    image, g = whole_numbers(x.shape), whole_numbers(y.shape)
    expected, for_image = np.zeros_like(g), np.zeros_like(image)
    for n, c, *place in np.ndindex(y.shape):
        seen = (
            n,
            c,
            *(slice(max(i * stride - padding, 0), i * stride - padding + size) for i in place),
        )
        shares = np.full(image[seen].shape, 1 / image[seen].size)
        if kind == "max":
            shares = (np.arange(shares.size) == image[seen].argmax()).reshape(shares.shape)
        expected[n, c, *place] = (image[seen] * shares).sum()
        for_image[seen] += g[n, c, *place] * shares
    run = fenced().compile(program)
    for actual, wanted in zip(run(image, g), (expected, for_image), strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-5)
    assert max(buffer.size for buffer in run.executable.plan.buffers) < 20 * image.size
