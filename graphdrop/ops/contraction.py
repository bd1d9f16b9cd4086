"""Einstein summation, as products of two terms at a time in the order that opt_einsum finds."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from graphdrop.base.errors import ShapeError
from graphdrop.ir.definition import op, require_equal
from graphdrop.ir.sizes import Dim, product, substitute, symbols_in
from graphdrop.ir.variable import Variable
from graphdrop.ops.checks import NUMBERS, broadcast, common_dtype
from graphdrop.ops.indexing import gather
from graphdrop.ops.linear import matmul
from graphdrop.ops.primitives import slices
from graphdrop.ops.primitives.reductions import reduce_sum
from graphdrop.ops.primitives.sources import iota
from graphdrop.ops.primitives.views import reshaped, transpose
from graphdrop.ops.promotion import TO_COMMON

# What a run-time size is taken to be, in choosing the order.
_ASSUMED_SIZE = 128
_LABELS = r"[a-zA-Z]*(?:\.\.\.[a-zA-Z]*)?"


class _Term(NamedTuple):
    """A tensor with a letter for each axis."""

    x: Variable
    labels: str


@op(promotion=TO_COMMON, is_homogeneous=True)
def einsum(*operands: Variable, equation: str) -> Variable:
    """`numpy.einsum`: the operands' product, summed over the labels that the result lacks."""
    common_dtype(NUMBERS, *operands)
    subscripts, wanted = parsed_equation(equation, operands)
    terms = [_diagonal(x, labels) for x, labels in zip(operands, subscripts, strict=True)]
    sizes: dict[str, Dim] = {}
    for x, labels in terms:
        for label, size in zip(labels, x.shape, strict=True):
            (sizes[label],) = broadcast((sizes.get(label, 1),), (size,))
    terms = [_without_stretched_axes(term, sizes) for term in terms]
    for step in _order(terms, wanted, sizes):
        term, *others = [terms.pop(position) for position in sorted(step, reverse=True)][::-1]
        while others:
            other = others.pop()
            needed = wanted + "".join(labels for _, labels in terms + others)
            term = _contracted(term, other, needed, sizes)
        terms.append(term)
    return _arranged(_summed(terms[0], wanted), wanted)


def parsed_equation(equation: str, operands: Sequence[Variable]) -> tuple[list[str], str]:
    """The labels of each operand and of the result, with letters in place of any ellipsis."""
    from opt_einsum.parser import parse_einsum_input  # It is slow to import.

    text = equation.replace(" ", "") if isinstance(equation, str) else "?"
    if not re.fullmatch(rf"{_LABELS}(?:,{_LABELS})*(?:->{_LABELS})?", text):
        raise ValueError(f"expected an equation such as 'ij,...jk->...ik', got {equation!r}")
    if text.count(",") + 1 != len(operands):
        raise ValueError(f"{equation!r} does not have a term for each of {len(operands)} operands")
    left, wanted, _ = parse_einsum_input([text, *(np.empty((0,) * x.ndim) for x in operands)])
    for position, (x, labels) in enumerate(zip(operands, left.split(","), strict=True)):
        if len(labels) != x.ndim:
            raise ShapeError(f"{equation!r} does not label the {x.ndim} axes of operand {position}")
    return left.split(","), wanted


def _order(terms: Sequence[_Term], wanted: str, sizes: Mapping[str, Dim]) -> list[Sequence[int]]:
    """Each step takes the terms at these positions out of the list, and appends their product."""
    from opt_einsum.paths import auto

    if len(terms) < 3:
        return [range(len(terms))]
    assumed = dict.fromkeys(symbols_in(tuple(sizes.values())), _ASSUMED_SIZE)
    # Numbers for labels: a set of strings has another order in each process, and so might a tie.
    lengths = {ord(label): max(substitute(size, assumed), 1) for label, size in sizes.items()}
    *inputs, output = (frozenset(map(ord, text)) for text in (*(t.labels for t in terms), wanted))
    return list(auto(inputs, output, lengths))


def _diagonal(x: Variable, labels: str) -> _Term:
    """The term with each repeated label once. Only the diagonal is read."""
    for last in reversed(range(len(labels))):
        if (first := labels.index(labels[last])) == last:
            continue
        before, between, after = x.shape[:first], x.shape[first + 1 : last], x.shape[last + 1 :]
        size = require_equal(x.shape[first], x.shape[last], "a repeated label's sizes differ")
        # With the axes [size, count, size] as one, x[i, j, i] is at i*(count*size + 1) + j*size.
        count = product(between)
        x = reshaped(x, (*before, size * count * size, *after))
        if count == 1 and isinstance(size, int):
            x = slices.slice(x, axes=[first], starts=[0], ends=[None], strides=[size + 1])
        else:
            index = iota(shape=(size, 1)) * (count * size + 1) + iota(shape=(count,)) * size
            x = gather(x, index, axis=first)
        x = reshaped(x, (*before, size, *between, *after))
    return _Term(x, "".join(dict.fromkeys(labels)))


def _without_stretched_axes(term: _Term, sizes: Mapping[str, Dim]) -> _Term:
    """An axis of size 1 that broadcasts is as good as none."""
    axes = zip(term.labels, term.x.shape, strict=True)
    labels = "".join(label for label, size in axes if size != 1 or sizes[label] == 1)
    return _Term(reshaped(term.x, tuple(sizes[label] for label in labels)), labels)


def _summed(term: _Term, kept: str) -> _Term:
    gone = [axis for axis, label in enumerate(term.labels) if label not in kept]
    return _Term(reduce_sum(term.x, dim=gone) if gone else term.x, _among(term.labels, kept))


def _among(labels: str, others: str, is_in: bool = True) -> str:
    return "".join(label for label in labels if (label in others) == is_in)


def _arranged(term: _Term, order: str) -> Variable:
    """The tensor with an axis for each of `order`, of size 1 where it has no such label."""
    x, labels = term
    shape = tuple(x.shape[labels.index(label)] if label in labels else 1 for label in order)
    if (own := _among(order, labels)) != labels:
        x = transpose(x, perm=[labels.index(label) for label in own])
    return reshaped(x, shape)


def _contracted(a: _Term, b: _Term, needed: str, sizes: Mapping[str, Dim]) -> _Term:
    """The product of two terms, summed over the labels that are not `needed`."""
    a, b = _summed(a, needed + b.labels), _summed(b, needed + a.labels)
    shared = _among(a.labels, b.labels)
    stack, inner = _among(shared, needed), _among(shared, needed, False)
    rows, columns = _among(a.labels, shared, False), _among(b.labels, shared, False)
    if not inner or not rows + columns:  # The matrices would have a depth of 1, or one element.
        order = a.labels + columns
        return _summed(_Term(_arranged(a, order) * _arranged(b, order), order), needed)

    def matrices(term: _Term, *sides: str) -> Variable:
        shape = tuple(product(sizes[label] for label in side) for side in (*stack, *sides))
        return reshaped(_arranged(term, stack + "".join(sides)), shape)

    y = matmul(matrices(a, rows, inner), matrices(b, inner, columns))
    labels = stack + rows + columns
    return _Term(reshaped(y, tuple(sizes[label] for label in labels)), labels)
