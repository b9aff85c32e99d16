"""The CIFAR-10 binary release, packed or unpacked."""

import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import numpy as np

from image_transformer.data.arrays import read_array
from image_transformer.data.source import Source, stamp_of
from image_transformer.errors import UserError, require

BATCHES = {"train": [f"data_batch_{number}.bin" for number in range(1, 6)], "test": ["test_batch.bin"]}
NAMES = "batches.meta.txt"
FILES = {*BATCHES["train"], *BATCHES["test"], NAMES}
PICKLES = {"data_batch_1", "test_batch", "batches.meta", "cifar-10-batches-py", "cifar-10-python.tar.gz"}
RECORD = np.dtype([("label", "u1"), ("image", "u1", (3, 32, 32))])


def find_release(path: Path) -> Path | None:
    """The archive or the folder of batches that this path is or holds."""
    if path.is_file() and path.name.lower().endswith((".tar", ".tar.gz", ".tgz")):
        return path
    for folder in (path, path / "cifar-10-batches-bin"):
        if any((folder / name).is_file() for name in FILES):
            return folder
    if (packed := path / "cifar-10-binary.tar.gz").is_file():
        return packed
    refuse_pickles(path, {path.name} | {name for name in PICKLES if (path / name).exists()})
    return None


def refuse_pickles(path: Path, names: set[str]) -> None:
    require(
        not names & PICKLES,
        f"{path} is the Python release of CIFAR-10, made of pickles, which can run code and are never opened. "
        "Use the binary release, cifar-10-binary.tar.gz, from https://www.cs.toronto.edu/~kriz/cifar.html.",
    )


def packed_files(path: Path) -> Iterator[tuple[str, bytes]]:
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                name = PurePosixPath(member.name).name
                refuse_pickles(path, {name})
                if name in FILES and (file := archive.extractfile(member)):
                    yield name, file.read()
            while archive.fileobj.read(2**20):  # gzip's checksum comes last
                pass
    except (tarfile.TarError, EOFError, OSError, zlib.error) as error:
        raise UserError(f"{path} is damaged: {str(error).splitlines()[0]}. Fetch it again.") from error


def read_release(path: Path) -> dict[str, Source]:
    paths = [path] if path.is_file() else [path / name for name in sorted(FILES) if (path / name).exists()]
    files = dict(packed_files(path)) if path.is_file() else {file.name: file.read_bytes() for file in paths}
    require(files, f"{path} is not the CIFAR-10 binary release. Unpack it, and name the folder.")
    missing = sorted(FILES - files.keys())
    require(not missing, f"{path} lacks {', '.join(missing)} of the CIFAR-10 binary release.")
    classes = np.array(files.pop(NAMES).decode("utf-8-sig").split())
    for name, content in files.items():
        require(
            content and len(content) == max(map(len, files.values())) and len(content) % RECORD.itemsize == 0,
            f"{name} in {path} is cut short or damaged. Fetch it again.",
        )
    sources = {}
    for split, names in BATCHES.items():
        records = np.frombuffer(b"".join(files.pop(name) for name in names), RECORD)
        sources[split] = read_array(f"{path}[{split}]", stamp_of(paths)[0], records["image"], records["label"], classes)
    return sources
