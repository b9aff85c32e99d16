"""From the name of some data to its sources: which reader takes it, and how shards make up splits."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from image_transformer.data import arrays, folders
from image_transformer.data.archives import Archive, is_archive
from image_transformer.data.parquet import read_parquet
from image_transformer.data.source import NOT_INCLUDED, DataConfig, Item, Source, short_hash
from image_transformer.data.splits import LOOSE_WORDS, SPLIT_WORDS, SPLITS, listed, split_word, words_of
from image_transformer.messages import require, say

Sources = dict[str, Source]  # by split; images with no split are under "all"


def find_sources(config: DataConfig, legacy: bool = False) -> tuple[str, Sources]:
    """The data's full name, and its splits in their usual order."""
    path = Path(config.source).expanduser().resolve()
    name = str(path)
    require(config.source != NOT_INCLUDED, "This run is an export, which does not say where its data is. Give --data.")
    if config.source in folders.BUILT_IN:
        name, sources = config.source, folders.BUILT_IN[config.source]()
    elif folders.is_tfds(config.source):
        from image_transformer.data.tfds import read_tfds  # slow to import

        name, sources = read_tfds(config)
    else:
        sources = picked(config, path, read_path(path, legacy, config.tokens))
    for source in sources.values():
        require(source.count, f"{source.name} has no images.")
    return name, {split: sources[split] for split in ("all", *SPLITS) if split in sources}


def picked(config: DataConfig, path: Path, sources: Sources) -> Sources:
    """One of the data's splits may serve as another, as ImageNet's validation split does for testing."""
    chosen = {split: name for split in SPLITS if (name := getattr(config, f"{split}_split"))}
    for split, name in chosen.items():
        whole = name in sources and list(chosen.values()).count(name) == 1
        require(whole, f"data.{split}_split can only pick from TFDS data, or name another whole split of {path}.")
    rest = {split: source for split, source in sources.items() if split not in chosen.values()}
    return rest | {split: sources[name] for split, name in chosen.items()}


def read_path(path: Path, legacy: bool, codes: bool = False) -> Sources:
    require(path.exists(), f"There is no data at {path}. Name photos, tfds:NAME, a folder or a file.")
    if release := arrays.find_cifar(path):
        return read_path(release, legacy) if release.is_file() else arrays.read_cifar(release)
    if path.is_dir():
        return (not legacy and read_shards(path, codes)) or folders.read_directory(path, legacy, codes)
    if is_archive(path):
        return read_packed(path)
    if folders.is_array(path):
        return arrays.read_arrays(path, legacy, codes=codes)
    if reader := reader_of(path):
        return {"all": reader(path)}
    require(
        folders.is_image(path),
        f"{path} is not an image, an array, an archive, Parquet or IDX, by its name. Pickles are never opened.",
    )
    return {"all": folders.read_files(str(path), [path], [-1])}


def read_packed(path: Path) -> Sources:
    archive = Archive(path)
    members = {member.name: member for _, member in folders.files_in(archive.root)}
    arrays.refuse_pickles(path, members.keys())
    if batches := archive.in_reading_order([members[name] for name in arrays.CIFAR_FILES & members.keys()]):
        contents = zip((member.name for member in batches), archive.contents(batches), strict=True)
        return arrays.cifar_sources(path, archive.stamp, dict(contents))
    return folders.read_directory(archive.root, False)


def one_split(read: Callable[[Path], Sources], path: Path) -> Source:
    source, *more = read(path).values()
    require(not more, f"{path} is one shard among others, but holds several splits. Name the file itself as the data.")
    return source


def read_part(path: Path, codes: bool = False) -> Source:
    return one_split(partial(arrays.read_arrays, legacy=False, alone=False, codes=codes), path)


READERS: dict[str, Callable[[Path], Source]] = {
    "archives": partial(one_split, read_packed),
    "Parquet files": read_parquet,
    "IDX files": arrays.read_idx,
    "arrays": read_part,
}


def kind_of(path: Path) -> str | None:
    tests = is_archive(path), path.suffix.lower() == ".parquet", arrays.is_idx(path), path.suffix.lower() == ".npz"
    return next((kind for kind, fits in zip(READERS, tests, strict=True) if fits), None)


def reader_of(path: Path) -> Callable[[Path], Source] | None:
    return READERS.get(kind_of(path) or "")


def read_shards(folder: Path, codes: bool) -> Sources:
    """The splits of a folder that has no image files, but containers of one kind. Otherwise nothing."""
    found = defaultdict(list)
    for _, path in folders.files_in(folder):
        if folders.is_image(path) or path.suffix.lower() == ".npy":
            return {}
        if kind := kind_of(path):
            found[kind].append(path)
    if len(found) > 1:  # an archive that lies beside what it held is no more data
        found.pop("archives", None)
    require(len(found) <= 1, f"{folder} holds both {' and '.join(found)}. Keep one kind, or name a subfolder.")
    if not found:
        return {}
    ((kind, paths),) = found.items()
    on_top = [path for path in paths if path.parent == folder and kind == "arrays"]
    paths = on_top or paths
    shards = by_split(folder, arrays.idx_images(paths) if kind == "IDX files" else paths)
    # Only numbers, and the folders above them, may set the shards of one split apart.
    names = {split: {(path.parent, stem_words(path)) for path in own} for split, own in shards.items()}
    are_parts = any(len(own) > 1 for own in shards.values())
    if kind == "arrays" and (any(len(own) > 1 for own in names.values()) or (on_top and not are_parts)):
        return {}  # the rules for a folder of splits say more
    for split, own in shards.items():
        inside = [str(path.relative_to(folder)) for path in own]
        require(
            len(names[split]) == 1 or (kind == "archives" and split != "all"),
            f"{folder} holds {kind} that may be of different data sets: {listed(inside)}. "
            "Shards of one split lie together, and their names differ only in numbers.",
        )
    read = partial(read_part, codes=codes) if kind == "arrays" else READERS[kind]
    return {split: joined(f"{folder}[{split}]", [read(path) for path in own]) for split, own in shards.items()}


def stem_words(path: Path) -> tuple[str, ...]:
    """The hub may end a shard's name with a hash."""
    return tuple(words_of(re.sub(r"-[0-9a-f]{16}(?=\.)", "", path.name)))


def by_split(folder: Path, paths: Sequence[Path]) -> dict[str, list[Path]]:
    """A shard's split is in its name, or else in that of a folder above it."""
    meanings = SPLIT_WORDS | {word: splits[0] for word, splits in LOOSE_WORDS.items()}
    shards = defaultdict(list)
    for path in sorted(paths, key=lambda path: in_number_order(str(path))):
        words = (split_word(part.replace("t10k", "test"))[0] for part in path.relative_to(folder).parts[::-1])
        shards[meanings.get(next(filter(None, words), ""), "all")].append(path)
    if len(shards) > 1 and (others := shards.pop("all", None)):
        say(f"{folder} has splits, so what lies outside them is left out: {listed([path.name for path in others])}.")
    return shards


def in_number_order(text: str) -> list[str | int]:
    return [int(part) if number % 2 else part for number, part in enumerate(re.split(r"([0-9]+)", text))]


def joined(name: str, shards: Sequence[Source]) -> Source:
    """One source after another. Classes are matched by name, since a shard may lack some."""
    if len(shards) == 1:
        return shards[0]
    classes = shards[0].classes
    if any(shard.classes != classes for shard in shards):
        classes = tuple(sorted({own for shard in shards for own in shard.classes}, key=in_number_order))
    places = {own: place for place, own in enumerate(classes)}

    def items() -> Iterator[Item]:
        for shard in shards:
            labels = [*map(places.__getitem__, shard.classes), -1]
            yield from (item._replace(label=labels[item.label]) for item in shard.items())

    stamp, (count, nbytes) = (
        short_hash("".join(s.stamp for s in shards)),
        np.sum([(s.count, s.nbytes) for s in shards], 0).tolist(),
    )
    shape = shards[0].shape if len({shard.shape for shard in shards}) == 1 else None
    return Source(name, stamp, count, nbytes, items, classes, shape)
