"""What the plots share."""

from pathlib import Path

import numpy as np
from matplotlib import rcParams
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont
from matplotlib.image import AxesImage
from matplotlib.patches import Rectangle

from image_transformer.files import replacing
from image_transformer.lettering import escaped

# Okabe and Ito's colours, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, RED, PURPLE, SKY = COLOURS = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9"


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
        axes.add_patch(
            Rectangle((column - 0.6, row - 0.6), 1.2, 1.2, fill=False, edgecolor=colour, linewidth=width, zorder=3)
        )
