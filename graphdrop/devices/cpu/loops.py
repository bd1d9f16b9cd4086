"""How a kernel's instructions are best arranged into loops on a CPU."""

from __future__ import annotations

from graphdrop.compiler.steps import WRITES, Kernel
from graphdrop.devices.cpu.scalars import SERIES
from graphdrop.ir.sizes import typical

# A load at up to this stride is one wide load and a shuffle. Past it, it is a gather.
LONGEST_SHUFFLED_STRIDE = 4


def vector_axis(kernel: Kernel, lanes: int) -> int | None:
    """The axis with the fullest vectors and the fewest gathers, among those that are safe."""
    used = [
        (s.function, s.access) for s in kernel.body if s.access and not s.access.buffer.is_virtual
    ]
    sums = [access for function, access in used if function == "accumulate"]

    def cost(axis: int) -> float:
        size, total = kernel.shape[axis], len(kernel.body)
        for function, access in used:
            if (stride := access.strides[axis]) not in (0, 1):
                is_short = function == "load" and stride in range(LONGEST_SHUFFLED_STRIDE + 1)
                total += (
                    4 if (is_short or stride == -1) and not access.buffer.is_packed else 2 * lanes
                )
        vectors = -(-size // lanes) if isinstance(size, int) else 0
        # A reduction along the lanes has to fold them at the end.
        total += lanes * (axis in kernel.serial) // vectors if vectors else 0
        return total * (vectors * lanes / size if isinstance(size, int) and size else 1.1)

    # Two lanes must never add to one element, and chunks are told apart by a scalar.
    axes = [axis for axis in range(len(kernel.shape)) if all(a.strides[axis] != 0 for a in sums)]
    # To add by index in lanes that lie far apart is slower than to do without vectors.
    indexed = [access for access in sums if access.step is not None]
    axes = [a for a in axes if all(abs(typical(each.strides[a])) < lanes for each in indexed)]
    if any(step.is_scan for step in kernel.body):
        # A scan takes its terms one by one, and does so faster than it could scatter vectors.
        stores = [access for function, access in used if function == "store"]
        axes = [
            a for a in axes if a not in kernel.serial and any(s.strides[a] == 1 for s in stores)
        ]
    return min(reversed(axes[kernel.limit is not None :]), key=cost, default=None)


def has_series(kernel: Kernel, axis: int) -> bool:
    """Whether each vector goes through one of the `SERIES`."""
    steps = zip(kernel.body, kernel.varies, strict=True)
    return any(step.function in SERIES and axis in axes for step, axes in steps)


def computed_once(kernel: Kernel) -> tuple[list[list[int]], set[int]]:
    """Each phase's loop without what an earlier one computed, and the values so handed on."""
    body, loops, done, handed_on = kernel.body, [], set[int](), set[int]()
    for _, loop in kernel.phases:
        needed = {i for i in loop if body[i].is_reduction or body[i].function in WRITES}
        for i in reversed(loop):
            if i in needed and i not in done:
                needed.update(j for j in body[i].arguments if j in loop)
        loops.append(sorted(needed - done))
        handed_on |= needed & done
        done.update(i for i in needed if body[i].function not in ("literal", "load", "index"))
    return loops, handed_on
