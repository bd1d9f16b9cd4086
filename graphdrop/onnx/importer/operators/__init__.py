"""How each ONNX operator is read, a file per family. They follow opset 18 and later."""

from graphdrop.onnx.importer.operators import arithmetic as arithmetic
from graphdrop.onnx.importer.operators import creation as creation
from graphdrop.onnx.importer.operators import indexing as indexing
from graphdrop.onnx.importer.operators import linear as linear
from graphdrop.onnx.importer.operators import loops as loops
from graphdrop.onnx.importer.operators import normalization as normalization
from graphdrop.onnx.importer.operators import random as random
from graphdrop.onnx.importer.operators import recurrent as recurrent
from graphdrop.onnx.importer.operators import reductions as reductions
from graphdrop.onnx.importer.operators import resizing as resizing
from graphdrop.onnx.importer.operators import shapes as shapes
from graphdrop.onnx.importer.operators import windows as windows
from graphdrop.onnx.importer.operators.node import READERS as READERS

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
