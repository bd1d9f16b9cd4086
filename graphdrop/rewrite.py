"""Rewrite rules, and the driver that turns them into passes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

from graphdrop import ops
from graphdrop.ir.definition import OpDef
from graphdrop.ir.op import Op, needed_ops
from graphdrop.ir.program import Program
from graphdrop.ir.scope import Building
from graphdrop.ir.variable import Variable

# A rule is given up on after this many sweeps that leave the program no shorter,
MAX_SWEEPS = 100
# or once its own results call for this many more rewrites than the program did.
MAX_EXTRA_REWRITES = 2000

T = TypeVar("T")


@dataclass(frozen=True)
class Skip:
    """What a rule returns to leave an op alone, and why."""

    reason: str


# A backward op is the only sign that the op it serves has a gradient, so tidying leaves it.
IN_A_GRADIENT = Skip("it is part of a gradient")


class Skipped(NamedTuple):
    """An op that a rule looked at and left alone."""

    rule: str
    op: Op
    reason: str


RuleFunction: TypeAlias = Callable[[Op], Variable | Sequence[Variable] | Skip]

_skipped: ContextVar[list[Skipped] | None] = ContextVar("skipped", default=None)


def rule(
    *kinds: OpDef, preserves_values: bool = False, reads_weights: bool = False
) -> Callable[[RuleFunction], Rule]:
    """Make a pass of a function that builds the replacement for one op of `kinds`.

    With no `kinds` it sees every op. Unless it `preserves_values`, the rule is refused on an op
    that has been differentiated, whose gradient would go stale. One that `reads_weights` may
    declare parameters computed from them, and its pass returns a snapshot of the state.

    >>> from graphdrop import layers, parse
    >>> @rule(ops.relu)
    ... def use_gelu(op):
    ...     return layers.gelu(op.inputs[0])
    >>> use_gelu(parse("input %x: f32[4]\\n%y = relu(%x)")).ops
    [%y: f32[4] = gelu(%x)]
    """
    for kind in kinds:
        if not isinstance(kind, OpDef):
            raise TypeError(f"a rule applies to definitions such as ops.dropout, got {kind!r}")
    return lambda function: Rule(function, frozenset(kinds), preserves_values, reads_weights)


def program_of(value: Variable) -> Program:
    """The program that a rule is looking at, given any of its values."""
    assert isinstance(value.program, Program)
    return value.program


def is_private(value: Variable) -> bool:
    """Whether `value` goes away with its reader: it has only one, and is not an output."""
    program = program_of(value)
    return len(program.readers(value)) == 1 and not program.is_output(value)


def analysis(function: Callable[[Program], T]) -> Callable[[Program], T]:
    """Compute `function` once per program, for a rule that needs more than one op's neighbours."""

    @functools.wraps(function)
    def cached(program: Program) -> T:
        if function not in program.cache:
            program.cache[function] = function(program)
        result: T = program.cache[function]
        return result

    return cached


@contextmanager
def recording_skips() -> Iterator[list[Skipped]]:
    """A list of what the rules that run in the block leave alone, once they have settled."""
    skipped: list[Skipped] = []
    token = _skipped.set(skipped)
    try:
        yield skipped
    finally:
        _skipped.reset(token)


class Rule:
    """A pass that applies one function to every matching op, until none changes."""

    def __init__(
        self,
        function: RuleFunction,
        kinds: frozenset[OpDef],
        preserves_values: bool,
        reads_weights: bool,
    ) -> None:
        functools.update_wrapper(self, function)
        self.name = function.__name__
        self.function = function
        self.kinds = kinds
        self.preserves_values = preserves_values
        self.reads_weights = reads_weights

    def __call__(self, program: Program) -> Program:
        """The rewritten program. `program` and its state are left as they were."""
        if not isinstance(program, Program):
            raise TypeError(f"{self.name} takes a Program, got {type(program).__name__}")
        if self.reads_weights:
            program = program.extract(program.ops, program.declarations, program.outputs, True)
        is_a_copy = self.reads_weights
        stalls, most_rewrites = 0, len(program.ops) + MAX_EXTRA_REWRITES
        while not is_a_copy or any(map(self.applies_to, program.ops)):
            sweep = _Sweep(self, program)
            program, is_a_copy = sweep.run(), True
            if not sweep.rewrites:
                if (skipped := _skipped.get()) is not None:
                    skipped += sweep.skipped
                break
            stalls += len(program.ops) >= len(sweep.old.ops)
            if stalls >= MAX_SWEEPS or sweep.rewrites > most_rewrites:
                raise ValueError(f"{self.name} never settles: it keeps rewriting its own results")
        return program

    def __repr__(self) -> str:
        return f"<rule {self.name}>"

    def applies_to(self, op: Op) -> bool:
        return bool(op.outputs) and (op.definition in self.kinds or not self.kinds)


class _Sweep:
    """One visit to each op. The rule looks at the old program and builds in the new."""

    def __init__(self, rule: Rule, old: Program) -> None:
        self.rule, self.old = rule, old
        self.new = old.blank(old.declarations)
        self.rewrites = 0
        self.skipped: list[Skipped] = []
        self.differentiated = old.differentiated()
        # Identities that keep an old name alive until the end of the sweep.
        self.bridges: set[Op | None] = set()

    def run(self) -> Program:
        for op in self.old.ops:
            if self.rule.applies_to(op) and (replacements := self._replacements(op)):
                self.rewrites += 1
                for result, replacement in zip(op.outputs, replacements, strict=True):
                    self._stand_in(op, result, replacement)
            else:
                self.new.adopt(op)
        if self.rewrites:
            return self._tidied()
        self.new.keep_outputs(self.old.outputs, like=self.old)
        return self.new

    def _replacements(self, op: Op) -> list[Variable]:
        wanted: list[Variable] = []
        stored = len(self.new.state)
        with Building(self.new, op.origin), self.new.keeping_only(wanted):
            outcome = self.rule.function(op)
            if len(self.new.state) > stored and not self.rule.reads_weights:
                raise ValueError(f"{self.rule.name} declares state, so it needs reads_weights=True")
            if isinstance(outcome, Skip):
                self.skipped.append(Skipped(self.rule.name, op, outcome.reason))
            else:
                wanted += self._checked(op, outcome)
        return wanted

    def _checked(self, op: Op, outcome: Any) -> list[Variable]:
        about = f"\n  on {op!r}\n  built at {op.location}"
        values = list(outcome) if isinstance(outcome, list | tuple) else [outcome]
        if len(values) != len(op.outputs) or not all(isinstance(v, Variable) for v in values):
            raise TypeError(
                f"{self.rule.name} must return Variables or Skip, not {outcome!r}{about}"
            )
        if not self.rule.preserves_values and op in self.differentiated:
            raise ValueError(
                f"{self.rule.name} would change an op whose gradient is already built; run it "
                f"before minimize, or declare preserves_values=True if it does{about}"
            )
        for old, new in zip(op.outputs, values, strict=True):
            if new is old:
                raise ValueError(f"{self.rule.name} must return Skip to leave an op alone{about}")
            sizes = zip(old.shape, new.shape, strict=False)
            differs = any(isinstance(a - b, int) and a != b for a, b in sizes)
            if differs or (old.dtype, old.ndim) != (new.dtype, new.ndim):
                raise ValueError(f"{self.rule.name} replaced {old.type} with {new.type}{about}")
        return self.new.fetches(values)

    def _stand_in(self, op: Op, result: Variable, replacement: Variable) -> None:
        if replacement.name in self.old.variables or not replacement.is_temporary:
            (replacement,) = self.new.append(ops.identity, [replacement], {}, op.origin)
            self.bridges.add(replacement.producer)
        self.new.rename(replacement, result)

    def _tidied(self) -> Program:
        """The new program without the bridges, and without what the rule left unread."""
        old, new = self.old, self.new
        outputs = new.fetches(old.outputs)
        unread = [v for v in old.variables.values() if v.kind == "input" or not old.readers(v)]
        wanted = outputs + new.fetches(unread)
        kept = needed_ops(new.ops, wanted, {op for op in new.ops if op.writes})
        in_use = {*wanted, *(x for op in kept for x in op.inputs)}
        tidy = new.blank(v for v in new.declarations if v in in_use)
        stand_ins: dict[Variable, Variable] = {}
        pinned = set(outputs)
        renamed: dict[Variable, Variable] = {}
        for op in kept:
            inputs = [stand_ins.get(x, x) for x in op.inputs]
            if op in self.bridges and op.outputs[0] not in pinned:
                stand_ins[op.outputs[0]] = inputs[0]
            elif op in self.bridges and inputs[0].is_temporary and inputs[0] not in pinned:
                # An output keeps its name, which the temporary behind it can take over.
                stand_ins[op.outputs[0]], renamed[inputs[0]] = inputs[0], op.outputs[0]
                pinned.add(inputs[0])
            else:
                tidy.adopt(op, inputs=inputs)
        for temporary, output in renamed.items():
            tidy.rename(tidy.var(temporary), output)
        tidy.keep_outputs(outputs, like=old)
        if self.rule.reads_weights:
            for name in set(tidy.state).difference(tidy.variables):
                tidy.state.remove(name)
        return tidy
