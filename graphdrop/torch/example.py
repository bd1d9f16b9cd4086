"""The example call, with its tensors in a flat list, and the module as a function of that list."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from graphdrop.base.errors import unknown_name
from graphdrop.torch.tensors import private_copy

Path = tuple[Any, ...]


class Input(NamedTuple):
    # The argument's name, and the keys that lead to the tensor inside it.
    path: Path
    tensor: Any
    # The axes that may be run-time sizes, each with its `torch.export.Dim`.
    axes: dict[int, Any]

    @property
    def name(self) -> str:
        return "_".join(map(str, self.path))

    def grown(self) -> Input:
        """With two rows for one, since `torch.export` takes a size of 1 to be fixed."""
        sizes = [2 if a in self.axes and n == 1 else n for a, n in enumerate(self.tensor.shape)]
        return self._replace(tensor=self.tensor.expand(sizes))

    def fixed(self, axes: Iterable[int]) -> Input:
        return self._replace(axes={a: self.axes[a] for a in self.axes.keys() - set(axes)})

    def must_vary(self, axis: int) -> bool:
        auto = torch.export.Dim.AUTO
        return getattr(self.axes.get(axis, auto), "type", None) is not auto.type

    @property
    def single_axes(self) -> list[int]:
        return [axis for axis in self.axes if self.tensor.shape[axis] == 1]


@dataclasses.dataclass(frozen=True)
class Example:
    module: Any
    # By name, with those of `*args` numbered. The first `positional` were given without one.
    arguments: dict[str, Any]
    positional: int
    inputs: list[Input]
    # The user chose the run-time sizes, so they are not ours to give up.
    is_explicit: bool

    @classmethod
    def of(cls, module: Any, args: Any, kwargs: Any, dynamic_shapes: Any) -> Example:
        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"expected a torch.nn.Module, got {type(module).__name__}")
        if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
            raise TypeError("TorchScript cannot be traced; load the module that it was made from")
        args = (args,) if isinstance(args, torch.Tensor | np.ndarray) else args
        if not isinstance(args, tuple | list):
            raise TypeError(
                f"args must be a tuple of example arguments, got {type(args).__name__}; "
                "give keyword arguments as load(module, (), kwargs)"
            )
        kwargs = dict(kwargs or {})
        arguments = dict(zip(_names(module, args, kwargs), args, strict=True)) | kwargs
        shapes = _by_argument(dynamic_shapes, arguments)
        inputs = [
            Input(path, private_copy(torch.as_tensor(leaf)), _marked_axes(shapes, path, leaf))
            for path, leaf in tensors_in(arguments)
        ]
        return cls(module, arguments, len(args), inputs, dynamic_shapes is not None)

    def with_inputs(self, inputs: Iterable[Input]) -> Example:
        return dataclasses.replace(self, inputs=list(inputs))

    def tensors(self) -> tuple[Any, ...]:
        """Copies, since `forward` may write to its arguments."""
        return tuple(private_copy(each.tensor) for each in self.inputs)

    def call(self, tensors: Sequence[Any]) -> dict[Path, Any]:
        """The module's results for these tensors, in order."""
        items = list(_with_tensors(self.arguments, iter(tensors)).items())
        args, kwargs = items[: self.positional], dict(items[self.positional :])
        return dict(tensors_in(self.module(*(value for _, value in args), **kwargs)))


def tensors_in(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Other objects, such as a cache of keys and values, are passed over."""
    if isinstance(value, torch.Tensor | np.ndarray):
        yield path, value
    for key, item in _items(value):
        yield from tensors_in(item, (*path, key))


def _items(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, tuple | list):
        return zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    return ()


def _with_tensors(value: Any, tensors: Iterator[Any]) -> Any:
    """`value` with the next of `tensors` in place of each of its own."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return next(tensors)
    if not any(tensors_in(value)):
        return value
    items = {key: _with_tensors(item, tensors) for key, item in _items(value)}
    if dataclasses.is_dataclass(value) or hasattr(value, "_fields"):
        return type(value)(**items)
    return type(value)(items if isinstance(value, Mapping) else items.values())


def _names(module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[str]:
    signature = inspect.signature(module.forward)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise TypeError(
            f"the example does not fit {type(module).__name__}.forward: {error}"
        ) from None
    names = []
    for name, parameter in signature.parameters.items():
        is_variadic = parameter.kind is parameter.VAR_POSITIONAL
        names += [f"{name}_{i}" for i in range(len(args))] if is_variadic else [name]
    return names[: len(args)]


def _by_argument(dynamic_shapes: Any, arguments: Mapping[str, Any]) -> Any:
    if dynamic_shapes is None or isinstance(dynamic_shapes, torch.export.ShapesCollection):
        return dynamic_shapes
    if isinstance(dynamic_shapes, Mapping):
        for name in dynamic_shapes.keys() - arguments.keys():
            raise unknown_name("argument", name, arguments)
        return dynamic_shapes
    if not isinstance(dynamic_shapes, tuple | list) or len(dynamic_shapes) != len(arguments):
        raise ValueError(
            f"dynamic_shapes must be a dict, or have an entry for each of {list(arguments)}; "
            f"got {dynamic_shapes!r}"
        )
    return dict(zip(arguments, dynamic_shapes, strict=True))


def _marked_axes(shapes: Any, path: Path, tensor: Any) -> dict[int, Any]:
    if shapes is None:
        return {0: torch.export.Dim.AUTO} if tensor.ndim else {}
    if isinstance(shapes, torch.export.ShapesCollection):
        shapes, path = shapes[tensor], ()
    for key in path:
        shapes = dict(_items(shapes)).get(key)
    marked = {}
    for axis, dim in _items(shapes):
        if not (isinstance(axis, int) and -tensor.ndim <= axis < tensor.ndim):
            raise ValueError(f"dynamic_shapes names the axis {axis!r} of {list(tensor.shape)}")
        if not (dim is None or isinstance(dim, int) or dim == torch.export.Dim.STATIC):
            marked[axis % tensor.ndim] = dim
    return marked
