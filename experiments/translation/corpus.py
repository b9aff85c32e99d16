"""Pairs of sentences, from parallel text files or from TFDS."""

import gzip
import unicodedata
import zlib
from pathlib import Path
from typing import Protocol

import numpy as np

from experiments.translation.config import DataConfig
from image_transformer.data.splits import digests, hold_out
from image_transformer.files import text_of
from image_transformer.messages import UserError, counted, require, say

Pairs = list[tuple[str, str]]
STARTS = {"train": ("train",), "validation": ("val", "dev", "newsdev"), "test": ("test", "newstest")}
MOST_CARVED = 1000  # pairs for a held-out split that the data lacks


def tidy(sentence: str) -> str:
    """One spelling of each accent, and single spaces in place of tabs, carriage returns and the like."""
    return " ".join(unicodedata.normalize("NFC", sentence).replace("\ufeff", "").split())


def lines_in(content: bytes, name: str) -> list[str]:
    """Where there are line feeds, nothing else ends a line: corpora hold other breaks inside their sentences."""
    text = text_of(content, name)
    end = "\n" if "\n" in text else "\r"
    return list(map(tidy, text.removesuffix(end).split(end))) if text else []


def read_lines(path: Path) -> list[str]:
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is not a whole gzip file: {error}.") from error
    return lines_in(content, str(path))


def source_digests(pairs: Pairs) -> np.ndarray:
    """A sentence with several translations counts as one."""
    return digests(source.encode() for source, _ in pairs)


class Parts(Protocol):
    names: list[str]

    def read(self, name: str) -> Pairs: ...


class TextFiles:
    """A folder of files named NAME.LANGUAGE or NAME.LANGUAGE.gz."""

    def __init__(self, config: DataConfig) -> None:
        self.folder, self.languages = Path(config.source), (config.source_language, config.target_language)
        require(self.folder.is_dir(), f"There is no folder of text files at {self.folder}.")
        names = {path.name.removesuffix(".gz").rpartition(".") for path in self.folder.glob("[!.]*")}
        self.names = sorted({name for name, _, language in names if language in self.languages})

    def file(self, name: str, language: str) -> Path:
        plain = self.folder / f"{name}.{language}"
        found = [path for path in (plain, Path(f"{plain}.gz")) if path.is_file()]
        require(found, f"There is no {plain} or {plain.name}.gz. --source and --target name the languages.")
        return found[0]

    def read(self, name: str) -> Pairs:
        files = [self.file(name, language) for language in self.languages]
        sources, targets = map(read_lines, files)
        counts = f"{files[0]} has {counted(len(sources), 'line')}, but {files[1]} has {len(targets):,}"
        require(len(sources) == len(targets), f"{counts}. Each line must translate the same line of the other.")
        return list(zip(sources, targets, strict=True))


class TfdsSplits:
    def __init__(self, config: DataConfig) -> None:
        from image_transformer.data import tfds  # slow to import

        self.builder = tfds.find_builder(config.source, config.data_dir)
        self.languages, features = (config.source_language, config.target_language), list(self.builder.info.features)
        require(
            set(self.languages) <= set(features),
            f"{config.source} has {', '.join(features)}, not {' and '.join(self.languages)}. See --source.",
        )
        if not self.builder.is_prepared():
            tfds.prepare(self.builder)
        self.names = list(self.builder.info.splits)

    def read(self, name: str) -> Pairs:
        from image_transformer.data import tfds

        examples = (example for _, example in tfds.examples_in(tfds.pieces_of(self.builder, name)))
        texts = ([example[key].bytes_list.value[0].decode() for key in self.languages] for example in examples)
        return [(tidy(source), tidy(target)) for source, target in texts]


class Corpus:
    """A part is in the split of its own name. Failing that, all parts whose names start like the split's are."""

    def __init__(self, config: DataConfig) -> None:
        self.source = config.source
        self.parts: Parts = TfdsSplits(config) if config.source.startswith("tfds:") else TextFiles(config)

    def names_in(self, split: str) -> list[str]:
        alike = [name for name in self.parts.names if name.lower().startswith(STARTS.get(split, ()))]
        return [name for name in alike if name.lower() in (split, *STARTS[split])] or alike

    def splits(self) -> dict[str, Pairs]:
        """A missing held-out split is carved out of the training pairs. No held-out source is trained on."""
        names = {split: self.names_in(split) for split in STARTS}
        require(names["train"], f"{self.source} has no training text, such as train.en and train.de.")
        say("; ".join(f"{split}: {', '.join(own)}" for split, own in names.items() if own) + ".")
        splits = {split: [pair for name in own for pair in self.parts.read(name)] for split, own in names.items()}
        own, held_out = source_digests(splits["train"]), source_digests(splits["validation"] + splits["test"])
        for split in ("validation", "test"):
            if not splits[split]:
                pool, firsts = np.setdiff1d(own, held_out), np.unique(own, return_index=True)[1]
                carved = firsts[hold_out(own[firsts], pool, min(-(-len(pool) // 20), MOST_CARVED))]
                splits[split], held_out = [splits["train"][n] for n in carved], np.append(held_out, own[carved])
                say(f"{self.source} has no {split} split, so one is held out: {counted(len(carved), 'training pair')}.")
        splits["train"] = [splits["train"][n] for n in np.flatnonzero(~np.isin(own, held_out))]
        return splits

    def read(self, split: str) -> Pairs:
        """A split, or one part by its name. A score over several parts would compare with no one else's."""
        names = [split] if split in self.parts.names else self.names_in(split)
        require(len(names) <= 1, f"Name one of {', '.join(names)} with --split.")
        if names:
            return self.parts.read(names[0])
        carved = split in ("validation", "test") and self.names_in("train")
        require(carved, f"{self.source} has no split {split!r}, only: {', '.join(self.parts.names)}.")
        return self.splits()[split]
