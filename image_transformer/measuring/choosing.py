"""Which images a run is measured on. Unless asked for, none is one that it was trained on."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from image_transformer.config import DataConfig
from image_transformer.data.dataset import SPLIT_NAMES, SPLITS, Dataset, Split
from image_transformer.data.finding import is_tfds
from image_transformer.data.loading import open_dataset
from image_transformer.errors import require
from image_transformer.messages import say
from image_transformer.trained.run import Run


class HeldOut(NamedTuple):
    source: str
    title: str  # of the split
    images: Split


def held_out(
    run: Run, data: str | Path | None, split: str | None, limit: int | None = None, unconditional: bool = False
) -> HeldOut:
    """With the run's labels."""
    require(limit is None or limit >= 1, f"The limit must be at least 1, not {limit}.")
    source, title, images = pick_images(run, data, split)
    if not (split or "").lower().startswith(("train", "all")):
        title, images = unseen(run.folder.training_hashes(), title, images)
    where = f"the {title} split of {source}"
    return HeldOut(source, title, labelled_for(run, images.subset(slice(limit)), where, unconditional))


def pick_images(run: Run, data: str | Path | None, split: str | None) -> HeldOut:
    """By default the test split, or all of other data that has no splits."""
    config = run.config.data
    if data and str(data) not in (config.source, config.source.rpartition(":")[0]):  # with or without a TFDS version
        config = replace(config, source=str(data), train_split=None, validation_split=None, test_split=None)
    name = SPLIT_NAMES.get(split.lower(), split) if split else "test"
    if name not in ("all", *SPLITS):
        require(is_tfds(config.source), f"The split is train, validation, test or all, not {split!r}.")
        config, name = replace(config, test_split=name), "test"
    dataset = open_dataset(config, run.image_shape)
    changed = dataset.fingerprint != run.folder.record["data"]["fingerprint"]
    if changed and config == run.config.data:
        say(f"{dataset.source} has changed since the run was trained on it.")
    elif changed and "all" in dataset.given and not split:
        name = "all"
    return HeldOut(dataset.source, split_title(config, dataset, name), dataset.split(name))


def unseen(trained_on: np.ndarray, title: str, images: Split) -> tuple[str, Split]:
    """The title says what was left out, or that nothing new was there to score."""
    seen = np.isin(images.hashes, trained_on)
    if seen.all():
        require(title != "all", "The run was trained on every one of these images. To score them, use --split all.")
        say(f"The weights were trained on all of the images ({title}), so their score is not a held-out one.")
        return f"{title}, all trained on", images
    if seen.any():
        say(f"The weights were trained on {seen.sum():,} of the images ({title}), so those are left out.")
        return f"{title} not trained on", images.subset(~seen)
    return title, images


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
