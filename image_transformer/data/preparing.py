"""From a source to a split of one image shape: cropped or cut up, in parallel, once, into a memory-mapped cache."""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import compress, islice, pairwise
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeVar

import joblib
import numpy as np

from image_transformer.data import image_files
from image_transformer.data.dataset import ALIASES, REGIONS, Split, aliases_of, identity_of, with_channels
from image_transformer.data.image_files import Extent, Levels, Range, to_uint8
from image_transformer.data.source import ImageShape, Item, Source, WatchedFile, cached
from image_transformer.messages import progress, require

CELEBA_SIZE, CELEBA_CROP = (218, 178), np.s_[40:-40, 20:-20]
FEWEST_BANDS, MOST_BANDS = 4, 8


@dataclass(frozen=True)
class Recipe:
    """How one split is read. Its text is the key of the cached result."""

    shape: ImageShape
    levels: Levels
    fit: str = "resize"
    patches: int = 1  # from one picture, at most
    bands: bool = False  # each picture is shared out among the splits
    aliases: bool = False
    whites: tuple[int, ...] = ()  # each gives one more alias
    legacy: bool = False

    def apply(self, name: str, pixels: np.ndarray, seed: int) -> Iterator[tuple[int, np.ndarray]]:
        """The images that one picture gives, each after the number of its region."""
        if self.fit == "index":  # for `whole_pictures`, which reads the pixels again
            yield 0, np.empty(self.shape, np.uint8)
            return
        pixels = with_channels(pixels, self.shape[2])
        if self.fit == "patches":
            yield from self.random_patches(name, pixels, np.random.default_rng(np.array([seed], np.uint64)))
            return
        if self.fit == "celeba":
            require(pixels.shape[:2] == CELEBA_SIZE, f"{name} is not 178 x 218, as CelebA's aligned faces are.")
            pixels = pixels[CELEBA_CROP]
        yield 0, area_resize(centre_crop(pixels, *self.shape[:2]), *self.shape[:2])

    def random_patches(
        self, name: str, pixels: np.ndarray, rng: np.random.Generator
    ) -> Iterator[tuple[int, np.ndarray]]:
        """A picture gives as many patches as have its area, up to the limit."""
        height, width, _ = self.shape
        require(
            pixels.shape[0] >= height and pixels.shape[1] >= width,
            f"{name} is {pixels.shape[1]} x {pixels.shape[0]}, smaller than a patch of {width} x {height}. "
            'Remove it, or set data.fit = "resize".',
        )
        for region, part in self.regions_of(pixels):
            rows, columns, _ = part.shape
            count = min(rows * columns // (height * width), max(round(self.patches * part.size / pixels.size), 1))
            for top, left in rng.integers((rows - height + 1, columns - width + 1), size=(count, 2)):
                yield region, part[top : top + height, left : left + width].copy()  # which frees the picture

    def regions_of(self, pixels: np.ndarray) -> list[tuple[int, np.ndarray]]:
        """The picture's parts. Of up to eight equal bands, one is for validation and one for testing."""
        axis = int(pixels.shape[1] // self.shape[1] >= pixels.shape[0] // self.shape[0])
        bands = min(pixels.shape[axis] // self.shape[axis], MOST_BANDS)
        if not self.bands or bands < FEWEST_BANDS:
            return [(0, pixels)]
        first, second = bands // 4, bands - 1 - bands // 4
        cuts = np.array([first, first + 1, second, second + 1]) * pixels.shape[axis] // bands
        parts = zip(("train", "validation", "train", "test", "train"), np.split(pixels, cuts, axis), strict=True)
        return [(REGIONS[name], part) for name, part in parts if part.size]


def centre_crop(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """The largest middle part with the proportions of height x width."""
    scale = min(pixels.shape[0] / height, pixels.shape[1] / width)
    rows, columns = max(1, round(height * scale)), max(1, round(width * scale))
    top, left = (pixels.shape[0] - rows) // 2, (pixels.shape[1] - columns) // 2
    return pixels[top : top + rows, left : left + columns]


def area_resize(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Each new pixel is the exact mean of the area it covers, rounded. Pillow's box filter splits no pixels."""
    if pixels.shape[:2] == (height, width):
        return pixels
    area = pixels.shape[0] * pixels.shape[1]
    if max(*pixels.shape[:2], height, width) <= 256:  # where calls cost more than arithmetic, and float64 is exact
        down, across = area_weights(pixels.shape[0], height), area_weights(pixels.shape[1], width)
        sums = (down @ pixels.transpose(2, 0, 1) @ across.T).transpose(1, 2, 0).astype(np.int64)
    else:
        sums = area_sums(area_sums(pixels, height).swapaxes(0, 1), width).swapaxes(0, 1)
    return ((2 * sums + area) // (2 * area)).astype(np.uint8)


@lru_cache
def area_weights(length: int, count: int) -> np.ndarray:
    """`area_sums` as a matrix, [count, length]."""
    return area_sums(np.eye(length, dtype=np.int64)[..., None], count)[..., 0].astype(np.float64)


def area_sums(rows: np.ndarray, count: int) -> np.ndarray:
    """Sums over `count` equal stretches of the first axis, times `count`: integers, the same on any machine."""
    whole, part = np.divmod(np.arange(count + 1) * len(rows), count)
    sums = np.stack([rows[start:stop].sum(0, dtype=np.int64) for start, stop in pairwise(whole)])
    cut_off = part[:, None, None] * rows[np.minimum(whole, len(rows) - 1)]
    return count * sums + np.diff(cut_off, axis=0)


Result = TypeVar("Result")


def in_parallel(
    work: Callable[[list[Item]], Result], source: Source, label: str, light: bool = False
) -> Iterator[Result]:
    """The results for one chunk of items after another. Processes, since small files are bound by Python."""
    workers = joblib.cpu_count() if not light and (source.count > 2000 or source.nbytes > 2**23) else 1
    size = min(1000, math.ceil(source.count * min(1 / (4 * workers), 2**22 / max(source.nbytes, 1))))
    items = iter(source.items())
    tasks = (joblib.delayed(work)(chunk) for chunk in iter(lambda: list(islice(items, size)), []))
    with progress(label, source.count) as bar:
        for result in joblib.Parallel(workers, return_as="generator", batch_size=1, max_nbytes=None)(tasks):
            yield result
            bar.update(min(size, source.count - bar.n))


class Survey(NamedTuple):
    """What must be known of all the images before any is read."""

    shapes: Counter[ImageShape]  # how many images have each
    extents: list[Extent]  # one for each type of number

    @classmethod
    def joined(cls, surveys: Iterable["Survey"]) -> "Survey":
        shapes, extents = Counter[ImageShape](), dict[str, Extent]()
        for survey in surveys:
            shapes.update(survey.shapes)
            for extent in survey.extents:
                extents[extent.dtype] = Extent.joined([extents.get(extent.dtype, extent), extent])
        return cls(shapes, list(extents.values()))


def survey_of(items: list[Item]) -> Survey:
    def inspect(name: str, content: Path | bytes | np.ndarray) -> tuple[ImageShape, Extent | None]:
        if not isinstance(content, np.ndarray):
            return image_files.inspect(name, content)
        height, width, channels = content.shape
        extent = None if content.dtype == np.uint8 else Extent.of(content, name)
        return (height, width, 1 if channels == 1 else 3), extent

    found = [inspect(name, content) for name, content, _ in items]
    return Survey(Counter(shape for shape, _ in found), [extent for _, extent in found if extent])


def take_survey(source: Source) -> Survey:
    """A survey finds oversized and most damaged files before they are decoded."""
    if source.arrays and source.shape:
        images = source.arrays[0]
        extents = [] if images.dtype == np.uint8 else [Extent.of(images, source.name)]
        survey = Survey(Counter({source.shape: source.count}), extents)
    else:
        survey = Survey.joined(in_parallel(survey_of, source, "Checking", light=bool(source.shape)))
    if survey.extents:
        return survey
    # Bytes are either all zeros and ones, or grey levels. The first picture nearly always tells.
    binary = all(
        not item.name.lower().endswith(image_files.LOSSY_SUFFIXES) and pixels_of(item)({}).max() <= 1
        for item in source.items()
    )
    return survey._replace(extents=[Extent("uint8", 0, 1 if binary else 255)])


def survey(source: Source) -> Survey:
    def write(file: BinaryIO) -> None:
        shapes, extents = take_survey(source)
        file.write(json.dumps([list(shapes.items()), extents]).encode())

    shapes, extents = json.loads(cached(source.name, source.stamp, f"survey of {source.shape}", write).read_bytes())
    return Survey(Counter({tuple(shape): count for shape, count in shapes}), [Extent(*row) for row in extents])


def pixels_of(item: Item) -> Callable[[Levels], np.ndarray]:
    """The picture, decoded once, as a function of its black and white."""
    name, content, _ = item
    if isinstance(content, np.ndarray):
        return partial(to_uint8, content, name=name)
    return image_files.decode(name, content)


def hashes_of(pixels: np.ndarray, at: Callable[[Levels], np.ndarray], recipe: Recipe) -> tuple[int, ...]:
    """The picture's hash, and then any aliases."""
    if not recipe.aliases:
        return (identity_of(pixels),)
    unjudged = {} if recipe.legacy else {"uint8", "uint16"} & recipe.levels.keys()  # by the legacy rules
    levels = {dtype: own for dtype, own in recipe.levels.items() if dtype not in unjudged}
    aliases = aliases_of(pixels, at(levels) if unjudged else pixels)
    relit = (identity_of(at(dict.fromkeys(recipe.levels, Range(0, white)))) for white in recipe.whites)
    return aliases[0 if recipe.legacy else 1], *aliases, *relit


def record_type(recipe: Recipe) -> np.dtype:
    hashes = ("hashes", "<u8", (1 + ALIASES * recipe.aliases + len(recipe.whites),))
    return np.dtype([hashes, ("label", "<i4"), ("region", "u1"), ("image", "u1", recipe.shape)])


def records_of(items: list[Item], recipe: Recipe) -> np.ndarray:
    records = []
    for item in items:
        pixels = (at := pixels_of(item))(recipe.levels)
        hashes = hashes_of(pixels, at, recipe)
        records += [(hashes, item.label, *fitted) for fitted in recipe.apply(item.name, pixels, hashes[0])]
    return np.array(records, record_type(recipe))


def read_records(source: Source, recipe: Recipe) -> Iterator[np.ndarray]:
    light = source.shape == recipe.shape  # sending an array to a worker then takes longer than the work
    return in_parallel(partial(records_of, recipe=recipe), source, "Reading", light)


def whole_pictures(source: Source, recipe: Recipe, rows: np.ndarray | None = None) -> Iterator[tuple[str, np.ndarray]]:
    """Each picture at its own size, with its name: all of them, or those at some rising rows."""
    items = source.items() if rows is None else compress(source.items(), np.bincount(rows).tolist())
    return ((item.name, with_channels(pixels_of(item)(recipe.levels), recipe.shape[2])) for item in items)


def identify(split: Split) -> list[tuple[str, str | None]]:
    """The name and the class of each image, or of the picture that each patch is from."""
    (source, recipe), rows = split.origin, split.rows
    if split.patches:  # the patches lie in the pictures' order, and copies of a picture have equally many
        pictures = prepare(source, replace(recipe, shape=(0, 0, recipe.shape[2]), fit="index")).hashes
        _, which, copies = np.unique(pictures, return_inverse=True, return_counts=True)
        patches = np.unique(prepare(source, recipe).hashes, return_counts=True)[1] // copies
        rows = patches[which].cumsum().searchsorted(rows, "right")
    wanted, places = np.unique(rows, return_inverse=True)
    classes = (*source.classes, None)
    found = [(item.name, classes[item.label]) for item in compress(source.items(), np.bincount(wanted).tolist())]
    return [found[place] for place in places]


def prepare(source: Source, recipe: Recipe) -> Split:
    """Arrays that already have the right form are not copied."""
    if source.arrays and source.arrays[0].shape[1:] == recipe.shape and not recipe.levels and recipe.fit != "celeba":
        (images, labels), watched = source.arrays, WatchedFile(source.file) if source.file else None

        def write_hashes(file: BinaryIO) -> None:
            each = (hashes_of(image, pixels_of(Item("", image)), recipe) for image in images)
            np.save(file, np.fromiter(each, record_type(recipe)["hashes"]))

        hashes = np.load(cached(source.name, source.stamp, f"hashes of {recipe}", write_hashes))
        regions = np.zeros(len(images), np.uint8)
    else:

        def write_records(file: BinaryIO) -> None:
            file.writelines(records.tobytes() for records in read_records(source, recipe))

        def write_index(file: BinaryIO) -> None:  # apart, so that opening the split need not read every image
            np.savez(file, records["hashes"], records["label"], records["region"])

        records = np.memmap(cached(source.name, source.stamp, f"{recipe}", write_records), record_type(recipe), "r")
        with np.load(cached(source.name, source.stamp, f"index of {recipe}", write_index)) as index:
            (hashes, labels, regions), images, watched = index.values(), records["image"], None
    split = Split(images, np.arange(len(images)), hashes[:, 0], labels, regions, hashes[:, 1:], source.classes, watched)
    return replace(split, patches=recipe.fit == "patches", origin=(source, recipe))
