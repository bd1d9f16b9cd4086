"""Reverse-mode differentiation, as a transform that adds ordinary ops to the program."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from functools import partial

from graphdrop import ops
from graphdrop.base.errors import DTypeError, located
from graphdrop.ir.formula import Formula
from graphdrop.ir.graph import Graph
from graphdrop.ir.implicit import explicit
from graphdrop.ir.op import Op, Origin, needed_ops
from graphdrop.ir.program import Program
from graphdrop.ir.scope import Building, current_origin, target_program
from graphdrop.ir.variable import Variable
from graphdrop.ops.losses import matched
from graphdrop.ops.opaque import refuse_opaque
from graphdrop.ops.primitives.sources import filled_like
from graphdrop.ops.primitives.views import reshaped
from graphdrop.transforms.loop_gradient import scan_gradients

Values = Variable | Sequence[Variable]


def gradients(
    targets: Values,
    inputs: Values,
    target_gradients: Variable | Sequence[Variable | None] | None = None,
) -> list[Variable]:
    """The gradient of the sum of `targets` for each of `inputs`; zeros where none flows.

    `target_gradients` weighs each target's elements. The results can be differentiated again.

    >>> import graphdrop as gd
    >>> with gd.program_guard(gd.Program()) as program:
    ...     x = gd.data("x", [])
    ...     (slope,) = gradients(x**3, x)
    ...     (curvature,) = gradients(slope, x)
    >>> [float(v) for v in gd.Executor().run(program, {"x": 2}, [slope, curvature])]
    [12.0, 12.0]
    """
    targets, inputs = _listed(targets), _listed(inputs)
    program, here = target_program(targets), current_origin().location
    results: list[Variable] = []
    with program.keeping_only(results):
        found = differentiate(targets, inputs, target_gradients)
        with Building(program, Origin(here, "backward")):
            for x, gradient in zip(inputs, found, strict=True):
                results.append(filled_like(x, 0) if gradient is None else gradient)
    return results


def differentiate(
    targets: Sequence[Variable],
    inputs: Sequence[Variable],
    target_gradients: Variable | Sequence[Variable | None] | None = None,
) -> list[Variable | None]:
    """`gradients`, with None where none flows. It leaves unused ops for the caller to drop."""
    program, here = target_program(targets), current_origin().location
    targets, inputs = program.fetches(targets), program.fetches(inputs)
    for variable in (*targets, *inputs):
        if variable.dtype.kind != "f":
            raise DTypeError(f"only floats have gradients, got {variable!r}\n  at {here}")
    if isinstance(target_gradients, Variable):
        target_gradients = [target_gradients]
    weights = [None] * len(targets) if target_gradients is None else target_gradients
    if len(weights) != len(targets):
        raise ValueError(f"expected {len(targets)} target_gradients, got {len(weights)}")
    forward = needed_ops(program.ops, targets)
    backward = _Backward(program, set())
    for target, weight in zip(targets, weights, strict=True):
        with Building(program, Origin(here, "backward", target.name)):
            if weight is None:
                backward.add(target, filled_like(target, 1))
            else:
                complaint = f"the gradient given for {target.name!r} does not match its shape"
                backward.add(target, matched(program.var(weight), target.shape, -1, complaint))
    return backward.through(forward, inputs)


class _Backward:
    """One sweep back over some ops, summing the gradient that reaches each value."""

    def __init__(self, graph: Graph, suspects: set[Variable]) -> None:
        self.graph = graph
        self.totals: dict[Variable, Variable] = {}
        # The values that a singular op may have made inf or NaN, and a `where` may yet discard.
        self.suspects = suspects

    def add(self, variable: Variable, gradient: Variable) -> None:
        gradient = _unbroadcast(gradient, variable).astype(variable.dtype)
        total = self.totals.get(variable)
        self.totals[variable] = gradient if total is None else total + gradient

    def through(
        self,
        forward: Sequence[Op],
        inputs: Iterable[Variable],
        origin: Origin | None = None,
        is_discardable: bool = False,
    ) -> list[Variable | None]:
        """`is_discardable` says that a `where` may drop the values that have gradients so far."""
        varying = {x for x in inputs if x.dtype.kind == "f"}
        for op in forward:
            if not varying.isdisjoint(op.inputs):
                varying.update(y for y in op.outputs if y.dtype.kind == "f")
        discardable = _discardable(forward, () if is_discardable else self.totals, varying)
        for op in forward:
            is_suspect = op.definition.is_singular or not self.suspects.isdisjoint(op.inputs)
            if is_suspect and op in discardable:
                self.suspects.update(op.outputs)
        for op in reversed(forward):
            if varying.isdisjoint(op.inputs) or self.totals.keys().isdisjoint(op.outputs):
                continue
            tag = origin or Origin(op.location, "backward", op.outputs[0].name)
            with Building(self.graph, tag):
                for x, gradient in self._vjp(op, tag, op in discardable, varying):
                    if gradient is not None and x in varying:
                        # Even an op that passes its gradient on must show that it has one.
                        is_own = gradient.producer and gradient.producer.origin is tag
                        self.add(x, gradient if is_own or origin else ops.identity(gradient))
        return [self.totals.get(x) for x in inputs]

    def _vjp(
        self, op: Op, origin: Origin, is_discardable: bool, varying: Container[Variable]
    ) -> Iterable[tuple[Variable, Variable | None]]:
        if op.definition is ops.scan:
            return scan_gradients(op, self.totals, varying, partial(_through_turn, is_discardable))
        refuse_opaque([op], ())
        if (found := self._by_rule(op)) is None:
            return self._by_formula(op, op.inputs, op.inputs, origin, is_discardable)
        axes, arguments = op.definition.coupled_axes, op.inputs[: len(found)]
        if axes and len(op.outputs) == 1 and (is_discardable or op.definition.is_singular):
            g, dim = self.totals[op.outputs[0]], axes(**explicit(op.attrs))
            found = [
                None if dx is None or x not in varying else ops.finite_if_unused(dx, g, dim=dim)
                for x, dx in zip(arguments, found, strict=True)
            ]
        pairs = list(zip(arguments, found, strict=True))
        # The rule knows nothing of the weights that the formula's layers made.
        if weights := op.inputs[len(found) :]:
            # One that is an argument too has had that share of its gradient.
            apart = [ops.identity(x) if x in set(weights) else x for x in arguments]
            pairs += self._by_formula(op, [*apart, *weights], weights, origin, is_discardable)
        return pairs

    def _by_formula(
        self,
        op: Op,
        inputs: Sequence[Variable],
        wanted: Sequence[Variable],
        origin: Origin,
        is_discardable: bool,
    ) -> Iterable[tuple[Variable, Variable | None]]:
        """Build the formula again and differentiate that. The compiler merges the two builds."""
        with self.graph.recording() as formula:
            results = op.definition.expand(inputs, op.attrs)
        inner = _Backward(self.graph, self.suspects)
        for result, y in zip(results, op.outputs, strict=True):
            if y in self.totals:
                inner.add(result, self.totals[y])
        wanted = list(dict.fromkeys(wanted))
        return zip(wanted, inner.through(formula, wanted, origin, is_discardable), strict=True)

    def _by_rule(self, op: Op) -> Sequence[Variable | None] | None:
        """The gradient for each input but a composite op's weights, if the op has its own."""
        if op.definition.grad is None:
            return None
        inputs, gs = op.inputs, [self._cotangent(y) for y in op.outputs]
        if op.is_composite:
            return self._by_composite_rule(op, gs)
        if op.definition is ops.dot and op.outputs[0] in self.suspects:
            # A product sums over rows, so a discarded row's NaN has to go before it, not after.
            inputs = tuple(
                ops.finite_if_unused(x, gs[0], dim=axis) if x in self.suspects else x
                for x, axis in zip(inputs, (-1, -2), strict=True)
            )
        return _apply_rule(op, gs, op.outputs, inputs)

    def _by_composite_rule(
        self, op: Op, gs: Sequence[Variable | None]
    ) -> Sequence[Variable | None] | None:
        """The layers that the rule calls get the formula's mode, streams and weights, in order."""
        scratch = Formula([x.type for x in op.inputs], op.attrs, target_program())
        stand_ins = {g: scratch.stand_ins([g.type])[0] for g in gs if g is not None}
        with Building(scratch):
            ys = scratch.append(op.definition, scratch.inputs, op.attrs, op.origin)
            found = _apply_rule(
                op, [None if g is None else stand_ins[g] for g in gs], ys, scratch.arguments
            )
        if found is None:
            return None
        known = [*zip(ys, op.outputs, strict=True), *((new, g) for g, new in stand_ins.items())]
        built = iter(scratch.inline(op.inputs, [dx for dx in found if dx is not None], known))
        return [None if dx is None else next(built) for dx in found]

    def _cotangent(self, y: Variable) -> Variable | None:
        """A result's gradient: zeros if it is unused, and None if it is no float."""
        if y in self.totals:
            return self.totals[y]
        return filled_like(y, 0) if y.dtype.kind == "f" else None


def _through_turn(
    is_discardable: bool,
    turn: Graph,
    seeds: Sequence[tuple[Variable, Variable]],
    inputs: Sequence[Variable],
) -> list[Variable | None]:
    forward, backward = turn.ops, _Backward(turn, set())
    with Building(turn):
        for result, gradient in seeds:
            backward.add(result, gradient)
    return backward.through(forward, inputs, None, is_discardable)


def _apply_rule(
    op: Op, gs: Sequence[Variable | None], ys: Sequence[Variable], inputs: Sequence[Variable]
) -> Sequence[Variable | None] | None:
    assert op.definition.grad is not None
    g, y = (gs[0], ys[0]) if len(ys) == 1 else (tuple(gs), tuple(ys))
    found = op.definition.grad(g, y, *inputs, **explicit(op.attrs))
    found = [found] if isinstance(found, Variable) else found
    if found is not None and len(found) != len(inputs):
        reason = (
            f"the gradient of {op.type} must have an entry, or None, for each of "
            f"its {len(inputs)} inputs, got {len(found)}"
        )
        raise located(ValueError(reason), op.location)
    return found


def _discardable(
    forward: Sequence[Op], targets: Iterable[Variable], varying: set[Variable]
) -> set[Op]:
    """The ops from which every path to `targets` passes an op that selects, such as `where`.

    Only their NaNs can leave the targets finite, so the others' gradients need no guard.
    """
    exposed, found = varying & set(targets), set()
    for op in reversed(forward):
        if exposed.isdisjoint(op.outputs):
            found.add(op)
        elif not op.definition.selects:
            exposed |= varying & set(op.inputs)
    return found


def _unbroadcast(gradient: Variable, variable: Variable) -> Variable:
    """Sum over the axes along which `variable` was stretched."""
    extra = gradient.ndim - variable.ndim
    sizes = enumerate(zip(variable.shape, gradient.shape[extra:], strict=True), start=extra)
    stretched = [axis for axis, (own, met) in sizes if own == 1 and met != 1]
    if axes := [*range(extra), *stretched]:
        gradient = ops.reduce_sum(gradient, dim=axes, keep_dim=not extra)
    return reshaped(gradient, variable.shape)


def _listed(values: Values) -> list[Variable]:
    return [values] if isinstance(values, Variable) else list(values)


def forward_op(op: Op, program: Program) -> Op | None:
    """The op whose gradient `op` is part of, if the program still has it."""
    served = program.variables.get(op.origin.serves or "")
    return served.producer if served is not None and op.role == "backward" else None
