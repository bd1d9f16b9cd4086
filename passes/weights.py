"""What the passes that compute new weights from old ones share."""

from __future__ import annotations

import numpy as np

from graphdrop.ir.scope import target_program
from graphdrop.ir.types import FLOAT16, FLOAT64, Array, DType
from graphdrop.ir.variable import Variable
from graphdrop.layers.declarations import parameter
from graphdrop.rewrite import Skip, program_of


def is_fixed(value: Variable) -> bool:
    """Whether `value` is a stored float array that its program never updates."""
    return value.is_stored and value.dtype.kind == "f" and not program_of(value).writer(value)


def exact(weight: Variable) -> Array:
    """The weight's value in float64, so that what is computed from it is rounded only once."""
    return program_of(weight).state[weight.name].astype(FLOAT64)


def out_of_range(dtype: DType, weight: Array, *others: Array) -> Skip | None:
    """Why a new weight, and the vectors that go with it, cannot be stored as `dtype`."""
    limits = np.finfo(dtype)
    peaks = [float(np.abs(array).max(initial=0)) for array in (weight, *others)]
    if not all(peak <= float(limits.max) for peak in peaks):
        return Skip(f"the new weights would not be finite in {dtype}")
    # A wider float underflows only where no real input is large enough to show it.
    if dtype == FLOAT16 and 0 < peaks[0] < float(limits.tiny):
        return Skip("the new weights would be too small for float16")
    return None


def derived(name: str, value: Array, like: Variable) -> Variable:
    """A new weight that trains if `like` does, which stays as it was for its other readers."""
    program = target_program()
    is_taken = name in program.variables or name in program_of(like).variables
    trainable = like.kind == "parameter" and value.dtype.kind == "f"
    return parameter(program.fresh_name(name) if is_taken else name, value, trainable)
