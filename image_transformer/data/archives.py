"""Zip and tar archives as trees of members, which the rules for folders read as they do paths on a disk.

A member is only ever read into memory, so no name in an archive can lead anywhere.
"""

import bz2
import gzip
import json
import lzma
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, BinaryIO

from image_transformer.data.source import cached, stamp_of
from image_transformer.data.splits import as_text
from image_transformer.messages import UserError, require

TARS: dict[str, Callable[..., Any]] = {".tar": open, ".tar.gz": gzip.open, ".tgz": gzip.open}
TARS |= {".tar.bz2": bz2.open, ".tar.xz": lzma.open}
LEAST_LIMIT, MOST_EXPANSION, MOST_DEPTH = 2**30, 100, 64
Row = tuple[str, int, int]  # a file's name, its place in the archive, and its size


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith((".zip", *TARS))


def require_modest(path: Path, expanded: int) -> None:
    limit = max(LEAST_LIMIT, MOST_EXPANSION * path.stat().st_size)
    require(
        expanded <= limit,
        f"{path} expands past {limit / 1e9:,.1f} GB, which is over both 1 GiB and {MOST_EXPANSION} times its size. "
        "If you trust it, unpack it yourself.",
    )


@contextmanager
def reading(name: object) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    # Among these are zipfile's for a password and for an unknown compression.
    except (
        tarfile.TarError,
        zipfile.BadZipFile,
        lzma.LZMAError,
        zlib.error,
        EOFError,
        OSError,
        RuntimeError,
        ValueError,
    ) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise UserError(f"{name} is damaged, or cannot be read: {cause}. Fetch it again.") from error


class Member:
    """A file or a folder of an archive, with as much of a Path's manner as the rules for folders use."""

    __slots__ = ("archive", "children", "name", "parent", "place", "size")

    def __init__(self, archive: "Archive", parent: "Member | None", name: str, place: int = -1, size: int = 0) -> None:
        self.archive, self.parent, self.name, self.place, self.size = archive, parent, name, place, size
        self.children: Any = {} if place < 0 else None

    def __str__(self) -> str:
        return f"{self.parent}/{self.name}" if self.parent else str(self.archive.path)

    def __truediv__(self, name: str) -> "Member":
        return self.children[name]

    def __lt__(self, other: object) -> bool:
        return str(self) < str(other)

    @property
    def suffix(self) -> str:
        return os.path.splitext(self.name)[1]  # noqa: PTH122, as pathlib is slow here

    @property
    def stem(self) -> str:
        return self.name.removesuffix(self.suffix)

    def is_dir(self) -> bool:
        return self.children is not None

    def resolve(self) -> "Member":
        return self


class Archive:
    def __init__(self, path: Path) -> None:
        self.path, self.stamp = path, stamp_of([path])[0]
        self.opener = next((opener for ending, opener in TARS.items() if path.name.lower().endswith(ending)), None)
        self.root = Member(self, None, path.name)
        with reading(path):
            for name, place, size in self.tar_rows() if self.opener else self.zip_rows():
                self.add(name, place, size)

    def add(self, name: str, place: int, size: int) -> None:
        """As in unpacking, a later file replaces an earlier one, and a name cannot climb out."""
        parts, folder = [part for part in re.split(r"[/\\]", name) if part not in ("", ".", "..")], self.root
        require(0 < len(parts) <= MOST_DEPTH, f"{self.path} is damaged: it has a file named {name[:200]!r}.")
        for part in parts[:-1]:
            folder = folder.children.get(part) or folder.children.setdefault(part, Member(self, folder, part))
            require(folder.is_dir(), f"{self.path} is damaged: {part!r} is both a file and a folder.")
        folder.children[parts[-1]] = Member(self, folder, parts[-1], place, size)

    def zip_rows(self) -> Iterator[Row]:
        self.zip = zipfile.ZipFile(self.path)  # which never gives more than the sizes that it lists
        require_modest(self.path, sum(info.file_size for info in self.zip.infolist()))
        for place, info in enumerate(self.zip.infolist()):
            # A Mac writes UTF-8 without the flag that says so.
            name = info.filename if info.flag_bits & 0x800 else as_text(info.filename.encode("cp437"))
            if not name.endswith(("/", "\\")):
                yield name, place, info.file_size

    def tar_rows(self) -> Iterator[Row]:
        """A tar has no directory, so one is kept in the cache."""

        def write(file: BinaryIO) -> None:
            with self.stream() as stream:
                file.writelines(json.dumps(row).encode() + b"\n" for row in files_of_tar(self.path, stream))

        with cached(f"{self.path}[members]", self.stamp, "members", write).open("rb") as index:
            yield from map(json.loads, index)

    def stream(self) -> IO[bytes]:
        assert self.opener
        return self.opener(self.path, "rb")

    def in_reading_order(self, members: list[Member]) -> list[Member]:
        """A compressed tar can only be read forwards."""
        return members if self.opener in (None, open) else sorted(members, key=lambda member: member.place)

    def contents(self, members: Iterable[Member]) -> Iterator[bytes]:
        if not self.opener:
            for member in members:
                with reading(member):
                    yield self.zip.read(self.zip.infolist()[member.place])
            return
        with reading(self.path), self.stream() as stream:
            for member in members:
                stream.seek(member.place)
                yield stream.read(member.size)


def files_of_tar(path: Path, stream: IO[bytes]) -> Iterator[Row]:
    """Plain files and hard links to them. Symbolic links and devices are passed over."""

    class Header(tarfile.TarInfo):
        def _proc_member(self, archive: Any) -> Any:  # before tarfile reads or skips what the header announces
            require_modest(path, stream.tell() + self.size)
            return super()._proc_member(archive)  # type: ignore[misc]

    rows: dict[str, tuple[int, int]] = {}
    with tarfile.TarFile(fileobj=stream, tarinfo=Header) as archive:
        while member := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]
            require(not member.issparse(), f"{path} holds the sparse file {member.name}. Unpack it yourself.")
            if member.isreg() or (member.islnk() and member.linkname in rows):
                rows[member.name] = rows[member.linkname] if member.islnk() else (member.offset_data, member.size)
                yield member.name, *rows[member.name]
        # tarfile takes a damaged or missing header for the end. The real end is zeros, and then gzip's checksum.
        whole = stream.tell() > archive.offset and is_zeros(path, stream, archive.offset)
    require(whole, f"{path} is damaged or cut short, after {len(rows):,} files. Fetch it again.")


def is_zeros(path: Path, stream: IO[bytes], start: int) -> bool:
    stream.seek(start)
    while piece := stream.read(2**20):
        require_modest(path, stream.tell())
        if any(piece):
            return False
    return True
