"""Compares what two programs compute."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphdrop.inspection.matching import Matching
from graphdrop.ir.body import Body
from graphdrop.ir.op import Op
from graphdrop.ir.program import FetchList, Program, checked_program
from graphdrop.ir.scope import Building
from graphdrop.ir.types import Array
from graphdrop.ir.variable import Variable
from graphdrop.runtime.executor import Executor
from graphdrop.testing.closeness import (
    TOLERANCES,
    MismatchError,
    NoEvidenceError,
    Tolerance,
    assert_close,
    with_cause,
)
from graphdrop.testing.made_up import FeedMaker


class Agreement(NamedTuple):
    """What a comparison covered, and the largest absolute error that it let pass."""

    outputs: list[str]
    feeds: int
    largest_error: float


def assert_same_outputs(
    before: Program,
    after: Program,
    feed: Mapping[Any, Any] | None = None,
    fetch_list: FetchList = None,
    rtol: float | None = None,
    atol: float | None = None,
    *,
    executor: Executor | None = None,
) -> Agreement:
    """Assert that `after` computes what `before` does, under the same masks.

    Inputs that `feed` lacks are made up, at several batch sizes. Without a `fetch_list` it
    compares the outputs of `after` and, for training programs, the state after a step. Neither
    program changes. Both run node by node, unless an `executor` is given for `after`.

    `rtol` defaults to `TOLERANCES`, and `atol` to that share of the output's typical size.
    """
    __tracebackhide__ = True
    old, new = _paired_fetches(checked_program(before), checked_program(after), fetch_list)
    updated = _updated(before, after) if fetch_list is None else []
    labels = [f"the output {y.name!r}" for y in new] + [f"the updated {name!r}" for name in updated]
    if not labels:
        raise AssertionError("there is nothing to compare: no outputs and no updates")
    reference = Executor(jit=False)
    feeds, expected = FeedMaker(before, old, feed).accepted(
        _replayer(before, before, reference, old, updated)
    )
    try:
        actual = list(map(_replayer(after, before, executor or reference, new, updated), feeds))
    except ValueError as error:
        raise AssertionError(f"only the first program runs; the second fails: {error}") from error
    hint = "\n  only one is a test program; compare with a clone(for_test=True) of the other"
    hint *= before.is_test != after.is_test
    tolerance = Tolerance(tolerance_of(before, old), rtol, atol)
    try:
        largest = assert_close(labels, feeds, expected, actual, tolerance, len(new), hint)
    except MismatchError as error:
        sides = _Side(before, old, reference), _Side(after, new, executor or reference)
        raise with_cause(
            error, _first_cause(*sides, feeds[error.feed], updated, tolerance)
        ) from None
    if not any(np.isfinite(value).any() for results in expected for value in results):
        raise NoEvidenceError("there is nothing to compare: no output has a finite element")
    return Agreement([y.name for y in new], len(feeds), largest)


class _Side(NamedTuple):
    program: Program
    fetches: Sequence[Variable]
    executor: Executor


def _first_cause(
    before: _Side,
    after: _Side,
    feed: Mapping[str, Any],
    updated: Sequence[str],
    tolerance: Tolerance,
) -> str:
    """The first value of both programs whose difference lasts until a result, unless it is one."""
    first, second = before.program, after.program
    ends = [*after.fetches, *(x for op in second.ops if op.writes and updated for x in op.inputs)]
    matching, known = Matching(first, second), _behind(first, before.fetches)
    names = matching.names
    is_related = first.lineage is second.lineage  # Passes keep even a temporary's name.
    twins = {
        y: known[name]
        for y in _behind(second, after.fetches).values()
        if (name := names.get(y.name) if y.is_temporary and not is_related else y.name) in known
    }
    expected = _replayer(first, first, before.executor, [*twins.values()], ())(feed)
    actual = _replayer(second, first, after.executor, [*twins], ())(feed)
    complaints = {
        y: tolerance.difference(new, old)
        for y, new, old in zip(twins, actual, expected, strict=True)
    }
    suspects = {y for y in ends if complaints.get(y, True)}
    for op in reversed(second.ops):
        if not suspects.isdisjoint(op.outputs):
            suspects.update(x for x in op.inputs if complaints.get(x, True))
    y = next((y for y in twins if y in suspects), None)
    if y is None:
        return ""
    for loop, twin in matching.twins.items():
        is_cause = loop.body and not suspects.isdisjoint(loop.outputs)
        is_cause = is_cause and not any(complaints.get(x) for x in loop.inputs)
        if is_cause and (cause := _first_in_loop(before, after, twin, loop, feed, tolerance)):
            return cause
    if y in set(after.fetches) and len(suspects & twins.keys()) == 1:
        return ""
    return _described(twins[y], y, f"which {complaints[y]}")


def _first_in_loop(
    before: _Side, after: _Side, old: Op, new: Op, feed: Mapping[str, Any], tolerance: Tolerance
) -> str:
    """Runs both loops again, with a stack of each value that their bodies share."""
    was, now = old.attrs["body"], new.attrs["body"]
    is_related = before.program.lineage is after.program.lineage
    shared = [
        y.name
        for op in now.ops
        for y in op.outputs
        if y.name in was.variables and (is_related or not y.is_temporary)
    ]

    def stacks(side: _Side, loop: Op) -> list[Array]:
        body, count, copy = loop.attrs["body"], loop.attrs["carries"], side.program.clone()
        body = Body(body.inputs, body.ops, [*body.results[:count], *map(body.var, shared)])
        with Building(copy, loop.origin):
            found = loop.definition.apply(*loop.inputs, **{**loop.attrs, "body": body, "sums": 0})
        return _replayer(copy, before.program, side.executor, found[count:], ())(feed)

    pairs = list(zip(stacks(after, new), stacks(before, old), strict=True)) if shared else []
    turns = range(min((len(x) for pair in pairs for x in pair), default=0))
    for turn in reversed(turns) if new.attrs["reverse"] else turns:
        for name, (actual, expected) in zip(shared, pairs, strict=True):
            if complaint := tolerance.difference(actual[turn, ...], expected[turn, ...]):
                where = f"in turn {turn} of a loop, which {complaint}"
                return _described(was.var(name), now.var(name), where)
    return ""


def _described(old: Variable, new: Variable, complaint: str) -> str:
    was, now = old.producer, new.producer
    lines = [f"before: {was!r}", f"after:  {now!r}"] if was and now else []
    heading = f"the first value that differs is {new.name!r}, {complaint}"
    return "\n  ".join([heading, *lines, f"built at {new.location}"])


def _behind(program: Program, fetches: Sequence[Variable]) -> dict[str, Variable]:
    """The weights and results of a run, in order."""
    work = program.needed_ops(fetches)
    stored = [x for x in program.needed_declarations(work, fetches) if x.is_stored]
    return {y.name: y for y in (*stored, *(y for op in work for y in op.outputs))}


def tolerance_of(program: Program, fetches: Sequence[Variable]) -> float:
    values = [*fetches, *(x for op in program.needed_ops(fetches) for x in op.inputs)]
    return max([TOLERANCES.get(value.dtype, 0.0) for value in values], default=0.0)


def _paired_fetches(
    before: Program, after: Program, fetch_list: FetchList
) -> tuple[list[Variable], list[Variable]]:
    if fetch_list is not None:
        items = [fetch_list] if isinstance(fetch_list, Variable | str) else fetch_list
        names = [item.name if isinstance(item, Variable) else item for item in items]
        old = before.fetches(names)
    elif _goes_by_position(before, after):
        return before.outputs, after.outputs
    else:
        names = [y.name for y in after.outputs]
        if before.lineage is after.lineage or not any(y.is_temporary for y in before.outputs):
            names += [y.name for y in before.outputs if y.name in after.variables]
        names = list(dict.fromkeys(names))
        old = _found(before, names, "first")
    return old, _found(after, names, "second")


def _found(program: Program, names: Sequence[str], which: str) -> list[Variable]:
    if missing := [name for name in names if name not in program.variables]:
        raise AssertionError(f"the {which} program has no value named {missing[0]!r} to compare")
    return program.fetches(names)


def _goes_by_position(before: Program, after: Program) -> bool:
    """Programs that were built apart need not number their temporaries alike."""
    old, new = before.outputs, after.outputs
    if before.lineage is after.lineage or len(old) != len(new):
        return False
    return all(
        a.name == b.name or ((a.is_temporary or b.is_temporary) and a.ndim == b.ndim)
        for a, b in zip(old, new, strict=True)
    )


def _updated(before: Program, after: Program) -> list[str]:
    """The state of both that either updates."""
    if before.is_test or after.is_test:
        return []
    names = dict.fromkeys(x.name for op in before.ops + after.ops for x in op.writes)
    return [name for name in names if name in before.state and name in after.state]


def _replayer(
    program: Program,
    like: Program,
    executor: Executor,
    fetches: Sequence[Variable],
    updated: Sequence[str],
) -> Callable[[Mapping[str, Any]], list[Array]]:
    """Gives a feed's results, from the state as it is now and with the masks that `like` is at."""
    copy = program.extract(program.ops, program.declarations, program.outputs, snapshot=True)
    written = {x.name: copy.state[x.name] for op in copy.ops for x in op.writes}

    def run(feed: Mapping[str, Any]) -> list[Array]:
        copy.state.update(written)
        copy.state.counters, copy.draws = like.state.counters, like.draws
        wanted = {x.name: feed[x.name] for x in copy.inputs if x.name in feed}
        results = executor.run(copy, wanted, fetches)
        return results + [(copy if n in copy.state else program).state[n] for n in updated]

    return run
