"""A run's score on held-out images."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from image_transformer.config import UPSCALING_TEMPERATURE
from image_transformer.data.dataset import Split
from image_transformer.errors import require, require_library
from image_transformer.measuring.choosing import HeldOut, held_out
from image_transformer.measuring.proof import Proof, prove
from image_transformer.measuring.upscaling import Quality, bicubic, quality
from image_transformer.messages import counted, progress
from image_transformer.model.small_image import shrink
from image_transformer.trained.run import Run


@dataclass(frozen=True)
class Upscaling:
    images: int
    temperature: float
    model: Quality
    bicubic: Quality


@dataclass(frozen=True)
class Score:
    bits_per_dim: float
    standard_error: float | None  # of the mean over images; a single picture has none
    images: int
    data: str
    split: str
    step: int
    checkpoint: str  # "best" on validation, "latest", both, or "earlier"
    given: str | None = None  # what the model was told of each image: its "class" or its "small image"
    augmented: bool = False  # in training
    upscaling: Upscaling | None = None
    proof: Proof | None = None
    pictures: int | None = None  # that the images were cut from, if they are patches

    def __str__(self) -> str:
        error = "" if self.standard_error is None else f" ± {self.standard_error:.4f}"
        given = f", given the {self.given}," if self.given else ""
        scored = counted(self.images, "image")
        if self.pictures:
            scored = f"{counted(self.images, 'patch', 'patches')} of {counted(self.pictures, 'picture')}"
        text = f"{self.bits_per_dim:.4f}{error} bits/dim{given} on {scored}"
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
    temperature: float = UPSCALING_TEMPERATURE,
    unconditional: bool = False,
    prove_images: int | None = None,
) -> Score:
    """Exact bits/dim on a split, or on its first `limit` images.

    The default is the test split of the run's own data. Other data is brought to the run's image shape; if it
    has no splits, all of it is scored. Images that the run was trained on are left out, except from "train" and "all".
    A super-resolution run also upscales some images at `temperature`. The first `prove_images` are also compressed.
    """
    require(upscale_images >= 0, f"The number of images to upscale cannot be {upscale_images}.")
    require(prove_images is None or prove_images >= 1, f"--prove needs at least 1 image, not {prove_images}.")
    upscales = run.config.model.conditioning == "small_image" and upscale_images
    if upscales:
        require_library("skimage.metrics", "scikit-image", "SSIM")
    if prove_images:
        require_library("constriction", "constriction", "--prove")
    chosen = held_out(run, data, split, limit, unconditional)
    result, images = score(run, chosen, batch_size), chosen.images
    if upscales:
        result = replace(result, upscaling=upscaling(run, images.spread(upscale_images)[:]["images"], temperature))
    if prove_images:
        first = images[:prove_images]
        result = replace(result, proof=prove(run, first["images"], first["labels"] if run.label_names else None))
    return result


def score(run: Run, chosen: HeldOut, batch_size: int | None = None) -> Score:
    source, split, images = chosen
    each = bits_of_each(run, images, batch_size)
    what = len(each), source, split, run.step, run.checkpoint, given_to(run, images), run.augmented
    pictures = len(np.unique(images.hashes)) if images.patches else None
    return Score(float(each.mean()), standard_error(each, images.hashes), *what, pictures=pictures)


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


def standard_error(each: np.ndarray, hashes: np.ndarray) -> float | None:
    """Of the mean. The patches of one picture, and copies of an image, share a hash and are not independent."""
    pictures = np.bincount(np.unique(hashes, return_inverse=True)[1], each - each.mean())
    return float(pictures.std(ddof=1)) * math.sqrt(len(pictures)) / len(each) if len(pictures) > 1 else None


def upscaling(run: Run, truths: np.ndarray, temperature: float) -> Upscaling:
    factor = run.config.model.upscale_factor
    sources = shrink(truths, factor)
    results = run.upscale(sources, temperature), bicubic(sources, factor)
    return Upscaling(len(truths), temperature, *(quality(result, truths, sources) for result in results))
