"""A reader for each ATen operator that is not left to PyTorch's decompositions."""

from graphdrop.torch.operators import arithmetic as arithmetic
from graphdrop.torch.operators import images as images
from graphdrop.torch.operators import indexing as indexing
from graphdrop.torch.operators import networks as networks
from graphdrop.torch.operators import reductions as reductions
from graphdrop.torch.operators import shapes as shapes
