"""A value in a graph, with NumPy's operators."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NoReturn, TypeAlias

from graphdrop.ir.op import Op
from graphdrop.ir.sizes import Shape
from graphdrop.ir.types import DType, TensorType

if TYPE_CHECKING:
    from graphdrop.ir.graph import Graph

# A parameter is state that trains; "state" is the rest, such as an optimizer's moments.
Kind = Literal["input", "parameter", "state", "result"]


_Unary: TypeAlias = "Callable[[Variable], Variable]"
_Binary: TypeAlias = "Callable[[Variable, Any], Variable]"


class Variable:
    """A tensor that a program is fed, stores or computes. Operators on it add ops."""

    __slots__ = (
        "__weakref__", "_name", "anchor", "identity", "kind", "location", "producer", "type"
    )  # fmt: skip
    __array_ufunc__ = None  # So that `array + variable` reaches __radd__.

    def __init__(self, program: Graph, name: str, type: TensorType, kind: Kind, location: str):
        self.anchor = program.anchor
        self._name = name
        self.type = type
        self.kind = kind
        self.location = location
        self.producer: Op | None = None
        # Shared with this value's twins in clones and in the results of passes.
        self.identity = object()

    @property
    def program(self) -> Graph:
        if (graph := self.anchor.find()) is None:
            raise ValueError(
                f"{self!r}, built at {self.location}, cannot be used outside the formula, the "
                "loop's body or the pass that made it"
            )
        return graph

    @property
    def name(self) -> str:
        return self._name

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def ndim(self) -> int:
        return len(self.type.shape)

    @property
    def is_stored(self) -> bool:
        """Whether the value lives in `program.state`."""
        return self.kind in ("parameter", "state")

    @property
    def is_temporary(self) -> bool:
        """Whether this is a result that nobody named."""
        return self.kind == "result" and self._name.isdecimal()

    # The methods that add ops. `ops/operators.py` supplies them, since the IR knows no op.
    T: Variable
    astype: ClassVar[_Binary]
    __getitem__: ClassVar[_Binary]
    __neg__: ClassVar[_Unary]
    __abs__: ClassVar[_Unary]
    __invert__: ClassVar[_Unary]
    __add__: ClassVar[_Binary]
    __radd__: ClassVar[_Binary]
    __sub__: ClassVar[_Binary]
    __rsub__: ClassVar[_Binary]
    __mul__: ClassVar[_Binary]
    __rmul__: ClassVar[_Binary]
    __truediv__: ClassVar[_Binary]
    __rtruediv__: ClassVar[_Binary]
    __floordiv__: ClassVar[_Binary]
    __rfloordiv__: ClassVar[_Binary]
    __mod__: ClassVar[_Binary]
    __rmod__: ClassVar[_Binary]
    __pow__: ClassVar[_Binary]
    __rpow__: ClassVar[_Binary]
    __matmul__: ClassVar[_Binary]
    __rmatmul__: ClassVar[_Binary]
    __and__: ClassVar[_Binary]
    __rand__: ClassVar[_Binary]
    __or__: ClassVar[_Binary]
    __ror__: ClassVar[_Binary]
    __xor__: ClassVar[_Binary]
    __rxor__: ClassVar[_Binary]
    __lt__: ClassVar[_Binary]
    __le__: ClassVar[_Binary]
    __gt__: ClassVar[_Binary]
    __ge__: ClassVar[_Binary]
    __eq__: ClassVar[_Binary]  # type: ignore[assignment]
    __ne__: ClassVar[_Binary]  # type: ignore[assignment]

    def __iter__(self) -> Iterator[Variable]:
        if not self.shape or not isinstance(self.shape[0], int):
            raise TypeError(f"cannot iterate over {self!r}: it has no first axis of fixed size")
        return (self[row] for row in range(self.shape[0]))

    def __bool__(self) -> NoReturn:
        raise TypeError(
            f"{self!r} has no value until the program runs; use layers.where to choose "
            "between values, and `is` or `.name` to compare Variables"
        )

    def __repr__(self) -> str:
        return f"Variable({self._name!r}, {self.type})"
