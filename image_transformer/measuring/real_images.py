"""A run's real images, for notebooks and scripts."""

from pathlib import Path

import numpy as np

from image_transformer.batching import Arrays
from image_transformer.errors import require
from image_transformer.measuring.choosing import held_out, pick_images
from image_transformer.messages import say
from image_transformer.model.small_image import shrink
from image_transformer.trained.inputs import checked_images
from image_transformer.trained.run import Run

CHUNK_VALUES = 2**23  # of training images, held at once


def examples(run: Run, count: int, data: str | Path | None = None, split: str | None = None) -> Arrays:
    """At most `count` images spread over a split, with any `labels` or `sources` that the run takes.

    They are keywords for its calls, as in `run.bits(**examples)`. The default split is the one that `evaluate` scores.
    """
    require(count >= 1, f"The number of images must be at least 1, not {count}.")
    arrays = held_out(run, data, split).images.spread(count)[:]
    if not run.label_names:
        del arrays["labels"]
    if run.config.model.conditioning == "small_image":
        arrays["sources"] = shrink(arrays["images"], run.config.model.upscale_factor)
    return arrays


def nearest_training_images(
    run: Run, images: np.ndarray, count: int = 3, data: str | Path | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Each image's nearest, [N, count, H, W, C], and their root mean squared distances in grey levels, [N, count]."""
    training = pick_images(run, data, "train").images
    if not training.among(run.folder.training_hashes()).any():
        say(f"The run was not trained on {data}, so its nearest images say nothing about copying.")
    wanted = checked_images(images, run.image_shape).reshape(len(images), -1).astype(np.float64)
    squares, chunk = [], max(CHUNK_VALUES // wanted.shape[1], 1)
    for start in range(0, len(training), chunk):
        others = training[start : start + chunk]["images"].reshape(-1, wanted.shape[1]).astype(np.float64)
        squares.append(np.square(wanted).sum(1)[:, None] - 2 * wanted @ others.T + np.square(others).sum(1))
    distances = np.sqrt(np.concatenate(squares, 1) / wanted.shape[1])
    nearest = distances.argsort(1, kind="stable")[:, :count]
    return training[nearest]["images"], np.take_along_axis(distances, nearest, 1)
