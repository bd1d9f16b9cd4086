"""A reader for each ATen operator that is not left to PyTorch's decompositions."""
