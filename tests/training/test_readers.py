import numpy as np
import pytest
from support import assert_same_state

import graphdrop as gd
from graphdrop import layers

IMAGES = np.random.default_rng(0).normal(size=(10, 1, 2, 3))
LABELS = np.arange(10) % 3
SAMPLES = [(image.ravel(), int(label)) for image, label in zip(IMAGES, LABELS, strict=True)]
CUTS = [slice(start, start + 4) for start in (0, 4, 8)]
READERS = {
    "lists of samples": lambda: (SAMPLES[cut] for cut in CUTS),
    "lists of lists": lambda: ([[list(x), [y]] for x, y in SAMPLES[cut]] for cut in CUTS),
    "lone samples": lambda: iter(SAMPLES),
    "lone lists": lambda: map(list, SAMPLES),
    "tuples of arrays": lambda: ((IMAGES[cut], LABELS[cut]) for cut in CUTS),
    "dicts": lambda: ({"x": IMAGES[cut], "y": LABELS[cut]} for cut in CUTS),
}


def trained(data):
    with gd.program_guard(gd.Program(seed=1)) as program:
        x, y = gd.data("x", [None, 1, 2, 3]), gd.data("y", [None, 1], "int64")
        loss = layers.mean(layers.softmax_with_cross_entropy(layers.fc(x, 3), y))
        gd.optimizer.SGD(0.1).minimize(loss)
    options = {"epochs": 2, "batch_size": 4, "shuffle": False, "validation": data}
    return program, gd.fit(gd.Executor(jit=False), program, data, **options)


@pytest.mark.parametrize("reader", READERS.values(), ids=READERS)
def test_a_reader_trains_as_its_arrays_do(reader):
    (program, history), (expected, expected_history) = trained(reader), trained((IMAGES, LABELS))
    assert_same_state(program.state.snapshot(), expected.state.snapshot())
    assert dict(history) == dict(expected_history)


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([([1.0] * 6, 0), ([1.0] * 5, 1)], "differ in length within a batch; pad them"),
        ([([1.0] * 5, 0)], r"shape \[5\] are not rows of Variable\('x'"),
        ([([1.0] * 6, 0, 0)], r"\['x', 'y'\], in that order; got 3 values"),
    ],
)
def test_samples_that_do_not_fit_are_refused(samples, message):
    with pytest.raises(ValueError, match=message):
        trained(lambda: [samples])
