"""Images side by side, and an image as it is drawn."""

import io
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from image_transformer.errors import require
from image_transformer.pictures import to_picture
from image_transformer.plots.canvas import draw_image, figure_or_new, literal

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
