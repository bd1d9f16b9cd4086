"""Activations that take arguments, under the signatures of Paddle's `fluid.layers`."""

from __future__ import annotations

from graphdrop import ops
from graphdrop.ir.variable import Variable


def gelu(x: Variable, approximate: bool = False, name: str | None = None) -> Variable:
    """The Gaussian error linear unit, exact or by its tanh approximation."""
    return ops.gelu(x, approximate=approximate, name=name)


def softmax(
    input: Variable, use_cudnn: bool = False, name: str | None = None, axis: int = -1
) -> Variable:
    """Softmax along `axis`. `use_cudnn` only holds its place in Paddle's argument order."""
    if not isinstance(use_cudnn, bool):
        raise TypeError(f"softmax's second argument is use_cudnn; did you mean axis={use_cudnn}?")
    return ops.softmax(input, axis=axis, name=name)


def log_softmax(input: Variable, axis: int = -1, name: str | None = None) -> Variable:
    """The logarithm of softmax along `axis`."""
    return ops.log_softmax(input, axis=axis, name=name)
