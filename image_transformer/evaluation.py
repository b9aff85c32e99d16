"""A run's score on held-out images."""

import io
import math
from dataclasses import dataclass, replace

import numpy as np

from image_transformer.data.dataset import SPLITS, Dataset, Split
from image_transformer.data.sources import open_dataset
from image_transformer.errors import require
from image_transformer.messages import progress, say
from image_transformer.pictures import to_picture
from image_transformer.run import Run

TRAINED_ON = "training_hashes.npy"  # in a run folder


@dataclass(frozen=True)
class Score:
    bits_per_dim: float
    standard_error: float | None  # of the mean over images; one image has none
    images: int
    data: str
    split: str
    step: int

    def __str__(self) -> str:
        error = "" if self.standard_error is None else f" ± {self.standard_error:.4f}"
        return (
            f"{self.bits_per_dim:.4f}{error} bits/dim on {self.images:,} images "
            f"({self.data}, split {self.split}), at step {self.step:,}"
        )


def evaluate(
    run: Run,
    data: str | None = None,
    split: str | None = None,
    limit: int | None = None,
    batch_size: int | None = None,
) -> Score:
    """Exact bits/dim on a split, or on its first `limit` images. The default is the run's own test split."""
    require(limit is None or limit >= 1, f"The limit must be at least 1, not {limit}.")
    require(split in (None, *SPLITS), f"The split is one of {', '.join(SPLITS)}, not {split!r}.")
    dataset = open_dataset(replace(run.config.data, source=data) if data else run.config.data)
    require(
        dataset.image_shape == run.image_shape,
        f"The run models images of shape {run.image_shape}, but {dataset.source} has {dataset.image_shape}.",
    )
    if not data and dataset.fingerprint != run.folder.record["data"]["fingerprint"]:
        say(f"{dataset.source} has changed since the run was trained on it.")
    split = split or "test"
    images = dataset.given[split] if split in dataset.given and split != "train" else dataset.splits()[split]
    images = images.subset(slice(limit))
    seen = np.isin(images.hashes, np.load(run.folder.path / TRAINED_ON)).sum()
    if seen and split != "train":
        say(f"{seen:,} of these images are also among those that the run was trained on.")
    return score(run, dataset, split, images, batch_size)


def score(run: Run, dataset: Dataset, split: str, images: Split, batch_size: int | None = None) -> Score:
    means = []
    with progress("Scoring", len(images)) as bar:
        for bits in run.bits_in_batches(lambda indices: images[indices]["images"], len(images), batch_size):
            means.append(bits.mean((1, 2, 3), dtype=np.float64))
            bar.update(len(bits))
    each = np.concatenate(means)
    error = float(each.std(ddof=1)) / math.sqrt(len(each)) if len(each) > 1 else None
    return Score(float(each.mean()), error, len(each), dataset.source, split, run.step)


def png_bits_per_dim(images: np.ndarray) -> float:
    """With each image as an optimised file of its own, header included."""
    files = io.BytesIO()
    for image in images:
        to_picture(image).save(files, "png", optimize=True)
    return 8 * files.tell() / images.size
