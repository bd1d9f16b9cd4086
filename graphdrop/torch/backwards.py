"""Refuses a module that trains by other gradients than those of what it computes.

A trace has only the `forward` of an `autograd.Function`, and no hook on a gradient. So a module
that has either is differentiated in training with them and without, under the same masks.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch.autograd.function import Function, FunctionCtx
from torch.autograd.graph import allow_mutation_on_saved_tensors
from torch.utils.hooks import BackwardHook

from graphdrop.torch.borrowing import borrowed
from graphdrop.torch.branches import Branches
from graphdrop.torch.example import Example

ADVICE = "write it with detach(), as in x + (x.round() - x).detach()"
_TOLERANCE = 1e-3


@contextmanager
def without_custom_gradients(lost: set[str]) -> Iterator[None]:
    """Leaves out what would change a gradient, and notes it in `lost`."""

    def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
        lost.add(f"the backward of {function.__name__}")
        context: Any = FunctionCtx()
        context.needs_input_grad = tuple(getattr(x, "requires_grad", False) for x in args)
        takes_context = function.setup_context is Function.setup_context
        return function.forward(*[context] * takes_context, *args, **kwargs)

    def unhooked(_: Any, values: Any) -> Any:
        lost.add("a hook on a gradient")
        return values

    with (
        mock.patch.object(Function, "apply", classmethod(apply)),
        mock.patch.object(torch.Tensor, "register_hook", lambda x, _: unhooked(x, mock.Mock())),
        mock.patch.multiple(BackwardHook, setup_input_hook=unhooked, setup_output_hook=unhooked),
    ):
        yield


def check_backwards(example: Example, lost: set[str]) -> None:
    with without_custom_gradients(lost):
        traced = _gradients(example)
    own = _gradients(example)
    # They are sized as a whole, since some are nothing but rounding noise.
    size = max((float(g.nan_to_num(0, 0, 0).abs().max()) for g in own.values()), default=0)
    for name, gradient in own.items():
        tolerance = max(_TOLERANCE, 10 * torch.finfo(gradient.dtype).eps)
        if not torch.allclose(traced[name], gradient, 0, tolerance * size, equal_nan=True):
            raise ValueError(
                f"cannot read {type(example.module).__name__}: the gradient of {name!r} would "
                f"change, since a graph loses {' and '.join(sorted(lost))}; {ADVICE}"
            )


def _gradients(example: Example) -> dict[str, Any]:
    """Of the outputs' sum in training, with a random weight for each element."""
    with borrowed(module := example.module, is_training=True), allow_mutation_on_saved_tensors():
        torch.default_generator.manual_seed(0)
        with Branches(module, choose=lambda rate, x, y: y):
            results = [y for y in example.call(example.tensors()).values() if y.requires_grad]
        weights = {key: w for key, w in module.named_parameters() if w.requires_grad and w.numel()}
        if not weights:
            return {}
        total = sum((y * torch.randn(y.shape)).sum() for y in results)
        total += sum(0 * w.sum() for w in weights.values())  # Each then has a gradient.
        return dict(zip(weights, torch.autograd.grad(total, list(weights.values())), strict=True))
