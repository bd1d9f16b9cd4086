"""The body of a loop: ops from some inputs to some results, closed over all that they read.

A body is built in the graph around it, where its layers find their weights, modes and streams.
It is then outlined, and each outer value that it reads becomes one more input.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from graphdrop.base.errors import located
from graphdrop.ir.attributes import attrs_key
from graphdrop.ir.graph import Graph, Lineage
from graphdrop.ir.nested import Nested
from graphdrop.ir.op import Op, Origin, needed_ops
from graphdrop.ir.program import Program
from graphdrop.ir.scope import Building, current_origin, target_graph
from graphdrop.ir.sizes import Dim, substitute, symbol, symbols_given_by, symbols_in
from graphdrop.ir.types import BOOL, TensorType
from graphdrop.ir.variable import Variable


def _own_type(x: Variable) -> TensorType:
    return x.type


class Body(Graph, Nested):
    """It never changes, so programs and their clones share it."""

    def __init__(
        self,
        inputs: Sequence[Variable],
        ops: Iterable[Op],
        results: Sequence[Variable],
        attrs_of: Callable[[Op], Mapping[str, Any]] | None = None,
        type_of: Callable[[Variable], TensorType] = _own_type,
    ) -> None:
        """A copy of `ops`, with other attributes, and other types of input, if given."""
        super().__init__()
        own: dict[Variable, Variable] = {}
        for x in inputs:
            own[x] = self.declare(x.name, type_of(x), "input", x.location)
        for op in ops:
            operands, names = [own[x] for x in op.inputs], [y.name for y in op.outputs]
            if attrs_of:
                self.append(op.definition, operands, dict(attrs_of(op)), op.origin, names)
            else:
                self._record(
                    op.definition, operands, dict(op.attrs), op.origin, op.signature, names
                )
            own.update(zip(op.outputs, self._ops[-1].outputs, strict=True))
        self.inputs, self.results = [own[x] for x in inputs], [own[y] for y in results]
        self.key, shapes = self._key(), tuple(x.shape for x in self.inputs)
        self.symbols = symbols_in(shapes).union(*(op.symbols for op in self._ops))

    @classmethod
    def outlined(
        cls, inputs: Sequence[Variable], ops: Sequence[Op], results: Sequence[Variable]
    ) -> tuple[Body, list[Variable]]:
        """Those of `ops` behind `results`, and the other values that they read: its last inputs."""
        ops = needed_ops(ops, results)
        own = {*inputs, *(y for op in ops for y in op.outputs)}
        read = dict.fromkeys([*(x for op in ops for x in op.inputs), *results])
        captured = [x for x in read if x not in own]
        return cls([*inputs, *captured], ops, results), captured

    @classmethod
    def traced(
        cls,
        function: Callable[..., Sequence[Variable]],
        inputs: Sequence[tuple[str, TensorType]],
    ) -> tuple[Body, list[Variable]]:
        """What `function` builds on stand-ins with these types, whose names have these prefixes."""
        graph, location = target_graph(), current_origin().location
        with graph.transaction():
            with graph.outlining() as ops:
                stand_ins = [
                    graph.declare(
                        graph.lineage.fresh(name, graph.variables), type, "result", location
                    )
                    for name, type in inputs
                ]
                results = [graph.var(y) for y in function(*stand_ins)]
            for op in ops:
                refuse_writes(op)
            outlined = cls.outlined(stand_ins, ops, results)
        graph.withdraw(ops, stand_ins)
        return outlined

    def __deepcopy__(self, memo: object) -> Body:
        return self

    def __repr__(self) -> str:
        return f"<Body of {len(self._ops)} ops>"

    def _key(self) -> Hashable:
        numbers = {value: number for number, value in enumerate(self._variables.values())}
        ops = (
            (op.definition, tuple([numbers[x] for x in op.inputs]), attrs_key(op.attrs))
            for op in self._ops
        )
        return tuple(x.type for x in self.inputs), *ops, tuple(numbers[y] for y in self.results)

    def substituted(self, sizes: Mapping[str, Dim]) -> Body:
        if self.symbols.isdisjoint(sizes):
            return self
        return self.with_attrs(
            lambda op: {key: substitute(value, sizes) for key, value in op.attrs.items()},
            lambda x: TensorType(x.dtype, substitute(x.shape, sizes)),
        )

    def with_attrs(
        self,
        attrs_of: Callable[[Op], Mapping[str, Any]],
        type_of: Callable[[Variable], TensorType] = _own_type,
    ) -> Body:
        return Body(self.inputs, self._ops, self.results, attrs_of, type_of)

    def inline(
        self, inputs: Sequence[Variable], origin_of: Callable[[Op], Origin] = lambda op: op.origin
    ) -> list[Variable]:
        """Add one turn on `inputs` to the current graph, and return its results there."""
        graph = target_graph(inputs)
        values = dict(zip(self.inputs, inputs, strict=True))
        for op in self._ops:
            operands = [values[x] for x in op.inputs]
            with Building(graph, origin := origin_of(op)):
                outputs = graph.append(op.definition, operands, op.attrs, origin)
            values.update(zip(op.outputs, outputs, strict=True))
        return [values[y] for y in self.results]

    def as_program(
        self, around: Program, weights: Mapping[Variable, Variable] | None = None
    ) -> tuple[Program, list[Variable]]:
        """One turn as a program, which passes can work on, and the twins of the inputs there.

        The inputs that `weights` maps to stored values of `around` are declared as those are.
        """
        program, weights = program_inside(around), weights or {}
        program.reserve_temporaries(self._variables)
        own: dict[Variable, Variable] = {}
        for x in self.inputs:
            like = weights.get(x, x)
            own[x] = program.declare(like.name, x.type, like.kind, like.location)
        for name in sorted(self.symbols - symbols_given_by(tuple(x.shape for x in self.inputs))):
            program.declare(f"#{name}", TensorType(BOOL, (symbol(name),)), "input", "")
        for op in self._ops:
            operands, names = [own[x] for x in op.inputs], [y.name for y in op.outputs]
            new = program._record(
                op.definition, operands, dict(op.attrs), op.origin, op.signature, names
            )
            own.update(zip(op.outputs, new.outputs, strict=True))
        program.outputs = [own[y] for y in self.results]
        return program, [own[x] for x in self.inputs]


def turn_of(loop: Op, around: Program) -> Program:
    """The body of a loop of `around`, as a program to look at."""
    assert loop.body is not None
    return loop.body.as_program(around)[0]


def program_inside(around: Program) -> Program:
    """An empty program with names of its own, but the state and the streams of `around`."""
    program = around.blank([])
    program.lineage = Lineage(around.lineage.counters)
    program._sizes = dict(around._sizes)
    return program


def refuse_writes(op: Op) -> None:
    if op.writes:
        reason = (
            f"a loop's body cannot update state, as this {op.type} does with "
            f"{op.writes[0].name!r}; carry the value instead, or put the op in test mode"
        )
        raise located(ValueError(reason), op.location)
