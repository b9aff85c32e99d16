"""What every reader shares: the [data] table, a split as it is stored, and the cache of what is derived from it."""

import hashlib
import math
import os
import shutil
import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, BinaryIO, Literal, NamedTuple

import filelock
import numpy as np

from image_transformer.data.alphabet import MOST_CODES, Alphabet
from image_transformer.files import cache_root
from image_transformer.messages import UserError, require
from image_transformer.settings import Count, Range, Table

ImageShape = tuple[int, int, int]  # height, width, channels
NOT_INCLUDED = "(not included)"  # an export has this in place of a path
CACHE_VERSION = 2  # raise it whenever the same source would now give other pixels or hashes


class DataConfig(Table):
    section = "data"
    source: str = "photos"
    size: Count | None = None  # unless set: the images' own if they share a small one, and otherwise 32
    width: Count | None = None  # for images that are not square; size is then the height
    channels: int | None = None  # unless set: 1 if every image is grey, and otherwise 3
    levels: Annotated[int, Range(2, MOST_CODES + 1)] = 256  # how many values a channel can take
    tokens: bool = False  # the values are a tokeniser's codes, and are taken as they are
    fit: Literal["resize", "patches", "celeba"] = "resize"
    patches_per_image: Count = 256  # at most
    shrink: tuple[Annotated[int, Range(2)], ...] | None = None  # the images are then shrunk by each factor in turn
    # TFDS keeps its data in this folder, and takes splits in its own notation, such as "train[:90%]".
    data_dir: str | None = None
    train_split: str | None = None
    validation_split: str | None = None
    test_split: str | None = None

    def check(self) -> None:
        require(self.source, "data.source is empty. Name the data, such as photos or a folder.")
        require(self.size or not self.width, "data.width needs data.size, the height.")
        if self.tokens:
            require(
                self.fit == "resize" and not self.shrink,
                "Codes are taken as they are, with no data.fit or data.shrink.",
            )
            require((self.channels or 1) >= 1, f"data.channels must be at least 1, not {self.channels}.")
        else:
            require(self.channels in (None, 1, 3), f"data.channels is 1 or 3, not {self.channels}.")
            require(
                self.levels <= 256, "Images have at most 256 levels. For a tokeniser's codes, set data.tokens = true."
            )

    @property
    def alphabet(self) -> Alphabet:
        return Alphabet(self.levels, self.tokens)


def image_shape_of(data: DataConfig) -> ImageShape:
    """Made-up images are like CIFAR-10's, unless the config says otherwise."""
    factor = math.prod(data.shrink or ())
    return (
        (data.size or 32) // factor,
        (data.width or data.size or 32) // factor,
        data.channels or (1 if data.tokens else 3),
    )


class Item(NamedTuple):
    name: str  # for messages
    content: Path | bytes | np.ndarray  # an image file, such a file's bytes, or numbers, [height, width, channels]
    label: int = -1


@dataclass(frozen=True)
class Source:
    name: str  # for messages, and to find its cache
    stamp: str  # changes whenever the images do
    count: int
    nbytes: int
    items: Callable[[], Iterable[Item]]
    classes: tuple[str, ...] = ()
    shape: ImageShape | None = None  # if known without looking at every item
    arrays: tuple[np.ndarray, np.ndarray] | None = None  # the images and their labels, if they are stored as arrays
    file: Path | None = None  # in which those arrays lie


def stamp_of(paths: Iterable[Path]) -> tuple[str, int]:
    """A stamp, and the files' total size. Change times catch a file replaced by one of the same size and date."""
    digest, nbytes = hashlib.sha256(), 0
    for path in paths:
        status = path.stat()
        digest.update(ascii((str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)).encode())
        nbytes += status.st_size
    return digest.hexdigest(), nbytes


class WatchedFile:
    """A user's file that is mapped into memory. Were it rewritten, its images would silently change."""

    def __init__(self, path: Path) -> None:
        self.path, self.descriptor = path, os.open(path, os.O_RDONLY)  # which follows the file if it is moved
        weakref.finalize(self, os.close, self.descriptor)
        self.at_first = self.status()

    def status(self) -> tuple[int, int]:
        status = os.fstat(self.descriptor)
        return status.st_size, status.st_mtime_ns

    def require_unchanged(self) -> None:
        same = self.status() == self.at_first
        require(same, f"{self.path} was changed while in use. Restore it to resume, or use a new --out.")


def short_hash(text: str) -> str:
    return hashlib.sha256(ascii((CACHE_VERSION, text)).encode()).hexdigest()[:20]


def cache_lock(home: Path) -> AbstractContextManager[object]:
    try:
        home.mkdir(parents=True, exist_ok=True)
        return filelock.FileLock(home.with_suffix(".lock")).acquire()
    except (OSError, NotImplementedError) as error:  # some network mounts have no locks
        raise UserError(
            f"Cannot lock a file in the cache {cache_root()}: {error}.\n"
            "Set IMAGE_TRANSFORMER_CACHE to a folder that you can write to, on a local disk."
        ) from error


def cached(source: str, stamp: str, kind: str, write: Callable[[BinaryIO], object]) -> Path:
    """The file of this kind for the source as it now is, never half-written. Those of earlier states are deleted."""
    home = cache_root() / "data" / short_hash(source)
    path = home / short_hash(stamp) / short_hash(kind)
    if path.exists():
        return path
    with cache_lock(home):
        if not path.exists():  # another process may have built it meanwhile
            for stale in set(home.iterdir()) - {path.parent}:
                shutil.rmtree(stale, ignore_errors=True)
            path.parent.mkdir(exist_ok=True)
            partial = path.with_name("partial")  # one name, so what a killed process left is written over
            try:
                with partial.open("wb") as file:
                    write(file)
                    file.flush()
                    os.fsync(file.fileno())
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
    return path
