"""A value in a graph, with NumPy's operators."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from graphdrop.ir.op import REGISTRY, Op
from graphdrop.ir.sizes import Shape
from graphdrop.ir.types import DType, TensorType, as_dtype

if TYPE_CHECKING:
    from graphdrop.ir.graph import Graph

# A parameter is state that trains; "state" is the rest, such as an optimizer's moments.
Kind = Literal["input", "parameter", "state", "result"]


def _operator(op: str, reflected: bool = False) -> Callable[[Variable, Any], Variable]:
    def apply(self: Variable, other: Any) -> Variable:
        return REGISTRY[op](other, self) if reflected else REGISTRY[op](self, other)

    return apply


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
                f"{self!r}, built at {self.location}, cannot be used outside the formula or the "
                "pass that made it"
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

    @property
    def T(self) -> Variable:  # noqa: N802
        return REGISTRY["transpose"](self, perm=range(self.ndim)[::-1])

    def astype(self, dtype: Any) -> Variable:
        dtype = as_dtype(dtype)
        return self if dtype == self.dtype else REGISTRY["cast"](self, dtype=dtype.name)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", True)
    __and__, __rand__ = _operator("logical_and"), _operator("logical_and", True)
    __or__, __ror__ = _operator("logical_or"), _operator("logical_or", True)
    __xor__, __rxor__ = _operator("logical_xor"), _operator("logical_xor", True)
    __lt__, __le__ = _operator("less_than"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater_than"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __rpow__ = _operator("power", True)
    __hash__ = object.__hash__

    def __pow__(self, exponent: Any) -> Variable:
        if isinstance(exponent, int | float):
            return REGISTRY["pow"](self, factor=exponent)
        return REGISTRY["power"](self, exponent)

    def __neg__(self) -> Variable:
        return REGISTRY["negative"](self)

    def __abs__(self) -> Variable:
        return REGISTRY["abs"](self)

    def __invert__(self) -> Variable:
        return REGISTRY["logical_not"](self)

    def __getitem__(self, index: Any) -> Variable:
        from graphdrop.ops.indexing import subscript  # Ops are built on this module.

        return subscript(self, index)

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
