"""Resizing images, under the signatures of Paddle's `fluid.layers`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphdrop import ops
from graphdrop.base.arguments import choice, flag, number
from graphdrop.ir.sizes import Dim
from graphdrop.ir.variable import Variable
from graphdrop.layers.building import layer
from graphdrop.ops.resizing import scaled_size
from graphdrop.ops.sliding import spatial_axes

# The mode of `resize`, and the number of spatial axes.
_METHODS = {
    "LINEAR": ("linear", 1),
    "BILINEAR": ("linear", 2),
    "TRILINEAR": ("linear", 3),
    "NEAREST": ("nearest", 2),
    "BICUBIC": ("cubic", 2),
}
# Paddle's names for the layouts of one spatial axis, and its default for any number.
_FORMATS = {(1, "NCW"): "NCL", (1, "NWC"): "NLC", (1, "NCHW"): "NCL", (3, "NCHW"): "NCDHW"}


def image_resize(
    input: Variable,
    out_shape: Sequence[Dim] | None = None,
    scale: float | None = None,
    name: str | None = None,
    resample: str = "BILINEAR",
    actual_shape: None = None,
    align_corners: bool = True,
    align_mode: int = 1,
    data_format: str = "NCHW",
) -> Variable:
    """Images resized to `out_shape` or, without one, by `scale`.

    `resample` is "NEAREST", "LINEAR", "BILINEAR", "TRILINEAR" or "BICUBIC". With `align_corners`,
    the first and last pixels stay as they are. Otherwise a linear method reads pixel i at
    `i * old / new`, or with `align_mode=0` at `(i + 0.5) * old / new - 0.5`, as PyTorch does.
    """
    with layer("image_resize", input):
        if actual_shape is not None or isinstance(out_shape, Variable):
            raise TypeError("a size cannot be a Variable's value; give out_shape=other.shape[2:]")
        if align_mode not in (0, 1):
            raise ValueError(f"align_mode must be 0 or 1, got {align_mode!r}")
        mode, rank = _METHODS[choice("resample", str(resample).upper(), list(_METHODS))]
        axes = spatial_axes(input, _FORMATS.get((rank, data_format), data_format), rank)
        settings: dict[str, Any] = {"axes": axes, "mode": mode, "coordinates": "asymmetric"}
        if flag("align_corners", align_corners):
            settings["coordinates"] = "align_corners"
        elif mode == "cubic" or (mode == "linear" and align_mode == 0):
            settings["coordinates"] = "pytorch_half_pixel"
        if mode == "nearest":
            settings["rounding"] = "round_prefer_ceil" if align_corners else "floor"
        if out_shape is None:
            if scale is None:
                raise ValueError("give out_shape or scale")
            if number("scale", scale).is_integer():
                return ops.resize(input, scales=scale, name=name, **settings)
            # Paddle samples by the ratio of the sizes once they are rounded, and not by the scale.
            out_shape = [scaled_size(input.shape[axis], scale) for axis in axes]
        return ops.resize(input, sizes=out_shape, name=name, **settings)


def resize_bilinear(
    input: Variable,
    out_shape: Sequence[Dim] | None = None,
    scale: float | None = None,
    name: str | None = None,
    actual_shape: None = None,
    align_corners: bool = True,
    align_mode: int = 1,
    data_format: str = "NCHW",
) -> Variable:
    """`image_resize` by bilinear interpolation."""
    alignment = align_corners, align_mode
    return image_resize(
        input, out_shape, scale, name, "BILINEAR", actual_shape, *alignment, data_format
    )


def resize_nearest(
    input: Variable,
    out_shape: Sequence[Dim] | None = None,
    scale: float | None = None,
    name: str | None = None,
    actual_shape: None = None,
    align_corners: bool = True,
    data_format: str = "NCHW",
) -> Variable:
    """`image_resize` by the nearest pixel."""
    return image_resize(
        input, out_shape, scale, name, "NEAREST", actual_shape, align_corners, 1, data_format
    )
