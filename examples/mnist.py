"""Train a dropout network on MNIST, optimize it for inference, export it, and check the copies."""

import numpy as np
import onnxruntime
from digits import digits_parser, load_digits

import graphdrop as gd
from graphdrop import layers

BATCH = 100


def build(seed):
    with gd.program_guard(gd.Program(seed=seed)) as program:
        x = gd.data("x", [None, 784], "float32")
        y = gd.data("y", [None], "int64")
        h = layers.dropout(x, 0.2)
        h = layers.dropout(layers.fc(h, 1024, act="relu", name="hidden1"), 0.5)
        h = layers.dropout(layers.fc(h, 1024, act="relu", name="hidden2"), 0.5)
        logits = layers.fc(h, 10, name="logits")
        loss = layers.mean(layers.softmax_with_cross_entropy(logits, y), name="loss")
        layers.accuracy(logits, y, name="accuracy")
        gd.optimizer.Adam(learning_rate=1e-3).minimize(loss)
    return program


def main():
    parser = digits_parser(__doc__, epochs=25)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)

    train_x, train_y, test_x, test_y = load_digits(options.data)
    executor, program = gd.Executor(options.device), build(options.seed)
    gd.fit(executor, program, (train_x, train_y), epochs=options.epochs, batch_size=BATCH)

    test = program.clone(for_test=True)
    feed = {"x": test_x, "y": test_y}
    expected, loss, accuracy = executor.run(test, feed, ["logits", "loss", "accuracy"])
    model = gd.optimize_for_inference(program, ["logits"])
    print(f"\nBefore the passes:\n{test}\n\nAfter them:\n{model}\n")
    print(f"test error {1 - accuracy:.2%}, test loss {loss:.4f}, on {len(test_y)} digits")

    saved, exported = options.out / "mnist.safetensors", options.out / "mnist.onnx"
    gd.save(model, saved)
    gd.onnx.save(model, exported)
    copies = {
        f"{saved}, reloaded": executor.run(gd.load(saved), {"x": test_x}),
        f"{exported} in ONNX Runtime": onnxruntime.InferenceSession(exported).run(
            None, {"x": test_x}
        ),
    }
    for name, (logits,) in copies.items():
        np.testing.assert_allclose(logits, expected, atol=1e-5 * np.abs(expected).max())
        print(f"{name} agrees with the test clone to {np.abs(logits - expected).max():.1e}")


if __name__ == "__main__":
    main()
