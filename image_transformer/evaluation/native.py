"""Whole pictures at their own sizes: their exact bits/dim beside lossless files', and maps of where the bits go."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from PIL import Image

from image_transformer.data.dataset import Split
from image_transformer.data.preparing import whole_pictures
from image_transformer.files import is_free, replacing
from image_transformer.messages import progress, require
from image_transformer.pictures import file_bits_per_dim, in_a_name
from image_transformer.run import Run

LONGEST_WEBP_SIDE = 16_383
MOST_MAPPED_BITS = 8


@dataclass(frozen=True)
class Files:
    """The mean bits/dim of the same pictures as lossless files, headers included."""

    png_bits_per_dim: float
    webp_bits_per_dim: float | None  # the format cannot hold every size

    def __str__(self) -> str:
        webp = "" if self.webp_bits_per_dim is None else f" and lossless WebP {self.webp_bits_per_dim:.4f}"
        return f"PNG takes {self.png_bits_per_dim:.4f}{webp}, headers included."


def native_bits(run: Run, images: Split, maps: Path | None) -> tuple[np.ndarray, np.ndarray, Files]:
    """Each picture's bits/dim, and its PNG's. One picture is held at a time."""
    if maps:
        require(is_free(maps), f"{maps} is in the way. The maps need a new or empty folder.")
        maps.mkdir(parents=True, exist_ok=True)
    (source, recipe), rows = images.origin, []
    with progress("Scoring", len(images)) as bar, ThreadPoolExecutor(1) as pool:
        for number, (name, picture) in enumerate(whole_pictures(source, recipe, images.rows)):
            picture = run.alphabet.quantised(picture)
            files = pool.submit(in_files, picture[None])
            label = images.labels[number : number + 1] if run.label_names else None
            (bits,) = run.bits(picture[None], label)
            rows.append((bits.mean(dtype=np.float64), *files.result()))
            if maps:
                with replacing(maps / f"{number:05}-{in_a_name(Path(name).stem)}.png") as partial:
                    bits_map(bits).save(partial)
            bar.update()
    each, png, webp = np.transpose(rows)
    return each, png, Files(float(png.mean()), None if np.isnan(webp).any() else float(webp.mean()))


def in_files(images: np.ndarray) -> tuple[float, float]:
    fits = max(images.shape[1:3]) <= LONGEST_WEBP_SIDE
    return file_bits_per_dim(images, "png"), file_bits_per_dim(images, "webp") if fits else np.nan


def bits_map(bits: np.ndarray) -> Image.Image:
    """Every map has one scale, from black for no bits to pale yellow for 8 bits/dim or more."""
    picture = Image.fromarray((bits.mean(-1) * (255 / MOST_MAPPED_BITS)).clip(0, 255).round().astype(np.uint8))
    picture.putpalette(colormaps["inferno"](np.arange(256), bytes=True)[:, :3].tobytes())
    return picture
