"""Each reader beside PyTorch, at another batch size. A group is one module, as traces are slow."""

import math

import numpy as np
import pytest
import torch
from comparing import Function, assert_same_function
from torch.nn import functional as f

import graphdrop as gd


def arithmetic(x):
    whole, positive, flipped = (x * 4).long(), x.abs() + 0.5, x.flip(1)
    return [
        *(torch.add(x, flipped, alpha=3), 2 - x, whole / 3, whole * 0.5, 2**x, positive**flipped),
        *(whole // 3, whole.div(3, rounding_mode="trunc"), x.div(0.3, rounding_mode="trunc")),
        *(whole % 3, x.fmod(0.7), (whole / 2).round(), x.round(decimals=1), x.trunc(), x.ceil()),
        *(x.clamp(-0.5, 0.5), x.clamp(min=flipped), x.maximum(flipped), x.fmin(x.log())),
        *(x.atan2(flipped), x.hypot(flipped), x.copysign(flipped), positive.rsqrt(), x.erfc()),
        *(positive.log2(), positive.log10(), x.exp2(), x.expm1(), x.lerp(flipped, 0.3), x.sinh()),
        *((x > 0) & ~(whole == 2) ^ (x <= flipped), (x > 0) + (x > 1), x.log().isnan()),
        *(torch.where(x > 0, whole, x), (x / whole).nan_to_num(0, 1, 2).detach(), x.double().sin()),
        x * x[0, 0, 0].item() / math.sqrt(4),
    ]


def activations(x):
    plain = f.relu6, f.elu, f.selu, f.gelu, f.silu, f.mish, f.hardswish, f.hardsigmoid, f.hardtanh
    return [
        *(function(x * 4) for function in (*plain, f.logsigmoid, f.softsign, f.leaky_relu, f.glu)),
        *(f.gelu(x, approximate="tanh"), f.celu(x, 0.5), f.softplus(x, 2, 1), f.softshrink(x)),
        *(f.prelu(x, x[0, :, 0]), x.softmax(1), x.log_softmax(-1), x.logsumexp(1)),
    ]


def reductions(x):
    whole = (x * 2).long()
    return [
        *(x.sum(), x.mean((0, 2), True), x.amax(1), x.min(), (x > 0).sum(1), (x > 0).all(2)),
        *(x.prod(1), x.cumsum(0), x.cumprod(2), x.argmax(), x.argmin(1, True), whole.any(1)),
        *(x.relu().max(1), x.min(2, True), x.topk(2, 1), x.sort(0), x.median(2), x.kthvalue(2, 1)),
        *(x.var(0), x.std((1, 2), correction=0), torch.var_mean(x, 1), x.norm(1, 2), x.norm()),
        *(x.norm(math.inf, 1), f.normalize(x), torch.cdist(x, x + 1, 1)),
        torch.searchsorted(torch.arange(-2.0, 3), whole.float(), right=True),
    ]


def shapes(x):
    written = x.clone()
    written[:, 1:3, ::2] *= 2
    written[:, 0].copy_(x[:, -1]).neg_()
    written.transpose(1, 2)[:, -1] = 5
    return [
        *(written, x.flatten(0, 1), x[:, None].expand(-1, 2, -1, -1), x.mT, x[1:], x[-1], x[:-1]),
        *(x.chunk(3, 2), x.unbind(1), torch.stack([x, x], 1), x.repeat(2, 1, 2), x.roll(1, 2)),
        *(x.repeat_interleave(2, 1), x.unfold(2, 3, 2), x.diagonal(1, 1, 2), x.triu(1)),
        *(
            f.pad(x, (1, -2, 1, 0), value=3),
            *(f.pad(x, (2, 1), m) for m in ("reflect", "circular")),
        ),
        *(torch.arange(x.shape[0]) + x.shape[0], torch.arange(0, 1, 0.3), torch.linspace(0, 1, 4)),
        *(torch.eye(3), x.new_full((x.shape[0] * 2, 1), 3), f.pixel_shuffle(x[..., None], 2)),
    ]


def indices(x):
    picks, rows, pair = x.argsort(2)[..., :2], torch.arange(x.shape[0]), torch.tensor([2, -1])
    put, grid, table = x.clone(), x.view(-1, 4, 2, 3), x[0]
    put[rows, picks[:, 0, 0] % 4] = x[:, 0]
    put[x > 1] = 0
    return [
        *(put, x[:, pair], x[rows, picks[:, 0, 0] % 4], x[:, pair, pair], grid[:, pair, :, pair]),
        *(
            x.gather(2, picks),
            x.scatter(2, picks, x[..., 3:5]),
            x.scatter_add(2, picks // 3, x[..., :2]),
        ),
        *(
            x.scatter_reduce(2, picks // 3, x[..., 2:4], how, include_self=False)
            for how in ("amax", "mean")
        ),
        *(x.index_add(1, pair % 3, x[:, :2]), x.index_select(2, pair.abs()), f.one_hot(picks, 6)),
        *(x.masked_scatter(x > 0, x.flip(2)), f.embedding(picks % 4, table, padding_idx=1)),
        *(f.embedding_bag(picks[:, 0] % 4, table, mode=m, padding_idx=1) for m in ("mean", "max")),
    ]


def networks(x):
    weight, vector, heads = x[0], x[1, 0], x.view(-1, 4, 2, 3)
    labels, attend = x.argmax(1), f.scaled_dot_product_attention
    return [
        *(f.linear(x, weight), x @ vector, torch.addmm(vector, weight.T, weight, beta=2, alpha=3)),
        *(torch.einsum("bij,bkj->bik", x, x), f.bilinear(x, x, (weight.T @ weight)[None])),
        *(f.layer_norm(x, (6,), None, vector), f.rms_norm(x, (4, 6)), f.group_norm(x, 2)),
        *(f.instance_norm(x, weight=weight[:, 0]), f.batch_norm(x, None, None, training=True)),
        *(attend(x, x, x, is_causal=True), attend(x, x, x, x[..., :4] > 0.5, scale=0.3)),
        attend(heads, heads[:, :2], heads[:, 2:], x[:, None, :2, :2], enable_gqa=True),
        f.cross_entropy(x, labels, ignore_index=1, label_smoothing=0.1),
        *(f.binary_cross_entropy_with_logits(x, x.sigmoid()), f.smooth_l1_loss(x, x.flip(1))),
    ]


def images(x):
    image, weight = x[:, :, :5, None] * x[:, :, None], x[0].reshape(4, 1, 2, 3)
    return [
        *(
            f.conv2d(image, weight, None, (2, 1), 1, 2, 4),
            f.conv1d(x, x[:2, :, :2], padding="same"),
        ),
        f.conv_transpose2d(image, weight, x[0, 0, :2], 2, 1, 1, 2),
        *(
            f.max_pool2d(image, 3, 2, 1, ceil_mode=True),
            f.max_pool2d(image, 2, return_indices=True),
        ),
        *(f.avg_pool2d(image, 3, 2, 1, True), f.avg_pool2d(image, 99, ceil_mode=True)),
        *(f.adaptive_avg_pool2d(image, size) for size in (1, (5, 3), (3, 4))),
        *(f.adaptive_max_pool1d(x, 4), f.max_pool1d(x[0], 2), f.unfold(image, 2)),
        *(f.interpolate(image, scale_factor=1.5, mode=m) for m in ("nearest", "nearest-exact")),
        f.interpolate(image, (7, 4), mode="bicubic", align_corners=True),
        f.interpolate(image, (2, 3), mode="bilinear", antialias=True),
    ]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    "group", [arithmetic, activations, reductions, shapes, indices, networks, images]
)
def test_values_and_gradients(group):
    module = Function(lambda _, x: group(x))
    program = gd.torch.load(
        module, torch.randn(3, 4, 6), dynamic_shapes=[{0: torch.export.Dim.AUTO}]
    )
    assert_same_function(program, module, (torch.randn(5, 4, 6),))


def edges(x):
    small = x.nan_to_num(0).mul(60).long()
    return [
        *(x.atan2(x.flip(1)), (x * 1e25).hypot(x * 1e25) / 1e25, (x * 3).erfc().log()),
        *(f.max_pool1d(x, 2, return_indices=True)[1], x.any(dim=()), x.all(dim=())),
        *(small.to(torch.uint8) * 3, small.to(torch.int8) - 100, (small * 999).short()),
    ]


def test_signed_zeros_nan_tails_and_overflow():
    program = gd.torch.load(Function(lambda _, x: edges(x)), torch.rand(2, 4) / 4)
    x = torch.tensor([[-0.0, 0.0, -0.0, -1.0], [2.5, math.nan, 1.5, -2.0]])
    actual = gd.Executor().run(program, {program.inputs[0]: x})
    for value, expected in zip(actual, edges(x), strict=True):
        np.testing.assert_allclose(value, expected, rtol=1e-5)
