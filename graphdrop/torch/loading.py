"""Finds the most general program for an example that agrees with the module."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations, islice

from graphdrop.ir.program import Program
from graphdrop.ir.sizes import Size
from graphdrop.torch.checking import Reference
from graphdrop.torch.example import Example, Input
from graphdrop.torch.masks import variants
from graphdrop.torch.tracing import Trace, traced
from graphdrop.torch.translating import Translation, translated

# How many choices of the inputs that get a second row are tried.
_MOST_CHOICES = 16


def load_example(example: Example) -> Program:
    reference = Reference(example)
    if not example.is_explicit and any(each.axes for each in example.inputs):
        try:
            return _program(_growable(example), reference)
        except ValueError:
            example = example.with_inputs(each.fixed(each.axes) for each in example.inputs)
    return _program(example, reference)


def _program(example: Example, reference: Reference) -> Program:
    trace = traced(_grown(example))
    reference.check_writes(trace)
    translation = translated(example, trace)
    inputs = [
        each.fixed(axis for axis in each.single_axes if not isinstance(x.shape[axis], Size))
        for each, x in zip(example.inputs, translation.program.inputs, strict=True)
    ]
    if any(new.axes != old.axes for new, old in zip(inputs, example.inputs, strict=True)):
        return _program(example.with_inputs(inputs), reference)  # They were fixed at 2, not at 1.
    translation = _agreeing(translation, reference)
    return _for_one_row(example, trace, translation, reference).program


def _agreeing(translation: Translation, reference: Reference) -> Translation:
    complaints = []
    for program in variants(translation.program):
        variant = translation._replace(program=program)
        if not (complaint := reference.complaint(variant)):
            return variant
        complaints.append(complaint)
    raise ValueError(
        f"the program's test clone does not agree with {type(reference.example.module).__name__} "
        f"in eval mode: {complaints[0]}"
    )


def _for_one_row(
    example: Example, trace: Trace, translation: Translation, reference: Reference
) -> Translation:
    """The trace takes each size to be at least 2, and leaves no guard where a branch asks."""
    declared, inputs = translation.program.inputs, []
    rows = {x.shape[0] for x in declared if x.ndim and isinstance(x.shape[0], Size)}
    for each, x in zip(example.inputs, declared, strict=True):
        first_row = tuple(slice(1 if size in rows else None) for size in x.shape)
        inputs.append(each._replace(tensor=each.tensor[first_row]))
    if all(a.tensor.shape == b.tensor.shape for a, b in zip(inputs, example.inputs, strict=True)):
        return translation
    try:
        if not Reference(example.with_inputs(inputs)).complaint(translation):
            return translation
    except ValueError:  # The module refuses one row, or the program does already.
        return translation
    return _agreeing(translated(example, trace, least_rows=2), reference)


def _grown(example: Example) -> Example:
    return example.with_inputs(each.grown() for each in example.inputs)


def _growable(example: Example) -> Example:
    """With a fixed first axis for those inputs of one row to which the module allows no second."""
    if not any(each.single_axes for each in example.inputs):
        return example
    for inputs in islice(_choices(example.inputs), _MOST_CHOICES):
        if _runs(_grown(choice := example.with_inputs(inputs))):
            return choice
    return example.with_inputs(each.fixed(each.single_axes) for each in example.inputs)


def _choices(inputs: list[Input]) -> Iterator[list[Input]]:
    singles = [position for position, each in enumerate(inputs) if each.single_axes]
    for count in range(len(singles) + 1):
        for fixed in combinations(singles[::-1], count):
            yield [each.fixed(each.axes) if i in fixed else each for i, each in enumerate(inputs)]


def _runs(example: Example) -> bool:
    try:
        Reference(example)
    except ValueError:
        return False
    return True
