"""Compare no dropout, dropout, dropout with max-norm and Gaussian dropout, over several seeds.

It follows "Dropout: A Simple Way to Prevent Neural Networks from Overfitting" (Srivastava et al.,
2014) in miniature: the paper trained larger networks for far longer, on all 60,000 digits.
"""

import numpy as np
from digits import digits_parser, load_digits
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from tqdm import tqdm

import graphdrop as gd
from graphdrop import layers

# Each method's noise, as a layer of (x, rate), and its limit on a unit's incoming weights.
METHODS = {
    "none": (lambda x, rate: x, None),
    "dropout": (layers.dropout, None),
    "dropout, max-norm": (layers.dropout, 2.0),
    "Gaussian, max-norm": (layers.gaussian_dropout, 2.0),
}


def build(noise, max_norm, width, epochs, seed):
    with gd.program_guard(gd.Program(seed=seed)) as program:
        x = gd.data("x", [None, 784])
        y = gd.data("y", [None], "int64")
        h = noise(x, 0.2)
        for _ in range(2):
            h = noise(layers.fc(h, width, act="relu"), 0.5)
        logits = layers.fc(h, 10)
        loss = layers.mean(layers.softmax_with_cross_entropy(logits, y), name="loss")
        layers.accuracy(logits, y, name="accuracy")
        gd.optimizer.Momentum(
            gd.schedules.Cosine("epoch", 0.1, 0.0, epochs),
            gd.schedules.Linear("epoch", 0.5, 0.95, max(epochs // 4, 1)),
            max_norm=max_norm,
        ).minimize(loss)
    return program


def plot(curves, title, path):
    """Each method's mean over the seeds, in a band from the best seed to the worst."""
    figure = Figure(figsize=(10, 4), layout="constrained")
    errors, losses = figure.subplots(1, 2)
    for method, runs in curves.items():
        for panel, values in zip((errors, losses), runs.swapaxes(0, 1), strict=True):
            epochs = np.arange(values.shape[1]) + 1
            panel.plot(epochs, values.mean(axis=0), label=method)
            panel.fill_between(epochs, values.min(axis=0), values.max(axis=0), alpha=0.2)
    # The first epochs' values would flatten the differences that matter.
    finals = np.concatenate([runs[..., -1] for runs in curves.values()])
    for panel, name, last in zip((errors, losses), ("error", "loss"), finals.T, strict=True):
        panel.set(xlabel="epoch", ylabel=f"test {name}", ylim=(0.8 * last.min(), 2 * last.max()))
    errors.yaxis.set_major_formatter(PercentFormatter(1, decimals=1))
    errors.legend()
    figure.suptitle(title)
    figure.savefig(path)


def main():
    parser = digits_parser(__doc__, epochs=40)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--width", type=int, default=512, help="of the two hidden layers")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    train_x, train_y, test_x, test_y = load_digits(options.data)
    executor, curves = gd.Executor(options.device), {}

    def curve(method, seed):
        """The test error and loss after each epoch. Nothing is chosen by them."""
        program = build(*METHODS[method], options.width, options.epochs, seed)
        history = gd.fit(
            executor,
            program,
            (train_x, train_y),
            epochs=options.epochs,
            batch_size=100,
            validation=(test_x, test_y),
            progress=False,
        )
        return 1 - np.array(history["val_accuracy"]), history["val_loss"]

    title = f"{len(train_y):,} training digits, {len(test_y):,} test digits, {options.seeds} seeds"
    print(f"{title} (the paper trained on all 60,000)\n")
    print("| Method | Test error | Lowest to highest | Test loss |\n|---|---|---|---|")
    for method in METHODS:
        seeds = tqdm(range(options.seeds), method, leave=False, disable=None)
        curves[method] = np.array([curve(method, seed) for seed in seeds])
        error, loss = curves[method][..., -1].T
        spread = f"{error.min():.1%} to {error.max():.1%}"
        print(f"| {method} | {error.mean():.2%} | {spread} | {loss.mean():.3f} |")
    plot(curves, title, options.out / "dropout_paper.png")
    print(f"\nthe curves are in {options.out / 'dropout_paper.png'}")


if __name__ == "__main__":
    main()
