"""PyTorch modules. PyTorch is imported only when one is used."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from graphdrop.base.errors import import_extra
from graphdrop.ir.program import Program

__all__ = ["load", "state_dict"]


def load(
    module: Any, args: Any, kwargs: Mapping[str, Any] | None = None, dynamic_shapes: Any = None
) -> Program:
    """A training program that computes what `module(*args, **kwargs)` does, with all its dropout.

    Inputs are named after the arguments of `forward`, outputs are flattened in order, and the
    state has the `state_dict`'s names. Each input's first axis is a run-time size where the model
    allows, unless `dynamic_shapes`, which is `torch.export`'s, says otherwise.
    """
    import_extra("torch", extra="torch")
    from graphdrop.torch.example import Example
    from graphdrop.torch.loading import load_example

    return load_example(Example.of(module, args, kwargs, dynamic_shapes))


def state_dict(program: Program) -> dict[str, Any]:
    """A loaded program's present weights and buffers, as `module.load_state_dict` takes them."""
    import_extra("torch", extra="torch")
    from graphdrop.torch.weights import to_state_dict

    return to_state_dict(program)
