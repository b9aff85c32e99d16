"""A first look at a trained run: its score beside PNG's, its curve and its samples."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from image_transformer import hosts
from image_transformer.cascade import Cascade, stage_folders
from image_transformer.data.dataset import Split
from image_transformer.data.source import DataConfig
from image_transformer.evaluation.held_out import HeldOut
from image_transformer.evaluation.scores import beside_bicubic, score
from image_transformer.files import write_whole
from image_transformer.messages import show
from image_transformer.pictures import Beside, contact_sheet, file_bits_per_dim
from image_transformer.plots import plot_progress
from image_transformer.run import Run, folder_of
from image_transformer.settings import read_toml
from image_transformer.training.folder import RunFolder
from image_transformer.training.monitoring import read_metrics
from image_transformer.training.previews import Preview


def report(run: Run | Cascade, validation: HeldOut, preview: Preview | None = None) -> None:
    show(f"Model:   {score(run, validation)}")
    if not run.alphabet.tokens:
        png = file_bits_per_dim(validation.images[:]["images"], "png")
        show(f"PNG:     {png:.4f} bits/dim on the same {validation.images.counted()}")
    save_pictures(run, validation.images, preview)
    show(f"Curve:   {run.folder.path / 'curve.png'}\nSamples: {samples_file(run.folder, run.config.data)}")


def samples_suffix(data: DataConfig) -> str:
    return ".npy" if data.tokens else ".png"


def samples_file(folder: RunFolder, data: DataConfig) -> Path:
    return folder.path / f"samples{samples_suffix(data)}"


def save_pictures(run: Run | Cascade, validation: Split, preview: Preview | None) -> None:
    samples = preview.sample(run.weights) if preview and isinstance(run, Run) else fixed_samples(run, validation)
    with hosts.together():
        if hosts.is_first():
            curves_figure([run.folder.path]).savefig(curve := io.BytesIO())
            write_whole(run.folder.path / "curve.png", curve.getvalue())
            write_whole(samples_file(run.folder, run.config.data), samples)


def fixed_samples(run: Run | Cascade, validation: Split) -> bytes:
    """The content of a run's file of samples."""
    file = io.BytesIO()
    if run.alphabet.tokens:
        given: dict[str, Any] = run.given(examples := validation.spread(16)[:])
        np.save(file, run.sample(len(examples["images"]), **given))
    else:
        first_samples(run, validation).save(file, "png")
    return file.getvalue()


def curves_figure(paths: Sequence[str | Path]) -> Figure:
    """The runs may be still training, or have no checkpoint."""
    runs, names = {}, [Path(path).absolute().name for path in paths]
    for path, name in zip(paths, names if len(set(names)) == len(names) else map(str, paths), strict=True):
        folders = {name: (whole := folder_of(path))}
        if whole.is_cascade:
            folders = {f"{name}, {own.path.name}": own for own in stage_folders(whole) if own.begun} or folders
        for title, folder in folders.items():
            augmented = read_toml(folder.config_file).get("model.augmentation", 0) > 0
            runs[title + " (augmented)" * augmented] = read_metrics(folder.path)
    return plot_progress(runs, Figure(figsize=(10, 3.8), dpi=130, layout="constrained"))


def first_samples(run: Run | Cascade, validation: Split) -> Image.Image:
    """A row has one real image's conditioning, or one class. With neither there is one block of samples."""
    greys = run.alphabet.greys
    if run.conditioners.keys() <= {"labels"}:
        names, each = run.classes[:10], 8 if isinstance(run, Cascade) else 4
        samples = run.sample(each * (len(names) or 4), labels=np.repeat(names, each) if names else None)
        return contact_sheet(greys(samples), names)
    truths, given = greys((examples := validation.spread(4)[:])["images"]), run.given(examples)
    repeated: dict[str, Any] = {keyword: array.repeat(4, 0) for keyword, array in given.items()}
    if "sources" not in given:
        samples, beside = run.sample(4 * len(truths), **repeated), Beside({}, {"truth": truths})
    else:
        samples = run.upscale(**repeated)
        beside = beside_bicubic(greys(given["sources"]), run.conditioners["sources"].upscale_factor, truths)
    return contact_sheet(greys(samples), [""] * len(truths), beside)
