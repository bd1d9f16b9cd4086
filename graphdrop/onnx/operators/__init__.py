"""How each ONNX operator is read, a file per family. They follow opset 18 and later."""

from graphdrop.onnx.operators import arithmetic as arithmetic
from graphdrop.onnx.operators import creation as creation
from graphdrop.onnx.operators import indexing as indexing
from graphdrop.onnx.operators import linear as linear
from graphdrop.onnx.operators import normalization as normalization
from graphdrop.onnx.operators import random as random
from graphdrop.onnx.operators import reductions as reductions
from graphdrop.onnx.operators import resizing as resizing
from graphdrop.onnx.operators import shapes as shapes
from graphdrop.onnx.operators import windows as windows
from graphdrop.onnx.operators.node import READERS as READERS

# The standard defines these by other operators, and they are read through that definition.
EXPANDED = (
    "Attention",
    "CenterCropPad",
    "GeGLU",
    "MeanVarianceNormalization",
    "NegativeLogLikelihoodLoss",
    "RotaryEmbedding",
    "Shrink",
    "SoftmaxCrossEntropyLoss",
    "SwiGLU",
)
# Old operators, which the version converter replaces.
RENAMED = ("Scatter", "Upsample")
