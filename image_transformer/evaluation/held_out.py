"""Which real images a run is measured on. Unless asked for, none is one that it was trained on."""

import io
import math
import os
from contextlib import redirect_stderr, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from image_transformer.cascade import Cascade
from image_transformer.data.dataset import Dataset, Split
from image_transformer.data.folders import is_array, is_tfds
from image_transformer.data.loading import FEW_PICTURES, open_dataset
from image_transformer.data.preparing import identify
from image_transformer.data.source import DataConfig, ImageShape
from image_transformer.data.splits import SPLIT_NAMES, SPLITS, as_text
from image_transformer.messages import UserError, require, say
from image_transformer.run import Run
from image_transformer.training.batches import Arrays
from image_transformer.training.folder import RunFolder
from image_transformer.training.runs import leave_out


class HeldOut(NamedTuple):
    source: str
    title: str  # of the split
    images: Split

    def reshrunk(self, factors: tuple[int, ...] | None) -> "HeldOut":
        """The same pictures, at the size of another stage of a cascade."""
        return self._replace(images=replace(self.images, factors=factors or ()))

    def identities(self) -> tuple[list[str], list[str | None]]:
        """Each image's name, which starts inside the data's folder, and its class."""
        folder = Path(self.source) if Path(self.source).is_dir() else Path(self.source).parent
        found = identify(self.images)
        return [as_text(name).replace(f"{folder}{os.sep}", "", 1) for name, _ in found], [own for _, own in found]


def held_out(
    run: Run | Cascade,
    data: str | Path | None,
    split: str | None,
    limit: int | None = None,
    unconditional: bool = False,
    whole: bool = False,
) -> HeldOut:
    """The images to score, with the run's own class numbers. With `whole` they are only listed, and hold no pixels."""
    require(limit is None or limit >= 1, f"The limit must be at least 1, not {limit}.")
    source, title, images = pick_images(run, data, split, whole)
    if not (split or "").lower().startswith(("train", "all")):
        title, images = unseen(run.folder.training_hashes(), title, images)
    where = f"the {title} split of {source}"
    return HeldOut(source, title, labelled_for(run, images.subset(slice(limit)), where, unconditional))


def pick_images(run: Run | Cascade, data: str | Path | None, split: str | None, whole: bool = False) -> HeldOut:
    """The default is the test split, or all of other data that has no splits."""
    config = run.config.data
    if data and str(data) not in (config.source, config.source.rpartition(":")[0]):  # with or without a TFDS version
        config = config.replace(source=str(data), train_split=None, validation_split=None, test_split=None)
    name = SPLIT_NAMES.get(split.lower(), split) if split else "test"
    if name not in ("all", *SPLITS):
        require(is_tfds(config.source), f"The split is train, validation, test or all, not {split!r}.")
        config, name = config.replace(test_split=name), "test"
    if not data and config.source.startswith("tfds:"):
        from image_transformer.data.tfds import require_at_hand  # slow to import

        require_at_hand(config.source, config.data_dir)
    own, shape = config == run.config.data, (0, 0, run.image_shape[2]) if whole else run.image_shape
    dataset = open_for(run.folder, config, shape, own)
    changed = dataset.fingerprint != run.folder.record["data"]["fingerprint"]
    if whole:  # a list of pictures never has the fingerprint of their patches
        changed = dataset.source != run.config.data.source
        in_bands = config.fit == "patches" and name not in dataset.given and len(dataset.first) < FEW_PICTURES
        require(
            changed or not in_bands,
            f"The run held out only bands of the pictures in {dataset.source}. For --native, give others as --data.",
        )
    if changed and own and not whole:
        say(f"{dataset.source} has changed since the run was trained on it.")
    elif changed and "all" in dataset.given and not split:
        name = "all"
    return HeldOut(as_text(dataset.source), split_title(config, dataset, name), dataset.split(name))


def open_for(
    folder: RunFolder, config: DataConfig, shape: ImageShape | None, own: bool = False, child: bool = False
) -> Dataset:
    """Data as a stored run must see it: its `own`, wherever that now lies, by the rules that it was trained under.

    Its `child` keeps those rules, and so the held-out images, unless they misread the data.
    """
    if "rules" in folder.record["data"]:  # this is no legacy run, but an ancestor may be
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
    if seen.all() and title != "all":
        say(f"The weights were trained on all that is scored ({title}), so the score is not a held-out one.")
        return f"{title}, all trained on", images
    rest = leave_out(seen, f"{'patches' if images.patches else 'images'} ({title})", "all")
    return (f"{title} not trained on", images.subset(rest)) if seen.any() else (title, images)


def split_title(config: DataConfig, dataset: Dataset, name: str) -> str:
    """What a figure calls its images, so that none is mistaken for a figure on an official split."""
    carved = name not in dataset.given and name != "train"
    return f"{name}, carved out" if carved else getattr(config, f"{name}_split", None) or name


def labelled_for(run: Run | Cascade, images: Split, where: str, unconditional: bool) -> Split:
    """The images with the run's class numbers. A run that has the label "any" gets that where it lacks the class."""
    if not run.label_names:
        return images
    if not run.conditioners["labels"].guides:
        require(not unconditional, "This run always needs the class: it was trained without model.label_dropout.")
    elif unconditional or (images.labels < 0).any() or not set(images.classes_present) <= set(run.classes):
        if images.classes and not unconditional:
            say(f"Not every image in {where} has one of the run's classes, so all are scored without a label.")
        return replace(images, labels=np.full_like(images.labels, len(run.classes)), classes=())
    return images.numbered(run.classes, where)


CHUNK_VALUES = 2**23  # of training images, held at once


def examples(run: Run | Cascade, count: int, data: str | Path | None = None, split: str | None = None) -> Arrays:
    """At most `count` real images spread over a split, with the inputs of the run's conditioners.

    They are keywords for its calls, as in `run.bits(**examples)`. The default split is the one that `evaluate` scores.
    """
    require(count >= 1, f"The number of images must be at least 1, not {count}.")
    arrays = held_out(run, data, split).images.spread(count)[:]
    return {"images": arrays["images"], **run.given(arrays)}


def nearest_training_images(
    run: Run | Cascade, images: np.ndarray, count: int = 3, data: str | Path | None = None, names: bool = False
) -> tuple[np.ndarray, ...]:
    """Each image's nearest training images, [N, count, H, W, C], and their RMS distances in grey levels.

    With `names`, a third array has their names, [N, count].
    """
    require(count >= 1, f"The number of neighbours must be at least 1, not {count}.")
    run.alphabet.require_pictures("A distance in grey levels")
    training = (chosen := pick_images(run, data, "train")).images
    if not training.among(run.folder.training_hashes()).any():
        say(f"The run was not trained on {data}, so its nearest images say nothing about copying.")
    places, distances = nearest_among(training, run.checked(images), count)
    found = training[places]["images"], distances * run.alphabet.spacing
    if not names:
        return found
    return *found, np.reshape(chosen._replace(images=training.subset(places.ravel())).identities()[0], places.shape)


def nearest_among(others: Split, images: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The places of each image's nearest, [N, count], and their RMS distances."""

    def vectors(images: np.ndarray) -> np.ndarray:
        return images.reshape(len(images), math.prod(images.shape[1:])) - np.float32(128)  # centred, to round less

    wanted, places, squares = vectors(images), np.empty((len(images), 0), int), np.empty((len(images), 0), np.float32)
    for start in range(0, len(others), chunk := max(CHUNK_VALUES // max(wanted.shape), 1)):
        own = vectors(others[start : start + chunk]["images"])
        squares = np.hstack([squares, np.square(own).sum(1) - 2 * (wanted @ own.T)])  # less each image's own square
        places = np.hstack([places, np.tile(start + np.arange(len(own)), (len(images), 1))])
        kept = squares.argpartition(min(count, squares.shape[1] - 1), 1)[:, :count]
        places, squares = np.take_along_axis(places, kept, 1), np.take_along_axis(squares, kept, 1)
    # Measured directly, a copy's distance is exactly zero.
    distances = np.stack([np.square(wanted - vectors(others[own]["images"])).mean(1, float) for own in places.T], 1)
    order = np.lexsort((places, distances))
    return np.take_along_axis(places, order, 1), np.sqrt(np.take_along_axis(distances, order, 1))
