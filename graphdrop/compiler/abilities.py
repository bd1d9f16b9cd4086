"""What the compiler may assume of the device that it plans for."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from graphdrop.compiler.packing import PackedSize
from graphdrop.ir.definition import OpDef


class Abilities(NamedTuple):
    # How many axes a matrix's rows, or its columns, may span.
    axes_per_span: int = 1
    # If given, fixed right operands are packed in set-up.
    packed_size: PackedSize | None = None
    # A primitive among these becomes an `Opaque` step, as a formula that was left whole does.
    takes_whole: Collection[OpDef] = ()
    # Whether its products and `Opaque` steps take float16 where they are to compute in float32.
    reads_float16: bool = False
    # Whether a product can have an epilogue.
    has_epilogues: bool = False
