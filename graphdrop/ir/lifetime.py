"""Lets a dropped graph be freed at once, with no wait for the garbage collector.

A graph holds its values, and a value that the user holds must keep its program alive. Strong
references both ways would be a cycle that pins the weights. So values know their graph weakly,
through its anchor, and a graph that is dropped takes itself apart. A program first leaves its
`Remains` with the anchor: they go with the last value, or become a program again when one of
the values is used.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from graphdrop.base.interruptions import fork_safe_lock
from graphdrop.ir.op import Op
from graphdrop.ir.variable import Variable

if TYPE_CHECKING:
    from graphdrop.ir.graph import Graph
    from graphdrop.ir.program import Program

_BYTES_WORTH_COLLECTING = 1 << 24

_reviving = fork_safe_lock()
# Only their values hold these, and strongly, so they do wait for the garbage collector.
_revived: weakref.WeakSet[Program] = weakref.WeakSet()


class Anchor:
    __slots__ = ("__weakref__", "find")

    def __init__(self, graph: Graph) -> None:
        self.find: Callable[[], Graph | None] = weakref.ref(graph)


class Orphan(Variable):
    """A value of a graph that was dropped. Asking for its producer brings a program back."""

    __slots__ = ()

    @property
    def producer(self) -> Op | None:  # type: ignore[override]
        self.program  # noqa: B018 (it makes this a plain Variable again, or raises)
        return self.producer if type(self) is Variable else None


def take_apart(values: Iterable[Variable], anchor: Anchor) -> None:
    """Cut the cycle between each of a graph's own values and its op."""
    for value in values:
        if value.anchor is anchor:
            value.producer, value.__class__ = None, Orphan


class Remains:
    """A program as records that hold none of its values or ops."""

    def __init__(self, program: Program, outputs: list[Variable] | None) -> None:
        ref = weakref.ref
        self._program, self._anchor = program.blank([]), ref(program.anchor)
        self._outputs = None if outputs is None else [y.name for y in outputs]
        self._values = [
            (ref(v), name, v.type, v.kind, v.location, v.identity)
            for name, v in program.variables.items()
        ]
        self._ops = [
            (ref(op), op.definition, op.attrs, op.origin, op.signature)
            + ([x._name for x in op.inputs], [y._name for y in op.outputs])
            for op in program.ops
        ]

    def __call__(self) -> Program:
        """The program again, made of the very values and ops that are still held."""
        with _reviving:
            program, anchor = self._program, self._anchor()
            if anchor and anchor.find is self:
                if any(other.state.nbytes > _BYTES_WORTH_COLLECTING for other in list(_revived)):
                    gc.collect()
                program.anchor = anchor
                self._rebuild(program)
                anchor.find = lambda: program
                _revived.add(program)
            return program

    def _rebuild(self, program: Program) -> None:
        for held, name, type, kind, location, identity in self._values:
            if (value := held()) is None:
                value = Variable(program, name, type, kind, location)
            value.__class__, value.identity = Variable, identity
            program.enter_value(value)
        for held_op, definition, attrs, origin, signature, *names in self._ops:
            inputs, outputs = (tuple(program.fetches(each)) for each in names)
            program.enter_op(held_op() or Op(definition, inputs, outputs, attrs, origin, signature))
        program.outputs = self._outputs
