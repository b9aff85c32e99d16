"""A first look at a run that has finished: its score, its curve and some samples."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from image_transformer import hosts
from image_transformer.data.dataset import Split
from image_transformer.evaluation.held_out import HeldOut
from image_transformer.evaluation.scores import score
from image_transformer.evaluation.super_resolution import beside_bicubic
from image_transformer.files import write_whole
from image_transformer.messages import show
from image_transformer.pictures import Beside, contact_sheet, file_bits_per_dim
from image_transformer.plots import plot_progress
from image_transformer.run import Run, folder_of
from image_transformer.settings import read_toml
from image_transformer.training.monitoring import read_metrics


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
    """The runs may be still training, or have no checkpoint."""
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
    """A row has one real image's conditioning, or one class. With neither there is one block of samples."""
    if run.conditioners.keys() <= {"labels"}:
        names = run.classes[:10]
        return contact_sheet(run.sample(4 * len(names) or 16, labels=np.repeat(names, 4) if names else None), names)
    truths, given = (examples := validation.spread(4)[:])["images"], run.given(examples)
    repeated: dict[str, Any] = {keyword: array.repeat(4, 0) for keyword, array in given.items()}
    if "sources" not in given:
        return contact_sheet(run.sample(4 * len(truths), **repeated), [""] * len(truths), Beside({}, {"truth": truths}))
    beside = beside_bicubic(given["sources"], run.conditioners["sources"].upscale_factor, truths)
    return contact_sheet(run.upscale(**repeated), [""] * len(truths), beside)
