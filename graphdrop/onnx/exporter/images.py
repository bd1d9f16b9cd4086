"""The writers of convolution, pooling and resizing. As in `named_ops`, each has a condition."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from graphdrop import ops
from graphdrop.ir.definition import OpDef
from graphdrop.ir.op import Op
from graphdrop.ir.sizes import Dim, Size, is_nonnegative, maximum, symbols_in
from graphdrop.ir.types import FLOAT16, FLOAT32, INT32
from graphdrop.ir.variable import Variable
from graphdrop.onnx.exporter.builder import Builder
from graphdrop.onnx.exporter.named_ops import brief_node, channels_first_node, on_floats
from graphdrop.onnx.exporter.primitives import writes
from graphdrop.ops.convolution import CONVOLUTIONS
from graphdrop.ops.pooling import POOLINGS
from graphdrop.ops.resizing import CROPPING, ResizedAxis, regions, resized_axes
from graphdrop.ops.sliding import Slide, margins, slides, spatial_axes
from graphdrop.ops.transposed_convolution import TRANSPOSED_CONVOLUTIONS, cropped_slides


def _steps(paths: Sequence[Slide]) -> dict[str, Any]:
    window: dict[str, Any] = {
        "kernel_shape": [path.size for path in paths],
        "strides": [path.stride for path in paths],
    }
    if any(path.dilation != 1 for path in paths):
        window["dilations"] = [path.dilation for path in paths]
    return window


def _window(
    x: Variable, data_format: str, size: Any, stride: Any, dilation: Any, padding: Any
) -> dict[str, Any] | None:
    """The attributes that describe a sliding window, if they can."""
    paths = slides(x, spatial_axes(x, data_format, x.ndim - 2), size, stride, dilation, padding)
    window = _steps(paths)
    is_same = "SAME" in str(padding).upper()
    after = [_read_after(x, path) if is_same else path.after for path in paths]
    pads = [path.before for path in paths] + after
    if not any(isinstance(amount, Size) for amount in pads):
        return {**window, "pads": pads}
    if "dilations" in window or any(path.stride > path.size for path in paths):
        return None
    return {**window, "auto_pad": "SAME_UPPER" if padding.upper() == "SAME" else "SAME_LOWER"}


def _read_after(x: Variable, path: Slide) -> Dim:
    """How much of the padding after the input some window covers."""
    padded = path.before + x.shape[path.axis] + path.after
    return maximum(path.after - (padded - path.span) % path.stride, 0)


def _convolution_window(x: Variable, weight: Variable, *bias: Variable, **attrs: Any) -> Any:
    steps = (attrs[key] for key in ("stride", "dilation", "padding"))
    return _window(x, attrs["data_format"], weight.shape[2:], *steps)


def _transposed_window(x: Variable, weight: Variable, *bias: Variable, **attrs: Any) -> Any:
    paths = cropped_slides(x, weight, **attrs)
    if symbols_in(tuple(margins(paths).values())):
        return None
    if not all(is_nonnegative(p.after + p.stride - 1) for p in paths):
        return None  # ONNX Runtime adds less than a stride of zeros.
    window = {
        "pads": [path.before for path in paths] + [maximum(path.after, 0) for path in paths],
        "output_padding": [maximum(-path.after, 0) for path in paths],
    }
    return _steps(paths) | window


def _write_as(kind: str, definitions: Sequence[OpDef], window_of: Callable[..., Any]) -> None:
    def has_window(opset: int, *inputs: Variable, **attrs: Any) -> bool:
        return window_of(*inputs, **attrs) is not None

    @writes(*definitions, when=on_floats(kind, has_window))
    def _(b: Builder, op: Op, *inputs: str) -> str:
        window = window_of(*op.inputs, **op.attrs)
        del window["kernel_shape"]  # The weight's shape says it.
        return channels_first_node(b, op, kind, *inputs, group=op.attrs["groups"], **window)


_write_as("Conv", CONVOLUTIONS, _convolution_window)
_write_as("ConvTranspose", TRANSPOSED_CONVOLUTIONS, _transposed_window)


def _pool_window(x: Variable, **attrs: Any) -> Any:
    steps = (attrs[key] for key in ("pool_size", "pool_stride", "dilation", "pool_padding"))
    window = _window(x, attrs["data_format"], *steps)
    if window and attrs["ceil_mode"] and "SAME" not in str(attrs["pool_padding"]).upper():
        window["ceil_mode"] = 1
    if window and attrs["pool_type"] == "avg":
        window["count_include_pad"] = int(not attrs["exclusive"])
    return window


def _can_pool(opset: int, x: Variable, **attrs: Any) -> bool:
    if attrs["global_pooling"]:
        return True
    window = _pool_window(x, **attrs)
    if window is None or ("dilations" in window and attrs["pool_type"] == "avg" and opset < 19):
        return False
    sizes, pads = window["kernel_shape"], window.get("pads", [])
    if "ceil_mode" in window and opset < 22:  # Then a window could start past the input.
        ends = zip(sizes, window["strides"], pads[len(sizes) :], strict=True)
        if any(after + stride > size for size, stride, after in ends):
            return False
    return all(amount < size for amount, size in zip(pads, sizes * 2, strict=False))


@writes(*POOLINGS, when=on_floats("MaxPool", _can_pool))
def _pool(b: Builder, op: Op, x: str) -> str:
    kind = "MaxPool" if op.attrs["pool_type"] == "max" else "AveragePool"
    if op.attrs["global_pooling"]:
        return channels_first_node(b, op, "Global" + kind, x)
    return channels_first_node(b, op, kind, x, **_pool_window(*op.inputs, **op.attrs))


# By mode and rank, the sets of axes that ONNX Runtime interpolates along.
_INTERPOLATED = {
    "linear": {2: [{0, 1}], 3: [{0, 1, 2}], 4: [{2, 3}, {1, 2}], 5: [{2, 3, 4}]},
    "cubic": {2: [{0, 1}], 4: [{2, 3}]},
}


def _runs_alike(axis: ResizedAxis, region: tuple[float, float], is_scaled: bool) -> bool:
    """ONNX Runtime copies an axis that keeps its size, and scales a size in float32."""
    if axis.new == axis.old:
        return (axis.scale, region) == (1, (0, 1))
    if is_scaled and isinstance(axis.old, int):
        return axis.new == int(FLOAT32.type(axis.old) * FLOAT32.type(axis.scale))
    return axis.new != 0


def _can_resize(opset: int, x: Variable, *, mode: str, coordinates: str, **attrs: Any) -> bool:
    needs_18 = attrs["antialias"] or attrs["aspect_ratio"] != "stretch"
    oldest = 19 if coordinates == "half_pixel_symmetric" else 18 if needs_18 else 13
    if opset < oldest or coordinates == "tf_half_pixel_for_nn":  # That one left at opset 13.
        return False
    if x.dtype not in (FLOAT16, FLOAT32, INT32):
        return False
    resized = resized_axes(x, **attrs)
    changed = {axis.number for axis in resized if axis.scale != 1}
    if coordinates == CROPPING and attrs["antialias"]:  # With channels last, it runs wrongly.
        return False
    spans = zip(resized, regions(attrs["roi"], len(resized), coordinates), strict=True)
    if not all(_runs_alike(axis, region, attrs["sizes"] is None) for axis, region in spans):
        return False
    return mode == "nearest" or any(map(changed.issubset, _INTERPOLATED[mode].get(x.ndim, [])))


@writes(ops.resize, when=_can_resize)
def _resize(b: Builder, op: Op, x: str) -> str:
    attrs, (y,), resized = op.attrs, op.outputs, resized_axes(op.inputs[0], **op.attrs)
    mode, axes = attrs["mode"], [axis.number for axis in resized]
    settings = {"mode": mode, "coordinate_transformation_mode": attrs["coordinates"]}
    if mode == "nearest":
        settings["nearest_mode"] = attrs["rounding"]
    elif mode == "cubic" or attrs["antialias"]:  # Plain linear gives the same either way.
        settings["exclude_outside"] = int(attrs["exclude_outside"])
        settings |= {"antialias": 1} if attrs["antialias"] else {}
    if mode == "cubic":
        settings["cubic_coeff_a"] = float(attrs["cubic_coefficient"])
    if attrs["aspect_ratio"] != "stretch":
        settings |= {"axes": axes, "keep_aspect_ratio_policy": attrs["aspect_ratio"]}
    elif attrs["sizes"] and symbols_in(y.shape) and b.opset >= 18:
        settings["axes"] = axes  # So that no nodes need look up the batch's size.

    def listed(values: Sequence[Any], others: Sequence[Any]) -> list[Any]:
        """A value for each axis that the node names, or else for all."""
        own = dict(zip(axes, values, strict=True))
        return [own.get(axis, others[axis]) for axis in settings.get("axes", range(y.ndim))]

    roi, zeros, ones = "", [0] * y.ndim, [1] * y.ndim
    if attrs["coordinates"] == CROPPING:
        starts, ends = zip(*regions(attrs["roi"], len(axes), CROPPING), strict=True)
        roi = b.constant(listed(starts, zeros) + listed(ends, ones), FLOAT32)
        settings["extrapolation_value"] = float(attrs["extrapolation_value"])
    if attrs["sizes"]:
        return brief_node(
            b, "Resize", x, roi, "", b.shape(listed(attrs["sizes"], y.shape)), **settings
        )
    scales = b.constant(listed([axis.scale for axis in resized], ones), FLOAT32)
    return brief_node(b, "Resize", x, roi, scales, **settings)
