"""What the user is told: errors, and progress. Both go to standard error, leaving standard output to results."""

import sys
from collections.abc import Iterable, Iterator, Sized
from functools import partial
from importlib import import_module
from typing import TypeVar

from tqdm import tqdm

__all__ = ["UserError", "counted", "progress", "require", "say"]

Batch = TypeVar("Batch", bound=Sized)
muted = False  # on every host but the first


class UserError(ValueError):
    """A user's mistake, with its cause and its cure. The commands print it without a traceback."""


class Diverged(UserError):
    """Training met a number that is not finite. A sweep goes on to its next run."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def require_library(module: str, package: str, feature: str) -> None:
    """A library that only one feature uses is imported there. This finds a missing one before the long work."""
    try:
        import_module(module)
    except ImportError as error:
        raise UserError(f"{feature} needs {package} ({error}). Run: pip install {package}") from error


def say(message: str) -> None:
    if not muted:
        tqdm.write(message, file=sys.stderr)


def counted(count: int, noun: str, plural: str = "") -> str:
    """A count in words, such as "1 image" or "2,000 images"."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def show(result: object) -> None:
    if not muted:
        encoding = sys.stdout.encoding or "utf-8"  # a name may hold what the terminal cannot
        print(str(result).encode(encoding, "backslashreplace").decode(encoding), flush=True)


def progress(label: str, total: int, unit: str = "image", initial: int = 0) -> tqdm:
    """A bar that shows only for work of over a second, and is sparing with lines in a log file."""
    bar = partial(tqdm, delay=1, mininterval=0.2 if sys.stderr.isatty() else 10, dynamic_ncols=True, disable=muted)
    return bar(desc=label, total=total, unit=unit, initial=initial)


def with_progress(label: str, total: int, batches: Iterable[Batch]) -> Iterator[Batch]:
    """The batches, behind a bar that counts their images."""
    with progress(label, total) as bar:
        for batch in batches:
            bar.update(len(batch))
            yield batch
