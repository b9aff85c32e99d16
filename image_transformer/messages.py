"""What the user is told along the way. It goes to standard error, leaving standard output to results."""

import sys

from tqdm import tqdm

muted = False  # on every host but the first


def say(message: str) -> None:
    if not muted:
        tqdm.write(message, file=sys.stderr)


def counted(count: int, noun: str, plural: str = "") -> str:
    """Such as "1 image" or "2,000 images"."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def show(result: object) -> None:
    if not muted:
        encoding = sys.stdout.encoding or "utf-8"  # a name may hold what the terminal cannot
        print(str(result).encode(encoding, "backslashreplace").decode(encoding), flush=True)


def progress(label: str, total: int, unit: str = "image", initial: int = 0) -> tqdm:
    """A bar that shows only for work of over a second, and is sparing with lines in a log file."""
    interval = 0.2 if sys.stderr.isatty() else 10
    return tqdm(
        desc=label,
        total=total,
        unit=unit,
        initial=initial,
        delay=1,
        mininterval=interval,
        dynamic_ncols=True,
        disable=muted,
    )
