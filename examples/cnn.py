"""Train a CNN with batch norm and dropout on the digits, stop early, and fold it for inference."""

from collections import Counter

import numpy as np
from digits import digits_parser, load_digits

import graphdrop as gd
from graphdrop import layers


def build(seed):
    with gd.program_guard(gd.Program(seed=seed)) as program:
        x = gd.data("x", [None, 784])
        y = gd.data("y", [None], "int64")
        h = layers.reshape(x, [-1, 1, 28, 28])
        for filters in (16, 32):
            h = layers.batch_norm(layers.conv2d(h, filters, 3, bias_attr=False), act="relu")
            h = layers.pool2d(h, 2, "max", pool_stride=2)
        h = layers.fc(layers.dropout(h, 0.25), 128, act="relu")
        logits = layers.fc(layers.dropout(h, 0.5), 10, name="logits")
        loss = layers.mean(layers.softmax_with_cross_entropy(logits, y), name="loss")
        layers.accuracy(logits, y, name="accuracy")
        gd.optimizer.AdamW(gd.schedules.Exponential("epoch", 3e-3, 0.9)).minimize(loss)
    return program


def op_counts(program):
    counts = Counter(op.type for op in program.ops)
    return ", ".join(f"{counts[type]} {type}" for type in ("batch_norm", "dropout", "scale"))


def main():
    parser = digits_parser(__doc__, epochs=30)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)

    images, labels, test_x, test_y = load_digits(options.data)
    held_out = np.arange(len(labels)) % 8 == 0  # Early stopping must not see the test digits.
    executor, program = gd.Executor(options.device), build(options.seed)
    history = gd.fit(
        executor,
        program,
        (images[~held_out], labels[~held_out]),
        epochs=options.epochs,
        batch_size=64,
        validation=(images[held_out], labels[held_out]),
        patience=5,
    )
    history.plot(options.out / "cnn.png")
    print(f"ran {len(history.epochs)} epochs and kept the weights of epoch {history.best_epoch}")

    test, model = program.clone(for_test=True), gd.optimize_for_inference(program, ["accuracy"])
    for name, version in {"test clone": test, "optimized": model}.items():
        scores = gd.evaluate(executor, version, (test_x, test_y), ["accuracy"], batch_size=250)
        print(f"{name}: test error {1 - scores['accuracy']:.2%}, with {op_counts(version)} ops")
    print(f"the curves are in {options.out / 'cnn.png'}")


if __name__ == "__main__":
    main()
