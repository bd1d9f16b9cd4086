"""How layers come by their weights: new and initialized, frozen, or shared."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias, cast

import numpy as np

from graphdrop.base.arguments import FINITE, flag, in_range, integer
from graphdrop.base.errors import DTypeError, ShapeError
from graphdrop.initializer import Constant, Fans, Initializer, NumpyArrayInitializer, Xavier
from graphdrop.ir.formula import declaring_program, stored
from graphdrop.ir.program import Program
from graphdrop.ir.scope import target_graph, target_program
from graphdrop.ir.types import DType, TensorType, as_dtype
from graphdrop.ir.variable import Variable
from graphdrop.layers.building import layer
from graphdrop.layers.declarations import parameter
from graphdrop.regularizer import Penalty, checked_penalty

ZEROS, ONES = Constant(0.0), Constant(1.0)
# Whatever has state under a prefix has one of these.
_FIRST_PARTS = ("w", "b", "mean", "query.w", "weight_ih_l0", "logit", "step")
_TUNING = "graphdrop.param_attr:"


@dataclass(frozen=True)
class ParamAttr:
    """What to pass as a layer's `param_attr` or `bias_attr` to name, start or tune that weight.

    Layers that are given the same `name` here share one weight, and the first sets it up.

    >>> import graphdrop as gd
    >>> with gd.program_guard(gd.Program()) as program:
    ...     tied = ParamAttr("tied", gd.initializer.Normal(scale=0.02))
    ...     h = gd.layers.fc(gd.data("x", [None, 8]), 8, param_attr=tied, bias_attr=False)
    ...     h = gd.layers.fc(h, 8, param_attr=tied, bias_attr=False)
    >>> program.parameters()
    [Variable('tied', f32[8,8])]
    """

    name: str | None = None
    initializer: Initializer | None = None
    # A factor on the optimizer's.
    learning_rate: float = 1.0
    # It takes the place of the optimizer's `regularization`.
    regularizer: Penalty | None = None
    # By default a new weight trains, and a shared one stays as it is.
    trainable: bool | None = None
    do_model_average: bool = True  # It only holds its place.

    def __post_init__(self) -> None:
        if not isinstance(self.initializer, Initializer | None):
            raise TypeError(
                f"expected an initializer such as initializer.Normal(), got {self.initializer!r}"
            )
        if self.trainable is not None:
            flag("trainable", self.trainable)
        in_range("learning_rate", self.learning_rate, FINITE)
        if self.regularizer is not None:
            checked_penalty("regularizer", self.regularizer)


# A name, an initializer or an array stands for the ParamAttr that has it. A Variable is the weight.
Attr: TypeAlias = "ParamAttr | str | Initializer | np.ndarray[Any, Any] | Variable | bool | None"


def as_param_attr(attr: Attr) -> ParamAttr:
    if attr is None or attr is True:
        return ParamAttr()
    if isinstance(attr, str):
        return ParamAttr(attr)
    if isinstance(attr, np.ndarray):
        return ParamAttr(initializer=NumpyArrayInitializer(attr))
    if isinstance(attr, Initializer):
        return ParamAttr(initializer=attr)
    if not isinstance(attr, ParamAttr):
        raise TypeError(
            f"a weight is given by a ParamAttr, a name, an initializer, an array or a Variable; "
            f"got {attr!r}"
        )
    return attr


def weight(
    attr: Attr, name: str, shape: tuple[int, ...], dtype: DType, initializer: Initializer
) -> Variable:
    """The weight that `attr` asks for; `name` and `initializer` are the layer's defaults."""
    expected = TensorType(dtype, shape)
    if isinstance(attr, Variable):
        return _shared(target_graph().var(attr), expected, None)
    return stored(expected, partial(_declared, as_param_attr(attr), name, expected, initializer))


def _declared(attr: ParamAttr, name: str, expected: TensorType, default: Initializer) -> Variable:
    program, shape = target_program(), cast(tuple[int, ...], expected.shape)
    if attr.name and attr.name in program.variables and program.var(attr.name).is_stored:
        return _shared(program.var(attr.name), expected, attr.trainable)
    value = np.asarray((attr.initializer or default)(shape, _fans(shape)), expected.dtype)
    name = name if attr.name is None else attr.name
    declared = parameter(name, value, attr.trainable is not False)
    # Kept as metadata, they follow the weight through clones, passes and files.
    program.metadata.pop(_TUNING + name, None)  # That of a layer that failed.
    if attr.learning_rate != 1 or attr.regularizer is not None:
        numbers = attr.learning_rate, *(attr.regularizer or ())
        program.metadata[_TUNING + name] = " ".join(str(float(n)) for n in numbers)
    return declared


def tuning(program: Program, name: str) -> tuple[float, Penalty | None]:
    """The `learning_rate` and `regularizer` that this weight's ParamAttr had."""
    rate, *penalty = map(float, program.metadata.get(_TUNING + name, "1").split())
    attr = ParamAttr(learning_rate=rate, regularizer=Penalty._make(penalty) if penalty else None)
    return attr.learning_rate, attr.regularizer


def optional_bias(attr: Attr, prefix: str, size: int, dtype: DType) -> list[Variable]:
    """The layer's bias in a list, which `bias_attr=False` leaves empty."""
    return [] if attr is False else [weight(attr, f"{prefix}.b", (size,), dtype, ZEROS)]


def state_prefix(kind: str, name: str | None) -> str:
    """What a layer's state is named after: `name`, or the first of fc_0, fc_1, ... not in use."""
    if (program := declaring_program()) is None:
        return name or kind
    while name is None:
        prefix = program.fresh_name(f"{kind}_")
        # A parsed program has such names, but not the counters that made them.
        if not any(f"{prefix}.{part}" in program.state for part in _FIRST_PARTS):
            name = prefix
    return name


def create_parameter(
    shape: Sequence[int],
    dtype: Any = "float32",
    name: str | None = None,
    attr: Attr = None,
    is_bias: bool = False,
    default_initializer: Initializer | None = None,
) -> Variable:
    """A weight of no layer's, which by default starts Xavier-uniform or, as a bias, at zero."""
    with layer("create_parameter"):
        sizes = tuple(integer("a size", size, least=0) for size in shape)
        initializer = default_initializer or (ZEROS if is_bias else Xavier())
        name = f"{state_prefix('parameter', None)}.w" if name is None else name
        return weight(attr, name, sizes, as_dtype(dtype), initializer)


def _shared(variable: Variable, expected: TensorType, trainable: bool | None) -> Variable:
    if variable.type != expected:
        error = DTypeError if variable.shape == expected.shape else ShapeError
        raise error(f"expected a weight of {expected}, got {variable!r} from {variable.location}")
    if trainable not in (None, variable.kind == "parameter"):
        raise ValueError(
            f"{variable.name!r} is shared with {variable.location}, where it has "
            f"trainable={not trainable}"
        )
    return variable


def _fans(shape: tuple[int, ...]) -> Fans:
    """A matrix is [inputs, outputs], and a convolution's weight [outputs, inputs, *window]."""
    if len(shape) < 2:
        return Fans(math.prod(shape), math.prod(shape))
    if len(shape) == 2:
        return Fans(*shape)
    return Fans(math.prod(shape[1:]), shape[0] * math.prod(shape[2:]))
