"""Makes one op, or none, of two scales, two reshapes or two transposes in a row.

    (x * s + b) * t + c  =  x * (s * t) + (b * t + c)

Left alone: a pair whose first result others need too, and scales for which the rounding or the
range of the value between them matters.
"""

from __future__ import annotations

import numpy as np

from graphdrop import ops
from graphdrop.ir.op import Op
from graphdrop.ir.variable import Variable
from graphdrop.ops.checks import axes_of
from graphdrop.ops.primitives.views import reshaped
from graphdrop.passes.remove_identities import keeps_order
from graphdrop.rewrite import IN_A_GRADIENT, Skip, is_private, rule

# Adding a large bias and taking it off again rounds x, and may be meant to.
MAX_CANCELLATION = 64


@rule(ops.scale, preserves_values=True)
def merge_scales(op: Op) -> Variable | Skip:
    """Combine a scale with the scale before it."""
    if isinstance(first := _first_of_pair(op), Skip):
        return first
    (x,) = first.inputs
    if x.dtype.kind != "f":
        return Skip("on integers each scale rounds")
    (s, b), (t, c) = slope_and_bias(first), slope_and_bias(op)
    slope, bias, limits = s * t, b * t + c, np.finfo(x.dtype)
    sizes = [abs(number) for number in (s, t, slope, b, c, bias) if number]
    if not all(float(limits.tiny) <= size <= float(limits.max) for size in sizes):
        return Skip(f"the factors reach past the range of {x.dtype}")
    if abs(b * t) > MAX_CANCELLATION * max(abs(slope), abs(bias)):
        return Skip("large biases cancel, so the rounding between them counts")
    return x if (slope, bias) == (1, 0) else ops.scale(x, scale=slope, bias=bias)


@rule(ops.reshape, preserves_values=True)
def merge_reshapes(op: Op) -> Variable | Skip:
    """Reshape straight to the last shape."""
    if isinstance(first := _first_of_pair(op), Skip):
        return first
    return reshaped(first.inputs[0], op.outputs[0].shape)


@rule(ops.transpose, preserves_values=True)
def merge_transposes(op: Op) -> Variable | Skip:
    """Compose two orders of the axes."""
    if isinstance(first := _first_of_pair(op), Skip):
        return first
    (x,) = first.inputs
    perm = tuple(axes_of(first.attrs["perm"], x.ndim)[axis] for axis in op.attrs["perm"])
    return x if keeps_order(perm) else ops.transpose(x, perm=perm)


def _first_of_pair(op: Op) -> Op | Skip:
    first = op.inputs[0].producer
    if first is None or first.definition is not op.definition:
        return Skip(f"it does not follow another {op.type}")
    if not is_private(op.inputs[0]):
        return Skip(f"others need the {op.type} before it too")
    return IN_A_GRADIENT if "backward" in (op.role, first.role) else first


def slope_and_bias(op: Op) -> tuple[float, float]:
    """A scale as `x * slope + bias`."""
    slope, bias = float(op.attrs["scale"]), float(op.attrs["bias"])
    return slope, bias if op.attrs["bias_after_scale"] else bias * slope
