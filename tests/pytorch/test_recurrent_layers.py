"""Our own recurrent layers beside PyTorch's: outputs, states and every gradient."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import graphdrop as gd
from graphdrop import layers, ops

KINDS = {"lstm": nn.LSTM, "gru": nn.GRU, "simple_rnn": nn.RNN}
LENGTHS = [7, 1, 4]


def ours(program, kind, module, x, **options):
    """The results, then the gradients of a loss on them; and the masks, in the layer's order."""
    fed = gd.data("x", [None, None, 3], "float64")
    y, state = getattr(layers, kind)(fed, 5, name="rnn", **options)
    program.state.update(
        {f"rnn.{key}": value.numpy() for key, value in module.state_dict().items()}
    )
    masks = [
        layers.dropout_mask(op.outputs[0]) for op in program.ops if op.definition is ops.dropout
    ]
    results = [y, *state] if kind == "lstm" else [y, state]
    weights = program.fetches([f"rnn.{key}" for key in module.state_dict()])
    results += gd.gradients([layers.sin(each) for each in results], [fed, *weights])
    found = gd.Executor().run(program, {"x": x.detach().numpy()}, results + masks)
    return found[: len(results)], [torch.as_tensor(mask) for mask in found[len(results) :]]


def assert_agree(found, results, x, module):
    slopes = torch.autograd.grad(sum(y.sin().sum() for y in results), [x, *module.parameters()])
    for actual, expected in zip(found, [*results, *slopes], strict=True):
        np.testing.assert_allclose(actual, expected.detach(), rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("kind", KINDS)
def test_without_dropout_they_are_pytorchs(program, kind):
    options = {"num_layers": 2, "bidirectional": True}
    module = KINDS[kind](3, 5, batch_first=True, dtype=torch.float64, **options)
    x = torch.randn(3, 7, 3, dtype=torch.float64, requires_grad=True)
    found, _ = ours(program, kind, module, x, sequence_length=LENGTHS, **options)
    packed, state = module(pack_padded_sequence(x, LENGTHS, True, enforce_sorted=False))
    y, _ = pad_packed_sequence(packed, batch_first=True)
    assert_agree(found, [y, *state] if kind == "lstm" else [y, state], x, module)


def test_with_dropout_an_lstm_is_a_loop_by_hand_on_the_same_masks(program):
    module = nn.LSTM(3, 5, 2, dtype=torch.float64)
    x = torch.randn(3, 7, 3, dtype=torch.float64, requires_grad=True)
    names = ("dropout_prob", "input_dropout", "recurrent_dropout", "weight_dropout", "zoneout")
    found, masks = ours(program, "lstm", module, x, num_layers=2, **dict.fromkeys(names, 0.25))
    y, lasts, drawn = x, [], iter(masks)
    for level, (w_ih, w_hh, b_ih, b_hh) in enumerate(module.all_weights):
        y = y * next(drawn) / 0.75 if level else y
        y, w_hh = y * next(drawn) / 0.75, w_hh * next(drawn) / 0.75
        kept, new_h, new_c = next(drawn), next(drawn), next(drawn)
        h, c, outputs = x.new_zeros(3, 5), x.new_zeros(3, 5), []
        for t in range(7):
            stepped = torch.lstm_cell(y[:, t], (h * kept / 0.75, c), w_ih, w_hh, b_ih, b_hh)
            h, c = stepped[0].where(new_h[:, t], h), stepped[1].where(new_c[:, t], c)
            outputs.append(h)
        y = torch.stack(outputs, 1)
        lasts.append(torch.stack([h, c]))
    assert_agree(found, [y, *torch.stack(lasts, 1)], x, module)
