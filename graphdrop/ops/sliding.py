"""How a window slides over the spatial axes of a batch, for convolution and pooling alike."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from graphdrop.base.arguments import choice, integer
from graphdrop.base.errors import ShapeError
from graphdrop.ir.sizes import Dim, ceil_divide, maximum
from graphdrop.ir.variable import Variable
from graphdrop.ops.padding import Margins, padded
from graphdrop.ops.primitives.views import windows

# By the number of spatial axes: the names for channels first and for channels last.
FORMATS = {1: ("NCL", "NLC"), 2: ("NCHW", "NHWC"), 3: ("NCDHW", "NDHWC")}
# One size for every spatial axis, or one for each.
PerAxis = int | Sequence[int]
Padding = str | PerAxis


class Slide(NamedTuple):
    """A window's path along one axis, which is first padded `before` and `after`."""

    axis: int
    size: int
    stride: int
    dilation: int
    before: Dim = 0
    after: Dim = 0

    @property
    def span(self) -> int:
        """The length that one window covers."""
        return (self.size - 1) * self.dilation + 1


def channel_axis(x: Variable, data_format: str, rank: int | None = None) -> int:
    """Axis 1 or the last. Unless a `rank` is given, "NCHW" and "NHWC" fit any number of axes."""
    formats = FORMATS[rank or 2]
    is_first = choice("the data format", data_format, formats) == formats[0]
    if x.ndim < 2 or rank not in (None, x.ndim - 2):
        raise ShapeError(f"expected the axes {data_format}, got the shape {list(x.shape)}")
    return 1 if is_first else x.ndim - 1


def spatial_axes(x: Variable, data_format: str, rank: int) -> list[int]:
    channels = channel_axis(x, data_format, rank)
    return [axis for axis in range(1, x.ndim) if axis != channels]


def per_axis(name: str, value: Any, rank: int, least: int = 1) -> list[int]:
    values = value if isinstance(value, list | tuple) else [value] * rank
    if len(values) != rank:
        raise ValueError(f"{name} must be one integer or {rank}, got {list(values)}")
    return [integer(name, item, least) for item in values]


def slides(
    x: Variable,
    axes: Sequence[int],
    size: Any,
    stride: PerAxis,
    dilation: PerAxis,
    padding: Padding,
) -> list[Slide]:
    """The window's path along each of `axes`."""
    steps = {"the window's size": size, "stride": stride, "dilation": dilation}
    columns = [per_axis(name, value, len(axes)) for name, value in steps.items()]
    unpadded = [Slide(*row) for row in zip(axes, *columns, strict=True)]
    if not isinstance(padding, str):
        pairs = _explicit_margins(padding, len(axes))
    elif choice("padding", padding.upper(), ("VALID", "SAME", "SAME_LOWER")) == "VALID":
        return unpadded
    else:
        pairs = [_same_margins(x.shape[s.axis], s, padding.upper() != "SAME") for s in unpadded]
    return [s._replace(before=b, after=a) for s, (b, a) in zip(unpadded, pairs, strict=True)]


def margins(paths: Sequence[Slide]) -> Margins:
    return {path.axis: (path.before, path.after) for path in paths}


def windowed(x: Variable, paths: Sequence[Slide], pad_value: float = 0) -> Variable:
    """A view of the padded `x` whose spatial axes count windows, with a new last axis for each."""
    x = padded(x, margins(paths), pad_value)
    for path in paths:
        x = windows(x, axis=path.axis, size=path.size, stride=path.stride, dilation=path.dilation)
    return x


def _explicit_margins(padding: Any, rank: int) -> list[tuple[Dim, Dim]]:
    if isinstance(padding, list | tuple) and len(padding) == 2 * rank:
        sizes = per_axis("padding", padding, 2 * rank, least=0)
        return list(zip(sizes[::2], sizes[1::2], strict=True))
    if isinstance(padding, list | tuple) and len(padding) != rank:
        raise ValueError(
            f"padding must be 'SAME', 'VALID', one integer, {rank} of them, or {2 * rank} for "
            f"before and after each axis in turn; got {list(padding)}"
        )
    return [(size, size) for size in per_axis("padding", padding, rank, least=0)]


def _same_margins(length: Dim, path: Slide, odd_one_first: bool) -> tuple[Dim, Dim]:
    """The padding that gives ceil(length / stride) windows."""
    covered = ceil_divide(length, path.stride) * path.stride
    overhang = path.span - path.stride
    before = (maximum(covered + overhang - length, 0) + odd_one_first) // 2
    # Padding to whole strides, further than any window reads, keeps a run-time size simple.
    return before, covered + max(overhang, 0) - length - before
