"""Assertions about a program's structure."""

from __future__ import annotations

import re
from collections import Counter

from graphdrop.inspection.diffing import Diff
from graphdrop.ir.op import nested_ops
from graphdrop.ir.parsing import parse
from graphdrop.ir.printing import format_declaration
from graphdrop.ir.program import Program, checked_program

_LONGEST_REPORT = 40


def op_counts(program: Program) -> Counter[str]:
    """How many ops of each type the program has, with those in its loops."""
    return Counter(op.type for op in nested_ops(checked_program(program).ops))


def assert_graph(program: Program, expected_text: str) -> None:
    """Assert that `program` is the graph in `expected_text`, whatever temporaries are called.

    A value's name counts only if both give it one. The text may leave out the header, the types
    of results, the outputs, and all declarations. The seed and the weights' values do not count.

    >>> assert_graph(parse("input %x: f32[4]\\n%5 = exp(%x)"), "%0 = exp(%x)")
    """
    __tracebackhide__ = True
    expected, has_header = _expectation(checked_program(program), expected_text)
    if difference := Diff(expected, program, loose_names=True):
        lines = str(difference).split("\n")
        if (hidden := len(lines) - _LONGEST_REPORT) > 0:
            lines[_LONGEST_REPORT:] = [f"  and {hidden} more lines"]
        raise AssertionError("\n".join(["the graphs differ (- expected, + actual):", *lines]))
    if has_header and program.is_test != expected.is_test:
        raise AssertionError(f"expected is_test={expected.is_test}, got {program.is_test}")


def _expectation(program: Program, text: str) -> tuple[Program, bool]:
    """The program that `text` describes, and whether it has a header."""
    if not isinstance(text, str):
        raise TypeError(
            f"expected a program's text, got {type(text).__name__}; try str() or diff()"
        )
    header = re.search(r"^[\s\ufeff]*program\s*\(.*$", text, re.MULTILINE)
    if not re.search(r"^[\s\ufeff]*(input|parameter|state)\s+%", text, re.MULTILINE):
        start = header.end() if header else 0
        declarations = map(format_declaration, program.declarations)
        text = "\n".join([text[:start], *declarations, text[start:]])
    return parse(text), header is not None
