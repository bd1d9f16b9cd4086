"""One op in a graph: what it applies to what, and where it came from."""

from __future__ import annotations

import sys
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from graphdrop.ir import printing
from graphdrop.ir.implicit import MODE, TRAIN, Needs, is_composite, own_mode
from graphdrop.ir.nested import body_in
from graphdrop.ir.sizes import Requirement, symbols_in
from graphdrop.ir.types import TensorType

if TYPE_CHECKING:
    from graphdrop.ir.body import Body
    from graphdrop.ir.definition import OpDef
    from graphdrop.ir.variable import Variable

Role = Literal["forward", "backward", "update"]


class Origin(NamedTuple):
    """Why an op exists. Ops built on behalf of another inherit its location."""

    location: str = ""
    role: Role = "forward"
    # The name of the result that a backward op differentiates, or the loss an update lowers.
    serves: str | None = None
    # Tidying it would harm the file it came from: it is part of one node, or of a fused pattern.
    is_sealed: bool = False


class Signature(NamedTuple):
    """What an op's definition implies for given input types and attributes."""

    results: tuple[TensorType, ...]
    requirements: tuple[Requirement, ...]
    is_random: bool
    writes: tuple[int, ...]
    needs: Needs = Needs()
    # Its formula gives some op a stream by hand.
    sets_streams: bool = False


@dataclass(frozen=True, slots=True, weakref_slot=True, eq=False)
class Op:
    """An application of an op definition. Ops never change; passes build new ones."""

    definition: OpDef
    inputs: tuple[Variable, ...]
    outputs: tuple[Variable, ...]
    attrs: Mapping[str, Any]
    origin: Origin
    signature: Signature

    @property
    def type(self) -> str:
        return self.definition.name

    @property
    def role(self) -> Role:
        return self.origin.role

    @property
    def location(self) -> str:
        """The user's file and line that built this op."""
        return self.origin.location

    @property
    def is_test(self) -> bool | None:
        """The op's mode, or None if it acts the same in both."""
        if body := self.body:
            modes = [op.is_test for op in body.ops if op.is_test is not None]
            return all(modes) if modes else None
        if (is_test := own_mode(self.attrs)) is None and MODE in self.attrs:
            return self.attrs[MODE] != TRAIN and not self.is_random
        return is_test

    @property
    def body(self) -> Body | None:
        """What a loop does in each turn, with `inputs`, `ops` and `results`."""
        return body_in(self.attrs)

    @property
    def is_composite(self) -> bool:
        """Whether its formula calls layers that take their mode, streams or weights from it."""
        return is_composite(self.attrs)

    @property
    def is_random(self) -> bool:
        return self.signature.is_random

    @property
    def writes(self) -> list[Variable]:
        """The state that a training run of this op updates."""
        return [self.inputs[position] for position in self.signature.writes]

    @property
    def symbols(self) -> frozenset[str]:
        """The run-time sizes that the op's attributes mention."""
        return symbols_in(tuple(self.attrs.values()))

    def __setstate__(self, fields: list[Any]) -> None:
        Op.__init__(self, *fields)  # That of `dataclasses` takes twice as long over a cached plan.

    def __repr__(self) -> str:
        return printing.format_op(self, arrays={})


def needed_ops(
    ops: Sequence[Op], wanted: Iterable[Variable], roots: Container[Op] = ()
) -> list[Op]:
    """Those of `ops`, in order, that are `roots` or that `wanted` and the roots depend on."""
    live, needed = set(wanted), []
    for op in reversed(ops):
        if op in roots or not live.isdisjoint(op.outputs):
            needed.append(op)
            live.update(op.inputs)
    return needed[::-1]


def downstream(ops: Sequence[Op], sources: Iterable[Variable]) -> set[Variable]:
    """`sources`, and the results of `ops` that depend on any of them."""
    reached = set(sources)
    for op in ops:
        if not reached.isdisjoint(op.inputs):
            reached.update(op.outputs)
    return reached


def nested_ops(ops: Iterable[Op]) -> Iterator[Op]:
    """`ops`, each loop followed by the ops of its body, to any depth."""
    for op in ops:
        yield op
        if body := op.body:
            yield from nested_ops(body.ops)


def user_location() -> str:
    """The innermost line on the call stack that is not graphdrop's own."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("graphdrop", "contextlib"):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return "an unknown line"
