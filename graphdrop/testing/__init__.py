"""Assertions about graphs and what they compute. They raise AssertionError, so any runner works."""

from graphdrop.inspection.diffing import diff as diff
from graphdrop.testing.gradients import assert_gradients as assert_gradients
from graphdrop.testing.graphs import assert_graph as assert_graph
from graphdrop.testing.graphs import op_counts as op_counts
from graphdrop.testing.made_up import made_up_feeds as made_up_feeds
from graphdrop.testing.outputs import assert_same_outputs as assert_same_outputs
from graphdrop.testing.passes import assert_pass as assert_pass
