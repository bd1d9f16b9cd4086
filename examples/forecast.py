"""Forecasts an EEG with two LSTM layers, under three ways of using dropout, and plots a band.

python examples/forecast.py [--seeds 3] [--epochs 40] [--out out/forecast.png]

The recording is the one among Matplotlib's sample data: 800 steps of 4 channels. That is little
for 52,000 weights, so the network overfits unless something stops it.
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib import cbook
from matplotlib.figure import Figure

import graphdrop as gd
from graphdrop import layers

WINDOW, TRAINING_STEPS, SAMPLES = 24, 600, 200
DROPOUTS = {
    "no dropout": {},
    "between layers": {"dropout_prob": 0.3},
    "variational": {"input_dropout": 0.1, "recurrent_dropout": 0.3},
}


def windows():
    """Each run of WINDOW steps, with the step that follows: for training, and for testing."""
    series = np.fromfile(cbook.get_sample_data("eeg.dat", asfileobj=False)).reshape(-1, 4)
    known = series[:TRAINING_STEPS]
    series = ((series - known.mean(axis=0)) / known.std(axis=0)).astype("float32")
    runs = np.lib.stride_tricks.sliding_window_view(series, WINDOW + 1, axis=0).swapaxes(1, 2)
    parts = np.split(runs, [TRAINING_STEPS - WINDOW])
    return [{"past": part[:, :-1], "next": part[:, -1]} for part in parts]


def build(seed, rates):
    with gd.program_guard(gd.Program(seed=seed)) as program:
        past, target = gd.data("past", [None, None, 4]), gd.data("next", [None, 4])
        _, (hidden, _) = layers.lstm(past, 64, num_layers=2, **rates)
        forecast = layers.add(past[:, -1], layers.fc(hidden[-1], 4), name="forecast")
        gd.optimizer.Adam(3e-3).minimize(layers.mean(layers.square_error_cost(forecast, target)))
    return program


def plot(truth, mean, std):
    figure = Figure(figsize=(9, 4), layout="constrained")
    axes, steps = figure.subplots(), TRAINING_STEPS + np.arange(len(truth))
    axes.fill_between(steps, mean - 2 * std, mean + 2 * std, alpha=0.3, lw=0, label="± 2 std")
    axes.plot(steps, mean, label=f"mean of {SAMPLES} samples")
    axes.plot(steps, truth, ".", color="black", markersize=4, label="recorded")
    axes.set(title="The next step of channel 1, with variational dropout", xlabel="step")
    axes.legend()
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--out", type=Path, default=Path("out/forecast.png"))
    options = parser.parse_args()
    (train, test), exe = windows(), gd.Executor()

    def error(forecast, data):
        return np.sqrt(np.mean((forecast - data["next"]) ** 2))

    print(f"root mean squared error\n{'last value':16} test {error(test['past'][:, -1], test):.3f}")
    for title, rates in DROPOUTS.items():
        errors = []
        for seed in range(options.seeds):
            program = build(seed, rates)
            gd.fit(exe, program, train, epochs=options.epochs, batch_size=32, progress=False)
            model = exe.compile(gd.optimize_for_inference(program, ["forecast"]))
            errors.append([error(*model(data["past"]), data) for data in (train, test)])
        (trained, tested), (_, spread) = np.mean(errors, axis=0), np.std(errors, axis=0)
        print(f"{title:16} test {tested:.3f} ± {spread:.3f}, training {trained:.3f}")

    found = gd.mc_predict(exe, program, {"past": test["past"]}, "forecast", SAMPLES)
    inside = np.mean(np.abs(test["next"] - found.mean) < 2 * found.std)
    print(f"Monte Carlo      test {error(found.mean, test):.3f}, and its band holds {inside:.0%}")
    options.out.parent.mkdir(parents=True, exist_ok=True)
    plot(test["next"][:, 0], found.mean[:, 0], found.std[:, 0]).savefig(options.out, dpi=120)
    print(f"wrote {options.out}")


if __name__ == "__main__":
    main()
