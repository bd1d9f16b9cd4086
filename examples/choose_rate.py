"""Vary the drop rate on the inputs, the hidden units and the logits, one place at a time."""

import numpy as np
from digits import digits_parser, load_digits

import graphdrop as gd
from graphdrop import layers

PLACES = ("inputs", "hidden", "logits")
RATES = (0.2, 0.5, 0.8, 0.95)


def build(rates, seed):
    def drop(x, place):
        return layers.dropout(x, rates.get(place, 0), dropout_implementation="upscale_in_train")

    with gd.program_guard(gd.Program(seed=seed)) as program:
        x, y = gd.data("x", [None, 784]), gd.data("y", [None], "int64")
        h = drop(x, "inputs")
        for _ in range(2):
            h = drop(layers.fc(h, 256, act="relu"), "hidden")
        logits = drop(layers.fc(h, 10), "logits")
        loss = layers.mean(layers.softmax_with_cross_entropy(logits, y), name="loss")
        layers.accuracy(logits, y, name="accuracy")
        gd.optimizer.Adam().minimize(loss)
    return program


def main():
    parser = digits_parser(__doc__, epochs=20)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    train_x, train_y, test_x, test_y = load_digits(options.data)
    executor = gd.Executor(options.device)

    def scores(rates, seed):
        program = build(rates, seed)
        gd.fit(executor, program, (train_x, train_y), epochs=options.epochs, batch_size=100)
        means = gd.evaluate(executor, program, (test_x, test_y), batch_size=100)
        return 1 - means["accuracy"], means["loss"]

    def cell(rates):
        error, loss = np.mean([scores(rates, seed) for seed in range(options.seeds)], axis=0)
        return f"{error:.1%} ({loss:.2f})"

    print(f"Test error (and loss). With no dropout: {cell({})}")
    print("| p |", " | ".join(PLACES), "|")
    for rate in RATES:
        print(f"| {rate} |", " | ".join(cell({place: rate}) for place in PLACES), "|")


if __name__ == "__main__":
    main()
