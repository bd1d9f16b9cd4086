"""Fits a noisy curve with a learned rate and noise, and calibrates its 90% intervals.

python examples/uncertainty.py [--out out/uncertainty.png]
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import graphdrop as gd
from graphdrop import layers, schedules

ROWS, BATCH, EPOCHS, SAMPLES = 1000, 100, 200, 50


def curve(x):
    return np.sin(2 * x) + 0.3 * x


def measure(rng, rows):
    """Points whose noise is skewed, and grows from left to right."""
    x = rng.uniform(-3, 3, (rows, 1))
    return x, curve(x) + (rng.exponential(size=x.shape) - 1) * (0.2 + 0.05 * x)


def build():
    with gd.program_guard(gd.Program(seed=1)) as program:
        h, y = gd.data("x", [None, 1]), gd.data("y", [None, 1])
        h = layers.fc(layers.fc(h, 64, act="relu"), 64, act="relu")
        h = layers.concrete_dropout(h)
        layers.learned_rate(h, name="rate")
        mean, noise = layers.fc(h, 1, name="mean"), layers.fc(h, 1, act="softplus", name="noise")
        misfit = layers.mean(layers.gaussian_nll_loss(mean, y, noise))
        loss = misfit + layers.concrete_regularizer(h, ROWS, program.var("mean.w"))
        rate = schedules.Cosine("iteration", 0.01, 0, EPOCHS * ROWS // BATCH)
        gd.optimizer.Adam(rate).minimize(loss)
    return program


def plot(x, y, grid, prediction, low, high):
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes, mean, spread = figure.subplots(), prediction.mean[:, 0], 1.645 * prediction.std[:, 0]
    axes.plot(x, y, ".", color="black", markersize=2, label="training data")
    axes.fill_between(
        grid, low[:, 0], high[:, 0], alpha=0.25, lw=0, label="calibrated 90% interval"
    )
    axes.fill_between(grid, mean - spread, mean + spread, alpha=0.5, lw=0, label="bare spread")
    axes.plot(grid, curve(grid), "--", color="gray", label="true curve")
    axes.set(title="Monte Carlo dropout", xlabel="x", ylabel="y", xlim=(grid[0], grid[-1]))
    axes.legend()
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("out/uncertainty.png"))
    out = parser.parse_args().out

    rng, program, exe = np.random.default_rng(0), build(), gd.Executor()
    training, held_out, (x, y) = measure(rng, ROWS), measure(rng, 1000), measure(rng, 4000)
    history = gd.fit(exe, program, training, epochs=EPOCHS, batch_size=BATCH)
    print(f"learned rate {history['rate'][-1]:.3f}")

    def sample(x):
        return [gd.mc_predict(exe, program, {"x": x}, name, SAMPLES) for name in ("mean", "noise")]

    prediction, noise = sample(held_out[0])
    calibration = gd.uncertainty.Regression(prediction, held_out[1], noise=noise)

    prediction, noise = sample(x)
    low, high = calibration.interval(prediction, coverage=0.9, noise=noise)
    bare = abs(y - prediction.mean) < 1.645 * prediction.std
    print(f"distance from the true curve {abs(prediction.mean - curve(x)).mean():.3f}")
    print(f"the bare spread covers {bare.mean():.1%} of new points")
    print(f"the calibrated intervals cover {((low <= y) & (y <= high)).mean():.1%}")
    left, right = ((high - low)[side].mean() for side in (x < -2, x > 2))
    print(f"their width is {left:.2f} on the left, and {right:.2f} on the right")

    grid = np.linspace(-3, 3, 241)
    prediction, noise = sample(grid[:, None])
    out.parent.mkdir(parents=True, exist_ok=True)
    plot(*training, grid, prediction, *calibration.interval(prediction, noise=noise)).savefig(
        out, dpi=120
    )
    print(f"wrote {out}")


if __name__ == "__main__":
    main()
