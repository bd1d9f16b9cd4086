"""Optimizers. `minimize` adds the backward ops, and one update op per parameter."""

from __future__ import annotations

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

import numpy as np

from graphdrop import ops
from graphdrop.autodiff import differentiate
from graphdrop.errors import ShapeError
from graphdrop.ir.definition import as_variable
from graphdrop.ir.op import Op, Origin, needed_ops
from graphdrop.ir.program import Program
from graphdrop.ir.scope import Building, current_origin, target_program
from graphdrop.ir.types import FLOAT32, FLOAT64, INT64
from graphdrop.ir.variable import Variable
from graphdrop.ops.checks import number
from graphdrop.ops.shaping import reshaped
from graphdrop.ops.updates import decay_rate

__all__ = ["SGD", "Adam", "Momentum", "Optimizer"]

# Declares, for the parameter being updated, a zeroed array of its shape under this name.
Slot = Callable[[str], Variable]


class Optimizer(ABC):
    """The part that all optimizers share. `learning_rate` is a number or a scalar Variable."""

    def __init__(self, learning_rate: float | Variable) -> None:
        is_fixed = not isinstance(learning_rate, Variable)
        if is_fixed and not 0 <= number("learning_rate", learning_rate) < math.inf:
            raise ValueError(f"learning_rate must be finite and not negative, got {learning_rate}")
        self._learning_rate = learning_rate

    def minimize(
        self, loss: Variable, parameter_list: Iterable[Variable | str] | None = None
    ) -> tuple[list[Op], list[tuple[Variable, Variable]]]:
        """Make each run of the program a training step that lowers `loss`.

        Returns the update ops, and each trained parameter with its gradient.
        """
        if not isinstance(loss, Variable):
            raise TypeError(f"the loss must be a Variable, got {loss!r}")
        program, here = target_program([loss]), current_origin().location
        loss = program.var(loss)
        parameters = _trainable(program, loss, parameter_list, here)
        with Building(program), program.transaction():
            pairs = _gradient_pairs(program, loss, parameters, here)
            _warn_of_frozen_masks(program, loss)
            with Building(program, Origin(here, "update", loss.name)), program.recording() as added:
                self._add_updates(program, pairs, here)
        return [op for op in added if op.writes], pairs

    @abstractmethod
    def _update(
        self, param: Variable, grad: Variable, rate: Variable, step: Variable, slot: Slot
    ) -> None:
        """Add the op that updates one parameter. `step` counts from 1."""

    def _add_updates(
        self, program: Program, pairs: list[tuple[Variable, Variable]], here: str
    ) -> None:
        name = program.fresh_name(type(self).__name__.lower() + "_")
        while f"{name}.step" in program.state:
            name = program.fresh_name(type(self).__name__.lower() + "_")
        steps_taken = program.store(f"{name}.step", np.zeros((), INT64), "state", here)
        step = steps_taken + 1
        ops.assign.apply(steps_taken, step)
        rate = reshaped(as_variable(self._learning_rate, FLOAT64), ())
        for param, grad in pairs:

            def slot(suffix: str, param: Variable = param) -> Variable:
                # At least float32: a squared gradient underflows float16 at once.
                zeros = np.zeros(param.shape, np.promote_types(param.dtype, FLOAT32))  # type: ignore[type-var]
                return program.store(f"{name}.{param.name}.{suffix}", zeros, "state", here)

            self._update(param, grad, rate, step, slot)


class SGD(Optimizer):
    """Plain gradient descent."""

    def _update(
        self, param: Variable, grad: Variable, rate: Variable, step: Variable, slot: Slot
    ) -> None:
        ops.sgd.apply(param, grad, rate)


class Momentum(Optimizer):
    """Gradient descent along `velocity = momentum * velocity + gradient`."""

    def __init__(
        self, learning_rate: float | Variable, momentum: float, use_nesterov: bool = False
    ) -> None:
        super().__init__(learning_rate)
        self._attrs = {"momentum": decay_rate("momentum", momentum), "use_nesterov": use_nesterov}

    def _update(
        self, param: Variable, grad: Variable, rate: Variable, step: Variable, slot: Slot
    ) -> None:
        ops.momentum.apply(param, grad, slot("velocity"), rate, name=None, **self._attrs)


class Adam(Optimizer):
    """Kingma and Ba's Adam, with bias correction."""

    def __init__(
        self,
        learning_rate: float | Variable = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
    ) -> None:
        super().__init__(learning_rate)
        if not number("epsilon", epsilon) >= 0:
            raise ValueError(f"epsilon cannot be negative, got {epsilon}")
        betas = {"beta1": decay_rate("beta1", beta1), "beta2": decay_rate("beta2", beta2)}
        self._attrs = {**betas, "epsilon": epsilon}

    def _update(
        self, param: Variable, grad: Variable, rate: Variable, step: Variable, slot: Slot
    ) -> None:
        moments = slot("moment1"), slot("moment2")
        ops.adam.apply(param, grad, *moments, rate, step, name=None, **self._attrs)


def _trainable(
    program: Program, loss: Variable, chosen: Iterable[Variable | str] | None, here: str
) -> list[Variable]:
    if program.is_test:
        raise ValueError(f"a test program cannot train; minimize on the original\n  at {here}")
    if any(size != 1 for size in loss.shape):
        raise ShapeError(f"the loss must be one number, got {loss!r}; take its mean\n  at {here}")
    for op in program.ops:
        if op.role == "update" and op.origin.serves == loss.name:
            raise ValueError(f"this loss is minimized twice: at {op.location}, and at {here}")
    if chosen is None:
        return program.parameters()
    parameters = list(dict.fromkeys(program.fetches(chosen)))
    for variable in parameters:
        if variable.kind != "parameter":
            raise ValueError(f"{variable!r} is not a parameter that can train\n  at {here}")
    return parameters


def _gradient_pairs(
    program: Program, loss: Variable, parameters: list[Variable], here: str
) -> list[tuple[Variable, Variable]]:
    wanted: list[Variable] = []
    with program.keeping_only(wanted):
        found = zip(parameters, differentiate([loss], parameters), strict=True)
        pairs = [(param, grad) for param, grad in found if grad is not None]
        if not pairs:
            raise ValueError(f"no gradient reaches any parameter from {loss!r}\n  at {here}")
        wanted += [grad for _, grad in pairs]
    return pairs


def _warn_of_frozen_masks(program: Program, loss: Variable) -> None:
    for op in needed_ops(program.ops, [loss]):
        if op.is_random and op.attrs.get("seed") is not None:
            warnings.warn(
                f"the {op.type} built at {op.location} has its own seed, so it drops the same "
                "units on every step; for repeatable training use Program(seed=...)",
                stacklevel=3,
            )
