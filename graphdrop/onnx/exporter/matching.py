"""Tells whether a value is still computed as it was on loading, and from which values.

Nothing is taken on trust from the passes: the ops are compared, from the value back to those that
had names in the file. Whatever now stands in those places is what the file's nodes must read.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphdrop import ops
from graphdrop.ir.attributes import key_of
from graphdrop.ir.nested import BODY, body_in
from graphdrop.ir.op import Op, nested_ops
from graphdrop.ir.program import Program
from graphdrop.ir.sizes import Size
from graphdrop.ir.types import Array
from graphdrop.ir.variable import Variable
from graphdrop.onnx.exporter.builder import constant_shape
from graphdrop.onnx.source import Recipe, Source
from graphdrop.ops.noise import FAMILY
from graphdrop.ops.opaque import OPAQUE, opaque_dropout
from graphdrop.ops.random import UPSCALE


class Leaf(NamedTuple):
    value: Variable
    # A pass has folded into this weight the transpose that its node does, as a Gemm can.
    is_transposed: bool = False


class Match(NamedTuple):
    # By their names in the file, the values that it is made of.
    leaves: dict[str, Leaf]
    # A pass has removed a dropout from inside one of its nodes.
    lacks_dropout: bool


class Matcher:
    def __init__(self, program: Program, source: Source) -> None:
        self._program, self._source = program, source
        dropouts = (*FAMILY, opaque_dropout)
        self.has_dropout = any(op.definition in dropouts for op in nested_ops(program.ops))
        # Where a node's last op is gone, as when a function ends in a dropout, the one before it
        # gives the node's result.
        before = ((self._input_if_removed(recipe), name) for name, recipe in source.recipes.items())
        self._removed_readers = {x: name for x, name in before if x and not self._is_named(x)}

    def name_of(self, value: Variable) -> str:
        """What the file calls it, if anything."""
        name = value.name
        while (
            name in self._removed_readers
            and self._removed_readers[name] not in self._program.variables
        ):
            name = self._removed_readers[name]
        return name

    def match(self, root: Variable) -> Match | None:
        """None if `root` has changed."""
        source, leaves, own = self._source, dict[str, Leaf](), self.name_of(root)
        recipe = source.recipes.get(own)
        if recipe is None or own not in source.values or recipe.type != root.type:
            return None
        pending, seen = [(own, root)], set[tuple[str, Variable]]()
        while pending:
            name, value = pair = pending.pop()
            if pair in seen:
                continue
            seen.add(pair)
            recipe = source.recipes[name]
            if name != own and self._is_named(name) and recipe.type == value.type:
                if value is root or not self._bind(leaves, name, Leaf(value)):
                    return None
            elif (operands := self._operands(recipe, value)) is not None:
                pending += operands
            elif self._is_folded_transpose(recipe, value):
                if not self._bind(leaves, recipe.inputs[0], Leaf(value, is_transposed=True)):
                    return None
            elif (before := self._input_if_removed(recipe)) is not None:
                pending.append((before, value))
            elif self._is_merged_reshape(recipe, value, root):
                pending.append((recipe.inputs[0], value))
            elif not (self.is_folded(name, value) or self._is_inner_weight(name, value)):
                return None
        recipes = [source.recipes[name] for name, _ in seen if name not in leaves]
        bodies = filter(None, [body_in(recipe.attrs) for recipe in recipes])
        recipes += [Recipe.of(op.outputs[0]) for body in bodies for op in nested_ops(body.ops)]
        lacks_dropout = any(map(self._is_removed_dropout, recipes))
        return Match(leaves, lacks_dropout)

    def is_folded(self, name: str, value: Variable) -> bool:
        """Whether `value` is the constant that the value of this name came to."""
        known, now = self._source.known.get(name), constant_in(value)
        return known is not None and now is not None and _is_same(known, now)

    def _is_named(self, name: str) -> bool:
        return name in self._source.values or name in self._source.originals

    def _bind(self, leaves: dict[str, Leaf], name: str, leaf: Leaf) -> bool:
        """A tensor that was loaded as several copies can be one again only while they are equal."""
        name = name if name in self._source.values else self._source.originals[name]
        first, state = leaves.setdefault(name, leaf), self._program.state
        if first.is_transposed != leaf.is_transposed or first.value is leaf.value:
            return first.is_transposed == leaf.is_transposed
        are_stored = first.value.is_stored and leaf.value.is_stored
        return are_stored and _is_same(state[first.value.name], state[leaf.value.name])

    def _is_inner_weight(self, name: str, value: Variable) -> bool:
        """Whether it is still what the file holds inside a node."""
        array = self._source.inner_weights.get(name)
        return (
            array is not None
            and value.is_stored
            and _is_same(array, self._program.state[value.name])
        )

    def _operands(self, recipe: Recipe, value: Variable) -> list[tuple[str, Variable]] | None:
        """What stands for each input of the recipe, if the op that gives `value` is like it."""
        op = value.producer
        if op is None or op.definition is not recipe.definition or recipe.type != value.type:
            return None
        # These have their own writer. So has a dropout that a test program keeps live.
        if op.definition in OPAQUE or (self._program.is_test and op.is_test is False):
            return None
        if len(op.outputs) <= recipe.position or op.outputs[recipe.position] is not value:
            return None
        pairs = zip(op.attrs.values(), recipe.attrs.values(), strict=True)
        if not all(a is b or a is op.body or key_of(a) == key_of(b) for a, b in pairs):
            return None
        if op.body:
            return self._operands_of_loop(recipe, op)
        if len(op.inputs) != len(recipe.inputs):
            return None
        return list(zip(recipe.inputs, op.inputs, strict=True))

    def _operands_of_loop(self, recipe: Recipe, op: Op) -> list[tuple[str, Variable]] | None:
        """Its body may have lost its dropout, and with that some of what it read."""
        old, new = recipe.attrs[BODY], op.attrs[BODY]
        if len(old.results) != len(new.results):
            return None
        count = op.attrs["carries"] + op.attrs["slices"]
        places, seen = {(at, at) for at in range(count)}, set[tuple[str, Variable]]()
        pending = [(a.name, b) for a, b in zip(old.results, new.results, strict=True)]
        while pending:
            name, value = pair = pending.pop()
            if pair in seen:
                continue
            seen.add(pair)
            was, producer = old.var(name), value.producer
            if (operands := self._operands(inner := Recipe.of(was), value)) is not None:
                pending += operands
            elif self._is_removed_dropout(inner):
                pending.append((inner.inputs[0], value))
            elif producer and producer.definition is ops.identity:
                pending.append((name, producer.inputs[0]))
            elif producer or was.producer:
                return None
            else:
                places.add((_place(was, old.inputs), _place(value, new.inputs)))
        if any(a != b and min(a, b) < count for a, b in places):
            return None
        return [(recipe.inputs[a], op.inputs[b]) for a, b in sorted(places)]

    def _is_folded_transpose(self, recipe: Recipe, value: Variable) -> bool:
        is_transpose = recipe.definition is ops.transpose and recipe.attrs["perm"] == (1, 0)
        if not (is_transpose and value.is_stored and recipe.type == value.type):
            return False
        return self._is_named(recipe.inputs[0]) and self._source.recipes[recipe.inputs[0]].is_stored

    def _input_if_removed(self, recipe: Recipe) -> str | None:
        return recipe.inputs[0] if self._is_removed_dropout(recipe) else recipe.passes_on

    def _is_removed_dropout(self, recipe: Recipe) -> bool:
        """Inside a function or a branch, which is then written without its Dropout nodes."""
        is_dropout = recipe.definition is ops.dropout and not self.has_dropout
        return is_dropout and recipe.attrs["dropout_implementation"] == UPSCALE

    def _is_merged_reshape(self, recipe: Recipe, value: Variable, root: Variable) -> bool:
        """The file's two nodes may be fewer than it takes to work out the shape for one."""
        op = root.producer
        if not (op and op.definition is recipe.definition is ops.reshape and value is op.inputs[0]):
            return False
        return constant_shape(value.shape, root.shape) is None


def constant_in(value: Variable) -> Array | None:
    op = value.producer
    if op and op.definition is ops.fill_constant and not value.shape:
        number = op.attrs["value"]
        with np.errstate(over="ignore"):
            return None if isinstance(number, Size) else np.asarray(number, value.dtype)
    return op.attrs["value"] if op and op.definition is ops.constant else None


def _place(value: Variable, values: Sequence[Variable]) -> int:
    return next(at for at, each in enumerate(values) if each is value)


def _is_same(a: Array, b: Array) -> bool:
    return (a.dtype, a.shape) == (b.dtype, b.shape) and a.tobytes() == b.tobytes()
