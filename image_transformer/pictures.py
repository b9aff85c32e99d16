"""Images as files: a contact sheet, an array, or a folder of PNGs."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from image_transformer.errors import require
from image_transformer.files import replacing

GAP = 4
CELL = 128  # small images are enlarged to about this many pixels,
SHEET = 2048  # as long as the sheet's longer side stays under this


def to_picture(image: np.ndarray) -> Image.Image:
    return Image.fromarray(image[..., 0] if image.shape[-1] == 1 else image)


def contact_sheet(images: np.ndarray, labels: Sequence[str] = ()) -> Image.Image:
    """A grid, enlarged by a whole factor without smoothing. With labels, each has an equal row of images."""
    count, height, width = images.shape[:3]
    columns = count // len(labels) if labels else min(count, max(8, math.isqrt(count - 1) + 1))
    rows = -(-count // columns)
    scale = max(1, min(CELL // max(height, width), SHEET // max(rows * height, columns * width)))
    down, across = scale * height + GAP, scale * width + GAP

    font = ImageFont.load_default(16)
    margin = GAP + max((int(font.getlength(label)) + 3 * GAP for label in labels), default=0)
    sheet = Image.new("RGB", (margin + columns * across, GAP + rows * down), "white")
    for index, image in enumerate(images):
        row, column = divmod(index, columns)
        sheet.paste(to_picture(image.repeat(scale, 0).repeat(scale, 1)), (margin + column * across, GAP + row * down))
    for row, label in enumerate(labels):
        ImageDraw.Draw(sheet).text((2 * GAP, (row + 0.5) * down), label, "black", font, anchor="lm")
    return sheet


def save_images(path: Path, images: Iterable[np.ndarray], shape: tuple[int, ...], labels: Sequence[str] = ()) -> None:
    """Write images as they come, in the form that the path's ending asks for. `shape` is that of them all."""
    suffix = path.suffix.lower()
    is_file = suffix in (".png", ".npy")
    require(not (path.is_dir() if is_file else path.is_file()), f"{path} is in the way. Choose another --out.")
    (path.parent if is_file else path).mkdir(parents=True, exist_ok=True)
    if suffix == ".png":
        with replacing(path) as partial:
            contact_sheet(np.fromiter(images, (np.uint8, shape[1:])), labels).save(partial, "png")
    elif suffix == ".npy":
        with replacing(path) as partial, partial.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": shape})
            file.writelines(image.tobytes() for image in images)
    else:
        prefixes = [label.replace(" ", "-") for label in labels] or ["sample"]
        for index, image in enumerate(images):
            to_picture(image).save(path / f"{prefixes[index * len(prefixes) // shape[0]]}-{index:05}.png")
