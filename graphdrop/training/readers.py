"""Paddle's readers: functions of no argument that yield samples, or lists of them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby, islice
from typing import Any, TypeAlias, TypeGuard

import numpy as np

from graphdrop.base.arguments import integer
from graphdrop.base.errors import ShapeError
from graphdrop.ir.types import Array
from graphdrop.ir.variable import Variable

Reader: TypeAlias = Callable[[], Iterable[Any]]


def is_reader(data: Any) -> TypeGuard[Reader]:
    """Whether `data` is a function that cannot be told the epoch's number."""
    if isinstance(data, Iterable) or not callable(data):
        return False
    try:
        inspect.signature(data).bind(0)
    except TypeError:
        return True
    except ValueError:  # A built-in function, which has no signature.
        pass
    return False


def read(
    reader: Reader, inputs: Sequence[Variable], batch_size: int, needed: Sequence[Variable] = ()
) -> Iterator[Any]:
    """One epoch's batches. A list of samples is one, and lone samples go `batch_size` at a time.

    A sample may hold just the inputs that are `needed`.
    """

    def stacked(samples: Sequence[Sequence[Any]]) -> dict[str, Array]:
        is_short = needed and all(len(sample) == len(needed) for sample in samples)
        return _stacked(samples, needed if is_short else inputs)

    size = integer("batch_size", batch_size, least=1)
    for are_samples, items in groupby(reader(), lambda item: _is_sample(item, inputs)):
        if are_samples:
            while samples := list(islice(items, size)):
                yield stacked(samples)
        else:
            yield from (stacked(item) if _has_samples(item) else item for item in items)


def _has_samples(item: Any) -> bool:
    return isinstance(item, list) and all(isinstance(sample, tuple | list) for sample in item)


def _is_sample(item: Any, inputs: Sequence[Variable]) -> bool:
    """Unlike a batch of arrays, a sample lacks the batch's axis."""
    if isinstance(item, Mapping) or not isinstance(item, Sequence) or _has_samples(item):
        return False
    return all(np.ndim(field) < x.ndim for field, x in zip(item, inputs, strict=False))


def _stacked(samples: Sequence[Sequence[Any]], inputs: Sequence[Variable]) -> dict[str, Array]:
    for count in {len(sample) for sample in samples} - {len(inputs)}:
        raise ValueError(
            f"a reader's sample must have a value for each of the inputs "
            f"{[x.name for x in inputs]}, in that order; got {count} values"
        )
    return {x.name: _column([sample[i] for sample in samples], x) for i, x in enumerate(inputs)}


def _column(values: Sequence[Any], x: Variable) -> Array:
    """One input's rows. As in Paddle, flat values take the shape that it declares."""
    try:
        column = np.array(values)
    except ValueError:
        raise ShapeError(
            f"the reader's values for {x!r} differ in length within a batch; pad them, and give "
            "the lengths as another input, for `sequence_length=` or `layers.sequence_mask`"
        ) from None
    if column.ndim == x.ndim:
        return column
    try:
        return column.reshape(len(values), *(n if isinstance(n, int) else -1 for n in x.shape[1:]))
    except ValueError:
        raise ShapeError(
            f"the reader's values of shape {list(column.shape[1:])} are not rows of {x!r}"
        ) from None
