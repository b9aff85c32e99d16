"""Piano rolls, attention as arcs, and loss by position."""

from collections.abc import Mapping
from types import ModuleType

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import FancyArrowPatch

from image_transformer.plots import BLUE, COLOURS, RED, axes_or_new, literal

ARCS = 6  # for each head


def plot_piano_roll(notes: np.ndarray, given_until: float = 0, axes: Axes | None = None) -> Axes:
    """Notes that start before `given_until` seconds are grey."""
    axes, colours = axes_or_new(axes, 11, 3.6), np.where(notes["start"] < given_until, "#999999", BLUE)
    axes.barh(notes["pitch"], notes["end"] - notes["start"], 0.9, notes["start"], color=colours.tolist() or None)
    axes.set(xlabel="time, s", ylabel="MIDI pitch (60 is middle C)")
    return axes


def plot_arcs(
    tokens: np.ndarray, position: int, weights: np.ndarray, encoding: ModuleType, axes: Axes | None = None
) -> Axes:
    """Arcs from one note to the notes that each head weighs most. `weights` is one layer's, [heads, tokens]."""
    axes = plot_piano_roll(encoding.decode(tokens), np.inf, axes)
    times, pitches = encoding.onsets(tokens)
    for head, own in enumerate(weights * (pitches >= 0)):
        colour = COLOURS[head % len(COLOURS)]
        for other in own.argsort()[-ARCS:]:
            ends = (times[position], pitches[position]), (times[other], pitches[other])
            style: dict = {"arrowstyle": "-", "connectionstyle": f"arc3,rad={0.3 * (-1) ** head}", "color": colour}
            axes.add_patch(FancyArrowPatch(*ends, linewidth=8 * own[other] ** 0.5, alpha=0.7, **style))
        axes.plot([], [], color=colour, linewidth=3, label=f"head {head + 1}")
    axes.plot(times[position], pitches[position], "o", color=RED, markeredgecolor="black", label="the predicted note")
    axes.margins(y=0.2)  # room for the arcs
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=9)
    return axes


def plot_loss_by_position(losses: Mapping[str, np.ndarray], axes: Axes | None = None) -> Axes:
    """Each run's `loss_by_position`, averaged in 8 bins."""
    axes = axes_or_new(axes, 7, 3.4)
    for (name, loss), colour, marker in zip(losses.items(), COLOURS, "os^Dv", strict=False):
        places, means = (np.reshape(x, (8, -1)).mean(1) for x in (np.arange(len(loss)), loss))
        axes.plot(places, means, marker=marker, markersize=4, color=colour, label=literal(name))
    axes.axvline(len(loss) / 2, color="grey", linestyle="--", label="training length")
    axes.set(xlabel="position, tokens", ylabel="nats/token")
    axes.legend()
    return axes
