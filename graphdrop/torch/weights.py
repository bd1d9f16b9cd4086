"""A module's parameters and buffers as a program's state, and back."""

from __future__ import annotations

import json
from collections.abc import Container
from typing import Any

import numpy as np
import torch

from graphdrop.ir.program import Program, checked_program
from graphdrop.ir.scope import current_origin
from graphdrop.ir.variable import Kind, Variable
from graphdrop.torch.tensors import array_of

# In a program's metadata: the name in the state for each key of the `state_dict`, as JSON.
# Tied weights have one name. An entry that is no tensor is kept in a list of one.
KEYS = "torch.state_dict"


def named_tensors(module: Any, written: Container[str]) -> tuple[dict[str, Any], list[str]]:
    """What is to be state, and the keys of the `state_dict`.

    A buffer that is not among those is a constant, unless it is `written`.
    """
    saved = module.state_dict(keep_vars=True)
    buffers = {name: buffer for name, buffer in module.named_buffers() if name in written}
    return {**saved, **buffers}, list(saved)


def declare_state(program: Program, stored: dict[str, Any], keys: list[str]) -> dict[int, Variable]:
    """Takes the tensors over. Gives their Variables, by the `id` of each."""
    variables: dict[int, Variable] = {}
    for key, tensor in stored.items():
        if torch.is_tensor(tensor) and id(tensor) not in variables:
            name = program.fresh_name(f"{key}_") if key in program.variables else key
            kind: Kind = "parameter" if tensor.requires_grad else "state"
            try:
                array = array_of(tensor)
            except TypeError as error:
                raise type(error)(f"cannot read {key!r}: {error}") from error
            here = current_origin().location
            variables[id(tensor)] = program.store(name, array, kind, here, is_fixed=True)
    names = {
        key: variables[id(stored[key])].name if torch.is_tensor(stored[key]) else [stored[key]]
        for key in keys
    }
    try:
        program.metadata[KEYS] = json.dumps(names)
    except TypeError as error:
        raise TypeError(f"cannot keep the module's extra state: {error}") from error
    return variables


def to_state_dict(program: Program) -> dict[str, Any]:
    checked_program(program)
    if KEYS not in program.metadata:
        raise ValueError("this program does not come from gd.torch.load")
    names = json.loads(program.metadata[KEYS])
    stored = dict.fromkeys(name for name in names.values() if isinstance(name, str))
    if missing := [name for name in stored if name not in program.state]:
        raise ValueError(
            f"the program lacks {len(missing)} of the module's tensors, such as {missing[0]!r}: a "
            "pass has folded or pruned them. Take the state_dict of the program before that pass"
        )
    with program.state.lock:
        tensors = {name: torch.from_numpy(np.array(program.state[name])) for name in stored}
    return {key: tensors[n] if isinstance(n, str) else n[0] for key, n in names.items()}
