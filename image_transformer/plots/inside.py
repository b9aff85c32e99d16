"""What a model sees and what it expects."""

from collections.abc import Mapping

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from image_transformer.errors import require
from image_transformer.layers.positions import rotations
from image_transformer.model.image_model import ImageModel
from image_transformer.plots.canvas import BLUE, RED, axes_or_new, draw_image, figure_or_new, literal, outline_pixel


def heat_map(values: np.ndarray, unit: str, axes: Axes, **style: object) -> Axes:
    shown = axes.imshow(values, interpolation="nearest", **style)  # type: ignore[arg-type]
    axes.figure.colorbar(shown, ax=axes, label=unit, shrink=0.85)
    axes.set(xlabel="column", ylabel="row")
    return axes


def plot_order(model: ImageModel, row: int, column: int, axes: Axes | None = None) -> Axes:
    """The pass in which each pixel is drawn, with dots on those that the first layer sees from one pixel."""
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
    maps = {
        f"layer {layer + 1}, head {head + 1}": weights[layer, head] for layer, head in np.ndindex(weights.shape[:2])
    }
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
    """One value's 256 probabilities, and the value that it really has."""
    axes = axes_or_new(axes, 6, 2.6)
    axes.stairs(np.exp(log_probs), np.arange(257) - 0.5, fill=True, color=BLUE)
    label = f"true value {value}: {-log_probs[value] / np.log(2):.1f} bits"
    axes.axvline(value, color=RED, linestyle="--", linewidth=1, label=label)
    axes.set(xlabel="value", ylabel="probability", xlim=(-1, 256))
    axes.legend(fontsize=9)
    return axes


def plot_positions(model: ImageModel, row: int, column: int, axes: Axes | None = None) -> Axes:
    """How alike each pixel's position encoding is to one pixel's: the added vectors, or else the rotary angles."""
    order, added = model.order, model.config.positions != "none"
    require(added or model.config.rotates, "This model has neither added nor rotary positions.")
    vectors = jax.jit(model.positions)(None) if added else rotations(order.coordinates, model.config.head_size)
    vectors = np.reshape(vectors, (len(order), -1))
    directions = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    likeness = order.on_image(directions @ directions[order.token_at(row, column)])[..., 0]
    axes = heat_map(likeness, "cosine similarity", axes_or_new(axes, 4.4, 3.6))
    axes.set_title(f"{model.config.positions if added else 'rotary'} positions")
    outline_pixel(row, column, axes)
    return axes
