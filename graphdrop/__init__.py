"""Static computation graphs with dropout: build or open, train, sample, strip, and run."""

import importlib as _importlib
import sys as _sys
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from graphdrop import distributed as distributed
from graphdrop import dl4j as dl4j
from graphdrop import initializer as initializer
from graphdrop import layers as layers
from graphdrop import nets as nets
from graphdrop import onnx as onnx
from graphdrop import ops as ops
from graphdrop import optimizer as optimizer
from graphdrop import passes as passes
from graphdrop import regularizer as regularizer
from graphdrop import schedules as schedules
from graphdrop import testing as testing
from graphdrop import torch as torch
from graphdrop import uncertainty as uncertainty
from graphdrop.base import fluid_names as _fluid
from graphdrop.base.errors import DTypeError as DTypeError
from graphdrop.base.errors import FormatError as FormatError
from graphdrop.base.errors import ShapeError as ShapeError
from graphdrop.ir.definition import op as op
from graphdrop.ir.op import Op as Op
from graphdrop.ir.parsing import parse as parse
from graphdrop.ir.program import Program as Program
from graphdrop.ir.scope import default_main_program as default_main_program
from graphdrop.ir.scope import program_guard as program_guard
from graphdrop.ir.scope import reset_default_program as reset_default_program
from graphdrop.ir.variable import Variable as Variable
from graphdrop.ir.verify import VerifyError as VerifyError
from graphdrop.ir.verify import verify as verify
from graphdrop.layers.declarations import constant as constant
from graphdrop.layers.declarations import data as data
from graphdrop.layers.declarations import parameter as parameter
from graphdrop.layers.weights import ParamAttr as ParamAttr
from graphdrop.passes import optimize_for_inference as optimize_for_inference
from graphdrop.rewrite import Skip as Skip
from graphdrop.rewrite import rule as rule
from graphdrop.rewrite.pipeline import Pipeline as Pipeline
from graphdrop.runtime.executor import Executor as Executor
from graphdrop.runtime.non_finite import find_non_finite as find_non_finite
from graphdrop.runtime.profiling import explain as explain
from graphdrop.runtime.profiling import profile as profile
from graphdrop.storage import load as load
from graphdrop.storage import save as save
from graphdrop.training import DivergedError as DivergedError
from graphdrop.training import History as History
from graphdrop.training import evaluate as evaluate
from graphdrop.training import fit as fit
from graphdrop.training import predict as predict
from graphdrop.transforms.autodiff import gradients as gradients
from graphdrop.uncertainty.monte_carlo import mc_predict as mc_predict

__version__ = "0.1.0"

if _TYPE_CHECKING:
    from graphdrop import sklearn as sklearn
else:

    def __getattr__(name: str) -> _Any:
        if name == "sklearn":  # Its classes derive from those of an extra, which is slow to import.
            return _importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


_ABSENT: dict[_Any, dict[str, str]] = {
    _sys.modules[__name__]: _fluid.TOP_LEVEL,
    layers: _fluid.LAYERS,
    nets: _fluid.NETS,
    initializer: _fluid.INITIALIZERS,
    optimizer: _fluid.OPTIMIZERS,
    optimizer.Optimizer: _fluid.OPTIMIZER,
    Program: _fluid.PROGRAM,
    Variable: _fluid.VARIABLE,
    Executor: _fluid.EXECUTOR,
}
for _owner, _advice in _ABSENT.items():
    _fluid.explain_absences(_owner, _advice)
