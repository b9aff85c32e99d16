"""Pieces as tokens, by split, and the trainer's examples that are cut from them."""

import json
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import numpy as np

from experiments.music import chorales, performances
from image_transformer.data import splits as split_names
from image_transformer.data.folders import files_in, require_no_buried_splits
from image_transformer.data.splits import SPLIT_WORDS, digests, hold_out, listed, split_word, splits_among
from image_transformer.messages import UserError, counted, require, say

ENCODINGS = {"chorales": chorales, "performances": performances}
Pieces = list[np.ndarray]


@dataclass(frozen=True)
class Corpus:
    kind: str
    splits: dict[str, Pieces]
    stretched: Pieces  # more copies of the training pieces, faster and slower


def piece_digests(pieces: Pieces) -> np.ndarray:
    return digests(piece.astype("<i4").tobytes() for piece in pieces)


def read_corpus(source: str, stretch: bool = False, carve: bool = True, legacy: bool = False) -> Corpus:
    """A JSON file of chorales or a folder that holds one, or a folder of MIDI files.

    With `legacy`, for runs of format version 1, only a folder with a split's exact name is that split.
    """
    path = Path(source)
    require(path.exists(), f"There is no data at {path}.")
    files = list(files_in(path)) if path.is_dir() else [("", path)]
    midi = [(top, file) for top, file in files if file.suffix.lower() in (".mid", ".midi")]
    tables = [file for _, file in files if file.suffix.lower() == ".json"]
    if midi:
        if not legacy:
            require_no_buried_splits(path if path.is_dir() else path.parent, [file for _, file in midi])
        found = (split_names.exact_splits if legacy else splits_among)(sorted({top for top, _ in midi}))
        splits = {top: split for split, tops in found.items() for top in tops}
        unclaimed = {top for top, _ in midi if SPLIT_WORDS.get(split_word(top)[0], "train") != "train"} - splits.keys()
        if unclaimed and not legacy:
            say(f"These folders of {path} look like held-out data, and are left out: {listed(sorted(unclaimed))}.")
            midi = [(top, file) for top, file in midi if top not in unclaimed]
        return read_performances(path, [(splits.get(top, ""), file) for top, file in midi], stretch, carve)
    require(len(tables) == 1, f"{path} must hold MIDI files, or one JSON file of chorales; it has {len(tables)}.")
    return read_chorales(tables[0])


def read_chorales(path: Path) -> Corpus:
    form = f'{path} must map "train", "valid" and "test" to chorales, each a list of steps with four MIDI pitches or -1'
    try:
        stored = json.loads(path.read_bytes())
        grids = {
            split_names.SPLIT_NAMES[name]: [np.array(chorale) for chorale in part] for name, part in stored.items()
        }
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(f"{form}: {error}.") from error
    require(len(grids) == len(stored), f"{path} names one split twice, among {', '.join(stored)}.")
    fits = all(
        grid.shape[1:] == (4,) and grid.dtype.kind in "if" and np.isin(grid, range(-1, 128)).all()
        for part in grids.values()
        for grid in part
    )
    require(fits and grids.get("train") and grids.get("validation"), f"{form}.")
    names = np.array([name for name, part in grids.items() for _ in part])
    pieces = [chorales.encode(grid) for part in grids.values() for grid in part]
    return Corpus("chorales", in_splits(pieces, without_copies(pieces, names, path)), [])


def read_performances(folder: Path, files: list[tuple[str, Path]], stretch: bool, carve: bool) -> Corpus:
    """Each file has its split, or "". Without one for validation, a tenth of the different pieces is held out."""
    notes = [performances.read(file) for _, file in files]
    pieces = [performances.encode(played) for played in notes]
    names = np.array([split or "train" for split, _ in files])
    if not carve:
        named = any(split for split, _ in files)
        return Corpus("performances", in_splits(pieces, names) if named else {"all": pieces}, [])
    if "validation" not in names:
        own = piece_digests(pieces)
        pool = np.setdiff1d(own, own[names != "train"])
        names = np.where(hold_out(own, pool, -(-len(pool) // 10)), "validation", names)
        say(f"{folder} has no validation folder, so it holds out {counted((names == 'validation').sum(), 'file')}.")
    names, factors = without_copies(pieces, names, folder), performances.STRETCHES[1:] if stretch else ()
    stretched = [performances.encode(notes[n], factor) for n in np.flatnonzero(names == "train") for factor in factors]
    return Corpus("performances", in_splits(pieces, names), stretched)


def without_copies(pieces: Pieces, names: np.ndarray, path: Path) -> np.ndarray:
    """Each piece's split, with none for a training piece that is also a held-out one."""
    own, training = piece_digests(pieces), names == "train"
    copies = training & np.isin(own, own[~training])
    require(training.sum() > copies.sum(), f"{path} has too few different pieces to train on some and hold out others.")
    if copies.any():
        say(f"Leaving out {counted(copies.sum(), 'training piece')} with a held-out copy.")
    return np.where(copies, "", names)


def in_splits(pieces: Pieces, names: np.ndarray) -> dict[str, Pieces]:
    return {str(name): [pieces[n] for n in np.flatnonzero(names == name)] for name in np.unique(names) if name}


def padded(tokens: np.ndarray, length: int, scored_from: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """The tokens at full length, and which of them count."""
    places = np.arange(length)
    return np.pad(tokens, (0, length - len(tokens))), (places >= scored_from) & (places < len(tokens))


class Crops:
    """Random stretches of the training pieces. Each depends only on its number."""

    generated = True

    def __init__(self, pieces: Pieces, encoding: ModuleType, length: int, transpose: bool) -> None:
        self.pieces, self.encoding, self.length = pieces, encoding, length
        self.transpositions = encoding.TRANSPOSITIONS if transpose else [0]
        self.shares = np.array([len(piece) for piece in pieces]) / sum(map(len, pieces))

    def __len__(self) -> int:
        return 2**18

    def __getitem__(self, numbers: np.ndarray) -> dict[str, np.ndarray]:
        tokens, counted = map(np.stack, zip(*map(self.crop, numbers), strict=True))
        return {"tokens": tokens, "weights": (counted / counted.sum(1, keepdims=True)).astype(np.float32)}

    def crop(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        random = np.random.default_rng(number)
        piece, period = self.pieces[random.choice(len(self.pieces), p=self.shares)], self.encoding.PERIOD
        # Starts beyond either end are moved to it, so that beginnings and endings are seen about as often as the rest.
        last = max(len(piece) - self.length, 0)
        start = np.clip(random.integers(-self.length // 2, last + self.length // 2), 0, last) // period * period
        tokens = self.encoding.transposed(piece[start : start + self.length], random.choice(self.transpositions))
        return padded(tokens.astype(np.int32), self.length)


class Windows:
    """Whole pieces as windows that overlap by half, in which each token is scored exactly once.

    The weights make the mean over windows the mean over tokens.
    """

    def __init__(self, pieces: Pieces, length: int) -> None:
        half = length // 2
        windows = [
            padded(piece[start : start + length], length, half if start else 0)
            for piece in pieces
            for start in range(0, max(len(piece) - half, 1), half)
        ]
        self.tokens, self.counted = map(np.stack, zip(*windows, strict=True))
        self.weight = np.float32(len(windows) / self.counted.sum())

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        return {"tokens": self.tokens[indices], "weights": self.counted[indices] * self.weight}
