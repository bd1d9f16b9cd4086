"""What the sweep times: for each op its inputs, our call, and PyTorch's. A name starts with the op.

A shape's first size grows tenfold at the larger scale, unless `grows` names another axis.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional as f

from benchmarks.on_torch import attend
from graphdrop import layers, ops

# They do no work of their own, are timed as part of another, or have rows in the main table.
_NOT_TIMED = """
    adagrad adam all_reduce arange assign assuming attention_gradient batch_norm_gradient by_mode
    constant dot fill_constant finite_if_unused identity iota keyed_dropout momentum opaque
    opaque_dropout opaque_random overlap_add reshape rmsprop root_of_squares run_position run_seed
    scan scheduled sgd squeeze_all stop_gradient switched_rate uniform_draws unslice with_sizes_of
"""
NOT_TIMED = frozenset(_NOT_TIMED.split())


class Case(NamedTuple):
    name: str
    ours: Callable
    theirs: Callable
    makers: tuple
    # Whether the results must agree, as they cannot if they are random or break ties.
    is_exact: bool = True
    has_gradient: bool = True

    def inputs(self, rng, scale):
        return [make(rng, scale) for make in self.makers]


def _maker(draw):
    def maker(*shape, grows=0, **options):
        def make(rng, scale):
            sizes = [size * scale if axis == grows else size for axis, size in enumerate(shape)]
            return draw(rng, sizes, **options)

        return make

    return maker


real = _maker(lambda rng, shape: rng.standard_normal(shape, "float32"))
unit = _maker(lambda rng, shape, low=0.1: rng.random(shape, "float32") * 0.8 + np.float32(low))
flags = _maker(lambda rng, shape: rng.random(shape) < 0.7)
whole = _maker(lambda rng, shape, below, low=0: rng.integers(low, below, shape))
fixed = partial(real, grows=None)

CASES = []


def case(name, ours, theirs, *makers, **options):
    CASES.append(Case(name, ours, theirs, makers, **options))


def like(name, theirs, *makers, options=None, **attrs):
    """The op that `name` starts with, given these attributes."""
    case(name, partial(getattr(ops, name.split()[0]), **attrs), theirs, *makers, **options or {})


def _first(function):
    return lambda x: function(x)[0]


ROWS = 128, 768
X, UNIT, FLAGS, WHOLE = real(*ROWS), unit(*ROWS), flags(*ROWS), whole(*ROWS, below=99, low=1)
RANDOM, FORWARD = {"is_exact": False}, {"has_gradient": False}
IMAGES = real(2, 32, 40, 40)

# Elementwise.
for name in [
    "negative",
    "abs",
    "floor",
    "ceil",
    "sign",
    "square",
    "exp",
    "expm1",
    "tanh",
    "sin",
    "cos",
    "tan",
    "atan",
    "sinh",
    "cosh",
    "asinh",
    "erf",
    "relu",
    "sigmoid",
    "isnan",
]:
    like(name, getattr(torch, name), X)
for name in ("sqrt", "log", "log1p", "asin", "acos", "atanh"):
    like(name, getattr(torch, name), UNIT)
like("acosh", torch.acosh, unit(*ROWS, low=1.1))
for name in [
    "gelu",
    "leaky_relu",
    "relu6",
    "elu",
    "selu",
    "softplus",
    "logsigmoid",
    "softsign",
    "mish",
]:
    like(
        name, partial(f.leaky_relu, negative_slope=0.02) if "leaky" in name else getattr(f, name), X
    )
like("gelu by tanh", partial(f.gelu, approximate="tanh"), X, approximate=True)
like("swish", f.silu, X)
like("hard_swish", f.hardswish, X)
like("hard_sigmoid", f.hardsigmoid, X, slope=1 / 6)
case("prelu", lambda x, a: ops.prelu(x, a), f.prelu, X, fixed(768))
for name in ["add", "subtract", "multiply", "divide", "maximum", "minimum", "fmod", "remainder"]:
    like(name, getattr(torch, name), X, UNIT)
like("add a row", torch.add, X, fixed(768))
like("add a column", torch.add, X, real(128, 1))
like("multiply_add", lambda a, b, c: torch.addcmul(c, a, b), X, X, X)
like("power", torch.pow, UNIT, X)
like("pow to -1/2", lambda x: x**-0.5, UNIT, factor=-0.5)
like("pow", lambda x: x**1.7, UNIT, factor=1.7)
like("floor_divide", torch.floor_divide, WHOLE, WHOLE)
like("truncate_divide", partial(torch.div, rounding_mode="trunc"), WHOLE, WHOLE)
like("scale", lambda x: x * 2, X, scale=2.0)
like("clip", lambda x: x.clamp(-1, 1), X, min=-1.0, max=1.0)
like("cast to integers", torch.Tensor.long, X, dtype="int64", options=FORWARD)
like("cast", torch.Tensor.half, X, dtype="float16", options=FORWARD)
like(
    "check_range",
    lambda x: x.clone() if x.abs().max() < 99 else None,
    X,
    low=-99,
    high=99,
    what="x",
)
for name in ["equal", "not_equal", "less_than", "less_equal", "greater_than", "greater_equal"]:
    like(name, getattr(torch, {"equal": "eq"}.get(name, name.removesuffix("_than"))), X, UNIT)
for name in ("logical_and", "logical_or", "logical_xor"):
    like(name, getattr(torch, name), FLAGS, FLAGS)
like("logical_not", torch.logical_not, FLAGS)
like("where", torch.where, FLAGS, X, X)

# Reductions, along each axis.
for axis in (0, 1):
    for name, theirs in {
        "reduce_sum": torch.sum,
        "reduce_mean": torch.mean,
        "reduce_max": torch.amax,
        "reduce_min": torch.amin,
        "reduce_norm": torch.linalg.vector_norm,
        "reduce_first_max": lambda x, dim: x.max(dim)[0],
    }.items():
        like(f"{name} along {axis}", partial(theirs, dim=axis), X, dim=axis)
    for name in ("any", "all"):
        like(
            f"reduce_{name} along {axis}", partial(getattr(torch, name), dim=axis), FLAGS, dim=axis
        )
    for name in ("argmax", "argmin", "softmax", "log_softmax", "cumsum"):
        like(f"{name} along {axis}", partial(getattr(torch, name), dim=axis), X, axis=axis)
like("mean", torch.mean, X)
like("reduce_sum of threes", partial(torch.sum, dim=1), real(30000, 3), dim=1)
like("softmax of tens", partial(torch.softmax, dim=1), real(10000, 10))
like("cumsum along the middle", partial(torch.cumsum, dim=1), real(2, 4096, 64, grows=1), axis=1)
like("masked_softmax", lambda x, m: x.masked_fill(~m, -np.inf).softmax(-1), X, FLAGS)
case("topk 5", lambda x: ops.topk(x, k=5)[0], lambda x: x.topk(5)[0], X)
case("topk of all", lambda x: ops.topk(x, k=768)[0], lambda x: x.topk(768)[0], X, **RANDOM)
like("arg_topk along 0", lambda x: x.topk(3, 0)[1], X, k=3, axis=0)

# Moving elements.
like("transpose", torch.t, X, perm=(1, 0))
like("transpose to channels last", lambda x: x.permute(0, 2, 3, 1), IMAGES, perm=(0, 2, 3, 1))
like("transpose heads", lambda x: x.transpose(1, 2), real(2, 64, 12, 64), perm=(0, 2, 1, 3))
case("slice", lambda x: x[:, 3:-3:2], lambda x: x[:, 3:-3:2], X)
case("slice reversed", lambda x: x[:, ::-1], lambda x: x.flip(1), X)
case(
    "broadcast_to",
    lambda x: ops.broadcast_to(x, shape=(x.shape[0], 768)),
    lambda x: x.expand(-1, 768),
    real(128, 1),
)
like("windows", lambda x: x.unfold(1, 5, 2), X, axis=1, size=5, stride=2, dilation=1)
like("concat", lambda *xs: torch.cat(xs, 1), X, X, axis=1)
like("concat of 100", lambda *xs: torch.cat(xs, 1), *[real(128, 8)] * 100, axis=1)
case("split", lambda x: layers.split(x, 3, 1)[1], lambda x: x.chunk(3, 1)[1], X)
like("tile", lambda x: x.repeat(2, 4), real(128, 96), repeats=(2, 4))
like("tile of threes", lambda x: x.repeat(1, 64), real(512, 3), repeats=(1, 64))
for mode, theirs in {
    "constant": "constant",
    "reflect": "reflect",
    "edge": "replicate",
    "wrap": "circular",
}.items():
    like(
        f"pad {mode}",
        partial(f.pad, pad=(2,) * 4, mode=theirs),
        IMAGES,
        paddings=(0,) * 4 + (2,) * 4,
        mode=mode,
    )
for mode, theirs in {"nearest": "nearest-exact", "linear": "bilinear", "cubic": "bicubic"}.items():
    for scale in (2.0, 0.3):
        size = int(40 * scale)
        options = {} if mode != "nearest" or scale == 2 else RANDOM
        like(
            f"resize {mode} by {scale}",
            partial(f.interpolate, size=size, mode=theirs),
            IMAGES,
            sizes=(size, size),
            axes=(2, 3),
            mode=mode,
            options=options,
        )

# Indices.
TABLE, IDS = fixed(5000, 128), whole(800, below=5000)
PLACES, UPDATES = whole(*ROWS, below=768), real(800, 128)
like("embedding", lambda table, ids: f.embedding(ids, table), TABLE, IDS)
like(
    "gather along 1",
    lambda x, i: x.index_select(1, i),
    X,
    whole(500, below=768, grows=None),
    axis=1,
)
like("gather_elements", lambda x, i: x.gather(1, i), X, PLACES, axis=1)
like("gather_nd", lambda x, i: x[i[:, 0], i[:, 1]], fixed(300, 300), whole(20000, 2, below=300))
like(
    "scatter_add",
    lambda x, i: x.new_zeros(5000, 128).index_add_(0, i, x),
    UPDATES,
    IDS,
    axis=0,
    length=5000,
)
like(
    "one_hot",
    lambda i: f.one_hot(i, 100).float(),
    whole(1000, below=100),
    depth=100,
    options=FORWARD,
)
like(
    "scatter_elements add",
    lambda x, i, u: x.scatter_add(1, i, u),
    X,
    PLACES,
    X,
    axis=1,
    reduction="add",
)
like(
    "scatter_elements",
    lambda x, i, u: x.scatter(1, i, u),
    X,
    PLACES,
    X,
    axis=1,
    reduction="last",
    options=RANDOM,
)
for name, theirs in {"none": torch.scatter, "add": torch.scatter_add}.items():
    like(
        f"scatter_elements {name}, one in a row",
        lambda x, i, u, theirs=theirs: theirs(x, 1, i, u),
        *(X, whole(128, 1, below=768), real(128, 1)),
        axis=1,
        reduction=name,
    )
like(
    "scatter",
    lambda x, i, u: x.index_copy(0, i, u),
    TABLE,
    IDS,
    UPDATES,
    reduction="last",
    options=RANDOM,
)
like(
    "scatter_nd max",
    lambda x, i, u: x.scatter_reduce(0, i.expand_as(u), u, "amax"),
    TABLE,
    whole(800, 1, below=5000),
    UPDATES,
    reduction="max",
)
like(
    "segment_reduce max",
    lambda x, i: x.new_full((5000, 128), -np.inf).scatter_reduce_(
        0, i[:, None].expand_as(x), x, "amax"
    ),
    UPDATES,
    IDS,
    length=5000,
    reduction="max",
    options=RANDOM,
)

# Products.
like("fc", lambda x, w, b: torch.addmm(b, x, w), real(32, 512), fixed(512, 512), fixed(512))
like("matmul by a vector", torch.matmul, X, fixed(768))
like("matmul of small stacks", torch.matmul, real(1000, 4, 4), real(1000, 4, 4))
like("matmul of stacks", torch.matmul, real(8, 64, 64), real(8, 64, 64))
like("matmul of a column by a row", torch.matmul, real(128, 1), fixed(1, 768))
like("matmul along a long axis", torch.matmul, real(8, 10000, grows=1), real(10000, 8))
like(
    "matmul of integers",
    torch.matmul,
    whole(32, 128, below=9),
    whole(128, 128, below=9, grows=None),
)
for equation, makers in {
    "ij,ij->ij": (X, X),
    "ij,ij->i": (X, X),
    "bii->bi": (real(100, 64, 64),),
    "bhid,bhjd->bhij": (real(2, 8, 64, 32),) * 2,
    "bi,ijk,bj->bk": (real(32, 32), fixed(32, 32, 32), real(32, 32)),
}.items():
    like(f"einsum {equation}", partial(torch.einsum, equation), *makers, equation=equation)
for length in (64, 512):
    ours = partial(layers.scaled_dot_product_attention, num_heads=2)
    theirs = partial(attend, heads=2, rate=0)
    case(f"attention over {length}", ours, theirs, *[real(2, length, 128)] * 3)

# Windows.
for name, x, w, attrs in [
    ("conv1d", real(2, 32, 800), (32, 32, 5), {}),
    ("conv1d of sound", real(1, 1, 16000), (32, 1, 10), {"stride": 5}),
    ("conv2d 1 x 1", IMAGES, (64, 32, 1, 1), {}),
    ("conv2d 3 x 3", IMAGES, (32, 32, 3, 3), {"padding": 1}),
    ("conv2d strided", IMAGES, (32, 32, 3, 3), {"stride": 2}),
    ("conv2d dilated", IMAGES, (32, 32, 3, 3), {"dilation": 3}),
    ("conv2d of colours", real(1, 3, 96, 96), (32, 3, 7, 7), {"stride": 2}),
    ("conv2d in groups", IMAGES, (32, 8, 3, 3), {"groups": 4}),
    ("conv2d in narrow groups", real(1, 128, 28, 28), (128, 4, 3, 3), {"groups": 32}),
    ("conv2d depthwise", IMAGES, (32, 1, 7, 7), {"groups": 32, "padding": 3}),
    ("conv2d depthwise, two each", IMAGES, (64, 1, 3, 3), {"groups": 32}),
    ("conv3d", real(1, 16, 12, 12, 12), (16, 16, 3, 3, 3), {}),
    ("conv1d_transpose", real(2, 32, 400), (32, 16, 8), {"stride": 4}),
    ("conv2d_transpose", IMAGES, (32, 16, 4, 4), {"stride": 2}),
    ("conv3d_transpose", real(1, 16, 10, 10, 10), (16, 8, 2, 2, 2), {"stride": 2}),
]:
    kind = name.split()[0]
    theirs = f"conv_transpose{kind[4:6]}" if "transpose" in kind else kind
    like(name, partial(getattr(f, theirs), **attrs), x, fixed(*w), **attrs)
for rank, x in enumerate((real(2, 32, 1600), IMAGES, real(1, 16, 18, 18, 18)), start=1):
    for kind in ("max", "avg"):
        for size, stride in [(2, 2), (3, 2), (13, 1)][: 3 if rank == 2 else 1]:
            theirs = partial(getattr(f, f"{kind}_pool{rank}d"), kernel_size=size, stride=stride)
            like(
                f"pool{rank}d {kind} of {size}",
                theirs,
                x,
                pool_size=size,
                pool_type=kind,
                pool_stride=stride,
            )
like("pool2d global", lambda x: x.mean((2, 3), True), IMAGES, pool_type="avg", global_pooling=True)

# Normalization.
GAINS, CHANNELS = fixed(768), fixed(32)
like("standardize", lambda x: f.layer_norm(x, [768]), X, dim=1, epsilon=1e-5)
like("layer_norm", lambda x, a, b: f.layer_norm(x, [768], a, b), X, GAINS, GAINS)
like("rms_norm", lambda x, a: f.rms_norm(x, [768], a), X, GAINS)
like(
    "instance_norm",
    lambda x, a, b: f.instance_norm(x, weight=a, bias=b),
    IMAGES,
    CHANNELS,
    CHANNELS,
)
like("group_norm", lambda x, a, b: f.group_norm(x, 8, a, b), IMAGES, CHANNELS, CHANNELS, groups=8)
case("batch_norm", layers.batch_norm, lambda x: f.batch_norm(x, None, None, training=True), IMAGES)
like("lrn", lambda x: f.local_response_norm(x, 5, 5e-4), IMAGES)

# Losses.
LABELS = whole(128, below=768)
like("softmax_with_cross_entropy", partial(f.cross_entropy, reduction="none"), X, LABELS)
like(
    "softmax_with_cross_entropy of tens",
    partial(f.cross_entropy, reduction="none"),
    real(10000, 10),
    whole(10000, below=10),
)
like("cross_entropy", lambda p, y: -p.gather(1, y[:, None]).log()[:, 0], UNIT, LABELS)
like(
    "sigmoid_cross_entropy_with_logits",
    partial(f.binary_cross_entropy_with_logits, reduction="none"),
    X,
    UNIT,
)
like("binary_cross_entropy", partial(f.binary_cross_entropy, reduction="none"), UNIT, UNIT)
like("huber_loss", partial(f.huber_loss, reduction="none"), X, X, delta=1.0)
like("square_error_cost", partial(f.mse_loss, reduction="none"), X, X)
like("gaussian_nll_loss", partial(f.gaussian_nll_loss, reduction="none"), X, X, UNIT)
like("cos_sim", lambda x, y: f.cosine_similarity(x, y)[:, None], X, X)
like("label_smooth", lambda x: x * 0.9 + 0.1 / 768, UNIT)
like("accuracy", lambda x, y: (x.argmax(1) == y).float().mean(), X, LABELS, options=FORWARD)

# Random.
like("dropout", partial(f.dropout, p=0.3), X, dropout_prob=0.3, options=RANDOM)
like(
    "alpha_dropout",
    partial(f.alpha_dropout, p=0.3, training=True),
    X,
    dropout_prob=0.3,
    options=RANDOM,
)
like(
    "gaussian_dropout",
    lambda x: x * torch.empty_like(x).normal_(1, 0.6),
    X,
    dropout_prob=0.3,
    options=RANDOM,
)
like("gaussian_noise", lambda x: x + torch.randn_like(x), X, stddev=1.0, options=RANDOM)
like(
    "concrete_dropout",
    lambda x, a: x * (1 - ((a + torch.rand_like(x).logit()) * 10).sigmoid()),
    X,
    fixed(),
    options=RANDOM,
)
case(
    "uniform_random",
    lambda x: ops.uniform_random(shape=x.shape),
    torch.rand_like,
    X,
    **RANDOM,
    **FORWARD,
)
case(
    "gaussian_random",
    lambda x: ops.gaussian_random(shape=x.shape),
    torch.randn_like,
    X,
    **RANDOM,
    **FORWARD,
)

# Recurrent.
for name, kind in {"lstm": "LSTM", "gru": "GRU", "simple_rnn": "RNN"}.items():
    own, module = getattr(layers, name), getattr(torch.nn, kind)(32, 64, batch_first=True)
    ours, theirs = _first(partial(own, hidden_size=64)), _first(module.requires_grad_(False))
    case(name, ours, theirs, real(8, 20, 32, grows=1), **RANDOM)
