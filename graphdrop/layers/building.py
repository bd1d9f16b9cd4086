"""What the layers share: where they build, how they name things, and `act=`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from graphdrop import ops
from graphdrop.base.errors import ShapeError, blame_of, located, unknown_name
from graphdrop.ir.definition import OpDef
from graphdrop.ir.scope import Building, current_origin, target_graph
from graphdrop.ir.sizes import Dim
from graphdrop.ir.variable import Variable
from graphdrop.ops.primitives.views import reshaped

F = TypeVar("F", bound=Callable[..., Variable])
Axes = int | Sequence[int] | None

ACTIVATIONS: dict[str, OpDef] = {"silu": ops.swish} | {
    definition.name: definition
    for definition in (
        *(ops.relu, ops.relu6, ops.leaky_relu, ops.elu, ops.selu, ops.softplus),
        *(ops.gelu, ops.swish, ops.hard_swish, ops.mish),
        *(ops.sigmoid, ops.hard_sigmoid, ops.logsigmoid, ops.tanh, ops.softsign),
        *(ops.softmax, ops.log_softmax),
    )
}


@contextmanager
def one_layer(*inputs: object) -> Iterator[None]:
    """Build several ops in the graph of `inputs`: all of them, or none if one fails."""
    graph = target_graph(inputs)
    with Building(graph, current_origin()), graph.transaction():
        yield


@contextmanager
def layer(kind: str, *inputs: object) -> Iterator[None]:
    """`one_layer` on inputs that must be Variables. Errors get its name and the user's line."""
    with one_layer(*inputs):
        try:
            for value in inputs:
                variable(value, kind)
            yield
        except (ValueError, TypeError) as error:
            if (location := current_origin().location) != blame_of(error).location:
                located(error, location, kind)
            raise


def activated(build: Callable[..., Variable], act: str | None, name: str | None) -> Variable:
    """`build(name=...)` and then the activation `act`, with `name` on whichever comes last."""
    if act is None:
        return build(name=name)
    if act not in ACTIVATIONS:
        raise unknown_name("activation", act, ACTIVATIONS)
    return ACTIVATIONS[act](build(name=None), name=name)


def variable(value: object, layer: str) -> Variable:
    """`value`, which the layer needs to be a Variable."""
    if not isinstance(value, Variable):
        reason = f"takes a Variable, got {type(value).__name__}; make one with data() or constant()"
        raise located(TypeError(f"{layer} {reason}"), current_origin().location)
    return value


def placeholders(**flags: object) -> None:
    """Flags that only keep Paddle's argument order. Anything else there was meant for another."""
    for name, value in flags.items():
        if not isinstance(value, bool):
            reason = f"got {value!r} in the place of {name}; pass it by keyword"
            raise located(TypeError(reason), current_origin().location)


def no_outputs(**outputs: object) -> None:
    """Paddle writes results into these. Here a value is assigned once, where it is made."""
    for name, value in outputs.items():
        if value is not None:
            reason = f"got {value!r} in the place of {name}; leave it out, and use what is returned"
            raise located(TypeError(reason), current_origin().location)


def named_after(definition: OpDef) -> Callable[[F], F]:
    """Gives a layer the name and description of its op."""

    def rename(function: F) -> F:
        function.__name__ = function.__qualname__ = definition.name
        function.__doc__ = definition.__doc__
        return function

    return rename


def fixed_size(size: Dim, what: str, x: Variable) -> int:
    """A size of `x` that a weight's shape depends on."""
    if not isinstance(size, int):
        raise ShapeError(f"expected a fixed number of {what}, but {x!r} has {size}")
    return size


def without_unit_axis(ids: Variable) -> Variable:
    """Paddle's scripts give ids and labels a last axis of size 1, which a new axis replaces."""
    return reshaped(ids, ids.shape[:-1]) if ids.ndim > 1 and ids.shape[-1] == 1 else ids
