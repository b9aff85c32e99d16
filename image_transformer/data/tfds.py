"""TensorFlow Datasets. Prepared data is read without TensorFlow, in either file format."""

import importlib.util
import struct
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from unittest import mock

import google_crc32c
import numpy as np
import tensorflow_datasets as tfds
from tensorflow_datasets.core import read_only_builder
from tensorflow_datasets.core.download import downloader
from tensorflow_datasets.proto import tf_example_pb2

from image_transformer.config import DataConfig
from image_transformer.config_file import nearest
from image_transformer.data.dataset import SPLIT_NAMES, SPLITS
from image_transformer.data.source import Item, Source, stamp_of
from image_transformer.errors import UserError, require

LOCAL_COPY = "For a prepared copy, set TFDS_DATA_DIR or data.data_dir to its folder; --data also takes plain files."


def read_tfds(config: DataConfig) -> tuple[str, dict[str, Source]]:
    """The source's full name, with config and version, and its splits."""
    builder = find_builder(config.source, config.data_dir)
    image_key = first_feature(builder, tfds.features.Image, "image")
    require(image_key, f"{config.source} has no image feature.")
    if not builder.is_prepared():
        prepare(builder)
    asked = {name: split for name in SPLITS if (split := getattr(config, f"{name}_split"))}
    own = {SPLIT_NAMES[name]: name for name in builder.info.splits if name in SPLIT_NAMES}
    splits = {name: split for name, split in own.items() if split not in asked.values()} | asked
    require(splits, f"{config.source} has the splits {', '.join(builder.info.splits)}. Set data.train_split to one.")
    name, _, version = builder.info.full_name.rpartition("/")
    full_name = f"tfds:{name}:{version}" if config.source.startswith("tfds:") else str(Path(builder.data_dir).resolve())
    return full_name, {key: read_split(builder, split, str(image_key)) for key, split in splits.items()}


def find_builder(source: str, folder: str | None) -> Any:
    name, data_dir = source.removeprefix("tfds:"), folder and Path(folder).expanduser().resolve()
    try:
        if not source.startswith("tfds:"):
            return tfds.builder_from_directory(name)
        with suppress(tfds.core.registered.DatasetNotFoundError):  # what is prepared, whatever its version
            return read_only_builder.builder_from_files(name, data_dir=data_dir)
        return tfds.builder(name, data_dir=data_dir)
    except tfds.core.registered.DatasetNotFoundError as error:
        suggestion = nearest(name.split("/")[0].split(":")[0], tfds.list_builders(with_community_datasets=False))
        raise UserError(f"TFDS has no data set {name!r}. Did you mean {suggestion}?\n{LOCAL_COPY}") from error
    except ImportError as error:
        raise needs_extra(name) from error
    except Exception as error:  # a bad config, version or folder, each of another kind
        raise UserError(f"TFDS cannot open {name}: {one_line(error)}") from error


def one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:400]


def needs_extra(name: str) -> UserError:
    return UserError(
        f"{name} is not prepared yet, which needs the download extra. In the checkout, run "
        f'`pip install ".[download]"`, or put `--extra download` after `bootstrap.py`.\n{LOCAL_COPY}'
    )


def can_prepare() -> bool:
    return importlib.util.find_spec("tensorflow") is not None


def prepare(builder: Any) -> None:
    if not can_prepare():
        raise needs_extra(builder.name)
    # TFDS has no setting for these, and would otherwise wait for minutes when offline.
    impatient = partial(downloader._open_url, timeout=(3, 120))
    try:
        with mock.patch.multiple(downloader, MAX_RETRIES=1, _open_url=impatient), redirect_stdout(sys.stderr):
            options = tfds.download.DownloadConfig(try_download_gcs=False)
            builder.download_and_prepare(download_config=options, file_format="array_record")
    except Exception as error:  # of the network, a checksum, or the data set's own code
        raise UserError(
            f"TFDS could not download and prepare {builder.name}: {one_line(error)}\n{LOCAL_COPY}"
        ) from error


def flat_features(features: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, feature in features.items():
        if isinstance(feature, tfds.features.FeaturesDict):
            yield from flat_features(feature, f"{prefix}{name}/")
        else:
            yield prefix + name, feature


def first_feature(builder: Any, kind: type, usual: str) -> str | None:
    """The key of a feature of this kind: the usual one, a supervised one, or else the first."""
    keys = [key for key, feature in flat_features(builder.info.features) if isinstance(feature, kind)]
    return next((key for key in (usual, *(builder.info.supervised_keys or ()), *keys) if key in keys), None)


def read_split(builder: Any, split: str, image_key: str) -> Source:
    name, pieces = f"{builder.data_dir}[{split}]", pieces_of(builder, split)
    features = dict(flat_features(builder.info.features))
    require(features[image_key].np_dtype != np.float32, f"The images of {name} are floats, not pixels.")
    label_key = first_feature(builder, tfds.features.ClassLabel, "label")

    def items() -> Iterator[Item]:
        for place, example in examples_in(pieces):
            label = example[label_key].int64_list.value[0] if label_key else -1
            yield Item(place, example[image_key].bytes_list.value[0], label)

    stamp, nbytes = stamp_of(Path(piece.filename) for piece in pieces)
    classes = tuple(features[label_key].names) if label_key else ()
    return Source(name, stamp, sum(piece.take for piece in pieces), nbytes, items, classes)


def pieces_of(builder: Any, split: str) -> list[Any]:
    """The stretches of files that make up a split."""
    try:
        return builder.info.splits[split].file_instructions
    except (KeyError, ValueError, AssertionError) as error:
        known = ", ".join(builder.info.splits)
        raise UserError(f"{builder.name} has no split {split!r}, only {known} and slices of them.") from error


def examples_in(pieces: list[Any]) -> Iterator[tuple[str, Any]]:
    """Where each example is, and its features by name."""
    for piece in pieces:
        try:
            found = 0
            for found, record in enumerate(records(piece.filename, piece.skip, piece.take), 1):
                features = tf_example_pb2.Example.FromString(record).features.feature
                yield f"{piece.skip + found - 1} of {piece.filename}", features
            require(found == piece.take, f"it ends after {piece.skip + found:,} examples")
        except Exception as error:  # of either format's reader, or of protobuf
            raise UserError(f"Cannot read {piece.filename}: {one_line(error)}. Prepare it again.") from error


def records(filename: str, skip: int, take: int) -> Iterator[bytes]:
    if ".tfrecord" in Path(filename).name:
        yield from islice(tfrecords(filename), skip, skip + take)
        return
    from array_record.python.array_record_module import ArrayRecordReader  # not built for every system

    reader = ArrayRecordReader(filename)
    for start in range(skip, skip + take, 256):
        yield from reader.read(start, min(start + 256, skip + take))
    reader.close()


def tfrecords(filename: str) -> Iterator[bytes]:
    """Each record is its length, a checksum of that, its bytes, and their checksum, rotated and offset."""
    with Path(filename).open("rb") as file:
        while header := file.read(12):
            record = file.read(struct.unpack("<QI", header)[0])
            crc = google_crc32c.value(record)
            masked = ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32
            require(file.read(4) == struct.pack("<I", masked), "a record does not match its checksum")
            yield record
