"""Splits of images, the hashes by which a picture is known again, and the rules that keep held-out ones apart."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import combinations
from typing import Any, TypeVar

import numpy as np
from PIL import Image

from image_transformer.data.alphabet import USUAL, Alphabet
from image_transformer.data.source import ImageShape, WatchedFile
from image_transformer.data.splits import SPLITS, hold_out, listed
from image_transformer.messages import counted, require, say

AnyArray = TypeVar("AnyArray", bound=Any)  # NumPy's or JAX's
ALIASES = 5  # how many hashes `aliases_of` gives


def with_channels(pixels: np.ndarray, channels: int) -> np.ndarray:
    """The pixels as grey or RGB, with any alpha laid over white."""
    if pixels.shape[2] == channels:
        return pixels
    if pixels.shape[2] == 1:
        return np.concatenate([pixels] * 3, 2)
    picture = Image.fromarray(pixels)
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return np.atleast_3d(np.asarray(picture.convert("L" if channels == 1 else "RGB")))


def square_sums(images: Any, factor: int) -> Any:
    *counts, height, width, channels = images.shape
    squares = images.reshape(*counts, height // factor, factor, width // factor, factor, channels)
    return squares.sum(-4, np.int32).sum(-2)


def shrink(images: AnyArray, factor: int) -> AnyArray:
    """Area down-sampling makes the training pairs of super-resolution: it takes the rounded mean of each square."""
    return ((2 * square_sums(images, factor) + factor**2) // (2 * factor**2)).astype(np.uint8)


def hash_of(pixels: np.ndarray) -> int:
    return int.from_bytes(hashlib.sha256(pixels.tobytes()).digest()[:8])


def identity_of(pixels: np.ndarray) -> int:
    return hash_of(with_channels(pixels, 3))


def aliases_of(pixels: np.ndarray, legacy_pixels: np.ndarray) -> tuple[int, ...]:
    """The hashes that a legacy run may hold for this picture: as it is stored now, and as RGB, RGBA, L and LA."""
    rgb = with_channels(pixels, 3)
    opaque, identity = np.full_like(rgb[..., :1], 255), hash_of(rgb)
    is_grey = all((part == part[..., :1]).all() for part in (rgb[0], rgb))  # one row settles it for most pictures
    greys = [hash_of(rgb[..., 0]), hash_of(np.dstack([rgb[..., 0], opaque]))] if is_grey else [identity] * 2
    stored = identity if legacy_pixels is rgb else hash_of(legacy_pixels)
    return stored, identity, hash_of(np.asarray(Image.fromarray(rgb).convert("RGBA"))), *greys


RULES = 2  # what a run's record calls today's rules for reading data
BUCKETS = 25  # a carved-out split is one of these, 4% of the pictures,
SMALL_SET, SMALL_SET_BUCKETS = 500, 4  # or four of them where there are fewer pictures than this
REGIONS = {"train": 1, "validation": 2, "test": 3}  # of a picture that is shared out; 0 is a whole picture


@dataclass(frozen=True)
class Split:
    """Some rows of an array of images, which is never copied whole."""

    images: np.ndarray  # uint8 [all, height, width, channels]
    rows: np.ndarray  # [count]
    hashes: np.ndarray  # uint64 [count], of each picture's pixels as read, before it is resized or cut up
    labels: np.ndarray  # int32 [count]: a place in `classes`, or -1
    regions: np.ndarray  # uint8 [count]: the part of its picture that a patch is from
    aliases: np.ndarray  # uint64 [count, any number]: other hashes by which a stored run may know each picture
    classes: tuple[str, ...] = ()
    file: WatchedFile | None = None
    patches: bool = False
    factors: tuple[int, ...] = ()  # by which the images are shrunk in turn, as they are read
    alphabet: Alphabet = USUAL  # to which they are brought first
    at_full_contrast: bool = False  # for looking at them, and not for the model
    origin: Any = None  # the Source and the Recipe, by which the pictures can be read again whole

    @classmethod
    def of(cls, images: np.ndarray, identity: Callable[[np.ndarray], int] = identity_of) -> "Split":
        count, hashes = len(images), np.fromiter(map(identity, images), np.uint64)
        labels, regions = np.full(count, -1, np.int32), np.zeros(count, np.uint8)
        return cls(images, np.arange(count), hashes, labels, regions, np.empty((count, 0), np.uint64))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, indices: np.ndarray | slice) -> dict[str, np.ndarray]:
        if self.file:
            self.file.require_unchanged()
        return {"images": self.as_read(self.images[self.rows[indices]]), "labels": self.labels[indices]}

    def as_read(self, stored: np.ndarray) -> np.ndarray:
        images = reduce(shrink, self.factors, self.alphabet.quantised(stored))
        return self.alphabet.greys(images) if self.at_full_contrast else images

    def subset(self, which: np.ndarray | slice) -> "Split":
        columns = ("rows", "hashes", "labels", "regions", "aliases")
        return replace(self, **{name: getattr(self, name)[which] for name in columns})

    def counted(self, count: int | None = None, kind: str = "") -> str:
        """A count in words, such as "40 training patches". It is that of the whole split unless given."""
        one, many = ("patch", "patches") if self.patches else ("image", "images")
        return counted(len(self) if count is None else count, f"{kind} {one}".strip(), f"{kind} {many}".strip())

    @property
    def marks(self) -> np.ndarray:
        """What a run stores of the images that it trains on: a hash for each picture, or for each region of one."""
        return self.hashes + self.regions

    @property
    def identities(self) -> np.ndarray:
        """The marks by today's rules, also where the hashes are legacy ones."""
        return self.aliases[:, 1] + self.regions if self.aliases.size else self.marks

    def among(self, marks: np.ndarray) -> np.ndarray:
        """Which images may share pixels with those that have these marks."""
        known = np.column_stack([self.hashes, self.aliases])
        found = np.asarray(np.isin(known, marks).any(1))
        for region in REGIONS.values():
            found |= np.isin(self.regions, (0, region)) & np.isin(known + np.uint64(region), marks).any(1)
        return found

    def spread(self, count: int) -> "Split":
        """Take at most `count` images from all over the split, which may be sorted by class."""
        return self.subset(np.linspace(0, len(self) - 1, min(count, len(self))).astype(int))

    @property
    def classes_present(self) -> list[str]:
        return [self.classes[label] for label in np.unique(self.labels) if label >= 0]

    def numbered(self, classes: Sequence[str], where: str, optional: bool = False) -> "Split":
        """The split with each label as its name's place among a model's classes."""
        missing = (self.labels < 0).sum()
        have = "has" if missing == 1 else "have"
        require(
            optional or not missing,
            f"The model needs labels, and {missing:,} of the {self.counted()} in {where} {have} none. "
            "Give each class a subfolder, or the arrays a `label`.",
        )
        numbers = {name: number for number, name in enumerate(classes)}
        unknown = [name for name in self.classes_present if name not in numbers]
        require(not unknown, f"The model has no class {listed(unknown)}, as {where} does. It has {listed(classes)}.")
        table = np.array([numbers.get(name, -1) for name in self.classes] + [-1], np.int32)
        return replace(self, labels=table[self.labels], classes=tuple(classes))


@dataclass(frozen=True)
class Dataset:
    source: str  # as a config names it, with any path absolute
    given: dict[str, Split]  # the splits that the source has; images with no split are under "all"
    legacy: bool = False

    @property
    def first(self) -> Split:
        return self.given.get("train") or next(iter(self.given.values()))

    @property
    def image_shape(self) -> ImageShape:
        height, width, channels = self.first[:0]["images"].shape[1:]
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
        others = " and ".join(splits)
        require("train" in splits, f"{self.source} has no train split, only {others}. Put the training images in one.")
        for first, second in combinations([name for name in SPLITS if name in splits], 2):
            copies = np.isin(splits[first].hashes, splits[second].hashes)
            if count := copies.sum():
                are = "is an exact duplicate" if count == 1 else "are exact duplicates"
                outcome = ", and so not trained on" if first == "train" else ""
                say(f"{splits[first].counted(count, first)} {are} of {second} images{outcome}.")
            if first == "train":
                require(not copies.all(), f"Every training image of {self.source} is also in its {second} split.")
                splits[first] = splits[first].subset(~copies)

        missing = [name for name in SPLITS if name not in splits]
        pictures = len(np.unique(splits["train"].hashes)) if missing else 0
        for name in missing:
            pool = splits["train"]
            carved = carve_legacy(pool, name) if self.legacy else carve(pool, name, pictures)
            require(
                not carved.all(),
                f"{self.source} has too few different images to hold out a {name} split. "
                'It takes three, or one large picture with data.fit = "patches".',
            )
            splits |= {"train": pool.subset(~carved), name: pool.subset(carved)}
            where = ", from a band of each picture" * bool(pool.regions.any())
            say(f"{self.source} has no {name} split, so one is held out: {splits[name].counted()}{where}.")
        return splits


def carve(pool: Split, name: str, pictures: int) -> np.ndarray:
    """Which images to hold out. A picture's own hash decides, so copies stay together and new files disturb little."""
    whole = np.unique(pool.hashes[pool.regions == 0])
    # Validation takes the even buckets in turn and test the odd ones, so a larger share holds the smaller.
    turn, side = np.divmod((whole % BUCKETS).astype(int), 2)
    place = np.where(side == (name == "test"), turn, BUCKETS - turn)
    count = (place < (SMALL_SET_BUCKETS if pictures < SMALL_SET else 1)).sum()
    if not pool.regions.any():  # chance must not leave a split too small to tell anything
        count = np.clip(count, np.clip(pictures // 10, 1, 16), max(pictures // 3, 1))
    return hold_out(pool.hashes, whole, count, place) | (pool.regions == REGIONS[name])


def carve_legacy(pool: Split, name: str) -> np.ndarray:
    carved = pool.hashes % BUCKETS == (name == "test")
    return carved if carved.any() and not carved.all() else pool.hashes == pool.hashes.min()
