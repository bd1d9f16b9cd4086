"""Static computation graphs with dropout: build, train, simplify for inference, and run."""

from graphdrop import distributed as distributed
from graphdrop import dl4j as dl4j
from graphdrop import initializer as initializer
from graphdrop import layers as layers
from graphdrop import onnx as onnx
from graphdrop import ops as ops
from graphdrop import optimizer as optimizer
from graphdrop import passes as passes
from graphdrop import schedules as schedules
from graphdrop import testing as testing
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
from graphdrop.runtime.profiling import explain as explain
from graphdrop.runtime.profiling import profile as profile
from graphdrop.storage import load as load
from graphdrop.storage import save as save
from graphdrop.training import DivergedError as DivergedError
from graphdrop.training import History as History
from graphdrop.training import evaluate as evaluate
from graphdrop.training import fit as fit
from graphdrop.transforms.autodiff import gradients as gradients
from graphdrop.uncertainty.monte_carlo import mc_predict as mc_predict

__version__ = "0.1.0"
