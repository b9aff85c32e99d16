"""Images as files: a contact sheet, an array, or a folder of PNGs."""

import io
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib import get_data_path
from PIL import Image, ImageDraw, ImageFont

from image_transformer.errors import require
from image_transformer.files import replacing

GAP = 4
HEADING = 24
CELL = 128  # small images are enlarged to about this many pixels,
SHEET = 2048  # as long as the sheet's longer side stays under this


class Beside(NamedTuple):
    """Columns to show before and after the samples, by heading. Each has one image for every row."""

    before: dict[str, np.ndarray]
    after: dict[str, np.ndarray]


def to_picture(image: np.ndarray) -> Image.Image:
    return Image.fromarray(image[..., 0] if image.shape[-1] == 1 else image)


def file_bits_per_dim(images: np.ndarray, kind: str) -> float:
    """With each image as a lossless "png" or "webp" file of its own, header included."""
    files = io.BytesIO()
    for image in images:
        to_picture(image).save(files, kind, optimize=True, lossless=True)
    return 8 * files.tell() / images.size


def contact_sheet(images: np.ndarray, labels: Sequence[str] = (), beside: Beside | None = None) -> Image.Image:
    """A grid, enlarged by a whole factor without smoothing. With labels, each has an equal row of images."""
    count, height, width = images.shape[:3]
    columns = count // len(labels) if labels else min(count, max(8, math.isqrt(count - 1) + 1))
    headings = []
    if beside:
        before, after = ([column[:, None] for column in side.values()] for side in beside)
        grid = np.concatenate([*before, images.reshape(-1, columns, *images.shape[1:]), *after], 1)
        headings = [*beside.before, *["sample"] * columns, *beside.after]
        images, columns = grid.reshape(-1, *images.shape[1:]), len(headings)
    rows = -(-len(images) // columns)
    scale = max(1, min(CELL // max(height, width), SHEET // max(rows * height, columns * width)))
    down, across = scale * height + GAP, scale * width + GAP

    font = ImageFont.truetype(Path(get_data_path(), "fonts/ttf/DejaVuSans.ttf"), 15)  # Pillow's own lacks accents
    left = GAP + max((int(font.getlength(label)) + 3 * GAP for label in labels if label), default=0)
    top = HEADING if headings else GAP
    sheet = Image.new("RGB", (left + columns * across, top + rows * down), "white")
    for index, image in enumerate(images):
        row, column = divmod(index, columns)
        sheet.paste(to_picture(image.repeat(scale, 0).repeat(scale, 1)), (left + column * across, top + row * down))
    pen = ImageDraw.Draw(sheet)
    for row, label in enumerate(labels):
        pen.text((2 * GAP, top + (row + 0.5) * down), label, "black", font, anchor="lm")
    for column, heading in enumerate(headings):
        fitting = font.font_variant(size=min(15, max(across // 4, 1)))
        pen.text((left + (column + 0.5) * across, HEADING / 2), heading, "black", fitting, anchor="mm")
    return sheet


def save_images(
    path: Path,
    images: Iterable[np.ndarray],
    shape: tuple[int, ...],  # of them all
    labels: Sequence[str] = (),
    beside: Beside | None = None,  # shown on a sheet only
) -> None:
    """Write images as they come, in the form that the path's ending asks for."""
    suffix = path.suffix.lower()
    is_file = suffix in (".png", ".npy")
    require(not (path.is_dir() if is_file else path.is_file()), f"{path} is in the way. Choose another --out.")
    (path.parent if is_file else path).mkdir(parents=True, exist_ok=True)
    if suffix == ".png":
        with replacing(path) as partial:
            contact_sheet(np.fromiter(images, (np.uint8, shape[1:])), labels, beside).save(partial, "png")
    elif suffix == ".npy":
        with replacing(path) as partial, partial.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": shape})
            file.writelines(image.tobytes() for image in images)
    else:
        # The number comes first, so that the files sort in the order of the array.
        endings = [re.sub(r"[^\w.]+", "-", f" {label}")[:80].rstrip("-") for label in labels] or [""]
        digits = max(5, len(str(shape[0])))

        def name(index: int) -> str:
            return f"sample-{index:0{digits}}{endings[index * len(endings) // shape[0]]}.png"

        earlier = {file.name for file in path.glob("sample-*.png")}
        earlier.difference_update(map(name, range(shape[0])))
        require(not earlier, f"{path} holds other samples, which would be mixed with these. Choose another --out.")
        for index, image in enumerate(images):
            to_picture(image).save(path / name(index))
