"""Image files and deeper numbers as 8-bit pixels: decoding, orientation, colour profiles, and black and white."""

import io
import re
import struct
import warnings
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFile

from image_transformer.data.source import ImageShape
from image_transformer.messages import UserError, require, require_library

SLACK = 1e-3  # for rounding in whatever made the numbers
SENSOR_BITS = (10, 12, 14, 16)


class Range(NamedTuple):
    black: float
    white: float

    def to_uint8(self, array: np.ndarray) -> np.ndarray:
        levels = array.astype(np.float32)
        levels -= self.black
        levels *= 255 / (self.white - self.black)
        return np.rint(levels, levels).clip(0, 255, levels).astype(np.uint8)


Levels = dict[str, Range]  # by the name of the numbers' type


class Extent(NamedTuple):
    """What is known of some numbers of one type."""

    dtype: str
    low: float
    high: float
    whole: bool = True
    widened: bool = False  # from 8 bits to 16, which makes each a multiple of 257

    @classmethod
    def of(cls, array: np.ndarray, name: str) -> "Extent":
        """The extent of an array, which is read a piece at a time."""
        require(array.dtype.kind in "biuf", f"{name} holds {array.dtype}, not pixels. Save it as uint8.")
        extents = []
        for piece in np.array_split(array, min(len(array), array.size // 2**22 + 1)):
            whole = array.dtype.kind != "f" or (piece == np.floor(piece)).all()
            widened = array.dtype.kind in "iu" and piece.max() >= 257 and not (piece % 257).any()
            low, high = float(piece.min()), float(piece.max())
            extents.append(cls(array.dtype.name, low, high, bool(whole), bool(widened) or low == high == 0))
        return cls.joined(extents)

    @classmethod
    def joined(cls, extents: Iterable["Extent"]) -> "Extent":
        dtypes, lows, highs, whole, widened = zip(*extents, strict=True)
        return cls(dtypes[0], float(np.min(lows)), float(np.max(highs)), all(whole), all(widened))

    def plain_range(self, name: str, hint: str = "") -> Range:
        """What stands for black and for white."""
        dtype, low, high, whole, widened = self
        floats = dtype.startswith("float")
        if low >= -SLACK and high <= 1 + SLACK:
            return Range(0, 1)
        # Data that only dips below zero, or is centred on it with half the span, is something else.
        if floats and -1 - SLACK <= low < -0.6 and high <= 1 + SLACK:
            return Range(-1, 1)
        if low >= 0 and high <= 255 and high >= (32 if whole else 128):
            return Range(0, 255)
        if not floats and low >= 0 and 2**9 <= high < 2**16:
            return Range(0, 2 ** (16 if widened else next(bits for bits in SENSOR_BITS if high < 2**bits)) - 1)
        raise UserError(
            f"{name} holds {dtype} from {low:g} to {high:g}, so black and white are unclear. "
            f"Save it as uint8, or as floats from 0 to 1.{hint}"
        )

    def goes_with(self, other: "Extent") -> bool:
        """Whether both are on one scale. Floats from 0 to 1 in one split are no part of another's 255, or its -1."""
        ours, theirs = ((extent.low < -SLACK, extent.high > 1 + SLACK) for extent in (self, other))
        return self.dtype == other.dtype and (ours == theirs or not self.dtype.startswith("float"))


def to_uint8(values: np.ndarray, levels: Levels, name: str) -> np.ndarray:
    """One picture's grey levels. A type that the levels lack is read by the legacy rules for files."""
    if levels and (own := levels.get(values.dtype.name)):
        return own.to_uint8(values)
    if values.dtype == np.uint8:
        return values
    if values.dtype.name == "uint16":
        return Range(0, 2**16 - 1).to_uint8(values) if values.shape[2] == 1 else (values >> 8).astype(np.uint8)
    return Extent.of(values, name).plain_range(name).to_uint8(values)


Result = TypeVar("Result")
Opener = Callable[[], ImageFile.ImageFile]

FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF")
LEGACY_SUFFIXES = {".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm"}
LEGACY_SUFFIXES |= {".avif"}
SUFFIXES = LEGACY_SUFFIXES | {".heic", ".heif", ".hif", ".pbm", ".pnm"}
LOSSY_SUFFIXES = (".jpg", ".jpeg", ".heic")
MAX_PIXELS = 1_000_000_000
# Pillow's warnings about notes that we do not use. They name no file, and any other warning is shown.
ABOUT_METADATA = "(possibly )?corrupt EXIF data|Metadata Warning|Truncated File Read|.* malformed MPO file"
# By EXIF orientation: whether the stored rows and columns are swapped, and then the direction of each.
UPRIGHT = {2: (0, 1, -1), 3: (0, -1, -1), 4: (0, -1, 1), 5: (1, 1, 1), 6: (1, 1, -1), 7: (1, -1, -1), 8: (1, -1, 1)}


def reading(name: str, content: Path | bytes, work: Callable[[Opener], Result]) -> Result:
    """The result of some work on a file. Whatever goes wrong in it is put down to the file."""
    own_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None  # Pillow's is below some cameras'
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ABOUT_METADATA, UserWarning, "PIL")
            try:
                return work(partial(opened, name, content, FORMATS))
            except (OSError, SyntaxError, ValueError, struct.error) as error:
                stored = content if isinstance(content, bytes) else content.read_bytes()
                if stored[4:8] == b"ftyp" and b"avif" not in stored[8:32]:
                    return work(partial(opened, name, stored, heif_formats(name)))
                with suppress(Exception):  # if the fault is in the pixels, the first error says most
                    return work(partial(opened, name, without_metadata(stored), FORMATS))
                raise error
    except UserError:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds
        cause = "it is damaged, or in no known format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise UserError(f"Cannot read the image {name}: {cause}. Repair it, or remove it.") from error
    finally:
        Image.MAX_IMAGE_PIXELS = own_limit


def opened(name: str, content: Path | bytes, formats: tuple[str, ...]) -> ImageFile.ImageFile:
    """The picture, of which only the header has been read."""
    picture = Image.open(io.BytesIO(content) if isinstance(content, bytes) else content, formats=formats)
    if picture.width * picture.height > MAX_PIXELS:
        picture.close()
        raise UserError(
            f"{name} is {picture.width:,} x {picture.height:,}, over the limit of {MAX_PIXELS:,} pixels. "
            "Shrink it, or cut it into tiles."
        )
    return picture


def heif_formats(name: str) -> tuple[str, ...]:
    """Registers the plug-in in this process, which may be a worker."""
    require_library("pillow_heif", "pillow-heif", f"The HEIC photo {name}")
    import pillow_heif

    pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)
    return ("HEIF",)


def without_metadata(stored: bytes) -> bytes:
    """A PNG or JPEG with only what its pixels depend on. Pillow has no way to pass over a faulty part."""
    if stored.startswith(b"\x89PNG"):
        kept, start = [stored[:8]], 8
        while start + 12 <= len(stored) and stored[start + 4 : start + 8] != b"IEND":
            chunk = stored[start : start + 12 + int.from_bytes(stored[start : start + 4])]
            sound_exif = chunk[4:8] == b"eXIf" and zlib.crc32(chunk[4:-4]).to_bytes(4) == chunk[-4:]
            kept += [chunk] * (chunk[4:8] in (b"IHDR", b"PLTE", b"tRNS", b"IDAT") or sound_exif)
            start += len(chunk)
        return b"".join([*kept, b"\0\0\0\0IEND\xaeB`\x82"])
    kept, start = [stored[:2]], 2
    while stored.startswith(b"\xff\xd8") and stored[start] == 0xFF and stored[start + 1] != 0xDA:  # until the scan
        segment = stored[start : start + 2 + int.from_bytes(stored[start + 2 : start + 4])]
        needed = len(segment) >= 16 and segment[4:].startswith((b"JFIF", b"Exif", b"Adobe"))
        kept += [segment] * (segment[1] < 0xE0 or needed)
        start += len(segment)
    return b"".join([*kept, stored[start:]])


def is_grey(picture: Image.Image) -> bool:
    return picture.getbands()[0] in ("1", "L", "I", "F") and picture.mode != "LAB"


def is_deep(picture: ImageFile.ImageFile) -> bool:
    return picture.mode[0] in "IF" or bool(re.fullmatch("RGB[AX]?;16[BLN]", raw_mode(picture)))


def raw_mode(picture: ImageFile.ImageFile) -> str:
    """How a PNG or TIFF stores its pixels. Loading the picture forgets it."""
    args: Any = picture.tile[0].args if picture.format in ("PNG", "TIFF") else ""
    return str(args if isinstance(args, str) else args[0])


def turns(picture: Image.Image) -> tuple[int, int, int]:
    with suppress(Exception):  # a viewer shows a picture with faulty EXIF data as it is stored
        return UPRIGHT[picture.getexif()[ExifTags.Base.Orientation]]
    return 0, 1, 1


def inspect(name: str, content: Path | bytes) -> tuple[ImageShape, Extent | None]:
    """The shape, once the file's checksums hold. Only a file of over 8 bits is decoded, for its extent."""

    def work(open_picture: Opener) -> tuple[ImageShape, Extent | None]:
        with open_picture() as picture:
            # Asking a PNG for EXIF data that is not in its header would decode it. Pillow turns a TIFF itself.
            noted = picture.info.keys() & {"exif", "xmp", "Raw profile type exif"} and picture.format != "TIFF"
            channels, deep, (width, height) = 1 if is_grey(picture) else 3, is_deep(picture), picture.size
            if noted and turns(picture)[0]:
                width, height = height, width
            if picture.fp:
                picture.verify()
        return (height, width, channels), Extent.of(samples(open_picture)[0], name) if deep else None

    return reading(name, content, work)


def decode(name: str, content: Path | bytes) -> Callable[[Levels], np.ndarray]:
    """The upright first frame at any levels, as uint8 [height, width, channels]. A 2nd or 4th channel is alpha."""
    values, alpha, hidden = reading(name, content, samples)

    def at(levels: Levels) -> np.ndarray:
        pixels = to_uint8(values, levels, name)
        pixels = pixels if hidden is None else np.where(hidden, np.uint8(255), pixels)
        return pixels if alpha is None else np.dstack([pixels, alpha])

    return at


def samples(open_picture: Opener) -> tuple[np.ndarray, np.ndarray | None, np.ndarray | None]:
    """The colours at their stored depth, any alpha, and where a colour that stands for transparency is."""
    with open_picture() as picture:
        stored, deep, key = raw_mode(picture), is_deep(picture), picture.info.get("transparency")
        picture.load()
        swapped, down, across = turns(picture)
        # Pillow scales these pixels to 8 bits, but not the colour that stands for transparency.
        scale = 1 if deep else {"L;2": 85, "L;4": 17}.get(stored)
        values = np.atleast_3d(np.asarray(picture if scale else in_screen_colours(picture)))
    if deep and values.shape[2] > 1:
        values = values.astype(np.uint16) << 8 | low_bytes(open_picture, stored)
    elif picture.mode == "I" and picture.format != "TIFF":
        values = values.astype(np.uint16)
    values = (values.swapaxes(0, 1) if swapped else values)[::down, ::across]
    if values.shape[2] in (2, 4):
        return values[..., :-1], (values[..., -1] >> 8 * deep).astype(np.uint8), None
    return values, None, (values == np.array(key) * scale).all(-1, keepdims=True) if scale and key is not None else None


def low_bytes(open_picture: Opener, stored: str) -> np.ndarray:
    """Pillow keeps only the high byte of 16-bit colour. Told of the other byte order, it keeps the low one."""
    other = stored[:-1] + ("L" if stored.endswith("B") else "B")
    with open_picture() as picture:
        tiles: list[Any] = picture.tile
        picture.tile = [t._replace(args=other if isinstance(t.args, str) else (other, *t.args[1:])) for t in tiles]
        return np.asarray(picture)


def in_screen_colours(picture: Image.Image) -> Image.Image:
    if picture.mode == "CMYK" and (profile := picture.info.get("icc_profile")):
        with suppress(OSError, TypeError, ImageCms.PyCMSError):  # a broken profile is as good as none
            inks, screen = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(picture, inks, screen, outputMode="RGB") or picture
    mode = ("L" if is_grey(picture) else "RGB") + ("A" if picture.has_transparency_data else "")
    return picture if picture.mode == mode else picture.convert(mode)
