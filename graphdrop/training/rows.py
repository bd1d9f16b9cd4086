"""Runs a test program on a few rows at a time, where that provably changes no result.

The proof is data parallelism's: the parts are like ranks that have nothing to exchange.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from graphdrop.distributed.collectives import exchange
from graphdrop.distributed.parallelize import split_batch
from graphdrop.ir.op import Op, needed_ops, nested_ops
from graphdrop.ir.program import Program
from graphdrop.ir.sizes import Shape, Size, Sizes, product, symbol, symbols_in
from graphdrop.ir.types import Array
from graphdrop.ir.variable import Variable
from graphdrop.ops.checks import along
from graphdrop.ops.shards import SHARD, SHARD_TOTAL, has_shard
from graphdrop.optimizer import losses
from graphdrop.passes.prune import prune
from graphdrop.transforms.batch_axes import BatchAxes
from graphdrop.transforms.lowering import lower


class Footprint:
    """The bytes of the largest value that some ops compute from `inputs`."""

    def __init__(self, inputs: Sequence[Variable], ops: Sequence[Op]) -> None:
        self._inputs = inputs
        values = (y for op in nested_ops(ops) for y in op.outputs if symbols_in(y.shape))
        self._bytes = tuple({product(y.shape) * y.dtype.itemsize for y in values})

    def rows_within(self, limit: int, rows: int, feeds: Sequence[Array]) -> int:
        return max(limit * rows // max(self.of(feeds), 1), 1)

    def of(self, feeds: Sequence[Array]) -> int:
        # A feed of the wrong shape is for the run to report.
        symbols = dict.fromkeys(symbols_in(self._bytes), 1)
        for x, array in zip(self._inputs, feeds, strict=True):
            pairs = zip(x.shape, array.shape, strict=False)
            symbols |= {size.name: n for size, n in pairs if isinstance(size, Size) and size.name}
        return max(Sizes(symbols).of(self._bytes), default=0)


def batch_of(program: Program, fetches: Sequence[Variable]) -> Size | None:
    """The run-time size that counts rows, as the inputs behind `fetches` call it."""
    found = BatchAxes.of(program, losses(program) or fetches)
    read = program.needed_declarations(needed_ops(program.ops, fetches), fetches)
    for x in (x for x in read if x.kind == "input"):
        for size, unified in zip(x.shape, found.shapes[x.name], strict=True):
            if isinstance(size, Size) and unified in found.sizes[:1]:
                return size
    return None


@dataclass(frozen=True)
class Cut:
    """A `program` for the `SHARD` rows from `SHARD_START` on, with the masks that all rows get."""

    program: Program
    # The axis that has the rows, in each input that has any, and in each output.
    input_axes: Mapping[str, int]
    output_axes: Sequence[int]

    @staticmethod
    def of(test: Program, fetches: Sequence[str], batch: Size | None) -> Cut | None:
        """None if a row's results may depend on other rows."""
        try:
            program = split_batch(prune(test, fetches), batch)
        except ValueError:
            return None
        work = [*nested_ops(lower(program, program.outputs).ops)]
        # An offset moves a mask only along its first axis, and must not count the part's rows.
        masks = (
            (*op.attrs["shape"][1:], op.attrs["offset"])
            for op in work
            if op.is_random and not op.body
        )
        needs_all_rows = any(op.definition is exchange or SHARD_TOTAL in op.symbols for op in work)
        if needs_all_rows or any(map(has_shard, masks)):
            return None
        input_axes = {x.name: _rows_axis(x.shape) for x in program.inputs if has_shard(x.shape)}
        output_axes = [_rows_axis(y.shape) for y in program.outputs]
        if -1 in (*input_axes.values(), *output_axes):
            return None
        return Cut(program, input_axes, output_axes)

    def rows(self, feed: Mapping[str, Array]) -> int:
        """0 unless the arrays agree on it, which is then for a run on all of them to report."""
        lengths = {feed[name].shape[axis:][:1] for name, axis in self.input_axes.items()}
        return sum(lengths.pop()) if len(lengths) == 1 else 0


def parts(
    feed: Mapping[str, Array], axes: Mapping[str, int], rows: int, size: int
) -> Iterator[tuple[slice, dict[str, Array]]]:
    """Each run of up to `size` rows, and views of the feed there."""
    for start in range(0, rows, size):
        own = slice(start, min(start + size, rows))
        yield own, {**feed, **{name: feed[name][along(axis, own)] for name, axis in axes.items()}}


def _rows_axis(shape: Shape) -> int:
    sharded = [size for size in shape if has_shard(size)]
    return shape.index(sharded[0]) if sharded == [symbol(SHARD)] else -1
