"""Bringing a picture of any size and colour to a model's image shape."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from PIL import Image

from image_transformer.config import ImageShape
from image_transformer.data.dataset import pixel_hashes
from image_transformer.errors import require

CELEBA_SIZE, CELEBA_CROP = (218, 178), np.s_[40:-40, 20:-20]


@dataclass(frozen=True)
class Recipe:
    shape: ImageShape
    fit: str = "resize"
    patches: int = 1  # from one picture, at most

    def apply(self, name: str, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The images that one picture gives, [count, height, width, channels], and their hashes."""
        digest, pixels = pixel_hashes([pixels]), with_channels(pixels, self.shape[2])
        if self.fit == "patches":
            patches = self.random_patches(name, pixels, np.random.default_rng(digest))
            return patches, digest.repeat(len(patches))
        if self.fit == "celeba":
            require(pixels.shape[:2] == CELEBA_SIZE, f"{name} is not 178 x 218, as CelebA's aligned faces are.")
            pixels = pixels[CELEBA_CROP]
        return area_resize(centre_crop(pixels, *self.shape[:2]), *self.shape[:2])[None], digest

    def random_patches(self, name: str, pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """As many as have the picture's area, up to the limit."""
        (height, width, _), (rows, columns, _) = self.shape, pixels.shape
        require(
            rows >= height and columns >= width,
            f"{name} is {columns} x {rows}, smaller than a patch of {width} x {height}. "
            'Remove it, or set data.fit = "resize".',
        )
        count = min(rows * columns // (height * width), self.patches)
        corners = rng.integers((rows - height + 1, columns - width + 1), size=(count, 2))
        return np.stack([pixels[top : top + height, left : left + width] for top, left in corners])


def with_channels(pixels: np.ndarray, channels: int) -> np.ndarray:
    """Grey or RGB, with any alpha laid over white."""
    if pixels.shape[2] == channels:
        return pixels
    picture = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return np.atleast_3d(np.asarray(picture.convert("L" if channels == 1 else "RGB")))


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
