"""From a source to a split of one image shape: in parallel, once, into a memory-mapped cache."""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import BinaryIO, TypeVar

import joblib
import numpy as np

from image_transformer.config import ImageShape
from image_transformer.data import image_files
from image_transformer.data.cache import cached
from image_transformer.data.dataset import Split, pixel_hashes
from image_transformer.data.fitting import Recipe
from image_transformer.data.source import Item, Source, WatchedFile
from image_transformer.messages import progress

Result = TypeVar("Result")


def in_parallel(work: Callable[[list[Item]], Result], source: Source, label: str) -> Iterator[Result]:
    """The results for one chunk of items after another. Processes, since small files are bound by Python."""
    workers = joblib.cpu_count() if source.count > 2000 or source.nbytes > 2**23 else 1
    size = min(1000, math.ceil(source.count * min(1 / (4 * workers), 2**22 / max(source.nbytes, 1))))
    items = iter(source.items())
    tasks = (joblib.delayed(work)(chunk) for chunk in iter(lambda: list(islice(items, size)), []))
    with progress(label, source.count) as bar:
        for result in joblib.Parallel(workers, return_as="generator", batch_size=1, max_nbytes=None)(tasks):
            yield result
            bar.update(min(size, source.count - bar.n))


def shapes_of(items: list[Item]) -> Counter[ImageShape]:
    return Counter(image_files.inspect(name, file) for name, file, _ in items if not isinstance(file, np.ndarray))


def count_shapes(source: Source) -> Counter[ImageShape]:
    """How many images have each shape. It finds oversized and most damaged files before any is decoded."""
    if source.shape:
        return Counter({source.shape: source.count})
    shapes: Counter[ImageShape] = Counter()
    for found in in_parallel(shapes_of, source, "Checking"):
        shapes.update(found)
    return shapes


def survey(source: Source) -> Counter[ImageShape]:
    def write(file: BinaryIO) -> None:
        file.write(json.dumps(list(count_shapes(source).items())).encode())

    stored = json.loads(cached(source.name, source.stamp, "shapes", write).read_bytes())
    return Counter({tuple(shape): count for shape, count in stored})


def record_type(shape: ImageShape) -> np.dtype:
    return np.dtype([("hash", "<u8"), ("label", "<i4"), ("image", "u1", shape)])


def records_of(items: list[Item], recipe: Recipe) -> np.ndarray:
    records = []
    for name, content, label in items:
        pixels = content if isinstance(content, np.ndarray) else image_files.decode(name, content)
        records += [(digest, label, image) for image, digest in zip(*recipe.apply(name, pixels), strict=True)]
    return np.array(records, record_type(recipe.shape))


def read_records(source: Source, recipe: Recipe) -> Iterator[np.ndarray]:
    return in_parallel(partial(records_of, recipe=recipe), source, "Reading")


def prepare(source: Source, recipe: Recipe) -> Split:
    """Arrays that already have the right form are not copied."""
    if source.arrays and source.arrays[0].shape[1:] == recipe.shape and recipe.fit != "celeba":
        (images, labels), watched = source.arrays, WatchedFile(source.file) if source.file else None
        path = cached(source.name, source.stamp, "hashes", lambda file: np.save(file, pixel_hashes(images)))
        return Split(images, np.arange(len(images)), np.load(path), labels, source.classes, watched)

    def write_records(file: BinaryIO) -> None:
        file.writelines(records.tobytes() for records in read_records(source, recipe))

    def write_index(file: BinaryIO) -> None:  # apart, so that opening the split need not read every image
        np.savez(file, hashes=records["hash"], labels=records["label"])

    path = cached(source.name, source.stamp, f"{recipe}", write_records)
    records = np.memmap(path, record_type(recipe.shape), "r")
    with np.load(cached(source.name, source.stamp, f"index of {recipe}", write_index)) as index:
        return Split(records["image"], np.arange(len(records)), index["hashes"], index["labels"], source.classes)
