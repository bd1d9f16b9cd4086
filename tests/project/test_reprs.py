import numpy as np

import graphdrop as gd
from graphdrop import layers


def test_executors_and_optimizers_show_how_they_were_made():
    assert repr(gd.Executor(threads=1)) == "Executor('cpu', jit=True, threads=1)"
    assert repr(gd.optimizer.SGD(0.1)) == "SGD(learning_rate=0.1)"
    assert repr(gd.optimizer.Momentum(0.1, 0.9, max_norm=3)) == (
        "Momentum(learning_rate=0.1, momentum=0.9, use_nesterov=False, max_norm=3)"
    )


def test_a_prediction_shows_its_shape_and_spread(program):
    y = layers.dropout(gd.data("x", [None, 2]), 0.0)
    prediction = gd.mc_predict(gd.Executor(jit=False), program, {"x": [[1, 2]]}, y, 500)
    assert repr(prediction) == "<Prediction: 500 samples of f32[1,2], mean 1 to 2, std 0 to 0>"


def test_a_history_shows_its_first_and_last_means(program):
    errors = (gd.parameter("w", [1.0]) - gd.data("x", [None])) ** 2
    gd.optimizer.SGD(0.25).minimize(layers.mean(errors, name="loss"))
    history = gd.fit(gd.Executor(jit=False), program, np.zeros(2), epochs=3)
    assert repr(history) == "<History: 3 epochs, loss 1 to 0.0625>"
