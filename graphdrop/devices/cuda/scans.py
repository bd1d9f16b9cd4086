"""Running sums that are too few to fill a GPU, by chunks.

One kernel totals each chunk, a shorter scan sums those totals, and a last kernel scans each chunk
from the sum of those before it.
"""

from __future__ import annotations

from functools import cached_property

from graphdrop import ops
from graphdrop.compiler.steps import Access, Instruction, Kernel
from graphdrop.compiler.views import View
from graphdrop.devices.cuda.calling import Call
from graphdrop.devices.cuda.copies import filling, scratch
from graphdrop.devices.cuda.fused import FusedKernel
from graphdrop.devices.cuda.threads import THREADS_TO_FILL
from graphdrop.ir.sizes import Sizes, ceil_divide, product
from graphdrop.ops.checks import spliced

CHUNK = 64
_CHUNKS_WORTH_LAUNCHES = 4


class Scan:
    """A kernel that has a scan."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self._whole = kernel, FusedKernel(kernel)
        (self._axis,) = kernel.serial
        self._length, self._others = kernel.shape[self._axis], spliced(kernel.shape, self._axis)

    def calls(self, sizes: Sizes) -> list[Call]:
        is_short = sizes[self._length] <= _CHUNKS_WORTH_LAUNCHES * CHUNK
        if is_short or sizes[product(self._others)] >= THREADS_TO_FILL:
            return self._whole.calls(sizes)
        return [call for stage in self._stages for call in stage.calls(sizes)]

    @cached_property
    def _stages(self) -> list[FusedKernel | Scan]:
        body = [step._replace(access=self._chunked(step.access)) for step in self._kernel.body]
        (at,) = (i for i, step in enumerate(body) if step.is_scan)
        dtype, chunks = body[at].dtype, ceil_divide(self._length, CHUNK)
        totals, starts = (scratch(dtype, (chunks + extra, *self._others)) for extra in (0, 1))
        row = product(self._others)

        def kernel(*steps: Instruction) -> FusedKernel:
            shape = (chunks, CHUNK, *self._others)
            return FusedKernel(Kernel(shape, frozenset([1]), steps, (), self._length))

        def per_chunk(view: View) -> Access:
            return Access(view.buffer, 0, (row, 0, *view.strides[1:]))

        def moved(step: Instruction) -> Instruction:
            return step._replace(arguments=tuple(i + 2 * (i >= at) for i in step.arguments))

        totalling = kernel(
            *body[:at],
            body[at]._replace(function=ops.reduce_sum),
            Instruction("store", dtype, (at,), per_chunk(totals)),
        )
        summing = (
            Instruction("load", dtype, (), Access(totals.buffer, 0, totals.strides)),
            Instruction(ops.cumsum, dtype, (0,)),
            Instruction("store", dtype, (1,), Access(starts.buffer, row, starts.strides)),
        )
        finishing = kernel(
            *body[: at + 1],
            Instruction("load", dtype, (), per_chunk(starts)),
            Instruction(ops.add, dtype, (at, at + 1)),
            *map(moved, body[at + 1 :]),
        )
        first = filling(View.of(starts.buffer, (row,)), 0)
        of_totals = Scan(Kernel(totals.shape, frozenset([0]), summing, ()))
        return [totalling, first, of_totals, finishing]

    def _chunked(self, access: Access | None) -> Access | None:
        if access is None:
            return None
        along, others = access.strides[self._axis], spliced(access.strides, self._axis)
        return access._replace(strides=(along * CHUNK, along, *others))
