"""Folders of image files, flat or with a subfolder for each class."""

import os
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from image_transformer.data.dataset import SPLIT_NAMES, listed
from image_transformer.data.image_files import SUFFIXES
from image_transformer.data.source import Item, Source, stamp_of
from image_transformer.errors import require
from image_transformer.messages import say

CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}


def entries(folder: Path) -> list[os.DirEntry[str]]:
    """In an order that is the same on every system, without what systems leave lying around."""
    with os.scandir(folder) as found:
        kept = [entry for entry in found if not entry.name.startswith(".") and entry.name.lower() not in CLUTTER]
    return sorted((entry for entry in kept if not is_run(entry)), key=lambda entry: composed(entry.name))


def is_run(entry: os.DirEntry[str]) -> bool:
    """A run kept among the data must not add its own samples to it."""
    return entry.is_dir() and all(Path(entry, name).exists() for name in ("run.json", "config.toml"))


def composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # a Mac stores accents as separate characters


def files_in(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[tuple[str, Path]]:
    """Every file at any depth, with the name of the top subfolder that holds it, or "" for none."""
    real = folder.resolve()
    require(real not in above, f"{folder} is a link to a folder that holds it. Remove the link.")
    for entry in entries(folder):
        if entry.is_dir():
            top = composed(entry.name)
            yield from ((top, path) for _, path in files_in(folder / entry.name, (*above, real)))
        else:
            yield "", folder / entry.name


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def holds_images(folder: Path) -> bool:
    return any(is_image(path) for _, path in files_in(folder))


def require_no_buried_splits(folder: Path, paths: Sequence[Path]) -> None:
    for parent in sorted({os.path.dirname(path) for path in paths}):  # noqa: PTH120, as pathlib is slow here
        deeper = Path(parent).relative_to(folder).parts[1:]
        require(
            not any(SPLIT_NAMES.get(name.lower()) in ("validation", "test") for name in deeper),
            f"{parent} looks like held-out data, but would be trained on: splits must lie directly in {folder}. "
            "Name the folder that holds the splits, or move them up.",
        )


def read_folder(folder: Path) -> Source:
    files = list(files_in(folder))
    images = [(top, path) for top, path in files if is_image(path)]
    require_no_buried_splits(folder, [path for _, path in images])
    others = Counter(path.suffix.lower() or "no ending" for _, path in files if not is_image(path))
    kinds = ", ".join(f"{count:,} with {suffix}" for suffix, count in others.most_common(5))
    require(
        images,
        f"{folder} holds no PNG, JPEG, WebP, BMP, TIFF or GIF images." + f" Its files: {kinds}." * bool(others),
    )
    if others:
        say(f"{folder} also holds files that are not read as images: {kinds}.")
    classes = sorted({top for top, _ in images} - {""})
    if empty := [entry.name for entry in entries(folder) if entry.is_dir() and composed(entry.name) not in classes]:
        say(f"These folders in {folder} hold no images, and are not classes: {listed(empty)}.")
    numbers = {name: number for number, name in enumerate(classes)}
    return read_files(str(folder), [path for _, path in images], [numbers.get(top, -1) for top, _ in images], classes)


def read_files(name: str, paths: Sequence[Path], labels: Sequence[int], classes: Sequence[str] = ()) -> Source:
    def items() -> Iterator[Item]:
        return (Item(str(path), path, label) for path, label in zip(paths, labels, strict=True))

    stamp, nbytes = stamp_of(paths)
    return Source(name, stamp, len(paths), nbytes, items, tuple(classes))
