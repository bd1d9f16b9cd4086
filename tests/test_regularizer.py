import numpy as np
import pytest

import graphdrop as gd
from graphdrop import layers
from graphdrop.regularizer import L1Decay, L2Decay


def weight(name, **settings):
    attr = gd.ParamAttr(initializer=gd.initializer.Constant(-2.0), **settings)
    return layers.create_parameter([1], name=name, attr=attr)


def test_a_weights_own_penalty_replaces_the_optimizers_after_clipping(exe, program):
    total = weight("plain") + weight("own", regularizer=L1Decay(0.5))
    total += weight("none", regularizer=L2Decay(0)) + weight("slow", learning_rate=0.5)
    gd.optimizer.SGD(0.1, regularization=L2Decay(3), grad_clip=1.0).minimize(total)
    exe.run(program)
    steps = [-2 - program.state[name][0] for name in ("plain", "own", "none", "slow")]
    np.testing.assert_allclose(steps, [-0.55, 0, 0.05, -0.275], atol=1e-6)


def test_a_layer_that_fails_leaves_no_settings_behind(program):
    x = gd.data("x", [1, 1])
    with pytest.raises(ValueError, match="no activation"):
        layers.fc(x, 1, param_attr=gd.ParamAttr(learning_rate=0), act="none", name="fc")
    layers.fc(x, 1, name="fc")
    assert program.metadata == {}
