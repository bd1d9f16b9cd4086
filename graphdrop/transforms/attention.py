"""Finds attention, as layers build it and as exporters write it, together with its gradient.

A match holds what is of size queries x keys. All else stays outside as ordinary ops: a scale on
q or k, the making of a mask and, going backward, what follows the three products that give the
gradients of q, k and v.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from graphdrop import ops
from graphdrop.ir.op import Op
from graphdrop.ir.sizes import Shape
from graphdrop.ir.types import FLOAT16, FLOAT32, FLOAT64
from graphdrop.ir.variable import Variable
from graphdrop.ops import add, divide, dropout, matmul, multiply, where
from graphdrop.ops.attention import EMPTY_ROWS, MAX_DEPTH, NAN_ROWS, NO_ROWS, has_fixed_depth
from graphdrop.ops.primitives.casting import widened
from graphdrop.ops.primitives.products import transposed
from graphdrop.ops.promotion import as_variable
from graphdrop.ops.random import UPSCALE, Draws
from graphdrop.ops.rates import checked_rate
from graphdrop.transforms.outlining import Match, Replacement
from graphdrop.transforms.patterns import Found, Matcher, Pattern


def _masked(scores: Pattern) -> list[Pattern]:
    return [(where, "shown", scores, "fill"), (where, "hidden", "fill", scores)]


_PRODUCT = ("product", matmul, "q", "k")
_DIVIDED = [_PRODUCT, (divide, _PRODUCT, "divisor")]
_SCALED = [_DIVIDED, (multiply, _DIVIDED, "factor")]
_BIASED = [_SCALED, (add, _SCALED, "bias")]
_SCORES = [_BIASED, _masked(_BIASED), ("biased_last", add, _masked(_SCALED), "bias")]
_SOFTMAX = ("softmax", ops.softmax, _SCORES)
_WEIGHTS = [
    _SOFTMAX,
    ("or_zeros", ops.masked_softmax, _BIASED),
    ("or_zeros", ops.masked_softmax, _BIASED, "shown"),
    (where, ("is_nan", ops.isnan, _SOFTMAX), 0.0, _SOFTMAX),
    (where, "hidden", 0.0, ("emptied", "softmax", ops.softmax, _BIASED)),  # ONNX's Attention.
]
_DROPPED = [_WEIGHTS, ("dropout", dropout, _WEIGHTS), ("dropout", dropout, _WEIGHTS, "rate")]
# `simplify_dropout` leaves a gain in place of a dropout that scales at inference.
_ATTENTION = (matmul, [_DROPPED, (multiply, _DROPPED, "gain")], "v")
_OPERANDS = ("q", "k", "v", "bias", "shown", "hidden", "fill", "rate")


def find_attention(last: Op, backward: Mapping[str | None, Sequence[Op]]) -> Match | str | None:
    if last.definition is not matmul or last.attrs != matmul.defaults:
        return None
    (y,) = last.outputs
    found = next(Matcher(_number, y, _unrounded).matches(_ATTENTION, y, {}), None)
    if found is None:
        return None
    scales = [found.get(name, 1) for name in ("factor", "divisor", "gain")]
    if any(isinstance(x, Variable) or not 0 < abs(x) < math.inf for x in scales):
        return "its scale is not a fixed number"
    forward = _between(found, last.inputs[0])
    if reason := _unsuited(found, forward):
        return reason
    inside = dict.fromkeys(forward)
    replacements: dict[Op, Replacement] = {last: partial(_result, found, y)}
    # For each gradient inside, the gradient of `y` that it stems from.
    seeds: dict[Variable, Variable] = {}
    ends = [op for end in (y, found["product"]) for op in backward.get(end.name, ())]
    discards = any(op.definition is ops.finite_if_unused for op in ends)
    gradient = partial(_gradient, found, discards)
    for op in (op for value in (y, *forward[::-1]) for op in backward.get(value.name, ())):
        reads = [x for x in op.inputs if x in inside]
        carried = op.inputs[:1] if op.definition is ops.finite_if_unused else op.inputs
        seed = next((seeds[x] for x in carried if x in seeds), None)
        if op.definition is ops.dot and op.origin.serves == y.name and not reads:
            inside[op.outputs[0]], seeds[op.outputs[0]] = None, op.inputs[0]
        elif op.definition is ops.dot and op.origin.serves == y.name:
            replacements[op] = partial(gradient, op.inputs[1], "v")
        elif op.definition is ops.dot and seed is not None:
            replacements[op] = partial(gradient, seed, "q" if op.inputs[0] in seeds else "k")
        elif reads and op.definition is add:
            return f"another gradient joins {reads[0]!r}"
        elif reads:
            inside.update(dict.fromkeys(op.outputs))
            seeds.update({} if seed is None else dict.fromkeys(op.outputs, seed))
    return Match(_operands(found), inside, replacements)


def _unrounded(value: Variable) -> Variable:
    """`value`, before any change of name or between float16 and float32."""
    while (op := value.producer) and op.definition in (ops.identity, ops.cast):
        if op.definition is ops.cast and {op.inputs[0].dtype, value.dtype} - {FLOAT16, FLOAT32}:
            break
        value = op.inputs[0]
    return value


def _number(value: Variable) -> float | None:
    op = _unrounded(value).producer
    if op and op.definition in (ops.fill_constant, ops.constant) and set(value.shape) <= {1}:
        number = op.attrs["value"]
        number = number.item() if op.definition is ops.constant else number
        return float(value.dtype.type(number)) if isinstance(number, int | float) else None
    return None


def _between(found: Found, weights: Variable) -> list[Variable]:
    """The values from the first product to `weights`, in order."""
    values, operands = [weights], _operands(found)
    while values[-1] is not found["product"]:
        op = values[-1].producer
        assert op is not None
        choices = op.inputs[1:] if op.definition is where else op.inputs
        rest = (x for x in choices if x not in operands and _number(x) is None)
        values.append(next(rest, found["product"]))
    if "is_nan" in found:
        values.insert(0, found["is_nan"])
    return values[::-1]


def _unsuited(found: Found, forward: Sequence[Variable]) -> str | None:
    scores, q, k, v = (found[name] for name in ("product", "q", "k", "v"))
    if not all(isinstance(x, Variable) and x.ndim == scores.ndim > 1 for x in (q, k, v)):
        return "q, k and v are not stacks of matrices with as many axes"
    if scores.producer.attrs["transpose_x"]:
        return "the queries are transposed"
    if not (has_fixed_depth(q) and has_fixed_depth(v)):
        return f"the depth of a head is not a fixed number from 1 to {MAX_DEPTH}"
    if "softmax" in found and found["softmax"].producer.attrs["axis"] not in (-1, scores.ndim - 1):
        return "the softmax is not along the keys"
    if "emptied" in found and found["hidden"].shape[-1:] != (1,):
        return "weights are zeroed after the softmax, and not by whole rows"
    if "dropout" in found and found["dropout"].producer.attrs["axis"] is not None:
        return "the dropout shares its mask along some axes"
    shapes = [x.shape for x in forward] + [(*v.shape[:-2], 1, 1)]
    if any(_stretches(shape, scores.shape) for shape in shapes):
        return "a mask or the values have a larger stack than the scores"
    return None if _operands(found).isdisjoint(forward) else "it reads a value inside it twice"


def _operands(found: Found) -> set[Variable]:
    return {x for x in map(found.get, _OPERANDS) if isinstance(x, Variable)}


def _stretches(shape: Shape, own: Shape) -> bool:
    return len(shape) > len(own) or any(a != 1 == b for a, b in zip(shape, own, strict=True))


def _result(found: Found, y: Variable, new: Callable[[Any], Any]) -> Variable:
    inputs, attrs = _arguments(found, new)
    return _gained(ops.attention.apply(*inputs, **attrs)[0], found).astype(y.dtype)


def _gradient(
    found: Found, discards: bool, g: Variable, of: str, new: Callable[[Any], Any]
) -> Variable:
    """What the backward product for `of` gives. Lowering merges the repeated calls."""
    inputs, attrs = _arguments(found, new)
    forward = ops.attention.apply(*inputs, **attrs)
    del attrs["zeroed"]
    dq, dk, dv = ops.attention_gradient.apply(
        _gained(new(g), found), *forward, *inputs, **attrs, discards=discards
    )
    return {"q": dq, "k": transposed(dk), "v": dv}[of]


def _gained(x: Variable, found: Found) -> Variable:
    return x * found["gain"] if "gain" in found else x


def _arguments(found: Found, new: Callable[[Any], Any]) -> tuple[list[Variable], dict[str, Any]]:
    """The inputs and the attributes that the op and its gradient share."""
    q, k, v = (widened(new(found[name])) for name in "qkv")
    product, softmax = found["product"].producer, found.get("or_zeros")
    given: dict[str, Variable] = {
        n: as_variable(new(found[n]), q.dtype) for n in ("bias", "fill") if n in found
    }
    if "shown" in found or "hidden" in found:
        given["mask"] = new(found["shown"]) if "shown" in found else ~new(found["hidden"])
    if "biased_last" in found:
        given["fill"] += given["bias"]
    is_emptied = softmax is not None or "emptied" in found
    attrs = {
        "scale": product.attrs["alpha"] * found.get("factor", 1) / found.get("divisor", 1),
        "causal": softmax is not None and softmax.producer.attrs["causal"],
        "zeroed": EMPTY_ROWS if is_emptied else NAN_ROWS if "is_nan" in found else NO_ROWS,
    }
    if "dropout" in found:
        op = found["dropout"].producer
        mode = {name: op.attrs[name] for name in ("is_test", "dropout_implementation")}
        if mode != {"is_test": True, "dropout_implementation": UPSCALE}:  # That is an identity.
            rate = checked_rate(
                new(op.inputs[1]) if op.inputs[1:] else None, op.attrs["dropout_prob"]
            )
            key, position, stream = Draws((), op.attrs["seed"], op.attrs["stream"], 0).counter()
            given |= {"rate": as_variable(rate, FLOAT64), "key": key, "position": position}
            attrs |= {**mode, "stream": stream, "offset": new(op.attrs["offset"])}
    k = k if product.attrs["transpose_y"] else transposed(k)
    return [q, k, v, *given.values()], {"given": tuple(given), **attrs}
