"""Keeps PyTorch's recurrent layers whole in a trace, which would unroll them for a fixed length.

A packed sequence has as many rows as its lengths add up to, so it never enters the graph. A
stand-in takes its place, and the layers work on the padded tensor and the lengths behind that.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from graphdrop.torch.operators.whole import checked, packed_rows, recurrent_layer

_CELLS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


class Recurrences(TorchFunctionMode):  # type: ignore[misc]
    """It changes the module's recurrent layers, so the module must be borrowed."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        # By the stand-ins for a packed sequence's `data` and `batch_sizes`.
        self._padded, self._lengths = WeakTensorKeyDictionary(), WeakTensorKeyDictionary()
        for part in module.modules():
            if isinstance(part, torch.nn.RNNBase):  # It would fix the batch's size.
                part.check_forward_args = lambda *_: None

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch._pack_padded_sequence:
            x, lengths, is_batch_first = args
            self._lengths[sizes := lengths.new_empty(0)] = lengths
            return self._packed(_batch_first(x, is_batch_first)), sizes
        if function is torch.Tensor.__getitem__ and args[0] in self._lengths:
            return self._lengths[args[0]].shape[0]  # `batch_sizes[0]`
        if function is torch._pad_packed_sequence and args[0] in self._padded:
            return self._unpacked(*args)
        if function in _CELLS and args[0] in self._padded:
            data, sizes, *rest = args
            y, *states = _layers(function, self._padded[data], self._lengths[sizes], *rest)
            return self._packed(y), *states
        if function in _CELLS and isinstance(args[3], bool):
            x, *rest, is_batch_first = args
            y, *states = _layers(function, _batch_first(x, is_batch_first), None, *rest)
            return _batch_first(y, is_batch_first), *states
        return function(*args, **kwargs or {})

    def _packed(self, x: Any) -> Any:
        self._padded[data := packed_rows(x)] = x
        return data

    def _unpacked(self, data: Any, sizes: Any, is_batch_first: bool, fill: Any, total: Any) -> Any:
        """Without a `total_length`, `total` is the length of our `sizes`, which is 0."""
        x, lengths = self._padded[data], self._lengths[sizes]
        steps = torch.arange(x.shape[1])
        if isinstance(total, int) and total == 0:
            what = "the padding of the longest row (give pad_packed_sequence a total_length)"
            steps = steps + checked(x.shape[1] - lengths.max(), 0, 0, what)
        y = torch.where((steps < lengths[:, None])[..., None], x, fill)
        if not (isinstance(total, int) and total == 0):
            y = torch.constant_pad_nd(y, (0, 0, 0, total - x.shape[1]), fill)
        return _batch_first(y, is_batch_first), lengths


def _batch_first(x: Any, is_batch_first: bool) -> Any:
    return x if is_batch_first else x.transpose(0, 1)


def _one_layer(cell: Any, x: Any, lengths: Any, states: Any, weights: Any, reverse: bool) -> Any:
    if states[0].shape[1] == states[-1].shape[1]:
        return recurrent_layer(x, states, weights, lengths, cell.__name__, reverse)
    if lengths is not None:
        raise ValueError("an LSTM with projections cannot take a packed sequence")
    # PyTorch unrolls it. Given a whole stack, it would lose the dropout between the layers.
    x, states = x.flip(1) if reverse else x, [state[None] for state in states]
    y, *lasts = cell(x, states, weights, len(weights) > 3, 1, 0.0, False, False, True)
    return y.flip(1) if reverse else y, *(last[0] for last in lasts)


def _layers(cell: Any, x: Any, lengths: Any, firsts: Any, weights: Any, *settings: Any) -> Any:
    """The outputs and the last states of a stack, with its dropout between the layers."""
    _, depth, rate, is_training, is_bidirectional = settings
    firsts = [firsts] if torch.is_tensor(firsts) else firsts
    directions = (False, True)[: 1 + is_bidirectional]
    for first in firsts:
        torch._check(first.shape[0] == depth * len(directions))
    count, lasts = len(weights) // (depth * len(directions)), list[Any]()
    for level in range(depth):
        x, outputs = torch.dropout(x, rate, is_training) if level else x, []
        for reverse in directions:
            states, own = [s[len(lasts)] for s in firsts], weights[len(lasts) * count :][:count]
            y, *last = _one_layer(cell, x, lengths, states, own, reverse)
            outputs.append(y)
            lasts.append(last)
        x = torch.cat(outputs, dim=2)
    return x, *map(torch.stack, zip(*lasts, strict=True))
