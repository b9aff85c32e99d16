"""Time the data path on made-up images: python -m benchmarks.data_reading. Linux only; needs 5 GB of disk."""

import os
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
from PIL import Image

from benchmarks.containers import watched_memory
from image_transformer import devices
from image_transformer.data.loading import open_dataset
from image_transformer.data.source import DataConfig
from image_transformer.training.batches import Batches

IMAGENET_IMAGES = 1_281_149
rng = np.random.default_rng(0)


def random_images(count: int) -> np.ndarray:
    return rng.integers(0, 256, (count, 32, 32, 3), np.uint8)


def time_opening(label: str, source: Path) -> None:
    for attempt in ("first", "second"):
        start = time.perf_counter()
        open_dataset(DataConfig(source=str(source))).splits()
        print(f"{label}, {attempt} time: {time.perf_counter() - start:.2f} s")


def time_files(folder: Path, count: int) -> None:
    for index, image in enumerate(random_images(count)):
        (folder / str(index % 10)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / str(index % 10) / f"{index}.png")
    time_opening(f"{count:,} PNGs", folder)


def time_array(path: Path) -> None:
    array = np.lib.format.open_memmap(path, "w+", np.uint8, (IMAGENET_IMAGES, 32, 32, 3))
    for piece in np.array_split(array, 500):
        piece[:] = random_images(len(piece))
    array.flush()
    readings = watched_memory()
    time_opening(f"{IMAGENET_IMAGES:,} images in an array", path)
    training = open_dataset(DataConfig(source=str(path))).splits()["train"]
    for size in (32, 256):
        batches, steps = Batches(training, size, seed=0), 500_000 // size
        start = time.perf_counter()
        for step in range(steps):
            jax.block_until_ready(batches(step))
        print(f"batches of {size}: {steps * size / (time.perf_counter() - start):,.0f} images/s")
    print(f"peak memory beyond the page cache: {max(readings):,.0f} MB")


if __name__ == "__main__":
    devices.use_cores()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["IMAGE_TRANSFORMER_CACHE"] = f"{scratch}/cache"
        for count in (5_000, 50_000):
            time_files(Path(scratch, str(count)), count)
        time_array(Path(scratch, "images.npy"))
