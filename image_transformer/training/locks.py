"""One process at a time in a folder, on a disk or in a bucket."""

import errno
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import filelock

from image_transformer.files import in_a_bucket
from image_transformer.messages import UserError

HEARTBEAT_SECONDS = 5.0


class Taken(UserError):
    def __init__(self, folder: Path) -> None:
        super().__init__(f"Another process is training in {folder}. Stop it, or use another --out.")


def lock(folder: Path) -> AbstractContextManager[object]:
    """The right to write to a folder, which ends with its holder however that dies."""
    if in_a_bucket(folder):
        return lease(folder)
    try:
        return filelock.FileLock(folder / ".lock").acquire(blocking=False)
    except filelock.Timeout as error:
        raise Taken(folder) from error
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        raise UserError(
            f"The file system of {folder} has no file locks, which keep two runs out of one folder. "
            "Use an --out on another one, or mount it with locks."
        ) from error


@contextmanager
def lease(folder: Path) -> Iterator[None]:
    """A bucket has no locks, so the holder keeps changing a file. One that has stopped changing is free."""
    path, released = folder / ".lease", threading.Event()

    def text() -> str | None:
        with suppress(FileNotFoundError):
            return path.read_text()
        return None

    def require_one_of(texts: set[str | None], beats: int) -> None:
        time.sleep(beats * HEARTBEAT_SECONDS)
        if text() not in texts:
            raise Taken(folder)

    def beat() -> None:
        while not released.wait(HEARTBEAT_SECONDS):
            with suppress(Exception):  # a missed beat must not end the beating
                path.write_text(uuid.uuid4().hex)

    if (found := text()) is not None:
        require_one_of({found, None}, beats=3)
    path.write_text(own := uuid.uuid4().hex)
    require_one_of({own}, beats=1)  # of two that start together, the last to write wins
    heart = threading.Thread(target=beat, daemon=True)
    heart.start()
    try:
        yield
    finally:
        released.set()
        heart.join()
        path.unlink()
