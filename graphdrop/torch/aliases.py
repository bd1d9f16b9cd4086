"""Shows `torch.export` the uses of weights and buffers that it would miss, without a word.

It takes a weight that is reached through a plain list or a closure for a constant. It does not see
`self.mean = new` or `self.mean.data = new` as a write to a buffer, and cannot follow `.data`.
"""

from __future__ import annotations

import re
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_any, tree_map
from torch.utils.weak import WeakTensorKeyDictionary

GET_DATA, SET_DATA = torch.Tensor.data.__get__, torch.Tensor.data.__set__


def is_write(function: Any) -> bool:
    return bool(re.fullmatch(r"[a-z]\w*_|__setitem__", getattr(function, "__name__", "")))


def is_activation(x: Any) -> bool:
    return getattr(x, "grad_fn", None) is not None


class Aliases(TorchFunctionMode):  # type: ignore[misc]
    """Made before the trace, and entered inside it, when the module holds traced tensors."""

    def __init__(self, module: Any, copies: dict[int, Any]) -> None:
        super().__init__()
        self._module, self.has_unseen_write = module, False
        self._detached = WeakTensorKeyDictionary()  # The `.data` of activations.
        names = {id(tensor): name for name, tensor in self._tensors().items()}
        self._names = names | {old: names[id(x)] for old, x in copies.items() if id(x) in names}

    def __enter__(self) -> Any:
        self._traced = self._tensors()
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        for name, new in self._module.named_buffers():
            old = self._traced.get(name, new)
            # One that changes its shape is a cache, which each run can fill again.
            if old is not new and str(old.shape) == str(new.shape):
                old.copy_(new.detach())

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if tree_any(lambda x: id(x) in self._names, (args, kwargs)):
            args, kwargs = tree_map(self._as_traced, (args, kwargs))
        if args and torch.is_tensor(x := args[0]):
            is_unseen = function == SET_DATA or (is_write(function) and not torch.is_grad_enabled())
            self.has_unseen_write |= is_unseen and is_activation(x)
            self.has_unseen_write |= is_write(function) and self._detached.get(x, False)
        if function == GET_DATA:
            self._detached[data := args[0].detach()] = is_activation(args[0])
            return data
        if function == SET_DATA:
            args[0].detach().copy_(args[1].detach())
            return None
        return function(*args, **kwargs or {})

    def _as_traced(self, x: Any) -> Any:
        return self._traced[self._names[id(x)]] if id(x) in self._names else x

    def _tensors(self) -> dict[str, Any]:
        return dict(self._module.named_parameters()) | dict(self._module.named_buffers())
