"""The rules for a folder, on a disk or in an archive: which of its entries are splits, classes and images."""

import json
import os
import re
import unicodedata
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from image_transformer.data import splits as split_names
from image_transformer.data.archives import Folder, Member, is_archive
from image_transformer.data.arrays import LABEL_KEYS, is_idx, numbered, read_arrays
from image_transformer.data.image_files import LEGACY_SUFFIXES, SUFFIXES
from image_transformer.data.source import Item, Source, stamp_of
from image_transformer.data.splits import FILLERS, as_text, exact_splits, listed, split_word, splits_among
from image_transformer.messages import UserError, require, say

__all__ = ["files_in", "require_no_buried_splits"]

CLUTTER = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}


Place = Any  # a Path, or a Member of an archive


def entries(folder: Place) -> list[Any]:
    """The entries, in an order that is the same on every system, without what systems leave lying around."""
    with nullcontext(folder.children.values()) if isinstance(folder, Folder) else os.scandir(folder) as found:
        kept = [entry for entry in found if not entry.name.startswith(".") and entry.name.lower() not in CLUTTER]
    return sorted((entry for entry in kept if not is_run(entry)), key=lambda entry: composed(entry.name))


def paths_in(folder: Place) -> list[Place]:
    return [folder / entry.name for entry in entries(folder)]


def is_run(entry: Place) -> bool:
    """A run kept among the data must not add its own samples to it."""
    return entry.is_dir() and all(
        name in entry.children if isinstance(entry, Folder) else Path(entry, name).exists()
        for name in ("run.json", "config.toml")
    )


def composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # a Mac stores accents as separate characters


def files_in(folder: Place, above: tuple[Place, ...] = ()) -> Iterator[tuple[str, Place]]:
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
    for parent in {os.path.dirname(str(path)) for path in paths}:  # noqa: PTH120, as pathlib is slow here
        parts = Path(parent).relative_to(str(folder)).parts
        for depth in range(1, len(parts)):
            subfolders[parts[:depth]].add(parts[depth])
    for above, names in sorted(subfolders.items()):
        found = splits_among(sorted(names), by_company=len(names) <= 4)  # among many, these are classes
        for name in found.get("validation", []) + found.get("test", []):
            raise UserError(
                f"{Path(str(folder), *above, name)} looks like held-out data, but would be trained on. Name the folder "
                "that holds the splits, or put the splits above the classes, as in train/cat and test/cat."
            )


def read_folder(folder: Place, legacy: bool = False, trained: set[str] | None = None) -> Source:
    """Subfolders are classes. For a held-out split, `trained` names the subfolders of the train split."""
    images, tops, others = [], [], []  # apart, since pairs would take much more memory
    for top, path in files_in(folder):
        if is_image(path, legacy):
            images.append(path)
            tops.append(top)
        else:
            others.append(path)
    if not legacy and trained is None:
        require_no_buried_splits(folder, images)
    if not legacy and images and (labelled := read_labelled(folder, images, set(tops), others)):
        return labelled
    if not legacy and len(set(tops)) == 1 and (top := tops[0]):
        rest = split_word(top)[1]
        is_class = trained and len(trained) > 1 and top in trained
        if not is_class and (top == composed(folder.name) or (rest and FILLERS.issuperset(rest) and len(top) > 1)):
            # As in val/images or seg_train/seg_train, it is no class.
            return read_folder(folder / Path(str(images[0])).relative_to(str(folder)).parts[0], trained=trained)
    endings = Counter(path.suffix.lower() or "no ending" for path in others)
    kinds = ", ".join(f"{count:,} with {suffix}" for suffix, count in endings.most_common(5))
    require(
        images,
        f"{folder} holds no PNG, JPEG, WebP, BMP, TIFF, GIF or HEIC images." + f" Its files: {kinds}." * bool(others),
    )
    if others:
        say(f"{folder} also holds files that are not read as images: {kinds}.")
    classes = sorted(set(tops) - {""})
    if empty := [entry.name for entry in entries(folder) if entry.is_dir() and composed(entry.name) not in classes]:
        say(f"These folders in {folder} hold no images, and are not classes: {listed(empty)}.")
    name_of = {top: top if legacy else as_text(top) for top in classes}
    numbers = {name: number for number, name in enumerate(sorted(set(name_of.values())))}
    labels = [numbers[name_of[top]] if top else -1 for top in tops]
    return read_files(str(folder), images, labels, list(numbers))


def read_labelled(folder: Place, images: list[Place], tops: set[str], others: list[Place]) -> Source | None:
    """Labels in files take the place of subfolders: the dataset.json of StyleGAN's tool, or WebDataset's .cls."""
    if table := next((path for path in others if path.name == "dataset.json" and path.parent == folder), None):
        numbered_only = all(map(str.isdecimal, tops))
        with suppress(KeyError, TypeError, ValueError):  # other tools use that name too
            labels = dict(json.loads(dict(contents([table]))[table])["labels"] or ())
            names = [str(path)[len(str(folder)) + 1 :].replace(os.sep, "/") for path in images]
            absent = [name for name in names if name not in labels] if labels else []
            own = np.array([labels[name] for name in names]) if labels and not absent else None
            numbers, classes = numbered(own, None, len(images), str(table))
            if absent:
                say(f"{table} has no label for {listed(absent)}, so its labels are left aside.")
            if classes or numbered_only:
                return read_files(str(folder), images, numbers.tolist(), classes)
        require(not numbered_only, f'{table} is not JSON with a list of "labels". Repair it, or remove it.')
    if not (sidecars := [path for path in others if path.suffix.lower() == ".cls"]):
        return None

    def key(path: Place) -> tuple[Place, str]:
        return path.parent, path.name.partition(".")[0]

    keys, by_key = set(map(key, images)), {}
    for path, content in contents(sidecars):
        if key(path) in keys:
            require(re.fullmatch(rb"\s*-?\d{1,9}\s*", content), f"{path} must hold a class's number, and nothing else.")
            by_key[key(path)] = int(content)
    numbers, classes = numbered(
        np.array([by_key.get(key(path), -1) for path in images]), None, len(images), str(folder)
    )
    return read_files(str(folder), images, numbers.tolist(), classes) if by_key else None


def contents(paths: list[Place]) -> Iterator[tuple[Place, bytes]]:
    """Each file with its content, in the order that is quickest to read."""
    if not isinstance(paths[0], Member):
        return ((path, path.read_bytes()) for path in paths)
    order, lines = (archive := paths[0].archive).in_reading_order(paths)
    return ((paths[n], content) for n, (_, content) in zip(order, archive.files(lines), strict=True))


def read_files(name: str, paths: Sequence[Place], labels: Sequence[int], classes: Sequence[str] = ()) -> Source:
    files: Callable[[], Iterable[tuple[str, Any]]]
    numbers = np.array(labels, np.int32)
    if isinstance(paths[0], Member):
        order, lines = (archive := paths[0].archive).in_reading_order(paths)
        stamp, nbytes = archive.stamp, sum(row.size for row in archive.rows(np.sort(lines)))
        numbers, files = numbers[order], partial(archive.files, lines)
    else:  # a worker reads a file on a disk itself
        (stamp, nbytes), files = stamp_of(paths), partial(map, lambda path: (str(path), path), paths)

    def items() -> Iterator[Item]:
        return (Item(own, content, int(label)) for (own, content), label in zip(files(), numbers, strict=True))

    # A file of labels may change while no picture does.
    return Source(name, f"{stamp} {zlib.crc32(numbers.data)}", len(paths), nbytes, items, tuple(classes))


ARRAY_SUFFIXES = (".npz", ".npy")
TFDS_FILES = ("dataset_info.json", "features.json")  # in the folder of one prepared data set


def is_tfds(source: str) -> bool:
    return source.startswith("tfds:") or all(Path(source, name).expanduser().exists() for name in TFDS_FILES)


def is_array(path: Place) -> bool:
    return isinstance(path, Path) and path.suffix.lower() in ARRAY_SUFFIXES


def kind_of(path: Place) -> str | None:
    """The kind of container that a file is, by its name."""
    kinds = {"archives": is_archive(path), "IDX files": is_idx(path)}
    kinds |= {"Parquet files": path.suffix.lower() == ".parquet", "arrays": path.suffix.lower() == ".npz"}
    return next((kind for kind, fits in kinds.items() if fits), None)


def read_directory(folder: Place, legacy: bool, codes: bool = False) -> dict[str, Source]:
    paths = paths_in(folder)
    pictured = [path for path in paths if holds_images(path, legacy)]
    if named := find_splits(paths, pictured, legacy):
        labels = {split: None if legacy else labels_for(path, paths) for split, path in named.items()}
        used = {*named.values(), *labels.values()}
        packed = [path for path in paths if is_array(path) or kind_of(path)]
        if others := [path.name for path in pictured + packed if path not in used]:
            say(f"{folder} has splits, so what lies outside them is left out: {listed(others)}.")
        classes = classes_in(train) if (train := named.get("train")) and train.is_dir() else set()
        trained = {split: None if split == "train" else classes for split in named}
        return {split: read_split(path, labels[split], legacy, trained[split], codes) for split, path in named.items()}
    if not legacy and len(inside := pictured or paths) == 1 and is_wrapper(inside[0]):
        return read_directory(inside[0], legacy, codes)
    return {"all": read_folder(folder, legacy)}


def is_wrapper(path: Path) -> bool:
    """Whether a folder only holds the splits or the classes, as unpacking an archive leaves one."""
    paths = paths_in(path) if path.is_dir() else []
    if any(map(is_image, paths)):
        return False
    if any(inner.name == "dataset.json" for inner in paths):
        return True
    inside = [inner for inner in paths if is_array(inner) or holds_images(inner)]
    return len(inside) > 1 or any(split_word(inner.name)[0] or is_wrapper(inner) for inner in inside)


def find_splits(paths: list[Path], pictured: list[Path], legacy: bool) -> dict[str, Path]:
    """The entries of a folder that are its splits, if it has any. `pictured` are those that hold image files."""
    # An empty folder or an array beside image files is a split only under an exact name, and is otherwise clutter.
    candidates = {path for path in paths if exact_splits([name_of(path)]) and (is_array(path) or path.is_dir())}
    subfolders = [path for path in pictured if path.is_dir()]
    if not legacy:
        arrays = {path for path in paths if is_array(path) and not holds_labels(path)}
        only_splits = all(split_word(path.name)[0] for path in subfolders) and (subfolders or not pictured)
        candidates |= {*subfolders, *(arrays if only_splits else ())}
    names = sorted(map(name_of, candidates))
    found = exact_splits(names) if legacy else splits_among(names)
    if not legacy and 2 * sum(map(len, found.values())) <= len(subfolders):
        # Among so many flat folders, train_track and test_track are classes.
        nested = any(classes_in(path) for path in subfolders if path.name in found.get("train", ()))
        found = found if nested else splits_among(names, by_company=False)
    if not legacy and "train" not in found and len(subfolders) > sum(map(len, found.values())):
        found = exact_splits(names)  # beside classes and with no train split, "Test 1" is one more class
    if not legacy and found.keys() <= {"train"}:
        require_no_unclear_splits(subfolders, read_as_train=found.get("train", []))
    named = {split: sorted(path for path in candidates if name_of(path) in own) for split, own in found.items()}

    if list(named) == ["train"] and named["train"][0].is_dir():
        train, others = named["train"][0], [path for path in subfolders if path not in named["train"]]
        if others and is_a_class(train, others, legacy):
            say(f"{train} is read as one class among the others, not as a split.")
            return {}
    for split, (first, *more) in named.items():
        for second in more:
            raise UserError(f"Both {first} and {second} are the {split} split. Keep one, or put both in one folder.")
    return {split: own[0] for split, own in named.items()}


def require_no_unclear_splits(folders: list[Path], read_as_train: list[str]) -> None:
    """Two folders that look like splits, though their names do not settle it, must not be trained on as classes."""
    meanings = {
        path: (split_names.SPLIT_WORDS.get(word), rest) for path in folders for word, rest in [split_word(path.name)]
    }
    trains = [path for path, (split, _) in meanings.items() if split == "train"]
    held_out = [path for path, (split, _) in meanings.items() if split in ("validation", "test")]
    for train, other in product(trains, held_out):
        if train.name in read_as_train and classes_in(train):
            continue  # it is the split, and the other is left out
        # As cars_train and cars_test are, but not train_track and test_track.
        paired = meanings[train][1] == meanings[other][1] == tuple(split_names.words_of(other.name)[:-1])
        require(
            not (paired or len(folders) == 2 or classes_in(train) & classes_in(other) - FILLERS),
            f"{train} and {other.name} may be splits or classes. Rename them: to train and "
            f"{meanings[other][0]} if they are splits, and otherwise without those words.",
        )


def name_of(path: Path) -> str:
    return path.stem if is_array(path) else path.name


def classes_in(folder: Path) -> set[str]:
    return {entry.name for entry in entries(folder) if entry.is_dir()}


def is_a_class(train: Path, others: list[Path], legacy: bool) -> bool:
    """Trains may be one class of many, as in CIFAR-100. A split has classes, which the others lack or share."""
    if legacy:
        return not classes_in(train)
    own = classes_in(train) - FILLERS
    return not own or (len(others) > 1 and all(theirs and not theirs & own for theirs in map(classes_in, others)))


def holds_labels(path: Path) -> bool:
    return path.suffix.lower() == ".npy" and not set(split_word(path.stem)[1]).isdisjoint(LABEL_KEYS)


def labels_for(images: Path, paths: list[Path]) -> Path | None:
    """The file of labels that goes with one of images, as y_train.npy does with x_train.npy."""
    word = split_word(images.stem)[0]
    found = [path for path in paths if holds_labels(path) and split_word(path.stem)[0] == word]
    return found[0] if images.suffix.lower() == ".npy" and len(found) == 1 else None


def read_split(path: Path, labels: Path | None, legacy: bool, trained: set[str] | None, codes: bool) -> Source:
    if path.is_dir():
        return read_folder(path, legacy, trained)
    source, *more = read_arrays(path, legacy, labels, alone=False, codes=codes).values()
    require(not more, f"{path} is named as one split, but holds several. Name the file itself as the data.")
    return source
