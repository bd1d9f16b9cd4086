"""The text form of a program: a line per declaration and op. `parsing` reads it back."""

from __future__ import annotations

import hashlib
import json
import re
import textwrap
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from graphdrop.base.errors import located
from graphdrop.ir.attributes import PLAIN, Record, has_text_form, key_of
from graphdrop.ir.nested import Nested
from graphdrop.ir.types import Array, type_of

if TYPE_CHECKING:
    from graphdrop.ir.op import Op
    from graphdrop.ir.program import Program
    from graphdrop.ir.variable import Variable

PLAIN_NAME = r"[A-Za-z0-9_./]+"
LARGEST_INLINE_ARRAY = 64
INDENT = "  "


def format_program(
    program: Program,
    arrays: dict[str, Array] | None = None,
    names: Mapping[str, str] | None = None,
) -> str:
    """The program as text.

    Given `arrays`, large constants are put there and the text only refers to them.
    `names` gives other names to print some values under.
    """
    header = f"program(seed={program.seed}, is_test={program.is_test})"
    return f"{header}\n{_lines(program.declarations, program.ops, program.outputs, arrays, names)}"


def _lines(
    declarations: Sequence[Variable],
    ops: Sequence[Op],
    outputs: Sequence[Variable],
    arrays: dict[str, Array] | None,
    names: Mapping[str, str] | None = None,
) -> str:
    lines = [format_declaration(variable, names) for variable in declarations]
    lines += [format_op(op, arrays, names) for op in ops]
    listed = ", ".join(format_name(variable.name, names) for variable in outputs)
    return "\n".join([*lines, f"output {listed}".rstrip()])


def format_declaration(variable: Variable, names: Mapping[str, str] | None = None) -> str:
    return f"{variable.kind} {format_name(variable.name, names)}: {variable.type}"


def format_op(
    op: Op, arrays: dict[str, Array] | None = None, names: Mapping[str, str] | None = None
) -> str:
    """One line or, for a loop, also its body in braces."""
    head = format_head(op, arrays, names)
    if (body := op.body) is None:
        return head
    lines = _lines(body.inputs, body.ops, body.results, arrays)
    return f"{head} {{\n{textwrap.indent(lines, INDENT)}\n}}"


def format_head(
    op: Op, arrays: dict[str, Array] | None = None, names: Mapping[str, str] | None = None
) -> str:
    arguments = [format_name(x.name, names) for x in op.inputs] + format_attrs(op, arrays)
    results = ", ".join(f"{format_name(y.name, names)}: {y.type}" for y in op.outputs)
    text = f"{results}{' = ' if results else ''}{op.type}({', '.join(arguments)})"
    if op.role == "forward":
        return text
    served = op.origin.serves
    return f"{text} {op.role}" + ("" if served is None else f" for {format_name(served, names)}")


def format_attrs(op: Op, arrays: dict[str, Array] | None = None) -> list[str]:
    """The attributes that are not at their defaults, and the strings, which pick a variant."""
    return [
        f"{key}={format_value(value, arrays)}"
        for key, value in op.attrs.items()
        if not isinstance(value, Nested)
        and (isinstance(value, str | np.ndarray) or not _is_default(op, key))
    ]


def check_writable(program: Program) -> None:
    """Refuse a program whose text could not be read back."""
    _check_writable(program.ops)


def _check_writable(ops: Sequence[Op]) -> None:
    for op in ops:
        _check_writable(op.body.ops if op.body else ())
        for key, value in op.attrs.items():
            if not (has_text_form(value) or _is_default(op, key)):
                reason = (
                    f"{op.type}'s attribute {key}={format_value(value, {})} has no text form, so "
                    "the program cannot be saved or copied; give numbers, strings or arrays, or "
                    "lists and dicts of them"
                )
                raise located(TypeError(reason), op.location)


def _is_default(op: Op, key: str) -> bool:
    defaults = op.definition.defaults
    return key in defaults and key_of(op.attrs[key]) == key_of(defaults[key])


def format_name(name: str, names: Mapping[str, str] | None = None) -> str:
    name = names.get(name, name) if names else name
    return f"%{name}" if re.fullmatch(PLAIN_NAME, name) else f"%{_quoted(name)}"


def format_value(value: Any, arrays: dict[str, Array] | None = None) -> str:
    if isinstance(value, str):
        return _quoted(value)
    if type(value) in PLAIN or isinstance(value, Record):
        return repr(value)
    if isinstance(value, np.ndarray):
        return _format_array(value, arrays)
    if isinstance(value, np.dtype):
        return f"dtype({_quoted(str(value))})"
    text = partial(format_value, arrays=arrays)
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(text, value))}]"
    if isinstance(value, frozenset):
        return f"set([{', '.join(sorted(map(text, value)))}])"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{text(key)}: {text(item)}" for key, item in value.items()) + "}"
    if isinstance(value, slice):
        return f"slice({text(value.start)}, {text(value.stop)}, {text(value.step)})"
    # Its repr might elide what tells it from another.
    name = getattr(value, "__name__", None) or getattr(value, "name", type(value).__name__)
    return printable(f"<{name} at {id(value):#x}>")


def _format_array(value: Array, arrays: dict[str, Array] | None) -> str:
    if arrays is None or value.size <= LARGEST_INLINE_ARRAY:
        return f"array({_quoted(str(type_of(value)))}, [{', '.join(map(str, value.ravel()))}])"
    # Named by content, so that two constants print alike only if they are alike.
    digest = hashlib.sha256(str(type_of(value)).encode() + value.tobytes())
    key = f"#constant:{digest.hexdigest()[:16]}"
    arrays[key] = value
    return f"stored({_quoted(key)})"


def printable(text: str) -> str:
    """`text` with JSON's escapes for line breaks, terminal codes and the like, but no others."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in text)


def _quoted(text: str) -> str:
    return printable(json.dumps(text, ensure_ascii=False))
