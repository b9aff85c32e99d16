"""From the name of some data to its splits, all of one image shape."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import numpy as np

from image_transformer.data import folders
from image_transformer.data.alphabet import CODES_HINT, USUAL, Alphabet
from image_transformer.data.codes import grids_of, prepare_codes, shape_of_codes
from image_transformer.data.containers import find_sources
from image_transformer.data.dataset import Dataset
from image_transformer.data.image_files import SENSOR_BITS, Extent, Levels, Range
from image_transformer.data.preparing import Recipe, Survey, prepare, read_records, survey, take_survey, whole_pictures
from image_transformer.data.source import DataConfig, ImageShape, Source
from image_transformer.data.splits import as_text, listed
from image_transformer.messages import counted, require, say

Paths = str | Path | Iterable[str | Path]
DEFAULT_SIDE = 32
LARGEST_KEPT_SIDE = 128
FEW_PICTURES = 50  # with fewer, patches are held out by region


def open_dataset(
    config: DataConfig,
    shape: ImageShape | None = None,
    legacy: bool = False,
    aliases: bool = False,
    relit: bool = False,
) -> Dataset:
    """The data's splits. `shape` is that of a model which already exists; otherwise the config and the images decide.

    A shape with no height or width only lists the pictures, for scoring them whole.
    `aliases` also gives each image the hashes by which a legacy run may know it. `relit` gives pictures of over 8
    bits those that they had in any other company, where white may have been another number.
    """
    name, sources = find_sources(config, legacy)
    if config.tokens:
        height, width, channels = shape or shape_of_codes(next(iter(sources.values())), config.alphabet)
        require(
            shape or config.channels or not height < width == channels,
            f"{name} has grids of {[height, width, channels]}, which may be [C, H, W]. "
            "Move the codes of a cell to the last axis, or set data.channels if they are there.",
        )
        shape = config.size or height, config.width or config.size or width, config.channels or channels
        return Dataset(name, {split: prepare_codes(own, shape, config.alphabet) for split, own in sources.items()})
    surveys = {split: survey(source) for split, source in sources.items()}
    shapes = Survey.joined(surveys.values()).shapes
    factor = math.prod(config.shrink or ())
    height, width, _ = shape = (
        (factor * shape[0], factor * shape[1], shape[2]) if shape else choose_shape(config, shapes)
    )
    require(
        height % factor == 0 and width % factor == 0,
        f"The images, {width} x {height}, cannot be shrunk {factor} times. Set a data.size that is a multiple of that.",
    )
    recipe = recipe_for(config, name, shape)
    report_changes(name, shapes, recipe)
    levels, given = choose_levels(name, sources, surveys, config.alphabet, legacy), {}
    for split, source in sources.items():
        carved_from = split in ("all", "train") and not {"validation", "test"} <= sources.keys()
        bands = carved_from and recipe.fit == "patches" and source.count < FEW_PICTURES and not legacy
        own = replace(recipe, levels=levels[split], bands=bands, aliases=aliases or legacy, legacy=legacy)
        if relit and any(found.white > 255 for found in own.levels.values()):
            own = replace(own, aliases=True, whites=tuple(2**bits - 1 for bits in SENSOR_BITS))
        given[split] = replace(prepare(source, own), factors=config.shrink or (), alphabet=config.alphabet)
    return Dataset(name, given, legacy)


def read_images(
    paths: Paths, size: int | tuple[int, int] | None = DEFAULT_SIDE, channels: int = 3, levels: int = 256
) -> np.ndarray:
    """Read images as uint8 [N, height, width, channels], in the order given, by the rules of training data.

    Each path is an image file or anything else that `--data` takes. `size` is a side, or (height, width), or None
    for the size that the pictures share. With fewer `levels`, the values are from 0 to levels - 1.
    """
    alphabet = DataConfig(levels=levels).alphabet
    if size is None:
        pictures = list(read_whole(paths, channels, alphabet))
        sizes = [f"{width} x {height}" for height, width, _ in {picture.shape for picture in pictures}]
        require(len(sizes) == 1, f"The pictures must share one size, and have {listed(sorted(sizes)) or 'none'}.")
        return np.stack(pictures)
    height, width = size if isinstance(size, tuple | list) else (size, size)
    require(min(height, width) >= 1, "The size must be at least 1.")
    found = sources_at(paths, shape := (height, width, channels), alphabet)
    parts = [records["image"] for source, recipe in found for records in read_records(source, recipe)]
    return alphabet.quantised(np.concatenate([np.empty((0, *shape), np.uint8), *parts]))


def read_whole(paths: Paths, channels: int, alphabet: Alphabet = USUAL) -> Iterator[np.ndarray]:
    found = sources_at(paths, (0, 0, channels), alphabet)
    return (alphabet.quantised(pixels) for own in found for _, pixels in whole_pictures(*own))


def read_codes(name: str, shape: ImageShape, alphabet: Alphabet) -> np.ndarray:
    sources = find_sources(DataConfig(source=name, tokens=True))[1].values()
    return np.stack([grid for source in sources for grid, _ in grids_of(source, shape, alphabet)])


def sources_at(paths: Paths, shape: ImageShape, alphabet: Alphabet) -> Iterator[tuple[Source, Recipe]]:
    require(shape[2] in (1, 3), f"Images have 1 or 3 channels, not {shape[2]}.")
    names = map(str, [paths] if isinstance(paths, str | Path) else paths)
    for are_files, group in groupby(names, lambda name: folders.is_image(Path(name)) and Path(name).is_file()):
        if are_files:  # together, so that they are decoded in parallel
            files = [Path(name) for name in group]
            name = str(files[0]) if len(files) == 1 else f"the list that starts with {files[0]}"
            found = [(name, {"all": folders.read_files(name, files, [-1] * len(files))})]
        else:
            found = [find_sources(DataConfig(source=name)) for name in group]
        for name, sources in found:
            surveys = {split: take_survey(source) for split, source in sources.items()}
            recipe, levels = recipe_for(DataConfig(), name, shape), choose_levels(name, sources, surveys, alphabet)
            report_changes(name, Survey.joined(surveys.values()).shapes, recipe)
            yield from ((source, replace(recipe, levels=levels[split])) for split, source in sources.items())


def sizes_in(name: str) -> Counter[tuple[int, int]]:
    """How many of the images have each (height, width), as they are stored."""
    shapes = Survey.joined(map(take_survey, find_sources(DataConfig(source=name))[1].values())).shapes
    return Counter(shape[:2] for shape in shapes.elements())


def choose_shape(config: DataConfig, shapes: Counter[ImageShape]) -> ImageShape:
    channels = config.channels or max(shape[2] for shape in shapes)
    if config.size:
        return config.size, config.width or config.size, channels
    (height, width), *other_sizes = {shape[:2] for shape in shapes}
    if other_sizes or max(height, width) > LARGEST_KEPT_SIDE or config.fit == "patches":
        return DEFAULT_SIDE, DEFAULT_SIDE, channels
    return height, width, channels


def choose_levels(
    name: str, sources: dict[str, Source], surveys: dict[str, Survey], alphabet: Alphabet, legacy: bool = False
) -> dict[str, Levels]:
    """Each split's black and white for each type of number, judged over all the splits."""
    levels: dict[str, Levels] = {split: {} for split in sources}
    notes, as_levels = [], alphabet.is_coarse and all(holds_levels(source, alphabet) for source in sources.values())
    for split, source in sources.items():
        company = [extent for other in ([split] if legacy else sources) for extent in surveys[other].extents]
        for extent in surveys[split].extents:
            if legacy and (extent.dtype == "uint8" or not source.arrays):
                continue
            whole = Extent.joined(filter(extent.goes_with, company))
            found = (
                Range(0, alphabet.levels - 1)
                if as_levels and whole.high > 1
                else whole.plain_range(name, hint(whole, source))
            )
            if (extent.dtype, found) != ("uint8", Range(0, 255)):
                levels[split][extent.dtype] = found
                read = f"{found.black} is read as black and {found.white} as white"
                notes.append(f"holds {extent.dtype}; {read}.{hint(whole, source) * (not as_levels)}")
    for note in dict.fromkeys(notes):
        say(f"{as_text(name)} {note}")
    return levels


def holds_levels(source: Source, alphabet: Alphabet) -> bool:
    """Whether these are arrays that already have the fewer levels. The first picture nearly always tells."""
    grids = (item.content for item in source.items())
    return all(
        isinstance(x, np.ndarray) and x.dtype.kind in "iu" and 0 <= x.min() <= x.max() < alphabet.levels for x in grids
    )


def hint(extent: Extent, source: Source) -> str:
    """Whole numbers in an array that are not 8-bit grey levels may well be codes."""
    return CODES_HINT * bool(source.shape and "int" in extent.dtype and extent.high > 1)


def recipe_for(config: DataConfig, name: str, shape: ImageShape) -> Recipe:
    if not shape[0]:
        return Recipe(shape, {}, "index")
    if config.fit == "patches":
        return Recipe(shape, {}, "patches", config.patches_per_image)
    return Recipe(shape, {}, "celeba" if name.startswith("tfds:celeb_a:") else config.fit)


def report_changes(name: str, shapes: Counter[ImageShape], recipe: Recipe) -> None:
    (height, width, channels), name = recipe.shape, as_text(name)
    resized = sum(count for shape, count in shapes.items() if shape[:2] != (height, width))
    enlarged = sum(count for shape, count in shapes.items() if shape[0] < height or shape[1] < width)
    recoloured = sum(count for shape, count in shapes.items() if shape[2] != channels)

    def some(count: int) -> str:
        return f"{counted(count, 'image')} of {name} {'is' if count == 1 else 'are'}"

    if resized and recipe.fit not in ("patches", "index"):
        rows, columns, _ = next(iter(shapes))
        subject = f"{name} is {columns} x {rows}, so it is" if shapes.total() == 1 else some(resized)
        note = f" That enlarges {counted(enlarged, 'image')}, and so lowers bits/dim." if enlarged else ""
        say(f"{subject} cropped in the centre and resized to {width} x {height}.{note}")
    if recoloured:
        subject = f"{name} is" if shapes.total() == 1 else some(recoloured)
        say(f"{subject} converted to {'grey' if channels == 1 else 'RGB'}.")
