"""Where a command may write: never over or among a run's data, a run's own files, or the command's inputs."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from image_transformer.data.built_in import BUILT_IN
from image_transformer.data.folders import is_run
from image_transformer.files import in_a_bucket
from image_transformer.messages import UserError, require
from image_transformer.settings import read_toml
from image_transformer.training.folder import STORED, RunFolder, known_data

__all__ = ["require_harmless"]


def require_harmless(
    out: Path, runs: Iterable[RunFolder], data: Iterable[str | Path | None] = (), option: str = "--out"
) -> None:
    """Refuse an output that would harm the `runs` or other `data` that the command reads, or any known run's data."""
    written = Path(os.path.realpath(out))
    for folder in (*out.absolute().parents, *written.parents):
        if is_run(folder):
            top = "".join(Path(os.path.relpath(written, os.path.realpath(folder))).parts[:1])
            linked = top == ".." and ".." not in out.parts
            require(not linked, f"{option} {out} leads out of the run {folder} by a symbolic link. Choose another.")
            require(top not in STORED, f"{option} {out} is part of the run {folder}. Choose another.")
    own = {source for run in runs for source in sources_of(run)} | {str(source) for source in data if source}
    met = [name for name in own - {*BUILT_IN} if any(reaches(place, written) for place in real_places(Path(name)))]
    met += [name for run, name in known_data() if name not in BUILT_IN and reaches(Path(name), written) and is_run(run)]
    if met:
        raise UserError(f"{option} {out} would overwrite or add to the data at {min(met)}. Choose one outside it.")


def sources_of(run: RunFolder) -> Iterator[str]:
    """The data of a run and of the runs that it was fine-tuned from, as far as those are still there."""
    seen = set()
    with suppress(UserError, OSError):
        while run.absolute_path not in seen:
            seen.add(run.absolute_path)
            yield (source := str(read_toml(run.config_file).get("data.source", "photos")))
            yield from map(str, moved_along(Path(source), run.absolute_path))
            if not (parent := run.record.get("init_from")) or in_a_bucket(parent):
                return
            run = RunFolder(parent)


def moved_along(source: Path, run: Path) -> list[Path]:
    """Where data that is gone would lie if it had moved with its run, in a folder not far above that."""
    if not source.is_absolute() or source.exists():
        return []
    tails = [Path(*source.parts[start:]) for start in range(1, len(source.parts))]
    places = (above / tail for above in (run, *run.parents[:-1])[:4] for tail in tails)
    return [place for place in places if place not in run.parents]


def real_places(source: Path) -> Iterator[Path]:
    """Where the data really lies: the path itself, and whatever the links in it point to."""
    seen, waiting = set[Path](), [source.expanduser()]
    while waiting:
        if (place := Path(os.path.realpath(waiting.pop()))) not in seen and place.exists():
            seen.add(place)
            yield place
            waiting += links_in(place)


def links_in(folder: Path) -> Iterator[Path]:
    with suppress(OSError), os.scandir(folder) as entries:  # it may be a file, or not ours to read
        for entry in entries:
            if entry.is_symlink():
                yield Path(entry)
            elif entry.is_dir() and not is_passed_over(Path(entry)):
                yield from links_in(Path(entry))


def reaches(place: Path, written: Path) -> bool:
    """Whether reading the data at `place` would meet what is written. Paths may differ in case and be the same."""
    if place.name.startswith("sample-") and is_same(place.parent, written):  # a folder of samples
        return True
    for path in (written, *written.parents):
        if is_same(place, path):
            return True
        if is_passed_over(path):
            break
    return False


def is_passed_over(path: Path) -> bool:
    return path.name.startswith(".") or is_run(path)


def is_same(first: Path, second: Path) -> bool:
    return os.path.exists(first) and os.path.exists(second) and first.samefile(second)  # noqa: PTH110, as it never raises
