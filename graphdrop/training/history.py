"""What `fit` measured."""

from __future__ import annotations

from typing import Any

from graphdrop.base.errors import import_extra
from graphdrop.base.files import PathLike

VALIDATION = "val_"


class History(dict[str, list[float]]):
    """For each loss and metric, its mean in each epoch; under "val_NAME", on the validation data.

    `epochs` numbers the entries, from 0, and `best_epoch` is the one that early stopping kept.
    """

    def __init__(self, records: list[tuple[int, dict[str, float]]], best_epoch: int | None) -> None:
        labels = dict.fromkeys(label for _, means in records for label in means)
        for label in labels:
            self[label] = [means.get(label, float("nan")) for _, means in records]
        self.epochs = [epoch for epoch, _ in records]
        self.best_epoch = best_epoch

    def __repr__(self) -> str:
        parts = [f"{len(self.epochs)} epoch" + "s" * (len(self.epochs) != 1)]
        for label, means in self.items():
            parts.append(f"{label} {means[0]:.4g}" + f" to {means[-1]:.4g}" * (len(means) > 1))
        parts += [f"best epoch {self.best_epoch}"] * (self.best_epoch is not None)
        return f"<History: {', '.join(parts)}>"

    def plot(self, path: PathLike | None = None) -> Any:
        """A matplotlib Figure with a panel per metric, which is also saved if given a `path`."""
        labels = [key for key in self if key.removeprefix(VALIDATION) not in self.keys() - {key}]
        if not labels:
            raise ValueError("there is nothing to plot: no epoch has finished")
        figure = import_extra("matplotlib.figure", "examples").Figure(
            figsize=(4.5 * len(labels), 3.4), layout="constrained"
        )
        (panels,) = figure.subplots(1, len(labels), squeeze=False)
        for panel, label in zip(panels, labels, strict=True):
            for key, name in ((label, "training"), (VALIDATION + label, "validation")):
                if key in self:
                    panel.plot(self.epochs, self[key], marker=".", label=name)
            if self.best_epoch is not None:
                panel.axvline(self.best_epoch, color="gray", linestyle=":", label="best")
            panel.set_title(label, parse_math=False)
            panel.set_xlabel("epoch")
            panel.locator_params("x", integer=True, min_n_ticks=1)
            panel.legend()
        if path is not None:
            figure.savefig(path)
        return figure
