"""The regressor beside scikit-learn's, on the splits of Gal and Ghahramani's table.

python -m benchmarks.uci FOLDER [--splits 20] [--models graphdrop MLP boosting]

Each NAME.txt in FOLDER has numbers between white space, and the target in its last column.
"""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
from scipy import stats
from sklearn.compose import TransformedTargetRegressor
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from graphdrop.sklearn import DropoutRegressor

COVERAGE = 0.9
# RMSE and log likelihood, from the repository yaringal/DropoutUncertaintyExps.
PUBLISHED = {
    "concrete": (4.82, -2.93),
    "wine-quality-red": (0.62, -0.93),
    "yacht": (0.67, -1.25),
}


class WithConstantNoise:
    """A regressor whose spread and intervals come from a first fit that holds out a fifth."""

    def __init__(self, model):
        self.model = model

    def fit(self, x, y):
        held = len(y) // 5
        self.errors = y[:held] - self.model.fit(x[held:], y[held:]).predict(x[:held])
        self.model.fit(x, y)
        return self

    def predict(self, x, return_std):
        return self.model.predict(x), np.sqrt(np.mean(self.errors**2))

    def predict_interval(self, x, coverage):
        mean, radius = self.model.predict(x), np.quantile(abs(self.errors), coverage)
        return mean - radius, mean + radius


def scaled_mlp(seed):
    network = make_pipeline(StandardScaler(), MLPRegressor(max_iter=1000, random_state=seed))
    return TransformedTargetRegressor(network, transformer=StandardScaler())


MODELS = {
    "graphdrop": lambda seed: DropoutRegressor(random_state=seed),
    "MLP": lambda seed: WithConstantNoise(scaled_mlp(seed)),
    "boosting": lambda seed: WithConstantNoise(HistGradientBoostingRegressor(random_state=seed)),
}


def splits(rows, count):
    generator = np.random.RandomState(1)
    for _ in range(count):
        yield np.split(generator.choice(rows, rows, replace=False), [round(0.9 * rows)])


def scores(model, x, y, training, test):
    """RMSE, normal log likelihood, coverage, the intervals' width, and the fit's CPU seconds."""
    start = time.process_time()
    model.fit(x[training], y[training])
    seconds, x, y = time.process_time() - start, x[test], y[test]
    (mean, std), (low, high) = model.predict(x, True), model.predict_interval(x, COVERAGE)
    likelihood, covered = stats.norm.logpdf(y, mean, std), (low <= y) & (y <= high)
    return (
        np.mean((y - mean) ** 2) ** 0.5,
        *map(np.mean, (likelihood, covered, high - low)),
        seconds,
    )


def rows_for(path, count, models):
    table = np.loadtxt(path, ndmin=2, encoding="utf-8-sig")
    x, y = table[:, :-1], table[:, -1]
    if path.stem in PUBLISHED:
        yield ["published", *PUBLISHED[path.stem], "", "", ""]
    for name in models:
        found = [
            scores(MODELS[name](i), x, y, *split) for i, split in enumerate(splits(len(y), count))
        ]
        (rmse, likelihood, covered, width, seconds), error = np.mean(found, 0), stats.sem(found)
        yield [
            name,
            f"{rmse:.3g} ± {error[0]:.2g}",
            f"{likelihood:.2f} ± {error[1]:.2f}",
            *(f"{covered:.1%}", f"{width:.3g}", f"{seconds:.1f} s"),
        ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--splits", type=int, default=20)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    options = parser.parse_args()
    if not (paths := sorted(options.folder.glob("*.txt"))):
        parser.error(f"there is no .txt file in {options.folder}")
    if options.splits < 2:
        parser.error("a standard error needs at least two splits")
    warnings.simplefilter("ignore", ConvergenceWarning)
    print("| Data | Model | RMSE | Log likelihood | Covered | Width | Fit |\n" + "|---" * 7 + "|")
    for path in paths:
        for row in rows_for(path, options.splits, options.models):
            print("|", " | ".join(map(str, [path.stem, *row])), "|", flush=True)


if __name__ == "__main__":
    main()
