"""Which of a program's run-time sizes count its examples, and what ties a row to its place.

The batch is the size on the inputs' first axes. If two of those meet in one input, as t and n do
in x [t, n, f] beside y [n], it is the one that the loss is averaged over.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

from graphdrop import ops
from graphdrop.ir.op import Op, needed_ops
from graphdrop.ir.primitive import Kind, kind_of
from graphdrop.ir.program import Program
from graphdrop.ir.sizes import Dim, Shape, Size, substitute, symbols_in
from graphdrop.ir.variable import Variable
from graphdrop.ops.primitives.slices import Span, spans
from graphdrop.ops.shards import SHARD
from graphdrop.transforms.lowering import lower, unify


@dataclass(frozen=True)
class BatchAxes:
    # Each input's shape, in which sizes that the ops require to be equal are the same.
    shapes: Mapping[str, Shape]
    # The sizes that count examples, the surest first. An int is one that the ops have fixed.
    sizes: Sequence[Dim]
    # Those that a matrix [batch, size] sums over. If it is square, they are the batch too.
    neighbours: Sequence[Dim]
    # Why the rows cannot be reordered or cut, if they cannot.
    obstacle: str | None
    # By their length, the constants and weights whose rows meet the batch's by position.
    tables: Mapping[int, str]

    @staticmethod
    def of(program: Program, averaged: Sequence[Variable]) -> BatchAxes:
        """For a program whose losses, or else metrics, come first in `averaged`."""
        return program.analysis(_batch_axes, *(x.name for x in averaged))


def _batch_axes(program: Program, *averaged: str) -> BatchAxes:
    return _Analysis(program, program.fetches(averaged)).result()


def averaged_sizes(loss: Variable, equal: Mapping[str, Dim], among: Sequence[Dim]) -> list[Dim]:
    """Those of `among` that all the terms of `loss` are summed over, or failing that any."""
    trained = set[Variable]()
    for op in needed_ops(loss.program.ops, [loss]):
        if any(x.is_stored or x in trained for x in op.inputs):
            trained.update(op.outputs)
    terms, pending, seen = [], [loss], {loss}
    while pending:
        x = pending.pop()
        symbols = symbols_in(substitute(x.shape, equal))
        if x.producer and (not symbols or _is_reduction(x.producer)):
            pending += [source for source in x.producer.inputs if source not in seen]
            seen.update(x.producer.inputs)
        # A sum of weights that only normalizes the loss is no term of it.
        elif symbols and (x in trained or not trained):
            terms.append(symbols)
    summed = [size for size in among if any(symbols_in(size) & term for term in terms)]
    return [size for size in summed if all(symbols_in(size) & term for term in terms)] or summed


class _Analysis:
    def __init__(self, program: Program, averaged: Sequence[Variable]) -> None:
        self.program = program
        needed = program.needed_ops(averaged)
        self.equal = unify(need for op in needed for need in op.signature.requirements)
        self.shapes = {x.name: self.shape(x) for x in program.inputs}
        self.lowered = lower(program, averaged, update=False)
        self.loss = averaged[0]

    def shape(self, x: Variable) -> Shape:
        shape: Shape = substitute(x.shape, self.equal)
        return shape

    def result(self) -> BatchAxes:
        sizes, others = self._sizes()
        batch = symbols_in(tuple(sizes))
        summed = {
            (shape[-2], shape[-1])
            for op in self.lowered.ops
            if op.definition is ops.dot and (shape := self.shape(op.inputs[0]))
        }
        neighbours = [other for other in others if any((size, other) in summed for size in sizes)]
        obstacle = self._derived_size(batch) or self._rivals(sizes) or self._sliced_input(batch)
        positions, tables = set[Variable](), self._fixed_tables(sizes)
        for op in self.lowered.ops:
            if not positions.isdisjoint(op.inputs) or op.is_random or self._counts(op, batch):
                positions.update(op.outputs)
            elif op.definition is ops.guard and batch & self._symbols(op.attrs["high"]):
                obstacle = f"the {op.attrs['what']} at {op.location} refers to rows by number"
            if (length := self._rows_by_position(op, batch, positions)) is not None:
                tables[length] = f"the array that is indexed at {op.location}"
        return BatchAxes(self.shapes, sizes, neighbours, obstacle, tables)

    def _sizes(self) -> tuple[list[Dim], list[Dim]]:
        """The sizes on first axes that are the batch's, and those that are not."""
        inputs = self.program.inputs
        sharded = [size for x in inputs for size in x.shape if symbols_in(size) == {SHARD}]
        if sharded:
            return [substitute(sharded[0], self.equal)], []
        first = _distinct(self.shapes[x.name][0] for x in inputs if symbols_in(x.shape[:1]))
        first = [size for size in first if isinstance(size, int) or size.name]
        # A fixed first axis, as in x [4, n] or mask [1, n], may leave the batch to a later one.
        later = _distinct(s for shape in self.shapes.values() for s in _named(shape)[:1])
        if not first:
            is_batch_fixed = len({x.shape[0] for x in inputs if x.shape not in ((), (1,))}) == 1
            first = [] if is_batch_fixed and not self._leads_with_one() else self._summed(later)
        rivals = {size for pair in self._pairs(_distinct(first + later)) for size in pair}
        chosen = self._summed(first) or self._summed([size for size in later if size in rivals])
        if not chosen:
            return first, []
        contests = (pair for pair in self._pairs(first + chosen) if set(pair) & set(chosen))
        beaten = {size for pair in contests for size in pair}
        sizes = _distinct(chosen + [size for size in first if size not in beaten])
        return sizes, [size for size in first if size not in sizes]

    def _leads_with_one(self) -> bool:
        return any(shape[:1] == (1,) and symbols_in(shape) for shape in self.shapes.values())

    def _summed(self, sizes: Sequence[Dim]) -> list[Dim]:
        return averaged_sizes(self.loss, self.equal, sizes)

    def _pairs(self, sizes: Sequence[Dim]) -> list[tuple[Dim, Dim]]:
        """The pairs of run-time sizes that some input has both of."""
        shapes = [_named(shape) for shape in self.shapes.values()]
        pairs = combinations(_distinct(sizes), 2)
        return [(a, b) for a, b in pairs if any(a in shape and b in shape for shape in shapes)]

    def _rivals(self, sizes: Sequence[Dim]) -> str | None:
        pairs = self._pairs(sizes)
        return "the batch could be either {} or {}".format(*pairs[0]) if pairs else None

    def _derived_size(self, batch: frozenset[str]) -> str | None:
        for name, shape in self.shapes.items():
            for size in shape:
                if isinstance(size, Size) and not size.name and size.symbols & batch:
                    return f"{name!r} has the size {size}, and so not one entry for each row"
        return None

    def _sliced_input(self, batch: frozenset[str]) -> str | None:
        """An input that counts only through a slice of the batch, such as x[:-1] or x[:100].

        One that also counts whole, as in mixup's x + x[::-1], is sliced only to pair examples.
        """
        # The slice behind each value that matters, or None if it matters whole.
        through: dict[Variable, Op | None] = dict.fromkeys(self.lowered.results)
        for op in reversed(self.lowered.ops):
            for found in [through[y] for y in op.outputs if y in through]:
                for x in op.inputs:
                    if x not in through or through[x]:
                        through[x] = op if self._picks_rows(op, batch) else found
        for x, cut in through.items():
            if cut and x.kind == "input" and batch & symbols_in(self.shape(x)):
                return f"the slice at {cut.location} picks rows of {x.name!r} by their place"
        return None

    def _picks_rows(self, op: Op, batch: frozenset[str]) -> bool:
        if op.definition is not ops.slice:
            return False
        shape = self.shape(op.inputs[0])
        slicing = {name: substitute(value, self.equal) for name, value in op.attrs.items()}
        return any(
            isinstance(size, Size) and size.name in batch and span != Span(0, 1, size)
            for size, span in zip(shape, spans(shape, **slicing), strict=True)
        )

    def _fixed_tables(self, sizes: Sequence[Dim]) -> dict[int, str]:
        """What may have fixed the batch's size, by having a row for each example."""
        constants = [op.outputs[0] for op in self.lowered.ops if op.definition is ops.constant]
        return {
            size: f"the constant at {x.location}" if x.producer else repr(x.name)
            for x in (*self.program.declarations, *constants)
            for size in x.shape
            if isinstance(size, int) and size in sizes
        }

    def _counts(self, op: Op, batch: frozenset[str]) -> bool:
        """Whether the op numbers the batch's rows."""
        is_iota = op.definition is ops.iota
        return is_iota and bool(batch & self._symbols(op.outputs[0].shape[op.attrs["axis"]]))

    def _rows_by_position(
        self, op: Op, batch: frozenset[str], positions: set[Variable]
    ) -> int | None:
        """The table's length, if the op is `table[:n]` or `table[arange(n)]`."""
        lengths: list[Dim] = []
        if op.definition is ops.slice:
            pairs = zip(self.shape(op.inputs[0]), self.shape(op.outputs[0]), strict=True)
            lengths = [whole for whole, part in pairs if batch & symbols_in(part)]
        elif op.definition is ops.take and op.inputs[1] in positions:
            lengths = [self.shape(op.inputs[0])[op.attrs["axis"]]]
        return next((length for length in lengths if isinstance(length, int)), None)

    def _symbols(self, size: Dim) -> frozenset[str]:
        return symbols_in(substitute(size, self.equal))


def _is_reduction(op: Op) -> bool:
    return kind_of(op) is Kind.REDUCTION or op.definition is ops.reduce_mean


def _named(shape: Shape) -> list[Dim]:
    return [size for size in shape if isinstance(size, Size) and size.name]


def _distinct(sizes: Iterable[Dim]) -> list[Dim]:
    return list(dict.fromkeys(sizes))
