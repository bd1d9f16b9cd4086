"""The ops by name, for the text form and for whoever names an op in a string.

A new built-in op must not take a name from users' programs and files. So only the names that the
file format began with are reserved, and a user's op may have any other.
"""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import TYPE_CHECKING

from graphdrop.base.errors import unknown_name

if TYPE_CHECKING:
    from graphdrop.ir.definition import OpDef

# Where a user's op has a built-in one's name, this holds the user's.
REGISTRY: dict[str, OpDef] = {}
BUILT_IN: dict[str, OpDef] = {}

_RESERVED_NAMES = """
    abs accuracy adam add all_reduce alpha_dropout argmax argmin assign batch_norm
    batch_norm_gradient binary_cross_entropy broadcast_to by_mode cast ceil check_range clip
    concat constant conv1d conv2d conv3d cos cross_entropy divide dot dropout elu embedding
    equal erf exchange exp expm1 fc fill_constant floor floor_divide fmod gather
    gaussian_dropout gaussian_noise gaussian_random gelu greater_equal greater_than guard
    hard_sigmoid hard_swish identity iota isnan keep_mask label_smooth layer_norm leaky_relu
    less_equal less_than log log1p log_softmax logical_and logical_not logical_or logical_xor
    logsigmoid lrn masked_softmax matmul maximum mean minimum mish momentum multiply negative
    not_equal one_hot overlap_add pad pool1d pool2d pool3d pow power prelu random_draws
    reduce_all reduce_any reduce_first_max reduce_max reduce_mean reduce_min reduce_sum relu
    relu6 remainder reshape run_position run_seed scale scatter_add scheduled selu sgd sigmoid
    sigmoid_cross_entropy_with_logits sign sin slice softmax softmax_with_cross_entropy softplus
    softsign split sqrt square square_error_cost standardize stop_gradient subtract swish
    switched_rate take tanh transpose truncate_divide uniform_draws uniform_random unslice where
    windows
"""
RESERVED = frozenset(_RESERVED_NAMES.split())


def register(definition: OpDef, is_built_in: bool) -> None:
    """Users may define their own op again, as a notebook cell run twice does."""
    name = definition.name
    if name in BUILT_IN and (is_built_in or name in RESERVED):
        raise ValueError(f"graphdrop already has an op named {name!r}")
    REGISTRY[name] = definition
    if is_built_in:
        BUILT_IN[name] = definition


def is_built_in(definition: OpDef) -> bool:
    return BUILT_IN.get(definition.name) is definition


def unreserved_built_ins(definitions: Iterable[OpDef]) -> list[str]:
    """The names that a file of these ops must mark as built in."""
    used = set(definitions)
    names = {each.name for each in used if is_built_in(each)} - RESERVED
    if clashes := names & {each.name for each in used if not is_built_in(each)}:
        raise ValueError(
            f"the program has your op {min(clashes)!r} and graphdrop's, which a file cannot tell "
            "apart; rename yours"
        )
    return sorted(names)


def definition_of(name: str, built_ins: Container[str] | None = None) -> OpDef:
    """The op of this name. In a file, only reserved names and its `built_ins` are graphdrop's."""
    if built_ins is not None and name in BUILT_IN and name not in RESERVED:
        if name in built_ins:
            return BUILT_IN[name]
        if is_built_in(REGISTRY[name]):
            raise ValueError(f"{name!r} is an op of your own here; import its definition first")
    if name not in REGISTRY:
        unknown = unknown_name("op", name, REGISTRY)
        raise ValueError(f"{unknown}. If it is your own, import its definition first")
    return REGISTRY[name]
