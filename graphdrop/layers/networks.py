"""Layers with weights, and activations that take arguments."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from graphdrop import ops
from graphdrop.errors import ShapeError
from graphdrop.ir.scope import current_origin, target_program
from graphdrop.ir.sizes import product
from graphdrop.ir.variable import Variable
from graphdrop.layers.building import activated, one_layer, state_prefix, variable
from graphdrop.layers.declarations import parameter
from graphdrop.ops.checks import FLOATS, common_dtype, integer


def fc(
    input: Variable,
    size: int,
    num_flatten_dims: int = 1,
    param_attr: None = None,
    bias_attr: bool | None = None,
    act: str | None = None,
    name: str | None = None,
) -> Variable:
    """A fully connected layer, `act(input @ NAME.w + NAME.b)`.

    The axes from `num_flatten_dims` on are the features. The weight starts Xavier-uniform and
    the bias at zero; `bias_attr=False` leaves the bias out.
    """
    with one_layer(input):
        dtype = common_dtype(FLOATS, variable(input, "fc"))
        split = integer("num_flatten_dims", num_flatten_dims)
        split += input.ndim * (split < 0)
        features, size = product(input.shape[split:]), integer("size", size, least=1)
        if not isinstance(features, int):
            raise ShapeError(
                f"fc needs a fixed number of features, but {input!r} has {features} from axis "
                f"{split} on; see num_flatten_dims\n  built at {current_origin().location}"
            )
        if param_attr is not None or bias_attr not in (None, True, False):
            raise TypeError("assign program.state[NAME + '.w'] to choose fc's initial weights")
        prefix, limit = state_prefix("fc", name), math.sqrt(6 / (features + size))
        initial = target_program().weight_generator().uniform(-limit, limit, (features, size))
        weights = [parameter(f"{prefix}.w", initial.astype(dtype))]
        if bias_attr is not False:
            weights.append(parameter(f"{prefix}.b", np.zeros(size, dtype)))
        return activated(partial(ops.fc, input, *weights, num_flatten_dims=split), act, name)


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
