"""Packs a product's right operand in a step of its own, so that a fixed one is packed once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from graphdrop.compiler.steps import MatMul, Pack, Step
from graphdrop.compiler.views import Buffer, View
from graphdrop.ir.sizes import Dim

# How many elements the device's own form of a product's `b` takes.
PackedSize: TypeAlias = Callable[[View], Dim]


def pack_operands(
    steps: Sequence[Step], is_fixed: Callable[[View], bool], packed_size: PackedSize
) -> tuple[list[Pack], list[Step]]:
    """The steps that pack each `b` that `is_fixed`, and `steps` as they read the results."""
    packs: dict[View, Pack] = {}
    rest: list[Step] = []
    for step in steps:
        if isinstance(step, MatMul) and not step.packed and is_fixed(b := step.b):
            if b not in packs:
                out = Buffer("temporary", b.buffer.dtype, packed_size(b))
                packs[b] = Pack(b, out, step.origins)
            step = replace(step, packed=packs[b].out)
        rest.append(step)
    return list(packs.values()), rest
