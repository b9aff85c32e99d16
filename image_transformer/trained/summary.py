"""A run in a few lines, for notebooks."""

from collections.abc import Sequence

from tabulate import tabulate

from image_transformer.messages import counted
from image_transformer.model.image_model import ImageModel
from image_transformer.training.weights import count_parameters


def summary_html(
    name: str, source: str, model: ImageModel, checkpoint: str, score: float | None, labels: Sequence[str]
) -> str:
    config, (height, width, channels) = model.config, model.order.image_shape
    rows = {
        "Run": name,
        "Data": f"{source}, {width} x {height}, {'RGB' if channels == 3 else 'grey'}",
        "Model": f"{count_parameters(model):,} parameters in {counted(config.layers, 'layer')} of width {config.width}",
        "Parts": ", ".join((config.order, config.embedding, config.attention, config.distribution)),
        "Drawing": counted(len(model.order.passes), "pass", "passes"),
        "Checkpoint": checkpoint,
    }
    if score:
        rows["Validation"] = f"{score:.4f} bits/dim" + ", given the class" * (model.any_class > 0 and bool(labels))
    if labels:
        rows["Labels"] = ", ".join(labels[:12]) + ", ..." * (len(labels) > 12)
    if config.conditioning == "small_image":
        rows["Given"] = f"the image, {config.upscale_factor} times smaller"
    return str(tabulate(rows.items(), tablefmt="html", disable_numparse=True))
