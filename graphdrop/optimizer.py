"""Optimizers. `minimize` adds the backward ops, and one update op per parameter."""

from __future__ import annotations

import inspect
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias, TypedDict, Unpack

import numpy as np

from graphdrop import ops
from graphdrop.base.arguments import BELOW_ONE, FINITE, flag, in_range, positive
from graphdrop.base.errors import ShapeError, unknown_name
from graphdrop.base.fluid_names import NO_STARTUP
from graphdrop.base.garbage import collection_paused
from graphdrop.ir.formula import leaves
from graphdrop.ir.op import Op, Origin, needed_ops
from graphdrop.ir.program import Program
from graphdrop.ir.scope import Building, current_origin, target_program
from graphdrop.ir.types import FLOAT16, FLOAT32, FLOAT64, INT64, Array
from graphdrop.ir.variable import Variable
from graphdrop.layers.weights import state_prefix, tuning
from graphdrop.ops.primitives.casting import widened
from graphdrop.ops.promotion import as_variable
from graphdrop.ops.rates import Rate, checked_rate
from graphdrop.ops.shards import SHARD, has_shard
from graphdrop.ops.updates import shrinkage
from graphdrop.regularizer import Penalty, checked_penalty
from graphdrop.schedules import Schedule
from graphdrop.transforms.autodiff import differentiate
from graphdrop.transforms.unit_axes import unit_axis

__all__ = ["SGD", "Adagrad", "Adam", "AdamW", "Momentum", "Optimizer", "RMSProp"]

UPDATES = (ops.sgd, ops.momentum, ops.adam, ops.adagrad, ops.rmsprop)

Parameters: TypeAlias = Iterable[Variable | str] | None


class Options(TypedDict, total=False):
    """What every optimizer takes by keyword. `Optimizer` says what they mean."""

    parameter_list: Parameters
    regularization: Penalty | None
    weight_decay: float | None
    apply_decay_param_fun: Callable[[str], bool] | None
    grad_clip: float | None
    max_norm: float | Mapping[str, float] | None
    name: str | None


class _Operands(NamedTuple):
    """What one parameter's update op is built from."""

    param: Variable
    grad: Variable
    rate: Variable
    number: Variable  # Counted from 1.
    weight_decay: float
    # Declares an array of the parameter's shape under this name, of zeros unless given a value.
    slot: Callable[..., Variable]
    # The last inputs and attributes of every update op: the master copy, and the max-norm.
    master: list[Variable]
    constraint: dict[str, Any]

    @property
    def penalized(self) -> Variable:
        """The gradient, with that of the penalty `weight_decay * param**2 / 2`."""
        return _with_penalty(self.grad, self.param, Penalty(l2=self.weight_decay))


def _with_penalty(grad: Variable, param: Variable, penalty: Penalty) -> Variable:
    grad = grad + penalty.l1 * ops.sign(widened(param)) if penalty.l1 else grad
    return grad + penalty.l2 * widened(param) if penalty.l2 else grad


class Optimizer(ABC):
    """The part that all optimizers share. `learning_rate` is a number, schedule or fed scalar.

    A step first scales all gradients down to the joint norm `grad_clip`. To each is then added the
    gradient of `regularization`, and `weight_decay` times the parameter if `apply_decay_param_fun`
    accepts its name. After the update, each unit's incoming weights are scaled down to the norm
    `max_norm`, which is one number for all weights of two or more dimensions, or one for each that
    it names. `parameter_list` is the default of `minimize`'s, and `name` the prefix of the state.
    """

    _DEFAULT_DECAY = 0.0
    _attrs: dict[str, Any]  # Of its update op.

    def __init__(
        self,
        learning_rate: Rate,
        *,
        parameter_list: Parameters = None,
        regularization: Penalty | None = None,
        weight_decay: float | None = None,
        apply_decay_param_fun: Callable[[str], bool] | None = None,
        grad_clip: float | None = None,
        max_norm: float | Mapping[str, float] | None = None,
        name: str | None = None,
    ) -> None:
        if not isinstance(learning_rate, Variable | Schedule):
            in_range("learning_rate", learning_rate, FINITE)
        if apply_decay_param_fun is not None and not callable(apply_decay_param_fun):
            raise TypeError(
                f"apply_decay_param_fun must be a function of a name, got {apply_decay_param_fun!r}"
            )
        for limit in max_norm.values() if isinstance(max_norm, Mapping) else [max_norm]:
            if limit is not None:
                positive("max_norm", limit)
        self._learning_rate, self._name = learning_rate, name
        self._parameters, self._attrs = parameter_list, {}
        self._penalty = Penalty()
        if regularization is not None:
            self._penalty = checked_penalty("regularization", regularization)
        decay = self._DEFAULT_DECAY if weight_decay is None else weight_decay
        self._weight_decay = in_range("weight_decay", decay, FINITE)
        self._decays = apply_decay_param_fun or (lambda name: True)
        self._grad_clip = None if grad_clip is None else positive("grad_clip", grad_clip)
        self._max_norm = max_norm

    def __repr__(self) -> str:
        options: dict[str, Any] = {
            "regularization": any(self._penalty) and self._penalty,
            "weight_decay": self._weight_decay,
            "grad_clip": self._grad_clip,
            "max_norm": self._max_norm,
        }
        settings = {"learning_rate": self._learning_rate, **self._attrs}
        settings |= {key: value for key, value in options.items() if value}
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in settings.items())})"

    def minimize(
        self,
        loss: Variable,
        parameter_list: Parameters = None,
        *,
        no_grad_set: Parameters = None,
        startup_program: None = None,
    ) -> tuple[list[Op], list[tuple[Variable, Variable]]]:
        """Make each run of the program a training step that lowers `loss`.

        It trains `parameter_list`, by default all, less those in `no_grad_set`. Returns the update
        ops, and each trained parameter with its gradient.
        """
        if not isinstance(loss, Variable):
            raise TypeError(f"the loss must be a Variable, got {loss!r}")
        if startup_program is not None or isinstance(parameter_list, Program):
            raise TypeError(f"minimize takes no startup program: {NO_STARTUP}")
        program, here = target_program([loss]), current_origin().location
        loss = program.var(loss)
        chosen = self._parameters if parameter_list is None else parameter_list
        parameters = _trainable(program, loss, chosen, here)
        for frozen in program.fetches(() if no_grad_set is None else no_grad_set):
            if not frozen.is_stored:
                raise ValueError(
                    f"no_grad_set takes parameters; for {frozen!r}, use layers.stop_gradient"
                )
            parameters = [param for param in parameters if param is not frozen]
        with Building(program), program.transaction(), collection_paused():
            pairs = _gradient_pairs(program, loss, parameters, here)
            _warn_of_frozen_masks(program, loss)
            with Building(program, Origin(here, "update", loss.name)), program.recording() as added:
                self._add_updates(program, pairs, here)
        return [op for op in added if op.writes], pairs

    @abstractmethod
    def _update(self, step: _Operands) -> None:
        """Add the op that updates one parameter."""

    def _add_updates(
        self, program: Program, pairs: list[tuple[Variable, Variable]], here: str
    ) -> None:
        constraints = self._constraints(program, [param for param, _ in pairs])
        name = state_prefix(type(self).__name__.lower(), self._name)
        steps_taken = program.store(f"{name}.step", np.zeros((), INT64), "state", here)
        number = steps_taken + 1
        ops.assign.apply(steps_taken, number)
        rate, gradients = self._rate(), self._clipped([grad for _, grad in pairs])
        for (param, _), grad in zip(pairs, gradients, strict=True):

            def slot(suffix: str, start: Array = 0, param: Variable = param) -> Variable:
                # At least float32: a squared gradient underflows float16 at once.
                start = np.asarray(start, np.promote_types(param.dtype, FLOAT32))
                value = np.broadcast_to(start, param.shape)  # type: ignore[arg-type]
                return program.store(f"{name}.{param.name}.{suffix}", value, "state", here)

            master = [slot("master", program.state[param.name])] if param.dtype == FLOAT16 else []
            decay = self._weight_decay if self._decays(param.name) else 0.0
            constraint = constraints.get(param.name, {})
            factor, penalty = tuning(program, param.name)
            grad = _with_penalty(grad, param, penalty or self._penalty)
            own_rate = rate if factor == 1 else rate * factor
            self._update(_Operands(param, grad, own_rate, number, decay, slot, master, constraint))

    def _rate(self) -> Variable:
        given = self._learning_rate
        fed, typed = (given, None) if isinstance(given, Variable) else (None, given)
        return as_variable(checked_rate(fed, typed, "learning_rate", FINITE), FLOAT64)

    def _clipped(self, gradients: list[Variable]) -> list[Variable]:
        if self._grad_clip is None:
            return gradients
        # In float32, the squares of the very gradients that need clipping may overflow.
        first, *others = (ops.reduce_sum(ops.square(grad.astype(FLOAT64))) for grad in gradients)
        factor = shrinkage(ops.sqrt(sum(others, first)), self._grad_clip)
        return [grad * factor.astype(grad.dtype) for grad in map(widened, gradients)]

    def _constraints(
        self, program: Program, parameters: list[Variable]
    ) -> dict[str, dict[str, Any]]:
        """The max-norm attributes of each constrained weight's update op."""
        weights = {param.name: param for param in parameters if param.ndim >= 2}
        limits = self._max_norm
        if not isinstance(limits, Mapping):
            limits = {} if limits is None else dict.fromkeys(weights, limits)
        for name in limits.keys() - weights.keys():
            raise unknown_name("trained weight of two or more dimensions", name, weights)
        return {
            name: {"max_norm": limit, "unit_axis": unit_axis(program, weights[name])}
            for name, limit in limits.items()
        }


class SGD(Optimizer):
    """Plain gradient descent."""

    def _update(self, step: _Operands) -> None:
        ops.sgd.apply(step.param, step.penalized, step.rate, *step.master, **step.constraint)


class Momentum(Optimizer):
    """Gradient descent along `velocity = momentum * velocity + gradient`, or Nesterov's form."""

    def __init__(
        self,
        learning_rate: Rate,
        momentum: float | Schedule,
        use_nesterov: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(learning_rate, **options)
        if not isinstance(momentum, Schedule):
            in_range("momentum", momentum, BELOW_ONE)
        self._attrs = {"momentum": momentum, "use_nesterov": flag("use_nesterov", use_nesterov)}

    def _update(self, step: _Operands) -> None:
        inputs = step.param, step.penalized, step.slot("velocity"), step.rate, *step.master
        ops.momentum.apply(*inputs, name=None, **self._attrs | step.constraint)


class Adam(Optimizer):
    """Kingma and Ba's Adam, with bias correction.

    In `lazy_mode`, the rows of an `embedding(is_sparse=True)` that get no gradient do not move.
    """

    def __init__(
        self,
        learning_rate: Rate = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        *,
        lazy_mode: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(learning_rate, **options)
        self._is_lazy = flag("lazy_mode", lazy_mode)
        self._attrs = {
            "beta1": in_range("beta1", beta1, BELOW_ONE),
            "beta2": in_range("beta2", beta2, BELOW_ONE),
            "epsilon": in_range("epsilon", epsilon, FINITE),
        }

    def _update(self, step: _Operands) -> None:
        self._add_adam(step, step.penalized, weight_decay=0.0)

    def _add_adam(self, step: _Operands, grad: Variable, weight_decay: float) -> None:
        moments = step.slot("moment1"), step.slot("moment2")
        inputs = step.param, grad, *moments, step.rate, step.number, *step.master
        attrs = self._attrs | step.constraint
        attrs["lazy_mode"] = self._is_lazy and _is_sparse_table(step.param)
        ops.adam.apply(*inputs, name=None, weight_decay=weight_decay, **attrs)


class AdamW(Adam):
    """Adam whose `weight_decay`, 0.01 unless given, shrinks the weights apart from the gradient."""

    _DEFAULT_DECAY = 0.01

    def _update(self, step: _Operands) -> None:
        self._add_adam(step, step.grad, step.weight_decay)


class Adagrad(Optimizer):
    """Duchi's Adagrad: each step is divided by the root of all squared gradients so far."""

    def __init__(
        self,
        learning_rate: Rate,
        epsilon: float = 1e-6,
        *,
        initial_accumulator_value: float = 0.0,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(learning_rate, **options)
        self._attrs = {"epsilon": in_range("epsilon", epsilon, FINITE)}
        self._start = in_range("initial_accumulator_value", initial_accumulator_value, FINITE)

    def _update(self, step: _Operands) -> None:
        inputs = step.param, step.penalized, step.slot("moment2", self._start), step.rate
        ops.adagrad.apply(*inputs, *step.master, name=None, **self._attrs | step.constraint)


class RMSProp(Optimizer):
    """Each step is divided by the root of a running mean square, or if `centered` a variance."""

    def __init__(
        self,
        learning_rate: Rate,
        rho: float = 0.95,
        epsilon: float = 1e-6,
        momentum: float = 0.0,
        centered: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(learning_rate, **options)
        self._attrs = {
            "rho": in_range("rho", rho, BELOW_ONE),
            "epsilon": in_range("epsilon", epsilon, FINITE),
            "momentum": in_range("momentum", momentum, BELOW_ONE),
            "centered": flag("centered", centered),
        }

    def _update(self, step: _Operands) -> None:
        # The op leaves alone a slot that its settings have no use for, so any array stands in.
        square = step.slot("moment2")
        velocity = step.slot("velocity") if self._attrs["momentum"] else square
        mean = step.slot("moment1") if self._attrs["centered"] else square
        inputs = step.param, step.penalized, velocity, mean, square, step.rate, *step.master
        ops.rmsprop.apply(*inputs, name=None, **self._attrs | step.constraint)


# Paddle's longer names.
SGDOptimizer, MomentumOptimizer, AdamOptimizer = SGD, Momentum, Adam
AdagradOptimizer, RMSPropOptimizer = Adagrad, RMSProp


def _is_sparse_table(param: Variable) -> bool:
    lookups = (op for op in param.program.ops if op.definition is ops.embedding)
    return any(op.inputs[0] is param and op.attrs["is_sparse"] for op in lookups)


def losses(program: Program) -> list[Variable]:
    """What the program's optimizers minimize."""
    names = dict.fromkeys(op.origin.serves for op in program.ops if op.role == "update")
    return [program.var(name) for name in names if name and name in program.variables]


def inputs_by_role(update: Op) -> dict[str, Variable]:
    """The inputs of one of `UPDATES`, under the names that its formula gives them."""
    roles = inspect.signature(update.definition.function).parameters
    return dict(zip(roles, update.inputs, strict=False))


def _trainable(program: Program, loss: Variable, chosen: Parameters, here: str) -> list[Variable]:
    if program.is_test:
        raise ValueError(f"a test program cannot train; minimize on the original\n  at {here}")
    if has_shard(tuple(x.shape for x in program.inputs)):
        raise ValueError(
            f"a program with the size {SHARD!r} is one rank's part of a job; call minimize before "
            f"data_parallel\n  at {here}"
        )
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
    for op in leaves(needed_ops(program.ops, [loss])):
        if op.is_random and op.attrs.get("seed") is not None:
            warnings.warn(
                f"the {op.type} built at {op.location} has its own seed, so it drops the same "
                "units on every step; for repeatable training use Program(seed=...)",
                stacklevel=3,
            )
