"""nn.LSTM, nn.GRU and nn.RNN."""

import pytest
import torch
from comparing import EXECUTOR, Function, assert_same_function, assert_same_masks
from support import op_types
from torch import nn
from torch.export import Dim
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import graphdrop as gd


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (lambda: nn.LSTM(3, 4, 2, dropout=0.2), "lstm"),
        (lambda: nn.GRU(3, 4, 2, dropout=0.2, bidirectional=True), "gru"),
        (lambda: nn.RNN(3, 4, 2, "relu", bias=False, dropout=0.2), "simple_rnn"),
    ],
)
def test_steps_and_batch_are_run_time_sizes(make, kind):
    module, shapes = make().eval(), [{0: Dim.AUTO, 1: Dim.AUTO}]
    program = gd.torch.load(module, torch.randn(4, 1, 3), dynamic_shapes=shapes)
    assert op_types(program).count(kind) == 2 * (1 + module.bidirectional)
    assert_same_function(program.clone(for_test=True), module, (torch.randn(7, 5, 3),))
    assert_same_masks(program, module, (torch.randn(7, 5, 3),))


def test_first_states_are_inputs():
    def inputs(rows):
        return torch.randn(rows, 5, 3), (torch.randn(1, rows, 4), torch.randn(1, rows, 4))

    module, rows = nn.LSTM(3, 4, batch_first=True), Dim("rows")
    shapes = {"input": {0: rows}, "hx": ({1: rows}, {1: rows})}
    assert_same_function(gd.torch.load(module, inputs(1), None, shapes), module, inputs(3))


def test_the_layers_of_a_first_state_are_no_run_time_size():
    module = nn.GRU(3, 4, 2)
    program = gd.torch.load(module, (torch.randn(5, 3, 3), torch.randn(2, 3, 4)))
    assert program.var("hx").shape == (2, 3, 4)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_an_lstm_with_projections_is_unrolled_with_its_dropout():
    module = nn.LSTM(3, 4, 2, batch_first=True, dropout=0.2, bidirectional=True, proj_size=2).eval()
    program = gd.torch.load(module, torch.randn(1, 2, 3))
    assert_same_function(program.clone(for_test=True), module, (torch.randn(3, 2, 3),))
    assert_same_masks(program, module, (torch.randn(3, 2, 3),))


def packing(**unpacking):
    def function(self, x, lengths):
        packed, last = self.gru(pack_padded_sequence(x, lengths, True, enforce_sorted=False))
        return pad_packed_sequence(packed, True, **unpacking), last

    return Function(function, gru=nn.GRU(3, 4, bidirectional=True))


def test_packed_sequences_become_lengths():
    module = packing(padding_value=-1.0, total_length=6)
    program = gd.torch.load(module, (torch.randn(1, 5, 3), torch.tensor([5])))
    assert_same_function(program, module, (torch.randn(4, 5, 3), torch.tensor([2, 4, 1, 4])))


def test_without_a_total_length_some_row_must_be_full():
    program = gd.torch.load(module := packing(), (torch.randn(1, 5, 3), torch.tensor([5])))
    assert_same_function(program, module, (torch.randn(2, 5, 3), torch.tensor([2, 5])))
    with pytest.raises(ValueError, match="total_length"):
        EXECUTOR.run(program, {"x_0": torch.randn(2, 5, 3), "x_1": [2, 4]})


def test_the_rows_of_a_packed_sequence_are_refused():
    module = Function(lambda _, x, lengths: pack_padded_sequence(x, lengths).data.mean(0))
    with pytest.raises(ValueError, match="unpack it first"):
        gd.torch.load(module, (torch.randn(5, 2, 3), torch.tensor([5, 5])))
