"""Packs a product's right operand in a step of its own, so that a fixed one is packed once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from graphdrop.compiler.steps import MatMul, Pack, Step
from graphdrop.compiler.views import Buffer, View
from graphdrop.ir.sizes import Dim, product, typical

# How many elements the device's own form of a product's `b` takes.
PackedSize: TypeAlias = Callable[[View], Dim]


def with_packed_filters(steps: Sequence[Step], packed_size: PackedSize) -> list[Step]:
    """A convolution's filters meet so many rows that they are worth packing even for one use."""
    result: list[Step] = []
    for step in steps:
        is_worth = isinstance(step, MatMul) and _is_convolution(step)
        packs, (step,) = (
            pack_operands([step], lambda _: True, packed_size) if is_worth else ([], [step])
        )
        result += [*packs, step]
    return result


def _is_convolution(step: MatMul) -> bool:
    """Whether `b` is compact, and has filters that are scattered or that are three taps high."""
    b, middle = step.b, len(step.a.shape) // 2 + 1
    window = [size for size in step.a.shape[middle:] if size != 1]
    is_compact = typical(product(b.shape[2:])) <= typical(b.buffer.size)
    return len(window) > 1 and is_compact and (window[0] == 3 or b.strides[-1] != 1)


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
