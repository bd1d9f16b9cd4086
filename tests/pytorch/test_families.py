"""Whole models, loaded from an example of one row and used at other sizes."""

import pytest
from comparing import assert_goes_back, assert_same_function, assert_same_masks, assert_same_spread
from families import FAMILIES, MORE_FAMILIES, built

import graphdrop as gd

SLOW = [pytest.param(family, marks=pytest.mark.slow) for family in MORE_FAMILIES]


@pytest.mark.parametrize("family", FAMILIES + SLOW, ids=lambda family: family.__name__)
def test_a_family_computes_samples_and_goes_back_as_in_pytorch(family):
    module, inputs = built(family)
    program = gd.torch.load(module, (), inputs(1))
    program.seed = 0
    assert [x.name for x in program.inputs] == list(inputs(1))
    assert_same_function(program.clone(for_test=True), module, inputs(3))
    assert_same_masks(program, module, inputs(3))
    assert_same_spread(program, module, inputs(1))
    assert_goes_back(program, module)
