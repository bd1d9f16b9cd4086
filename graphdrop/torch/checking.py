"""Compares a program's test clone with the module in eval mode."""

from __future__ import annotations

from collections.abc import Sequence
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
from graphdrop.testing.closeness import Tolerance, assert_close
from graphdrop.testing.outputs import tolerance_of
from graphdrop.torch.aliases import GET_DATA, SET_DATA, is_activation, is_write
from graphdrop.torch.backwards import ADVICE
from graphdrop.torch.borrowing import borrowed
from graphdrop.torch.example import Example, tensors_in
from graphdrop.torch.tensors import array_of
from graphdrop.torch.tracing import Trace, described
from graphdrop.torch.translating import Translation
from graphdrop.transforms.autodiff import gradients

# Rounding grows with depth, while an op that is read wrongly is off by far more.
LEAST_TOLERANCE = 1e-3

_DROPOUTS = {
    *(functional.dropout, functional.dropout1d, functional.dropout2d, functional.dropout3d),
    *(functional.alpha_dropout, functional.feature_alpha_dropout),
    *(torch.dropout, torch.feature_dropout, torch.alpha_dropout, torch.feature_alpha_dropout),
}


class _Evaluation(TorchFunctionMode):  # type: ignore[misc]
    """Switches off what drops in eval mode, as `F.dropout(x, p)` does, and watches for writes.

    Under any mode nn.Transformer leaves its fast path, which gives other values at the padding.
    """

    # An activation may have been changed behind autograd's back, as by `x.data.clamp_(0, 1)`.
    has_unseen_write = False

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in (GET_DATA, SET_DATA) or (is_write(function) and not torch.is_grad_enabled()):
            self.has_unseen_write |= bool(args) and is_activation(args[0])
        return args[0] if function in _DROPOUTS else function(*args, **kwargs or {})


class Reference:
    """What the module gives for an example, in eval mode."""

    def __init__(self, example: Example) -> None:
        self.example, self._mode = example, _Evaluation()
        self.feed = {each.name: array_of(each.tensor) for each in example.inputs}
        with borrowed(example.module, is_training=False):
            draws = torch.get_rng_state()
            results = self._run()
            self.is_random = not torch.equal(draws, torch.get_rng_state())
        if not results:
            raise ValueError("the module gives no tensor, alone or in a tuple, dict or dataclass")
        self.outputs = [array_of(y) for y in results]

    def check_writes(self, trace: Trace) -> None:
        """Only eval mode's gradients can be compared with the program's."""
        if trace.has_unseen_write and not self._mode.has_unseen_write:
            raise ValueError(
                f"cannot read {type(self.example.module).__name__}: in training it makes a write "
                f"that autograd does not see, to an activation; {ADVICE}"
            )

    def complaint(self, translation: Translation) -> str | None:
        """How the program differs, if it does.

        One mode may give more results after those of the other, as auxiliary heads and caches do.
        """
        program = translation.program.clone(for_test=True)
        outputs = program.outputs[: len(self.outputs)]
        actual = Executor(jit=False).run(program, self.feed, outputs)
        labels = [f"the output {y.name!r}" for y in outputs]
        if found := _difference(labels, actual, self.outputs, _tolerance(program, outputs)):
            hint = "\n  in eval mode the module draws random numbers, which a test clone does not"
            return found + self._first_divergence(program, translation) + hint * self.is_random
        if live := next((op for op in program.needed_ops(outputs) if op.is_random), None):
            return f"it agrees only by chance: it still draws random numbers, at {live.location}"
        if self._mode.has_unseen_write and (found := self._gradients_difference(program, actual)):
            return f"{found}\n  torch.export loses a write that autograd does not see; {ADVICE}"
        return None

    def _run(self) -> list[Any]:
        try:
            with self._mode:
                return list(self.example.call(self.example.tensors()).values())
        except Exception as error:
            name = type(self.example.module).__name__
            raise ValueError(f"{name} fails on the example, in eval mode: {error!r}") from error

    def _gradients_difference(self, program: Program, actual: Sequence[Array]) -> str | None:
        """Of the outputs' sum, with a random weight for each element."""
        names = [weight.name for weight in program.parameters()]
        with borrowed(self.example.module, is_training=False):
            results = dict(enumerate(self._run()[: len(actual)]))
            weights = {i: torch.randn_like(y) for i, y in results.items() if y.requires_grad}
            known = self.example.module.state_dict(keep_vars=True)
            sources = [known[name] for name in names]
            targets, seeds = [results[i] for i in weights], list(weights.values())
            expected = torch.autograd.grad(targets, sources, seeds, materialize_grads=True)
        with program_guard(program):
            seeds = [constant(array_of(w).reshape(actual[i].shape)) for i, w in weights.items()]
            slopes = gradients([program.outputs[i] for i in weights], program.fetches(names), seeds)
        found = Executor(jit=False).run(program, self.feed, slopes)
        labels = [f"the gradient of {name!r}" for name in names]
        tolerance = _tolerance(program, slopes)
        return _difference(labels, found, list(map(array_of, expected)), tolerance, as_a_whole=True)

    def _first_divergence(self, program: Program, translation: Translation) -> str:
        """The first submodule to finish whose result is none of the values that leave it."""
        results = {
            path: program.fetches([name for name in names if name in program.variables])
            for path, names in translation.results.items()
        }
        wanted = [value for values in results.values() for value in values]
        arrays = dict(zip(wanted, Executor(jit=False).run(program, self.feed, wanted), strict=True))
        tolerance, agreed = _tolerance(program, wanted), ""
        for path, expected in self._submodule_results():
            alike = [y for y in results.get(path, ()) if arrays[y].shape == expected.shape]
            allowance = tolerance * np.abs(expected[np.isfinite(expected)]).max(initial=0)
            if any(np.allclose(arrays[y], expected, 0, allowance, equal_nan=True) for y in alike):
                agreed = f"\n  they last agree at {described(path, alike[-1].location)}"
            elif alike:
                return f"{agreed}\n  they have parted by {described(path, alike[-1].location)}"
        return f"{agreed}\n  they part in {described('', program.outputs[0].location)}"

    def _submodule_results(self) -> list[tuple[str, Array]]:
        found = []

        def keep(path: str, module: Any, args: Any, result: Any) -> None:
            found.extend([(path, array_of(y).copy()) for _, y in tensors_in(result)][:1])

        with borrowed(self.example.module, is_training=False):
            for path, part in self.example.module.named_modules():
                part.register_forward_hook(partial(keep, path))
            self._run()
        return found


def _tolerance(program: Program, values: Sequence[Variable]) -> float:
    return max(tolerance_of(program, values), LEAST_TOLERANCE)


def _difference(
    labels: Sequence[str],
    actual: Sequence[Array],
    expected: Sequence[Array],
    tolerance: float,
    as_a_whole: bool = False,
) -> str | None:
    """Gradients are sized `as_a_whole`, since some are nothing but rounding noise."""
    # With one row, a `squeeze()` takes the batch's axis too.
    expected = [
        e.reshape(a.shape) if np.squeeze(e).shape == np.squeeze(a).shape else e
        for e, a in zip(expected, actual, strict=False)
    ]
    apart = 0 if as_a_whole else len(labels)
    try:
        assert_close(labels, [{}], [expected], [actual], Tolerance(tolerance), apart)
    except AssertionError as error:
        return str(error)
    return None
