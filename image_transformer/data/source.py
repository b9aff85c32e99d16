"""One split as it is stored, in the terms that every reader shares."""

import hashlib
import os
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from image_transformer.config import ImageShape
from image_transformer.errors import require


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
        require(
            self.status() == self.at_first,
            f"{self.path} was changed while in use. Restore it to resume, or use a new --out.",
        )
