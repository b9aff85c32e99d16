"""Splits of images, and the rules that keep held-out images out of training."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from image_transformer.config import ImageShape
from image_transformer.data.source import WatchedFile
from image_transformer.errors import require
from image_transformer.messages import say

SPLITS = ("train", "validation", "test")
SPLIT_NAMES = {name: name for name in SPLITS} | {"training": "train", "testing": "test"}
SPLIT_NAMES |= dict.fromkeys(("val", "valid"), "validation")
BUCKETS = 25  # a carved-out split is one of these, 4% of the images


def pixel_hashes(images: Iterable[np.ndarray]) -> np.ndarray:
    return np.fromiter((int.from_bytes(hashlib.sha256(image.tobytes()).digest()[:8]) for image in images), np.uint64)


@dataclass(frozen=True)
class Split:
    """Some rows of an array of images, which is never copied whole."""

    images: np.ndarray  # uint8 [all, height, width, channels]
    rows: np.ndarray  # [count]
    hashes: np.ndarray  # uint64 [count], of each picture's pixels as stored, before it is resized or cut up
    labels: np.ndarray  # int32 [count]: a place in `classes`, or -1
    classes: tuple[str, ...] = ()
    file: WatchedFile | None = None

    @classmethod
    def of(cls, images: np.ndarray) -> "Split":
        return cls(images, np.arange(len(images)), pixel_hashes(images), np.full(len(images), -1, np.int32))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, indices: np.ndarray | slice) -> dict[str, np.ndarray]:
        if self.file:
            self.file.require_unchanged()
        return {"images": self.images[self.rows[indices]], "labels": self.labels[indices]}

    def subset(self, which: np.ndarray | slice) -> "Split":
        return replace(self, rows=self.rows[which], hashes=self.hashes[which], labels=self.labels[which])

    def spread(self, count: int) -> "Split":
        """At most `count` images from all over the split, which may be sorted by class."""
        return self.subset(np.linspace(0, len(self) - 1, min(count, len(self))).astype(int))

    @property
    def classes_present(self) -> list[str]:
        return [self.classes[label] for label in np.unique(self.labels) if label >= 0]

    def numbered(self, classes: Sequence[str], where: str, optional: bool = False) -> "Split":
        """With each label as its name's place among a model's classes."""
        missing = (self.labels < 0).sum()
        require(
            optional or not missing,
            f"The model needs labels, and {missing:,} of the {len(self):,} images in {where} have none. "
            "Give each class a subfolder, or the arrays a `label`.",
        )
        numbers = {name: number for number, name in enumerate(classes)}
        unknown = [name for name in self.classes_present if name not in numbers]
        require(not unknown, f"The model has no class {listed(unknown)}, as {where} does. It has {listed(classes)}.")
        table = np.array([numbers.get(name, -1) for name in self.classes] + [-1], np.int32)
        return replace(self, labels=table[self.labels], classes=tuple(classes))


def listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:10])) + (f" and {len(names) - 10:,} more" if len(names) > 10 else "")


@dataclass(frozen=True)
class Dataset:
    source: str  # as a config names it, with any path absolute
    given: dict[str, Split]  # the splits that the source has; images with no split are under "all"

    @property
    def first(self) -> Split:
        return self.given.get("train") or next(iter(self.given.values()))

    @property
    def image_shape(self) -> ImageShape:
        height, width, channels = self.first.images.shape[1:]
        return height, width, channels

    @property
    def classes(self) -> tuple[str, ...]:
        return self.first.classes

    @property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for name, split in sorted(self.given.items()):
            digest.update(name.encode() + split.hashes.astype("<u8").tobytes() + split.labels.astype("<i4").tobytes())
        return digest.hexdigest()[:16]

    def split(self, name: str) -> Split:
        """One split, or "all" of a source that has none."""
        if name in self.given and name != "train":
            return self.given[name]
        require(name != "all", f"{self.source} has splits, so name one: {' or '.join(self.given)}.")
        return self.splits()[name]

    def splits(self) -> dict[str, Split]:
        """Training, validation and test images, with no copy of a held-out image among the first."""
        splits = {"train" if name == "all" else name: split for name, split in self.given.items()}
        require("train" in splits, f"{self.source} has no train split, only {' and '.join(splits)}.")
        for first, second in combinations([name for name in SPLITS if name in splits], 2):
            copies = np.isin(splits[first].hashes, splits[second].hashes)
            if copies.any():
                outcome = ", and are not trained on" if first == "train" else ""
                say(f"{copies.sum():,} {first} images are exact duplicates of {second} images{outcome}.")
            if first == "train":
                require(not copies.all(), f"Every training image of {self.source} is also in its {second} split.")
                splits[first] = splits[first].subset(~copies)

        # An image's own hash decides, so copies stay together and adding images moves none out of training.
        for bucket, name in enumerate(("validation", "test")):
            if name not in splits:
                pool = splits["train"]
                carved = pool.hashes % BUCKETS == bucket
                if not carved.any() or carved.all():  # a very small set
                    carved = pool.hashes == pool.hashes.min()
                require(not carved.all(), f"{self.source} has too few different images to hold out a {name} split.")
                splits |= {"train": pool.subset(~carved), name: pool.subset(carved)}
                say(f"{self.source} has no {name} split, so {carved.sum():,} training images are held out as one.")
        return splits
