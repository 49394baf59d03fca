"""Curves over training steps, drawn side by side."""

import math
from pathlib import Path

from matplotlib.figure import Figure

Curve = dict[int, float]  # by step
Panels = dict[str, dict[str, list[Curve]]]  # title → label → a curve for each seed
COLOURS = ["#0072b2", "#d55e00", "#cc79a7", "#009e73"]


def final(curve: Curve) -> float:
    return curve[max(curve)]


def draw(
    panels: Panels, file: Path, y_label: str = "", limits: dict[str, float] | None = None
) -> None:
    """A panel that has a limit shows it as a dotted line, on a logarithmic scale."""
    rows = math.ceil(len(panels) / 4)
    columns = math.ceil(len(panels) / rows)
    figure = Figure(figsize=(3.4 * columns, 3.5 * rows), layout="constrained")
    for number, (title, lines) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, number, title=title, xlabel="step")
        for (label, curves), colour in zip(lines.items(), COLOURS, strict=False):
            drawn = [axes.plot(c.keys(), c.values(), color=colour, alpha=0.8) for c in curves]
            drawn[0][0].set_label(label)
        if limits:
            axes.axhline(limits[title], color="grey", linestyle=":", label="the test's limit")
            axes.set_yscale("log")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(fontsize=8, loc="upper center", bbox_to_anchor=(0.5, -0.2), frameon=False)
    figure.supylabel(y_label)
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=100)
    print(f"drew {file}")
