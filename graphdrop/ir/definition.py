"""How an op is defined: once, as a formula over other ops, or as a primitive.

Positional parameters are the op's inputs and keyword-only ones its attributes. The result
type, size requirements and effects of a formula are found by tracing it.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias, cast, overload

import numpy as np

from graphdrop.base.bounded import BoundedCache
from graphdrop.base.errors import ShapeError, located
from graphdrop.base.philox import STREAM_BITS
from graphdrop.ir.attributes import attrs_key, frozen
from graphdrop.ir.formula import Formula, as_tuple, closed
from graphdrop.ir.implicit import IMPLICIT, is_composite
from graphdrop.ir.nested import BODY, body_in
from graphdrop.ir.op import Signature
from graphdrop.ir.program import Program
from graphdrop.ir.registry import register
from graphdrop.ir.scope import Building, current_origin, target_graph
from graphdrop.ir.sizes import Dim, Requirement, is_nonnegative
from graphdrop.ir.types import (
    FLOAT16,
    FLOAT32,
    TensorType,
    check_limits,
)
from graphdrop.ir.variable import Variable

# (gradient of the result, the result, *inputs, **attributes) -> a gradient or None per input.
# An op with several results gets a tuple for each of the first two.
# In place of that list, None has the formula differentiated.
Gradient: TypeAlias = Callable[..., Sequence[Variable | None] | Variable | None]

# (a result, its name) -> the result in the dtype that the caller expects.
Narrowing: TypeAlias = Callable[[Variable, str | None], Variable]
# (the op, its inputs as given) -> the inputs as Variables, and a Narrowing if they were widened.
Promotes: TypeAlias = Callable[["OpDef", list[Any]], tuple[list[Variable], Narrowing | None]]

_SIGNATURES_KEPT = 1024


@dataclass(eq=False)
class OpDef:
    """A kind of op. Calling it adds one to the current program and returns its result."""

    name: str
    # The formula or, for a primitive, the rule that gives its result's type.
    function: Callable[..., Any]
    # Without one, the formula is differentiated.
    grad: Gradient | None = None
    is_primitive: bool = False
    # Without one, every input must be a Variable, and stays in its dtype.
    promotion: Promotes | None = None
    # It picks among its inputs and drops the rest.
    selects: bool = False
    # It only moves or converts elements, so float16 need not be widened around it.
    keeps_float16: bool = False
    is_commutative: bool = False
    # f(s * x) == s * f(x) for the first input and any s >= 0.
    is_homogeneous: bool = False
    # If `grad` multiplies by derivatives that can be inf or NaN: (**attributes) -> the axes along
    # which an input's element reaches the result. There are none for an elementwise op.
    coupled_axes: Callable[..., Any] | None = None
    # Ordinary inputs make that derivative inf or NaN, as 0 does for sqrt and -inf for softmax.
    is_singular: bool = False
    is_random: bool = False
    # It updates its first input, which is state.
    writes_state: bool = False
    # It would read out of bounds on bad input, so only formulas that check first may use it.
    is_internal: bool = False
    # For a scalar that the host works out before each run: (run, **attributes) -> number.
    host: Callable[..., int | float] | None = None
    defaults: dict[str, Any] = field(init=False)
    # It is a user's formula, which may call any layer.
    is_custom: bool = field(init=False)
    # It may leave a mode, streams or weights to the program.
    is_open: bool = field(init=False)
    _signatures: BoundedCache[Hashable, Signature] = field(init=False)

    def __post_init__(self) -> None:
        parameters = inspect.signature(self.function).parameters.values()
        self.defaults = {
            p.name: self._frozen(p.name, p.default) for p in parameters if p.kind is p.KEYWORD_ONLY
        }
        if reserved := IMPLICIT.intersection(self.defaults):
            raise ValueError(f"{self.name} cannot call an attribute {min(reserved)!r}: it is taken")
        self.is_custom = not self.is_primitive and not _is_ours(self.function)
        self.is_open = self.is_custom or not {"is_test", "stream", BODY}.isdisjoint(self.defaults)
        self.__doc__ = self.function.__doc__
        self._signatures = BoundedCache(_SIGNATURES_KEPT)
        register(self, _is_ours(self.function))

    def __call__(self, *inputs: Any, name: str | None = None, **attrs: Any) -> Variable:
        """Its result or, if it has several, a tuple of them. Typed code uses `apply` for those."""
        results = self.apply(*inputs, name=name, **attrs)
        return results[0] if len(results) == 1 else cast(Variable, results)

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    def __deepcopy__(self, memo: object) -> OpDef:
        return self  # Like a function, it is known by its identity.

    def apply(self, *inputs: Any, name: str | None = None, **attrs: Any) -> tuple[Variable, ...]:
        """Like calling, for any number of results; `name` goes to the first."""
        graph, origin = target_graph(inputs), current_origin()
        with Building(graph, origin), graph.transaction():
            given = [graph.var(x) if isinstance(x, Variable) else x for x in inputs]
            operands, narrowed = (self.promotion or _unpromoted)(self, given)
            attrs, names = self.complete(attrs), () if name is None else (name,)
            if narrowed is None:
                return graph.append(self, operands, attrs, origin, names)
            return tuple(
                narrowed(y, None if position else name)
                for position, y in enumerate(graph.append(self, operands, attrs, origin))
            )

    def complete(self, attrs: Mapping[str, Any]) -> dict[str, Any]:
        """Every attribute, in the definition's order and in immutable form."""
        if not attrs and not self.defaults:
            return {}
        complete = self.defaults | {key: self._frozen(key, value) for key, value in attrs.items()}
        for key, value in complete.items():
            is_known = key in self.defaults or (self.is_custom and key in IMPLICIT)
            if not is_known or value is inspect.Parameter.empty:
                raise TypeError(
                    f"{self.name} takes the attributes {list(self.defaults)}, got {list(attrs)}"
                )
        return complete

    def closed(
        self, program: Program, inputs: Sequence[Variable], attrs: Mapping[str, Any]
    ) -> tuple[list[Variable], dict[str, Any]]:
        """The op's inputs and attributes, with all that it leaves open taken from `program`."""
        return closed(program, self, inputs, attrs)

    def infer(
        self, types: Sequence[TensorType], attrs: Mapping[str, Any], known: Signature | None = None
    ) -> Signature:
        """The op's signature for these inputs; raises if they or the attributes are wrong.

        One that is `known`, from an earlier process, is remembered as if it had been traced.
        """
        key: Hashable = tuple(types)
        if attrs:
            if not self.is_custom and np.ndarray in map(type, attrs.values()):
                # It is not worth keeping a large constant alive for.
                return known or self._trace(types, attrs)
            # Each dropout has a stream of its own, and any valid one gives the same signature.
            is_valid = type(stream := attrs.get("stream")) is int and 0 <= stream < 1 << STREAM_BITS
            is_stream = is_valid and not self.is_custom
            key = key, attrs_key({**attrs, "stream": 0} if is_stream else attrs)
        found = self._signatures.get(key)
        return found or self._signatures.add(key, known or self._trace(types, attrs))

    def expand(self, inputs: Sequence[Variable], attrs: Mapping[str, Any]) -> tuple[Variable, ...]:
        """Build the op's formula, one level deep, in the current graph."""
        if self.widens(inputs, attrs):
            return self.widened(self.expand, inputs, attrs)
        if not self.is_custom:
            return as_tuple(self.function(*inputs, **attrs))
        # Its layers must see the same graph each time, whatever this one makes of their ops.
        formula = Formula([x.type for x in inputs], attrs)
        return formula.trace(self.function, attrs, current_origin()).inline(inputs)

    def widens(self, inputs: Sequence[Variable], attrs: Mapping[str, Any]) -> bool:
        """A composite op does not: its layers round as they would outside it."""
        has_float16 = not self.keeps_float16 and FLOAT16 in [x.type.dtype for x in inputs]
        return has_float16 and not is_composite(attrs)

    def widened(
        self,
        build: Callable[[Sequence[Variable], Mapping[str, Any]], Sequence[Variable]],
        inputs: Sequence[Variable],
        attrs: Mapping[str, Any],
    ) -> tuple[Variable, ...]:
        """`build` on float32 in place of float16, with each result rounded once."""
        declared = self.infer([x.type for x in inputs], attrs).results
        results = build([x.astype(FLOAT32) if x.dtype == FLOAT16 else x for x in inputs], attrs)
        return tuple(y.astype(type.dtype) for y, type in zip(results, declared, strict=True))

    def _trace(self, types: Sequence[TensorType], attrs: Mapping[str, Any]) -> Signature:
        trace = Formula(types, attrs).trace(self.function, attrs)
        inputs, results = trace.inputs, trace.results
        for type in results if self.is_primitive else ():
            check_limits(type)
        ops = trace.ops + (body.ops if (body := body_in(attrs)) else [])
        written = set(inputs[:1] if self.writes_state else (v for op in ops for v in op.writes))
        inherited = [requirement for op in ops for requirement in op.signature.requirements]
        return Signature(
            results if self.is_primitive else tuple(trace.var(y).type for y in results),
            tuple(dict.fromkeys(trace.requirements + inherited)),
            self.is_random or any(op.is_random for op in ops),
            tuple(position for position, x in enumerate(inputs) if x in written),
            trace.needs,
            trace.sets_streams,
        )

    def _frozen(self, key: str, value: Any) -> Any:
        try:
            if isinstance(value, Variable):
                raise TypeError("pass a Variable as an input")
            return frozen(value)
        except TypeError as error:
            reason = (
                f"{self.name} cannot keep a copy of the {type(value).__name__} given as {key}: "
                f"{error}"
            )
            raise located(TypeError(reason), current_origin().location) from error


@overload
def op(formula: Callable[..., Any], /) -> OpDef: ...
@overload
def op(*, grad: Gradient | None = None, **traits: Any) -> Callable[[Callable[..., Any]], OpDef]: ...
def op(formula: Callable[..., Any] | None = None, /, **traits: Any) -> Any:
    """Define an op by its formula. It then fuses, differentiates and runs on every device.

    >>> from graphdrop import layers
    >>> @op
    ... def soft_sign(x):
    ...     return x / (1 + layers.abs(x))
    """
    return OpDef(formula.__name__, formula, **traits) if formula else partial(op, **traits)


def require_equal(a: Dim, b: Dim, complaint: str) -> Dim:
    """Insist on `a == b`, now or else before each run. Returns the better known of the two."""
    if a != b:
        if isinstance(a - b, int):
            raise ShapeError(f"{complaint}: {a} and {b}")
        target_graph().require(Requirement(a, "==", b, complaint))
    return b if isinstance(b, int) else a


def require_at_least(size: Dim, bound: Dim, complaint: str) -> None:
    """Insist on `size >= bound`, now or else before each run."""
    if not is_nonnegative(size - bound):
        if isinstance(size - bound, int):
            raise ShapeError(f"{complaint}: {size} is less than {bound}")
        target_graph().require(Requirement(size, ">=", bound, complaint))


def _is_ours(function: Callable[..., Any]) -> bool:
    return function.__module__.partition(".")[0] == "graphdrop"


def _unpromoted(definition: OpDef, inputs: list[Any]) -> tuple[list[Variable], None]:
    for value in inputs:
        if not isinstance(value, Variable):
            reason = (
                f"{definition.name} takes Variables, got {type(value).__name__}; make one with "
                "data() or constant()"
            )
            raise located(TypeError(reason), current_origin().location)
    return inputs, None
