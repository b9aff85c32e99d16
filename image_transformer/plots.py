"""Matplotlib plots."""

from matplotlib.axes import Axes


def plot_curves(metrics: list[dict[str, float]], axes: Axes) -> Axes:
    """Training and validation bits/dim against steps."""
    for split, style in (("train", "-"), ("validation", "o-")):
        key = f"{split}_bits_per_dim"
        rows = [row for row in metrics if key in row]
        axes.plot([row["step"] for row in rows], [row[key] for row in rows], style, label=split, markersize=4)
    axes.set(xlabel="step", ylabel="bits/dim")
    axes.grid(alpha=0.3)
    axes.legend()
    return axes
