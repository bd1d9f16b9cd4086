"""Each way in which a module may be random in training."""

import numpy as np
import pytest
import torch
from comparing import EXECUTOR, Function, assert_close, assert_same_masks, dropouts_of
from support import op_types
from torch import nn
from torch.distributions import Bernoulli
from torch.nn import functional

import graphdrop as gd

SHAPE = (4, 3, 2, 2)


def per_row(x):
    return (x.shape[0], 1, 1, 1)


def in_training(function, otherwise=lambda x: x):
    return Function(lambda self, x: function(x) if self.training else otherwise(x))


# With the axes along which the mask varies. All have the rate 0.25.
KINDS = {
    "in-place": (nn.Sequential(Function(lambda _, x: x + 0), nn.Dropout(0.25, True)), None),
    "channels": (nn.Dropout2d(0.25), (0, 1)),
    "alpha": (nn.AlphaDropout(0.25), None),
    "alpha-channels": (nn.FeatureAlphaDropout(0.25), (0, 1)),
    "timm": (in_training(lambda x: x * x.new_empty(per_row(x)).bernoulli_(0.75).div_(0.75)), (0,)),
    "floor": (in_training(lambda x: x.div(0.75) * (0.75 + torch.rand(per_row(x))).floor_()), (0,)),
    "compared": (in_training(lambda x: x * (torch.rand_like(x) > 0.25).float() / 0.75), None),
    "filled": (in_training(lambda x: x.masked_fill(torch.rand_like(x) < 0.25, 0) / 0.75), None),
    "sampled": (in_training(lambda x: x * Bernoulli(0.75).sample(x.shape) / 0.75), None),
    "scaled-in-eval": (
        in_training(lambda x: x * torch.bernoulli(torch.full_like(x, 0.75)), lambda x: x * 0.75),
        None,
    ),
    "never-scaled": (in_training(lambda x: torch.where(torch.rand_like(x) < 0.25, 7, x)), None),
}


@pytest.mark.parametrize(("module", "axis"), KINDS.values(), ids=KINDS)
def test_it_arrives_as_one_dropout_that_gives_pytorchs_values(module, axis):
    program = gd.torch.load(module.eval(), (torch.ones(1, *SHAPE[1:]),))
    program.seed = 0
    (op,) = [op for op in program.ops if op.is_random]
    assert (op, op.attrs["dropout_prob"], op.attrs["axis"]) == (*dropouts_of(program), 0.25, axis)
    x = torch.full((4000, *SHAPE[1:]), 2.0)
    feed = {program.inputs[0].name: x}
    (values, counts), (their_values, their_counts) = (
        np.unique(y, return_counts=True)
        for y in (EXECUTOR.run(program, feed)[0], module.train()(x).numpy())
    )
    np.testing.assert_allclose(values, their_values, 1e-6)
    np.testing.assert_allclose(counts / x.numel(), their_counts / x.numel(), atol=0.04)
    model = gd.optimize_for_inference(program)
    assert_close(EXECUTOR.run(model, feed)[0], module.eval()(x))
    assert not any(op.is_random for op in model.ops)


def test_a_mask_that_seldom_drops_is_off_in_test_mode():
    """Left on, it would nearly always agree with eval mode on the example."""
    module = in_training(lambda x: torch.where(torch.rand(per_row(x)) < 1e-3, 7, x))
    program = gd.torch.load(module.eval(), (torch.ones(1, *SHAPE[1:]),))
    assert [op.attrs["dropout_prob"] for op in dropouts_of(program)] == pytest.approx([1e-3])
    assert not any(op.is_random for op in program.clone(for_test=True).ops)


def test_a_mask_that_eval_mode_scales_for_beside_one_that_it_does_not():
    module = nn.Sequential(KINDS["scaled-in-eval"][0], KINDS["never-scaled"][0]).eval()
    program = gd.torch.load(module, (x := torch.ones(SHAPE),))
    assert len(dropouts_of(program)) == 2
    assert_close(EXECUTOR.run(program.clone(for_test=True), {"input": x})[0], x * 0.75)


def test_a_draw_that_test_mode_cannot_switch_off_is_refused_even_if_it_does_not_show():
    module = in_training(lambda x: x + 1e-6 * torch.rand_like(x))
    with pytest.raises(ValueError, match=r"still draws random numbers, at .*\.py:\d+"):
        gd.torch.load(module.eval(), (torch.ones(SHAPE),))


def test_stochastic_depth_leaves_nothing_behind():
    module = Function(lambda self, x: x + self.drop(x.tanh()), drop=KINDS["floor"][0])
    program = gd.torch.load(module.eval(), (torch.ones(SHAPE),))
    assert op_types(program) == ["tanh", "dropout", "add"]


def test_a_dropout_that_is_on_in_eval_mode_is_one_like_any_other():
    program = gd.torch.load(Function(lambda _, x: functional.dropout(x, 0.3)), torch.ones(SHAPE))
    assert [op.attrs["dropout_prob"] for op in dropouts_of(program)] == [0.3]


def test_two_calls_on_one_tensor_draw_two_masks():
    module = Function(lambda self, x: self.drop(x) - self.drop(x), drop=nn.Dropout())
    (y,) = EXECUTOR.run(gd.torch.load(module, torch.ones(1, 99)), {"x_0": torch.ones(1, 99)})
    assert set(y.ravel()) == {-2, 0, 2}


@pytest.mark.parametrize("need_weights", [False, True])
def test_dropout_inside_attention(need_weights):
    attention = nn.MultiheadAttention(4, 2, dropout=0.3, batch_first=True)
    module = Function(lambda self, x: self.part(x, x, x, need_weights=need_weights), part=attention)
    assert_same_masks(gd.torch.load(module, torch.ones(1, 3, 4)), module, (torch.ones(5, 3, 4),))


def test_noise_that_is_added_in_training_has_a_test_mode():
    program = gd.torch.load(in_training(lambda x: x + 0.5 * torch.randn_like(x)), torch.ones(1, 4))
    sampled = gd.mc_predict(EXECUTOR, program, {"x_0": torch.ones(50, 4)}, "output", 100)
    np.testing.assert_allclose([sampled.samples.mean(), sampled.samples.std()], [1, 0.5], atol=0.02)


def test_a_module_that_draws_in_eval_mode_is_refused():
    with pytest.raises(ValueError, match="in eval mode the module draws random numbers"):
        gd.torch.load(Function(lambda _, x: x + torch.randn_like(x)), torch.ones(2, 4))


class Stack(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step = step
        self.layers = nn.ModuleList(Function(lambda _, x, k=k: x + k) for k in (1, 2))

    def forward(self, x):
        for layer in self.layers:
            if not (self.training and torch.rand([]) < 0.25):
                x = self.step(layer, x)
        return x


def test_layer_drop_skips_each_layer_with_its_chance():
    program = gd.torch.load(Stack(lambda layer, x: layer(x)), torch.zeros(1, 1))
    program.seed = 0
    samples = gd.mc_predict(EXECUTOR, program, {"x": torch.zeros(1, 1)}, "output", 4000).samples
    shares = np.bincount(samples.ravel().astype(int)) / 4000
    np.testing.assert_allclose(shares, np.array([1, 3, 3, 9]) / 16, atol=0.03)
    assert "where" not in op_types(gd.optimize_for_inference(program))


def test_a_random_branch_around_more_than_a_layer_is_refused():
    with pytest.raises(ValueError, match="not just to skip a layer"):
        gd.torch.load(Stack(lambda layer, x: x + layer(x)), torch.ones(1, 1))
