"""Splits of images, and the fixed rule that carves out the missing ones."""

import hashlib
from dataclasses import dataclass, replace

import numpy as np

from image_transformer.errors import require
from image_transformer.messages import say

SPLITS = ("train", "validation", "test")
BUCKETS = 50  # a carved-out split is one of these, 2% of the images


@dataclass(frozen=True)
class Split:
    """Some rows of an array of images, which is never copied whole."""

    images: np.ndarray  # uint8 [all, height, width, channels]
    rows: np.ndarray  # [count]
    hashes: np.ndarray  # uint64 [count], of each image's pixels

    @classmethod
    def of(cls, images: np.ndarray) -> "Split":
        digests = b"".join(hashlib.sha256(image.tobytes()).digest()[:8] for image in images)
        return cls(images, np.arange(len(images)), np.frombuffer(digests, "<u8"))

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, indices: np.ndarray | slice) -> dict[str, np.ndarray]:
        return {"images": self.images[self.rows[indices]]}

    def subset(self, which: np.ndarray | slice) -> "Split":
        return replace(self, rows=self.rows[which], hashes=self.hashes[which])

    def spread(self, count: int) -> "Split":
        """At most `count` images from all over the split, which may be sorted by class."""
        return self.subset(np.linspace(0, len(self) - 1, min(count, len(self))).astype(int))


@dataclass(frozen=True)
class Dataset:
    source: str  # as a config names it, with any path absolute
    given: dict[str, Split]  # the splits that the source has; images with no split are under "all"

    def __post_init__(self) -> None:
        for name, split in self.given.items():
            require(len(split), f"The {name} split of {self.source} has no images.")
        shapes = {name: split.images.shape[1:] for name, split in self.given.items()}
        require(len(set(shapes.values())) == 1, f"The splits of {self.source} differ in image shape: {shapes}.")

    @property
    def image_shape(self) -> tuple[int, int, int]:
        height, width, channels = next(iter(self.given.values())).images.shape[1:]
        return height, width, channels

    @property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for name, split in sorted(self.given.items()):
            digest.update(name.encode() + split.hashes.tobytes())
        return digest.hexdigest()[:16]

    def splits(self) -> dict[str, Split]:
        """Training, validation and test images.

        An image's own hash decides whether it is carved out, so that copies stay together and no image
        changes sides when others are added.
        """
        splits = {"train" if name == "all" else name: split for name, split in self.given.items()}
        require("train" in splits, f"{self.source} has no train split, only {' and '.join(splits)}.")
        for bucket, name in enumerate(("validation", "test")):
            if name in splits:
                continue
            pool = splits["train"]
            carved = pool.hashes % BUCKETS == bucket
            if not carved.any():  # a very small set
                carved = pool.hashes == pool.hashes.min()
            require(not carved.all(), f"{self.source} has too few different images to hold out a {name} split.")
            splits |= {"train": pool.subset(~carved), name: pool.subset(carved)}
            say(f"{self.source} has no {name} split, so {carved.sum():,} training images are held out as one.")
        return splits
