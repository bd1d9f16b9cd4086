"""The attributes of a composite op: one whose formula leaves something to the program.

A formula that calls layers leaves open their mode, their dropouts' streams and their weights.
The op is closed over these when it is built (closure conversion), so that every later expansion
of its formula gives the same ops. The weights become its last inputs.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from graphdrop.base.arguments import checked_integer, choice, integer
from graphdrop.base.philox import STREAM_BITS
from graphdrop.ir.nested import BODY, body_in
from graphdrop.ir.types import TensorType

if TYPE_CHECKING:
    from graphdrop.ir.definition import OpDef

MODE, STREAMS, WEIGHTS = "_mode", "_streams", "_weights"
IMPLICIT = frozenset({MODE, STREAMS, WEIGHTS})

# The first two are for the layers that were given no mode. A clone's two overrule those that were.
TRAIN, TEST, FOR_TEST, KEEP_DROPOUT = MODES = ("train", "test", "for_test", "keep_dropout")


class Needs(NamedTuple):
    """What tracing finds a formula to leave open."""

    mode: bool = False
    streams: int = 0
    weights: tuple[TensorType, ...] = ()


class Closure(NamedTuple):
    """An op's implicit attributes."""

    mode: str | None = None
    streams: range = range(0)
    weights: int = 0

    @classmethod
    def of(cls, attrs: Mapping[str, Any]) -> Closure:
        if MODE in attrs:
            choice(MODE, attrs[MODE], MODES)
        streams = attrs.get(STREAMS, (0, 0))
        if not isinstance(streams, tuple) or len(streams) != 2:
            raise TypeError(f"{STREAMS} must be [first, count], got {streams!r}")
        first, count = (checked_integer(STREAMS, item, STREAM_BITS) for item in streams)
        weights = integer(WEIGHTS, attrs.get(WEIGHTS, 0), 0)
        return cls(attrs.get(MODE), range(first, first + count), weights)


def is_composite(attrs: Mapping[str, Any]) -> bool:
    return not IMPLICIT.isdisjoint(attrs)


def explicit(attrs: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes that the op's definition declares."""
    return {key: value for key, value in attrs.items() if key not in IMPLICIT}


def own_mode(attrs: Mapping[str, Any]) -> bool | None:
    """The attribute `is_test`, if it is a mode."""
    return is_test if isinstance(is_test := attrs.get("is_test"), bool) else None


def has_mode(attrs: Mapping[str, Any]) -> bool:
    if body := body_in(attrs):
        return any(has_mode(op.attrs) for op in body.ops)
    return MODE in attrs or own_mode(attrs) is not None


def in_test_clone(
    definition: OpDef, types: Sequence[TensorType], attrs: Mapping[str, Any], keep_dropout: bool
) -> dict[str, Any]:
    """The op's attributes in a test clone. With `keep_dropout`, whatever can draw does."""
    attrs = dict(attrs)
    if body := body_in(attrs):
        attrs[BODY] = body.with_attrs(
            lambda op: in_test_clone(
                op.definition, [x.type for x in op.inputs], op.attrs, keep_dropout
            )
        )
    if MODE in attrs:
        attrs[MODE] = KEEP_DROPOUT if keep_dropout else FOR_TEST
    if own_mode(attrs) is not None:
        is_live = keep_dropout and definition.infer(types, attrs | {"is_test": False}).is_random
        attrs["is_test"] = not is_live
    return attrs
