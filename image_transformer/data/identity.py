"""The hashes by which a picture is known again, however it is stored."""

import hashlib

import numpy as np
from PIL import Image

ALIASES = 5  # how many hashes `aliases_of` gives


def with_channels(pixels: np.ndarray, channels: int) -> np.ndarray:
    """The pixels as grey or RGB, with any alpha laid over white."""
    if pixels.shape[2] == channels:
        return pixels
    if pixels.shape[2] == 1:
        return np.concatenate([pixels] * 3, 2)
    picture = Image.fromarray(pixels)
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return np.atleast_3d(np.asarray(picture.convert("L" if channels == 1 else "RGB")))


def hash_of(pixels: np.ndarray) -> int:
    return int.from_bytes(hashlib.sha256(pixels.tobytes()).digest()[:8])


def identity_of(pixels: np.ndarray) -> int:
    return hash_of(with_channels(pixels, 3))


def aliases_of(pixels: np.ndarray, legacy_pixels: np.ndarray) -> tuple[int, ...]:
    """The hashes that a legacy run may hold for this picture: as it is stored now, and as RGB, RGBA, L and LA."""
    rgb = with_channels(pixels, 3)
    opaque, identity = np.full_like(rgb[..., :1], 255), hash_of(rgb)
    is_grey = all((part == part[..., :1]).all() for part in (rgb[0], rgb))  # one row settles it for most pictures
    greys = [hash_of(rgb[..., 0]), hash_of(np.dstack([rgb[..., 0], opaque]))] if is_grey else [identity] * 2
    stored = identity if legacy_pixels is rgb else hash_of(legacy_pixels)
    return stored, identity, hash_of(np.asarray(Image.fromarray(rgb).convert("RGBA"))), *greys
