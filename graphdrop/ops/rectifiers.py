"""The relatives of ReLU and the sigmoid. Defaults are Paddle's."""

from __future__ import annotations

from graphdrop.base.arguments import number
from graphdrop.ir.definition import op
from graphdrop.ir.variable import Variable
from graphdrop.ops.activations import expm1, log1p, relu, sigmoid
from graphdrop.ops.elementwise import ON_FLOATS, clip
from graphdrop.ops.primitives.scalar import NONLINEAR, exp, tanh, where
from graphdrop.ops.promotion import TO_COMMON

# The values that make a standard normal's mean and variance a fixed point of selu.
SELU_SCALE, SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


@op(is_homogeneous=True, **ON_FLOATS)
def leaky_relu(x: Variable, *, alpha: float = 0.02) -> Variable:
    """`x` where it is positive, and `alpha * x` elsewhere."""
    return where(x > 0, x, x * number("alpha", alpha))


@op(is_homogeneous=True, promotion=TO_COMMON)
def prelu(x: Variable, slope: Variable) -> Variable:
    """`x` where it is positive, and `slope * x` elsewhere."""
    return where(x > 0, x, x * slope)


@op(**ON_FLOATS)
def relu6(x: Variable, *, threshold: float = 6.0) -> Variable:
    """`relu(x)`, but at most `threshold`."""
    return where(x >= number("threshold", threshold), threshold, relu(x))


@op(**ON_FLOATS)
def elu(x: Variable, *, alpha: float = 1.0) -> Variable:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    # An overflow on the side that is not chosen would still turn the gradient into NaN.
    return where(x > 0, x, expm1(where(x > 0, 0, x)) * number("alpha", alpha))


@op(**ON_FLOATS)
def selu(x: Variable, *, scale: float = SELU_SCALE, alpha: float = SELU_ALPHA) -> Variable:
    """`scale * elu(x, alpha)`."""
    return elu(x, alpha=alpha) * number("scale", scale)


@op(grad=lambda g, y, x: [g * sigmoid(x)], **ON_FLOATS, **NONLINEAR)
def softplus(x: Variable) -> Variable:
    """`log(1 + exp(x))`, without its overflow or its loss of small values."""
    return relu(x) + log1p(exp(-abs(x)))


@op(**ON_FLOATS)
def logsigmoid(x: Variable) -> Variable:
    """The logarithm of `sigmoid`, without its underflow."""
    return -softplus(-x)


@op(**ON_FLOATS)
def softsign(x: Variable) -> Variable:
    """`x / (1 + abs(x))`."""
    return x / (1 + abs(x))


@op(**ON_FLOATS)
def swish(x: Variable, *, beta: float = 1.0) -> Variable:
    """`x * sigmoid(beta * x)`."""
    return x * sigmoid(x if number("beta", beta) == 1 else x * beta)


@op(**ON_FLOATS)
def mish(x: Variable) -> Variable:
    """`x * tanh(softplus(x))`."""
    return x * tanh(softplus(x))


@op(**ON_FLOATS)
def hard_sigmoid(x: Variable, *, slope: float = 0.2, offset: float = 0.5) -> Variable:
    """`slope * x + offset`, held between 0 and 1."""
    return clip(x * number("slope", slope) + number("offset", offset), min=0.0, max=1.0)


@op(**ON_FLOATS)
def hard_swish(
    x: Variable, *, threshold: float = 6.0, scale: float = 6.0, offset: float = 3.0
) -> Variable:
    """`x * relu6(x + offset, threshold) / scale`."""
    return x * (relu6(x + number("offset", offset), threshold=threshold) / number("scale", scale))
