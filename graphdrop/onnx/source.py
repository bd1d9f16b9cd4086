"""What the importer leaves for the exporter: the file, and the ops that its nodes became."""

from __future__ import annotations

from collections.abc import Mapping, Set
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

from graphdrop.ir.definition import OpDef
from graphdrop.ir.graph import Lineage
from graphdrop.ir.types import Array, TensorType
from graphdrop.ir.variable import Variable
from graphdrop.passes.remove_identities import passed_on

if TYPE_CHECKING:
    from onnx import ModelProto


class Recipe(NamedTuple):
    """How the program computed a value when it was loaded. It holds no part of that program."""

    type: TensorType
    is_stored: bool = False
    definition: OpDef | None = None
    attrs: Mapping[str, Any] = {}
    inputs: tuple[str, ...] = ()
    # Which of the op's results it is.
    position: int = 0
    # The input that it only passes on, if it is idle.
    passes_on: str | None = None

    @classmethod
    def of(cls, value: Variable) -> Recipe:
        if (op := value.producer) is None:
            return cls(value.type, value.is_stored)
        position = [y.name for y in op.outputs].index(value.name)
        inputs = tuple([x.name for x in op.inputs])
        idle = passed_on(op)
        passes_on = None if idle is None else idle.name
        return cls(value.type, False, op.definition, op.attrs, inputs, position, passes_on)


@dataclass(frozen=True)
class Source:
    # The file. Its large tensors have no data: that is in the program's state, or else in `arrays`.
    serialized: bytes
    # Its size with that data.
    nbytes: int
    arrays: Mapping[str, Array]
    # By the name of each value of the program as it was loaded.
    recipes: Mapping[str, Recipe]
    # The program's name for each of the file's values. An idle node's result has its input's.
    values: Mapping[str, str]
    # For each stored value that began as a copy of one of the file's tensors, that tensor's name.
    originals: Mapping[str, str]
    # The weights that it holds inside bodies and functions, as they were.
    inner_weights: Mapping[str, Array]
    # The small values that follow from constants and fixed sizes alone.
    known: Mapping[str, Array]
    # The values whose nodes must keep their form.
    sealed: Set[str]

    @cached_property
    def model(self) -> ModelProto:
        from onnx import ModelProto

        model: ModelProto = ModelProto.FromString(self.serialized)
        return model


# A program's clones, and the results of passes, share its lineage.
SOURCES: WeakKeyDictionary[Lineage, Source] = WeakKeyDictionary()
