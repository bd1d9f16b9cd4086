"""Primitives: the ops that have no formula, and that every transform must therefore know.

A primitive's definition says what it is. A transform keeps a table of `Rules`, in which most
primitives are covered by their kind or by another trait, and the rest have an entry of their own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, ClassVar, Generic, TypeVar

from graphdrop.ir.definition import OpDef
from graphdrop.ir.op import Op
from graphdrop.ir.registry import BUILT_IN, REGISTRY
from graphdrop.ir.types import Array
from graphdrop.ir.variable import Variable

R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])


class Kind(Enum):
    # Each position of the result depends on that position of the broadcast inputs.
    ELEMENTWISE = auto()
    # It folds the axes `dim` with its `combiner`.
    REDUCTION = auto()
    # Other strides over its input's elements, so it costs nothing to repeat.
    VIEW = auto()
    # It has no inputs, and gives the same in every run at the same sizes.
    SOURCE = auto()
    # A scalar that the host works out before each run, by its `host` function.
    HOST = auto()
    # It draws from Philox.
    RANDOM = auto()
    # Ranks combine a value. A run is cut into plans here, so no device meets it.
    COLLECTIVE = auto()
    # Anything else. It needs a rule of its own in every table.
    OTHER = auto()


@dataclass(eq=False, repr=False, kw_only=True)
class Primitive(OpDef):
    """An op that devices implement. Its `function` checks the inputs and gives the result type."""

    kind: Kind
    # Its meaning: (NumPy or CuPy, *arrays, **attributes) -> array. Kernels are tested against it.
    reference: Callable[..., Array] | None = None
    # Too slow to compute again, where a cheap one would be rather than stored.
    is_costly: bool = False
    # f(a + b, ...) == f(a, ...) + f(b, ...), in all its inputs together.
    is_linear: bool = False
    # The inputs whose elements its result is made of, if it only moves elements and adds zeros.
    carries: slice | None = None
    # For a reduction or a scan, the elementwise primitive that folds two values into one.
    combiner: Primitive | None = None
    # For an elementwise one: its function in C's math library, and its ONNX operator, if any.
    libm: str | None = None
    onnx: str | None = None

    def __post_init__(self) -> None:
        self.is_primitive, self.is_random = True, self.kind is Kind.RANDOM
        super().__post_init__()

    def __str__(self) -> str:
        return self.name


def primitive(kind: Kind, **traits: Any) -> Callable[[Callable[..., Any]], Primitive]:
    """Define a primitive by the function that gives its result's type."""
    return lambda function: Primitive(function.__name__, function, kind=kind, **traits)


def primitives() -> list[Primitive]:
    return [each for each in (REGISTRY | BUILT_IN).values() if isinstance(each, Primitive)]


def kind_of(op: Op) -> Kind | None:
    """None for an op that has a formula."""
    return op.definition.kind if isinstance(op.definition, Primitive) else None


def carried(op: Op) -> Sequence[Variable]:
    """The inputs whose elements make up the op's result, if it computes none."""
    carries = op.definition.carries if isinstance(op.definition, Primitive) else None
    return op.inputs[carries] if carries else ()


class Rules(Generic[R]):
    """One transform's rule for each primitive: its own, or else its kind's, or else one `derived`.

    `covers` says which primitives can reach the transform. A test asks every table for its holes.
    """

    tables: ClassVar[list[Rules[Any]]] = []

    def __init__(
        self,
        purpose: str,
        covers: Callable[[Primitive], bool] = lambda primitive: True,
        derived: Callable[[Primitive], R | None] = lambda primitive: None,
    ) -> None:
        self.purpose, self._covers, self._derived = purpose, covers, derived
        self.own: dict[OpDef | Kind, R] = {}
        self.tables.append(self)

    def of(self, *keys: OpDef | Kind) -> Callable[[F], F]:
        """Decorates the rule of these ops, or of these kinds of primitive."""

        def register(rule: Any) -> Any:
            self.own.update(dict.fromkeys(keys, rule))
            return rule

        return register

    def get(self, definition: OpDef) -> R | None:
        rule = self.own.get(definition)
        if rule is None and isinstance(definition, Primitive):
            return self.own.get(definition.kind) or self._derived(definition)
        return rule

    def __getitem__(self, definition: OpDef) -> R:
        if (rule := self.get(definition)) is None:
            raise NotImplementedError(f"{self.purpose} has no rule for {definition.name}")
        return rule

    def holes(self) -> list[Primitive]:
        return [each for each in primitives() if self._covers(each) and self.get(each) is None]


def reaches_devices(primitive: Primitive) -> bool:
    return primitive.kind is not Kind.COLLECTIVE


def is_elementwise(primitive: Primitive) -> bool:
    return primitive.kind is Kind.ELEMENTWISE
