"""An ordered list of ops over named values. Programs are graphs, and so are their lowerings."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from graphdrop.base.errors import UnknownNameError, unknown_name
from graphdrop.ir.lifetime import Anchor, take_apart
from graphdrop.ir.op import Op, Origin, Signature, nested_ops
from graphdrop.ir.sizes import Requirement
from graphdrop.ir.types import TensorType
from graphdrop.ir.variable import Kind, Variable

if TYPE_CHECKING:
    from graphdrop.ir.definition import OpDef

_NO_TRANSACTION = nullcontext()


class Lineage:
    """What a program shares with its clones, so that their names and streams never collide."""

    def __init__(self, counters: Counter[str] | None = None) -> None:
        self.counters = Counter[str]() if counters is None else counters
        self.input_names: set[str] = set()

    def take(self, counter: str) -> int:
        self.counters[counter] += 1
        return self.counters[counter] - 1

    def reserve(self, counter: str, number: int) -> None:
        self.counters[counter] = max(self.counters[counter], number + 1)

    def fresh(self, prefix: str, taken: Container[str]) -> str:
        """`prefix` with the next number that gives a name not yet taken."""
        number = self.counters[prefix]
        while (name := f"{prefix}{number}") in taken:
            number += 1
        self.counters[prefix] = number + 1
        return name


class Graph:
    __slots__ = ("__weakref__", "_ops", "_variables", "anchor", "lineage")

    def __init__(self, lineage: Lineage | None = None) -> None:
        self._ops: list[Op] = []
        self._variables: dict[str, Variable] = {}
        self.lineage = lineage or Lineage()
        self.anchor = Anchor(self)

    def __del__(self) -> None:
        take_apart(self._variables.values(), self.anchor)

    @property
    def ops(self) -> list[Op]:
        """The ops in an order in which they can run."""
        return list(self._ops)

    @property
    def variables(self) -> Mapping[str, Variable]:
        return MappingProxyType(self._variables)

    @property
    def declarations(self) -> list[Variable]:
        """The inputs and the stored values: all that no op computes."""
        return [variable for variable in self._variables.values() if variable.kind != "result"]

    def var(self, name: str | Variable) -> Variable:
        """The value with this name, or this graph's twin of a related program's Variable."""
        if isinstance(name, Variable):
            return name if name.anchor is self.anchor else self._twin(name)
        if not isinstance(name, str):
            raise TypeError(f"expected a Variable or its name, got {name!r}")
        if name not in self._variables:
            if any(op.body and name in op.body.variables for op in nested_ops(self._ops)):
                raise UnknownNameError(f"{name!r} is inside a loop; have its body return it")
            raise unknown_name("value", name, self._variables)
        return self._variables[name]

    def declare(self, name: str, type: TensorType, kind: Kind, location: str) -> Variable:
        """Add a value under a name that is new to this graph."""
        if not isinstance(name, str):
            raise TypeError(f"a name must be a string, got {name!r} at {location}")
        if not name:
            raise ValueError(f"a name cannot be empty, at {location}")
        if name in self._variables:
            raise repeated_name(name, self._variables[name].location, location)
        variable = Variable(self, name, type, kind, location)
        self.enter_value(variable)
        return variable

    def stand_ins(self, types: Sequence[TensorType]) -> list[Variable]:
        """New inputs, on which to build an op away from its program."""
        return [
            self.declare(self.lineage.fresh("#", self._variables), type, "input", "")
            for type in types
        ]

    def reserve_temporaries(self, names: Iterable[str]) -> None:
        """Keep new temporaries from taking these names, which another lineage gave out."""
        for name in names:
            if name.isdecimal() and len(name) < 19:
                self.lineage.reserve("", int(name))

    def enter_value(self, variable: Variable) -> None:
        self._variables[variable.name] = variable

    def enter_op(self, op: Op) -> None:
        for output in op.outputs:
            output.producer = op
        self._ops.append(op)

    def append(
        self,
        definition: OpDef,
        inputs: Sequence[Variable],
        attrs: Mapping[str, Any],
        origin: Origin,
        names: Sequence[str] = (),
    ) -> tuple[Variable, ...]:
        """Add an op on this graph's own values. Results beyond `names` are temporaries."""
        signature = definition.infer([variable.type for variable in inputs], attrs)
        return self._record(definition, inputs, attrs, origin, signature, names).outputs

    def require(self, requirement: Requirement) -> None:
        """Note what the op being expanded here needs. Its own signature already says so."""

    def transaction(self) -> AbstractContextManager[None]:
        """A context that takes back what a failed block added. Scratch graphs need not."""
        return _NO_TRANSACTION

    @contextmanager
    def recording(self) -> Iterator[list[Op]]:
        """A list that, once the block ends, holds the ops it added."""
        start, added = len(self._ops), list[Op]()
        yield added
        added += self._ops[start:]

    def outlining(self) -> AbstractContextManager[list[Op]]:
        """`recording`, for ops that are to be withdrawn, and so must stay as they are given."""
        return self.recording()

    def withdraw(self, ops: Sequence[Op], stand_ins: Sequence[Variable]) -> None:
        """Take out the last `ops` and the values that only they read, for good."""
        del self._ops[len(self._ops) - len(ops) :]
        nowhere = Graph().anchor
        for value in (*stand_ins, *(y for op in ops for y in op.outputs)):
            del self._variables[value.name]
            value.anchor, value.producer = nowhere, None

    def rename(self, variable: Variable, twin: Variable) -> None:
        """Make `variable` stand for `twin`, a related program's value."""
        del self._variables[variable.name]
        variable._name, variable.identity = twin.name, twin.identity
        self._variables[twin.name] = variable

    def _record(
        self,
        definition: OpDef,
        inputs: Sequence[Variable],
        attrs: Mapping[str, Any],
        origin: Origin,
        signature: Signature,
        names: Sequence[str],
    ) -> Op:
        outputs = []
        for position, result in enumerate(signature.results):
            is_named = position < len(names)
            name = names[position] if is_named else self.lineage.fresh("", self._variables)
            outputs.append(self.declare(name, result, "result", origin.location))
        fixed = attrs if type(attrs) is MappingProxyType else MappingProxyType(attrs)
        op = Op(definition, (*inputs,), (*outputs,), fixed, origin, signature)
        self.enter_op(op)
        return op

    def _twin(self, variable: Variable) -> Variable:
        twin = self._variables.get(variable._name)
        if twin is not None and twin.identity is variable.identity:
            return twin
        if variable.program.lineage is self.lineage:
            reason = "is not in this program: it was added later, or a clone or pass removed it"
        else:
            reason = "belongs to an unrelated program; to use this one's, go by name"
        raise ValueError(f"{variable!r}, built at {variable.location}, {reason}")


def repeated_name(name: str, first: str, second: str) -> ValueError:
    return ValueError(
        f"the name {name!r} is used twice: first at {first}, again at {second}. "
        "To start over, build a new Program or call reset_default_program()"
    )
