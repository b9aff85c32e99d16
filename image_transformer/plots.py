"""Matplotlib plots. Each draws on the axes or the figure that it is given, or on a new one, and returns that."""

import io
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain, cycle, repeat
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont
from matplotlib.image import AxesImage
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle

from image_transformer.files import replacing
from image_transformer.layers.primitives import rope_table
from image_transformer.messages import require
from image_transformer.model.image_model import ImageModel
from image_transformer.pictures import escaped, to_picture

__all__ = ["animate_drawing", "plot_attention", "plot_bits", "plot_curves", "plot_distribution", "plot_images"]
__all__ += ["plot_maps", "plot_order", "plot_paired", "plot_positions", "plot_progress"]
__all__ += ["BLUE", "COLOURS", "RED", "axes_or_new", "literal", "save_figure"]  # for plots of your own

# Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9"
BLUE, RED = COLOURS[0], COLOURS[3]


def figure_or_new(figure: Figure | None, width: float, height: float) -> Figure:
    if figure is not None:
        return figure
    import matplotlib.pyplot as plt  # only when needed: the commands have no use for its windows

    return plt.figure(figsize=(width, height), layout="constrained")


def axes_or_new(axes: Axes | None, width: float = 6, height: float = 3.6) -> Axes:
    return axes or figure_or_new(None, width, height).subplots()


def save_figure(figure: Figure, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial:
        figure.savefig(partial)


def literal(text: object) -> str:
    """Matplotlib would read what stands between dollar signs as a formula, and draw boxes for what its fonts lack."""
    fonts = [findfont(FontProperties(family=[family])) for family in rcParams["font.family"]]
    return "\n".join(escaped(line, fonts) for line in str(text).split("\n")).replace("$", r"\$")


def draw_image(image: np.ndarray, axes: Axes) -> AxesImage:
    return axes.imshow(image, cmap="gray", vmin=0, vmax=255, interpolation="nearest")


def outline_pixel(row: int, column: int, axes: Axes) -> None:
    for colour, width in (("white", 3), (RED, 1.5)):
        axes.add_patch(Rectangle((column - 0.6, row - 0.6), 1.2, 1.2, fill=False, ec=colour, lw=width, zorder=3))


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


class Point(NamedTuple):
    """One setting of a sweep, under several seeds."""

    name: str
    curves: list[Metrics]
    scores: list[float]
    place: float | str | None  # on the horizontal axis; a baseline has none
    group: str  # the points of one group are joined


MOST_CURVES = 12


def mean_curve(curves: list[Metrics]) -> tuple[np.ndarray, np.ndarray]:
    """Steps, and each seed's validation score there. Seeds of unequal lengths are matched by their share of the run."""
    key = "validation_bits_per_dim"
    each = [np.array([(row["step"], row[key]) for row in rows if key in row]).T for rows in curves]
    require(all(own.size for own in each), "A run has no validation scores in its metrics.jsonl.")
    shares = each[0][0] / each[0][0, -1]
    scores = [np.interp(shares, steps / steps[-1], values) for steps, values in each]
    return shares * np.mean([steps[-1] for steps, _ in each]), np.array(scores)


def mean_and_spread(values: Any) -> tuple[Any, Any]:
    return np.mean(values, 0), np.std(values, 0, ddof=min(len(values) - 1, 1))


def plot_sweep(points: Sequence[Point], against: str, figure: Figure | None = None) -> Figure:
    """The best settings' curves, and every setting's score. A band or a bar is one standard deviation over seeds."""
    figure = figure_or_new(figure, 10, 4.6)
    (by_step, by_place), keys, heights = figure.subplots(1, 2), [], []
    looks = [{"color": colour, "marker": marker} for colour, marker in zip(COLOURS * 2, "os^DvPX<>ph*", strict=True)]
    for point, look in zip(points[:MOST_CURVES], looks, strict=False):
        steps, scores = mean_curve(point.curves)
        mean, spread = mean_and_spread(scores)
        keys += [(*by_step.plot(steps, mean, markersize=4, **look), literal(point.name))]
        by_step.fill_between(steps, mean - spread, mean + spread, color=look["color"], alpha=0.2, linewidth=0)
        heights += [*(mean + spread)[steps >= steps[-1] / 3], min(mean - spread)]  # the first would flatten the rest
    if span := np.ptp(heights):
        by_step.set_ylim(min(heights) - 0.05 * span, max(heights) + 0.3 * span)
    by_step.set(xlabel="step", ylabel="validation bits/dim")

    places = sorted({point.place for point in points} - {None}, key=lambda place: (isinstance(place, str), place))
    named = any(isinstance(place, str) for place in places)
    spots: dict[Any, Any] = {place: number if named else place for number, place in enumerate(places)}
    groups = defaultdict(list)
    for point, look in zip(points, chain(looks, repeat({"color": "grey", "marker": "."})), strict=False):
        mean, spread = mean_and_spread(point.scores)
        if point.place is None:
            by_place.axhline(mean, color=look["color"], linestyle="--", linewidth=1)
            by_place.axhspan(mean - spread, mean + spread, color=look["color"], alpha=0.2, linewidth=0)
        else:
            by_place.errorbar(spots[point.place], mean, spread, capsize=3, zorder=3, **look)
            groups[point.group].append((spots[point.place], mean, spread))
    for group in () if named else groups.values():
        x, mean, spread = np.transpose(sorted(group))
        by_place.plot(x, mean, color="grey", linewidth=1)
        by_place.fill_between(x, mean - spread, mean + spread, color="grey", alpha=0.2, linewidth=0)
    if named:
        by_place.set_xticks(range(len(places)), [*map(literal, places)], rotation=20, ha="right")
        by_place.set_xlim(-0.5, len(places) - 0.5)
    elif 0 < 10 * min(spots) <= max(spots):
        by_place.set_xscale("log")
    by_place.set(xlabel=literal(against), ylabel="best validation bits/dim")
    for axes in (by_step, by_place):
        axes.grid(alpha=0.3)
    title = f"The best {MOST_CURVES} of {len(points)}" if points[MOST_CURVES:] else None
    columns = max(120 // (10 + max(len(name) for _, name in keys)), 1)
    figure.legend(*zip(*keys, strict=True), loc="outside lower center", ncols=columns, fontsize=9, title=title)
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


MOST_FRAMES = 160


def plot_images(
    rows: np.ndarray | Mapping[str, np.ndarray], titles: Sequence[str] = (), figure: Figure | None = None
) -> Figure:
    """Images, eight to a row, or named rows of them. `titles` go above the images in turn, row after row."""
    named = list(rows.items()) if isinstance(rows, Mapping) else [("", rows[n : n + 8]) for n in range(0, len(rows), 8)]
    columns = max((len(images) for _, images in named), default=0)
    require(columns, "There are no images to plot.")
    side, remaining = min(1.6, 9 / columns), iter(titles)
    margin = 0.085 * max(len(line) for name, _ in named for line in str(name).split("\n"))
    figure = figure_or_new(figure, side * columns + margin, side * len(named) + 0.25 * -(-len(titles) // columns))
    for line, (name, images) in zip(figure.subplots(len(named), columns, squeeze=False), named, strict=True):
        for axes in line:
            axes.set(xticks=[], yticks=[], frame_on=False)
        for axes, image in zip(line, images, strict=False):
            draw_image(image, axes)
            axes.set_title(literal(next(remaining, "")), fontsize=10)
        line[0].set_ylabel(literal(name), rotation=0, ha="right", va="center")
    return figure


def animate_drawing(image: np.ndarray, order: np.ndarray, seconds: float = 5) -> bytes:
    """An animated PNG of the image filling in by `run.order`. `IPython.display.Image` shows it."""
    scale, ranks = max(192 // max(image.shape[:2]), 1), np.unique(order.max(-1))
    stages = ranks[np.linspace(0, len(ranks) - 1, min(len(ranks), MOST_FRAMES)).astype(int)]
    shown = (np.where(order.max(-1, keepdims=True) <= stage, image, 128).astype(np.uint8) for stage in stages[::-1])
    whole, *frames = (to_picture(frame.repeat(scale, 0).repeat(scale, 1)) for frame in shown)
    # The finished image comes first, for viewers that show only one frame.
    durations = [1500] + [1000 * seconds / len(stages)] * len(frames)
    whole.save(file := io.BytesIO(), "png", save_all=True, append_images=frames[::-1], duration=durations)
    return file.getvalue()


def heat_map(values: np.ndarray, unit: str, axes: Axes, **style: object) -> Axes:
    shown = axes.imshow(values, interpolation="nearest", **style)  # type: ignore[arg-type]
    axes.figure.colorbar(shown, ax=axes, label=unit, shrink=0.85)
    axes.set(xlabel="column", ylabel="row")
    return axes


def plot_order(model: ImageModel, row: int, column: int, axes: Axes | None = None) -> Axes:
    """The pass in which each pixel is sampled, with dots on those that the first layer sees from one pixel."""
    order, axes = model.order, axes_or_new(axes, 4.4, 3.6)
    heat_map(order.on_image(order.steps).min(-1), "pass", axes, cmap="cividis")
    seen = model.layout.patterns[0].visible(order.token_at(row, column), np.arange(len(order)))  # type: ignore[union-attr]
    rows, columns = np.nonzero(order.on_image(seen).any(-1))
    axes.plot(columns, rows, "o", markersize=2.6, markerfacecolor="white", markeredgecolor="black", markeredgewidth=0.3)
    outline_pixel(row, column, axes)
    return axes


def plot_maps(
    maps: Mapping[str, np.ndarray],  # each [height, width], of weights
    columns: int = 3,
    labels: tuple[str, str] = ("column", "row"),
    figure: Figure | None = None,
) -> Figure:
    """Named attention maps on one colour scale, which is stretched to show small weights. Grey is a weight of zero."""
    columns = min(columns, len(maps))
    rows, side, (height, width) = -(-len(maps) // columns), min(2.8, 9.5 / columns), next(iter(maps.values())).shape
    figure = figure_or_new(figure, side * columns + 1.4, (side * height / width + 0.3) * rows + 0.5)
    grid = figure.subplots(rows, columns, squeeze=False, sharex=True, sharey=True)
    scale = PowerNorm(0.5, 0, max(weights.max() for weights in maps.values()))
    for axes, (name, weights) in zip(grid.flat, maps.items(), strict=False):
        shown = axes.imshow(np.ma.masked_equal(weights, 0), norm=scale, cmap="magma", interpolation="nearest")
        axes.set_title(literal(name), fontsize=10)
        axes.set(xlabel=labels[0], ylabel=labels[1], facecolor="0.85")
        axes.locator_params(integer=True, nbins=4)
        axes.label_outer()
    for unused in grid.flat[len(maps) :]:
        unused.remove()
    figure.colorbar(shown, ax=figure.axes, label="attention weight", aspect=12 * rows)
    return figure


def plot_attention(weights: np.ndarray, row: int, column: int, figure: Figure | None = None) -> Figure:
    """The result of `run.attention`, with the predicted pixel outlined."""
    maps = {f"layer {n + 1}, head {head + 1}": weights[n, head] for n, head in np.ndindex(weights.shape[:2])}
    figure = plot_maps(maps, columns=weights.shape[1] if weights.shape[1] > 1 else 3, figure=figure)
    for axes in figure.axes[: len(maps)]:
        outline_pixel(row, column, axes)
    return figure


def plot_bits(image: np.ndarray, bits: np.ndarray, figure: Figure | None = None) -> Figure:
    """One image beside the bits spent on each of its pixels, channel by channel."""
    channels = ["red", "green", "blue"] if image.shape[-1] == 3 else ["grey"]
    figure = figure_or_new(figure, 2.3 * len(channels) + 3, 2.7)
    first, *rest = figure.subplots(1, 1 + len(channels), sharey=True)
    draw_image(image, first)
    first.set(title=f"{bits.mean():.2f} bits/dim", xlabel="column", ylabel="row")
    for axes, name, spent in zip(rest, channels, np.moveaxis(bits, -1, 0), strict=True):
        shown = axes.imshow(spent, vmin=0, vmax=bits.max(), interpolation="nearest")
        axes.set(title=f"{name}: {spent.mean():.2f}", xlabel="column")
    figure.colorbar(shown, ax=rest, label="bits", shrink=0.8)
    return figure


def plot_distribution(log_probs: np.ndarray, value: int, axes: Axes | None = None) -> Axes:
    """One value's probabilities, and the value that it really has."""
    axes = axes_or_new(axes, 6, 2.6)
    axes.stairs(np.exp(log_probs), np.arange(len(log_probs) + 1) - 0.5, fill=True, color=BLUE)
    label = f"true value {value}: {-log_probs[value] / np.log(2):.1f} bits"
    axes.axvline(value, color=RED, linestyle="--", linewidth=1, label=label)
    axes.set(xlabel="value", ylabel="probability", xlim=(-1, len(log_probs)))
    axes.legend(fontsize=9)
    return axes


def plot_positions(model: ImageModel, row: int, column: int, axes: Axes | None = None) -> Axes:
    """How alike each pixel's position encoding is to one pixel's: the added vectors, or else RoPE's angles."""
    order, added = model.order, model.config.positions != "none"
    require(added or model.config.uses_rope, "This model has neither added nor rotary positions.")
    vectors = jax.jit(model.positions)(None) if added else rope_table(order.coordinates, model.config.head_size)
    vectors = np.reshape(vectors, (len(order), -1))
    directions = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    likeness = order.on_image(directions @ directions[order.token_at(row, column)])[..., 0]
    axes = heat_map(likeness, "cosine similarity", axes_or_new(axes, 4.4, 3.6))
    axes.set_title(f"{model.config.positions if added else 'rotary'} positions")
    outline_pixel(row, column, axes)
    return axes
