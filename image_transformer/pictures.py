"""Images as files: a contact sheet, an array, or a folder of PNGs."""

import io
import math
import mimetypes
import re
import shutil
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from matplotlib import get_data_path
from matplotlib.ft2font import FT2Font
from PIL import Image, ImageDraw, ImageFont

from image_transformer.files import replacing
from image_transformer.messages import counted, require

USUAL_FONT = str(Path(get_data_path(), "fonts/ttf/DejaVuSans.ttf"))  # Pillow's own lacks accents


@cache
def characters_of(font: str) -> frozenset[str]:
    return frozenset(filter(str.isprintable, map(chr, FT2Font(font).get_charmap())))


def escaped(text: str, fonts: Iterable[str]) -> str:
    """The text with Python's escapes for characters that none of the fonts has, which would all be blank boxes."""
    known = [characters_of(font) for font in fonts]
    return "".join(char if any(char in own for own in known) else ascii(char)[1:-1] for char in text)


def font_for(text: str) -> str:
    """The first font on this machine that has all the characters, or else the usual one."""

    def fonts() -> Iterator[str]:
        yield USUAL_FONT
        from matplotlib.font_manager import fontManager  # slow to import

        regular = (font for font in fontManager.ttflist if font.style == "normal" and "Last Resort" not in font.name)
        yield from (font.fname for font in sorted(regular, key=lambda font: (font.weight != 400, font.fname)))

    wanted = set(filter(str.isprintable, text))
    return next((font for font in fonts() if wanted <= characters_of(font)), USUAL_FONT)


GAP = 4
HEADING = 24
CELL = 128  # small images are enlarged to about this many pixels,
SHEET = 2048  # as long as the sheet's longer side stays under this
MOST_SHEET_PIXELS = 500_000_000
# By a sheet's ending: about its longest possible side, and how Pillow is to write it.
JPEG, TIFF = (64_000, {"quality": 95, "subsampling": 0}), (math.inf, {"compression": "tiff_adobe_deflate"})
SHEETS: dict[str, tuple[float, dict[str, Any]]] = {".jpg": JPEG, ".jpeg": JPEG, ".tif": TIFF, ".tiff": TIFF}
SHEETS |= {".png": (math.inf, {}), ".bmp": (math.inf, {}), ".webp": (15_000, {"lossless": True})}
ARRAYS = (".npy", ".npz")
OTHER_FILES = {".gz", ".tgz", ".pt", ".pth", ".pkl", ".pickle", ".mat", ".hdf5", ".parquet", ".safetensors", ".jxl"}
OTHER_FILES |= {".zst", ".xz", ".bz2", ".7z", ".rar", ".ckpt", ".jsonl", ".arrow", ".tfrecord", ".exr", ".mkv", ".dat"}


class Beside(NamedTuple):
    """Columns to show before and after the samples, by heading. Each has one image for every row."""

    before: dict[str, np.ndarray]
    after: dict[str, np.ndarray]


def to_picture(image: np.ndarray) -> Image.Image:
    return Image.fromarray(image[..., 0] if image.shape[-1] == 1 else image)


def file_bits_per_dim(images: np.ndarray, kind: str) -> float:
    """The bits/dim of each image as a lossless "png" or "webp" file of its own, header included."""
    files = io.BytesIO()
    for image in images:
        to_picture(image).save(files, kind, optimize=True, lossless=True)
    return 8 * files.tell() / images.size


def count_columns(count: int, labels: Sequence[str]) -> int:
    return count // len(labels) if labels else min(count, max(8, math.isqrt(count - 1) + 1))


def contact_sheet(images: np.ndarray, labels: Sequence[str] = (), beside: Beside | None = None) -> Image.Image:
    """A grid, enlarged by a whole factor without smoothing. With labels, each has an equal row of images."""
    count, height, width = images.shape[:3]
    columns, headings = count_columns(count, labels), []
    if beside:
        before, after = ([column[:, None] for column in side.values()] for side in beside)
        grid = np.concatenate([*before, images.reshape(-1, columns, *images.shape[1:]), *after], 1)
        headings = [*beside.before, *["sample"] * columns, *beside.after]
        images, columns = grid.reshape(-1, *images.shape[1:]), len(headings)
    rows = -(-len(images) // columns)
    side = min(max(height, width), 1.5 * min(height, width))  # or a long image's pixels would be too small to see
    scale = max(1, min(int(CELL // side), SHEET // max(rows * height, columns * width)))
    down, across = scale * height + GAP, scale * width + GAP

    fonts = {label: font_for(label) for label in labels}
    lettered = {label: (escaped(label, [font]), ImageFont.truetype(font, 15)) for label, font in fonts.items()}
    left = GAP + max((int(font.getlength(text)) + 3 * GAP for text, font in lettered.values() if text), default=0)
    top = HEADING if headings else GAP
    sheet = Image.new("RGB", (left + columns * across, top + rows * down), "white")
    for index, image in enumerate(images):
        row, column = divmod(index, columns)
        sheet.paste(to_picture(image.repeat(scale, 0).repeat(scale, 1)), (left + column * across, top + row * down))
    pen = ImageDraw.Draw(sheet)
    for row, (text, font) in enumerate(map(lettered.__getitem__, labels)):
        pen.text((2 * GAP, top + (row + 0.5) * down), text, "black", font, anchor="lm")
    for column, heading in enumerate(headings):
        fitting = ImageFont.truetype(USUAL_FONT, min(15, max(across // 4, 1)))
        pen.text((left + (column + 0.5) * across, HEADING / 2), heading, "black", fitting, anchor="mm")
    return sheet


def is_one_file(path: Path) -> bool:
    return path.suffix.lower() in (*SHEETS, *ARRAYS)


def require_room(path: Path, shape: tuple[int, ...], labels: Sequence[str]) -> None:
    """Refuse a path that cannot take images of this whole shape, before any is sampled."""
    (count, height, width, _), suffix = shape, path.suffix.lower()
    is_file = is_one_file(path)
    require(not (path.is_dir() if is_file else path.is_file()), f"{path} is in the way. Choose another --out.")
    require(
        is_file
        or path.is_dir()
        or suffix not in {*mimetypes.MimeTypes().types_map[True], *Image.registered_extensions(), *OTHER_FILES},
        f"Images are not written as {suffix}. End --out in one of {', '.join([*SHEETS, *ARRAYS])}, or name a folder.",
    )
    if suffix in SHEETS:
        columns = count_columns(count, labels)
        sides = columns * (width + GAP), -(-count // columns) * (height + GAP)
        require(
            math.prod(sides) <= MOST_SHEET_PIXELS and max(sides) <= SHEETS[suffix][0],
            f"A sheet of {sides[0]:,} x {sides[1]:,} pixels is too large for {suffix}. Write an .npz or a folder.",
        )
    if suffix in ARRAYS:
        free = shutil.disk_usage(next(folder for folder in path.absolute().parents if folder.exists())).free
        require(
            math.prod(shape) <= free,
            f"{path} would take {math.prod(shape) / 1e6:,.0f} MB for {counted(count, 'image')}, "
            f"and its disk has {free / 1e6:,.0f} MB free.",
        )


def save_images(
    path: Path,
    images: Iterable[np.ndarray],
    shape: tuple[int, ...],  # of them all
    labels: Sequence[str] = (),  # of the rows
    beside: Beside | None = None,  # shown on a sheet only
    classes: np.ndarray | None = None,  # each image's, kept in an .npz only
    framed: bool = True,  # otherwise the one image is written as it is, in place of a sheet
    dtype: Any = np.uint8,  # of an array
) -> None:
    """Write images as they come, in the form that the path's ending asks for."""
    require_room(path, shape, labels)
    suffix = path.suffix.lower()
    if not is_one_file(path):
        return save_each(path, images, shape[0], labels)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial:
        if suffix in SHEETS:
            stack = np.fromiter(images, (np.uint8, shape[1:]))
            (contact_sheet(stack, labels, beside) if framed else to_picture(stack[0])).save(
                partial, **SHEETS[suffix][1]
            )
        elif suffix == ".npy":
            with partial.open("wb") as file:
                write_array(file, images, shape, dtype)
        else:  # as np.savez would, which is what the usual tools for FID read
            with zipfile.ZipFile(partial, "w") as archive:
                with archive.open("arr_0.npy", "w", force_zip64=True) as member:
                    write_array(member, images, shape, dtype)
                if classes is not None:
                    with archive.open("arr_1.npy", "w") as member:
                        np.save(member, classes)


def write_array(file: IO[bytes], images: Iterable[np.ndarray], shape: tuple[int, ...], dtype: Any) -> None:
    np.lib.format.write_array_header_1_0(file, {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape})
    file.writelines(image.tobytes() for image in images)


def in_a_name(text: str) -> str:
    """The text as part of a file's name, on any system."""
    return re.sub(r"[^\w.]+", "-", text).encode()[:200].decode(errors="ignore")


def save_each(folder: Path, images: Iterable[np.ndarray], count: int, labels: Sequence[str]) -> None:
    """The number comes first in a file's name, so that the files sort in the order of the array."""
    endings = [in_a_name(f" {label}") for label in labels] or [""]
    digits = max(5, len(str(count)))

    def name(index: int) -> str:
        return f"sample-{index:0{digits}}{endings[index * len(endings) // count][:80].rstrip('-')}.png"

    folder.mkdir(parents=True, exist_ok=True)
    earlier = {file.name for file in folder.glob("sample-*.png")}
    earlier.difference_update(map(name, range(count)) if earlier else ())
    require(not earlier, f"{folder} holds other samples, which would be mixed with these. Choose another --out.")
    for index, image in enumerate(images):
        with replacing(folder / name(index)) as partial:
            to_picture(image).save(partial)
