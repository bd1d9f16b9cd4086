"""Resize, and the Upsample that the version converter turns into it."""

from __future__ import annotations

from typing import Any

from graphdrop import ops
from graphdrop.ir.variable import Variable
from graphdrop.onnx.importer.operators.node import Node, reads
from graphdrop.ops.checks import axes_of
from graphdrop.ops.resizing import CROPPING, ratio_of

# In place of a `nearest_mode`: opset 10 rounds down along an axis that grows, and otherwise up.
ROUNDING_OF_OPSET_10 = "opset_10"


@reads("Resize")
def _resize(
    node: Node,
    x: Variable,
    roi: Variable | None = None,
    scales: Variable | None = None,
    sizes: Variable | None = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Variable:
    chosen, coordinates = axes_of(axes, x.ndim), coordinate_transformation_mode
    if (mode, coordinates, nearest_mode) == ("nearest", "tf_half_pixel_for_nn", "floor"):
        coordinates, nearest_mode = "half_pixel", "round_prefer_ceil"  # As later opsets say it.
    settings: dict[str, Any] = {"mode": mode, "coordinates": coordinates}
    if mode != "nearest":
        settings |= {"antialias": bool(antialias), "exclude_outside": bool(exclude_outside)}
        settings["cubic_coefficient"] = cubic_coeff_a
    if coordinates == CROPPING:
        settings |= {"roi": node.optional(roi) or None, "extrapolation_value": extrapolation_value}
    targets: list[Any]
    if sizes is not None and sizes.shape != (0,):
        key, targets, unchanged = "sizes", node.sizes(sizes), [x.shape[a] for a in chosen]
        settings["aspect_ratio"] = keep_aspect_ratio_policy
    else:
        targets = [float(ratio_of(scale)) for scale in node.optional(scales) or []]
        key, unchanged = "scales", [1] * len(chosen)
    if len(targets) != len(chosen):
        raise ValueError(f"expected {len(chosen)} sizes or scales, got {targets}")
    acts_on_all = coordinates in (CROPPING, "tf_half_pixel_for_nn")
    acts_on_all |= keep_aspect_ratio_policy != "stretch"
    by_rounding: dict[str, dict[int, Any]] = {}
    for axis, target, same in zip(chosen, targets, unchanged, strict=True):
        if target != same or acts_on_all:
            rounding = nearest_mode if mode == "nearest" else ops.resize.defaults["rounding"]
            if rounding == ROUNDING_OF_OPSET_10:
                rounding = "ceil" if isinstance(target, float) and target < 1 else "floor"
            by_rounding.setdefault(rounding, {})[axis] = target
    for rounding, part in by_rounding.items():
        settings |= {"axes": list(part), key: list(part.values()), "rounding": rounding}
        x = ops.resize(x, **settings)
    return x
