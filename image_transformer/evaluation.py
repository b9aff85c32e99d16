"""A run's score on held-out images."""

import io
import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from image_transformer.config import DataConfig
from image_transformer.data.dataset import SPLIT_NAMES, SPLITS, Dataset, Split
from image_transformer.data.loading import open_dataset
from image_transformer.errors import require
from image_transformer.messages import progress, say
from image_transformer.model.small_image import shrink
from image_transformer.pictures import to_picture
from image_transformer.run import Run
from image_transformer.upscaling import Quality, bicubic, quality

TRAINED_ON = "training_hashes.npy"  # in a run folder


@dataclass(frozen=True)
class Upscaling:
    images: int
    temperature: float
    model: Quality
    bicubic: Quality


@dataclass(frozen=True)
class Score:
    bits_per_dim: float
    standard_error: float | None  # of the mean over images; one image has none
    images: int
    data: str
    split: str
    step: int
    given: str | None = None  # what the model was told of each image: its "class" or its "small image"
    upscaling: Upscaling | None = None

    def __str__(self) -> str:
        error = "" if self.standard_error is None else f" ± {self.standard_error:.4f}"
        given = f", given the {self.given}," if self.given else ""
        text = f"{self.bits_per_dim:.4f}{error} bits/dim{given} on {self.images:,} images"
        text += f" ({self.data}, split {self.split}), at step {self.step:,}"
        if up := self.upscaling:
            text += f"\nUpscaling {up.images:,} of them at temperature {up.temperature:g}: {up.model}"
            text += f"\nBicubic on the same: {up.bicubic}"
        return text


def evaluate(
    run: Run,
    data: str | Path | None = None,
    split: str | None = None,
    limit: int | None = None,
    batch_size: int | None = None,
    upscale_images: int = 256,
    temperature: float = 0.7,
) -> Score:
    """Exact bits/dim on a split, or on its first `limit` images.

    The default is the test split of the run's own data. Other data is brought to the run's image shape; if it
    has no splits, all of it that the run was not trained on is scored. A super-resolution run also upscales some of the
    images at `temperature`.
    """
    require(limit is None or limit >= 1, f"The limit must be at least 1, not {limit}.")
    require(upscale_images >= 0, f"The number of images to upscale cannot be {upscale_images}.")
    dataset, name, images = pick_images(run, str(data) if data else None, split)
    images = images.subset(slice(limit))
    if (seen := trained_on(run, images).sum()) and split != "train":
        say(f"{seen:,} of these images are also among those that the run was trained on.")
    result = score(run, dataset, name, images, batch_size)
    if run.config.model.conditioning == "small_image" and upscale_images:
        return replace(result, upscaling=upscaling(run, images.spread(upscale_images)[:]["images"], temperature))
    return result


def pick_images(run: Run, data: str | None, split: str | None) -> tuple[Dataset, str, Split]:
    config = run.config.data
    if data and data not in (config.source, config.source.rpartition(":")[0]):  # with or without a TFDS version
        config = replace(config, source=data, train_split=None, validation_split=None, test_split=None)
    name = SPLIT_NAMES.get(split.lower(), split) if split else "test"
    if name not in ("all", *SPLITS):
        require(config.source.startswith("tfds:"), f"The split is train, validation, test or all, not {split!r}.")
        config, name = replace(config, test_split=name), "test"
    dataset = open_dataset(config, run.image_shape)
    changed = dataset.fingerprint != run.folder.record["data"]["fingerprint"]
    if changed and config == run.config.data:
        say(f"{dataset.source} has changed since the run was trained on it.")
    elif changed and "all" in dataset.given and not split:
        seen = trained_on(run, dataset.given["all"])
        require(not seen.all(), f"The run was trained on every image of {data}. To score them anyway, use --split all.")
        if seen.any():
            say(f"The run was trained on {seen.sum():,} of these images. They are left out; --split all scores them.")
        return dataset, "all not trained on" if seen.any() else "all", dataset.given["all"].subset(~seen)
    return dataset, split_title(config, dataset, name), dataset.split(name)


def trained_on(run: Run, images: Split) -> np.ndarray:
    return np.isin(images.hashes, np.load(run.folder.path / TRAINED_ON))


def split_title(config: DataConfig, dataset: Dataset, name: str) -> str:
    """What a figure calls its images, so that none is mistaken for a figure on an official split."""
    carved = name not in dataset.given and name != "train"
    return f"{name}, carved out" if carved else getattr(config, f"{name}_split", None) or name


def score(run: Run, dataset: Dataset, split: str, images: Split, batch_size: int | None = None) -> Score:
    given = {"class": "class", "small_image": "small image"}.get(run.config.model.conditioning)
    if run.config.model.label_dropout and not images.classes:
        given, images = None, replace(images, labels=np.full_like(images.labels, run.model.any_class))
    elif run.classes:
        images = images.numbered(run.classes, f"the {split} split of {dataset.source}")
    means = []
    with progress("Scoring", len(images)) as bar:
        for bits in run.bits_in_batches(images.__getitem__, len(images), batch_size):
            means.append(bits.mean((1, 2, 3), dtype=np.float64))
            bar.update(len(bits))
    each = np.concatenate(means)
    error = float(each.std(ddof=1)) / math.sqrt(len(each)) if len(each) > 1 else None
    return Score(float(each.mean()), error, len(each), dataset.source, split, run.step, given)


def upscaling(run: Run, truths: np.ndarray, temperature: float) -> Upscaling:
    factor = run.config.model.upscale_factor
    sources = shrink(truths, factor)
    results = run.upscale(sources, temperature), bicubic(sources, factor)
    return Upscaling(len(truths), temperature, *(quality(result, truths, sources) for result in results))


def png_bits_per_dim(images: np.ndarray) -> float:
    """With each image as an optimised file of its own, header included."""
    files = io.BytesIO()
    for image in images:
        to_picture(image).save(files, "png", optimize=True)
    return 8 * files.tell() / images.size
