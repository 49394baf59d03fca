"""The curves, for the page and as files."""

import base64
import io
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rlhf.report.runs import LoggedRun, by_settings, split_tag

MAX_POINTS = 200  # on a curve
MARKERS = {"o": "●", "s": "■", "^": "▲", "D": "◆", "v": "▼", "*": "★", "P": "✚", "X": "✖"}
STYLE = {
    "font.size": 9,
    "text.parse_math": False,  # a user's names stay text
    "svg.fonttype": "none",
    "svg.hashsalt": "report",  # so that the same runs give the same file
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#999",
    "axes.grid": True,
    "axes.formatter.limits": (-3, 5),
    "grid.color": "#eee",
    "lines.markersize": 4,
}


@dataclass
class Chart:
    axes: Any
    key: dict[str, str] = field(default_factory=dict)  # a tag such as beta=4 → its marker
    legend: dict[Any, str] = field(default_factory=dict)  # a line → its runs, for a file
    left_out: int = 0  # values that were not finite numbers

    def image(self) -> str:
        file = io.BytesIO()
        self.axes.figure.savefig(file, format="svg", metadata={"Date": None})
        return "data:image/svg+xml;base64," + base64.b64encode(file.getvalue()).decode()


def new_chart(x_label: str) -> Chart:
    return Chart(Figure(figsize=(3.9, 2.5), layout="tight").add_subplot(xlabel=x_label))


def run_colours(runs: list[LoggedRun]) -> dict[LoggedRun, str]:
    """The seeds of one experiment share a colour."""
    groups = by_settings(runs)
    count = max(len(groups), 10)
    colours = matplotlib.colormaps["tab10" if count == 10 else "turbo"].resampled(count)
    return {run: matplotlib.colors.to_hex(colours(i)) for i, g in enumerate(groups) for run in g}


def finite(points: list[tuple[float, ...]], chart: Chart) -> np.ndarray:
    """Rows of (x, y, …), less those that cannot be drawn, which the chart counts."""
    table = np.array(points, dtype=float)
    keep = np.isfinite(table[:, :2]).all(1)
    chart.left_out += int((~keep).sum())
    return table[keep]


def windows(points: np.ndarray, count: int) -> list[np.ndarray]:
    return np.array_split(points, min(count, len(points)))


def mean_over_seeds(seeds: list[LoggedRun], metric: str) -> list[tuple[float, ...]]:
    """Step, mean, standard error, lowest and highest, of the seeds that have reached each step."""
    curves = [run.metrics[metric] for run in seeds if metric in run.metrics]
    errors = seeds[0].standard_errors(metric) if len(seeds) == 1 else {}
    steps = sorted({step for curve in curves for step in curve})
    columns = {step: np.array([x[step] for x in curves if step in x]) for step in steps}
    return [(s, y.mean(), errors.get(s, np.nan), y.min(), y.max()) for s, y in columns.items()]


def curve(runs: list[LoggedRun], name: str) -> Chart:
    """A line is a metric's mean over seeds and neighbouring steps, and a band is its range."""
    chart, colours = new_chart("step"), run_colours(runs)
    chart.axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5]))
    tags = list(dict.fromkeys(t for r in runs for n, t in map(split_tag, r.metrics) if n == name))
    for seeds in by_settings(runs):
        colour = colours[seeds[0]]
        for i, tag in enumerate(tags):
            means = mean_over_seeds(seeds, name + tag)
            if not means or not len(points := finite(means, chart)):
                continue
            parts = windows(points, MAX_POINTS)
            x, y, error, _, _ = np.array([part.mean(0) for part in parts]).T
            marker = list(MARKERS)[i % len(MARKERS)]
            chart.key |= {tag[1:]: MARKERS[marker]} if tag else {}
            every: Any = len(x) // 12 + 1 if name.startswith("eval/") or tag or len(x) == 1 else []
            [line] = chart.axes.plot(x, y, color=colour, marker=marker, markevery=every)
            chart.legend[line] = f"{label_of(seeds)} {tag[1:]}".strip()
            if np.isfinite(error).any():
                chart.axes.vlines(x, y - error, y + error, color=colour, alpha=0.6)
            if len(points) > len(parts) or len(seeds) > 1:
                low, high = zip(*((p[:, 3].min(), p[:, 4].max()) for p in parts), strict=True)
                chart.axes.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0)
    return chart


def label_of(seeds: list[LoggedRun]) -> str:
    if len(seeds) == 1:
        return seeds[0].name
    stem = os.path.commonprefix([run.name for run in seeds]).rstrip("-_./=0123456789")
    return f"{stem or seeds[0].name} ({len(seeds)} seeds)"


def reward_against_kl(runs: list[LoggedRun]) -> Chart | None:
    chart, colours = new_chart("KL from the reference"), run_colours(runs)
    for seeds in by_settings(runs):
        kl, reward = (
            {step: mean for step, mean, *_ in mean_over_seeds(seeds, name)}
            for name in ("objective/kl", "env/reward_mean")
        )
        pairs: list[tuple[float, ...]] = [(kl[step], reward[step]) for step in kl if step in reward]
        if pairs and len(points := finite(pairs, chart)):
            dots = np.array([part.mean(0) for part in windows(points, MAX_POINTS)])
            path = np.array([part.mean(0) for part in windows(points, 6)])
            style: Any = {"color": colours[seeds[0]]}
            chart.axes.plot(*dots.T, ".", alpha=0.3, **style)
            [line] = chart.axes.plot(*path.T, marker="o", markevery=[-1], markersize=7, **style)
            chart.legend[line] = label_of(seeds)
    return chart if chart.axes.lines else None


def save_figures(runs: list[LoggedRun], folder: Path) -> None:
    """A PDF of every chart, with its own label and legend."""
    with matplotlib.style.context(["default", STYLE, {"pdf.fonttype": 42}]):
        charts = {name: curve(runs, name) for name in curve_names(runs)}
        folder.mkdir(parents=True, exist_ok=True)
        for name, chart in (charts | {"reward against KL": reward_against_kl(runs)}).items():
            if chart and chart.legend:
                chart.axes.set_ylabel(name if name in charts else "env/reward_mean")
                chart.axes.legend(chart.legend.keys(), chart.legend.values(), frameon=False)
                chart.axes.figure.savefig(folder / (re.sub(r"\W+", "_", name) + ".pdf"))


def curve_names(runs: list[LoggedRun]) -> set[str]:
    names = {split_tag(metric)[0] for run in runs for metric in run.metrics}
    return names - {f"{name}_stderr" for name in names}  # drawn as bars on their metric
