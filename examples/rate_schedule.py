"""Trains on MNIST digits while the drop rate rises and the learning rate falls.

python examples/rate_schedule.py [--epochs 12]
"""

import argparse

import numpy as np
from digits import load_digits

import graphdrop as gd
from graphdrop import layers, schedules

BATCH = 100


def build(drop_rate, learning_rate):
    with gd.program_guard(gd.Program(seed=1)) as program:
        x, y = gd.data("x", [None, 784]), gd.data("y", [None], "int64")
        h = layers.dropout(layers.fc(x, 512, act="relu"), drop_rate)
        logits = layers.fc(h, 10, name="logits")
        loss = layers.mean(layers.softmax_with_cross_entropy(logits, y), name="loss")
        layers.dropout_mask(h, name="kept")
        gd.optimizer.Adam(learning_rate).minimize(loss)
    return program


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=12)
    epochs = parser.parse_args().epochs
    if epochs < 2:
        parser.error("the rate needs at least 2 epochs to rise")
    images, labels, test_images, test_labels = load_digits()
    batches = len(images) // BATCH

    drop_rate = schedules.Linear("epoch", 0.1, 0.6, epochs - 1)
    learning_rate = schedules.Ramp(schedules.Cosine("iteration", 3e-3, 0, epochs * batches), 20)
    program, exe = build(drop_rate, learning_rate), gd.Executor()

    shuffler = np.random.default_rng(0)
    print("epoch  scheduled  dropped    loss")
    for epoch in range(epochs):
        program.state.epoch = epoch
        for rows in np.array_split(shuffler.permutation(len(images)), batches):
            loss, kept = exe.run(program, {"x": images[rows], "y": labels[rows]}, ["loss", "kept"])
        scheduled = drop_rate.value_at(epoch=epoch)
        print(f"{epoch:5}  {scheduled:9.3f}  {1 - kept.mean():7.3f}  {loss:6.3f}")

    model = gd.optimize_for_inference(program, ["logits"])
    print(f"\nThe last step's rate is folded into the weights:\n{model}\n")
    (logits,) = exe.run(model, {"x": test_images})
    print(f"test error {(logits.argmax(axis=1) != test_labels).mean():.1%}")


if __name__ == "__main__":
    main()
