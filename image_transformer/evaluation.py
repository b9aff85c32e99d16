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
from image_transformer.proof import Proof, prove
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
    checkpoint: str  # "best" on validation, "latest", both, or "earlier"
    given: str | None = None  # what the model was told of each image: its "class" or its "small image"
    augmented: bool = False  # in training
    upscaling: Upscaling | None = None
    proof: Proof | None = None

    def __str__(self) -> str:
        error = "" if self.standard_error is None else f" ± {self.standard_error:.4f}"
        given = f", given the {self.given}," if self.given else ""
        text = f"{self.bits_per_dim:.4f}{error} bits/dim{given} on {self.images:,} images"
        text += f" ({self.data}, split {self.split}), at step {self.step:,}, the {self.checkpoint} checkpoint"
        text += ", trained with augmentation" * self.augmented
        if up := self.upscaling:
            text += f"\nUpscaling {up.images:,} of them at temperature {up.temperature:g}: {up.model}"
            text += f"\nBicubic on the same: {up.bicubic}"
        return f"{text}\n{self.proof}" if self.proof else text


def evaluate(
    run: Run,
    data: str | Path | None = None,
    split: str | None = None,
    limit: int | None = None,
    batch_size: int | None = None,
    upscale_images: int = 256,
    temperature: float = 0.7,
    unconditional: bool = False,
    prove_images: int | None = None,
) -> Score:
    """Exact bits/dim on a split, or on its first `limit` images.

    The default is the test split of the run's own data. Other data is brought to the run's image shape; if it
    has no splits, all of it that the run was not trained on is scored. A super-resolution run also upscales some of the
    images at `temperature`. The first `prove_images` are also compressed and restored.
    """
    require(upscale_images >= 0, f"The number of images to upscale cannot be {upscale_images}.")
    require(prove_images is None or prove_images >= 1, f"--prove needs at least 1 image, not {prove_images}.")
    dataset, name, images = held_out(run, data, split, limit, unconditional)
    result = score(run, dataset, name, images, batch_size)
    if run.config.model.conditioning == "small_image" and upscale_images:
        result = replace(result, upscaling=upscaling(run, images.spread(upscale_images)[:]["images"], temperature))
    if prove_images:
        first = images[:prove_images]
        result = replace(result, proof=prove(run, first["images"], first["labels"] if run.label_names else None))
    return result


def held_out(
    run: Run, data: str | Path | None, split: str | None, limit: int | None = None, unconditional: bool = False
) -> tuple[Dataset, str, Split]:
    """The data, the split's title, and its images with the run's labels."""
    require(limit is None or limit >= 1, f"The limit must be at least 1, not {limit}.")
    dataset, name, images = pick_images(run, str(data) if data else None, split)
    images = labelled_for(run, images.subset(slice(limit)), f"the {name} split of {dataset.source}", unconditional)
    if (seen := trained_on(run, images).sum()) and split != "train":
        say(f"{seen:,} of these images are also among those that the run was trained on.")
    return dataset, name, images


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


def training_hashes(run: Run) -> np.ndarray:
    return np.load(io.BytesIO((run.folder.path / TRAINED_ON).read_bytes()))


def trained_on(run: Run, images: Split) -> np.ndarray:
    return np.isin(images.hashes, training_hashes(run))


def split_title(config: DataConfig, dataset: Dataset, name: str) -> str:
    """What a figure calls its images, so that none is mistaken for a figure on an official split."""
    carved = name not in dataset.given and name != "train"
    return f"{name}, carved out" if carved else getattr(config, f"{name}_split", None) or name


def labelled_for(run: Run, images: Split, where: str, unconditional: bool) -> Split:
    """With the run's own class numbers. A run that has the label "any" gets that wherever it lacks the class."""
    if not run.label_names:
        return images
    if not run.config.model.label_dropout:
        require(not unconditional, "This run always needs the class: it was trained without model.label_dropout.")
    elif unconditional or (images.labels < 0).any() or not set(images.classes_present) <= set(run.classes):
        if images.classes and not unconditional:
            say(f"Not every image in {where} has one of the run's classes, so all are scored without a label.")
        return replace(images, labels=np.full_like(images.labels, run.model.any_class), classes=())
    return images.numbered(run.classes, where)


def score(run: Run, dataset: Dataset, split: str, images: Split, batch_size: int | None = None) -> Score:
    """The images' labels are already the run's."""
    each = bits_of_each(run, images, batch_size)
    what = len(each), dataset.source, split, run.step, run.checkpoint, given_to(run, images), run.augmented
    return Score(float(each.mean()), standard_error(each), *what)


def bits_of_each(run: Run, images: Split, batch_size: int | None = None) -> np.ndarray:
    """Each image's bits/dim."""
    means = []
    with progress("Scoring", len(images)) as bar:
        for bits in run.bits_in_batches(images.__getitem__, len(images), batch_size):
            means.append(bits.mean((1, 2, 3), dtype=np.float64))
            bar.update(len(bits))
    return np.concatenate(means)


def given_to(run: Run, images: Split) -> str | None:
    given = {"class": "class" if images.classes else None, "small_image": "small image"}
    return given.get(run.config.model.conditioning)


def standard_error(each: np.ndarray) -> float | None:
    return float(each.std(ddof=1)) / math.sqrt(len(each)) if len(each) > 1 else None


def upscaling(run: Run, truths: np.ndarray, temperature: float) -> Upscaling:
    factor = run.config.model.upscale_factor
    sources = shrink(truths, factor)
    results = run.upscale(sources, temperature), bicubic(sources, factor)
    return Upscaling(len(truths), temperature, *(quality(result, truths, sources) for result in results))
