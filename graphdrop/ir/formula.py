"""Traces a formula into a scratch graph, and inlines what it finds into another graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from graphdrop.base.arguments import checked_integer
from graphdrop.base.philox import STREAM_BITS
from graphdrop.ir.graph import Graph
from graphdrop.ir.implicit import (
    FOR_TEST,
    KEEP_DROPOUT,
    MODE,
    STREAMS,
    TRAIN,
    WEIGHTS,
    Closure,
    Needs,
    explicit,
    has_mode,
    in_test_clone,
    is_composite,
    own_mode,
)
from graphdrop.ir.nested import body_in
from graphdrop.ir.op import Op, Origin, needed_ops, nested_ops
from graphdrop.ir.program import Program
from graphdrop.ir.scope import Building, current_origin, target_graph, target_program
from graphdrop.ir.sizes import Requirement
from graphdrop.ir.types import TensorType
from graphdrop.ir.variable import Variable

if TYPE_CHECKING:
    from graphdrop.ir.definition import OpDef

_IN_A_FORMULA = Origin("a formula")
# Past the streams that a formula takes, and small enough for it to do arithmetic on.
_TRIAL_STREAM = 1 << 10


class Formula(Graph):
    """Ops on stand-ins for inputs of the given types. It is their program, as far as they know.

    With a composite op's `attrs`, it hands out that op's mode, streams and weights. Without, it
    makes them up and counts them, and given a `program` it also declares the weights there.
    """

    def __init__(
        self,
        types: Sequence[TensorType],
        attrs: Mapping[str, Any] | None = None,
        program: Program | None = None,
    ) -> None:
        super().__init__()
        self.inputs = self.stand_ins(types)
        self.results: tuple[Any, ...] = ()
        self.requirements: list[Requirement] = []
        self.program = program
        self.declared: list[Variable] = []
        # Whether it gives some op a stream by hand.
        self.sets_streams = False
        self._is_closed = attrs is not None and is_composite(attrs)
        self._closure = Closure.of(attrs) if attrs and self._is_closed else Closure()
        if self._closure.weights > len(types):
            raise ValueError(f"{len(types)} inputs cannot hold {self._closure.weights} weights")
        self.arguments = self.inputs[: len(types) - self._closure.weights]
        self._weights: list[TensorType] = []
        self._streams, self._asks_mode, self._has_modes = 0, False, False

    def trace(
        self, function: Callable[..., Any], attrs: Mapping[str, Any], origin: Origin = _IN_A_FORMULA
    ) -> Formula:
        """Call `function` on the stand-ins, and keep what it returns as `results`."""
        with Building(self, origin):
            self.results = as_tuple(function(*self.arguments, **explicit(attrs)))
        if len(self._weights) < self._closure.weights:
            raise self._has_changed("weights")
        return self

    def inline(
        self,
        inputs: Sequence[Variable],
        wanted: Sequence[Variable] | None = None,
        known: Iterable[tuple[Variable, Variable]] = (),
        deep: Callable[[Op], bool] | None = None,
    ) -> tuple[Variable, ...]:
        """Add these ops on `inputs` to the current graph, and return their results there.

        With `wanted`, add only what those values need. `known` pairs others with their twins.
        The composite ops for which `deep` holds are inlined too.
        """
        graph, origin = target_graph(inputs), current_origin()
        values = dict(zip(self.inputs, map(graph.var, inputs), strict=True)) | dict(known)
        for op in self.live_ops if wanted is None else needed_ops(self._ops, wanted):
            if op.outputs and op.outputs[0] in values:
                continue
            operands = [values[x] for x in op.inputs]
            if deep and op.is_composite and deep(op):
                outputs = formula_of(op).inline(operands, deep=deep)
            else:
                outputs = graph.append(op.definition, operands, op.attrs, origin)
            values.update(zip(op.outputs, outputs, strict=True))
        return tuple(values[y] for y in (self.results if wanted is None else wanted))

    @property
    def live_ops(self) -> list[Op]:
        """The ops behind the results and the writes to state."""
        return needed_ops(self._ops, self.results, {op for op in self._ops if op.signature.writes})

    @property
    def needs(self) -> Needs:
        # A formula that settles everything itself keeps its ops' modes in every clone.
        is_open = bool(self._asks_mode or self._streams or self._weights)
        return Needs(is_open and self._has_modes, self._streams, tuple(self._weights))

    def append(
        self,
        definition: OpDef,
        inputs: Sequence[Variable],
        attrs: Mapping[str, Any],
        origin: Origin,
        names: Sequence[str] = (),
    ) -> tuple[Variable, ...]:
        """Names are dropped, since a formula is built once for each use of its op."""
        if definition.is_open:
            inputs, attrs = closed(self, definition, inputs, attrs)
            self._has_modes |= has_mode(attrs)
            if (mode := self._closure.mode) in (FOR_TEST, KEEP_DROPOUT):
                types = [x.type for x in inputs]
                attrs = in_test_clone(definition, types, attrs, mode == KEEP_DROPOUT)
        return super().append(definition, inputs, attrs, origin)

    def _twin(self, variable: Variable) -> Variable:
        raise ValueError(
            f"a formula cannot read {variable!r}, built at {variable.location}; pass it as an input"
        )

    def require(self, requirement: Requirement) -> None:
        self.requirements.append(requirement)

    def take_mode(self) -> str:
        self._asks_mode = True
        return self._closure.mode or TRAIN

    def take_streams(self, count: int) -> int:
        streams, self._streams = self._closure.streams, self._streams + count
        if self._is_closed and self._streams > len(streams):
            if self.program is None:
                raise self._has_changed("dropouts")
            return self.program.take_streams(count)
        return streams.start + self._streams - count

    def reserve_stream(self, stream: int) -> None:
        # One that it took itself is only being used again, as by `dropout_mask`.
        self.sets_streams |= stream >= self._streams

    def take_weight(self, type: TensorType, declare: Callable[[], Variable]) -> Variable:
        position = len(self.arguments) + len(self._weights)
        self._weights.append(type)
        if self._is_closed:
            if len(self._weights) > self._closure.weights or self.inputs[position].type != type:
                raise self._has_changed("weights")
            return self.inputs[position]
        if self.program is not None:
            with Building(self.program):
                self.declared.append(declare())
        return self.stand_ins([type])[0]

    @property
    def declares_in(self) -> Program | None:
        """The program in which the layers are to make their weights, unless that is not now."""
        return None if self._is_closed else self.program

    def _has_changed(self, what: str) -> ValueError:
        return ValueError(
            f"the op was built with other {what} than it now asks for; a formula must call the "
            "same layers every time"
        )


def formula_of(op: Op) -> Formula:
    """The op's formula, one level deep. Its values last only as long as it does."""
    return Formula([x.type for x in op.inputs], op.attrs).trace(
        op.definition.function, op.attrs, op.origin
    )


def leaves(ops: Iterable[Op]) -> Iterator[Op]:
    """`nested_ops`, with those of its formula in place of each composite one."""
    for op in nested_ops(ops):
        if op.is_composite:
            formula = formula_of(op)
            yield from leaves(formula.live_ops)
        else:
            yield op


def stored(type: TensorType, declare: Callable[[], Variable]) -> Variable:
    """A layer's weight: what `declare` makes in the program or, in a formula, its stand-in."""
    graph = target_graph()
    return graph.take_weight(type, declare) if isinstance(graph, Formula) else declare()


def declaring_program() -> Program | None:
    """The program that new weights go to. None while a formula only runs on stand-ins."""
    graph = target_graph()
    return graph.declares_in if isinstance(graph, Formula) else target_program()


def closed(
    graph: Program | Formula,
    definition: OpDef,
    inputs: Sequence[Variable],
    attrs: Mapping[str, Any],
) -> tuple[list[Variable], dict[str, Any]]:
    """An op's inputs and attributes, with all that it leaves open taken from `graph`."""
    inputs, attrs, types = list(inputs), dict(attrs), [x.type for x in inputs]
    for op in body.ops if (body := body_in(attrs)) else ():  # It reserves their streams.
        closed(graph, op.definition, op.inputs, op.attrs)
    if attrs.get("is_test", False) is None:
        attrs["is_test"] = graph.take_mode() != TRAIN
    if takes_stream(definition, types, attrs):
        if attrs["stream"] is None:
            attrs["stream"] = graph.take_streams(1)
        else:
            graph.reserve_stream(checked_integer("stream", attrs["stream"], STREAM_BITS))
    if STREAMS in attrs:
        graph.reserve_stream(Closure.of(attrs).streams.stop - 1)
    if not definition.is_custom or is_composite(attrs):
        return inputs, attrs
    needs, implicit = _needs(definition, types, attrs), dict[str, Any]()
    if needs.mode:
        implicit[MODE] = graph.take_mode()
    if needs.streams:
        implicit[STREAMS] = graph.take_streams(needs.streams), needs.streams
    if needs.weights:
        implicit[WEIGHTS] = len(needs.weights)
        inputs += _weights(graph, definition, types, attrs, needs)
    return inputs, attrs | implicit


def takes_stream(definition: OpDef, types: Sequence[TensorType], attrs: Mapping[str, Any]) -> bool:
    """Whether the op's attribute `stream` is a mask's: a user's is if it reaches a dropout."""
    if not definition.is_custom or "stream" not in attrs:
        return "stream" in attrs
    trial = explicit(attrs) | {"stream": _TRIAL_STREAM}
    trial |= {} if own_mode(attrs) is None else {"is_test": False}
    try:
        return definition.infer(types[: len(types) - attrs.get(WEIGHTS, 0)], trial).sets_streams
    except Exception:  # A formula that means something else by it may fail in any way.
        return False


def _needs(definition: OpDef, types: Sequence[TensorType], attrs: Mapping[str, Any]) -> Needs:
    """What the formula needs in either of its own modes, since a clone may switch them."""
    needs = other = definition.infer(types, attrs).needs
    if (is_test := own_mode(attrs)) is not None:
        with suppress(Exception):  # It is for such a clone to report.
            other = definition.infer(types, {**attrs, "is_test": not is_test}).needs
    if other.weights != needs.weights:
        raise ValueError("its formula must declare the same weights whatever is_test is")
    return Needs(needs.mode or other.mode, max(needs.streams, other.streams), needs.weights)


def _weights(
    graph: Program | Formula,
    definition: OpDef,
    types: Sequence[TensorType],
    attrs: Mapping[str, Any],
    needs: Needs,
) -> list[Variable]:
    """Only the formula's layers know how to name and start the weights, so it runs once more."""
    program, declared = graph if isinstance(graph, Program) else graph.declares_in, []
    if program is not None:
        formula = Formula(types, program=program)
        declared = formula.trace(definition.function, attrs, current_origin()).declared
    if isinstance(graph, Program):
        return declared
    return [graph.take_weight(type, partial(declared.pop, 0)) for type in needs.weights]


def as_tuple(results: Any) -> tuple[Any, ...]:
    if isinstance(results, Variable | TensorType):
        return (results,)
    return () if results is None else tuple(results)
