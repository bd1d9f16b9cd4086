"""The loop, over values that may be nested in tuples."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from graphdrop.base.arguments import integer
from graphdrop.ir.scope import Building, target_graph
from graphdrop.ir.sizes import Dim, Size
from graphdrop.ir.types import FLOAT64
from graphdrop.ir.variable import Variable
from graphdrop.layers.building import layer, one_layer
from graphdrop.ops.looping import Values, scanned
from graphdrop.ops.promotion import as_variable


def scan(
    body: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    *,
    length: Dim | None = None,
    reverse: bool = False,
    name: str | None = None,
) -> tuple[Any, Any]:
    """Run `carry, y = body(carry, x)` for each row of `xs`. Gives the last carry, and each `y`.

    `init`, `xs` and `y` may each be a Variable, a tuple of them, or None. Without `xs`, give the
    `length`, which may be a run-time size. `body` is called once. It may read outer Variables and
    make layers, whose weights all turns share. `name` goes to the first result.

    >>> import graphdrop as gd
    >>> with gd.program_guard(gd.Program()) as program:
    ...     total, before = scan(lambda total, x: (total + x, total), 0.0, gd.data("x", [None]))
    >>> [y.tolist() for y in gd.Executor().run(program, {"x": [1, 2, 3]}, [total, before])]
    [6.0, [0.0, 1.0, 3.0]]
    """
    # Unlike a layer's own ops, those of the body each have their own line.
    as_the_caller = Building(target_graph(_leaves((init, xs))))
    with one_layer(*_leaves((init, xs))), layer("scan"):
        is_wide = any(isinstance(x, Variable) and x.dtype == FLOAT64 for x in _leaves((init, xs)))
        firsts, sequences = _variables(init, is_wide), _variables(xs, is_wide)
        if length is None and not sequences:
            raise TypeError("give xs to run along, or a length")
        if isinstance(length, Variable):
            raise TypeError("length must be a number or a run-time size, such as x.shape[0]")
        if length is None:
            length = sequences[0].shape[0] if sequences[0].shape else 0
        made: list[Any] = []

        def turn(carries: Values, rows: Values) -> tuple[Values, Values]:
            with as_the_caller:
                pair = body(_like(init, iter(carries)), _like(xs, iter(rows)))
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise TypeError(
                    f"the body must return (carry, y), where y may be None; got {pair!r}"
                )
            if _form(pair[0]) != _form(init):
                raise TypeError(
                    f"the body must return a carry like init, {init!r}; got {pair[0]!r}"
                )
            made.append(pair[1])
            return _variables(pair[0], is_wide), _variables(pair[1], is_wide)

        count = length if isinstance(length, Size) else integer("length", length, least=0)
        last, stacks = scanned(turn, firsts, sequences, count, reverse, name)
        return _like(init, iter(last)), _like(made[0], iter(stacks))


def _is_nested(value: Any) -> bool:
    return isinstance(value, tuple) or (
        isinstance(value, list) and any(isinstance(x, Variable) for x in _leaves(tuple(value)))
    )


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return _leaves(tuple(value[key] for key in sorted(value)))
    if _is_nested(value):
        return [leaf for item in value for leaf in _leaves(item)]
    return [] if value is None else [value]


def _variables(value: Any, is_wide: bool) -> list[Variable]:
    return [
        target_graph().var(as_variable(x, FLOAT64 if is_wide and isinstance(x, float) else None))
        for x in _leaves(value)
    ]


def _like(model: Any, leaves: Iterator[Any]) -> Any:
    """`leaves`, nested as those of `model` are."""
    if isinstance(model, dict):
        return {key: _like(model[key], leaves) for key in sorted(model)}
    if _is_nested(model):
        return getattr(model, "_make", type(model))([_like(item, leaves) for item in model])
    return None if model is None else next(leaves)


def _form(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _form(item) for key, item in value.items()}
    return [_form(item) for item in value] if _is_nested(value) else value is None
