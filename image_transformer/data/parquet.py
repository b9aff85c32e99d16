"""Parquet as the Hugging Face hub writes it: a column of image files, and the features' types in the metadata."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from image_transformer.data.archives import reading, require_modest
from image_transformer.data.arrays import IMAGE_KEYS, LABEL_KEYS, numbered
from image_transformer.data.source import Item, Source, stamp_of
from image_transformer.data.splits import listed
from image_transformer.messages import require, require_library, say


def labels_in(cells: list[Any], name: str) -> np.ndarray | None:
    """A missing number is no label."""
    kinds = set(map(type, cells))
    if kinds <= {int, bool, type(None)}:
        return np.array([-1 if cell is None else cell for cell in cells], np.int64)
    if kinds == {str}:
        return np.array(cells)
    say(f"The column {name} is not one class for each image, and is left aside.")
    return None


def read_parquet(path: Path) -> Source:
    require_library("pyarrow.parquet", "pyarrow", f"The Parquet file {path}")
    from pyarrow import parquet, types

    with reading(path), parquet.ParquetFile(path) as file:
        schema, groups = file.schema_arrow, map(file.metadata.row_group, range(file.num_row_groups))
        require_modest(path, sum(group.total_byte_size for group in groups))
        features = json.loads((schema.metadata or {}).get(b"huggingface", b"{}")).get("info", {}).get("features") or {}

        def holds_files(kind: Any) -> bool:
            if types.is_struct(kind):
                return kind.get_field_index("bytes") >= 0
            return types.is_binary(kind) or types.is_large_binary(kind)

        pictured = [field.name for field in schema if holds_files(field.type)]
        images = [name for name in pictured if name.lower() in IMAGE_KEYS] or pictured
        require(
            len(images) == 1,
            f"{path} needs one column of image files, or one named image. It has {listed(schema.names)}.",
        )
        named = {name: own["names"] for name, own in features.items() if isinstance(own, dict) and own.get("names")}
        keyed = [name for key in LABEL_KEYS for name in schema.names if name.lower() == key]
        label = next(iter([name for name in keyed if name in named] or named or keyed), None)
        labels = labels_in(file.read([label])[label].to_pylist(), f"{label} of {path}") if label else None
        count = file.metadata.num_rows
    names = np.array(named[label]) if label in named else None
    numbers, classes = numbered(labels if count else None, names, count, str(path))

    def items() -> Iterator[Item]:
        with reading(path), parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            batches = file.iter_batches(256, columns=images, use_threads=False)
            for row, cell in enumerate(cell for batch in batches for cell in batch[0].to_pylist()):
                content = cell["bytes"] if isinstance(cell, dict) else cell
                require(
                    content, f"Row {row:,} of {path} has no image's bytes. Files that it only names are not opened."
                )
                yield Item(f"row {row:,} of {path}", content, numbers[row])

    stamp, nbytes = stamp_of([path])
    return Source(str(path), stamp, count, nbytes, items, classes)
