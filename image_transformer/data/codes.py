"""Grids of a tokeniser's codes, which are checked and copied but never resized or rescaled."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import BinaryIO

import numpy as np

from image_transformer.data.alphabet import Alphabet
from image_transformer.data.dataset import Split, hash_of
from image_transformer.data.source import ImageShape, Source, cached
from image_transformer.messages import UserError, require


def grids_of(source: Source, shape: ImageShape | None, alphabet: Alphabet) -> Iterator[tuple[np.ndarray, int]]:
    for name, grid, label in source.items():
        if not isinstance(grid, np.ndarray):
            raise UserError(f"Codes come as arrays, and {name} is an image file.")
        wanted = [*(shape or grid.shape)]
        require(
            [*grid.shape] == wanted, f"{name} has the shape {[*grid.shape]}, not {wanted}. Codes are never resized."
        )
        yield alphabet.checked(grid, name), label


def shape_of_codes(source: Source, alphabet: Alphabet) -> ImageShape:
    height, width, channels = next(grids_of(source, None, alphabet))[0].shape
    return height, width, channels


def prepare_codes(source: Source, shape: ImageShape, alphabet: Alphabet) -> Split:
    """A grid's hash does not depend on the type that it was stored in."""
    record = np.dtype([("hash", "<u8"), ("label", "<i4"), ("grid", alphabet.dtype, shape)])

    def write(file: BinaryIO) -> None:
        rows = ((hash_of(grid.astype("<u2")), label, grid) for grid, label in grids_of(source, shape, alphabet))
        file.writelines(iter(lambda: np.array(list(islice(rows, 1000)), record).tobytes(), b""))

    records = np.memmap(cached(source.name, source.stamp, f"{alphabet} at {shape}", write), record, "r")
    count, hashes, labels = len(records), np.array(records["hash"]), np.array(records["label"])
    regions, aliases = np.zeros(count, np.uint8), np.empty((count, 0), np.uint64)
    split = Split(records["grid"], np.arange(count), hashes, labels, regions, aliases, source.classes)
    return replace(split, alphabet=alphabet, origin=(source, None))
