"""Folders of image files, flat or with a subfolder for each class."""

import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from image_transformer.data.image_files import LEGACY_SUFFIXES, SUFFIXES
from image_transformer.data.names import FILLERS, as_text, listed, split_word, splits_among
from image_transformer.data.source import Item, Source, stamp_of
from image_transformer.errors import UserError, require
from image_transformer.messages import say

CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}


def entries(folder: Path) -> list[os.DirEntry[str]]:
    """In an order that is the same on every system, without what systems leave lying around."""
    with os.scandir(folder) as found:
        kept = [entry for entry in found if not entry.name.startswith(".") and entry.name.lower() not in CLUTTER]
    return sorted((entry for entry in kept if not is_run(entry)), key=lambda entry: composed(entry.name))


def is_run(entry: os.DirEntry[str] | Path) -> bool:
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


def is_image(path: Path, legacy: bool = False) -> bool:
    return path.suffix.lower() in (LEGACY_SUFFIXES if legacy else SUFFIXES)


def holds_images(path: Path, legacy: bool = False) -> bool:
    """Whether this is an image file, or a folder with one at any depth."""
    return any(is_image(file, legacy) for _, file in files_in(path)) if path.is_dir() else is_image(path, legacy)


def require_no_buried_splits(folder: Path, paths: Sequence[Path]) -> None:
    subfolders = defaultdict(set)
    for parent in {os.path.dirname(path) for path in paths}:  # noqa: PTH120, as pathlib is slow here
        parts = Path(parent).relative_to(folder).parts
        for depth in range(1, len(parts)):
            subfolders[parts[:depth]].add(parts[depth])
    for above, names in sorted(subfolders.items()):
        found = splits_among(sorted(names), by_company=len(names) <= 4)  # among many, these are classes
        for name in found.get("validation", []) + found.get("test", []):
            raise UserError(
                f"{folder.joinpath(*above, name)} looks like held-out data, but would be trained on. Name the folder "
                "that holds the splits, or put the splits above the classes, as in train/cat and test/cat."
            )


def read_folder(folder: Path, legacy: bool = False, trained: set[str] | None = None) -> Source:
    """For a held-out split, `trained` names the subfolders of the train split."""
    files = list(files_in(folder))
    images = [(top, path) for top, path in files if is_image(path, legacy)]
    if not legacy and trained is None:
        require_no_buried_splits(folder, [path for _, path in images])
    if not legacy and len(tops := {top for top, _ in images}) == 1 and (top := tops.pop()):
        rest = split_word(top)[1]
        is_class = trained and len(trained) > 1 and top in trained
        if not is_class and (top == composed(folder.name) or (rest and FILLERS.issuperset(rest) and len(top) > 1)):
            # As in val/images or seg_train/seg_train, it is no class.
            return read_folder(folder / images[0][1].relative_to(folder).parts[0], trained=trained)
    others = Counter(path.suffix.lower() or "no ending" for _, path in files if not is_image(path, legacy))
    kinds = ", ".join(f"{count:,} with {suffix}" for suffix, count in others.most_common(5))
    require(
        images,
        f"{folder} holds no PNG, JPEG, WebP, BMP, TIFF, GIF or HEIC images." + f" Its files: {kinds}." * bool(others),
    )
    if others:
        say(f"{folder} also holds files that are not read as images: {kinds}.")
    classes = sorted({top for top, _ in images} - {""})
    if empty := [entry.name for entry in entries(folder) if entry.is_dir() and composed(entry.name) not in classes]:
        say(f"These folders in {folder} hold no images, and are not classes: {listed(empty)}.")
    name_of = {top: top if legacy else as_text(top) for top in classes}
    numbers = {name: number for number, name in enumerate(sorted(set(name_of.values())))}
    labels = [numbers[name_of[top]] if top else -1 for top, _ in images]
    return read_files(str(folder), [path for _, path in images], labels, list(numbers))


def read_files(name: str, paths: Sequence[Path], labels: Sequence[int], classes: Sequence[str] = ()) -> Source:
    def items() -> Iterator[Item]:
        return (Item(str(path), path, label) for path, label in zip(paths, labels, strict=True))

    stamp, nbytes = stamp_of(paths)
    return Source(name, stamp, len(paths), nbytes, items, tuple(classes))
