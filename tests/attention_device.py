"""A device that takes attention and its gradient whole, in NumPy on the plan's buffers."""

import ctypes

import numpy as np

from graphdrop import ops
from graphdrop.base.memory import HOST
from graphdrop.compiler.steps import Opaque
from graphdrop.devices.cpu.device import Cpu, CpuPlan
from graphdrop.devices.cpu.target import host_target
from graphdrop.ir.sizes import substitute
from graphdrop.ops.attention import Given


def by_rows(inputs, outputs, given, scale, causal, zeroed, offset, stream, **attrs):
    """Attention or its gradient, one query at a time."""
    more = Given.of(given, inputs[len(inputs) - len(given) :])
    *g, q, k, v = inputs[: len(inputs) - len(given)]
    shape = (*outputs[0].shape[:-1], k.shape[-2])
    q, k, v = (np.broadcast_to(x, shape[:-2] + x.shape[-2:]) for x in (q, k, v))
    bias, mask, fill = (
        np.broadcast_to(default if x is None else x, shape)
        for x, default in zip(more, (0, True, -np.inf), strict=False)
    )
    for out in outputs:
        out[...] = 0
    for number, row in enumerate(np.ndindex(shape[:-1])):
        head, keys = row[:-1], shape[-1]
        scores = np.where(mask[row], k[head] @ q[row].astype(float) * scale + bias[row], fill[row])
        scores[row[-1] + 1 if causal else keys :] = -np.inf
        w = np.exp(scores - scores.max())
        w /= w.sum()
        if {"none": False, "empty": (scores == -np.inf).all(), "nan": np.isnan(w).any()}[zeroed]:
            w[:] = 0
        factor = 1
        if more.rate is not None and attrs["is_test"]:
            factor = 1 - more.rate
        elif more.rate is not None:
            place = {"shape": (keys,), "stream": stream, "offset": offset + number * keys}
            factor = ops.keep_mask.reference(np, more.rate, more.key, more.position, **place)
            factor = factor / (
                1 - more.rate * (attrs["dropout_implementation"] == "upscale_in_train")
            )
        if not g:
            outputs[0][row] = (w * factor) @ v[head]
        elif g[0][row].any() or not attrs["discards"]:
            dw = v[head] @ g[0][row] * factor
            ds = w * (dw - w @ dw) * mask[row] * scale
            outputs[0][row] = ds @ k[head]
            outputs[1][head] += np.outer(ds, q[row])
            outputs[2][head] += np.outer(w * factor, g[0][row])


class RowsPlan(CpuPlan):
    def _pauses(self, sizes):
        return []

    def _prepare(self, steps, sizes, addresses):
        def array(view):
            dtype = view.buffer.dtype
            memory = ctypes.c_char * sizes[view.buffer.nbytes]
            memory = memory.from_address(addresses[self.places[view.buffer]])
            strides = [stride * dtype.itemsize for stride in sizes.of(view.strides)]
            start = sizes[view.offset] * dtype.itemsize
            return np.ndarray(sizes.of(view.shape), dtype, memory, start, strides)

        def whole(step):
            def launch():
                attrs = {key: substitute(x, sizes.symbols) for key, x in step.attrs.items()}
                with np.errstate(invalid="ignore"):
                    by_rows([*map(array, step.inputs)], [*map(array, step.outputs)], **attrs)
                return True

            return launch

        parts, ordinary = [], super()._prepare
        for step in steps:
            is_whole = isinstance(step, Opaque)
            parts.append(whole(step) if is_whole else ordinary([step], sizes, addresses))
        finish = ordinary([], sizes, addresses)
        return lambda *then: all(part() for part in parts) and finish(*then)


class Rows:
    memory, takes_whole = HOST, (ops.attention, ops.attention_gradient)

    def compile(self, lowered):
        return RowsPlan(lowered, Cpu(host_target(), 1))
