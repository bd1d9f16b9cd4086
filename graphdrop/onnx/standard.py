"""What the importer and the exporter both know of ONNX."""

from __future__ import annotations

from typing import NamedTuple

from graphdrop import ops
from graphdrop.ir.definition import OpDef
from graphdrop.ir.primitive import primitives

MAX_FILE_BYTES = 2**31 - 1  # What protobuf can hold.

# The operators that are exactly one op. One with a reader of its own is read by that.
SAME_OP: dict[str, OpDef] = {
    **{each.onnx: each for each in primitives() if each.onnx},
    "Ceil": ops.ceil,
    "Elu": ops.elu,
    "Erf": ops.erf,
    "Expm1": ops.expm1,
    "Greater": ops.greater_than,
    "GreaterOrEqual": ops.greater_equal,
    "HardSigmoid": ops.hard_sigmoid,
    "HardSwish": ops.hard_swish,
    "IsNaN": ops.isnan,
    "LeakyRelu": ops.leaky_relu,
    "Log1p": ops.log1p,
    "LogSoftmax": ops.log_softmax,
    "Mish": ops.mish,
    "PRelu": ops.prelu,
    "Relu": ops.relu,
    "Selu": ops.selu,
    "Sigmoid": ops.sigmoid,
    "Sign": ops.sign,
    "Softmax": ops.softmax,
    "Softplus": ops.softplus,
    "Softsign": ops.softsign,
    "Swish": ops.swish,
    "Xor": ops.logical_xor,
}
# For those with attributes, by ONNX's name for each: the op's name for it, and ONNX's default.
ATTRIBUTES: dict[str, dict[str, tuple[str, float]]] = {
    "Elu": {"alpha": ("alpha", 1.0)},
    "HardSigmoid": {"alpha": ("slope", 0.2), "beta": ("offset", 0.5)},
    "LeakyRelu": {"alpha": ("alpha", 0.01)},
    "LogSoftmax": {"axis": ("axis", -1)},
    "Selu": {"alpha": ("alpha", 1.6732632), "gamma": ("scale", 1.050701)},
    "Softmax": {"axis": ("axis", -1)},
    "Swish": {"alpha": ("beta", 1.0)},
}


class Cell(NamedTuple):
    definition: OpDef
    # Where ONNX has each of the op's gates.
    gates: tuple[int, ...]
    activations: tuple[str, ...]


CELLS = {
    "LSTM": Cell(ops.lstm, (0, 2, 3, 1), ("sigmoid", "tanh", "tanh")),
    "GRU": Cell(ops.gru, (1, 0, 2), ("sigmoid", "tanh")),
    "RNN": Cell(ops.simple_rnn, (0,), ("tanh",)),
}


def varint(number: int) -> bytes:
    """A number as protobuf writes it."""
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)
