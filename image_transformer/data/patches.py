"""Fresh patches for every epoch, cut from the parts of pictures that a split's own patches came from."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import BinaryIO

import numpy as np

from image_transformer.data.dataset import Split, with_channels
from image_transformer.data.preparing import Recipe, hashes_of, in_parallel, pixels_of
from image_transformer.data.source import Item, cached

HEADER = np.dtype([("hash", "<u8"), ("region", "<u8"), ("shape", "<u8", 3)])  # before each piece's pixels
WINDOWS = 16  # stand for a picture that is too large to keep whole


def pieces_of(items: list[Item], recipe: Recipe) -> bytes:
    stored = []
    for item in items:
        pixels = (at := pixels_of(item))(recipe.levels)
        identity = hashes_of(pixels, at, recipe)[0]
        for region, part in recipe.regions_of(with_channels(pixels, recipe.shape[2])):
            for piece in windows(part, recipe, identity):
                stored += [np.array((identity, region, piece.shape), HEADER).tobytes(), piece.tobytes()]
    return b"".join(stored)


def windows(part: np.ndarray, recipe: Recipe, seed: int) -> Iterator[np.ndarray]:
    """The cache holds about four times the area of a part's patches at most, or a camera's would fill the disk."""
    patch = np.array(recipe.shape[:2])
    size = np.minimum(patch * math.ceil(math.sqrt(4 * recipe.patches / WINDOWS)), part.shape[:2])
    if part[..., 0].size <= WINDOWS * size.prod():
        yield part
        return
    random = np.random.default_rng(np.array([seed], np.uint64))
    for top, left in random.integers(part.shape[:2] - size + 1, size=(WINDOWS, 2)):
        yield part[top : top + size[0], left : left + size[1]]


class FreshPatches:
    """Example n stands for the split's patch n % len, but is cut at a place that depends on n and the seed."""

    generated = endless = True

    def __init__(self, split: Split, seed: int) -> None:
        source, recipe = split.origin
        self.split, self.seed, self.size = split, seed, np.array(recipe.shape[:2])

        def write(file: BinaryIO) -> None:
            file.writelines(in_parallel(partial(pieces_of, recipe=recipe), source, "Reading"))

        stored = np.asarray(np.memmap(cached(source.name, source.stamp, f"pieces of {recipe}", write), mode="r"))
        self.pieces: dict[tuple[int, int], list[np.ndarray]] = defaultdict(list)
        while len(stored):
            identity, region, shape = stored[: HEADER.itemsize].view(HEADER)[0].tolist()
            piece, stored = np.split(stored[HEADER.itemsize :], [int(shape.prod())])
            self.pieces[identity, region].append(piece.reshape(shape))

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        images = np.stack([self.cut(number) for number in indices.tolist()])
        return {"images": self.split.as_read(images), "labels": self.split.labels[indices % len(self)]}

    def cut(self, number: int) -> np.ndarray:
        own, (height, width) = number % len(self), self.size.tolist()
        pieces = self.pieces[int(self.split.hashes[own]), int(self.split.regions[own])]
        which, down, across = np.random.SeedSequence([self.seed, number]).generate_state(3).tolist()
        piece = pieces[which % len(pieces)]
        top, left = down % (piece.shape[0] - height + 1), across % (piece.shape[1] - width + 1)
        return piece[top : top + height, left : left + width]
