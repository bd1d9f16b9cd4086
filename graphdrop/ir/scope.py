"""Where new ops go, and on whose behalf. Each thread has its own answer."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from graphdrop.base.fluid_names import NO_STARTUP
from graphdrop.ir.graph import Graph
from graphdrop.ir.op import Origin, user_location
from graphdrop.ir.program import Program
from graphdrop.ir.variable import Variable


class _Scope(threading.local):
    graph: Graph | None = None
    origin: Origin = Origin()
    default: Program | None = None


_scope = _Scope()


class Building:
    """A context that sends new ops to `graph`, marked with `origin` if one is given."""

    __slots__ = ("_inner", "_outer")

    def __init__(self, graph: Graph, origin: Origin | None = None) -> None:
        self._inner = graph, origin or _scope.origin

    def __enter__(self) -> None:
        self._outer = _scope.graph, _scope.origin
        _scope.graph, _scope.origin = self._inner

    def __exit__(self, *exception: object) -> None:
        _scope.graph, _scope.origin = self._outer


@contextmanager
def program_guard(main_program: Program, startup_program: None = None) -> Iterator[Program]:
    """Send the ops built inside the block to `main_program`."""
    if not isinstance(main_program, Program):
        raise TypeError(f"program_guard takes a Program, got {main_program!r}")
    if startup_program is not None:
        raise TypeError(f"program_guard takes no startup program: {NO_STARTUP}")
    with Building(main_program, Origin()):
        yield main_program


def default_main_program() -> Program:
    """The program of the innermost guard or, outside any, this thread's default program."""
    if isinstance(_scope.graph, Program):
        return _scope.graph
    return _scope.default or reset_default_program()


def reset_default_program(seed: int | None = None) -> Program:
    """Replace this thread's default program with an empty one, and return it."""
    _scope.default = Program(seed)
    return _scope.default


def target_graph(inputs: Iterable[object] = ()) -> Graph:
    """The graph that an op on `inputs` joins: the guard's, else theirs, else the default."""
    if _scope.graph is not None:
        return _scope.graph
    for value in inputs:
        if isinstance(value, Variable):
            return value.program
    return default_main_program()


def target_program(inputs: Iterable[object] = ()) -> Program:
    """`target_graph`, for those who need state or a seed."""
    graph = target_graph(inputs)
    if not isinstance(graph, Program):
        raise TypeError(
            "an op's formula has no program, so it cannot declare inputs or take gradients"
        )
    return graph


def current_origin() -> Origin:
    origin = _scope.origin
    return origin if origin.location else Origin(user_location(), origin.role, origin.serves)
