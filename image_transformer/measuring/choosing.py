"""Which images a run is measured on. Unless asked for, none is one that it was trained on."""

import io
from contextlib import redirect_stderr, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from image_transformer.config import DataConfig, ImageShape
from image_transformer.data.dataset import Dataset, Split
from image_transformer.data.finding import is_array, is_tfds
from image_transformer.data.loading import open_dataset
from image_transformer.data.names import SPLIT_NAMES, SPLITS, as_text
from image_transformer.errors import UserError, require
from image_transformer.messages import say
from image_transformer.trained.run import Run
from image_transformer.training.folder import RunFolder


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
    if not data and config.source.startswith("tfds:"):
        from image_transformer.data.tfds import require_at_hand  # slow to import

        require_at_hand(config.source, config.data_dir)
    dataset = open_for(run.folder, config, run.image_shape, own=config == run.config.data)
    changed = dataset.fingerprint != run.folder.record["data"]["fingerprint"]
    if changed and config == run.config.data:
        say(f"{dataset.source} has changed since the run was trained on it.")
    elif changed and "all" in dataset.given and not split:
        name = "all"
    return HeldOut(as_text(dataset.source), split_title(config, dataset, name), dataset.split(name))


def is_legacy(folder: RunFolder) -> bool:
    return "rules" not in folder.record["data"]


def open_for(
    folder: RunFolder, config: DataConfig, shape: ImageShape | None, own: bool = False, child: bool = False
) -> Dataset:
    """Data as a stored run must see it: its `own`, wherever that now lies, by the rules that it was trained under.

    Its `child` keeps those rules, and so the held-out images, unless they misread the data.
    """
    if not is_legacy(folder):
        # An ancestor may be a legacy run.
        return open_dataset(config, shape, aliases="init_from" in folder.record, relit=True)
    if own:
        return open_dataset(config, shape, legacy=True)

    def if_own() -> Dataset | None:
        with suppress(UserError), redirect_stderr(io.StringIO()):  # or each note would be said twice
            dataset = open_dataset(config, shape, legacy=True)
            return dataset if dataset.fingerprint == folder.record["data"]["fingerprint"] else None
        return None

    try:
        dataset = open_dataset(config, shape, aliases=True)
    except UserError:
        if former := if_own():
            return former
        raise
    marks = folder.training_hashes()
    planes = is_array(Path(dataset.source)) and len(dataset.first) == 1  # which the legacy rules took for pictures
    if (planes or any(split.among(marks).any() for split in dataset.given.values())) and (former := if_own()):
        if child and not same_pictures(former, dataset):
            return dataset
        say(f"{former.source} is the data that {folder.path} was trained on, so it is read and split as it was then.")
        return former
    return dataset


def same_pictures(first: Dataset, second: Dataset) -> bool:
    """Whether two readings, both with aliases, give the same pictures in the same splits and classes."""
    return (first.classes, first.given.keys()) == (second.classes, second.given.keys()) and all(
        np.array_equal(np.unique(split.aliases[:, 1]), np.unique(second.given[name].aliases[:, 1]))
        for name, split in first.given.items()
    )


def unseen(trained_on: np.ndarray, title: str, images: Split) -> tuple[str, Split]:
    """The title says what was left out, or that nothing new was there to score."""
    seen = images.among(trained_on)
    if seen.all():
        require(title != "all", "The run was trained on every one of these images. To score them, use --split all.")
        say(f"The weights were trained on all that is scored ({title}), so the score is not a held-out one.")
        return f"{title}, all trained on", images
    if seen.any():
        say(f"The weights were trained on {seen.sum():,} of the {images.counted()} ({title}), so only the rest count.")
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
