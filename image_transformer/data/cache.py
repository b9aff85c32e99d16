"""Files derived from a source, built once for each state of it and never seen half-written."""

import hashlib
import os
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO

import filelock

from image_transformer.errors import UserError
from image_transformer.files import cache_root

VERSION = 2  # raise it whenever the same source would now give other pixels or hashes


def short_hash(text: str) -> str:
    return hashlib.sha256(ascii((VERSION, text)).encode()).hexdigest()[:20]


def lock(home: Path) -> AbstractContextManager[object]:
    try:
        home.mkdir(parents=True, exist_ok=True)
        return filelock.FileLock(home.with_suffix(".lock")).acquire()
    except (OSError, NotImplementedError) as error:  # some network mounts have no locks
        raise UserError(
            f"Cannot lock a file in the cache {cache_root()}: {error}.\n"
            "Set IMAGE_TRANSFORMER_CACHE to a folder that you can write to, on a local disk."
        ) from error


def cached(source: str, stamp: str, kind: str, write: Callable[[BinaryIO], object]) -> Path:
    """The file of this kind for the source as it now is. Those of its earlier states are deleted."""
    home = cache_root() / "data" / short_hash(source)
    path = home / short_hash(stamp) / short_hash(kind)
    if path.exists():
        return path
    with lock(home):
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
