"""Transposed convolution, resizing, einsum, tiling and the norms of one example, as layers."""

import itertools

import numpy as np
import pytest
from onnx_support import assert_agree, normal
from support import op_types

import graphdrop as gd
from graphdrop import layers, ops
from graphdrop.transforms.lowering import lower

NODES = gd.Executor(jit=False)


def computed(build, *arrays):
    """The result of `build` on these arrays, and the program."""
    feed = {f"x{i}": array for i, array in enumerate(arrays)}
    with gd.program_guard(gd.Program(seed=1)) as program:
        program.outputs = build(*(gd.data(name, x.shape, x.dtype) for name, x in feed.items()))
    return NODES.run(program, feed)[0], program


@pytest.mark.parametrize("padding", [0, [1, 0, 2, 1], "SAME", "SAME_LOWER"])
@pytest.mark.parametrize(
    ("window", "stride", "dilation"), [(3, 1, 2), (4, 2, 1), (3, 2, 2), (2, 3, 1)]
)
def test_transposed_convolution_is_the_gradient_of_convolution(
    program, padding, window, stride, dilation
):
    x, w = gd.data("x", [None, 4, None, None]), gd.parameter("w", normal(6, 2, window, window))
    steps = {"stride": stride, "padding": padding, "dilation": dilation, "groups": 2}
    y = layers.conv2d(x, 6, window, **steps, param_attr=w, bias_attr=False)
    back = layers.conv2d_transpose(
        y, 4, x.shape[2:], window, **steps, param_attr=w, bias_attr=False
    )
    (gradient,) = gd.gradients(y, x, y)
    assert back.shape == x.shape
    for size in [(7, 8), (9, 6)]:
        actual, expected = NODES.run(program, {"x": normal(2, 4, *size)}, [back, gradient])
        assert_agree([actual], [expected])


def test_the_output_size_chooses_the_filter(program):
    x = gd.data("x", [None, 5, 6, 3])
    y = layers.conv2d_transpose(x, 2, [12, 15], padding=1, stride=2, name="up", data_format="NHWC")
    assert (y.shape[1:], program.state["up.w"].shape) == ((12, 15, 2), (3, 2, 6, 7))


@pytest.mark.parametrize(
    ("layer", "options", "expected"),
    [
        (layers.resize_bilinear, {}, [0, 6, 12, 18, 24]),
        (layers.resize_bilinear, {"align_corners": False}, [0, 7.2, 14.4, 21.6, 24]),
        (layers.resize_bilinear, {"align_corners": False, "align_mode": 0}, [0, 4.8, 12, 19.2, 24]),
        (layers.resize_nearest, {}, [0, 12, 12, 24, 24]),
        (layers.resize_nearest, {"align_corners": False}, [0, 0, 12, 12, 24]),
    ],
)
@pytest.mark.parametrize("size", [{"out_shape": [1, 5]}, {"scale": 1.9}])
def test_paddles_alignments(layer, options, expected, size):
    row = np.float32([0, 12, 24]).reshape(1, 1, 1, 3)
    y, _ = computed(lambda x: layer(x, **size, **options), row)
    np.testing.assert_allclose(y.ravel(), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ij,ij->ij", [(2, 3), (1, 3)]),
        ("ij,jk", [(2, 1), (3, 4)]),
        ("ij,ij->i", [(2, 3), (2, 3)]),
        ("ii", [(3, 3)]),
        ("iii->i", [(3, 3, 3)]),
        ("ijkji->kj", [(2, 3, 4, 3, 2)]),
        ("Ba, aA", [(2, 3), (3, 4)]),
        ("i,j,->ji", [(2,), (3,), ()]),
        ("...ij,...jk->...ki", [(5, 1, 2, 3), (4, 3, 2)]),
        ("ab,cd,bc,da,e->e", [(2, 3), (4, 5), (3, 4), (5, 2), (1,)]),
        ("ij,jk->ik", [(2, 0), (0, 3)]),
    ],
)
@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_einsum_is_numpys(equation, shapes, dtype):
    arrays = [np.asarray(normal(*shape) * 4).astype("int32").astype(dtype) for shape in shapes]
    y, _ = computed(lambda *operands: layers.einsum(equation, *operands), *arrays)
    np.testing.assert_array_equal(y, np.einsum(equation, *arrays), strict=True)


@pytest.mark.parametrize(
    ("equation", "shapes", "reads_all"),
    [
        ("ii->i", [(50, 50)], {"reshape"}),
        ("ij,ij->ij", [(50, 50)] * 2, {"multiply"}),
        ("ij,jk,k->i", [(50, 50), (50, 50), (50,)], set()),
    ],
)
def test_einsum_does_no_needless_work_on_whole_matrices(equation, shapes, reads_all):
    _, program = computed(lambda *x: layers.einsum(equation, *x), *(normal(*s) for s in shapes))
    primitives = lower(program, program.outputs).ops
    assert {op.type for op in primitives if np.prod(op.outputs[0].shape) > 50} == reads_all


@pytest.mark.parametrize("repeats", [[2], [2, 3], [2, 1, 3], [0, 1]])
def test_tile_is_numpys(repeats):
    y, _ = computed(lambda x: layers.tile(x, repeats), normal(2, 3))
    np.testing.assert_array_equal(y, np.tile(normal(2, 3), repeats), strict=True)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect"])
def test_pad2d_pads_the_spatial_axes(mode):
    x = normal(2, 4, 5, 3)
    y, _ = computed(lambda x: layers.pad2d(x, [1, 2, 3, 0], mode, data_format="NHWC"), x)
    np.testing.assert_array_equal(y, np.pad(x, [(0, 0), (1, 2), (3, 0), (0, 0)], mode))


def test_the_norms_weights(program):
    x = gd.data("x", [None, 6, None, 4])
    layers.instance_norm(x, name="i"), layers.group_norm(x, 3, param_attr=False, name="g")
    layers.rms_norm(x, name="r"), layers.rms_norm(x, 2, param_attr=False)
    shapes = {w.name: w.shape for w in program.parameters()}
    assert shapes == {"i.w": (6,), "i.b": (6,), "g.b": (6,), "r.w": (4,)}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: layers.conv2d_transpose(x, 2), "give filter_size"),
        (lambda x: layers.conv2d_transpose(x, 2, 9, 3, output_padding=1), "not both"),
        (lambda x: layers.conv2d_transpose(x, 2, None, 3, 4), "leaves no result"),
        (lambda x: layers.conv2d_transpose(x, 2, None, 3, groups=4), "4 groups must divide"),
        (lambda x: layers.conv2d_transpose(x, 2, 10, 3, stride=2), "output_size is less"),
        (lambda x: layers.conv2d_transpose(x, 2, 13, 3, stride=2), "output_size is more"),
        (lambda x: layers.resize(x), "either sizes or scales"),
        (lambda x: layers.resize(x, sizes=[3]), "for each of the axes"),
        (lambda x: layers.resize(x, scales=0), "must be finite and above 0"),
        (lambda x: layers.resize(x, scales=2, mode="bilinear"), "one of 'nearest', 'linear'"),
        (lambda x: layers.image_resize(x), "give out_shape or scale"),
        (lambda x: layers.image_resize(x, x), "cannot be a Variable"),
        (lambda x: layers.einsum("a.b->a", x), "expected an equation"),
        (lambda x: layers.einsum("abc", x), "does not label the 4 axes"),
        (lambda x: layers.einsum("...,...", x), "a term for each"),
        (lambda x: layers.einsum("abcd->e", x), "'e'"),
        (lambda x: layers.einsum("abbc", x), "repeated label's sizes differ"),
        (lambda x: layers.einsum("abcd,acbd", x, x), "do not broadcast"),
        (lambda x: layers.tile(x, [-1]), "negative"),
        (lambda x: layers.pad2d(x, [0, 0, 5, 0], "reflect"), "too short to reflect"),
        (lambda x: layers.group_norm(x, 4), "do not divide the channels"),
        (lambda x: layers.instance_norm(x[:, :, 0, 0]), "an axis besides"),
    ],
)
def test_bad_settings_are_refused_at_the_users_line(program, build, message):
    with pytest.raises((ValueError, TypeError), match=f"(?s){message}.*test_image_layers.py"):
        build(gd.data("x", [None, 6, 5, 5]))
    assert not program.state


def half(x):
    return layers.scale(x, 0.5)


def weight(*shape):
    return gd.parameter(f"w{shape}", normal(*shape))


CROP = {"scales": 2, "coordinates": "tf_crop_and_resize", "roi": [-1, -1, 2, 2]}
SCALED = {
    "into a transposed convolution": (lambda x: layers.conv2d_transpose(half(x), 2, None, 3), True),
    "across resize": (lambda x: layers.conv2d(layers.resize(half(x), scales=2), 2, 1), True),
    "across tile": (lambda x: layers.conv2d(layers.tile(half(x), [2]), 2, 1), True),
    "into einsum": (lambda x: layers.einsum("nchw,wk->nk", half(x), weight(3, 2)), True),
    "into group_norm": (lambda x: half(layers.group_norm(x, 2, bias_attr=normal(4))), True),
    "into rms_norm": (lambda x: half(layers.rms_norm(x)), True),
    "not as if a third operand were a bias": (
        lambda x: half(layers.einsum("nchw,w,c->nh", x, weight(3), weight(4))),
        False,
    ),
    "not across extrapolation": (
        lambda x: layers.conv2d(layers.resize(half(x), **CROP, extrapolation_value=1), 2, 1),
        False,
    ),
    "not across a fed padding": (
        lambda x: layers.conv2d(ops.pad(half(x), x[0, 0, 0, 0], paddings=[0] * 7 + [1]), 2, 1),
        False,
    ),
}


@pytest.mark.parametrize(("build", "folds"), SCALED.values(), ids=SCALED)
def test_a_scale_folds(build, folds):
    y, program = computed(build, normal(2, 4, 3, 3))
    folded = gd.passes.fold_scale(program)
    assert ("scale" not in op_types(folded)) == folds
    assert_agree(NODES.run(folded, {"x0": normal(2, 4, 3, 3)}), [y])


def assert_matches_pytorch(ours, theirs, *shapes):
    """The values, and the gradients of their squares' sum."""
    torch = pytest.importorskip("torch")
    arrays = [normal(*shape, seed=i).astype("float64") for i, shape in enumerate(shapes)]
    tensors = [torch.tensor(array, requires_grad=True) for array in arrays]
    expected = theirs(torch.nn.functional, *tensors)
    expected = [expected.detach(), *torch.autograd.grad((expected**2).sum(), tensors)]
    _, program = computed(ours, *arrays)
    (y,) = program.outputs
    fetches = [y, *gd.gradients(y * y, program.inputs)]
    feed = {f"x{i}": array for i, array in enumerate(arrays)}
    assert_agree(gd.Executor().run(program, feed, fetches), [t.numpy() for t in expected], 1e-9)


@pytest.mark.peers
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(("window", "stride", "dilation"), [(3, 1, 2), (4, 2, 1), (3, 3, 2)])
def test_transposed_convolution_is_pytorchs(rank, window, stride, dilation):
    steps = {"stride": stride, "dilation": dilation, "padding": 1, "output_padding": 1, "groups": 2}
    assert_matches_pytorch(
        lambda *x: getattr(ops, f"conv{rank}d_transpose")(*x, **steps),
        lambda f, *x: getattr(f, f"conv_transpose{rank}d")(*x, **steps),
        *[(2, 4, *[5] * rank), (4, 3, *[window] * rank), (6,)],
    )


@pytest.mark.peers
@pytest.mark.parametrize(
    ("method", "corners"),
    [
        ("nearest", None),
        *itertools.product(["linear", "bilinear", "trilinear", "bicubic"], [False, True]),
    ],
)
def test_image_resize_is_pytorchs_interpolate(method, corners):
    rank = {"linear": 1, "trilinear": 3}.get(method, 2)
    size, options = [9, 4, 2][:rank], {"align_corners": bool(corners), "align_mode": 0}
    assert_matches_pytorch(
        lambda x: layers.image_resize(x, size, resample=method, **options),
        lambda f, x: f.interpolate(x, size, mode=method, align_corners=corners),
        (2, 3, *[5, 7, 3][:rank]),
    )


SMOOTH = {"sizes": [3, 4], "mode": "linear", "antialias": True, "exclude_outside": True}
OTHERS = {
    "antialias": (
        lambda x: layers.resize(x, **SMOOTH),
        lambda f, x: f.interpolate(x, [3, 4], mode="bilinear", antialias=True),
    ),
    "instance_norm": (
        ops.instance_norm,
        lambda f, x, w, b: f.instance_norm(x, weight=w, bias=b),
        (6,),
        (6,),
    ),
    "group_norm": (
        lambda *x: ops.group_norm(*x, groups=2),
        lambda f, x, w, b: f.group_norm(x, 2, w, b),
        (6,),
        (6,),
    ),
    "rms_norm": (ops.rms_norm, lambda f, x, w: f.rms_norm(x, [9], w, 1e-5), (9,)),
}


@pytest.mark.peers
@pytest.mark.parametrize("case", OTHERS.values(), ids=OTHERS)
def test_norms_and_antialiasing_are_pytorchs(case):
    ours, theirs, *weights = case
    assert_matches_pytorch(ours, theirs, (2, 6, 7, 9), *weights)


def test_prelu_does_not_take_a_layout_for_its_name(program):
    with pytest.raises(TypeError, match="pass data_format= by keyword"):
        layers.prelu(gd.data("x", [None, 3, 3, 3]), "channel", None, "NHWC")
