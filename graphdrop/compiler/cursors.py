"""Where a loop's turns find their rows: in place, through cursors, so that no turn copies any."""

from __future__ import annotations

from graphdrop.compiler.steps import Cursor
from graphdrop.compiler.views import Buffer, View
from graphdrop.ir.sizes import Dim, product
from graphdrop.ir.types import TensorType


def has_rows(stack: View) -> bool:
    """Whether each row of it starts at an address."""
    if stack.buffer.is_packed:
        return stack.strides[0] % 8 == 0
    return not stack.buffer.is_virtual or stack.strides[0] == 0


class Rows:
    """Collects the cursors of a loop. Its turns take the rows from the last, if `reverse`."""

    def __init__(self, length: Dim, reverse: bool) -> None:
        self.length, self.reverse = length, reverse
        self.cursors: list[Cursor] = []

    def read(self, stack: View) -> View:
        """A turn's row of `stack`."""
        row, base = stack.with_axes(stack.axes[1:]), stack.buffer
        if stack.strides[0] == 0:
            return row
        moving = Buffer("row", base.dtype, base.size, is_packed=base.is_packed)
        self.move(moving, base, stack.strides[0])
        return row._replace(buffer=moving)

    def write(self, row: View) -> View:
        """The stack that the turns fill, given the row-major buffer that each writes."""
        base = Buffer("temporary", row.buffer.dtype, self.length * row.buffer.size)
        self.move(row.buffer, base, row.buffer.size)
        return View.of(base, (self.length, *row.shape))

    def move(self, row: Buffer, base: Buffer, stride: Dim, skipped: int = 0) -> None:
        row.moves_in = base, stride
        step = stride // 8 if base.is_packed else stride * base.dtype.itemsize
        first = skipped + (self.length - 1 if self.reverse else 0)
        self.cursors.append(Cursor(row, base, first * step, -step if self.reverse else step))


class Carry:
    """A carry's values, a row each. Each turn reads one row and writes the next.

    Unless it `keeps_all`, two rows take turns. Otherwise there is one more than there are turns,
    and the values going into the turns and coming out are two overlapping views of them.
    """

    def __init__(self, rows: Rows, type: TensorType, keeps_all: bool) -> None:
        self._rows, self._shape, self._keeps_all = rows, type.shape, keeps_all
        self._size, length = product(type.shape), rows.length
        self._base = Buffer("temporary", type.dtype, (length + 1 if keeps_all else 2) * self._size)
        # How many rows come before the one that goes into the turn at row 0.
        self._before = int(rows.reverse and keeps_all)
        ends = (0, length if keeps_all else length % 2)
        self.first, self.last = (
            View.of(self._base, type.shape, end * self._size)
            for end in ends[:: 1 - 2 * self._before]
        )

    def read(self) -> View:
        row = Buffer("row", self._base.dtype, self._size)
        self._move(row, self._before)
        return View.of(row, self._shape)

    def write(self, row: View) -> None:
        self._move(row.buffer, 1 - self._before)

    def stacks(self) -> list[View]:
        shape = (self._rows.length, *self._shape)
        return [
            View.of(self._base, shape, n * self._size) for n in (self._before, 1 - self._before)
        ]

    def _move(self, row: Buffer, skipped: int) -> None:
        if self._keeps_all:
            self._rows.move(row, self._base, self._size, skipped)
        else:
            row.moves_in = self._base, self._size
            step = row.nbytes * (1 - 2 * skipped)
            self._rows.cursors.append(Cursor(row, self._base, skipped * row.nbytes, step, True))
