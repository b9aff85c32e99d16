"""A list, in the cache, of the data that this user's runs were trained on, so that any command can keep off it."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from image_transformer.files import cache_root, write_whole


def note_data(run: Path, source: str) -> None:
    with suppress(OSError):  # training needs no cache
        (cache_root() / "runs").mkdir(parents=True, exist_ok=True)
        entry = cache_root() / "runs" / hashlib.sha256(os.fsencode(run)).hexdigest()[:20]
        write_whole(entry, json.dumps([str(run), source]))


def known_data() -> Iterator[tuple[Path, str]]:
    """Each run's folder, which may be gone, and its data."""
    for entry in (cache_root() / "runs").glob("[!.]*"):
        with suppress(OSError, ValueError):
            run, source = json.loads(entry.read_bytes())
            yield Path(run), source
