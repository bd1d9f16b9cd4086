import pytest
from custom_pass import fuse_gates, gated, network

import graphdrop as gd
from graphdrop import testing

INPUTS = "input %x: f32[n,4]\ninput %z: f32[n,4]\n"


def test_the_gate_becomes_one_op():
    before = network()
    after = fuse_gates(before)
    testing.assert_graph(
        after,
        """
        %hidden = fc(%x, %hidden.w, %hidden.b)
        %0 = gated(%hidden, sharpness=1.702)
        %1 = dropout(%0, dropout_prob=0.1)
        %logits = fc(%1, %logits.w, %logits.b)
        """,
    )
    testing.assert_same_outputs(before, after)


def test_the_factors_may_come_in_either_order():
    before = gd.parse(INPUTS + "%0 = sigmoid(%x)\n%y = multiply(%0, %x)")
    testing.assert_pass(fuse_gates, before, "%y = gated(%x)")


@pytest.mark.parametrize(
    "gate",
    ["%0 = sigmoid(%z)", "%0 = tanh(%x)", "%1 = scale(%x, bias=1.0)\n%0 = sigmoid(%1)"],
)
def test_other_products_are_left_alone(gate):
    before = gd.parse(f"{INPUTS}{gate}\n%y = multiply(%x, %0)")
    testing.assert_pass(fuse_gates, before, changes=False)


def test_the_gradient_is_right():
    with gd.program_guard(gd.Program()) as program:
        gated(gd.data("x", [None, 4]), sharpness=1.702)
    testing.assert_gradients(program)


def test_the_op_compiles():
    testing.assert_same_outputs(network(), fuse_gates(network()), executor=gd.Executor(jit=True))
