"""Moves what scales and shifts each channel into the product or convolution before it.

A batch norm that uses its running statistics is such a step, and so is arithmetic with a number
per channel. Any chain of them is k * y + c, with one k and one c for each channel:

    k * (x @ W + b) + c  =  x @ (k * W) + (k * b + c)

The chain may cross transposes and reshapes that keep the channels on one axis.
Left alone: a result that others read too, a weight that is shared, that the program updates or
that its dtype could not hold, and attention's own scale.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from graphdrop import ops
from graphdrop.ir.op import Op
from graphdrop.ir.program import Program
from graphdrop.ir.sizes import product
from graphdrop.ir.types import Array
from graphdrop.ir.variable import Variable
from graphdrop.ops.checks import axes_of
from graphdrop.ops.contraction import parsed_equation
from graphdrop.ops.normalization import uses_running_statistics
from graphdrop.ops.sliding import channel_axis
from graphdrop.ops.transposed_convolution import TRANSPOSED_CONVOLUTIONS
from graphdrop.passes.attention import leads_to_scores
from graphdrop.passes.merge_chains import slope_and_bias
from graphdrop.passes.weights import (
    LINEAR,
    derived,
    exact,
    freed_bytes,
    is_fixed,
    must_stay,
    out_of_range,
    stored_name,
    weight_side,
)
from graphdrop.rewrite import Skip, analysis, is_private, program_of, rule

# Adding one large number and taking it off again is a way to round.
MAX_SHIFT = 1024

_STEPS = (ops.batch_norm, ops.scale, ops.add, ops.subtract, ops.multiply, ops.divide)


class _Chain(NamedTuple):
    """A linear op and the ops after it, which make `factor * y + shift` of its result `y`."""

    linear: Op
    path: tuple[Op, ...]
    factor: Array
    shift: Array

    @property
    def steps(self) -> list[Op]:
        return [op for op in self.path if op.definition in _STEPS]


@rule(*_STEPS, preserves_values=True, reads_weights=True)
def fold_batch_norm(op: Op) -> Variable | Skip:
    """Fold test-mode batch norms, and scales and shifts per channel, into the weights before."""
    if op.definition is ops.batch_norm and not uses_running_statistics(**op.attrs):
        return Skip("it uses the batch's statistics; clone(for_test=True) puts it in test mode")
    chain = _chains(program_of(op.outputs[0])).get(op)
    if chain is None:
        return Skip("no product or convolution with fixed weights leads to it")
    if isinstance(chain, Skip):
        return chain
    if isinstance(y := _folded(chain), Skip):
        return y
    for view in chain.path:
        if view.definition not in _STEPS:
            y = view.definition(y, name=None, **view.attrs)
    return y


@analysis
def _chains(program: Program) -> dict[Op, _Chain | Skip]:
    """Each chain by its last step, and why each other op that was reached folds nothing."""
    found: dict[Op, _Chain | Skip] = {}
    for linear in program.ops:
        if linear.definition in LINEAR and (axes := _channel_axes(linear)):
            found.update(_followed(linear, axes[0]))
    return found


def _followed(linear: Op, axis: int) -> dict[Op, _Chain | Skip]:
    (y,), found = linear.outputs, dict[Op, _Chain | Skip]()
    channels = cast(int, y.shape[axis])
    factor, shift, path, longest = np.ones(channels), np.zeros(channels), [], None
    stays = must_stay(linear.inputs[cast(int, weight_side(linear))])
    while is_private(y):
        (op,) = program_of(y).readers(y)
        path.append(op)
        if op.definition not in _STEPS:
            if (moved := _axis_after(op, axis)) is None:
                break
            axis = moved
        else:
            with np.errstate(all="ignore"):
                step = _as_affine(op, y, axis)
                if stays is not None and not isinstance(step, Skip) and np.any(step[0] != 1):
                    step = stays
                if isinstance(step, Skip):
                    found[op] = step
                    break
                if np.size(step[1]) == 1 and np.abs(step[1]).max() > MAX_SHIFT:
                    found[op] = Skip("so large a shift rounds the result, and may be meant to")
                    break
                factor, shift = step[0] * factor, step[0] * shift + step[1]
            found[op] = Skip("it is folded along with the op after it")
            longest = len(path), factor, shift
        (y,) = op.outputs
    else:
        readers = program_of(y).readers(y)
        found |= dict.fromkeys(readers, Skip(f"others read the result of the {linear.type} too"))
    if longest:
        length, factor, shift = longest
        found[path[length - 1]] = _Chain(linear, tuple(path[:length]), factor, shift)
    return found


def _channel_axes(linear: Op) -> tuple[int, int] | None:
    """The axis of the result that has the channels, and the axis of the weight that makes them."""
    side, (y,) = weight_side(linear), linear.outputs
    if side is None or not all(map(is_fixed, linear.inputs[2:])) or 0 in y.shape:
        return None
    weight = linear.inputs[side]
    if linear.definition is ops.einsum:
        subscripts, result = parsed_equation(linear.attrs["equation"], linear.inputs)
        own = [label for label in result if label not in subscripts[1 - side]]
        if not own or subscripts[side].count(own[-1]) != 1:
            return None
        return result.index(own[-1]), subscripts[side].index(own[-1])
    if linear.definition is ops.matmul:
        if weight.ndim < 2 or (side == 0 and linear.inputs[1].ndim < 2):
            return None
        is_transposed = bool(linear.attrs["transpose_y" if side else "transpose_x"])
        return y.ndim - 2 + side, weight.ndim - 2 + (side ^ is_transposed)
    if side == 0:
        return None
    if linear.definition is ops.fc:
        return y.ndim - 1, 1
    axis = channel_axis(y, linear.attrs["data_format"], y.ndim - 2)
    return axis, int(linear.definition in TRANSPOSED_CONVOLUTIONS)


def _axis_after(op: Op, axis: int) -> int | None:
    """Where `op` puts `axis`, if it only moves elements and keeps that axis whole."""
    if op.definition is ops.transpose:
        return axes_of(op.attrs["perm"], op.inputs[0].ndim).index(axis)
    if op.definition is not ops.reshape:
        return None
    old, new = op.inputs[0].shape, op.outputs[0].shape
    place = old[axis], product(old[axis + 1 :])
    return next((i for i, size in enumerate(new) if (size, product(new[i + 1 :])) == place), None)


def _as_affine(op: Op, y: Variable, axis: int) -> tuple[Array | float, Array | float] | Skip:
    """The factor and shift that `op` applies to each of `y`'s channels, which lie on `axis`."""
    others = [x for x in op.inputs if x is not y]
    if len(others) != len(op.inputs) - 1 or not all(map(is_fixed, others)):
        return Skip("it needs weights and statistics that stay fixed")
    if op.outputs[0].type != y.type:
        return Skip("it changes the shape or dtype")
    arrays, is_first = [exact(x) for x in others], op.inputs[0] is y
    if op.definition is ops.batch_norm:
        if not (is_first and uses_running_statistics(**op.attrs)):
            return Skip("it uses the batch's statistics")
        if channel_axis(y, op.attrs["data_layout"]) != axis:
            return Skip("its channels are not the outputs of the op with weights")
        scale, bias, mean, variance = arrays
        factor = scale / np.sqrt(variance + op.attrs["epsilon"])
        return factor, bias - factor * mean
    if leads_to_scores(op) and all(array.size == 1 for array in arrays):
        return Skip("it is attention's own scale, which runtimes look for")
    if op.definition is ops.scale:
        return slope_and_bias(op)
    sizes = (1,) * (y.ndim - arrays[0].ndim) + arrays[0].shape
    if sizes[axis] != arrays[0].size:
        return Skip("its operand is not one number per output of the op with weights")
    vector = arrays[0].ravel()
    if op.definition is ops.divide:
        return (1 / vector, 0) if is_first else Skip("it divides by the result")
    if op.definition is ops.subtract:
        return (1, -vector) if is_first else (-1, vector)
    return (vector, 0) if op.definition is ops.multiply else (1, vector)


def _folded(chain: _Chain) -> Variable | Skip:
    """The chain's linear op, with the steps in its weight and bias."""
    linear, steps, factor = chain.linear, chain.steps, chain.factor
    side, inputs, attrs = cast(int, weight_side(linear)), [*linear.inputs[:2]], {**linear.attrs}
    weight, biases = inputs[side], linear.inputs[2:]
    operands = [x for op in steps for x in op.inputs if is_fixed(x)]
    has_bias = bool(biases or chain.shift.any())
    takes_bias = linear.definition not in (ops.matmul, ops.einsum)
    if (
        has_bias
        and not takes_bias
        and len(steps) == 1
        and steps[0].definition is not ops.batch_norm
    ):
        return Skip(f"a {linear.type} has no bias to take it")
    is_scaled = bool(np.any(factor != 1))
    with np.errstate(all="ignore"):
        bias = chain.shift + sum(factor * exact(old) for old in biases)
        array = exact(weight) * _for_each_weight(factor, linear, weight)
        if is_scaled and "alpha" in attrs:
            array, attrs["alpha"] = array * attrs["alpha"], 1.0
    if obstacle := out_of_range(weight.dtype, array, bias):
        return obstacle
    if has_bias and bias.size * weight.dtype.itemsize > freed_bytes([*biases, *operands]):
        return Skip("a new bias would take more bytes than it frees")
    if is_scaled:
        inputs[side] = derived(f"{stored_name(weight)}.folded", array.astype(weight.dtype), weight)
    if not has_bias:
        return linear.definition(*inputs, name=None, **attrs)
    named_after = next((op.inputs[2] for op in steps if op.definition is ops.batch_norm), None)
    name = stored_name([*biases, *operands, weight][0] if named_after is None else named_after)
    if not takes_bias:  # It is added by broadcasting.
        axis, _ = cast(tuple[int, int], _channel_axes(linear))
        bias = bias.reshape(bias.shape + (1,) * (linear.outputs[0].ndim - 1 - axis))
    new_bias = derived(f"{name}.folded", bias.astype(weight.dtype), weight)
    if takes_bias:
        return linear.definition(*inputs, new_bias, name=None, **attrs)
    return _plus_bias(linear, inputs, attrs, new_bias)


def _plus_bias(
    linear: Op, inputs: Sequence[Variable], attrs: dict[str, object], bias: Variable
) -> Variable:
    x, weight = inputs
    is_plain = linear.definition is ops.matmul and attrs == ops.matmul.defaults
    if is_plain and weight_side(linear) == 1 and x.ndim >= weight.ndim == 2:
        return ops.fc(x, weight, bias, num_flatten_dims=x.ndim - 1)
    return linear.definition(x, weight, name=None, **attrs) + bias


def _for_each_weight(factor: Array, linear: Op, weight: Variable) -> Array:
    """A value per output channel, shaped to broadcast against the op's weight."""
    _, axis = cast(tuple[int, int], _channel_axes(linear))
    if linear.definition in TRANSPOSED_CONVOLUTIONS:  # Its weight is [channels, filters / groups].
        groups = linear.attrs["groups"]
        factor = factor.reshape(groups, -1).repeat(cast(int, weight.shape[0]) // groups, axis=0)
    return factor.reshape(factor.shape + (1,) * (weight.ndim - 1 - axis))
