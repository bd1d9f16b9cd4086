"""Checks a written ONNX file where it will be used: in ONNX Runtime."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from onnx import ModelProto

from graphdrop.cli.proof import Settings, Verdict
from graphdrop.cli.runtime_values import Inputs, flattened
from graphdrop.ir.op import downstream
from graphdrop.ir.program import Program
from graphdrop.onnx import graphs, reference
from graphdrop.onnx.importer.files import outline_of, read_model
from graphdrop.onnx.runtime import Session, UnsupportedError
from graphdrop.runtime.executor import Executor
from graphdrop.testing.closeness import (
    TOLERANCES,
    MismatchError,
    Tolerance,
    assert_close,
    with_cause,
)
from graphdrop.testing.made_up import Feed, FeedMaker
from graphdrop.testing.outputs import tolerance_of
from graphdrop.testing.size_search import NoFeedError
from graphdrop.testing.stand_ins import is_runnable

# A Loop need not end on made-up inputs.
_SECONDS_FOR_A_LOOP = 60


class FileProof:
    """It takes from the programs what it needs, so that they can go before a session starts."""

    def __init__(
        self,
        source: Path | None,
        loaded: Program,
        original: Program,
        result: Program,
        settings: Settings,
    ) -> None:
        """`source` is the ONNX file that was `loaded`, if any, and `original` is in test mode."""
        self._source, self._given = source, settings.given
        self._names = list(dict.fromkeys(y.name for y in result.outputs))
        default = tolerance_of(original, original.fetches(self._names))
        self._tolerance = Tolerance(default, settings.rtol, settings.atol)
        self._bypasses = reference.bypasses(loaded)
        self._is_runnable = is_runnable(original)
        draws = (y for op in result.ops if op.is_random for y in op.outputs)
        self._random = {y.name for y in downstream(result.ops, draws)}
        wanted = self._names + [x.name for x in original.inputs]
        self._maker = FeedMaker(original, wanted, settings.given)
        self._ours = None
        if not source and self._is_runnable:
            run = partial(Executor(jit=False).run, original, fetch_list=self._names)
            self._ours = self._maker.accepted(run)

    def check(
        self, draft: Path, compare_programs: Callable[[], Verdict], original: Callable[[], Program]
    ) -> Verdict:
        """Raises AssertionError if it is wrong. The programs settle what ONNX Runtime cannot."""
        if self._source and _are_same(self._source, draft) and not self._random:
            proved = "The outputs match, since the nodes and weights are those of the original."
            return Verdict(self._names, 0, 0.0, [proved], [])
        if self._ours:
            inputs = Inputs(read_model(str(draft)).graph)
            feeds = [inputs.fitted(feed, feed, ()) for feed in self._ours[0]]
            expected, random = self._ours[1], self._random
        elif not self._source:
            return self._only_run(draft, "graphdrop cannot run the original", compare_programs)
        else:
            try:
                feeds, expected, random = self._run_original(self._source)
            except UnsupportedError as error:
                why = f"ONNX Runtime cannot run the original ({error})"
                return self._only_run(draft, why, compare_programs)
        try:
            session = Session(str(draft))
            actual = [session.run(feed, self._names) for feed in feeds]
        except ValueError as error:
            if self._source or not isinstance(error, UnsupportedError):
                raise AssertionError(f"ONNX Runtime cannot run the result: {error}") from error
            return _joined(compare_programs(), [], [f"ONNX Runtime cannot run it: {error}"])
        del session
        fixed = [name for name in self._names if name not in random]
        try:
            largest = self._compare(fixed, feeds, expected, actual)
        except MismatchError as error:
            cause = self._first_cause(draft, feeds[error.feed], random, original)
            raise with_cause(error, cause) from None
        where = "in ONNX Runtime" + ("" if self._source else " and graphdrop")
        error_size = f"with a largest error of {largest:.2g}"
        if len(fixed) == len(self._names):
            proved = f"The outputs match {where}, {error_size}."
            return Verdict(fixed, len(feeds), largest, [proved], [])
        proved = "The file runs in ONNX Runtime."
        if fixed:
            proved += f" The outputs that are not random match {where}, {error_size}."
        others = ", ".join(name for name in self._names if name in random)
        unproved = (
            f"ONNX Runtime draws its own numbers, so these were not compared there: {others}."
        )
        return _joined(compare_programs(), [proved], [unproved])

    def _first_cause(
        self, draft: Path, feed: Feed, random: set[str], original: Callable[[], Program]
    ) -> str:
        """The first value of the written file that differs from the original's of that name."""
        model = read_model(str(draft))
        nodes = {y: node.op_type for node in model.graph.node for y in node.output if y}
        try:
            if self._source:
                source = read_model(str(self._source))
                known = graphs.own_names(source.graph) - random
                names = [y for y in nodes if y in known]
                expected = _values(source, self._source, self._bypasses, names, feed)
            else:
                program = original()
                names = [y for y in nodes if y in program.variables and y not in random]
                expected = Executor(jit=False).run(program, feed, names)
            actual = _values(model, draft, [], names, feed)
        except ValueError:  # Not every value can be an output, and the mismatch stands anyway.
            return ""
        for name, new, old in zip(names, actual, expected, strict=True):
            if complaint := self._tolerance.difference(flattened(new)[0], flattened(old)[0]):
                value = f"{name!r} of the written {nodes[name]} node"
                return f"the first value that differs is {value}, which {complaint}"
        return ""

    def _run_original(self, source: Path) -> tuple[list[Feed], list[list[Any]], set[str]]:
        """The feeds, their results, and the values that are random on either side."""
        model = read_model(str(source))
        if missing := set(self._names) - graphs.own_names(model.graph):
            raise UnsupportedError(f"it has no value named {min(missing)!r}")
        is_edited = reference.to_test_mode(model, self._bypasses, self._names)
        random, inputs = self._random | reference.random_values(model), Inputs(model.graph)
        seconds, edited = _time_limit(model), is_edited and model.SerializeToString()
        del model
        try:
            session = Session(edited or str(source), os.path.dirname(os.path.abspath(source)))
        except ValueError as error:
            raise UnsupportedError(str(error)) from error
        return *self._accepted(session, inputs, seconds), random

    def _accepted(
        self, session: Session, inputs: Inputs, seconds: float | None
    ) -> tuple[list[Feed], list[list[Any]]]:
        def run(feed: Feed, guess: tuple[int, ...]) -> list[Any]:
            fitted = inputs.fitted(feed, self._given, guess)
            is_given = fitted.keys() <= self._given.keys()
            try:
                return session.run(fitted, self._names, None if is_given else seconds)
            except TimeoutError:
                raise NoFeedError("a Loop did not end on made-up inputs; pass a feed") from None
            except ValueError as error:
                if not fitted:
                    raise UnsupportedError(str(error)) from error
                raise ValueError(f"ONNX Runtime refuses the feed: {error}") from error

        guesses = list(inputs.guesses)
        while True:
            guess = guesses.pop(0)
            try:
                feeds, results = self._maker.accepted(partial(run, guess=guess))
                return [inputs.fitted(x, self._given, guess) for x in feeds], results
            except NoFeedError as error:
                if not (guesses and error.__cause__):  # With no cause, the shapes are not at fault.
                    raise

    def _only_run(self, draft: Path, why: str, compare_programs: Callable[[], Verdict]) -> Verdict:
        verdict = compare_programs()
        unproved = [f"The whole file was not compared, since {why}."]
        model = read_model(str(draft))
        inputs, seconds = Inputs(model.graph), _time_limit(model)
        del model
        try:
            self._accepted(Session(str(draft)), inputs, seconds)
        except ValueError as error:
            reason = "" if self._source else f": {error}"
            return _joined(verdict, [], [*unproved, f"It was not run in ONNX Runtime{reason}."])
        return _joined(verdict, ["The file runs in ONNX Runtime."], unproved)

    def _compare(
        self, fixed: Sequence[str], feeds: Sequence[Feed], *sides: Sequence[Sequence[Any]]
    ) -> float:
        """The largest error in the `fixed` outputs."""
        places = [self._names.index(name) for name in fixed]
        labels = [f"the output {name!r}" for name in fixed]
        before, after = ([[flattened(row[at]) for at in places] for row in side] for side in sides)
        for rows in zip(before, after, strict=True):
            for label, (_, old), (_, new) in zip(labels, *rows, strict=True):
                if old != new:
                    raise AssertionError(f"{label} is {new}, but was {old}")
        expected, actual = ([[a for a, _ in row] for row in side] for side in (before, after))
        default = max([self._tolerance.default, *(TOLERANCES.get(a.dtype, 0) for a in expected[0])])
        arrays = [{name: flattened(x)[0] for name, x in feed.items()} for feed in feeds]
        tolerance = replace(self._tolerance, default=default)
        return assert_close(labels, arrays, expected, actual, tolerance, len(labels))


def _values(
    model: ModelProto,
    path: Path,
    bypasses: Sequence[reference.Bypass],
    names: list[str],
    feed: Feed,
) -> list[Any]:
    reference.to_test_mode(model, bypasses, names)
    return Session(model.SerializeToString(), str(path.absolute().parent)).run(feed, names)


def _joined(verdict: Verdict, proved: list[str], unproved: list[str]) -> Verdict:
    return verdict._replace(proved=verdict.proved + proved, unproved=verdict.unproved + unproved)


def _time_limit(model: ModelProto) -> float | None:
    has_loop = any(node.op_type == "Loop" for node in graphs.nodes_in(model))
    return _SECONDS_FOR_A_LOOP if has_loop else None


def _are_same(source: Path, draft: Path) -> bool:
    """Whether two files hold one computation, which is in test mode."""
    if outline_of(source).data_files or outline_of(source) != outline_of(draft):
        return False
    before, after = read_model(str(source)), read_model(str(draft))

    def parts(model: ModelProto) -> Iterable[Any]:
        fields = ("node", "input", "output", "initializer", "sparse_initializer")
        return [model.opset_import, model.functions, *(getattr(model.graph, f) for f in fields)]

    outputs = graphs.output_names(before.graph)
    return parts(before) == parts(after) and not reference.to_test_mode(before, [], outputs)
