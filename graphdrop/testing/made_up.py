"""Makes up feeds that a program accepts, from what its ops require of sizes and values."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from graphdrop import ops
from graphdrop.base.errors import located
from graphdrop.ir.op import Op
from graphdrop.ir.primitive import carried
from graphdrop.ir.program import FetchList, Program
from graphdrop.ir.sizes import Dim, Requirement, Size, Sizes, substitute, symbols_in
from graphdrop.ir.types import Array
from graphdrop.ir.variable import Variable
from graphdrop.runtime.feeds import by_name
from graphdrop.transforms.lowering import Lowered, lower

BATCH_SIZES = (3, 1, 8)
# Sizes are searched for up to here, and among the numbers that the requirements mention.
_LARGEST_GUESS = 1024
_MOST_ELEMENTS = 1 << 28


def made_up_feeds(
    program: Program, fetch_list: FetchList = None, given: Mapping[Any, Any] | None = None
) -> list[dict[str, Array]]:
    """Seeded feeds for `fetch_list`, one per batch size, that include the arrays `given`.

    Sizes meet what the ops require. Labels, token ids and rates stay in the ranges that the ops
    check. Masks, and integers that might be, hold zeros and ones. Other floats are normal but
    for the last feed's, which lie between 0 and 1 for the sake of `log` and `sqrt`.

    >>> from graphdrop import parse
    >>> program = parse("input %x: f32[n]\\n%y = reshape(%x, shape=[n // 2, 2])")
    >>> [feed["x"].shape for feed in made_up_feeds(program)]
    [(4,), (2,), (8,)]
    """
    fixed = _by_name(program, given or {})
    lowered = lower(program, program.fetches(fetch_list))
    missing = [x for x in lowered.feeds if x.name not in fixed]
    if fixed and not missing:
        return [fixed]
    generator, uses, feeds = np.random.default_rng(0), Uses(lowered), []
    for batch in BATCH_SIZES:
        sizes = _SizeSearch(program, lowered, fixed, batch).solve()
        is_last = batch == BATCH_SIZES[-1]
        feeds.append(fixed | {x.name: _values(x, sizes, uses, generator, is_last) for x in missing})
    return feeds


def _by_name(program: Program, feed: Mapping[Any, Any]) -> dict[str, Any]:
    if not isinstance(feed, Mapping):
        raise TypeError(f"feed must map input names to arrays, got {type(feed).__name__}")
    return by_name(feed, program.lineage.input_names, [x.name for x in program.inputs])


class Uses:
    """What becomes of each value's elements, found in one walk back over the primitives."""

    def __init__(self, lowered: Lowered) -> None:
        # The range checks that the elements meet unchanged.
        self.guards: dict[Variable, set[Op]] = {}
        # The values that go on to be checked, compared, or made floats or booleans.
        self.interpreted: set[Variable] = set()
        for op in reversed(lowered.ops):
            guards = {guard for y in op.outputs for guard in self.guards.get(y, ())}
            if op.definition is ops.guard:
                guards.add(op)
            for x in _carried(op) if guards else ():
                self.guards.setdefault(x, set()).update(guards)
            if guards or any(y in self.interpreted or y.dtype.kind != "i" for y in op.outputs):
                self.interpreted.update(op.inputs)

    def range_of(self, x: Variable, sizes: Sizes) -> tuple[float, float]:
        """What all of `x`'s checks allow, without negative indices."""
        bounds = [
            substitute((guard.attrs["low"], guard.attrs["high"]), sizes.symbols)
            for guard in self.guards[x]
        ]
        low, high = max(low for low, _ in bounds), min(high for _, high in bounds)
        return (0 if x.dtype.kind == "i" and low < 0 <= high else low), high


def _carried(op: Op) -> Sequence[Variable]:
    return op.inputs if op.definition is ops.cast else carried(op)


def _values(
    x: Variable, sizes: Sizes, uses: Uses, generator: np.random.Generator, is_positive: bool
) -> Array:
    shape, kind = sizes.of(x.shape), x.dtype.kind
    if math.prod(shape) > _MOST_ELEMENTS:
        raise ValueError(f"{x!r} is too large to make up values for; pass a feed")
    values: Array
    if x in uses.guards and kind != "b":
        low, high = uses.range_of(x, sizes)
        if kind == "i":
            low = max(low, np.iinfo(x.dtype).min)
            high = max(low, min(high, np.iinfo(x.dtype).max))
            values = generator.integers(math.ceil(low), math.floor(high), shape, endpoint=True)
        else:
            low = max(low, min(high, 0) - 1)
            values = low + generator.uniform(0.05, 0.95, shape) * min(high - low, 1 + abs(low))
    elif kind == "b" or "mask" in x.name.lower() or (kind == "i" and x in uses.interpreted):
        values = np.array(generator.random(shape) < 0.7)
        if len(shape) > 1:  # Attention over no position at all has no meaning.
            values[..., :1] = True
    elif kind == "i":
        values = generator.integers(-9, 10, shape)
    else:
        values = generator.uniform(0.05, 1, shape) if is_positive else generator.normal(size=shape)
    return np.asarray(values, x.dtype)


class _SizeSearch:
    """Starts from small, distinct sizes, and moves them until no requirement is left unmet."""

    def __init__(
        self, program: Program, lowered: Lowered, fixed: Mapping[str, Any], batch: int
    ) -> None:
        self.symbols: dict[str, int] = {}
        self.pinned: set[str] = set()
        # Lowering has already given one name to the sizes that must be equal.
        equal: dict[str, Dim] = {}
        others = itertools.count(5 + batch // 2)
        for x in sorted(lowered.feeds, key=lambda x: x.name not in fixed):
            fed = np.shape(fixed[x.name]) if x.name in fixed else ()
            for axis, (old, new) in enumerate(zip(program.var(x.name).shape, x.shape, strict=True)):
                equal.update(dict.fromkeys(symbols_in(old), new))
                if isinstance(new, Size) and new.name and axis < len(fed):
                    self.symbols[new.name] = fed[axis]
                    self.pinned.add(new.name)
                for name in sorted(symbols_in(new).difference(self.symbols)):
                    self.symbols[name] = next(others) if axis else batch
        self.requirements = {
            Requirement(substitute(left, equal), relation, substitute(right, equal), complaint): op
            for (left, relation, right, complaint), op in dict(lowered.requirements).items()
        }

    def solve(self) -> Sizes:
        for _ in range(4 * len(self.requirements) + 1):
            if not (unmet := self._unmet(self.symbols)):
                return Sizes(self.symbols)
            best, fewest = None, math.inf
            for symbols in self._fixes(unmet[0]):
                if (count := len(self._unmet(symbols))) < fewest:
                    best, fewest = symbols, count
                if count < len(unmet):
                    break
            if best is None:
                break
            self.symbols = best
        op, (left, relation, right, _complaint) = self.requirements[unmet[0]], unmet[0]
        reason = (
            f"cannot make up sizes with {left} {relation} {right}, which {op.type} needs; "
            "pass a feed"
        )
        raise located(ValueError(reason), op.location)

    def _unmet(self, symbols: Mapping[str, int]) -> list[Requirement]:
        sizes = Sizes(symbols)
        return [requirement for requirement in self.requirements if not requirement.holds(sizes)]

    def _fixes(self, requirement: Requirement) -> Iterator[dict[str, int]]:
        """Sizes that meet `requirement`, by moving all its symbols alike or one alone."""
        sides = requirement.left, requirement.right
        names = sorted(symbols_in(sides) - self.pinned)
        for moved in dict.fromkeys([tuple(names), *zip(names)] if names else []):
            now = max(self.symbols[name] for name in moved)
            guesses = [*range(now, _LARGEST_GUESS + 1), *range(now - 1, 0, -1)]
            for guess in [*guesses, *Sizes(self.symbols).of(sides)]:
                symbols = self.symbols | dict.fromkeys(moved, guess)
                if guess > 0 and requirement.holds(Sizes(symbols)):
                    yield symbols
