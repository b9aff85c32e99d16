"""From the name of some data to its sources: which reader takes it, and how shards make up splits."""

import io
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import redirect_stderr
from dataclasses import replace
from functools import partial, reduce
from itertools import takewhile
from operator import truediv
from pathlib import Path

import numpy as np

from image_transformer.data import arrays, folders
from image_transformer.data.archives import Archive
from image_transformer.data.built_in import BUILT_IN
from image_transformer.data.folders import kind_of
from image_transformer.data.parquet import read_parquet
from image_transformer.data.source import NOT_INCLUDED, DataConfig, Item, Source, short_hash
from image_transformer.data.splits import LOOSE_WORDS, SPLIT_WORDS, SPLITS, listed, split_word
from image_transformer.messages import UserError, require, say

Sources = dict[str, Source]  # by split; images with no split are under "all"
MOST_PREVIEWS = 10  # pictures that may lie beside shards, as for a data set's card


def find_sources(config: DataConfig, legacy: bool = False) -> tuple[str, Sources]:
    """The data's full name, and its splits in their usual order."""
    path = Path(config.source).expanduser().resolve()
    name = str(path)
    require(config.source != NOT_INCLUDED, "This run is an export, which does not say where its data is. Give --data.")
    if config.source in BUILT_IN:
        name, sources = config.source, BUILT_IN[config.source]()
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
    if folders.is_array(path):
        return arrays.read_arrays(path, legacy, codes=codes)
    if kind_of(path):
        return read_container(path, codes)
    require(
        folders.is_image(path),
        f"{path} is not an image, an array, an archive, Parquet or IDX, by its name. Pickles are never opened.",
    )
    return {"all": folders.read_files(str(path), [path], [-1])}


def read_archive(path: Path, wrapper: Sequence[str] = ()) -> Sources:
    with (archive := Archive(path)).tree() as root:
        known = arrays.CIFAR_FILES | arrays.CIFAR_PICKLES
        members = {member.name: member for _, member in folders.files_in(root) if member.name in known}
        arrays.refuse_pickles(path, members.keys())
        if batches := [members[name] for name in arrays.CIFAR_FILES & members.keys()]:
            contents = {member.name: content for member, content in folders.contents(batches)}
            return arrays.cifar_sources(path, archive.stamp, contents)
        return folders.read_directory(reduce(truediv, wrapper, root), False)


def shared_wrapper(paths: Sequence[Path]) -> list[str]:
    """The folders that all these archives have around their classes. One with a single class cannot tell that alone."""
    above = []
    for path in paths:
        with Archive(path).tree() as root:
            homes = {member.parent for _, member in folders.files_in(root) if folders.is_image(member)}
            above += [str(home).removeprefix(str(root)).split("/")[1:-1] for home in homes] or [[]]
    shared = takewhile(lambda names: len(set(names)) == 1 and not split_word(names[0])[0], zip(*above, strict=False))
    return [names[0] for names in shared]


def read_container(path: Path, codes: bool, wrapper: Sequence[str] = ()) -> Sources:
    match kind_of(path):
        case "archives":
            return read_archive(path, wrapper)
        case "arrays":
            return arrays.read_arrays(path, False, alone=False, codes=codes)
        case "IDX files":
            return {"all": arrays.read_idx(path)}
    return {"all": read_parquet(path)}


def find_shards(folder: Path) -> dict[str, list[Path]]:
    """The containers of a folder by split, or nothing if it is one for the rules of image files and named arrays."""
    found, pictures = defaultdict(list), []
    for _, path in folders.files_in(folder):
        pictures += [path.name] * folders.is_image(path)
        if len(pictures) > MOST_PREVIEWS or path.suffix.lower() == ".npy":
            return {}
        if kind := kind_of(path):
            found[kind].append(path)
    if len(found) > 1:  # an archive that lies beside what it held is no more data
        found.pop("archives", None)
    on_top = [path for path in found.get("arrays", ()) if path.parent == folder]
    if trains_on_top := any(split_of(folder, path) == "train" for path in on_top):
        found = defaultdict(list, arrays=on_top)
    shards = defaultdict(list)
    for kind, paths in found.items():
        for path in arrays.idx_images(paths) if kind == "IDX files" else paths:
            shards[split_of(folder, path)].append(path)
    if not found or (pictures and ("arrays" in found or "train" not in shards)):
        return {}
    require(len(found) == 1, f"{folder} holds both {' and '.join(found)}. Keep one kind, or name a subfolder.")
    others = shards.pop("all", []) if len(shards) > 1 else []

    several = [own for own in shards.values() if len(own) > 1]
    unclear = [own for own in several if not are_parts(folder, own)]
    if "arrays" in found and (unclear or (not several and (trains_on_top or on_top == found["arrays"]))):
        return {}
    for own in unclear:
        raise UserError(
            f"{folder} holds files that may be of different data sets: "
            f"{listed([str(path.relative_to(folder)) for path in own])}. The shards of a split differ only in numbers."
        )
    if left_out := pictures + [path.name for path in others]:
        say(f"{folder} has splits, so what lies outside them is left out: {listed(left_out)}.")
    return {split: sorted(own, key=lambda path: in_number_order(str(path))) for split, own in shards.items()}


def are_parts(folder: Path, paths: Sequence[Path]) -> bool:
    """Whether the names differ only in numbers, and in the hash with which the hub may end them."""
    names = [re.sub(r"-[0-9a-f]{16}(?=\.)", "", str(path.relative_to(folder))) for path in paths]
    return len({re.sub(r"\d+", "0", name) for name in names}) == 1


def split_of(folder: Path, path: Path) -> str:
    """A shard's split is in its name, or else in that of a folder above it."""
    meanings = SPLIT_WORDS | {word: splits[0] for word, splits in LOOSE_WORDS.items()}
    words = (split_word(part.replace("t10k", "test"))[0] for part in path.relative_to(folder).parts[::-1])
    return meanings.get(next(filter(None, words), ""), "all")


def require_all_there(paths: Sequence[Path]) -> None:
    """Names such as train-00001-of-00003 say how many there are."""
    if numbers := [found.groups() for path in paths if (found := re.search(r"(\d+)-of-(\d+)", path.name))]:
        places, totals = ({int(number) for number in own} for own in zip(*numbers, strict=True))
        require(
            totals == {len(places)} == {len(paths)},
            f"By their names, shards are missing or doubled among {listed([path.name for path in paths])}. "
            "Fetch them all, or name one file as the data.",
        )


def read_shards(folder: Path, codes: bool) -> Sources:
    """Each shard is opened again when its turn comes, so that neither memory nor open files grow with their number."""

    def items_of(path: Path, split: str) -> Iterator[Item]:
        with redirect_stderr(io.StringIO()):  # or each note would be said again
            source = read_container(path, codes, wrapper)[split]
        yield from source.items()

    shards, parts = find_shards(folder), defaultdict(list)
    packed = [path for paths in shards.values() for path in paths if kind_of(path) == "archives"]
    wrapper = shared_wrapper(packed) if packed[1:] else ()
    for named, paths in shards.items():
        require_all_there(paths)
        for path in paths:
            for inner, source in read_container(path, codes, wrapper).items():
                agrees = "all" in (named, inner) or named == inner
                require(agrees, f"{path} is named as the {named} split, but holds a {inner} one. Name the file itself.")
                lean = replace(source, items=partial(items_of, path, inner), arrays=None) if paths[1:] else source
                parts[inner if named == "all" else named].append(lean)
    require(len(parts) < 2 or "all" not in parts, f"Only some of the shards in {folder} name their split.")
    return {split: joined(f"{folder}[{split}]", own) for split, own in parts.items()}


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
