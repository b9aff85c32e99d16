"""Learning curves, and two runs' scores on the same images."""

from collections.abc import Mapping
from itertools import cycle
from typing import Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from image_transformer.errors import require
from image_transformer.plots.canvas import BLUE, COLOURS, RED, axes_or_new, figure_or_new, literal

Metrics = list[dict[str, float]]  # the rows of metrics.jsonl, as `run.metrics` gives them


def plot_curves(
    runs: Mapping[str, Metrics], against: Literal["step", "seconds"] = "step", axes: Axes | None = None
) -> Axes:
    """Each named run's validation score, and faintly its training loss."""
    axes, keys, heights, unit = axes_or_new(axes), [], [], ""
    for (name, rows), colour, marker in zip(runs.items(), cycle(COLOURS), cycle("os^Dv")):
        require(rows, f"{name} has no metrics yet.")
        units = [key.partition("_")[2] for key in rows[0] if key.startswith(("train_", "validation_"))]
        require(units and all(against in row for row in rows), f"The metrics of {name} lack a score or the {against}.")
        unit = units[0]
        for key, style in ((f"train_{unit}", {"alpha": 0.3, "lw": 1}), (f"validation_{unit}", {"marker": marker})):
            places, values = np.reshape([(row[against], row[key]) for row in rows if key in row], (-1, 2)).T
            (line,) = axes.plot(places, values, color=colour, markersize=4, **style)
            heights += list(values[len(values) // 10 :])
        keys.append((line, literal(name)))
    keys += [(Line2D([], [], color="grey", marker="o", markersize=4), "validation")]
    keys += [(Line2D([], [], color="grey", alpha=0.4, lw=1), "training")]
    if spread := np.ptp(heights):  # the first losses are so high that they would flatten the rest
        axes.set_ylim(min(heights) - 0.05 * spread, max(heights) + 0.3 * spread)
    axes.set(xlabel="step" if against == "step" else "training time, s", ylabel=unit.replace("_per_", "/"))
    axes.grid(alpha=0.3)
    axes.legend(*zip(*keys, strict=True), fontsize=9, loc="upper right")
    return axes


def plot_progress(runs: Mapping[str, Metrics], figure: Figure | None = None) -> Figure:
    """The curves against steps and against time, side by side."""
    figure = figure_or_new(figure, 10, 3.8)
    by_step, by_time = figure.subplots(1, 2)
    plot_curves(runs, "step", by_step).get_legend().remove()  # type: ignore[union-attr]
    plot_curves(runs, "seconds", by_time)
    return figure


def plot_paired(each: Mapping[str, np.ndarray], first: str, second: str, axes: Axes | None = None) -> Axes:
    """How much more each image costs under one run than under another. `each` holds bits/dim by run and image."""
    axes, gaps = axes_or_new(axes), each[first] - each[second]
    axes.axhline(0, color="black", linewidth=0.8)
    axes.plot(each[second], gaps, ".", color=BLUE, alpha=0.5, label="one image")
    axes.axhline(gaps.mean(), color=RED, linestyle="--", label=f"mean, {gaps.mean():+.4f}")
    axes.set(xlabel=literal(f"bits/dim under {second}"), ylabel=literal(f"extra bits/dim under\n{first}"))
    axes.legend()
    return axes
