"""TensorFlow Datasets. Prepared data is read without TensorFlow, in either file format.

TFDS imports any module that a prepared set's description names, and runs downloaded code for a name with a namespace.
A run or a data folder may be a stranger's, so both are checked here before TFDS sees them.
"""

import importlib.util
import json
import re
import struct
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np
import requests
import tensorflow_datasets as tfds
from tensorflow_datasets.proto import tf_example_pb2

from image_transformer.data.source import DataConfig, Item, Source, stamp_of
from image_transformer.data.splits import SPLIT_NAMES, SPLITS
from image_transformer.messages import UserError, counted, require
from image_transformer.settings import nearest

LOCAL_COPY = "For a prepared copy, set TFDS_DATA_DIR or data.data_dir to its folder; --data also takes plain files."
NAME = re.compile(r"tfds:(?P<name>[a-zA-Z]\w*)(/(?P<config>[\w+.-]+))?(:(?P<version>[\d*]+\.[\d*]+\.[\d*]+))?")
# A run's own config can start the download of these, and of no others.
USUAL = ("cifar10", "cifar100", "mnist", "fashion_mnist", "celeb_a", "downsampled_imagenet", "imagenet_resized")
__all__ = ["examples_in", "find_builder", "pieces_of", "prepare", "require_at_hand"]

CLASS_KEYS = ("type", "pythonClassName", "python_class_name")  # under which a description names a feature's class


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


def parse(source: str) -> tuple[str, str | None, str | None]:
    """The data set's name, config and version."""
    if not (found := NAME.fullmatch(source)):
        raise UserError(
            f"{source!r} is not of the form tfds:NAME/CONFIG:VERSION. Namespaces and arguments can run a stranger's "
            "code, so prepare such a set with TFDS yourself, and name its folder."
        )
    return tfds.core.naming.camelcase_to_snakecase(found["name"]), found["config"], found["version"]


def data_root(folder: str | None) -> Path:
    return Path(folder or tfds.core.constants.DATA_DIR).expanduser().resolve()


def prepared_folder(root: Path, name: str, config: str | None, version: str | None) -> Path | None:
    """The newest prepared version that fits. No builder is imported to find it."""
    if not config:
        with suppress(OSError, ValueError, KeyError, TypeError):
            config = str(json.loads((root / name / ".config/metadata.json").read_bytes())["default_config_name"])
    found = [path.parent for path in (root / name / (config or "")).glob("*/features.json")]
    versions = {tfds.core.Version(path.name): path for path in found if tfds.core.Version.is_valid(path.name)}
    fitting = [own for own in versions if own.match(version or "*.*.*")]
    return versions[max(fitting)] if fitting else None


def require_at_hand(source: str, folder: str | None) -> None:
    """Data that only a run names must be prepared already, since preparing runs that data set's own code."""
    name, config, version = parse(source)
    require(
        name in USUAL or prepared_folder(data_root(folder), name, config, version),
        f"The run's data, {source}, is not prepared here. To download it, name it yourself: --data {source}",
    )


def classes_named(value: object) -> Iterator[str]:
    """Every feature class in a description, also in the JSON that it holds as text."""
    if isinstance(value, str):
        with suppress(ValueError):
            yield from classes_named(json.loads(value))
    elif isinstance(value, dict):
        yield from (name for key in CLASS_KEYS if isinstance(name := value.get(key), str) and "." in name)
        yield from classes_named(list(value.values()))
    elif isinstance(value, list):
        yield from (name for part in value for name in classes_named(part))


def imported_classes(kind: Any) -> Iterator[str]:
    for subclass in kind.__subclasses__():
        yield from (f"{subclass.__module__}.{subclass.__name__}", *vars(subclass).get("ALIASES", ()))
        yield from imported_classes(subclass)


def open_prepared(folder: Path) -> Any:
    known = set(imported_classes(tfds.features.FeatureConnector))
    for file in (folder / "dataset_info.json", folder / "features.json"):
        for name in classes_named(json.loads(file.read_bytes())):
            require(
                name in known,
                f"{file} names the feature {name!r}, which is not one of TFDS's own, and data may not choose what is "
                "imported. If you trust it, import its module yourself and use the Python calls.",
            )
    return tfds.builder_from_directory(str(folder))


def find_builder(source: str, folder: str | None) -> Any:
    name, root = source.removeprefix("tfds:"), data_root(folder)
    try:
        if not source.startswith("tfds:"):
            return open_prepared(Path(source).expanduser())
        plain, config, version = parse(source)
        if prepared := prepared_folder(root, plain, config, version):
            return open_prepared(prepared)
        kind = tfds.builder_cls(plain)  # tfds.builder would open the folder unchecked
        if kind.BUILDER_CONFIGS and not config:
            config = kind.default_builder_config.name
        prepared = prepared_folder(root, plain, config, version)
        return open_prepared(prepared) if prepared else kind(data_dir=root, config=config, version=version)
    except UserError:
        raise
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
    # Builders trust what they find among their downloads, so data.data_dir, which a run may set, does not hold those.
    downloads = data_root(None) / "downloads"
    try:
        if not any(path.is_file() for name in (builder.name, "manual") for path in downloads.glob(f"{name}/*")):
            # Offline, TFDS would try again for minutes, and has no setting against that.
            for url in islice(filter(lambda url: url.startswith("http"), builder.url_infos or ()), 1):
                requests.head(url, timeout=(3, 30))
        with redirect_stdout(sys.stderr):
            options = tfds.download.DownloadConfig(try_download_gcs=False)
            builder.download_and_prepare(download_dir=downloads, download_config=options, file_format="array_record")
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
            require(found == piece.take, f"it ends after {counted(piece.skip + found, 'example')}")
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
