"""The pass that makes a program data-parallel, and the one that undoes it.

An op that ranks can run on their own rows stays as it is, but for its mask's offset. Any other
is replaced by its formula, until the reductions over the batch stand alone and can be followed
by an all-reduce. Those of gradients wait until the backward pass is over, and share buckets.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from graphdrop import ops
from graphdrop.base.errors import located
from graphdrop.distributed.collectives import all_reduce, by_mode
from graphdrop.distributed.sharding import (
    Partial,
    Status,
    obstacle_in_loop,
    outcome,
    past_other_ranks,
    per_row,
    rows_in_order,
)
from graphdrop.ir.attributes import attrs_key
from graphdrop.ir.formula import Formula
from graphdrop.ir.implicit import in_test_clone, own_mode
from graphdrop.ir.op import Op, needed_ops
from graphdrop.ir.program import Program
from graphdrop.ir.scope import Building
from graphdrop.ir.sizes import Dim, Size, product, substitute, symbol, symbols_in
from graphdrop.ir.types import TensorType
from graphdrop.ir.variable import Variable
from graphdrop.ops.shards import SHARD, SHARD_START, SHARD_TOTAL, has_shard
from graphdrop.optimizer import losses
from graphdrop.rewrite import Skip, rule
from graphdrop.rewrite.bodies import in_bodies
from graphdrop.rewrite.rules import opened
from graphdrop.transforms.batch_axes import averaged_sizes
from graphdrop.transforms.lowering import unify

# Large enough for latency not to matter, and small beside the memory that a large model needs.
BUCKET_ELEMENTS = 1 << 23


def is_data_parallel(program: Program) -> bool:
    return any(
        op.definition is all_reduce or not op.symbols.isdisjoint((SHARD_START, SHARD_TOTAL))
        for op in program.ops
    )


def split_batch(program: Program, batch: Size | None = None) -> Program:
    """The program for one rank's rows of the run-time size `batch`. It needs no MPI to build."""
    if is_data_parallel(program):
        return program.clone()
    program = in_bodies(program, opened)  # No formula in a loop can be taken apart later.
    equal = unify(needed for op in program.ops for needed in op.signature.requirements)
    renamed = dict.fromkeys(_batch_symbols(program, batch, equal), symbol(SHARD))
    sizes = {name: substitute(size, renamed) for name, size in equal.items()} | renamed
    return _Parallelizer(program, sizes).run()


def single_process(program: Program) -> Program:
    """A data-parallel program as one that takes the whole batch and needs no MPI."""
    if not is_data_parallel(program):
        return program.clone()
    program, batch = _without_collectives(program), symbol(program.fresh_size())
    sizes: dict[str, Dim] = {SHARD: batch, SHARD_START: 0, SHARD_TOTAL: batch}
    new = _with_sizes(program, sizes)
    for op in program.ops:
        new.adopt(op, attrs=_substituted(op.attrs, sizes))
    new.keep_outputs(program.outputs, like=program)
    return new


@rule(all_reduce, by_mode, preserves_values=True)
def _without_collectives(op: Op) -> Sequence[Variable] | Skip:
    if op.definition is all_reduce:
        return op.inputs
    return op.inputs[1:] if op.is_test else Skip("a test clone will need its test form")


def _batch_symbols(program: Program, batch: Size | None, equal: Mapping[str, Dim]) -> set[str]:
    shapes = [substitute(x.shape, equal) for x in program.inputs]
    if batch is None:
        leading = {size for shape in shapes for size in shape[:1]}
        candidates = leading.difference(size for shape in shapes for size in shape[1:])
        # With x [t, n, f] and y [n], or x [n, f] and mask [1, n], the loss tells the batch.
        summed = {size for y in losses(program) for size in averaged_sizes(y, equal, [*leading])}
        if len(summed) == 1 and not candidates & summed:
            candidates = summed
    elif isinstance(batch, Size) and any(batch in x.shape for x in program.inputs):
        candidates = {substitute(batch, equal)}
    else:
        raise TypeError(
            f"batch must be an input's run-time size, such as x.shape[1], not {batch!r}"
        )
    names = {size.name for size in candidates if isinstance(size, Size) and size.name}
    if not names:
        raise ValueError(
            f"data_parallel found no batch to split among the inputs {program.inputs}. Its size "
            "must be free to vary: declare it as None and, unless it comes first, pass batch="
        )
    taken = symbols_in(tuple(shapes)).intersection((SHARD, SHARD_START, SHARD_TOTAL)) - names
    if taken:
        raise ValueError(f"data_parallel needs the name {min(taken)!r}; rename that input's size")
    return names


def _with_sizes(program: Program, sizes: Mapping[str, Dim]) -> Program:
    """`program.blank`, with other names for its inputs' sizes."""
    names = {old: new for old, new in sizes.items() if isinstance(new, Size) and new.name}
    new = program.blank([])
    for x in program.declarations:
        type = TensorType(x.dtype, substitute(x.shape, names))
        new.declare(x.name, type, x.kind, x.location).identity = x.identity
    return new


def _substituted(attrs: Mapping[str, Any], sizes: Mapping[str, Dim]) -> dict[str, Any]:
    return {key: substitute(value, sizes) for key, value in attrs.items()}


class _MixesRowsError(Exception):
    pass


class _Parallelizer:
    """Builds the new program. The ops that it is given are the old one's, or of their formulas."""

    def __init__(self, old: Program, sizes: Mapping[str, Dim]) -> None:
        self.old, self.sizes, self.new = old, sizes, _with_sizes(old, sizes)
        self.training = set(old.needed_ops(()))
        # A penalty on a gradient brings backward ops into test clones too.
        self.tested = old.clone(for_test=True).variables
        self.values = {x: self.new.var(x) for x in old.declarations}
        # These are all by the new program's values.
        self.statuses = {x: rows_in_order(self._type(x).shape) for x in self.values.values()}
        self.reduced: dict[Variable, Variable] = {}
        self.built: dict[Hashable, tuple[Variable, ...]] = {}

    def run(self) -> Program:
        old = self.old
        urgent = {op for op in old.ops if op.role == "forward" or self._makes_rows(op)}
        urgent.update(needed_ops(old.ops, (), urgent))
        waiting: list[Op] = []
        for op in old.ops:
            if op in urgent or self._is_ready(op):
                self._convert(op)
            else:
                waiting.append(op)
        # Only what every run needs may share a bucket, or one fetch would drag in the others.
        awaited = (x for op in waiting if op in self.training for x in op.inputs)
        for bucket in self._buckets(x for x in awaited if x in self.values):
            self._reduce(bucket)
        for op in waiting:
            self._convert(op)
        for y in (y for op in old.ops for y in op.outputs if not self._is_partial(y)):
            self._name(y)
        self.new.keep_outputs(old.outputs, like=old)
        return self.new

    def _makes_rows(self, op: Op) -> bool:
        return any(has_shard(self._type(y).shape) for y in op.outputs)

    def _is_ready(self, op: Op) -> bool:
        """Whether the op can be added with no all-reduce of its inputs."""
        if not all(x in self.values for x in op.inputs):
            return False
        return not any(map(self._is_partial, op.inputs)) or self._outcome(op) is not None

    def _convert(self, op: Op) -> None:
        try:
            with Building(self.new, op.origin):
                self._add(op)
        except _MixesRowsError:
            cause = f"it mixes the rows of the batch, and not by a sum, max or min\n  in {op!r}"
            if op.body and (inside := obstacle_in_loop(*self._given(op))):
                cause = f"they cannot meet inside a loop, and {inside}"
            reason = f"data_parallel cannot split this {op.type} among ranks: {cause}"
            raise located(ValueError(reason), op.location) from None
        # A gradient's pieces may stay partial until they are added up. They lose their names.
        self._settle(
            y
            for y in op.outputs
            if op.role == "forward" or not y.is_temporary or not self._is_only_read(y)
        )

    def _is_only_read(self, y: Variable) -> bool:
        return bool(self.old.readers(y)) and not self.old.is_output(y)

    def _add(self, op: Op) -> None:
        statuses = self._outcome(op)
        if statuses is None and any(map(self._is_partial, op.inputs)):
            self._settle(op.inputs)
            statuses = self._outcome(op)
        attrs = _substituted(op.attrs, self.sizes)
        moved = past_other_ranks(op.definition, self._types(op), attrs)
        if statuses is not None and moved is not None:
            self._emit(op, moved, statuses)
        elif op.definition.is_primitive:
            self._add_primitive(op, attrs)
        else:
            self._add_formula(op, attrs)

    def _add_primitive(self, op: Op, attrs: dict[str, Any]) -> None:
        """The primitives that have another form for a shard."""
        shape = self._type(op.outputs[0]).shape if op.outputs else ()
        if op.definition is ops.fill_constant and has_shard(attrs["value"]):
            count = substitute(attrs["value"], {SHARD: symbol(SHARD_TOTAL)})
            self._add_instead(op, attrs | {"value": count})
        elif attrs.get("allow_empty") is False:
            self._add_instead(op, attrs | {"allow_empty": True})
        elif op.definition is ops.iota and has_shard(length := shape[attrs["axis"]]):
            if length != per_row(length) * symbol(SHARD) or sum(map(has_shard, shape)) > 1:
                raise _MixesRowsError
            positions = ops.iota(**attrs) + symbol(SHARD_START) * per_row(length)
            self.values[op.outputs[0]], self.statuses[positions] = positions, rows_in_order(shape)
        else:
            raise _MixesRowsError

    def _add_formula(self, op: Op, attrs: dict[str, Any]) -> None:
        scratch = self._scratch(op)
        with Building(scratch):
            results = op.definition.expand(inputs := scratch.inputs, attrs)
            if own_mode(attrs) is False and (
                op not in self.training or op.outputs[0].name in self.tested
            ):
                attrs = in_test_clone(op.definition, self._types(op), attrs, keep_dropout=False)
                tested = scratch.append(op.definition, inputs, attrs, op.origin)
                results = tuple(
                    by_mode(*pair, is_test=False) for pair in zip(results, tested, strict=True)
                )
        self._add_scratch(op, scratch, results)

    def _add_instead(self, op: Op, attrs: dict[str, Any]) -> None:
        scratch = self._scratch(op)
        results = scratch.append(op.definition, scratch.inputs, attrs, op.origin)
        self._add_scratch(op, scratch, results)

    def _scratch(self, op: Op) -> Formula:
        """A graph in which to build a replacement, with stand-ins for the op's inputs."""
        scratch = Formula(self._types(op))
        self.values.update(zip(scratch.inputs, (self.values[x] for x in op.inputs), strict=True))
        return scratch

    def _add_scratch(self, op: Op, scratch: Formula, results: Sequence[Variable]) -> None:
        for step in needed_ops(scratch.ops, results, {step for step in scratch.ops if step.writes}):
            if step.definition is by_mode:  # Its status must not depend on which input it picks.
                self._settle(step.inputs)
            self._add(step)
        self.values.update(zip(op.outputs, (self.values[y] for y in results), strict=True))

    def _emit(self, op: Op, attrs: dict[str, Any], statuses: Sequence[Status]) -> None:
        if op.definition.is_internal:
            raise _MixesRowsError
        inputs = [self._value(x) for x in op.inputs]
        # A gradient's formula repeats parts of the forward one, whose results will do.
        key = (op.definition, tuple(x.name for x in inputs), attrs_key(attrs))
        is_original = any(x.program is self.old for x in (*op.inputs, *op.outputs))
        if is_original or key not in self.built:
            self.built[key] = self.new.append(op.definition, inputs, attrs, op.origin)
        self.values.update(zip(op.outputs, self.built[key], strict=True))
        self.statuses.update(zip(self.built[key], statuses, strict=True))

    def _settle(self, values: Iterable[Variable]) -> None:
        for x in values:
            if self._is_partial(x):
                self._reduce([self._value(x)])

    def _reduce(self, parts: Sequence[Variable]) -> None:
        status, producer = self.statuses[parts[0]], parts[-1].producer
        assert isinstance(status, Partial)
        assert producer is not None
        results = self.new.append(all_reduce, parts, {"function": status.function}, producer.origin)
        self.reduced.update(zip(parts, results, strict=True))
        self.statuses.update(dict.fromkeys(results))

    def _buckets(self, values: Iterable[Variable]) -> list[list[Variable]]:
        buckets: dict[Hashable, list[Variable]] = defaultdict(list)
        filled = Counter[Hashable]()
        for part in dict.fromkeys(self._value(x) for x in values if self._is_partial(x)):
            kind, size = (part.dtype, self.statuses[part]), product(part.shape)
            buckets[kind, filled[kind] // BUCKET_ELEMENTS].append(part)
            filled[kind] += size if isinstance(size, int) else 0
        return list(buckets.values())

    def _name(self, old: Variable) -> None:
        """Give the new form of an old value its name, so that it can be fetched."""
        value = self._value(old)
        if value.name in self.old.variables:
            assert old.producer is not None
            (value,) = self.new.append(ops.identity, [value], {}, old.producer.origin)
        self.new.rename(value, old)

    def _value(self, x: Variable) -> Variable:
        return self.reduced.get(self.values[x], self.values[x])

    def _outcome(self, op: Op) -> list[Status] | None:
        return outcome(op.definition, self._types(op), *self._given(op))

    def _given(self, op: Op) -> tuple[list[Status], dict[str, Any]]:
        statuses = [self.statuses[self._value(x)] for x in op.inputs]
        return statuses, _substituted(op.attrs, self.sizes)

    def _is_partial(self, x: Variable) -> bool:
        return isinstance(self.statuses[self._value(x)], Partial)

    def _type(self, x: Variable) -> TensorType:
        return TensorType(x.dtype, substitute(x.shape, self.sizes))

    def _types(self, op: Op) -> list[TensorType]:
        return [self._type(self.values[x]) for x in op.inputs]
