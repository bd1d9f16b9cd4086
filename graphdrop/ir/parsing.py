"""Reads the text form. Attributes go through Python's parser, but nothing is ever evaluated."""

from __future__ import annotations

import ast
import functools
import itertools
import json
import math
import operator
import re
from collections.abc import Callable, Container, Mapping
from typing import Any, cast

import numpy as np

from graphdrop.base.errors import FormatError, reason_at, unknown_name
from graphdrop.base.garbage import collection_paused
from graphdrop.ir import sizes
from graphdrop.ir.body import Body, program_inside
from graphdrop.ir.nested import BODY
from graphdrop.ir.op import Origin, Role
from graphdrop.ir.printing import PLAIN_NAME
from graphdrop.ir.program import Program
from graphdrop.ir.registry import definition_of
from graphdrop.ir.types import (
    FOREIGN,
    TYPE_NAMES,
    Array,
    TensorType,
    as_array,
    as_dtype,
    check_limits,
    type_of,
)
from graphdrop.ir.variable import Kind

# What an attribute may call, by name. An attribute of a new class adds its constructor here.
CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    "size": sizes.symbol,
    "min": sizes.minimum,
    "max": sizes.maximum,
    "dtype": as_dtype,
    "set": frozenset,
    "slice": slice,
}

MAX_TEXT_LENGTH = 100_000_000
MAX_LINE_LENGTH = 1 << 24
MAX_NESTING = 100
MAX_LOOP_NESTING = 8
MAX_INVENTED_BYTES = 1 << 31
_INVENTED_AT_ONCE = 1 << 20
_LONGEST_REMEMBERED = 200

_STRING = r'"(?:[^"\\]|\\.)*+"'
_NAME = rf"%(?:{PLAIN_NAME}+|{_STRING})"
_TYPE = rf'\w+\s*+\[(?:{_STRING}|[^\]"])*+\]'
_RESULT = re.compile(rf"({_NAME})\s*+(?::\s*+({_TYPE}))?")
_CODE = re.compile(rf'(?:{_STRING}|[^#"])*+(?=#|$)')
_HEADER = re.compile(r"program\s*+\((.*)\)")
_DECLARATION = re.compile(rf"(input|parameter|state)\s++({_NAME})\s*+:\s*+({_TYPE})")
_OUTPUT = re.compile(rf"output((?:[\s,]++{_NAME})*+)")
_OP = re.compile(
    rf"(?:(?P<results>(?:{_NAME}\s*+(?::\s*+{_TYPE})?[\s,]*+)++)=\s*+)?"
    rf"(?P<type>\w++)\s*+\(\s*+(?P<inputs>(?:{_NAME}[\s,]*+)*+)(?P<attrs>.*)\)"
    rf"(?:\s*+(?P<role>backward|update)(?:\s++for\s++(?P<serves>{_NAME}))?)?"
)
_DTYPES = {name: dtype for dtype, name in TYPE_NAMES.items()}
_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: sizes.floor_divide,
}


def parse(text: str) -> Program:
    """The program that `text` describes, with seeded, nonzero values for its parameters.

    The header, the types of results and the output line may be left out.

    >>> parse("input %x: f32[n,4]\\n%y = relu(%x)").outputs
    [Variable('y', f32[n,4])]
    """
    if not isinstance(text, str):
        raise TypeError(f"parse takes a program's text, got {type(text).__name__}")
    return read_program(text, "the text")


@collection_paused()
def read_program(
    text: str,
    source: str,
    state: Mapping[str, Array] | None = None,
    constants: Mapping[str, Array] | None = None,
    built_ins: Container[str] | None = None,
) -> Program:
    """`parse`, with given values for the state and for the constants the text refers to.

    The program takes over the state's arrays.
    """
    if len(text) > MAX_TEXT_LENGTH:
        raise FormatError(f"{source} is over {MAX_TEXT_LENGTH} characters long")
    reader = _Reader(state, constants or {}, built_ins)
    for number, line in enumerate(re.split("\r\n?|\n", text.removeprefix("\ufeff")), start=1):
        location = f"line {number} of {source}"
        try:
            reader.read(line, location)
        except (ValueError, TypeError, SyntaxError, ArithmeticError, RecursionError) as error:
            reason = reason_at(error, location)
            raise FormatError(f"{location}: {reason}\n  {line.strip()[:200]}") from error
    return reader.finish()


class _Reader:
    def __init__(
        self,
        state: Mapping[str, Array] | None,
        constants: Mapping[str, Array],
        built_ins: Container[str] | None,
    ) -> None:
        self.state, self.built_ins = state, built_ins
        self.program = Program(seed=0)
        self.has_ended = False
        # For each body that is open: the program around it, its op's line, and where that is.
        self.loops: list[tuple[Program, re.Match[str], str]] = []
        self.invented = 0
        self.constants = constants

    @property
    def constructors(self) -> dict[str, Callable[..., Any]]:
        return CONSTRUCTORS | {
            "array": self.inline_array,
            "stored": lambda key: as_array(_stored(self.constants, key)),
        }

    def read(self, line: str, location: str) -> None:
        if len(line) > MAX_LINE_LENGTH:
            raise ValueError(f"it is over {MAX_LINE_LENGTH} characters long")
        code = _CODE.match(line)
        if code is None:
            raise ValueError("a quote is never closed")
        if not (line := code[0].strip()):
            return
        if line == "}":
            self.close()
        elif self.has_ended:
            raise ValueError("nothing may follow the output line")
        elif line.endswith("{") and (match := _OP.fullmatch(line[:-1].rstrip())):
            self.open(match, location)
        elif match := _HEADER.fullmatch(line):
            if self.program.variables or self.loops:
                raise ValueError("the program line must come first")
            self.program = Program(**{"seed": 0, **self.attributes(match[1])})
        elif match := _DECLARATION.fullmatch(line):
            self.declare(cast(Kind, match[1]), _name(match[2]), self.type(match[3]), location)
        elif match := _OUTPUT.fullmatch(line):
            self.program.keep_outputs(self.program.fetches(_names(match[1])))
            self.has_ended = True
        elif match := _OP.fullmatch(line):
            self.append(match, location)
        else:
            raise ValueError("expected a declaration, an op such as `%y = relu(%x)`, or the output")

    def open(self, head: re.Match[str], location: str) -> None:
        """Go on in a loop's body, whose names are its own."""
        if len(self.loops) == MAX_LOOP_NESTING:
            raise ValueError(f"loops nest over {MAX_LOOP_NESTING} deep")
        self.loops.append((self.program, head, location))
        self.program = program_inside(self.program)

    def close(self) -> None:
        if not self.loops or not self.has_ended:
            raise ValueError("a closing brace must follow the output line of a loop's body")
        inner, (self.program, head, location) = self.program, self.loops.pop()
        self.has_ended = False
        self.append(head, location, **{BODY: Body(inner.inputs, inner.ops, inner.outputs)})

    def finish(self) -> Program:
        if self.loops:
            raise FormatError(f"{self.loops[-1][2]}: the body that opens here is never closed")
        self.program.reserve_temporaries(
            v.name for v in self.program.variables.values() if v.is_temporary
        )
        return self.program

    def declare(self, kind: Kind, name: str, type: TensorType, location: str) -> None:
        if self.loops and kind != "input":
            raise ValueError(f"declare the {kind} before the loop, and pass it in as an input")
        for size in type.shape:
            is_size = kind == "input" and isinstance(size, sizes.Size)
            is_symbol = is_size and (bool(self.loops) or cast(sizes.Size, size).name is not None)
            if not is_symbol and (
                isinstance(size, bool) or not (isinstance(size, int) and size >= 0)
            ):
                raise ValueError(f"{size!r} cannot be a size of this {kind}")
        check_limits(type)
        if kind == "input":
            self.program.declare(name, type, kind, location)
            return
        if type.dtype == FOREIGN:
            raise ValueError("only an input can be foreign")
        value = self.invent(type, kind) if self.state is None else _stored(self.state, name)
        if type_of(value) != type:
            raise ValueError(f"the stored array is {type_of(value)}")
        self.program.store(name, value, kind, location, is_fixed=True)

    def invent(self, type: TensorType, kind: Kind) -> Array:
        shape = cast(tuple[int, ...], type.shape)
        self.invented += math.prod(shape) * type.dtype.itemsize
        if self.invented > MAX_INVENTED_BYTES:
            raise ValueError(f"the state would hold over {MAX_INVENTED_BYTES} bytes")
        value = np.zeros(math.prod(shape), type.dtype)
        if type.dtype.kind == "f":
            generator = self.program.weight_generator()
            for start in range(0, value.size, _INVENTED_AT_ONCE):
                part = value[start : start + _INVENTED_AT_ONCE]
                draws = generator.uniform(0.25, 1, part.size)
                if kind == "parameter":  # Other state stays positive, as a variance must.
                    draws *= generator.choice([-1, 1], part.size)
                    draws /= math.sqrt(max((*shape[:1], 1)))
                part[:] = draws
        return value.reshape(shape)

    def append(self, match: re.Match[str], location: str, **body: Body) -> None:
        definition = definition_of(match["type"], self.built_ins)
        written = _RESULT.findall(match["results"] or "")
        serves = match["serves"] and _name(match["serves"])
        results = self.program.append(
            definition,
            self.program.fetches(_names(match["inputs"])),
            definition.complete(self.attributes(match["attrs"]) | body),
            Origin(location, cast(Role, match["role"] or "forward"), serves),
            [_name(name) for name, _ in written],
        )
        if len(results) != len(written):
            raise ValueError(f"this op has {len(results)} results, not {len(written)}")
        for result, (_, type) in zip(results, written, strict=True):
            if type and type != str(result.type) and self.type(type) != result.type:
                raise ValueError(f"{result.name!r} is {result.type}, not {type}")

    def type(self, text: str) -> TensorType:
        name, bracket, shape = text.partition("[")
        if name.strip() not in _DTYPES:
            raise unknown_name("dtype", name.strip(), _DTYPES)
        sizes = self.value(_expression(bracket + shape))
        if not isinstance(sizes, tuple):
            raise ValueError(f"expected a type such as f32[n,4], got {text[:80]!r}")
        return TensorType(_DTYPES[name.strip()], sizes)

    def attributes(self, text: str) -> dict[str, Any]:
        if not text:
            return {}
        match _expression(f"attributes({text})"):
            case ast.Call(func=ast.Name(), args=[], keywords=keywords):
                return self.keywords(keywords)
        raise ValueError("expected inputs such as %x, then attributes such as axis=1")

    def keywords(self, keywords: list[ast.keyword]) -> dict[str, Any]:
        named = {str(keyword.arg): self.value(keyword.value) for keyword in keywords}
        if len(named) < len(keywords):
            raise ValueError("an attribute is given twice")
        return named

    def value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=str() as text):
                # JSON escapes a character past U+FFFF as a pair, which Python leaves apart.
                return json.loads(json.dumps(text))
            case ast.Constant(value=None | int() | float() as value):
                return value
            case ast.Name(id=name):
                return float(name) if name in ("inf", "nan") else sizes.symbol(name)
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return tuple(map(self.value, items))
            case ast.Dict(keys=keys, values=items) if None not in keys:
                pairs = zip(cast(list[ast.expr], keys), items, strict=True)
                return {self.value(key): self.value(item) for key, item in pairs}
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -self.value(operand)
            case ast.BinOp(left=left, op=sign, right=right) if type(sign) in _ARITHMETIC:
                operands = self.value(left), self.value(right)
                if all(map(_is_size, operands)):
                    return _ARITHMETIC[type(sign)](*operands)
            case ast.Call(func=ast.Name(id=name), args=args) if name in self.constructors:
                named = self.keywords(node.keywords)
                return self.constructors[name](*map(self.value, args), **named)
        raise ValueError(f"cannot read {ast.unparse(node)[:80]!r} as a value")

    def inline_array(self, type: str, elements: tuple[Any, ...]) -> Array:
        if not isinstance(type, str) or not isinstance(elements, tuple):
            raise TypeError('an array is written as in array("f32[2]", [1, 2])')
        dtype, shape = self.type(type)
        return as_array(elements, dtype).reshape(shape)


def _expression(text: str) -> ast.expr:
    """A deep model has the same few shapes and attributes again and again."""
    return (_remembered_syntax if len(text) <= _LONGEST_REMEMBERED else _syntax)(text)


def _syntax(text: str) -> ast.expr:
    """Any space counts as one, such as the no-break spaces in text pasted from a page."""
    text = re.sub(rf"({_STRING})|[^\S ]", lambda match: match[1] or " ", text)
    dotted = rf"({_STRING})|(?<![\w.])({sizes.DOTTED_NAME})(?!\()"
    text = re.sub(dotted, lambda match: match[1] or f'size("{match[2]}")', text)
    brackets = re.findall(r"[][(){}]", re.sub(_STRING, "", text))
    steps = (1 if bracket in "([{" else -1 for bracket in brackets)
    if max(itertools.accumulate(steps), default=0) > MAX_NESTING:
        raise ValueError(f"its brackets nest over {MAX_NESTING} deep")
    try:
        return ast.parse(text, mode="eval").body
    except (MemoryError, RecursionError):  # Python's two ways to say that its stack is full.
        raise ValueError("an expression in it is too long") from None


_remembered_syntax = functools.lru_cache(maxsize=512)(_syntax)


def _is_size(value: Any) -> bool:
    return isinstance(value, sizes.Size) or (isinstance(value, int) and value.bit_length() <= 64)


def _stored(arrays: Mapping[str, Array], key: str) -> Array:
    if key not in arrays:
        raise unknown_name("stored array", key, arrays)
    return arrays[key]


def _name(token: str) -> str:
    return str(json.loads(token[1:])) if token.startswith('%"') else token[1:]


def _names(text: str) -> list[str]:
    return [_name(token) for token in re.findall(_NAME, text)]
