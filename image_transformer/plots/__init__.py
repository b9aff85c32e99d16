"""Matplotlib plots. Each draws on the axes or the figure that it is given, or on a new one, and returns that."""

from image_transformer.plots.curves import plot_curves, plot_paired, plot_progress
from image_transformer.plots.images import animate_drawing, plot_images
from image_transformer.plots.inside import (
    plot_attention,
    plot_bits,
    plot_distribution,
    plot_maps,
    plot_order,
    plot_positions,
)

__all__ = [
    "animate_drawing",
    "plot_attention",
    "plot_bits",
    "plot_curves",
    "plot_distribution",
    "plot_images",
    "plot_maps",
    "plot_order",
    "plot_paired",
    "plot_positions",
    "plot_progress",
]
