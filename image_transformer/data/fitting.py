"""Bringing a picture of any size and colour to a model's image shape."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from image_transformer.config import ImageShape
from image_transformer.data.dataset import REGIONS
from image_transformer.data.identity import with_channels
from image_transformer.data.levels import Levels
from image_transformer.errors import require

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
        """As many as have the picture's area, up to the limit."""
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
    sums = area_sums(area_sums(pixels, height).swapaxes(0, 1), width).swapaxes(0, 1)
    area = pixels.shape[0] * pixels.shape[1]
    return ((2 * sums + area) // (2 * area)).astype(np.uint8)


def area_sums(rows: np.ndarray, count: int) -> np.ndarray:
    """Sums over `count` equal stretches of the first axis, times `count`: integers, the same on any machine."""
    whole, part = np.divmod(np.arange(count + 1) * len(rows), count)
    sums = np.stack([rows[start:stop].sum(0, dtype=np.int64) for start, stop in pairwise(whole)])
    cut_off = part[:, None, None] * rows[np.minimum(whole, len(rows) - 1)]
    return count * sums + np.diff(cut_off, axis=0)
