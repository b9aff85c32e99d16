"""A first look at a run that has finished: its score, its curve and some samples."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from image_transformer import hosts
from image_transformer.config_file import read_toml
from image_transformer.data.dataset import Split
from image_transformer.files import write_whole
from image_transformer.measuring.choosing import HeldOut
from image_transformer.measuring.evaluation import score
from image_transformer.measuring.upscaling import beside_bicubic
from image_transformer.messages import show
from image_transformer.model.small_image import shrink
from image_transformer.pictures import contact_sheet, file_bits_per_dim
from image_transformer.plots import plot_progress
from image_transformer.trained.run import Run, folder_of
from image_transformer.training.metrics import read_metrics


def report(run: Run, validation: HeldOut) -> None:
    show(f"Model:   {score(run, validation)}")
    png = file_bits_per_dim(validation.images[:]["images"], "png")
    show(f"PNG:     {png:.4f} bits/dim on the same {validation.images.counted()}")
    save_pictures(run, validation.images)
    show(f"Curve:   {run.folder.path / 'curve.png'}\nSamples: {run.folder.path / 'samples.png'}")


def save_pictures(run: Run, validation: Split) -> None:
    first_samples(run, validation).save(samples := io.BytesIO(), "png")
    with hosts.together():
        if hosts.is_first():
            curves_figure([run.folder.path]).savefig(curve := io.BytesIO())
            write_whole(run.folder.path / "curve.png", curve.getvalue())
            write_whole(run.folder.path / "samples.png", samples.getvalue())


def curves_figure(paths: Sequence[str | Path]) -> Figure:
    """Of any runs, also those that are still training or have no checkpoint."""
    runs = {}
    for path, name in zip(paths, short_names(paths), strict=True):
        folder = folder_of(path)
        augmented = read_toml(folder.config_file).get("model.augmentation", 0) > 0
        runs[name + " (augmented)" * augmented] = read_metrics(folder.path)
    return plot_progress(runs, Figure(figsize=(10, 3.8), dpi=130, layout="constrained"))


def short_names(paths: Sequence[str | Path]) -> list[str]:
    names = [Path(path).absolute().name for path in paths]
    return names if len(set(names)) == len(names) else list(map(str, paths))


def first_samples(run: Run, validation: Split) -> Image.Image:
    if run.config.model.conditioning == "small_image":
        truths, factor = validation.spread(4)[:]["images"], run.config.model.upscale_factor
        sources = shrink(truths, factor)
        return contact_sheet(
            run.upscale(sources.repeat(4, 0)), [""] * len(truths), beside_bicubic(sources, factor, truths)
        )
    if names := run.classes[:10]:
        return contact_sheet(run.sample(4 * len(names), labels=np.repeat(names, 4)), names)
    return contact_sheet(run.sample(16))
