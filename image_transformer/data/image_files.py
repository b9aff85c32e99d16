"""An image file's pixels as a viewer shows them, through Pillow."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageFile, ImageOps

from image_transformer.config import ImageShape
from image_transformer.data.levels import Range, plain_range
from image_transformer.errors import UserError, require

FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF")
SUFFIXES = {".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm", ".avif"}
MAX_PIXELS = 1_000_000_000


@contextmanager
def opened(name: str, content: Path | bytes) -> Iterator[ImageFile.ImageFile]:
    """Only the header has been read. Whatever goes wrong in the block is put down to the file."""
    own_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None  # Pillow's is below some cameras'
    file = io.BytesIO(content) if isinstance(content, bytes) else content
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(file, formats=FORMATS) as picture:
            require(
                picture.width * picture.height <= MAX_PIXELS,
                f"{name} is {picture.width:,} x {picture.height:,}, over the limit of {MAX_PIXELS:,} pixels. "
                "Shrink it, or cut it into tiles.",
            )
            yield picture
    except UserError:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds
        raise UserError(f"Cannot read the image {name}: {error}. Repair it, or remove it.") from error
    finally:
        Image.MAX_IMAGE_PIXELS = own_limit


def is_grey(picture: Image.Image) -> bool:
    return picture.getbands()[0] in ("1", "L", "I", "F")


def inspect(name: str, content: Path | bytes) -> ImageShape:
    """The shape, once the file's checksums hold. Nothing is decoded."""
    with opened(name, content) as picture:
        # Asking a PNG for EXIF data that is not in its header would decode it.
        sideways = "exif" in picture.info and picture.getexif().get(0x0112) in (5, 6, 7, 8)
        width, height = picture.size[::-1] if sideways else picture.size
        channels = 1 if is_grey(picture) else 3
        if picture.fp:
            picture.verify()
        return height, width, channels


def decode(name: str, content: Path | bytes) -> np.ndarray:
    """uint8 [height, width, channels] of the first frame, upright. A second or fourth channel is alpha."""
    with opened(name, content) as picture:
        transparent = picture.info.get("transparency")
        stored = picture.tile[0].args if picture.format == "PNG" else None
        ImageOps.exif_transpose(picture, in_place=True)
        if picture.mode == "F" or picture.mode.startswith("I"):  # Pillow would clip these, not scale them
            deep = np.atleast_3d(np.asarray(picture))
            sixteen_bits = picture.mode.startswith("I;16") or (picture.mode == "I" and picture.format != "TIFF")
            levels = Range(0, 2**16 - 1) if sixteen_bits else plain_range(deep, name)
            return np.where(deep == transparent, np.uint8(255), levels.to_uint8(deep))
        if transparent is not None and stored in ("L;2", "L;4", "RGB;16B"):
            # Pillow scales these pixels to 8 bits, but not the one colour that stands for transparency.
            scale = {"L;2": 85, "L;4": 17, "RGB;16B": 1 / 256}[str(stored)]
            pixels = np.atleast_3d(np.asarray(picture))
            hidden = (pixels == (np.array(transparent) * scale).astype(int)).all(-1, keepdims=True)
            return np.where(hidden, np.uint8(255), pixels)
        if picture.mode == "CMYK" and (profile := picture.info.get("icc_profile")):
            inks, screen = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
            return np.asarray(ImageCms.profileToProfile(picture, inks, screen, outputMode="RGB"))
        mode = ("L" if is_grey(picture) else "RGB") + ("A" if picture.has_transparency_data else "")
        return np.atleast_3d(np.asarray(picture if picture.mode == mode else picture.convert(mode)))
