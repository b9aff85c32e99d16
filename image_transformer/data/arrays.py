"""Images that come as arrays: .npy, .npz and IDX files, and the CIFAR-10 binary release."""

import gzip
import math
import re
import shutil
import struct
import zipfile
import zlib
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np

from image_transformer.data import splits as split_names
from image_transformer.data.alphabet import CODES_HINT
from image_transformer.data.archives import reading, require_modest
from image_transformer.data.source import Item, Source, cached, stamp_of
from image_transformer.data.splits import FILLERS, SPLIT_WORDS, as_text, listed, split_word, splits_among, words_of
from image_transformer.messages import UserError, counted, require, say

CODE_KEYS = ("codes", "tokens")
IMAGE_KEYS = ("image", "images", "x", "imgs", "img", "data", "pixels", *CODE_KEYS, "arr_0")
LABEL_KEYS = ("label", "labels", "y", "target", "targets", "arr_1")
CLASS_KEYS = ("label_names", "class_names", "classes")


def read_arrays(
    path: Path, legacy: bool, labels: Path | None = None, alone: bool = True, codes: bool = False
) -> dict[str, Source]:
    """The sources by split, where keys such as x_train or val_images name one, and otherwise under "all".

    `labels` is a file that goes with an .npy. A file that is not `alone` is one split among others.
    """
    stamp, _ = stamp_of(filter(None, (path, labels)))
    try:
        if path.suffix.lower() == ".npy":
            images, numbers = np.lib.format.open_memmap(path, "r"), np.load(labels) if labels else None
            sources = {"all": read_array(str(path), stamp, images, numbers, None, alone and not legacy, codes)}
        else:
            with zipfile.ZipFile(path) as archive:
                sources = read_npz(path, stamp, archive, legacy, alone, codes)
        return {split: replace(source, file=path) for split, source in sources.items()}
    except UserError:
        raise
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {error}\nSave plain arrays, not objects, with np.savez.") from error


def sort_keys(keys: list[str], legacy: bool) -> dict[str, dict[str, str]]:
    """The keys by split, and then by what is left of each without the split's name."""
    by_split: dict[str, dict[str, str]] = defaultdict(dict)
    if legacy:
        for key in keys:
            words = re.split(r"[_\-/ ]", key.lower())
            split = next((split_names.SPLIT_NAMES[word] for word in words if word in split_names.SPLIT_NAMES), "all")
            by_split[split]["_".join(word for word in words if word not in split_names.SPLIT_NAMES) or "images"] = key
        return by_split
    # A key that names images, such as train_images, has a better claim than train_raw.
    vague = {key for key in keys if (rest := split_word(key)[1]) and set(rest).isdisjoint(IMAGE_KEYS)}
    parsed = {key: split_word(key) for key in sorted(keys, key=lambda key: (key in vague, len(key)))}
    found = splits_among(sorted({word for word, _ in parsed.values()} | {"train"}))
    split_of = {word: split for split, words in found.items() for word in words} | SPLIT_WORDS
    for key, (word, rest) in parsed.items():
        if word in split_of:
            said = [other for other in rest if other not in FILLERS] or [other for other in rest if other in IMAGE_KEYS]
            meaning = "_".join(said[:1] if set(said) <= FILLERS else said)
            if meaning or not by_split[split_of[word]].keys() & {*IMAGE_KEYS}:
                by_split[split_of[word]].setdefault(meaning or "images", key)
        else:
            by_split["all"][re.sub(r"[\-/ ]", "_", key.lower())] = key
    return by_split


def read_npz(
    path: Path, stamp: str, archive: zipfile.ZipFile, legacy: bool, alone: bool, codes: bool
) -> dict[str, Source]:
    keys = [name.removesuffix(".npy") for name in archive.namelist()]
    by_split = sort_keys(keys, legacy)

    def find(split: str, names: tuple[str, ...]) -> str | None:
        return next((by_split[split][name] for name in names if name in by_split[split]), None)

    def small(key: str | None) -> np.ndarray | None:
        return np.lib.format.read_array(archive.open(f"{key}.npy")) if key else None

    sources, unused = {}, set(keys)
    for split in list(by_split):
        if images_key := keys[0] if len(keys) == 1 else find(split, CODE_KEYS * codes + IMAGE_KEYS):
            name, labels, classes = f"{path}[{images_key}]", find(split, LABEL_KEYS), find("all", CLASS_KEYS)
            images = mapped(path, archive, archive.getinfo(f"{images_key}.npy"), name, stamp)
            if (images_key, labels) == ("data", "labels") and not codes:
                images = from_flat_planes(images)
            if not codes and not set(CODE_KEYS).isdisjoint(words_of(images_key)):
                say(f"{name} is read as brightness.{CODES_HINT}")
            maybe_planes = alone and split == "all" and not legacy
            sources[split] = read_array(name, stamp, images, small(labels), small(classes), maybe_planes, codes)
            unused -= {images_key, labels, classes}
    require(sources, f"{path} has the arrays {listed(keys)}. Name the images `image`, or `x_train` and `x_test`.")
    require(len(sources) == 1 or "all" not in sources, f"{path} has images both with and without a split's name.")
    pooled = alone and "all" in sources and not legacy
    sorting = [key for key in sorted(unused) if pooled and tells_splits(archive, key, sources["all"].count)]
    require(
        not sorting,
        f"{path} tells its splits apart by {listed(sorting)}. Save each split's images, as `x_train` and `x_test`.",
    )
    if unused:
        say(f"These arrays of {path} are not used: {listed(sorted(unused))}.")
    return sources


def tells_splits(archive: zipfile.ZipFile, key: str, count: int) -> bool:
    """Whether an array is a column of splits, or a split's indices or mask."""
    if archive.getinfo(f"{key}.npy").file_size > 256 * count + 1024:
        return False
    try:
        column = np.lib.format.read_array(archive.open(f"{key}.npy"))
    except ValueError:  # it holds objects, so only its name can tell
        column = np.arange(count)
    if column.ndim != 1:
        return False
    if column.dtype.kind in "US" and len(column) == count:
        return len(splits_among(list(map(as_text, np.unique(column).tolist())))) > 1
    named = split_word(key)[0] in SPLIT_WORDS or key.lower() in ("split", "splits", "subset", "partition")
    return named and column.dtype.kind in "biu" and bool((column < max(count, 3)).all())


def mapped(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo, name: str, stamp: str) -> np.ndarray:
    """An array of an archive, mapped where it lies or, if compressed, from the cache."""
    with archive.open(member) as stream:
        if member.compress_type != zipfile.ZIP_STORED:
            unpacked = cached(name, stamp, "unpacked", lambda file: shutil.copyfileobj(stream, file))
            return np.lib.format.open_memmap(unpacked, "r")
        # Reading to the end makes zipfile test the checksum.
        cached(name, stamp, "checked", lambda _: deque(iter(lambda: stream.read(2**20), b""), maxlen=0))
    with path.open("rb") as file:
        file.seek(member.header_offset + 26)  # to the lengths of the two fields that precede the content
        file.seek(sum(struct.unpack("<HH", file.read(4))), 1)
        first = np.lib.format.read_magic(file) == (1, 0)
        header = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
        shape, fortran_order, dtype = header(file)
        require(not dtype.hasobject, f"{name} holds Python objects, which are never unpickled. Save it as uint8.")
        return np.memmap(path, dtype, "r", file.tell(), shape, "F" if fortran_order else "C")


def read_array(
    name: str,
    stamp: str,
    array: np.ndarray,
    labels: np.ndarray | None = None,
    names: np.ndarray | None = None,
    maybe_planes: bool = False,  # [C, H, W] is then one picture, unless each plane has a label
    codes: bool = False,
) -> Source:
    require(array.size, f"{name} has no images.")
    if codes:
        require(array.ndim in (3, 4), f"{name} has the shape {list(array.shape)}. Codes are [N, H, W] or [N, H, W, C].")
    elif maybe_planes and are_planes(array) and (labels is None or labels.shape[:1] != array.shape[:1]):
        array, labels = array[None], None if labels is None else labels.reshape(1, -1)
    images = (
        np.asarray(array if array.ndim == 4 else array[..., None]) if codes else channels_last(np.asarray(array), name)
    )
    numbers, classes = numbered(labels, names, len(images), name)

    def items() -> Iterator[Item]:
        for index, (image, label) in enumerate(zip(images, numbers, strict=True)):
            yield Item(f"image {index} of {name}", image, label)

    count, height, width, channels = images.shape
    shape = (height, width, channels if codes or channels == 1 else 3)
    return Source(name, stamp, count, images.nbytes, items, classes, shape, (images, numbers))


def from_flat_planes(rows: np.ndarray) -> np.ndarray:
    """A row of small ImageNet is a square's red, green and blue planes. Under other keys, the order is not known."""
    side = math.isqrt(rows.shape[-1] // 3)
    return rows.reshape(len(rows), 3, side, side).transpose(0, 2, 3, 1) if rows.shape[1:] == (3 * side**2,) else rows


def are_planes(array: np.ndarray) -> bool:
    """Whether these are one picture's channels: three, or four of which the last is opaque."""
    if array.ndim != 3 or array.shape[2] in (1, 3, 4):
        return False
    return len(array) == 3 or (len(array) == 4 and array.dtype.kind in "iuf" and array[3].min() == array.max())


def channels_last(array: np.ndarray, name: str) -> np.ndarray:
    if array.ndim == 3:
        one_image = array.shape[2] in (1, 3, 4) and array.shape[1] > 4
        return array[None] if one_image else array[..., None]
    for channels in ((1, 3), (4,)):
        for axis in (3, 1):
            if array.ndim == 4 and array.shape[axis] in channels:
                return np.moveaxis(array, axis, 3)
    raise UserError(
        f"{name} has the shape {list(array.shape)}. "
        "Reshape it to [N, H, W, C], [N, C, H, W] or [N, H, W], with 1, 3 or 4 channels."
        + CODES_HINT
        * (array.dtype.kind in "iu" and array.ndim == 4)
    )


def numbered(
    labels: np.ndarray | None, names: np.ndarray | None, count: int, name: str
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Each image's place among the classes, or -1, and the classes' names."""
    unlabelled = np.full(count, -1, np.int32), ()
    if labels is None:
        return unlabelled
    require(
        labels.shape[:1] == (count,), f"{name} has {counted(count, 'image')}, but labels of shape {[*labels.shape]}."
    )
    table = labels.reshape(count, -1)
    if table.dtype.kind in "US" and table.shape[1] == 1:
        found, places = np.unique(as_names(table[:, 0]), return_inverse=True)
        return places.astype(np.int32), tuple(found.tolist())
    if table.shape[1] > 1 and np.isin(table, (0, 1)).all() and (table.sum(1) == 1).all():
        table = table.argmax(1, keepdims=True)
    if table.shape[1] > 1 or (table % 1).any():
        say(f"The labels of {name} are not one class for each image, and are left aside.")
        return unlabelled
    numbers = table[:, 0].astype(np.int64)
    if names is None:
        found = np.unique(numbers[numbers >= 0])
        return np.where(numbers < 0, -1, found.searchsorted(numbers)).astype(np.int32), tuple(map(str, found))
    require(
        numbers.max() < names.size,
        f"{name} has the label {numbers.max()}, but only {counted(names.size, 'class name')}. Labels count from 0.",
    )
    return numbers.clip(-1).astype(np.int32), tuple(as_names(names.ravel()).tolist())


def as_names(names: np.ndarray) -> np.ndarray:
    found, places = np.unique(names if names.dtype.kind == "S" else names.astype(str), return_inverse=True)
    return np.array([as_text(name) for name in found.tolist()])[places]


IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}


def is_idx(path: Path) -> bool:
    return bool(re.search(r"[-_.]idx(\d[-_.]\w+)?(\.gz)?$", path.name, re.IGNORECASE))


def idx_images(paths: Iterable[Path]) -> list[Path]:
    """The files that are not of labels. One that is there both gzipped and plain counts once."""
    plain_last = sorted(paths, key=lambda path: path.suffix.lower() != ".gz")
    return list({str(path).removesuffix(".gz"): path for path in plain_last if "labels" not in path.name}.values())


def read_idx(path: Path) -> Source:
    """Its labels lie beside it, as train-labels-idx1-ubyte does beside train-images-idx3-ubyte."""
    name = re.sub(r"idx\d", "idx1", path.name.replace("images", "labels")).removesuffix(".gz")
    beside = [own for own in (path.with_name(name), path.with_name(f"{name}.gz")) if own != path and own.is_file()][:1]
    labels = idx_array(beside[0]) if beside else None
    return read_array(str(path), stamp_of([path, *beside])[0], idx_array(path), labels)


def idx_array(path: Path) -> np.ndarray:
    """Two zeros, the type, the number of axes and their lengths come before the numbers, all big-endian."""
    packed = path.suffix.lower() == ".gz"
    with reading(path), gzip.open(path) if packed else path.open("rb") as stream:
        zeros, kind, axes = struct.unpack(">HBB", stream.read(4).ljust(4, b"?"))
        require(not zeros and kind in IDX_TYPES and axes, f"{path} is named as an IDX file, but does not begin as one.")
        shape, dtype = (
            struct.unpack(f">{axes}I", stream.read(4 * axes).ljust(4 * axes, b"\0")),
            np.dtype(IDX_TYPES[kind]),
        )
        size, start, file = math.prod(shape) * dtype.itemsize, 4 + 4 * axes, path
        if packed:
            require_modest(path, size)

            def unpack(to: BinaryIO) -> None:  # one byte more shows an excess, or else reaches the checksum
                to.writelines(iter(lambda: stream.read(min(2**20, size + 1 - to.tell())), b""))

            file, start = cached(f"{path}[numbers]", stamp_of([path])[0], "unpacked", unpack), 0
    whole = size and file.stat().st_size == start + size
    require(
        whole, f"{path} is cut short or damaged: it should hold {' x '.join(map(str, shape))} numbers. Fetch it again."
    )
    return np.memmap(file, dtype, "r", start, shape)


CIFAR_BATCHES = {"train": [f"data_batch_{number}.bin" for number in range(1, 6)], "test": ["test_batch.bin"]}
CIFAR_NAMES = "batches.meta.txt"
CIFAR_FILES = {*CIFAR_BATCHES["train"], *CIFAR_BATCHES["test"], CIFAR_NAMES}
CIFAR_PICKLES = {"data_batch_1", "test_batch", "batches.meta", "cifar-10-batches-py", "cifar-10-python.tar.gz"}
CIFAR_RECORD = np.dtype([("label", "u1"), ("image", "u1", (3, 32, 32))])


def find_cifar(path: Path) -> Path | None:
    """The folder of batches that this path is or holds, or the archive that it holds."""
    for folder in (path, path / "cifar-10-batches-bin"):
        if any((folder / name).is_file() for name in CIFAR_FILES):
            return folder
    if (packed := path / "cifar-10-binary.tar.gz").is_file():
        return packed
    refuse_pickles(path, {path.name} | {name for name in CIFAR_PICKLES if (path / name).exists()})
    return None


def refuse_pickles(path: Path, names: Iterable[str]) -> None:
    require(
        CIFAR_PICKLES.isdisjoint(names),
        f"{path} is the Python release of CIFAR-10, made of pickles, which can run code and are never opened. "
        "Use the binary release, cifar-10-binary.tar.gz, from https://www.cs.toronto.edu/~kriz/cifar.html.",
    )


def read_cifar(folder: Path) -> dict[str, Source]:
    paths = [folder / name for name in sorted(CIFAR_FILES) if (folder / name).exists()]
    return cifar_sources(folder, stamp_of(paths)[0], {path.name: path.read_bytes() for path in paths})


def cifar_sources(path: Path, stamp: str, files: dict[str, bytes]) -> dict[str, Source]:
    missing = sorted(CIFAR_FILES - files.keys())
    require(not missing, f"{path} lacks {', '.join(missing)} of the CIFAR-10 binary release.")
    classes = np.array(files.pop(CIFAR_NAMES).decode("utf-8-sig").split())
    for name, content in files.items():
        require(
            content and len(content) == max(map(len, files.values())) and len(content) % CIFAR_RECORD.itemsize == 0,
            f"{name} in {path} is cut short or damaged. Fetch it again.",
        )
    sources = {}
    for split, names in CIFAR_BATCHES.items():
        records = np.frombuffer(b"".join(files.pop(name) for name in names), CIFAR_RECORD)
        sources[split] = read_array(f"{path}[{split}]", stamp, records["image"], records["label"], classes)
    return sources
