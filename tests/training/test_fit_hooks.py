"""A share of the data for validation, and the callback."""

import numpy as np
import pytest
from support import batch, classifier

import graphdrop as gd
from graphdrop import layers

EXE = gd.Executor(jit=False)
# A sum of these tells which rows are in it.
BITS = 2.0 ** np.arange(20)


def averaging(seed=1):
    with gd.program_guard(gd.Program(seed=seed)) as program:
        mean = layers.mean(gd.data("x", [None], "float64"), name="mean")
        gd.optimizer.SGD(0.0).minimize(mean * gd.parameter("w", np.float64(1)))
    return program


def rows_seen(program, **options):
    """In each epoch, the sums of the training rows and of the held-out ones."""
    options = {"epochs": 2, "batch_size": 4, "validation": 0.25, "metrics": "mean"} | options
    history = gd.fit(EXE, program, BITS, **options)
    pairs = zip(history["mean"], history["val_mean"], strict=True)
    return [(round(training * 15), round(held_out * 5)) for training, held_out in pairs]


def test_a_share_is_the_same_rows_in_every_epoch_and_never_trains():
    (training, held_out), second = rows_seen(averaging())
    assert second == (training, held_out)
    assert (training & held_out, training | held_out, held_out.bit_count()) == (0, 2**20 - 1, 5)
    assert rows_seen(averaging(seed=2))[0][1] != held_out != 2**20 - 2**15
    assert rows_seen(averaging(), shuffle=False)[0] == (2**15 - 1, 2**20 - 2**15)


def test_a_resumed_run_holds_out_the_same_rows(tmp_path):
    first, _ = rows_seen(averaging(), checkpoint=tmp_path / "run")
    resumed = rows_seen(averaging(seed=2), checkpoint=tmp_path / "run", resume=True, epochs=3)
    assert resumed == [first] * 3


def test_a_share_that_cannot_be_held_out_is_refused(program):
    for share in (0, 1, 0.001, 0.999, -0.5, 20, float("nan"), True):
        with pytest.raises(ValueError, match="leaves some of the 20 rows on each side"):
            gd.fit(EXE, averaging(), BITS, validation=share)
    with pytest.raises(ValueError, match="only of whole arrays"):
        gd.fit(EXE, averaging(), [BITS], validation=0.5)
    error = gd.data("x", [None])[1:] - gd.parameter("w", 0.0)
    gd.optimizer.SGD(0.1).minimize(layers.mean(error))
    with pytest.raises(gd.ShapeError, match="cannot be shuffled or cut"):
        gd.fit(EXE, program, BITS, validation=0.5, shuffle=False)


def test_the_callback_sees_each_saved_epoch_and_only_true_stops(tmp_path):
    program, seen = classifier(gd.optimizer.SGD(0.1)), []

    def callback(epoch, means):
        seen.append((epoch, means["val_loss"], gd.load(tmp_path / "run").state.epoch))
        return [17, np.False_, np.True_][epoch]

    options = {"validation": 0.25, "checkpoint": tmp_path / "run", "callback": callback}
    history = gd.fit(EXE, program, batch(), epochs=9, **options)
    assert seen == list(zip([0, 1, 2], history["val_loss"], [1, 2, 3], strict=True))
    with pytest.raises(TypeError, match="callback must be a function"):
        gd.fit(EXE, program, batch(), callback=[callback])
