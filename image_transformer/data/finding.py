"""From the name of some data to its splits as they are stored."""

from pathlib import Path

from image_transformer.config import DataConfig
from image_transformer.data import cifar, folders
from image_transformer.data.arrays import read_arrays
from image_transformer.data.dataset import SPLIT_NAMES, SPLITS, listed
from image_transformer.data.photos import read_photos
from image_transformer.data.source import Source
from image_transformer.errors import require
from image_transformer.messages import say

ARRAY_SUFFIXES = (".npz", ".npy")
TFDS_FILES = ("dataset_info.json", "features.json")  # in the folder of one prepared data set


def is_tfds(source: str) -> bool:
    return source.startswith("tfds:") or all(Path(source, name).expanduser().exists() for name in TFDS_FILES)


def find_sources(config: DataConfig) -> tuple[str, dict[str, Source]]:
    """The data's full name, and its splits in their usual order. Images with no split are under "all"."""
    path = Path(config.source).expanduser().resolve()
    name = str(path)
    if config.source == "photos":
        name, sources = "photos", read_photos()
    elif is_tfds(config.source):
        from image_transformer.data.tfds import read_tfds  # slow to import

        name, sources = read_tfds(config)
    else:
        chosen = [f"data.{split}_split" for split in SPLITS if getattr(config, f"{split}_split")]
        require(not chosen, f"{' and '.join(chosen)} can only pick from TFDS data, which {path} is not.")
        sources = read_path(path)
    for source in sources.values():
        require(source.count, f"{source.name} has no images.")
    return name, {split: sources[split] for split in ("all", *SPLITS) if split in sources}


def read_path(path: Path) -> dict[str, Source]:
    require(path.exists(), f"There is no data at {path}. Name photos, tfds:NAME, a folder or a file.")
    if release := cifar.find_release(path):
        return cifar.read_release(release)
    if path.is_dir():
        return read_splits(path) or {"all": folders.read_folder(path)}
    if path.suffix.lower() in ARRAY_SUFFIXES:
        return read_arrays(path)
    require(
        folders.is_image(path),
        f"{path} is not an image, an .npy or an .npz. Unpack an archive first; pickles are never opened.",
    )
    return {"all": folders.read_files(str(path), [path], [-1])}


def read_splits(folder: Path) -> dict[str, Source]:
    """A folder's entries that are named after splits, or nothing if it has none."""
    named: dict[str, Path] = {}
    others = []
    for path in map(Path, folders.entries(folder)):
        is_array = path.suffix.lower() in ARRAY_SUFFIXES
        split = SPLIT_NAMES.get((path.stem if is_array else path.name).lower())
        if split and (is_array or path.is_dir()):
            require(split not in named, f"Both {named.get(split)} and {path} are the {split} split. Keep one.")
            named[split] = path
        elif folders.holds_images(path) if path.is_dir() else folders.is_image(path):
            others.append(path.name)
    if not named:
        return {}
    if others and list(named) == ["train"] and named["train"].is_dir():
        # As in CIFAR-100, trains may be one class of many. A split would have subfolders of its own.
        subfolders = any(entry.is_dir() for entry in folders.entries(named["train"]))
        if not subfolders and any((folder / name).is_dir() for name in others):
            say(f"{named['train']} is read as one class among the others, not as a split.")
            return {}
    if others:
        say(f"{folder} has splits, so the images outside them are left out: {listed(others)}.")

    sources = {split: read_split(path) for split, path in named.items()}
    with_classes = [sources[split] for split, path in named.items() if path.is_dir() and sources[split].classes]
    for source in with_classes[1:]:
        differing = sorted(set(source.classes) ^ set(with_classes[0].classes))
        require(
            not differing,
            f"The class folders of {with_classes[0].name} and {source.name} differ: "
            f"only one has images of {listed(differing)}.",
        )
    return sources


def read_split(path: Path) -> Source:
    if path.is_dir():
        return folders.read_folder(path)
    source, *more = read_arrays(path).values()
    require(not more, f"{path} is named as one split, but holds several. Name the file itself as the data.")
    return source
