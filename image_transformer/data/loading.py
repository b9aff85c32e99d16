"""From the name of some data to its splits, all of one image shape."""

from collections import Counter
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path

import numpy as np

from image_transformer.config import DataConfig, ImageShape
from image_transformer.data import folders
from image_transformer.data.dataset import Dataset
from image_transformer.data.finding import find_sources
from image_transformer.data.fitting import Recipe
from image_transformer.data.preparing import count_shapes, prepare, read_records, survey
from image_transformer.errors import require
from image_transformer.messages import say

DEFAULT_SIDE = 32
LARGEST_KEPT_SIDE = 128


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
