"""An op and a pass of your own: find `x * sigmoid(s * x)`, and make it one op.

python examples/custom_pass.py
python -m pytest examples/test_custom_pass.py
"""

import graphdrop as gd
from graphdrop import layers, ops, testing


def _gradient(g, y, x, sharpness):
    gate = layers.sigmoid(x * sharpness)
    return [g * (gate + sharpness * y * (1 - gate))]


@gd.op(grad=_gradient)
def gated(x, *, sharpness=1.0):
    """Swish, or with a sharpness of 1.702 a quick GELU."""
    return x * layers.sigmoid(x * sharpness)


@gd.rule(ops.multiply, preserves_values=True)
def fuse_gates(op):
    for x, gate in (op.inputs, op.inputs[::-1]):
        if gate.producer and gate.producer.definition is ops.sigmoid:
            source, sharpness = gate.producer.inputs[0], 1.0
            scale = source.producer
            if source is not x and scale and scale.type == "scale" and scale.attrs["bias"] == 0:
                source, sharpness = scale.inputs[0], scale.attrs["scale"]
            if source is x:
                return gated(x, sharpness=sharpness)
    return gd.Skip("neither factor is a sigmoid of the other")


def network():
    with gd.program_guard(gd.Program(seed=1)) as program:
        h = layers.fc(gd.data("x", [None, 8]), 16, name="hidden")
        h = h * layers.sigmoid(layers.scale(h, 1.702))
        layers.fc(layers.dropout(h, 0.1), 2, name="logits")
    return program


if __name__ == "__main__":
    before = network()
    after = fuse_gates(before)
    print(testing.diff(before, after))
    print(testing.assert_same_outputs(before, after))
