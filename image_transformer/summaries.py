"""A run in a few lines, for notebooks."""

from typing import TYPE_CHECKING

import jax
from tabulate import tabulate

from image_transformer.training.step import split

if TYPE_CHECKING:
    from image_transformer.run import Run


def summary_html(run: "Run") -> str:
    config, (height, width, channels) = run.config.model, run.image_shape
    parameters = sum(x.size for x in jax.tree.leaves(split(run.model)[1]))
    rows = {
        "Run": run.name,
        "Data": f"{run.config.data.source}, {width} x {height}, {'RGB' if channels == 3 else 'grey'}",
        "Model": f"{parameters:,} parameters in {config.layers} layers of width {config.width}",
        "Parts": ", ".join((config.order, config.embedding, config.attention, config.distribution)),
        "Drawing": f"{len(run.model.order.passes):,} passes",
        "Checkpoint": f"step {run.step:,}, the {run.checkpoint}" + ", trained with augmentation" * run.augmented,
    }
    if score := run.folder.checkpoints.scores().get(run.step):
        rows["Validation"] = f"{score:.4f} bits/dim" + ", given the class" * bool(run.classes)
    if run.classes:
        rows["Labels"] = ", ".join(run.label_names[:12]) + ", ..." * (len(run.label_names) > 12)
    if config.conditioning == "small_image":
        rows["Given"] = f"the image, {config.upscale_factor} times smaller"
    return str(tabulate(rows.items(), tablefmt="html", disable_numparse=True))
