"""Expands the ops that a run needs into primitives."""

from __future__ import annotations

from collections.abc import (
    Callable,
    Collection,
    Container,
    Hashable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from graphdrop import ops
from graphdrop.base.garbage import collection_paused
from graphdrop.ir.attributes import attrs_key
from graphdrop.ir.definition import OpDef
from graphdrop.ir.graph import Graph
from graphdrop.ir.op import Op, Origin, needed_ops, nested_ops
from graphdrop.ir.program import Program
from graphdrop.ir.scope import Building
from graphdrop.ir.sizes import Dim, Requirement, Size, substitute, symbols_in
from graphdrop.ir.types import INT64, TensorType
from graphdrop.ir.variable import Variable
from graphdrop.ops.opaque import refuse_opaque
from graphdrop.transforms.attention import find_attention
from graphdrop.transforms.loops import lower_scan
from graphdrop.transforms.outlining import Finder, Outline, outline
from graphdrop.transforms.pruning import pruned, with_loops_cut_down

# Says which formulas to leave whole, for a consumer that has its own form of them.
Keep = Callable[[OpDef, Sequence[Variable], Mapping[str, Any]], bool]

# For the ops that programs spell out, what finds them there.
_FINDERS: dict[OpDef, Finder] = {ops.attention: find_attention}


@dataclass(frozen=True)
class Lowered:
    """One run's work. The `assign` ops come last, and no two ops compute the same thing."""

    ops: list[Op]
    feeds: list[Variable]
    state: list[Variable]
    results: list[Variable]
    # What must hold of the fed sizes, each with the program's op that needs it.
    requirements: list[tuple[Requirement, Op]]
    # Its ops last only as long as the graph that they are part of.
    graph: Graph
    # The patterns that could not be taken whole, each with the reason.
    declined: Sequence[str] = ()
    # If not "", it names this work in the disk cache. A copy with any change has none.
    key: str = field(default="", init=False)


@collection_paused()
def lower(
    program: Program,
    fetches: Sequence[Variable],
    keep: Keep | None = None,
    update: bool = True,
    whole: Collection[OpDef] = (),
    given: Sequence[Variable] = (),
) -> Lowered:
    """The primitives that compute `fetches` and, in training, the state's `update`.

    The `whole` ops, which a device takes as they are, stay so and replace their patterns. The
    results that are `given` are taken as feeds.
    """
    update = update and not program.is_test
    skipped = {value.producer for value in given}
    others = [op for op in program.ops if op not in skipped]
    named = program.needed_ops(fetches) if update else needed_ops(others, fetches)
    named = list(with_loops_cut_down(named, fetches))
    declarations = [*program.needed_declarations(named, fetches), *given]
    if keep is None:
        refuse_opaque(nested_ops(named), declarations)
    requirements = [(need, op) for op in named for need in op.signature.requirements]
    equal = unify(need for need, _ in requirements)
    finders = [(each, find) for each, find in _FINDERS.items() if each in whole]
    outlined = outline(program.ops, named, fetches, finders) if finders else Outline({}, [])
    graph = Expansion(
        lambda each, *use: each in whole or bool(keep and keep(each, *use)), narrow=keep
    )
    values: dict[Variable, Variable] = {}

    def new(old: Any) -> Any:
        return values[old] if isinstance(old, Variable) else substitute(old, equal)

    for old in declarations:
        type = TensorType(old.dtype, substitute(old.shape, equal))
        values[old] = graph.declare(
            old.name, type, old.kind if old.is_stored else "input", old.location
        )
    for op in named:
        attrs = {key: substitute(value, equal) for key, value in op.attrs.items()}
        with Building(graph, op.origin):
            if op in outlined.replacements:
                outputs: Sequence[Variable] = [outlined.replacements[op](new)]
            else:
                outputs = graph.append(op.definition, [*map(new, op.inputs)], attrs, op.origin)
        values.update(zip(op.outputs, outputs, strict=True))
    results = [values[fetch] for fetch in fetches]
    # A gradient that repeats a forward op does not repeat its write.
    assigns = [op for op in graph.ops if op.writes and update and op.role != "backward"]
    needed = graph.prune(results, set(assigns))
    work = [op for op in needed if op.definition is not ops.assign] + assigns
    read = {*results, *(x for op in work for x in op.inputs)}
    declared = [
        twin
        for old, twin in values.items()
        if twin.name == old.name
        and twin.producer is None
        and (twin in read or symbols_in(old.shape))
    ]
    feeds = [variable for variable in declared if variable.kind == "input"]
    state = [variable for variable in declared if variable.is_stored]
    return Lowered(work, feeds, state, results, requirements, graph, outlined.declined)


def as_primitives(lowered: Lowered) -> Lowered:
    """The same run, with the ops that were left whole expanded too."""
    graph, given = Expansion(), lowered.feeds + lowered.state
    values = {x: graph.declare(x.name, x.type, x.kind, x.location) for x in given}
    for op in lowered.ops:
        with Building(graph, op.origin):
            inputs = [values[x] for x in op.inputs]
            outputs = graph.append(op.definition, inputs, op.attrs, op.origin)
        values.update(zip(op.outputs, outputs, strict=True))
    feeds, state, results = (
        [values[x] for x in old] for old in (lowered.feeds, lowered.state, lowered.results)
    )
    return replace(lowered, ops=graph.ops, feeds=feeds, state=state, results=results, graph=graph)


class Expansion(Graph):
    """A graph that replaces each formula by its primitives as it is added.

    An op on float16 is computed in float32, unless the consumer takes it `narrow`, as it is.
    """

    def __init__(
        self, keep: Keep | None = None, widens_primitives: bool = True, narrow: Keep | None = None
    ) -> None:
        super().__init__()
        self._narrow = narrow
        self._keep, self._widens_primitives = keep, widens_primitives
        self._built: dict[Hashable, tuple[Variable, ...]] = {}
        # In a loop's body, the input that stands for the run's seed.
        self._seed: Variable | None = None
        self._is_outlining = False

    @contextmanager
    def outlining(self) -> Iterator[list[Op]]:
        was_outlining, self._is_outlining = self._is_outlining, True
        try:
            with self.recording() as added:
                yield added
        finally:
            self._is_outlining = was_outlining

    def append(
        self,
        definition: OpDef,
        inputs: Sequence[Variable],
        attrs: Mapping[str, Any],
        origin: Origin,
        names: Sequence[str] = (),
    ) -> tuple[Variable, ...]:
        if self._is_outlining:
            return super().append(definition, inputs, attrs, origin)
        if definition is ops.run_seed and self._seed is not None:
            return (self._seed,)
        if definition is ops.assign:
            inputs = _unwidened(*inputs)
        # Even masks can be merged: their stream is among the attributes. This is how the
        # backward pass comes to read the forward pass's bits.
        key = (definition, tuple([x.name for x in inputs]), attrs_key(attrs) if attrs else ())
        if (results := self._built.get(key)) is None:
            may_widen = self._widens_primitives or not definition.is_primitive
            widens = may_widen and definition.widens(inputs, attrs)
            is_lowest = definition.is_primitive and definition is not ops.scan
            if widens and not self._stays_narrow(definition, inputs, attrs):
                results = definition.widened(
                    lambda wide, attrs: self.append(definition, wide, attrs, origin), inputs, attrs
                )
            elif is_lowest or (self._keep and self._keep(definition, inputs, attrs)):
                results = super().append(definition, inputs, attrs, origin)
            elif definition is ops.scan:
                with Building(self, origin):
                    results = lower_scan(inputs, attrs, *self._for_a_turn())
            else:
                results = definition.expand(inputs, attrs)
            self._built[key] = results
        return results

    def prune(self, wanted: Sequence[Variable], roots: Container[Op]) -> list[Op]:
        """Keep only the ops behind these, with each loop cut down to what is needed of it."""
        needed, self._ops = pruned(self._ops, wanted, roots), []
        self._built.clear()
        for op in needed:
            self.enter_op(op)
        return needed

    def _for_a_turn(self) -> tuple[Expansion, Variable]:
        """A graph for a loop's body, and the input that is the seed there."""
        turn = Expansion(widens_primitives=self._widens_primitives)
        (turn._seed,) = turn.stand_ins([TensorType(INT64, ())])
        return turn, turn._seed

    def _stays_narrow(
        self, definition: OpDef, inputs: Sequence[Variable], attrs: Mapping[str, Any]
    ) -> bool:
        is_mixed = len({x.dtype for x in inputs if x.dtype.kind == "f"}) > 1
        return bool(self._narrow and not is_mixed and self._narrow(definition, inputs, attrs))


def _unwidened(target: Variable, value: Variable) -> tuple[Variable, Variable]:
    """An update formula sees float16 state as float32; the write goes to the state itself."""
    stored = target.producer.inputs[0] if target.producer else target
    return stored, value.astype(stored.dtype)


def unify(requirements: Iterable[Requirement]) -> dict[str, Dim]:
    """Stand-ins for the sizes that must equal others, so that equal shapes look equal."""
    equal: dict[str, Dim] = {}
    for left, relation, right, _ in requirements:
        left, right = substitute((left, right), equal)
        for old, new in ((right, left), (left, right)):
            name = old.name if isinstance(old, Size) else None
            if relation == "==" and name is not None and name not in symbols_in(new):
                equal = {key: substitute(size, {name: new}) for key, size in equal.items()}
                equal[name] = new
                break
    return equal
