"""Gives each primitive's result a view, and lists the nodes and steps that fill the buffers."""

from graphdrop.compiler.layout import folds, loops, movement, standalone  # noqa: F401 (their rules)
from graphdrop.compiler.layout.builder import Layout
from graphdrop.compiler.layout.indexed import add_row_write
from graphdrop.compiler.layout.products import turned_gradients

__all__ = ["Layout", "add_row_write", "turned_gradients"]
