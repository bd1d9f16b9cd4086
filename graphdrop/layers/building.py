"""What the layers share: where they build, how they name things, and `act=`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from graphdrop import ops
from graphdrop.errors import unknown_name
from graphdrop.ir.definition import OpDef
from graphdrop.ir.program import Program
from graphdrop.ir.scope import Building, current_origin, target_graph, target_program
from graphdrop.ir.variable import Variable

ACTIVATIONS: dict[str, OpDef] = {
    definition.name: definition
    for definition in (ops.relu, ops.gelu, ops.sigmoid, ops.tanh, ops.softmax, ops.log_softmax)
}


@contextmanager
def one_layer(*inputs: object) -> Iterator[None]:
    """Build several ops in the graph of `inputs`: all of them, or none if one fails."""
    graph = target_graph(inputs)
    with Building(graph, current_origin()), graph.transaction():
        yield


def activated(build: Callable[..., Variable], act: str | None, name: str | None) -> Variable:
    """`build(name=...)` and then the activation `act`, with `name` on whichever comes last."""
    if act is None:
        return build(name=name)
    if act not in ACTIVATIONS:
        raise unknown_name("activation", act, ACTIVATIONS)
    return ACTIVATIONS[act](build(name=None), name=name)


def state_prefix(layer: str, name: str | None) -> str:
    """What a layer's state is named after: `name`, or the first of fc_0, fc_1, ... not in use."""
    program: Program = target_program()
    if name is not None:
        return name
    while f"{(prefix := program.fresh_name(layer + '_'))}.w" in program.state:
        pass
    return prefix


def variable(value: object, layer: str) -> Variable:
    """`value`, which the layer needs to be a Variable."""
    if not isinstance(value, Variable):
        raise TypeError(
            f"{layer} takes a Variable, got {type(value).__name__}; make one with data() or "
            f"constant()\n  built at {current_origin().location}"
        )
    return value
