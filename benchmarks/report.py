"""Results as a Markdown table and a chart."""

import statistics
from dataclasses import dataclass, field


def duration(seconds):
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.3g} {unit}"


def megabytes(count):
    return f"{count / 1e6:.0f} MB"


def summary(values, unit=duration):
    middle = statistics.median(values)
    spread = f" ±{(max(values) - min(values)) / 2 / middle:.0%}" if len(values) > 1 else ""
    return unit(middle) + spread


@dataclass
class Row:
    """`found` has each round's figure, for graphdrop and then for each peer."""

    title: str
    target: float
    found: dict[str, list[float]]
    floor: float | None = None
    unit: object = field(default=duration)

    @property
    def ratio(self):
        ours, *peers = map(statistics.median, self.found.values())
        return min(peers) / ours

    def __str__(self):
        ours, *peers = (summary(values, self.unit) for values in self.found.values())
        named = ", ".join(map(" ".join, zip(list(self.found)[1:], peers, strict=True)))
        floor = "" if self.floor is None else duration(self.floor)
        cells = [self.title, ours, floor, named, f"**{self.ratio:.2f}x**", f"{self.target}x"]
        return f"| {' | '.join(cells)} |"


def mean_row(title, rows, target):
    """The geometric mean of the rows' ratios, as a line of the table."""
    mean = statistics.geometric_mean(row.ratio for row in rows)
    return f"| *{title}: geometric mean of {len(rows)}* | | | | **{mean:.2f}x** | {target}x |"


HEADER = "| Workload | graphdrop | Floor | Peers | Ratio | Target |\n|---|---|---|---|---|---|"


def draw_chart(rows, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 0.3 * len(rows) + 1), layout="constrained")
    axes, places = figure.subplots(), range(len(rows))
    bars = axes.barh(places, [row.ratio - 1 for row in rows], left=1, color="#4878a8")
    axes.scatter(
        [row.target for row in rows], places, marker="|", s=200, c="#c03030", label="target"
    )
    for place, row in enumerate(rows):
        axes.text(1.08 * max(row.ratio, row.target), place, f"{row.ratio:.2f}x", va="center")
    axes.set_yticks(places, [row.title for row in rows])
    axes.set_xscale("log")
    axes.set_xticks(ticks := [1, 2, 4, 8, 16], [f"{tick}x" for tick in ticks])
    axes.set_xlim(
        0.85 * min(1, *(row.ratio for row in rows)), 2 * max(b.get_width() + 1 for b in bars)
    )
    axes.set_xlabel("the best peer's figure divided by graphdrop's")
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=100)
