"""Finds run-time sizes that meet what a program's ops require."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from graphdrop.base.errors import located
from graphdrop.ir.program import Program
from graphdrop.ir.sizes import Dim, Requirement, Size, Sizes, substitute, symbols_in
from graphdrop.transforms.lowering import Lowered

# Sizes are searched for up to here, and among the numbers that the requirements mention.
_LARGEST_GUESS = 1024
# For ops that do not tell what they require.
_COMMON_SIZES = (4, 1, 2, 16, 32, 64, 224)
_MOST_TOTALS = 6


class NoFeedError(ValueError):
    """No feed could be made up, which is no fault of the program."""


class SizeSearch:
    """Starts from small, distinct sizes, and moves them until no requirement is left unmet."""

    def __init__(self, program: Program, lowered: Lowered, fixed: Mapping[str, Any]) -> None:
        self._pinned: dict[str, int] = {}
        # For each of the others, whether it is first seen as a batch size.
        self._free: dict[str, bool] = {}
        # Lowering has already given one name to the sizes that must be equal.
        equal: dict[str, Dim] = {}
        for x in sorted(lowered.feeds, key=lambda x: x.name not in fixed):
            fed = np.shape(fixed[x.name]) if x.name in fixed else ()
            for axis, (old, new) in enumerate(zip(program.var(x.name).shape, x.shape, strict=True)):
                equal.update(dict.fromkeys(symbols_in(old), new))
                if isinstance(new, Size) and new.name and axis < len(fed):
                    self._pinned[new.name] = fed[axis]
                for name in sorted(symbols_in(new).difference(self._pinned, self._free)):
                    self._free[name] = not axis
        self._requirements = {
            Requirement(substitute(left, equal), relation, substitute(right, equal), complaint): (
                op.type,
                op.location,
            )
            for (left, relation, right, complaint), op in dict(lowered.requirements).items()
        }
        masks = [x for x in lowered.feeds if "mask" in x.name.lower()]
        spans = [name for x in masks for name in sorted(symbols_in(x.shape[-1:]))]
        names = dict.fromkeys([*spans, *sorted(self._free, key=self._free.__getitem__)])
        self._totals = [name for name in names if name in self._free][:_MOST_TOTALS]

    def candidates(self, batch: int) -> Iterator[Sizes]:
        """The likeliest sizes, and then others for a program that refuses those."""
        others = itertools.count(5 + batch // 2)
        usual = {name: batch if is_first else next(others) for name, is_first in self._free.items()}
        found = [self._solved(usual)]
        yield Sizes(found[0])
        for start in self._other_starts(found[0]):
            with suppress(NoFeedError):
                if (symbols := self._solved(start)) not in found:
                    found.append(symbols)
                    yield Sizes(symbols)

    def _other_starts(self, usual: Mapping[str, int]) -> Iterator[dict[str, int]]:
        """With a key-value cache, one size is the sum of the past length and the new one."""
        lengths = [name for name, is_first in self._free.items() if not is_first]
        for total in self._totals:
            parts = [size for name, size in usual.items() if name in lengths and name != total]
            for pinned in dict.fromkeys([0, *self._pinned.values()]):
                yield {**usual, total: sum(parts) + pinned or usual[total]}
            for pair in itertools.combinations(set(self._pinned.values()), 2):
                yield {**usual, total: sum(pair)}
        for size in _COMMON_SIZES:
            alike = {**usual, **dict.fromkeys(lengths, size)}
            for base in (alike, dict.fromkeys(usual, size)):
                yield base
                if size == _COMMON_SIZES[0]:
                    yield from ({**base, total: 2 * size} for total in self._totals)

    def _solved(self, start: Mapping[str, int]) -> dict[str, int]:
        symbols = {**start, **self._pinned}
        for _ in range(4 * len(self._requirements) + 1):
            if not (unmet := self._unmet(symbols)):
                return symbols
            best, fewest = None, math.inf
            for fixed in self._fixes(unmet[0], symbols):
                if (count := len(self._unmet(fixed))) < fewest:
                    best, fewest = fixed, count
                if count < len(unmet):
                    break
            if best is None:
                break
            symbols = best
        (type, location), (left, relation, right, _) = self._requirements[unmet[0]], unmet[0]
        reason = (
            f"cannot make up sizes with {left} {relation} {right}, which {type} needs; pass a feed"
        )
        raise located(NoFeedError(reason), location)

    def _unmet(self, symbols: Mapping[str, int]) -> list[Requirement]:
        sizes = Sizes(symbols)
        return [requirement for requirement in self._requirements if not requirement.holds(sizes)]

    def _fixes(self, need: Requirement, symbols: dict[str, int]) -> Iterator[dict[str, int]]:
        """Sizes that meet `need`, by moving all its symbols alike or one alone."""
        sides = need.left, need.right
        names = sorted(symbols_in(sides).difference(self._pinned))
        for moved in dict.fromkeys([tuple(names), *zip(names)] if names else []):
            now = max(symbols[name] for name in moved)
            guesses = [*range(now, _LARGEST_GUESS + 1), *range(now - 1, 0, -1)]
            for guess in [*guesses, *Sizes(symbols).of(sides)]:
                fixed = symbols | dict.fromkeys(moved, guess)
                if guess > 0 and need.holds(Sizes(fixed)):
                    yield fixed
