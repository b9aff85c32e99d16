"""The built-in data: crops of four photographs that scikit-image ships, all CC0 or in the public domain."""

import zlib

import numpy as np
import skimage.data

from image_transformer.data.arrays import read_array
from image_transformer.data.source import Source

SIDE = 32
STRIP = 2 * SIDE


def crops(region: np.ndarray, stride: int) -> np.ndarray:
    windows = np.lib.stride_tricks.sliding_window_view(region, (SIDE, SIDE, 3))
    return windows[::stride, ::stride].reshape(-1, SIDE, SIDE, 3)


def read_photos() -> dict[str, Source]:
    return {
        split: read_array(f"photos[{split}]", f"{zlib.crc32(images.data)}", images)
        for split, images in cut_photos().items()
    }


def cut_photos() -> dict[str, np.ndarray]:
    """Two upright strips of each photograph are held out, so no pixel is in two splits."""
    train, validation, test = [], [], []
    for load in (
        skimage.data.astronaut,
        skimage.data.chelsea,
        skimage.data.coffee,
        skimage.data.immunohistochemistry,
    ):
        photo = load()
        first, second = photo.shape[1] // 5, 3 * photo.shape[1] // 5
        left, held, middle, kept, right = np.split(photo, [first, first + STRIP, second, second + STRIP], axis=1)
        validation.append(crops(held, SIDE))
        test.append(crops(kept, SIDE))
        # So few pixels would be learned by heart unless seen in every orientation.
        for region in (left, middle, right):
            turned = [np.rot90(side, turns) for side in (region, region[:, ::-1]) for turns in range(4)]
            train += [crops(view, SIDE // 2) for view in turned]
    return {
        "train": np.concatenate(train),
        "validation": np.concatenate(validation),
        "test": np.concatenate(test),
    }
