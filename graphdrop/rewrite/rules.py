"""Rewrite rules, and the driver that turns them into passes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar, overload

from graphdrop.base.errors import unknown_name
from graphdrop.base.garbage import collection_paused
from graphdrop.ir.definition import OpDef
from graphdrop.ir.formula import formula_of, leaves
from graphdrop.ir.op import Op, needed_ops
from graphdrop.ir.program import Program
from graphdrop.ir.registry import BUILT_IN, REGISTRY, is_built_in
from graphdrop.ir.scope import Building
from graphdrop.ir.variable import Variable
from graphdrop.rewrite.bodies import in_bodies
from graphdrop.rewrite.draft import Draft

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
_SEALED = Skip("runtimes do best with the form that it has in its file")


class Skipped(NamedTuple):
    """An op that a rule looked at and left alone."""

    rule: str
    op: Op
    reason: str


RuleFunction: TypeAlias = Callable[[Op], Variable | Sequence[Variable] | Skip | None]
Inside: TypeAlias = Callable[[Op, Program], bool]

_skipped: ContextVar[list[Skipped] | None] = ContextVar("skipped", default=None)


@overload
def rule(
    *kinds: OpDef | str,
    preserves_values: bool = False,
    reads_weights: bool = False,
    inside: Inside | None = None,
) -> Callable[[RuleFunction], Rule]: ...
@overload
def rule(function: RuleFunction, /) -> Rule: ...
def rule(
    *kinds: Any, preserves_values: bool = False, reads_weights: bool = False, inside: Any = None
) -> Any:
    """Make a pass of a function that builds the replacement for one op of `kinds`.

    A kind is an op such as `ops.relu`, its layer or its name. With none, the rule sees every op.
    Unless it `preserves_values`, it is refused on an op that has been differentiated, whose
    gradient would go stale. One that `reads_weights` may declare parameters computed from them,
    and its pass returns a snapshot of the state. A user's op whose formula holds an op of `kinds`
    for which `inside(op, program)` is true is inlined first, unless it has a gradient of its own.

    >>> from graphdrop import layers, parse
    >>> @rule("relu")
    ... def use_gelu(op):
    ...     return layers.gelu(op.inputs[0])
    >>> use_gelu(parse("input %x: f32[4]\\n%y = relu(%x)")).ops
    [%y: f32[4] = gelu(%x)]
    """
    if len(kinds) == 1 and callable(kinds[0]) and _type_of(kinds[0]) is None:
        return Rule(kinds[0], frozenset(), preserves_values, reads_weights)  # A bare `@rule`.
    types = set()
    for kind in kinds:
        if (type := _type_of(kind)) is None:
            raise TypeError(f'a rule applies to ops such as ops.dropout or "dropout", got {kind!r}')
        if type not in REGISTRY:
            raise unknown_name("type of op", type, REGISTRY)
        is_layer = not isinstance(kind, OpDef | str) and type in BUILT_IN
        named = kind if isinstance(kind, OpDef) else (BUILT_IN if is_layer else REGISTRY)[type]
        types.add(_key(named))
    return lambda function: Rule(
        function, frozenset(types), preserves_values, reads_weights, inside
    )


def _type_of(kind: Any) -> str | None:
    if isinstance(kind, OpDef):
        return kind.name
    if getattr(kind, "__module__", "").startswith("graphdrop.layers"):
        return str(kind.__name__)
    return kind if isinstance(kind, str) else None


def _key(definition: OpDef) -> Hashable:
    """A user's op goes by its name, since it may be defined again."""
    return definition if is_built_in(definition) else definition.name


def program_of(value: Variable) -> Program:
    """The program that a rule is looking at, given any of its values."""
    assert isinstance(value.program, Program)
    return value.program


def rebuilt(op: Op, *inputs: Variable, **attrs: Any) -> Variable:
    """`op` again, with `inputs` for its first inputs and with `attrs` changed.

    It keeps its stream, so a random op draws what it did, for each position in row-major order.
    """
    return op.definition(*inputs, *op.inputs[len(inputs) :], **{**op.attrs, **attrs})


def is_private(value: Variable) -> bool:
    """Whether `value` goes away with its reader: it has only one, and is not an output.

    One that touches a sealed op never does.
    """
    program = program_of(value)
    ops = [*program.readers(value), *filter(None, [value.producer])]
    is_sealed = any(op.origin.is_sealed for op in ops)
    return len(program.readers(value)) == 1 and not program.is_output(value) and not is_sealed


def analysis(function: Callable[[Program], T]) -> Callable[[Program], T]:
    """Compute `function` once per program, for a rule that needs more than one op's neighbours."""

    @functools.wraps(function)
    def cached(program: Program) -> T:
        return program.analysis(function)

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
        types: frozenset[Hashable],
        preserves_values: bool,
        reads_weights: bool,
        inside: Inside | None = None,
    ) -> None:
        functools.update_wrapper(self, function)
        self.name = function.__name__
        self.function = function
        self.types = types
        self.preserves_values = preserves_values
        self.reads_weights = reads_weights
        self.inside = inside
        # Of the built-in rules, only those that look inside ops have a use for a sealed one.
        self._tidies = inside is None and function.__module__.startswith("graphdrop.passes.")

    def __call__(self, program: Program) -> Program:
        """The rewritten program. `program` and its state are left as they were."""
        return self.detached(self.settled(program), program)

    def __repr__(self) -> str:
        return f"<rule {self.name}>"

    def detached(self, result: Program, original: Program) -> Program:
        """`result`, or a copy if it shares more with `original` than this pass's results may."""
        snapshot = self.reads_weights and result.state is original.state
        if snapshot or result is original:
            return result.extract(result.ops, result.declarations, result.outputs, snapshot)
        return result

    @collection_paused()
    def settled(self, program: Program) -> Program:
        """The rewritten program, which is `program` itself if nothing changes."""
        if not isinstance(program, Program):
            raise TypeError(f"{self.name} takes a Program, got {type(program).__name__}")
        if self.inside:
            program = opened(program, functools.partial(self._opens, program))
        check = functools.partial(self._check_turn, program.lineage.counters["#streams"])
        program = in_bodies(program, self.settled, check)
        stalls, most_rewrites = 0, len(program.ops) + MAX_EXTRA_REWRITES
        while any(map(self._sees, program.ops)):
            draft, rewrites = self._sweep(program)
            if not rewrites:
                break
            program = draft.finished(snapshot=self.reads_weights)
            stalls += len(program.ops) >= len(draft.old.ops)
            if stalls >= MAX_SWEEPS or rewrites > most_rewrites:
                raise ValueError(
                    f"{self.name} never settles: it keeps rewriting its own results; "
                    "return Skip for an op that is already as it should be"
                )
        program.analysis(_settled_by).add(self)
        return program

    def _sees(self, op: Op) -> bool:
        types, definition = self.types, op.definition
        return (
            not types
            or definition in types
            or (definition.name in types and _key(definition) in types)
        )

    def _opens(self, program: Program, op: Op) -> bool:
        assert self.inside is not None
        held = (leaf for leaf in leaves([op]) if self._sees(leaf))
        return op.definition.grad is None and any(self.inside(leaf, program) for leaf in held)

    def _sweep(self, old: Program) -> tuple[Draft, int]:
        """Visit each op once. The rule looks at the old program, and builds in the draft."""
        draft, rewrites, skipped = Draft(old), 0, []
        for op in old.ops:
            if not op.outputs or not self._sees(op):
                draft.keep(op)
                continue
            streams = old.lineage.counters["#streams"]
            with Building(draft, op.origin):
                outcome = _SEALED if op.origin.is_sealed and self._tidies else self.function(op)
            if outcome is None or isinstance(outcome, Skip):
                reason = outcome.reason if outcome else "it returned None"
                skipped.append(Skipped(self.name, op, reason))
                draft.keep(op)
                continue
            rewrites += 1
            replacements = draft.fetches(self._checked(op, outcome))
            if old.lineage.counters["#streams"] > streams and op in _differentiated(old):
                self._refuse_new_masks(op, needed_ops(draft.ops, replacements), streams)
            for result, replacement in zip(op.outputs, replacements, strict=True):
                draft.replace(result, replacement)
        if draft.state and not self.reads_weights:
            raise ValueError(f"{self.name} declares state, so it needs reads_weights=True")
        if not rewrites and (record := _skipped.get()) is not None:
            record += skipped
        return draft, rewrites

    def _about(self, op: Op, complaint: str) -> str:
        return f"{self.name} {complaint}\n  on {op!r}\n  built at {op.location}"

    def _check_turn(self, first_stream: int, loop: Op, turn: Program) -> None:
        self._refuse_if_differentiated(loop)
        if loop in _differentiated(program_of(loop.outputs[0])):
            self._refuse_new_masks(loop, turn.ops, first_stream)

    def _refuse_new_masks(self, op: Op, replacing: Sequence[Op], first_stream: int) -> None:
        for new in leaves(replacing):
            is_fresh = new.attrs.get("seed") is None and new.attrs.get("stream", -1) >= first_stream
            if new.is_random and is_fresh:
                complaint = (
                    f"gives {new.type} a new mask, but the gradient that is already built has the "
                    "old one; keep it with graphdrop.rewrite.rebuilt"
                )
                raise ValueError(self._about(op, complaint))

    def _refuse_if_differentiated(self, op: Op) -> None:
        if not self.preserves_values and op in _differentiated(program_of(op.outputs[0])):
            complaint = (
                "would change an op whose gradient is already built; run it before minimize, "
                "or declare preserves_values=True if it does"
            )
            raise ValueError(self._about(op, complaint))

    def _checked(self, op: Op, outcome: Any) -> list[Variable]:
        about = functools.partial(self._about, op)
        values = list(outcome) if isinstance(outcome, list | tuple) else [outcome]
        if len(values) != len(op.outputs) or not all(isinstance(v, Variable) for v in values):
            raise TypeError(about(f"must return a Variable per result, or Skip, not {outcome!r}"))
        self._refuse_if_differentiated(op)
        for old, new in zip(op.outputs, values, strict=True):
            if new is old:
                raise ValueError(about("must return Skip to leave an op alone"))
            sizes = zip(old.shape, new.shape, strict=False)
            differs = any(a != b and isinstance(a - b, int) for a, b in sizes)
            if differs or (old.dtype, old.ndim) != (new.dtype, new.ndim):
                raise ValueError(about(f"replaced {old.type} with {new.type}"))
        return values


def opened(program: Program, is_chosen: Callable[[Op], bool] = lambda op: True) -> Program:
    """`program` with the chosen composite ops inlined, to any depth. Itself, if it has none."""
    program = in_bodies(program, functools.partial(opened, is_chosen=is_chosen))
    chosen = {op for op in program.ops if op.is_composite and is_chosen(op)}
    if not chosen:
        return program
    draft = Draft(program)
    for op in program.ops:
        if op not in chosen:
            draft.keep(op)
            continue
        with Building(draft, op.origin):
            results = formula_of(op).inline(op.inputs, deep=is_chosen)
        for result, replacement in zip(op.outputs, results, strict=True):
            draft.replace(result, replacement)
    return opened(draft.finished(snapshot=False), is_chosen)  # The loops in them may hold more.


class Together:
    """A pass that runs rules in turn while any has work: one's result may open another's way."""

    def __init__(self, name: str, rules: Sequence[Rule]) -> None:
        self.__name__, self.rules = name, rules

    def __call__(self, program: Program) -> Program:
        return self.detached(self.settled(program), program)

    def __repr__(self) -> str:
        return f"<rules {self.__name__}>"

    def detached(self, result: Program, original: Program) -> Program:
        return self.rules[0].detached(result, original)

    def settled(self, program: Program) -> Program:
        if not isinstance(program, Program):
            raise TypeError(f"{self.__name__} takes a Program, got {type(program).__name__}")
        while pending := [r for r in self.rules if r not in program.analysis(_settled_by)]:
            for each in pending:
                program = each.settled(program)
        return program


def _settled_by(program: Program) -> set[Rule]:
    """The rules that have found no work in this very program."""
    return set()


_differentiated = analysis(Program.differentiated)
