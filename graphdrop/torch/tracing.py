"""From a module to a graph of the operators that have readers, by `torch.export`.

The exported graph is that of training. PyTorch then functionalizes it, and decomposes each
operator that has no reader. Beforehand, we mark what that step would lose.
"""

from __future__ import annotations

import inspect
import io
import random
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch._decomp import get_decompositions
from torch.export import Dim

from graphdrop.torch.aliases import Aliases
from graphdrop.torch.backwards import check_backwards, without_custom_gradients
from graphdrop.torch.borrowing import borrowed
from graphdrop.torch.branches import Branches, check_layer_drop
from graphdrop.torch.example import Example
from graphdrop.torch.operators.table import reader_of
from graphdrop.torch.operators.whole import whole_dropout
from graphdrop.torch.recurrent import Recurrences
from graphdrop.torch.weights import named_tensors

aten = torch.ops.aten
_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
_BY_REFERENCE = """
    addmv bucketize dist grid_sampler_2d ldexp narrow_copy permute_copy tril_indices triu_indices
    unbind_copy view_copy
"""
_TORCH, _OURS = Path(torch.__file__).parent, Path(__file__).parent


class Trace(NamedTuple):
    exported: Any
    # What is to be state, by name, and the keys of its `state_dict`.
    stored: dict[str, Any]
    keys: list[str]
    # The tensor behind each placeholder that is no input, by the placeholder's name.
    tensors: dict[str, Any]
    # The keys that lead to each result.
    outputs: list[tuple[Any, ...]]
    # What the model's own code found true of run-time sizes, with the line that asked.
    guards: list[tuple[Any, str]]
    # Whether an activation is changed behind autograd's back, as by `x.data.clamp_(0, 1)`.
    has_unseen_write: bool


class _Flat(torch.nn.Module):  # type: ignore[misc]
    """`call`, as a module whose weights are those of `module`."""

    def __init__(self, module: Any, call: Callable[..., Any]) -> None:
        super().__init__()
        self.module, self.call = module, call

    def forward(self, *tensors: Any) -> Any:
        return self.call(tensors)


def traced(example: Example) -> Trace:
    paths: list[tuple[Any, ...]] = []
    lost: set[str] = set()

    def call(tensors: tuple[Any, ...]) -> tuple[Any, ...]:
        with aliases, branches, recurrences, without_custom_gradients(lost):
            results = example.call(tensors)
        paths.extend(results)
        return tuple(results.values())

    with borrowed(example.module, is_training=True) as copies:
        flat, branches = _Flat(example.module, call), Branches(example.module)
        aliases, recurrences = Aliases(example.module, copies), Recurrences(example.module)
        # Given a named Dim, export refuses many a model for guards that only choose a kernel.
        shapes = (tuple(dict.fromkeys(x.axes, Dim.AUTO) or None for x in example.inputs),)
        with _explained(example.module), _with_symbolic_len(example.module):
            exported = torch.export.export(
                flat, example.tensors(), dynamic_shapes=shapes if example.inputs else None
            )
            guards = list(_guards(exported))
            for part in exported.graph_module.modules():
                _mark(part)
                if part is not exported.graph_module:  # Or a `no_grad` block would lose its lines.
                    part.forward = torch.fx.Interpreter(part).run
            exported = exported.run_decompositions(_decompositions())
        exported.graph.eliminate_dead_code()
        known = exported.constants | dict(flat.named_parameters(remove_duplicate=False))
        known |= dict(flat.named_buffers(remove_duplicate=False))
        specs = exported.graph_signature.input_specs
        tensors = {spec.arg.name: known[spec.target] for spec in specs if spec.target is not None}
        mutated = exported.graph_signature.buffers_to_mutate.values()
        written = {name.removeprefix("module.") for name in mutated}
        stored = named_tensors(example.module, written)
        trace = Trace(exported, *stored, tensors, paths, guards, aliases.has_unseen_write)
    if branches.has_layer_drop:
        check_layer_drop(example)
    if lost:
        check_backwards(example, lost)
    return trace


def is_the_models(filename: str) -> bool:
    return not any(map(Path(filename).is_relative_to, (_TORCH, _OURS)))


@contextmanager
def _explained(module: Any) -> Iterator[None]:
    """Says in which module and line tracing stopped, and refuses draws that it cannot see."""
    generators = _generator_states()
    try:
        with (
            redirect_stderr(io.StringIO()),  # Export prints the graph so far when it fails.
            # nn.Transformer looks at its mask's values only to find a faster kernel.
            mock.patch("torch.nn.modules.transformer._detect_is_causal_mask", _causal_if_told),
        ):
            yield
    except Exception as error:
        raise ValueError(_complaint(module, error)) from error
    if generators != _generator_states():
        raise ValueError(
            f"cannot read {type(module).__name__}: in training it draws from Python's or NumPy's "
            "generator, and a graph would repeat those draws for good. Switch that part off, as "
            "apply_spec_augment=False does in transformers, or draw with PyTorch"
        )


@contextmanager
def _with_symbolic_len(module: Any) -> Iterator[None]:
    """`len(x)` must give an int, which would fix the batch. So the model's files get another."""
    forwards = (inspect.unwrap(part.forward) for part in module.modules())
    codes = [
        f for f in forwards if hasattr(f, "__code__") and is_the_models(f.__code__.co_filename)
    ]
    with ExitStack() as restoring:
        for names in (forward.__globals__ for forward in codes):
            if "len" not in names:
                names["len"] = lambda x: x.shape[0] if torch.is_tensor(x) and x.ndim else len(x)
                restoring.callback(names.pop, "len")
        yield


def _causal_if_told(mask: Any, is_causal: bool | None = None, size: int | None = None) -> bool:
    return is_causal is True


def _generator_states() -> tuple[Any, ...]:
    _, key, *position = np.random.get_state()
    return random.getstate(), np.asarray(key).tobytes(), position


def _complaint(module: Any, error: Exception) -> str:
    paths = {id(part): path for path, part in module.named_modules()}
    frames = [
        (paths[id(frame.f_locals["self"])], f"{frame.f_code.co_filename}:{line}")
        for frame, line in traceback.walk_tb(error.__traceback__)
        if id(frame.f_locals.get("self")) in paths and frame.f_code.co_name == "forward"
    ]
    if isinstance(error, torch.fx.experimental.symbolic_shapes.GuardOnDataDependentSymNode):
        reason = (
            "what it does next depends on a tensor's values, which a static graph cannot follow"
        )
    else:
        reason = f"{type(error).__name__}: {error}".partition("\n")[0]
    where = f" in {described(*frames[-1])}" if frames else ""
    return f"cannot read {type(module).__name__}: torch.export stopped{where}: {reason}"


def described(path: str, location: str) -> str:
    return f"{repr(path) if path else 'the module itself'} at {location}"


def _guards(exported: Any) -> Iterator[tuple[Any, str]]:
    """PyTorch's own guards choose among kernels, or repeat what our ops require."""
    values = (node.meta.get("val") for node in exported.graph.find_nodes(op="placeholder"))
    for known in {value.fake_mode.shape_env for value in values if hasattr(value, "fake_mode")}:
        for guard in known.guards:
            frame = guard.sloc.framework_loc
            if isinstance(frame, traceback.FrameSummary) and is_the_models(frame.filename):
                yield known.replace(guard.expr), f"{frame.filename}:{frame.lineno}"


def _mark(part: Any) -> None:
    """Keeps each dropout whole, and detaches what was computed under `no_grad`."""
    graph = part.graph

    def after(node: Any, target: Any, *args: Any) -> Any:
        with graph.inserting_after(node):
            new = graph.call_function(target, args)
        new.meta.update(node.meta)
        node.replace_all_uses_with(new, delete_user_cb=lambda user: user is not new)
        return new

    for node in list(graph.nodes):
        name = getattr(node.target, "_opname", "")
        if name.removesuffix("_") in _DROPOUTS:
            x, rate, is_live = node.args
            kind = name.removesuffix("_")
            node.target, node.args = whole_dropout, (x, rate if is_live else 0.0, kind)
            if kind != name:
                after(node, aten.copy_.default, x, node)
        elif node.target is aten.instance_norm.default and node.args[3] is None:
            x, weight, bias, *_, epsilon, _ = node.args
            groups = x.meta["val"].shape[1]
            node.target, node.args = aten.group_norm.default, (x, groups, weight, bias, epsilon)
        elif node.target is torch.ops.higher_order.wrap_with_set_grad_enabled and not node.args[0]:
            for item in [user for user in node.users if torch.is_tensor(user.meta.get("val"))]:
                after(item, aten.detach.default, item)
    part.recompile()


@cache
def _decompositions() -> dict[Any, Any]:
    """Those to Core ATen, and PyTorch's reference implementations of some that it leaves."""
    table = get_decompositions([getattr(aten, name) for name in _BY_REFERENCE.split()])
    table |= torch.export.default_decompositions().materialize()
    return {operator: table[operator] for operator in table if not reader_of(operator)}
