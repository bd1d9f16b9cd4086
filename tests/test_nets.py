import pytest

import graphdrop as gd
from graphdrop import nets


def test_a_group_drops_only_after_a_batch_norm(program):
    x = gd.data("x", [None, 1, 8, 8])
    nets.img_conv_group(x, [2, 2, 2], 2, 1, 3, "relu", None, [True, True, False], [0.3, 0, 0.5])
    assert " ".join(op.type for op in program.ops) == (
        "conv2d batch_norm relu dropout conv2d batch_norm relu conv2d relu pool2d"
    )


def test_a_net_that_fails_adds_nothing(program):
    x = gd.data("x", [None, 1, 8, 8])
    with pytest.raises(ValueError, match=r"a setting for each of \[2, 2\], got \[1\]"):
        nets.img_conv_group(x, [2, 2], 2, conv_padding=[1])
    with pytest.raises(ValueError, match="pool_type"):
        nets.simple_img_conv_pool(x, 2, 3, 2, 2, pool_type="median")
    assert (program.ops, list(program.state)) == ([], [])
