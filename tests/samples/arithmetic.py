import operator

import numpy as np
from scipy import special

import graphdrop as gd
from graphdrop import layers, ops
from samples.sample import Sample, between, boolean, positive, real, whole

X, ROW, COLUMN = real("n", "m"), real("m"), real("n", 1)
INTS = whole(-9, 10, "n", "m")


def on_both(op, function, *inputs, **options):
    """A sample whose one expression means the same on Variables and on arrays."""
    return Sample(op, function, function, *inputs, **options)


def unary(op, formula, x=X):
    return Sample(op, getattr(layers, op), formula, x)


def gelu_by_tanh(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def elu(x, alpha):
    return x.clip(min=0) + alpha * np.expm1(x.clip(max=0))


SAMPLES = [
    on_both("add", operator.add, X, ROW),
    on_both("add", operator.add, INTS, whole(0, 5, "m", dtype="int32"), label="integers"),
    on_both("subtract", operator.sub, COLUMN, ROW),
    on_both("multiply", operator.mul, X, real()),
    on_both("multiply", operator.mul, X, boolean("n", 1), label="by-bool"),
    on_both("divide", operator.truediv, X, positive("n", 1)),
    on_both("power", operator.pow, positive("n", "m"), between(-2, 2, "m")),
    on_both("pow", lambda x: x**3, X),
    on_both("pow", lambda x: x**0.5, positive("n", "m"), label="root"),
    on_both("pow", lambda x: x**-1.5, between(0.5, 3, "n", "m"), label="fraction"),
    on_both("pow", lambda x: x**-0.5 + x**-1 * x**-2, between(0.5, 3, "n", "m"), label="inverses"),
    on_both("pow", lambda x: x**5, INTS, label="integers"),
    on_both("floor_divide", operator.floordiv, INTS, INTS),
    on_both("floor_divide", operator.floordiv, X, between(-2, -0.5, "m"), label="floats"),
    on_both("remainder", operator.mod, INTS, INTS),
    on_both("remainder", operator.mod, X, positive("m"), label="floats"),
    Sample("multiply_add", ops.multiply_add, lambda a, b, c: a * b + c, X, ROW, COLUMN),
    Sample("fmod", ops.fmod, np.fmod, X, positive("m")),
    Sample(
        "truncate_divide",
        ops.truncate_divide,
        lambda a, b: np.where(b, np.trunc(a / b), 0).astype(int),
        INTS,
        INTS,
    ),
    Sample("maximum", layers.maximum, np.maximum, X, ROW),
    Sample("minimum", layers.minimum, np.minimum, INTS, INTS),
    Sample("minimum", layers.minimum, np.minimum, X, COLUMN, label="floats"),
    on_both("negative", operator.neg, X),
    on_both("abs", abs, X),
    on_both("abs", abs, INTS, label="integers"),
    on_both("equal", operator.eq, INTS, INTS),
    on_both("not_equal", operator.ne, INTS, INTS),
    on_both("less_than", operator.lt, X, ROW),
    on_both("less_equal", operator.le, INTS, INTS),
    on_both("greater_than", operator.gt, INTS, INTS),
    on_both("greater_equal", operator.ge, X, COLUMN),
    on_both("logical_and", operator.and_, boolean("n", "m"), boolean("m")),
    on_both("logical_or", operator.or_, boolean("n", "m"), boolean("n", 1)),
    on_both("logical_xor", operator.xor, boolean("n", "m"), boolean("n", "m")),
    on_both("logical_not", operator.invert, boolean("n", "m")),
    Sample("where", layers.where, np.where, boolean("n", 1), X, ROW),
    Sample("where", layers.where, np.where, *[boolean("n", "m")] * 3, label="bools"),
    on_both("cast", lambda x: x.astype("int32"), X, label="to-int"),
    on_both("cast", lambda x: x.astype("float32"), INTS, label="to-float"),
    on_both("cast", lambda x: x.astype("bool"), INTS, label="to-bool"),
    unary("identity", lambda x: x),
    Sample("assuming", lambda x: ops.assuming(x, margin=99 - x.shape[0], what="few"), np.copy, X),
    Sample("with_sizes_of", lambda x: ops.with_sizes_of(x, x * 2), lambda x: x, X),
    Sample(
        "stop_gradient", lambda x: x * layers.stop_gradient(x), np.square, X, gradient=lambda x: [x]
    ),
    unary("isnan", np.isnan),
    unary("sign", np.sign),
    unary("floor", np.floor),
    unary("ceil", np.ceil),
    unary("square", np.square),
    unary("sqrt", np.sqrt, positive("n", "m")),
    Sample("root_of_squares", ops.root_of_squares, np.sqrt, positive("n", "m")),
    unary("exp", np.exp),
    unary("log", np.log, positive("n", "m")),
    unary("log1p", np.log1p, between(-0.9, 3, "n", "m")),
    unary("expm1", np.expm1),
    unary("tanh", np.tanh),
    unary("sin", np.sin),
    unary("cos", np.cos),
    unary("tan", np.tan, between(-1.3, 1.3, "n", "m")),
    unary("asin", np.arcsin, between(-0.9, 0.9, "n", "m")),
    unary("acos", np.arccos, between(-0.9, 0.9, "n", "m")),
    unary("atan", np.arctan),
    unary("sinh", np.sinh),
    unary("cosh", np.cosh),
    unary("asinh", np.arcsinh),
    unary("acosh", np.arccosh, between(1.1, 4, "n", "m")),
    unary("atanh", np.arctanh, between(-0.9, 0.9, "n", "m")),
    unary("erf", special.erf),
    unary("relu", lambda x: np.maximum(x, 0)),
    unary("sigmoid", special.expit),
    unary("gelu", lambda x: x * special.ndtr(x)),
    Sample("gelu", lambda x: layers.gelu(x, approximate=True), gelu_by_tanh, X, label="tanh"),
    unary("leaky_relu", lambda x: np.maximum(x, 0.02 * x)),
    Sample("prelu", ops.prelu, lambda x, a: x.clip(min=0) + a * x.clip(max=0), X, ROW),
    Sample("relu6", lambda x: layers.relu6(x, 2), lambda x: x.clip(0, 2), X),
    Sample("elu", lambda x: layers.elu(x, 0.7), lambda x: elu(x, 0.7), X),
    unary("selu", lambda x: 1.0507009873554804934 * elu(x, 1.6732632423543772848)),
    unary("softplus", lambda x: np.logaddexp(0, x)),
    unary("logsigmoid", special.log_expit),
    unary("softsign", lambda x: x / (1 + abs(x))),
    Sample("swish", lambda x: layers.swish(x, 1.7), lambda x: x * special.expit(1.7 * x), X),
    unary("mish", lambda x: x * np.tanh(np.logaddexp(0, x))),
    unary("hard_sigmoid", lambda x: np.interp(x, [-2.5, 2.5], [0, 1])),
    unary("hard_swish", lambda x: x * np.interp(x, [-3, 3], [0, 1])),
    unary("softmax", lambda x: special.softmax(x, -1) if x.size else x),
    Sample(
        "softmax",
        lambda x: layers.softmax(x, axis=1),
        lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True),
        real("n", 3, "m"),
        label="middle",
    ),
    unary("log_softmax", lambda x: x - np.log(np.exp(x).sum(-1, keepdims=True))),
    Sample("scale", lambda x: layers.scale(x, 0.7, 2), lambda x: x * 0.7 + 2, X),
    Sample(
        "scale",
        lambda x: layers.scale(x, 3, 2, False),
        lambda x: (x + 2) * 3,
        INTS,
        label="bias-first",
    ),
    Sample("clip", lambda x: layers.clip(x, -1, 0.5), lambda x: np.clip(x, -1, 0.5), X),
    Sample(
        "constant",
        lambda x: x * gd.constant([[1, -2, 3]], x.dtype),
        lambda x: x * [1, -2, 3],
        COLUMN,
    ),
    Sample(
        "fill_constant",
        lambda x: layers.fill_constant([2, x.shape[0]], "int32", x.shape[1] + 1),
        lambda x: np.full([2, len(x)], x.shape[1] + 1, "int32"),
        X,
    ),
    Sample(
        "arange",
        lambda x: layers.arange(9, -x.shape[1], -2, "int32"),
        lambda x: np.arange(9, -x.shape[1], -2, "int32"),
        X,
    ),
    Sample("iota", lambda x: ops.iota(shape=x.shape, axis=0), lambda x: np.indices(x.shape)[0], X),
]
