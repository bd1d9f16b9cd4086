"""Decides which op of one program is which of another, without trusting temporaries' names."""

from __future__ import annotations

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from difflib import SequenceMatcher
from typing import TypeAlias

from graphdrop.ir.attributes import attrs_key
from graphdrop.ir.op import Op
from graphdrop.ir.program import Program
from graphdrop.ir.variable import Variable

Key: TypeAlias = Callable[[Op], Hashable]

# Aligning takes quadratic time, so past this many ops it starts from the rare ones only.
_ALIGNED_IN_FULL = 2000


class Matching:
    """`twins` maps ops of `after` to ops of `before`, one to one.

    `names` gives the temporaries of `after` the names of those they stand for in `before`. It is
    one to one as well, so two programs that print alike under it are the same graph. With
    `loose_names`, a temporary may also stand for a result whose name only one program has.
    """

    def __init__(self, before: Program, after: Program, loose_names: bool = False) -> None:
        self._before, self._after, self._loose_names = before, after, loose_names
        self.twins: dict[Op, Op] = {}
        self.names: dict[str, str] = {}
        self._taken: set[str] = set()
        if before.lineage is after.lineage:  # Passes keep the names of what they keep.
            self._pair_equal(_results, _results)
        else:
            keys = [_with_names, _without_names, _kind]
            for new, old in _aligned(_in_use_order(before), _in_use_order(after), keys):
                self._pair(new, old)
        self._pair_equal(lambda op: _work(op, {}), lambda op: _work(op, self.names))
        self._pair_equal(lambda op: _data(op, {}), lambda op: _data(op, self.names))
        self._pair_equal(_as_built, _as_built)
        self._pair_equal(_as_loop, _as_loop)
        self._name_the_rest()

    def _pair(self, new: Op, old: Op) -> None:
        self.twins[new] = old
        self._name(new.outputs, old.outputs)

    def _name(self, new: Sequence[Variable], old: Sequence[Variable]) -> None:
        for value, twin in zip(new, old, strict=False):
            is_free = value.name not in self.names and twin.name not in self._taken
            if is_free and self._may_stand_for(value, twin):
                self.names[value.name] = twin.name
                self._taken.add(twin.name)

    def _may_stand_for(self, new: Variable, old: Variable) -> bool:
        if new.is_temporary == old.is_temporary:
            return new.is_temporary
        named, other = (old, self._after) if new.is_temporary else (new, self._before)
        return self._loose_names and named.kind == "result" and named.name not in other.variables

    def _pair_equal(self, old_key: Key, new_key: Key) -> None:
        """Pair the ops that are still single and have equal keys, in order."""
        paired, waiting = set(self.twins.values()), defaultdict[Hashable, deque[Op]](deque)
        for old in self._before.ops:
            if old not in paired:
                waiting[old_key(old)].append(old)
        for new in self._after.ops:
            if new not in self.twins and (candidates := waiting.get(new_key(new))):
                self._pair(new, candidates.popleft())

    def _name_the_rest(self) -> None:
        """A new op's result is named after what it replaces, so that its readers look unchanged."""
        for new, old in self.twins.items():
            self._name(new.inputs, old.inputs)
        self._name(self._after.outputs, self._before.outputs)
        old_names, new_names = self._before.variables, self._after.variables
        unused = (n for n in map(str, itertools.count()) if not (n in old_names or n in new_names))
        for name, value in new_names.items():
            if value.is_temporary and name not in self.names:
                is_taken = name in self._taken or (name in old_names and not self._is_twin(value))
                self.names[name] = next(unused) if is_taken else name

    def _is_twin(self, value: Variable) -> bool:
        return self._before.var(value.name).identity is value.identity


def _kind(op: Op) -> Hashable:
    return op.type, op.role


def _results(op: Op) -> Hashable:
    return _kind(op), tuple([value.name for value in op.outputs or op.writes])


def _work(op: Op, names: dict[str, str]) -> Hashable:
    return _without_names(op), tuple([names.get(x.name, x.name) for x in op.inputs])


def _data(op: Op, names: dict[str, str]) -> Hashable:
    """What stays of an op that gets other weights."""
    data = [names.get(x.name, x.name) for x in op.inputs if not x.is_stored]
    return _without_names(op), tuple(data)


def _as_built(op: Op) -> Hashable:
    """What stays of an op that a rule builds again on other inputs."""
    return _without_names(op), op.location


def _as_loop(op: Op) -> Hashable:
    """What stays of a loop whose body and results' names both change."""
    return (_kind(op), op.location, op.signature.results) if op.body else object()


def _without_names(op: Op) -> Hashable:
    return _kind(op), attrs_key(op.attrs), op.signature.results


def _with_names(op: Op) -> Hashable:
    named = [value.name for value in op.inputs + op.outputs if not value.is_temporary]
    return _without_names(op), tuple(named)


def _in_use_order(program: Program) -> list[Op]:
    """The ops as a depth-first walk from the outputs finishes them: the same for equal graphs."""
    unread = [op for op in program.ops if not any(map(program.readers, op.outputs))]
    roots = [y.producer for y in program.outputs if y.producer] + unread
    stack = [(op, False) for op in reversed(roots)]
    order: list[Op] = []
    seen: set[Op] = set()
    while stack:
        op, is_finished = stack.pop()
        if is_finished:
            order.append(op)
        elif op not in seen:
            seen.add(op)
            stack.append((op, True))
            stack += [(x.producer, False) for x in reversed(op.inputs) if x.producer]
    return order


def _shared_start(a: Sequence[Hashable], b: Sequence[Hashable]) -> int:
    length = min(len(a), len(b))
    return next((at for at in range(length) if a[at] != b[at]), length)


def _aligned(old: list[Op], new: list[Op], keys: Sequence[Key]) -> Iterator[tuple[Op, Op]]:
    """Pairs that are equal under the first key and, in the gaps between them, under the next."""
    key, *looser = keys
    a, b = list(map(key, old)), list(map(key, new))
    # Among repeated layers the longest match may lie a layer off, so the ends are matched first.
    head = _shared_start(a, b)
    tail = _shared_start(a[head:][::-1], b[head:][::-1])
    yield from ((new[at], old[at]) for at in range(-tail, head))
    middle = slice(head, -tail or None)
    old, new, a, b = old[middle], new[middle], a[middle], b[middle]
    matcher = SequenceMatcher(None, a, b, autojunk=len(new) > _ALIGNED_IN_FULL)
    for outcome, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        old_part, new_part = old[old_start:old_end], new[new_start:new_end]
        if outcome == "equal":
            yield from zip(new_part, old_part, strict=True)
        elif outcome == "replace" and looser:
            yield from _aligned(old_part, new_part, looser)
