"""Nodes of an ONNX file that graphdrop cannot run. Passes work around them, and files keep them.

`node` is all that is needed to write one again, `results` has each one's dtype and shape, and `why`
says what stopped the importer. In a shape, a string is a size that depends on the values.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from graphdrop.base.errors import located
from graphdrop.ir.definition import OpDef, op
from graphdrop.ir.op import Op
from graphdrop.ir.sizes import Size, symbol
from graphdrop.ir.types import FOREIGN, Array, TensorType, as_dtype
from graphdrop.ir.variable import Variable
from graphdrop.ops.checks import shape_of

Results: TypeAlias = Sequence[tuple[str | None, Sequence[int | Size | str]]]


def _types(
    *inputs: Variable,
    operator: str,
    why: str,
    results: Results,
    node: Array,
    without_dropout: bool = False,
) -> list[TensorType]:
    """A node that is carried along. `without_dropout`, it is written with none left inside."""
    if not (isinstance(operator, str) and isinstance(why, str) and isinstance(node, np.ndarray)):
        raise TypeError("operator and why must be strings, and node an array")
    return [
        TensorType(
            FOREIGN if dtype is None else as_dtype(dtype),
            shape_of(tuple(symbol(size) if isinstance(size, str) else size for size in shape)),
        )
        for dtype, shape in results
    ]


opaque = OpDef("opaque", _types, is_primitive=True, keeps_float16=True)
opaque_random = OpDef(
    "opaque_random", _types, is_primitive=True, keeps_float16=True, is_random=True
)


@op(keeps_float16=True)
def opaque_dropout(
    *inputs: Variable,
    operator: str,
    why: str,
    results: Results,
    node: Array,
    is_test: bool,
    draws_anyway: bool = False,
) -> Any:
    """An opaque node that is a Dropout, or holds one or a batch norm that trains."""
    plain = opaque if is_test and not draws_anyway else opaque_random
    return plain.apply(
        *inputs, operator=operator, why=why, results=results, node=node, without_dropout=is_test
    )


OPAQUE = (opaque, opaque_random, opaque_dropout)


def refuse_opaque(ops: Iterable[Op], feeds: Iterable[Variable]) -> None:
    """Raise one error for all that a run would need, and graphdrop cannot do."""
    found = [op for op in ops if op.definition in OPAQUE]
    if found:
        operator, others = found[0].attrs["operator"], [op.attrs["operator"] for op in found[1:]]
        reason = f"graphdrop cannot run {operator}: {found[0].attrs['why']}"
        reason += f"\n  The run also needs {', '.join(sorted(set(others)))}" if others else ""
        raise located(ValueError(reason), found[0].location)
    for x in feeds:
        if x.dtype == FOREIGN:
            raise located(ValueError(f"graphdrop has no type for the input {x.name!r}"), x.location)
