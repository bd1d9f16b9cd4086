"""Runs a user's module in another mode, and leaves it exactly as it was."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch.utils.checkpoint import CheckpointFunction

from graphdrop.torch.tensors import private_copy


@contextmanager
def borrowed(module: Any, is_training: bool) -> Iterator[dict[int, Any]]:
    """Inside, the module has copies of its tensors, which are given by the `id` of each original.

    It stays the same object, unlike a deep copy, so that hooks and closures still refer to it.
    """
    copies: dict[int, Any] = {}

    def copied(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and id(value) not in copies:
            twin = private_copy(value)
            is_parameter = isinstance(value, torch.nn.Parameter)
            copies[id(value)] = type(value)(twin, value.requires_grad) if is_parameter else twin
        if isinstance(value, dict | list | set):
            value = copy.copy(value)
            for key in list(value) if isinstance(value, dict) else ():
                value[key] = copied(value[key]) if torch.is_tensor(value[key]) else value[key]
            if isinstance(value, list):
                value[:] = [copied(item) if torch.is_tensor(item) else item for item in value]
        return copies.get(id(value), value)

    saved = [(vars(part), dict(vars(part))) for part in module.modules()]
    try:
        with (
            warnings.catch_warnings(action="ignore"),  # They would be about our runs.
            torch.random.fork_rng(devices=[]),
            torch.inference_mode(False),
            torch.enable_grad(),
            # It only saves memory, and a trace would take its `no_grad` at its word.
            mock.patch.object(CheckpointFunction, "apply", lambda run, _, *args: run(*args)),
        ):
            for attributes, originals in saved:
                attributes.update({name: copied(value) for name, value in originals.items()})
            # In a module that is training, the parts that are in eval mode stay so.
            if not (is_training and module.training):
                module.train(is_training)
            yield copies
    finally:
        for attributes, originals in saved:
            attributes.clear()
            attributes.update(originals)
