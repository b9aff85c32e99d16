"""Where things are stored, and files that are either as they were or complete whenever the process dies."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import cast

from image_transformer.messages import UserError, require

__all__ = ["cache_root", "text_of", "write_whole"]


def in_a_bucket(path: str | os.PathLike[str]) -> bool:
    return "://" in str(path)


def location(path: str | os.PathLike[str]) -> Path:
    """A local path, or one such as gs://bucket/run with the same methods."""
    if not in_a_bucket(path):
        return Path(path)
    require(str(path).startswith("gs://"), f"{path} is neither a path nor in a gs:// bucket. Mount its file system.")
    os.environ.setdefault("EPATH_USE_TF", "0")  # or an installed TensorFlow takes over, with errors of its own
    require(find_spec("gcsfs"), 'A gs:// path needs the extra for buckets: pip install ".[buckets]".')
    import fsspec  # these are slow to import
    from etils import epath
    from gcsfs.retry import HttpError

    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False  # or new checkpoints would never show
    try:
        (place := epath.Path(path)).exists()
    except HttpError as error:
        raise UserError(f"Cannot open {path}: {error}\nCheck your credentials for Google Cloud.") from error
    return cast(Path, place)


def text_of(content: bytes, name: object) -> str:
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UserError(f"Line {line:,} of {name} is not UTF-8. Save it as that.") from error
    require("\0" not in text, f"{name} is not text in UTF-8. Save it as that.")
    return text


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "image-transformer")
    return Path(os.environ.get("IMAGE_TRANSFORMER_CACHE") or default).expanduser()


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """The system's error for a full disk does not say which file was being written."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = str(path)
        raise


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """This gives a hidden path to write to, which takes the place of `path` if the block succeeds."""
    partial = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")  # no link can lie in wait under a random name
    try:
        with naming(path):
            yield partial
        partial.replace(path)
    finally:
        shutil.rmtree(partial) if partial.is_dir() else partial.unlink(missing_ok=True)


def write_whole(path: Path, content: str | bytes) -> None:
    # A bucket shows an object only once it is whole.
    with nullcontext(path) if in_a_bucket(path) else replacing(path) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


def is_free(path: Path) -> bool:
    """Whether nothing is there but an empty folder."""
    return not path.is_symlink() and (not path.exists() or (path.is_dir() and not any(path.iterdir())))
