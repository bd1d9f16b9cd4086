"""What the layers promise beyond each op's values, which the registry sweep checks."""

import numpy as np
import pytest
from samples.networks import convolved, pooled, same
from scipy import special
from support import assert_same_state, op_types

import graphdrop as gd
from graphdrop import initializer, layers
from graphdrop.layers import ParamAttr


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype("float32")


def evaluate(exe, y, **feed):
    return exe.run(y.program, feed, [y])[0]


def test_a_shared_weight_gets_the_gradient_of_each_use(exe, program):
    x = gd.data("x", [None, 3])
    h = layers.fc(x, 3, bias_attr=False, name="first")
    h = layers.fc(h, 3, param_attr="first.w", bias_attr=False)
    y = layers.fc(h, 3, param_attr=program.var("first.w"), bias_attr=False)
    assert list(program.state) == ["first.w"]
    w, rows, ones = program.state["first.w"], normal(5, 3), np.ones((5, 3))
    expected = sum(
        (rows @ np.linalg.matrix_power(w, i)).T @ ones @ np.linalg.matrix_power(w, 2 - i).T
        for i in range(3)
    )
    (gradient,) = gd.gradients(y, program.parameters())
    np.testing.assert_allclose(evaluate(exe, gradient, x=rows), expected, atol=1e-5)


def test_attention_layers_share_four_weights_under_one_name(program):
    x = gd.data("x", [None, None, 4])
    for _ in range(2):
        x = layers.multi_head_attention(x, param_attr="tied", bias_attr=False)
    assert list(program.state) == [f"tied.{p}.w" for p in ("query", "key", "value", "output")]


def test_a_frozen_weight_stays_while_the_rest_train(exe, program):
    h = layers.fc(gd.data("x", [None, 3]), 4, param_attr=ParamAttr(trainable=False), name="base")
    gd.optimizer.SGD(0.1).minimize(layers.mean(layers.fc(h, 1, name="head")))
    before = dict(program.state)
    exe.run(program, {"x": normal(5, 3)})
    weights = ["base.w", "base.b", "head.w", "head.b"]
    assert [name for name in weights if (program.state[name] == before[name]).all()] == ["base.w"]


@pytest.mark.parametrize(
    ("given", "mean", "deviation", "reach"),
    [
        (None, 0, (2 / 180) ** 0.5, None),
        (initializer.Constant(0.5), 0.5, 0, 0),
        (initializer.Uniform(1, 3), 2, 3**-0.5, 1),
        (initializer.Normal(1, 2), 1, 2, None),
        (initializer.TruncatedNormal(1, 2), 1, 2 * 0.8796, 4),
        (initializer.Xavier(), 0, (2 / (180 + 540)) ** 0.5, (6 / (180 + 540)) ** 0.5),
        (initializer.Xavier(False, 3, 5), 0, 0.5, None),
        (initializer.MSRA(), 0, (2 / 180) ** 0.5, (6 / 180) ** 0.5),
    ],
)
def test_initializers(given, mean, deviation, reach, program):
    layers.conv2d(gd.data("x", [None, 20, 8, 8]), 60, 3, param_attr=given, name="conv")
    w = program.state["conv.w"]
    assert (w.shape, w.dtype) == ((60, 20, 3, 3), "float32")
    assert abs(w.mean() - mean) <= 4 * deviation / w.size**0.5
    assert w.std() == pytest.approx(deviation, rel=0.03)
    farthest = np.abs(w - mean).max()
    assert farthest > 3 * deviation if reach is None else 0.99 * reach <= farthest <= reach


def test_the_seed_fixes_the_weights_and_each_layer_draws_its_own():
    def tables(seed):
        with gd.program_guard(gd.Program(seed)) as program:
            layers.embedding(gd.data("ids", [None], "int64"), [5, 4])
            layers.create_parameter([5, 4])
        return [table.tobytes() for table in program.state.values()]

    assert tables(1) == tables(1)
    assert len({*tables(1), *tables(2)}) == 4


def test_unnamed_layers_can_be_added_to_a_parsed_program(program):
    def block(x):
        x = layers.multi_head_attention(layers.fc(x, 4, 2, param_attr="tied"))
        return layers.batch_norm(x, param_attr="gain", bias_attr="shift", data_layout="NHWC")

    block(gd.data("x", [None, None, 4]))
    parsed = gd.parse(str(program))
    block(parsed.outputs[0])
    assert len(parsed.state) == 2 * len(program.state) - 3


IMAGE, WORDS, IDS = ("float32", None, 4, 8, 8), ("float32", None, None, 6), ("int64", None, 5)


@pytest.mark.parametrize(
    ("declared", "build", "complaint"),
    [
        (IMAGE, lambda x: layers.conv2d(x, 2, 3, name="taken"), "'taken.w' is used twice"),
        (IMAGE, lambda x: layers.batch_norm(x, name="taken"), "'taken.w' is used twice"),
        (WORDS, lambda x: layers.multi_head_attention(x, name="taken"), "'taken' is used twice"),
        (IMAGE, lambda x: layers.fc(x, 3, param_attr="taken.w"), r"weight of f32\[256,3\], got"),
        (IMAGE, lambda x: layers.fc(x, 3, param_attr="x"), "'x' is used twice"),
        (
            IMAGE,
            lambda x: layers.fc(x, 2, bias_attr=ParamAttr("taken.b", trainable=False)),
            "where it has trainable=True",
        ),
        (IMAGE, lambda x: layers.fc(x, 2, bias_attr=np.ones(3)), r"shape \[2\], got \[3\]"),
        (IMAGE, lambda x: layers.fc(x, 2, param_attr=0.5), "a weight is given by a ParamAttr"),
        (IMAGE, lambda x: layers.fc(x, 2, param_attr=initializer.Normal), "given by a ParamAttr"),
        (IMAGE, lambda x: layers.conv2d(x, 6, 3, groups=3), "3 groups must divide"),
        (IMAGE, lambda x: layers.conv2d(x, 2, 9), "the window is larger than the input"),
        (IMAGE, lambda x: layers.conv2d(x, 2, 3, padding=[1, 2, 3]), "padding must be"),
        (IMAGE, lambda x: layers.conv2d(x, 2, 3, padding=-1), "padding must be at least 0"),
        (IMAGE, lambda x: layers.conv2d(x, 2, 3, padding="full"), "padding must be one of"),
        (IMAGE, lambda x: layers.conv2d(x, 2, 3, stride=0), "stride must be at least 1"),
        (IMAGE, lambda x: layers.conv2d(x, 2, 3, data_format="CHW"), "'NCHW', 'NHWC'"),
        (IMAGE, lambda x: layers.conv2d(x, 2, 3, act="rulu"), "relu"),
        (WORDS, lambda x: layers.conv2d(x, 2, 3), "expected the axes NCHW"),
        (IMAGE, lambda x: layers.pool2d(x), "give a pool_size"),
        (IMAGE, lambda x: layers.pool2d(x, 2, "mean"), "'max', 'avg'"),
        (IMAGE, lambda x: layers.pool2d(x, 2, pool_padding=2), "fill a whole window"),
        (IMAGE, lambda x: layers.batch_norm(x, momentum=1.5), "momentum must be from 0 to 1"),
        (WORDS, lambda x: layers.batch_norm(x), "fixed number of channels"),
        (WORDS, lambda x: layers.layer_norm(x), "see begin_norm_axis"),
        (WORDS, lambda x: layers.multi_head_attention(x, num_heads=4), "4 heads do not divide"),
        (WORDS, lambda x: layers.multi_head_attention(x, attn_mask=x), "the batch or the heads"),
        (WORDS, lambda x: layers.multi_head_attention(x, key_padding_mask=x), "true at the pad"),
        (WORDS, lambda x: layers.multi_head_attention(x, dropout_prob=2), "from 0 to 1"),
        (IMAGE, lambda x: layers.multi_head_attention(x), r"\[batch, length, width\]"),
        (WORDS, lambda x: layers.embedding(x, [9, 2]), "expected integers"),
        (IDS, lambda x: layers.embedding(x, 9, 2), r"size must be \[rows, width\]"),
        (IDS, lambda x: layers.embedding(x, [9, 2], padding_idx=9), "not among the 9 rows"),
        (IDS, lambda x: layers.split(x, 2), "the parts do not add up"),
        (IDS, lambda x: layers.split(x, [-1, -1]), "only one size may be -1"),
        (IDS, lambda x: layers.reshape(x, -1), "must be a list of sizes"),
        (IDS, lambda x: layers.squeeze(x, 1), "does not have size 1"),
        (IDS, lambda x: layers.unsqueeze(x, 3), "there is no axis 3"),
        (IDS, lambda x: layers.flatten(x, 3), "there is no axis 3"),
        (IDS, lambda x: layers.concat(x, 1), "a list of one or more"),
        (IDS, lambda x: layers.embedding(x, [9, 2], False, 0), "place of is_distributed"),
        (IMAGE, lambda x: layers.conv2d(x, 2, 3, 1, 0, 1, 1, None, None, "relu"), "use_cudnn"),
        (IMAGE, lambda x: layers.softmax(x, 1), "1 in the place of use_cudnn"),
        (IMAGE, lambda x: layers.fc(x, 2, 1, initializer.Constant(None)), "must be a number"),
        (IMAGE, lambda x: layers.fc(x, 2, 1, initializer.Xavier(0.02)), "True or False"),
        (IMAGE, lambda x: layers.fc(x, 2, 1, initializer.TruncatedNormal(0, -1)), "not negative"),
        (IDS, lambda x: layers.pad(x, [1, 1]), "two sizes for each axis"),
        (IDS, lambda x: layers.pad(x, [0, 0, -1, 1]), "negative"),
    ],
)
def test_a_bad_layer_says_why_and_where_and_adds_nothing(declared, build, complaint, program):
    layers.fc(gd.data("other", [None, 2]), 2, name="taken")
    x = gd.data("x", declared[1:], declared[0])
    before = str(program), list(program.state)
    with pytest.raises((ValueError, TypeError), match=complaint) as error:
        build(x)
    assert f"{__file__}:{build.__code__.co_firstlineno}" in str(error.value)
    assert (str(program), list(program.state)) == before


@pytest.mark.parametrize(("size", "stride"), [(4, 1), (3, 2), (2, 3)])
@pytest.mark.parametrize("padding", ["SAME", "SAME_LOWER"])
def test_same_padding_at_run_time_sizes(padding, size, stride, exe, program):
    x, w = gd.data("x", [None, 2, None, None]), normal(3, 2, size, size)
    results = [
        layers.conv2d(x, 3, size, stride, padding, param_attr=w),
        layers.pool2d(x, size, "max", stride, padding),
        layers.pool2d(x, size, "avg", stride, padding),
    ]
    order = 1 if padding == "SAME" else -1
    for height, width in [(1, 2), (6, 7)]:
        image = normal(2, 2, height, width)
        margins = [same(length, size, stride)[::order] for length in (height, width)]
        window = (size, size), (stride, stride), margins
        expected = [
            convolved(image, w, None, *window[1:]),
            pooled(np.nanmax, image, *window),
            pooled(np.nanmean, image, *window),
        ]
        for actual, value in zip(exe.run(program, {"x": image}, results), expected, strict=True):
            np.testing.assert_allclose(actual, value, atol=1e-5)


def test_run_time_sizes_stay_short_through_a_deep_network():
    x = gd.data("x", [None, 1, None, None])
    for _ in range(15):
        x = layers.conv2d(x, 1, 3, 2, "SAME")
        x = layers.pool2d(x, 3, "max", 2, 1, ceil_mode=True)
    assert len(str(x.shape[2])) < 500


def test_an_image_too_small_is_refused_before_it_runs(exe):
    y = layers.conv2d(gd.data("x", [None, 1, None, None]), 2, 3)
    with pytest.raises(gd.ShapeError, match="the window is larger than the input"):
        evaluate(exe, y, x=normal(1, 1, 2, 5))


def test_ceil_mode_and_what_an_average_counts(exe):
    x, row = gd.data("x", [1, 1, 1, None]), np.array([[[[2, 4, 6, 8]]]])

    def averages(size, stride, exclusive):
        y = layers.pool2d(
            x, (1, size), "avg", (1, stride), (0, 1), ceil_mode=True, exclusive=exclusive
        )
        return evaluate(exe, y, x=row).ravel().tolist()

    assert averages(3, 2, exclusive=True) == [3, 6, 8]
    # The last window holds 8, one place of padding, and one place beyond the padding.
    assert averages(3, 2, exclusive=False) == [2, 6, 4]
    # A second window would start in the padding.
    assert averages(2, 5, exclusive=True) == [2]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"pool_size": 2, "pool_stride": 2}, [[0, 1, 1, 0], [0, 0, 0, 0]]),
        ({"pool_size": 2}, [[0, 2, 1, 0], [0, 0, 0, 0]]),
        ({"global_pooling": True}, [[0, 1, 0, 0], [0, 0, 0, 0]]),
    ],
)
@pytest.mark.parametrize("sizes", [(2, 4), (None, None)])
def test_the_first_maximum_takes_the_gradient(sizes, options, expected, exe):
    x = gd.data("x", [None, 1, *sizes])
    (gradient,) = gd.gradients(layers.pool2d(x, **options), x)
    assert evaluate(exe, gradient, x=[[[[0, 5, 3, 3], [5, 5, 3, 3]]]])[0, 0].tolist() == expected


def test_batch_norm_follows_its_mode_and_so_does_its_gradient(exe, program):
    x = gd.data("x", [None, 3])
    y = layers.batch_norm(x, momentum=0.5, epsilon=0, name="norm")
    fetches, rows = [y, *gd.gradients(y, x)], normal(8, 3) * 3 + 1
    trained, slope = exe.run(program, {"x": rows}, fetches)
    np.testing.assert_allclose(trained, (rows - rows.mean(0)) / rows.std(0), atol=1e-6)
    np.testing.assert_allclose(slope, 0, atol=1e-6)
    mean, deviation = rows.mean(0) / 2, np.sqrt((1 + rows.var(0)) / 2)
    before = program.state.snapshot()
    for keep_dropout in (False, True):
        tested, slope = exe.run(program.clone(True, keep_dropout), {"x": rows}, fetches)
        np.testing.assert_allclose(tested, (rows - mean) / deviation, atol=1e-6)
        np.testing.assert_allclose(slope * deviation, 1, rtol=1e-6)
    assert_same_state(program.state.snapshot(), before)


def test_monte_carlo_varies_the_dropout_and_not_the_batch_norm(exe, program):
    normed = layers.batch_norm(gd.data("x", [None, 30]))
    fetches, feed = [normed, layers.dropout(normed, 0.3)], {"x": normal(8, 30)}
    sampler = program.clone(keep_dropout=True)
    first, second = (exe.run(sampler, feed, fetches) for _ in range(2))
    np.testing.assert_array_equal(first[0], exe.run(program.clone(True), feed, fetches)[0])
    assert (first[1] != second[1]).any()


@pytest.mark.parametrize(
    ("options", "rows"), [({}, 0), ({"is_test": True}, 5), ({"use_global_stats": True}, 5)]
)
def test_running_statistics_stay_if_frozen_or_the_batch_is_empty(options, rows, exe, program):
    y = layers.batch_norm(gd.data("x", [None, 3]), name="norm", **options)
    gd.optimizer.SGD(0.1).minimize(layers.reduce_sum(y))
    exe.run(program, {"x": normal(rows, 3)})
    assert program.state["norm.mean"].tolist() == [0, 0, 0]
    assert program.state["norm.variance"].tolist() == [1, 1, 1]
    assert np.isfinite(program.state["norm.w"]).all()
    assert program.state["norm.b"].tolist() == pytest.approx([-0.1 * rows] * 3)


def test_float16_batch_norm_keeps_its_statistics_in_float32(exe, program):
    y = layers.batch_norm(gd.data("x", [None, 2], "float16"), name="norm")
    rows = (normal(64, 2) * 1000).astype("float16")
    assert evaluate(exe, y, x=rows).dtype == "float16"
    expected = 0.9 + 0.1 * rows.astype(float).var(0)
    assert expected.max() > np.finfo("float16").max
    np.testing.assert_allclose(program.state["norm.variance"], expected, rtol=1e-6)


@pytest.mark.parametrize(("norm", "axis"), [(layers.batch_norm, 0), (layers.layer_norm, 1)])
def test_a_large_mean_does_not_spoil_the_variance(norm, axis, exe):
    y = evaluate(exe, norm(gd.data("x", [None, 64])), x=normal(64, 64) + 1e4)
    np.testing.assert_allclose(y.std(axis), 1, atol=1e-3)


@pytest.mark.parametrize(
    ("scale", "shift", "trained"),
    [(True, False, ["n.w"]), (False, True, ["n.b"]), (False, False, [])],
)
def test_layer_norm_without_a_weight(scale, shift, trained, exe, program):
    y = layers.layer_norm(gd.data("x", [None, 2]), scale, shift, epsilon=0, name="n")
    assert [weight.name for weight in program.parameters()] == trained
    assert evaluate(exe, y, x=[[1, 5]]).tolist() == [[-1, 1]]


def test_embedding(exe, program):
    ids, table = gd.data("ids", [None, 1], "int64"), normal(4, 3)
    y = layers.embedding(ids, [4, 3], padding_idx=-1, param_attr=table)
    fetches = [y, *gd.gradients(y, program.parameters())]
    rows, gradient = exe.run(program, {"ids": [[1], [3], [1]]}, fetches)
    np.testing.assert_array_equal(rows, [table[1], [0, 0, 0], table[1]])
    assert gradient[:, 0].tolist() == [0, 2, 0, 0]
    with pytest.raises(ValueError, match=r"index 4 at \[1.* in 'ids' is out of range"):
        evaluate(exe, y, ids=[[0], [4]])


def test_attention_between_two_sequences(exe, program):
    shapes = {"q": (2, 3, 8), "k": (2, 5, 6), "bias": (3, 5)}
    feed = {name: normal(*shape, seed=len(name)) for name, shape in shapes.items()}
    feed["padding"] = np.arange(5) >= [[5], [2]]
    y = layers.multi_head_attention(
        gd.data("q", [None, None, 8]),
        gd.data("k", [None, None, 6]),
        num_heads=2,
        causal=True,
        key_padding_mask=gd.data("padding", [None, None], "bool"),
        attn_mask=gd.data("bias", [None, None]),
        bias_attr=initializer.Normal(),
        name="a",
    )

    def projected(x, part):
        return x @ program.state[f"a.{part}.w"] + program.state[f"a.{part}.b"]

    sources = {"query": feed["q"], "key": feed["k"], "value": feed["k"]}
    q, k, v = (projected(x, part).reshape(2, -1, 2, 4) for part, x in sources.items())
    scores = np.einsum("bqhd,bkhd->bhqk", q, k) / 2 + feed["bias"]
    is_seen = np.tri(3, 5, dtype=bool) & ~feed["padding"][:, None, None]
    weights = special.softmax(np.where(is_seen, scores, -np.inf), -1)
    context = np.einsum("bhqk,bkhd->bqhd", weights, v).reshape(2, 3, 8)
    actual = exe.run(program, feed, [y, "a.weights"])
    np.testing.assert_allclose(actual[0], projected(context, "output"), atol=1e-5)
    np.testing.assert_allclose(actual[1], weights, atol=1e-6)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("kind", ["padding", "booleans", "floats"])
def test_a_query_that_sees_no_key_gives_zeros_and_no_nan(kind, dtype, exe, program):
    x, hidden = gd.data("x", [None, None, 4], dtype), gd.data("hidden", [None, None], "bool")
    mask = {
        "padding": {"key_padding_mask": hidden},
        "booleans": {"attn_mask": ~hidden[:, None, None]},
        "floats": {"attn_mask": layers.where(hidden[:, None, None], -np.inf, 0.0)},
    }[kind]
    y = layers.scaled_dot_product_attention(x, x, x, 2, 0.3, **mask)
    feed = {"x": normal(2, 3, 4), "hidden": [[True, True, True], [False, False, True]]}
    for result in exe.run(program, feed, [y, *gd.gradients(y, x)]):
        assert not result[0].any()
        assert np.isfinite(result[1]).all()
        assert result[1].any()


def test_float16_attention_takes_scores_past_float16s_range(exe, program):
    x = gd.data("x", [1, 2, 64], "float16")
    y = layers.scaled_dot_product_attention(x, x, x)
    (found,) = exe.run(program, {"x": np.broadcast_to([[100], [110]], (1, 2, 64))}, [y])
    assert found.dtype == "float16"
    assert (found == 110).all()


def test_passes_see_the_dropout_in_attention(program):
    layers.multi_head_attention(gd.data("x", [None, None, 4]), dropout_prob=0.1)
    assert op_types(program).count("dropout") == 1
    assert not {"dropout", "scale"} & set(op_types(gd.optimize_for_inference(program)))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda x: layers.stack(layers.split(x, 3), -1), lambda x: np.stack(np.split(x, 3, 1), -1)),
        (lambda x: layers.split(x, [1, -1, 2], 0)[1], lambda x: x[1:-2]),
        (lambda x: layers.arange(x.shape[0], 0, -2), lambda x: np.arange(len(x), 0, -2)),
        (lambda x: layers.pad(x, [0, x.shape[0], 0, 0]), lambda x: np.vstack([x, 0 * x])),
        (lambda x: layers.pad(x, [7] * 4, mode="edge"), lambda x: np.pad(x, 7, "edge")),
        (lambda x: layers.pad(x, [7] * 4, mode="wrap"), lambda x: np.pad(x, 7, "wrap")),
        (lambda x: layers.prelu(x, "channel"), lambda x: np.maximum(x, x / 4)),
    ],
)
def test_against_numpy(ours, theirs, exe):
    x = normal(5, 6)
    np.testing.assert_array_equal(evaluate(exe, ours(gd.data("x", [None, 6])), x=x), theirs(x))


@pytest.mark.parametrize("name", layers.building.ACTIVATIONS)
def test_each_activation_is_finite_far_out(name, exe, program):
    x = gd.data("x", [None])
    y = layers.scale(x, act=name)
    feed = {"x": [-1e4, -100, 0, 100, 1e4]}
    assert np.isfinite(exe.run(program, feed, [y, *gd.gradients(y, x)])).all()


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (layers.softplus, lambda x: np.logaddexp(0, x)),
        (layers.expm1, np.expm1),
        (lambda x: layers.log1p(abs(x)), lambda x: np.log1p(abs(x))),
        (lambda x: layers.log_softmax(layers.stack([x, x * 0]), 0)[0], special.log_expit),
    ],
)
def test_small_results_keep_their_digits(ours, theirs, exe):
    x = np.outer([-1, 1], np.geomspace(1e-30, 80, 2000)).astype("float32")
    y = evaluate(exe, ours(gd.data("x", [2, None])), x=x)
    np.testing.assert_allclose(y, theirs(x.astype(float)), rtol=1e-6)


def test_binary_losses_at_their_extremes(exe, program):
    x, label = gd.data("x", [None, 1]), gd.data("label", [None], "int64")
    from_logits = layers.sigmoid_cross_entropy_with_logits(x, label)
    from_chances = layers.binary_cross_entropy(layers.sigmoid(x), label)
    fetches = [from_logits, *gd.gradients(from_logits, x), from_chances]
    feed = {"x": [[0], [-500], [500], [500]], "label": [1, 1, 1, 0]}
    *results, slope = exe.run(program, feed, fetches + gd.gradients(from_chances, x))
    expected = [[np.log(2), 500, 0, 500], [-0.5, -1, 0, 1], [np.log(2), 100, 0, 100]]
    np.testing.assert_allclose(np.squeeze(results), expected, rtol=1e-6)
    assert np.isfinite(slope).all()
    with pytest.raises(ValueError, match=r"label -1.* at \[1\] in 'label' is out of range"):
        evaluate(exe, from_logits, x=[[0], [0]], label=[1, -1])
    with pytest.raises(ValueError, match=r"probability 3.* in 'x' is out of range"):
        evaluate(exe, layers.binary_cross_entropy(x, label), x=[[3]], label=[1])


def test_the_three_ways_to_smooth_a_label_agree(exe, program):
    x, label = gd.data("x", [None, 5]), gd.data("label", [None], "int64")
    rows, loss = layers.one_hot(label, 5), layers.softmax_with_cross_entropy
    fetches = [
        loss(x, label, label_smoothing=0.2),
        loss(x, rows, soft_label=True, label_smoothing=0.2),
        loss(x, layers.label_smooth(rows, gd.constant([0.2] * 5), 0.2), soft_label=True),
    ]
    first, *others = exe.run(program, {"x": normal(3, 5), "label": [0, 4, 2]}, fetches)
    np.testing.assert_allclose(others, [first, first], rtol=1e-6)
    assert evaluate(exe, fetches[0], x=normal(1, 5), label=[-100]) == 0
