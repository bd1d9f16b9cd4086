"""Fully connected layers and embeddings."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from graphdrop import ops
from graphdrop.base.arguments import integer
from graphdrop.initializer import Xavier
from graphdrop.ir.sizes import product
from graphdrop.ir.types import as_dtype
from graphdrop.ir.variable import Variable
from graphdrop.layers.building import activated, fixed_size, layer, placeholders, without_unit_axis
from graphdrop.layers.weights import Attr, optional_bias, state_prefix, weight
from graphdrop.ops.checks import FLOATS, common_dtype


def fc(
    input: Variable | Sequence[Variable],
    size: int,
    num_flatten_dims: int = 1,
    param_attr: Attr | Sequence[Attr] = None,
    bias_attr: Attr = None,
    act: str | None = None,
    name: str | None = None,
) -> Variable:
    """A fully connected layer, `act(input @ NAME.w + NAME.b)`.

    The axes from `num_flatten_dims` on are the features. The weight starts Xavier-uniform and
    the bias at zero; `bias_attr=False` leaves the bias out. A list of inputs gives the sum of their
    products with NAME.w, NAME.w_1 and so on, for which `param_attr` may be a list too.
    """
    inputs: Any = input if isinstance(input, list | tuple) and input else [input]
    attrs: Any = param_attr if isinstance(param_attr, list | tuple) else [param_attr] * len(inputs)
    with layer("fc", *inputs):
        if len(attrs) != len(inputs):
            raise ValueError(f"expected a param_attr for each of {len(inputs)} inputs, got {attrs}")
        dtype, prefix, products = common_dtype(FLOATS, *inputs), state_prefix("fc", name), []
        for number, (x, attr) in enumerate(zip(inputs, attrs, strict=True)):
            split = integer("num_flatten_dims", num_flatten_dims)
            split += x.ndim * (split < 0)
            what = f"features from axis {split} on (see num_flatten_dims)"
            shape = fixed_size(product(x.shape[split:]), what, x), integer("size", size, 1)
            suffix = f"w_{number}" if number else "w"
            matrix = weight(attr, f"{prefix}.{suffix}", shape, dtype, Xavier())
            products.append(partial(ops.fc, x, matrix, num_flatten_dims=split))
        build = partial(products.pop(), *optional_bias(bias_attr, prefix, size, dtype))
        for other in products:
            build = partial(ops.add, build(), other())
        return activated(build, act, name)


def embedding(
    input: Variable,
    size: Sequence[int],
    is_sparse: bool = False,
    is_distributed: bool = False,
    padding_idx: int | None = None,
    param_attr: Attr = None,
    dtype: Any = "float32",
    name: str | None = None,
) -> Variable:
    """Each integer of `input` replaced by its row of the table NAME.w, of shape `size`.

    The rows make a new last axis or, as in Paddle, take the place of a last axis declared as 1.
    `padding_idx` gives zeros. `is_sparse` marks the table for Adam's `lazy_mode`, and
    `is_distributed` only holds its place.
    """
    with layer("embedding", input):
        if not isinstance(size, Sequence) or len(size) != 2:
            raise TypeError(f"size must be [rows, width], got {size!r}")
        placeholders(is_distributed=is_distributed)
        rows, width = (integer("size", item, least=1) for item in size)
        if padding_idx is not None:
            if not -rows <= integer("padding_idx", padding_idx) < rows:
                raise ValueError(f"padding_idx {padding_idx} is not among the {rows} rows")
            padding_idx %= rows
        table_name = f"{state_prefix('embedding', name)}.w"
        table = weight(param_attr, table_name, (rows, width), as_dtype(dtype), Xavier())
        return ops.embedding(
            table, without_unit_axis(input), padding_idx=padding_idx, is_sparse=is_sparse, name=name
        )
