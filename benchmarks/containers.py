"""Time and memory of opening each container, at one size and at ten times that. Linux only; needs 5 GB of disk.

python -m benchmarks.containers [COUNT]
"""

import gzip
import io
import multiprocessing
import os
import struct
import sys
import tarfile
import tempfile
import threading
import time
import zipfile
from array import array
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
from joblib.externals.loky import get_reusable_executor
from pyarrow import parquet

from image_transformer.data.loading import open_dataset
from image_transformer.data.source import DataConfig

SIDE, PART = 32, 10_000


def parts(count: int) -> Iterator[np.ndarray]:
    random = np.random.default_rng(0)
    return (
        random.integers(0, 256, (min(PART, count - start), SIDE, SIDE), np.uint8) for start in range(0, count, PART)
    )


def files(images: np.ndarray) -> list[bytes]:
    """PGM costs nothing to write."""
    return [b"P5 %d %d 255\n" % (SIDE, SIDE) + image.tobytes() for image in images]


def write_idx(folder: Path, count: int) -> None:
    with gzip.open(folder / "train-images-idx3-ubyte.gz", "wb", 0) as file:
        file.writelines([struct.pack(">HBB3I", 0, 8, 3, count, SIDE, SIDE)])
        file.writelines(images.tobytes() for images in parts(count))


def write_zip(folder: Path, count: int) -> None:
    with zipfile.ZipFile(folder / "train.zip", "w") as archive:
        for number, content in enumerate(content for images in parts(count) for content in files(images)):
            archive.writestr(f"{number % 10}/{number}.pgm", content)


def write_tars(folder: Path, count: int) -> None:
    for shard, images in enumerate(parts(count)):
        with tarfile.open(folder / f"train-{shard}.tar", "w") as archive:
            for number, content in enumerate(files(images)):
                (member := tarfile.TarInfo(f"{number}.pgm")).size = len(content)
                archive.addfile(member, io.BytesIO(content))


def write_parquet(folder: Path, count: int) -> None:
    for shard, images in enumerate(parts(count)):
        table = pa.table({"image": [{"bytes": content} for content in files(images)]})
        parquet.write_table(table, folder / f"train-{shard}.parquet", row_group_size=100)


def write_npz(folder: Path, count: int) -> None:
    for shard, images in enumerate(parts(count)):
        np.savez(folder / f"train_{shard}", image=images)


def watched_memory() -> array:
    """A growing list of readings, in MB, of all that this process holds beyond the page cache."""
    readings = array("d")  # Python's floats, scattered over the heap, would keep freed memory from going back

    def watch() -> None:
        while True:
            readings.append(int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) / 1000)
            time.sleep(0.02)

    threading.Thread(target=watch, daemon=True).start()
    return readings


def opening(folder: Path) -> tuple[float, float]:
    """The seconds, and this process's peak MB. Each worker holds a thousand images at most."""
    readings = watched_memory()
    start = time.perf_counter()
    open_dataset(DataConfig(source=str(folder))).splits()
    seconds = time.perf_counter() - start
    get_reusable_executor().shutdown()  # or this process would wait minutes for its idle workers
    return seconds, max(readings)


if __name__ == "__main__":
    most = int(sys.argv[1]) if sys.argv[1:] else 500_000
    for write in (write_idx, write_npz, write_parquet, write_tars, write_zip):
        for count in (most // 10, most):
            with tempfile.TemporaryDirectory() as scratch:
                os.environ["IMAGE_TRANSFORMER_CACHE"] = f"{scratch}/cache"
                (folder := Path(scratch, "data")).mkdir()
                write(folder, count)
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                    seconds, memory = fresh.submit(opening, folder).result()
            print(f"{write.__name__[6:]:8} {count:8,} images {seconds:6.1f} s {memory:6.0f} MB", flush=True)
