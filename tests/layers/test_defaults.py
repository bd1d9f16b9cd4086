"""A layer spells out its op's defaults for readers and type checkers, so the two must agree."""

import inspect

from graphdrop import layers
from graphdrop.ir.registry import REGISTRY


def repeated_defaults():
    for name in sorted(REGISTRY.keys() & vars(layers).keys()):
        if inspect.isfunction(layer := getattr(layers, name)):
            for key, parameter in inspect.signature(layer).parameters.items():
                own = REGISTRY[name].defaults.get(key, parameter.empty)
                if own is not parameter.empty and parameter.default is not parameter.empty:
                    yield f"{name}.{key}", parameter.default, own


def test_layers_have_the_defaults_of_their_ops():
    differing = {name for name, given, own in repeated_defaults() if given != own}
    # These are Paddle's, which the layer translates.
    assert differing == {"batch_norm.is_test", "conv2d.groups", "conv2d_transpose.groups"} | {
        f"cumsum.{key}" for key in ("axis", "exclusive", "reverse")
    } | {"gather.axis", "log_softmax.axis", "selu.scale", "selu.alpha"}
