"""Makes up feeds that a program accepts, from what its ops require of sizes and values."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from graphdrop import ops
from graphdrop.ir.op import Op, downstream
from graphdrop.ir.primitive import carried
from graphdrop.ir.program import FetchList, Program
from graphdrop.ir.sizes import Shape, Sizes, substitute
from graphdrop.ir.types import Array, DType
from graphdrop.ir.variable import Variable
from graphdrop.runtime.executor import Executor
from graphdrop.runtime.feeds import by_name
from graphdrop.testing.size_search import NoFeedError, SizeSearch
from graphdrop.testing.stand_ins import is_runnable, with_stand_ins
from graphdrop.transforms.lowering import Lowered, lower

Feed: TypeAlias = dict[str, Any]

BATCH_SIZES = (3, 1, 8)
_MOST_ELEMENTS = 1 << 28
_MOST_ELEMENTS_TO_RETRY = 1 << 22
# For a program that refuses the usual values: a range for the floats, and one for the integers.
_OTHER_VALUES = [((0.05, 1), (1, 1)), ((0.05, 1), (0, 0)), ((1, 2), (2, 2))]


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
    maker = FeedMaker(program, fetch_list, given)
    if not (maker.checks_sizes and is_runnable(program)):
        return maker.accepted(lambda feed: [])[0]
    copy = program.extract(program.ops, program.declarations, program.outputs, snapshot=True)
    names = [y.name for y in program.fetches(fetch_list)]
    return maker.accepted(lambda feed: Executor(jit=False).run(copy, feed, names))[0]


class FeedMaker:
    """Makes up feeds, and others for as long as those are refused. It does not hold the program."""

    def __init__(
        self, program: Program, fetch_list: FetchList, given: Mapping[Any, Any] | None
    ) -> None:
        self._fixed = _by_name(program, given or {})
        names, runnable = [y.name for y in program.fetches(fetch_list)], with_stand_ins(program)
        if runnable is not program:
            names += [y.name for y in runnable.outputs]
        lowered = lower(runnable, runnable.fetches(names))
        uses = Uses(lowered)
        # What an opaque op reads may be a count or a length.
        integers = (-9, 9) if runnable is program else (1, 3)
        self._missing = [
            _Input(x.name, x.dtype, x.shape, uses.bounds_of(x), x in uses.interpreted, integers)
            for x in lowered.feeds
            if x.name not in self._fixed
        ]
        self._search = SizeSearch(runnable, lowered, self._fixed)
        self.checks_sizes = _checks_sizes(lowered)

    def accepted(self, run: Callable[[Feed], list[Any]]) -> tuple[list[Feed], list[list[Any]]]:
        """Up to one feed per batch size on which `run` raises no ValueError, and its results."""
        if not self._missing:
            return [self._fixed], [run(self._fixed)]
        generator, feeds, results = np.random.default_rng(0), [], []
        errors: list[ValueError] = []
        for batch in BATCH_SIZES:
            for sizes in self._sizes(batch):
                best = None
                for feed in self._feeds(sizes, batch, generator):
                    try:
                        outputs = run(feed)
                    except NoFeedError:
                        raise
                    except ValueError as error:
                        errors = errors or [error]
                        continue
                    is_telling = not any(map(_is_all_nan, outputs))
                    best = (feed, outputs) if is_telling or not best else best
                    if is_telling:
                        break
                if best:
                    feeds.append(best[0])
                    results.append(best[1])
                    break
        if not feeds:
            reason = "cannot make up inputs that go together; pass a feed"
            if self._fixed:
                reason += f" for each\n  with those given, the first try ended in: {errors[0]}"
            raise NoFeedError(reason) from errors[0]
        return feeds, results

    def _sizes(self, batch: int) -> Iterator[Sizes]:
        for number, sizes in enumerate(self._search.candidates(batch)):
            counts = (math.prod(sizes.of(x.shape)) for x in self._missing)
            if not number or sum(counts) <= _MOST_ELEMENTS_TO_RETRY:
                yield sizes

    def _feeds(self, sizes: Sizes, batch: int, generator: np.random.Generator) -> Iterator[Feed]:
        usual = (0.05, 1) if batch == BATCH_SIZES[-1] else None
        for floats, integers in [(usual, None), *_OTHER_VALUES]:
            made = {x.name: x.values(sizes, generator, floats, integers) for x in self._missing}
            # A switch must be seen both ways.
            flags = (x.name for x in self._missing if x.dtype.kind == "b" and not integers)
            for name in (name for name in flags if made[name].size == 1 and "mask" not in name):
                made[name][...] = batch != BATCH_SIZES[1]
            yield self._fixed | made


def _is_all_nan(value: Any) -> bool:
    is_float = isinstance(value, np.ndarray) and value.dtype.kind == "f"
    return bool(is_float and value.size and np.isnan(value).all())


def _checks_sizes(lowered: Lowered) -> bool:
    """Whether a range check may fail for some sizes, whatever the values."""
    fed = downstream(lowered.ops, lowered.feeds)
    return any(op.definition is ops.guard and op.inputs[0] not in fed for op in lowered.ops)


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

    def bounds_of(self, x: Variable) -> list[tuple[Any, Any]]:
        return [(guard.attrs["low"], guard.attrs["high"]) for guard in self.guards.get(x, ())]


def _range(bounds: Sequence[tuple[Any, Any]], dtype: DType, sizes: Sizes) -> tuple[float, float]:
    """What all the checks allow, without negative indices."""
    bounds = [substitute(pair, sizes.symbols) for pair in bounds]
    low, high = max(low for low, _ in bounds), min(high for _, high in bounds)
    return (0 if dtype.kind == "i" and low < 0 <= high else low), high


def _carried(op: Op) -> Sequence[Variable]:
    return op.inputs if op.definition is ops.cast else carried(op)


class _Input(NamedTuple):
    name: str
    dtype: DType
    shape: Shape
    bounds: Sequence[tuple[Any, Any]]
    is_interpreted: bool
    integers: tuple[int, int]

    def values(
        self,
        sizes: Sizes,
        generator: np.random.Generator,
        floats: tuple[float, float] | None,
        integers: tuple[int, int] | None,
    ) -> Array:
        shape, kind = sizes.of(self.shape), self.dtype.kind
        if math.prod(shape) > _MOST_ELEMENTS:
            raise NoFeedError(f"{self.name!r} is too large to make up values for; pass a feed")
        is_flag = kind == "b" or "mask" in self.name.lower()
        values: Array
        if self.bounds and kind != "b":
            low, high = _range(self.bounds, self.dtype, sizes)
            if kind == "i":
                low = max(low, np.iinfo(self.dtype).min)
                high = max(low, min(high, np.iinfo(self.dtype).max))
                values = generator.integers(math.ceil(low), math.floor(high), shape, endpoint=True)
            else:
                low = max(low, min(high, 0) - 1)
                values = low + generator.uniform(0.05, 0.95, shape) * min(high - low, 1 + abs(low))
        elif is_flag or (kind == "i" and self.is_interpreted and not integers):
            values = np.array(generator.random(shape) < (1 if integers == (1, 1) else 0.7))
            if len(shape) > 1:  # Attention over no position at all has no meaning.
                values[..., :1] = True
        elif kind == "i":
            values = generator.integers(*(integers or self.integers), shape, endpoint=True)
        else:
            values = generator.uniform(*floats, shape) if floats else generator.normal(size=shape)
        return np.asarray(values, self.dtype)
