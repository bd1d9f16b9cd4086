"""The two kinds of Python branch on a tensor's value that a static graph can follow.

LayerDrop (Fan et al., 2020) is `if torch.rand([]) < p: continue` in a loop over layers. The layer
is traced, and a dropout of one element chooses between its result and its input.

An overflow check is `if not torch.isfinite(x).all()` or the like. The side for finite values is
traced, and a run that meets others fails.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from graphdrop.torch.borrowing import borrowed
from graphdrop.torch.example import Example
from graphdrop.torch.operators.whole import checked

# (the rate, a layer's input, its result) -> what the next layer gets.
Choice = Callable[[float, Any, Any], Any]


def _by_dropout(rate: float, x: Any, y: Any) -> Any:
    return torch.where(torch.dropout(torch.ones(()), rate, True) > 0, y, x)


class Branches(TorchFunctionMode):  # type: ignore[misc]
    """It hooks the module's layers, so the module must be borrowed."""

    def __init__(self, module: Any, choose: Choice | None = _by_dropout) -> None:
        """Without a way to `choose`, each layer that may be dropped is skipped."""
        super().__init__()
        self.choose, self.has_layer_drop = choose, False
        # What is known of some tensors: the name of the function that made each, and its operand.
        self._facts = WeakTensorKeyDictionary()
        self._pending: float | None = None
        self._rates: list[float | None] = []
        for part in module.modules():
            part.register_forward_pre_hook(self._enter_layer)
            part.register_forward_hook(self._leave_layer)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        fact = self._facts.get(args[0]) if args and torch.is_tensor(args[0]) else None
        match name, fact:
            case "__bool__", ("lt", rate):
                return rate > 0 and self._is_skipped(rate)
            case "__bool__", ("isfinite" | "isnan" | "isinf" as test, x):
                high = math.inf if test == "isnan" else torch.finfo(x.dtype).max
                x.copy_(checked(x, -high, high, "a value that the module tests for overflow"))
                return test == "isfinite"
        result = function(*args, **kwargs or {})
        match name, fact, args[1:]:
            case "rand", _, _ if all(isinstance(n, int) and n == 1 for n in result.shape):
                self._facts[result] = ("rand", None)
            case "lt" | "__lt__", ("rand", _), (float() | int() as rate,):
                self._facts[result] = ("lt", rate)
            case "isfinite" | "isnan" | "isinf", _, _ if self.choose is _by_dropout:
                self._facts[result] = (f"each {name}", args[0])
            case "all" | "any", (str(test), x), () if test.startswith("each") and not kwargs:
                if (name == "all") == (test == "each isfinite"):
                    self._facts[result] = (test.removeprefix("each "), x)
        return result

    def _is_skipped(self, rate: float) -> bool:
        self.has_layer_drop = True
        self._pending = rate if self.choose else None
        self._align_draws()
        return self.choose is None

    def _enter_layer(self, layer: Any, args: Any) -> None:
        self._rates.append(self._pending)
        self._pending = None

    def _leave_layer(self, layer: Any, args: Any, result: Any) -> Any:
        if (rate := self._rates.pop()) is None or self.choose is None:
            return result
        self._align_draws()
        choose = partial(self.choose, rate, args[0])
        return choose(result) if torch.is_tensor(result) else (choose(result[0]), *result[1:])

    def _align_draws(self) -> None:
        """So that what follows a layer gets the same masks, whether or not the layer has run."""
        if self.choose is not _by_dropout:
            torch.default_generator.manual_seed(0)


def check_layer_drop(example: Example) -> None:
    """Skipping the layers must give what passing on their inputs does."""
    runs = []
    for choose in (None, lambda rate, x, y: x):
        with borrowed(example.module, is_training=True), Branches(example.module, choose):
            runs.append(list(example.call(example.tensors()).values()))
    try:
        torch.testing.assert_close(*runs, equal_nan=True)
    except AssertionError as error:
        raise ValueError(
            f"cannot read {type(example.module).__name__}: it branches on torch.rand, and not just "
            "to skip a layer; multiply by a random mask instead"
        ) from error
