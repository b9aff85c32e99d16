"""From the name of some data to its splits, all of one image shape."""

from collections import Counter
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path

import numpy as np

from image_transformer.config import DataConfig, ImageShape
from image_transformer.data import cifar, folders
from image_transformer.data.arrays import read_arrays
from image_transformer.data.dataset import SPLIT_NAMES, SPLITS, Dataset, listed
from image_transformer.data.fitting import Recipe
from image_transformer.data.photos import read_photos
from image_transformer.data.preparing import count_shapes, prepare, read_records, survey
from image_transformer.data.source import Source
from image_transformer.errors import require
from image_transformer.messages import say

DEFAULT_SIDE = 32
LARGEST_KEPT_SIDE = 128
ARRAY_SUFFIXES = (".npz", ".npy")
TFDS_FILES = ("dataset_info.json", "features.json")  # in the folder of one prepared data set


def open_dataset(config: DataConfig, shape: ImageShape | None = None) -> Dataset:
    """`shape` is that of a model which already exists; otherwise the config and the images decide."""
    name, sources = find_sources(config)
    shapes = sum(map(survey, sources.values()), Counter[ImageShape]())
    recipe = recipe_for(config, name, shape or choose_shape(config, shapes))
    report_changes(name, shapes, recipe)
    return Dataset(name, {split: prepare(source, recipe) for split, source in sources.items()})


def read_images(
    paths: str | Path | Iterable[str | Path], size: int | tuple[int, int] = DEFAULT_SIDE, channels: int = 3
) -> np.ndarray:
    """uint8 [N, height, width, channels], in the order given, by the same rules as training data.

    Each path is an image file or anything else that `--data` takes. `size` is a side, or (height, width).
    """
    height, width = size if isinstance(size, tuple | list) else (size, size)
    require(min(height, width) >= 1 and channels in (1, 3), "The size must be at least 1, with 1 or 3 channels.")
    shape, parts = (height, width, channels), []
    names = map(str, [paths] if isinstance(paths, str | Path) else paths)
    for are_files, group in groupby(names, lambda name: folders.is_image(Path(name)) and Path(name).is_file()):
        if are_files:  # together, so that they are decoded in parallel
            files = [Path(name) for name in group]
            found = [("", {"all": folders.read_files("", files, [-1] * len(files))})]
        else:
            found = [find_sources(DataConfig(name)) for name in group]
        for name, sources in found:
            for source in sources.values():
                count_shapes(source)
                parts += [records["image"] for records in read_records(source, recipe_for(DataConfig(), name, shape))]
    return np.concatenate([np.empty((0, *shape), np.uint8), *parts])


def sizes_in(name: str) -> set[tuple[int, int]]:
    """Each (height, width) among the images, as they are stored."""
    return {shape[:2] for source in find_sources(DataConfig(name))[1].values() for shape in count_shapes(source)}


def find_sources(config: DataConfig) -> tuple[str, dict[str, Source]]:
    """The data's full name, and its splits in their usual order. Images with no split are under "all"."""
    path = Path(config.source).expanduser().resolve()
    name = str(path)
    if config.source == "photos":
        name, sources = "photos", read_photos()
    elif config.source.startswith("tfds:") or all((path / name).exists() for name in TFDS_FILES):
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


def choose_shape(config: DataConfig, shapes: Counter[ImageShape]) -> ImageShape:
    channels = config.channels or max(shape[2] for shape in shapes)
    if config.size:
        return config.size, config.width or config.size, channels
    (height, width), *other_sizes = {shape[:2] for shape in shapes}
    if other_sizes or max(height, width) > LARGEST_KEPT_SIDE or config.fit == "patches":
        return DEFAULT_SIDE, DEFAULT_SIDE, channels
    return height, width, channels


def recipe_for(config: DataConfig, name: str, shape: ImageShape) -> Recipe:
    if config.fit == "patches":
        return Recipe(shape, "patches", config.patches_per_image)
    return Recipe(shape, "celeba" if name.startswith("tfds:celeb_a:") else config.fit)


def report_changes(name: str, shapes: Counter[ImageShape], recipe: Recipe) -> None:
    height, width, channels = recipe.shape
    resized = sum(count for shape, count in shapes.items() if shape[:2] != (height, width))
    enlarged = sum(count for shape, count in shapes.items() if shape[0] < height or shape[1] < width)
    recoloured = sum(count for shape, count in shapes.items() if shape[2] != channels)
    if resized and recipe.fit != "patches":
        note = f" {enlarged:,} are enlarged, which makes them cheap in bits/dim." if enlarged else ""
        say(f"{resized:,} images of {name} are cropped and resized to {width} x {height}.{note}")
    if recoloured:
        say(f"{recoloured:,} images of {name} are converted to {'grey' if channels == 1 else 'RGB'}.")
