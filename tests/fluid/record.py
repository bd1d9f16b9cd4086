"""Writes `recorded.json`. Run it in Python 3.7, with paddlepaddle 1.8.5 installed."""

import inspect
import json
from pathlib import Path

import numpy as np
from calls import CALLS, FEED, INITIALIZERS, OPTIMIZERS, digest, regression, wave
from paddle import fluid

PLACE = fluid.CPUPlace()


def signature(function):
    """Each parameter's name, with its default if it has one."""
    parameters = inspect.signature(function).parameters.values()
    return [
        [p.name, *[p.default if is_plain(p.default) else None][: p.default is not p.empty]]
        for p in parameters
    ]


def is_plain(value):
    return isinstance(value, (int, float, str, list, tuple))


def evaluated(build, steps=0):
    """The results of `build` in test mode or, after some steps, the weights."""
    main, startup, executor = fluid.Program(), fluid.Program(), fluid.Executor(PLACE)
    with fluid.program_guard(main, startup), fluid.unique_name.guard():
        inputs = {
            name: fluid.layers.data(name, array.shape, False, array.dtype)
            for name, array in FEED.items()
        }
        results = build({**vars(fluid), **inputs})
    weights = [weight for weight in main.all_parameters() if weight.trainable]
    with fluid.scope_guard(fluid.Scope()):
        executor.run(startup)
        tensors = [fluid.global_scope().find_var(w.name).get_tensor() for w in weights]
        for number, tensor in enumerate(tensors if steps is not None else ()):
            tensor.set(wave(*tensor.shape(), phase=number + 1), PLACE)
        for _ in range(steps or 0):
            executor.run(main, FEED)
        if steps != 0:
            return [digest(np.array(tensor)) for tensor in tensors]
        return [digest(y) for y in executor.run(main.clone(for_test=True), FEED, results)]


def trained(optimizer):
    return evaluated(
        lambda names: eval(optimizer, names).minimize(regression(fluid, names["x"], names["y"])), 5
    )


def initialized(call):
    return evaluated(
        lambda names: fluid.layers.create_parameter(
            [3, 3], "float32", default_initializer=eval(call, names)
        ),
        None,
    )


facts = {}
for module in ("layers", "nets", "initializer", "optimizer", "regularizer"):
    for name in getattr(fluid, module).__all__:
        facts[f"{module}.{name}"] = signature(getattr(getattr(fluid, module), name))
facts.update({name: signature(getattr(fluid, name)) for name in ("ParamAttr", "data")})
facts.update({call: evaluated(lambda names, call=call: eval(call, names)) for call in CALLS})
facts.update({call: trained(call) for call in OPTIMIZERS})
facts.update({call: initialized(call) for call in INITIALIZERS})
facts["__all__"] = sorted(name for name in set(fluid.__all__) if hasattr(fluid, name))
lines = (
    f"{json.dumps(key)}: {json.dumps(value, separators=(',', ':'))}" for key, value in facts.items()
)
Path(__file__).with_name("recorded.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
