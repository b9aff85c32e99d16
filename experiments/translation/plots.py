"""Where the decoder looks in the source."""

import numpy as np
from matplotlib.figure import Figure


def plot_cross_attention(source: list[str], target: list[str], weights: np.ndarray) -> Figure:
    """A panel for each layer of `weights`, [layers, heads, target, source], with its heads averaged."""
    size = 1.8 + len(weights) * (0.22 * len(source) + 0.2), 1.6 + 0.22 * len(target)
    figure = Figure(figsize=size, dpi=120, layout="constrained")
    panels = figure.subplots(1, len(weights), sharey=True, squeeze=False)[0]
    for number, (panel, layer) in enumerate(zip(panels, weights.mean(1), strict=True), 1):
        image = panel.imshow(layer, cmap="Blues", vmin=0, vmax=1, aspect="auto")
        panel.set_xticks(range(len(source)), labels(source), rotation=90, parse_math=False)
        panel.set_yticks(range(len(target)), labels(target), parse_math=False)
        panel.set_title(f"Layer {number}")
    figure.colorbar(image, ax=panels, label="Weight")
    return figure


def labels(subwords: list[str]) -> list[str]:
    """A subword that goes on from the one before it starts with a dash."""
    return [s[1:] if s.startswith("▁") else f"-{s}" if s[0].isalnum() else s for s in subwords]
