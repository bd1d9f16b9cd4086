"""Checks what a run is fed, converts it, and reads the run-time sizes off it."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np

from graphdrop.base.bounded import BoundedCache
from graphdrop.base.errors import DTypeError, ShapeError, located, unknown_name
from graphdrop.base.memory import Memory, plain_tensor
from graphdrop.ir.op import Op
from graphdrop.ir.program import Program
from graphdrop.ir.sizes import Requirement, Size, Sizes, symbols_in
from graphdrop.ir.types import BOOL, Array, type_of
from graphdrop.ir.variable import Variable
from graphdrop.transforms.lowering import Lowered

_SHAPES_KEPT = 1024


class Feeder:
    """The inputs that one plan needs."""

    def __init__(self, program: Program, lowered: Lowered, memory: Memory) -> None:
        self.inputs = [program.var(variable.name) for variable in lowered.feeds]
        self.names = [variable.name for variable in self.inputs]
        self._declared = [variable.name for variable in program.inputs]
        self._lineage = program.lineage
        self._memory = memory
        # One op is enough to blame for a requirement that many share.
        self._requirements = dict(reversed(lowered.requirements))
        self._sizes = BoundedCache[tuple[tuple[int, ...], ...], Sizes](_SHAPES_KEPT)

    def arrange(self, feed: Mapping[Any, Any]) -> list[Any]:
        """The values of `feed` that are needed, in the order of `inputs`."""
        if len(feed) == len(self.names):
            try:
                return [feed[name] for name in self.names]
            except KeyError:
                pass
        named = by_name(feed, self._lineage.input_names, self._declared)
        for variable in self.inputs:
            if variable.name not in named:
                found = f"has only {list(named)}" if named else "is empty"
                raise ValueError(f"{_described(variable)}, but the feed {found}")
        return [named[name] for name in self.names]

    def convert(self, values: Sequence[Any]) -> tuple[list[Array], Sizes]:
        """The values as contiguous arrays of the inputs' dtypes, with the sizes they imply."""
        arrays, shapes, memory = [], [], self._memory
        for variable, value in zip(self.inputs, values):  # noqa: B905 (on the hot path)
            if not memory.is_ready(value, variable.type.dtype):
                value = _converted(variable, value, memory)
            arrays.append(value)
            shapes.append(value.shape)
        key = tuple(shapes)
        if (sizes := self._sizes.get(key)) is None:
            sizes = self._sizes.add(key, self._measure(arrays))
        return arrays, sizes

    def _measure(self, arrays: Sequence[Array]) -> Sizes:
        symbols: dict[str, int] = {}
        sources: dict[str, str] = {}
        for variable, array in zip(self.inputs, arrays, strict=True):
            shape = _intended_shape(variable, array.shape)
            complaint = f"{_described(variable)}, but was fed {type_of(array)}"
            if len(shape) != variable.ndim:
                raise ShapeError(complaint)
            for axis, (declared, fed) in enumerate(zip(variable.shape, shape, strict=True)):
                if isinstance(declared, Size) and (name := declared.name) is not None:
                    sources.setdefault(
                        name, f"{declared} = {fed} (axis {axis} of {variable.name!r})"
                    )
                    if symbols.setdefault(name, fed) != fed:
                        raise ShapeError(f"{complaint}, where {sources[name]}")
                elif declared != fed:
                    raise ShapeError(complaint)
        sizes = Sizes(symbols)
        for requirement, op in reversed(self._requirements.items()):
            if not requirement.holds(sizes):
                raise _unmet(requirement, op, sizes, sources)
        return sizes


def by_name(feed: Mapping[Any, Any], known: Set[str], declared: Iterable[str]) -> dict[str, Any]:
    """`feed` with names for keys. Those `known` include inputs that a pass has since removed."""
    named = {key.name if isinstance(key, Variable) else key: feed[key] for key in feed}
    for name in named.keys() - known:
        raise unknown_name("input", name, declared)
    return named


def _described(variable: Variable) -> str:
    return f"the input {variable.name!r}, declared at {variable.location}, is {variable.type}"


def _converted(variable: Variable, value: Any, memory: Memory) -> Array:
    try:
        array = memory.as_array(plain_tensor(value))
    except (ValueError, TypeError, RuntimeError, BufferError) as error:
        raise DTypeError(f"{_described(variable)}, but its feed is no array: {error}") from error
    wanted, fed = variable.dtype, array.dtype
    complaint = f"{_described(variable)}, but was fed {type_of(array)}"
    if array.size and not np.can_cast(fed, wanted):  # An empty list has no dtype of its own.
        if fed.kind == "O":
            raise DTypeError(f"{_described(variable)}, but was fed {_strangest(value, array)}")
        if fed.kind not in ("iuf" if wanted.kind == "f" else "iu"):
            raise DTypeError(complaint)
        if wanted.kind != "f":
            low, high = (0, 1) if wanted == BOOL else (np.iinfo(wanted).min, np.iinfo(wanted).max)
            with memory.active():
                extremes = int(array.min()), int(array.max())
            for extreme in extremes:
                if not low <= extreme <= high:
                    raise DTypeError(f"{complaint} that holds {extreme}, which does not fit")
    try:
        with np.errstate(over="raise"):
            return memory.adopt(array, wanted)
    except FloatingPointError:
        raise DTypeError(f"{complaint} that holds values too large for {wanted}") from None


def _strangest(value: Any, objects: Array) -> str:
    """What keeps NumPy from reading `value` as numbers."""
    if objects.ndim == 0:
        return f"an object of type {type(value).__name__}"
    places = (p for p, item in np.ndenumerate(objects) if np.asarray(item).dtype.kind not in "biuf")
    place = next(places, (0,) * objects.ndim)
    return f"{reprlib.repr(objects[place])} at {list(place)}"


def _intended_shape(variable: Variable, fed: tuple[int, ...]) -> tuple[int, ...]:
    """Labels may come as [N] or [N, 1], and a rate as [] or [1], whichever was declared."""
    declared = variable.shape
    if declared in ((), (1,)) and fed in ((), (1,)):
        return (1,) * len(declared)
    if fed[1:] in ((), (1,)) and fed and declared:
        return (fed[0], 1) if declared[1:] == (1,) else fed[: max(len(declared), 1)]
    return fed


def _unmet(
    requirement: Requirement, op: Op, sizes: Sizes, sources: Mapping[str, str]
) -> ShapeError:
    left, relation, right, complaint = requirement
    found = f"{sizes[left]} {'and' if relation == '==' else 'is less than'} {sizes[right]}"
    where = ", ".join(sources[name] for name in sorted(symbols_in((left, right))))
    types = ", ".join(str(variable.type) for variable in op.inputs)
    reason = f"{op.type}({types}): {complaint}: {found}\n  where {where}"
    return located(ShapeError(reason), op.location)
