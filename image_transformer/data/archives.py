"""Zip and tar archives as trees of members, which the rules for folders read as they do paths on a disk.

A member is only ever read into memory, so no name in an archive can lead anywhere. The archive's directory is an
index in the cache, with a line for each file, so a million files take little memory.
"""

import bz2
import errno
import gzip
import json
import lzma
import os
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, BinaryIO, NamedTuple

import numpy as np

from image_transformer.data.source import cached, stamp_of
from image_transformer.data.splits import as_text
from image_transformer.messages import UserError, require

TARS: dict[str, Callable[..., Any]] = {".tar": open, ".tar.gz": gzip.open, ".tgz": gzip.open}
TARS |= {".tar.bz2": bz2.open, ".tar.xz": lzma.open}
LEAST_LIMIT, MOST_EXPANSION, MOST_DEPTH = 2**30, 100, 64
ZIP_FIELDS = ("orig_filename", "compress_type", "compress_size", "flag_bits", "CRC")


class Row(NamedTuple):
    name: str
    place: int  # in the archive's bytes
    size: int
    zip_fields: Sequence[Any] = ()  # what else zipfile needs to read it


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
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):  # the cache's fault
            raise
        cause = str(error).partition("\n")[0].rstrip(".")
        raise UserError(f"{name} is damaged, or cannot be read: {cause}. Fetch it again.") from error


class Member:
    """A file or a folder of an archive, with as much of a Path's manner as the rules for folders use."""

    __slots__ = ("line", "name", "parent")

    def __init__(self, parent: Any, name: str, line: int = -1) -> None:
        self.parent, self.name, self.line = parent, name, line  # the line's offset in the index

    def __str__(self) -> str:
        return f"{self.parent}/{self.name}" if self.parent else str(self.archive.path)

    def __lt__(self, other: object) -> bool:
        return str(self) < str(other)

    @property
    def archive(self) -> "Archive":
        return self.parent.archive

    @property
    def suffix(self) -> str:
        return os.path.splitext(self.name)[1]  # noqa: PTH122, as pathlib is slow here

    @property
    def stem(self) -> str:
        return self.name.removesuffix(self.suffix)

    def is_dir(self) -> bool:
        return isinstance(self, Folder)

    def resolve(self) -> "Member":
        return self


class Folder(Member):
    archive: Any = None

    def __init__(self, archive: "Archive", parent: "Folder | None", name: str) -> None:
        super().__init__(parent, name)
        self.archive, self.children = archive, dict[str, Member]()

    def __truediv__(self, name: str) -> Member:
        return self.children[name]


class Archive:
    """Its files are asked for by their lines in the index."""

    def __init__(self, path: Path) -> None:
        self.path, self.stamp = path, stamp_of([path])[0]
        self.opener = next((opener for ending, opener in TARS.items() if path.name.lower().endswith(ending)), None)

    def index(self) -> BinaryIO:
        return cached(f"{self.path}[members]", self.stamp, "index", self.write_index).open("rb")

    def write_index(self, file: BinaryIO) -> None:
        def write(row: Row) -> None:
            parts = row.name.split("/" if "/" in row.name else "\\")  # some tools on Windows write the second
            parts = [part for part in parts if part not in ("", ".", "..")]  # so that none climbs out
            require(0 < len(parts) <= MOST_DEPTH, f"{self.path} is damaged: it has a file named {row.name[:200]!r}.")
            file.write(json.dumps(["/".join(parts), *row[1:]]).encode() + b"\n")

        if not self.opener:
            return list_zip(self.path, write)
        with self.opener(self.path, "rb") as stream:
            for row in files_of_tar(self.path, stream):
                write(row)

    @contextmanager
    def tree(self) -> Iterator[Folder]:
        """As in unpacking, a later file replaces an earlier one."""
        folders, line = [Folder(self, None, self.path.name)], 0
        with reading(self.path), self.index() as index:
            for text in index:
                folder: Any = folders[0]
                *above, name = json.loads(text)[0].split("/")
                for part in above:
                    if part not in folder.children:
                        folders.append(folder.children.setdefault(part, Folder(self, folder, part)))
                    require((folder := folder / part).is_dir(), f"{self.path} is damaged: {part!r} is also a file.")
                folder.children[name], line = Member(folder, name, line), line + len(text)
        yield folders[0]
        for folder in folders:  # without the cycles, its memory is free at once
            folder.children.clear()

    def rows(self, lines: Iterable[int]) -> Iterator[Row]:
        with self.index() as index:
            for line in lines:
                index.seek(line)
                yield Row(*json.loads(index.readline()))

    def in_reading_order(self, members: Sequence[Member]) -> tuple[np.ndarray, np.ndarray]:
        """The members' numbers and their lines. A compressed tar can only be read forwards."""
        order, lines = np.arange(len(members)), np.array([member.line for member in members])
        if self.opener not in (None, open):
            order = np.fromiter((row.place for row in self.rows(lines)), int).argsort(kind="stable")
        return order, lines[order]

    def files(self, lines: Iterable[int]) -> Iterator[tuple[str, bytes]]:
        """The name and the content of each."""
        opened: Any
        with reading(self.path), self.opener(self.path, "rb") if self.opener else Zip(self.path) as opened:
            place = None
            for row in self.rows(lines):
                with reading(name := f"{self.path}/{row.name}"):
                    if not self.opener:
                        content = opened.read(zip_info(row))
                    elif row.place != place:  # to seek back for a hard link would unpack all from the start
                        opened.seek(place := row.place)
                        content = opened.read(row.size)
                yield name, content


class Zip(zipfile.ZipFile):
    """zipfile would hold 500 bytes for each entry of the directory. This hands each to `note`, or else reads none."""

    def __init__(self, path: Path, note: Callable[[zipfile.ZipInfo], None] | None = None) -> None:
        self.note = note
        super().__init__(path)

    def _RealGetContents(self) -> None:
        """zipfile's own private method, which fills a list and a dictionary of the entries."""

        class Forgetful(list):  # it stands in for both
            append: Any = staticmethod(self.note) if self.note else None

            def __setitem__(self, *_: Any) -> None: ...

        if self.note:
            self.filelist = self.NameToInfo = Forgetful()  # type: ignore[assignment]
            super()._RealGetContents()  # type: ignore[misc]


def list_zip(path: Path, write: Callable[[Row], None]) -> None:
    expanded = 0  # zipfile never gives more than the sizes that are listed

    def note(info: zipfile.ZipInfo) -> None:
        nonlocal expanded
        expanded += info.file_size
        # A Mac writes UTF-8 without the flag that says so. From Python 3.12, `filename` may come from another field.
        name = info.orig_filename if info.flag_bits & 0x800 else as_text(info.orig_filename.encode("cp437"))
        if not name.endswith(("/", "\\")) and not stat.S_ISLNK(info.external_attr >> 16):
            write(Row(name, info.header_offset, info.file_size, [getattr(info, field) for field in ZIP_FIELDS]))

    Zip(path, note).close()
    require_modest(path, expanded)


def zip_info(row: Row) -> zipfile.ZipInfo:
    info = zipfile.ZipInfo(row.name)
    info.header_offset, info.file_size = row.place, row.size
    for field, value in zip(ZIP_FIELDS, row.zip_fields, strict=True):
        setattr(info, field, value)
    return info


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
                yield Row(member.name, *rows[member.name])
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
