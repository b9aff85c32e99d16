"""From the name of a data source to its images."""

import zipfile
from pathlib import Path

import numpy as np

from image_transformer.config import DataConfig
from image_transformer.data.dataset import SPLITS, Dataset, Split
from image_transformer.data.photos import read_photos
from image_transformer.errors import UserError, require


def open_dataset(config: DataConfig) -> Dataset:
    if config.source == "photos":
        return Dataset("photos", {name: Split.of(images) for name, images in read_photos().items()})
    folder = Path(config.source).expanduser().resolve()
    files = {name: folder / f"{name}.npz" for name in SPLITS}
    given = {name: Split.of(read_npz(path)) for name, path in files.items() if path.is_file()}
    require(given, f"There is no data at {folder}. --data takes photos, or a folder with train.npz in it.")
    return Dataset(str(folder), given)


def read_npz(path: Path) -> np.ndarray:
    try:
        with np.load(path) as arrays:
            images = arrays["image"]
    except (OSError, ValueError, KeyError, zipfile.BadZipFile) as error:
        raise UserError(f"Cannot read the array `image` of {path}: {error}") from error
    require(
        images.dtype == np.uint8 and images.ndim == 4,
        f"{path} must hold uint8 images, [N, H, W, C], not {images.dtype} {list(images.shape)}.",
    )
    return images
