"""Compares a program's test clone with the module in eval mode."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from graphdrop.ir.program import Program
from graphdrop.ir.scope import program_guard
from graphdrop.ir.types import Array
from graphdrop.ir.variable import Variable
from graphdrop.layers.declarations import constant
from graphdrop.runtime.executor import Executor
from graphdrop.testing.closeness import assert_close
from graphdrop.testing.outputs import tolerance_of
from graphdrop.torch.borrowing import borrowed
from graphdrop.torch.example import Example, tensors_in
from graphdrop.torch.tensors import array_of
from graphdrop.torch.tracing import described
from graphdrop.torch.translating import Translation
from graphdrop.transforms.autodiff import gradients

# Rounding grows with depth, while an op that is read wrongly is off by far more.
LEAST_TOLERANCE = 1e-3

_DROPOUTS = {
    *(functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d),
    *(functional.alpha_dropout, functional.feature_alpha_dropout),
}


class _WithoutDropout(TorchFunctionMode):  # type: ignore[misc]
    """Also switches off what drops in eval mode, as `F.dropout(x, p)` does.

    Under any mode nn.Transformer leaves its fast path, which gives other values at the padding.
    """

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return args[0] if function in _DROPOUTS else function(*args, **kwargs or {})


class Reference:
    """What the module gives for an example, in eval mode."""

    def __init__(self, example: Example) -> None:
        self.example = example
        self.feed = {each.name: array_of(each.tensor) for each in example.inputs}
        with borrowed(example.module, is_training=False):
            draws = torch.get_rng_state()
            results = self._run()
            self.is_random = not torch.equal(draws, torch.get_rng_state())
            self.outputs = [array_of(y) for y in results]
            self.own_backwards = _own_backwards(results)
            self.weights, self.gradients = (
                self._gradients(results) if self.own_backwards else ({}, {})
            )

    def complaint(self, translation: Translation) -> str | None:
        """How the program differs, if it does."""
        program = translation.program.clone(for_test=True)
        outputs = program.outputs
        if len(outputs) != len(self.outputs):
            return (
                f"it gives {len(outputs)} tensors in training and {len(self.outputs)} in eval mode"
            )
        if found := self._difference(program, outputs, self.outputs, "the output"):
            hint = "\n  in eval mode the module draws random numbers, which a test clone does not"
            return found + self._parting(program, translation) + hint * self.is_random
        if not (names := [name for name in self.gradients if name in program.variables]):
            return None
        with program_guard(program):
            weights = [
                constant(w.reshape(self._shape(program, i))) for i, w in self.weights.items()
            ]
            slopes = gradients([outputs[i] for i in self.weights], program.fetches(names), weights)
        expected = [self.gradients[name] for name in names]
        found = self._difference(program, slopes, expected, "the gradient", names)
        return found and (
            f"{found}\n  torch.export leaves out the backward of {', '.join(self.own_backwards)}; "
            "write it with detach(), as in x + (x.round() - x).detach()"
        )

    def _shape(self, program: Program, position: int) -> tuple[int, ...]:
        return tuple(Executor(jit=False).run(program, self.feed)[position].shape)

    def _run(self) -> list[Any]:
        try:
            with _WithoutDropout():
                return list(self.example.call(self.example.tensors()).values())
        except Exception as error:
            name = type(self.example.module).__name__
            raise ValueError(f"{name} fails on the example, in eval mode: {error!r}") from error

    def _gradients(self, results: Sequence[Any]) -> tuple[dict[int, Array], dict[str, Array]]:
        """Random weights for the outputs, and the gradients of the weighted sum."""
        weights = {i: torch.randn_like(y) for i, y in enumerate(results) if y.requires_grad}
        named = {n: p for n, p in self.example.module.named_parameters() if p.requires_grad}
        targets = [results[i] for i in weights]
        sources, seeds = list(named.values()), list(weights.values())
        found = torch.autograd.grad(targets, sources, seeds, materialize_grads=True)
        slopes = dict(zip(named, found, strict=True))
        return {i: array_of(w) for i, w in weights.items()}, {n: array_of(slopes[n]) for n in named}

    def _difference(
        self,
        program: Program,
        values: Sequence[Variable],
        expected: Sequence[Array],
        kind: str,
        names: Sequence[str] = (),
    ) -> str | None:
        actual = Executor(jit=False).run(program, self.feed, values)
        labels = [f"{kind} {name!r}" for name in names or [y.name for y in values]]
        # With one row, a `squeeze()` takes the batch's axis too.
        expected = [
            e.reshape(a.shape) if np.squeeze(e).shape == np.squeeze(a).shape else e
            for e, a in zip(expected, actual, strict=True)
        ]
        tolerance = max(tolerance_of(program, values), LEAST_TOLERANCE)
        # Gradients are sized as a whole, since some are only rounding noise.
        apart = 0 if names else len(values)
        try:
            assert_close(labels, [{}], [expected], [actual], tolerance, None, None, apart)
        except AssertionError as error:
            return str(error)
        return None

    def _parting(self, program: Program, translation: Translation) -> str:
        """The first submodule to finish whose result is none of the values that leave it."""
        results = {
            path: program.fetches([name for name in names if name in program.variables])
            for path, names in translation.results.items()
        }
        wanted = [value for values in results.values() for value in values]
        arrays = dict(zip(wanted, Executor(jit=False).run(program, self.feed, wanted), strict=True))
        tolerance, agreed = max(tolerance_of(program, wanted), LEAST_TOLERANCE), ""
        for path, expected in self._submodule_results():
            alike = [y for y in results.get(path, ()) if arrays[y].shape == expected.shape]
            allowance = tolerance * np.abs(expected[np.isfinite(expected)]).max(initial=0)
            if any(np.allclose(arrays[y], expected, 0, allowance, equal_nan=True) for y in alike):
                agreed = f"\n  they last agree at {described(path, alike[-1].location)}"
            elif alike:
                return f"{agreed}\n  they have parted by {described(path, alike[-1].location)}"
        return f"{agreed}\n  they part in {described('', program.outputs[0].location)}"

    def _submodule_results(self) -> Iterator[tuple[str, Array]]:
        found = []

        def keep(path: str, module: Any, args: Any, result: Any) -> None:
            found.extend([(path, array_of(y).copy()) for _, y in tensors_in(result)][:1])

        with borrowed(self.example.module, is_training=False):
            for path, part in self.example.module.named_modules():
                part.register_forward_hook(partial(keep, path))
            self._run()
        return iter(found)


def _own_backwards(results: Sequence[Any]) -> list[str]:
    """The names of the `autograd.Function`s behind `results`."""
    seen, pending = set(), [y.grad_fn for y in results]
    while pending:
        if (step := pending.pop()) is not None and step not in seen:
            seen.add(step)
            pending += [earlier for earlier, _ in step.next_functions]
    own = (step for step in seen if isinstance(step, torch.autograd.function.BackwardCFunction))
    return sorted({step.name().removesuffix("Backward") for step in own})
