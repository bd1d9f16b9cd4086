"""Fits a curve, and plots how unsure Monte Carlo dropout is of it near the data and far away.

python examples/uncertainty.py [--out out/uncertainty.png]
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import graphdrop as gd
from graphdrop import layers, schedules

STEPS, SAMPLES, NOISE = 2000, 500, 0.05


def curve(x):
    return np.sin(2 * x) + 0.3 * x


def build():
    with gd.program_guard(gd.Program(seed=1)) as program:
        h, y = gd.data("x", [None, 1]), gd.data("y", [None, 1])
        for _ in range(2):
            h = layers.fc(h, 256, act="relu")
            h = layers.dropout(h, 0.2, dropout_implementation="upscale_in_train")
        loss = layers.mean(layers.square_error_cost(layers.fc(h, 1, name="fit"), y))
        gd.optimizer.Adam(schedules.Cosine("iteration", 5e-3, 0, STEPS)).minimize(loss)
    return program


def plot(x, y, grid, mean, std):
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.fill_between(grid, mean - 2 * std, mean + 2 * std, alpha=0.25, lw=0, label="± 2 std")
    axes.plot(grid, mean, label=f"mean of {SAMPLES} samples")
    axes.plot(grid, curve(grid), "--", color="gray", label="true curve")
    axes.plot(x, y, ".", color="black", markersize=4, label="training data")
    axes.set(title="Monte Carlo dropout", xlabel="x", ylabel="y", xlim=(grid[0], grid[-1]))
    axes.legend()
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path("out/uncertainty.png"))
    out = parser.parse_args().out

    rng = np.random.default_rng(0)
    x = rng.uniform(-3, 3, (80, 1))
    y = curve(x) + rng.normal(0, NOISE, x.shape)
    program, exe = build(), gd.Executor()
    for _ in range(STEPS):
        exe.run(program, {"x": x, "y": y})

    grid = np.linspace(-6, 6, 241)
    prediction = gd.mc_predict(exe, program, {"x": grid[:, None]}, "fit", SAMPLES)
    mean, std = prediction.mean[:, 0], prediction.std[:, 0]
    near, far = np.abs(grid) < 3, np.abs(grid) > 5
    print(f"error among the data {np.abs(mean - curve(grid))[near].mean():.3f}")
    print(f"std among the data {std[near].mean():.3f}, far from it {std[far].mean():.3f}")

    out.parent.mkdir(parents=True, exist_ok=True)
    plot(x, y, grid, mean, std).savefig(out, dpi=120)
    print(f"wrote {out}")


if __name__ == "__main__":
    main()
