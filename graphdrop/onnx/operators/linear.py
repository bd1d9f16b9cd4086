"""Matrix products."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import TypeAlias

from graphdrop import ops
from graphdrop.ir.sizes import product
from graphdrop.ir.variable import Variable
from graphdrop.onnx.operators.node import Node, positions, reads
from graphdrop.ops.checks import same_shape
from graphdrop.ops.shaping import reshaped

# A tensor with a label for each axis. Those under an ellipsis are numbered from the last.
_Term: TypeAlias = tuple[Variable, list[str]]


@reads("MatMul")
def _matmul(node: Node, a: Variable, b: Variable) -> Variable:
    return ops.matmul(a, b)


@reads("Gemm")
def _gemm(
    node: Node,
    a: Variable,
    b: Variable,
    c: Variable | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    trans_a: int = 0,
    trans_b: int = 0,
) -> Variable:
    """A weight keeps the file's layout, so that its state is what the file's users know."""
    y = ops.matmul(a, b.T if trans_b else b, transpose_x=bool(trans_a), alpha=alpha)
    if c is None or beta == 0:
        return y
    return y + (c if beta == 1 else ops.scale(c, scale=beta))


@reads("Einsum")
def _einsum(node: Node, *inputs: Variable, equation: str) -> Variable:
    left, arrow, right = equation.replace(" ", "").partition("->")
    written = zip(inputs, left.split(","), strict=True)
    terms = [_diagonal(x, _labels(text, x.ndim)) for x, text in written]
    stacked = {label for _, labels in terms for label in labels if label.isdigit()}
    if not arrow:
        once = [letter for letter, count in Counter(left).items() if count == 1]
        right = "..." + "".join(sorted(filter(str.isalpha, once)))
    wanted = _labels(right, len(right.replace("...", "")) + len(stacked) * ("..." in right))
    term = terms.pop(0)
    while terms:
        other = terms.pop(0)
        term = _contracted(term, other, {*wanted, *(label for _, rest in terms for label in rest)})
    return _arranged(_summed(term, set(wanted)), wanted)


def _labels(text: str, rank: int) -> list[str]:
    match = re.fullmatch(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)", text)
    spare = rank - len(text.replace("...", ""))
    if match is None or spare < 0 or (spare and not match[2]):
        raise ValueError(f"{text!r} does not label {rank} axes")
    return [*match[1], *map(str, range(spare, 0, -1)), *match[3]]


def _diagonal(x: Variable, labels: list[str]) -> _Term:
    """The term with each repeated label once."""
    for axis in reversed(range(len(labels))):
        if (first := labels.index(labels[axis])) < axis:
            same_shape((x.shape[first],), (x.shape[axis],), "a repeated label's sizes differ")
            on_diagonal = positions(x.shape, first) == positions(x.shape, axis)
            x = ops.reduce_sum(ops.where(on_diagonal, x, 0), dim=axis)
    return x, list(dict.fromkeys(labels))


def _summed(term: _Term, kept: set[str]) -> _Term:
    x, labels = term
    gone = [axis for axis, label in enumerate(labels) if label not in kept]
    return ops.reduce_sum(x, dim=gone) if gone else x, [label for label in labels if label in kept]


def _arranged(term: _Term, order: Sequence[str]) -> Variable:
    x, labels = term
    if sorted(order) != sorted(labels):
        raise ValueError("the result's labels must each be an input's, and appear once")
    return x if list(order) == labels else ops.transpose(x, perm=list(map(labels.index, order)))


def _contracted(a: _Term, b: _Term, needed: set[str]) -> _Term:
    """The product of two terms, as one stack of matrix products."""
    a, b = _summed(a, needed.union(b[1])), _summed(b, needed.union(a[1]))
    shared = [label for label in a[1] if label in b[1]]
    stack = [label for label in shared if label in needed]
    inner = [label for label in shared if label not in needed]
    rows, columns = ([label for label in own if label not in shared] for _, own in (a, b))
    x, y = _arranged(a, stack + rows + inner), _arranged(b, stack + inner + columns)
    start, middle, end = len(stack), len(stack + rows), len(stack + inner)
    depth = product(same_shape(x.shape[middle:], y.shape[start:end], "a label's sizes differ"))
    matrices = ops.matmul(
        reshaped(x, (*x.shape[:start], product(x.shape[start:middle]), depth)),
        reshaped(y, (*y.shape[:start], depth, product(y.shape[end:]))),
    )
    shape = matrices.shape[:start] + x.shape[start:middle] + y.shape[end:]
    return reshaped(matrices, shape), stack + rows + columns
