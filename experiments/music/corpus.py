"""Pieces as tokens, by split, and the examples that are cut from them."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import numpy as np

from experiments.music import chorales, performances
from image_transformer.data.dataset import SPLIT_NAMES
from image_transformer.data.folders import files_in, require_no_buried_splits
from image_transformer.errors import UserError, require
from image_transformer.messages import say

ENCODINGS = {"chorales": chorales, "performances": performances}
Pieces = list[np.ndarray]


@dataclass(frozen=True)
class Corpus:
    kind: str
    splits: dict[str, Pieces]
    stretched: Pieces  # more copies of the training pieces, faster and slower

    @property
    def fingerprint(self) -> str:
        digests = [(name, [digest(piece) for piece in pieces]) for name, pieces in sorted(self.splits.items())]
        return hashlib.sha256(repr(digests).encode()).hexdigest()[:16]


def digest(tokens: np.ndarray) -> int:
    return int.from_bytes(hashlib.sha256(tokens.astype("<i4").tobytes()).digest()[:8])


def read_corpus(source: str, stretch: bool = False, carve: bool = True) -> Corpus:
    """A JSON file of chorales or a folder that holds one, or a folder of MIDI files."""
    path = Path(source)
    require(path.exists(), f"There is no data at {path}.")
    files = list(files_in(path)) if path.is_dir() else [("", path)]
    midi = [(top, file) for top, file in files if file.suffix.lower() in (".mid", ".midi")]
    tables = [file for _, file in files if file.suffix.lower() == ".json"]
    if midi:
        require_no_buried_splits(path if path.is_dir() else path.parent, [file for _, file in midi])
        return read_performances(path, midi, stretch, carve)
    require(len(tables) == 1, f"{path} must hold MIDI files, or one JSON file of chorales; it has {len(tables)}.")
    return read_chorales(tables[0])


def read_chorales(path: Path) -> Corpus:
    form = f'{path} must map "train", "valid" and "test" to chorales, each a list of steps with four MIDI pitches or -1'
    try:
        grids = {
            SPLIT_NAMES[name]: [np.array(c, int) for c in all] for name, all in json.loads(path.read_bytes()).items()
        }
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{form}: {error}.") from error
    fits = all(
        grid.shape[1:] == (4,) and -1 <= grid.min() <= grid.max() < 128 for part in grids.values() for grid in part
    )
    require(fits and grids.get("train") and grids.get("validation"), f"{form}.")
    splits = {name: list(map(chorales.encode, part)) for name, part in grids.items() if part}
    held_out = {digest(piece) for name, part in splits.items() if name != "train" for piece in part}
    splits["train"] = [piece for piece in splits["train"] if digest(piece) not in held_out]
    require(splits["train"], f"Every training chorale of {path} is also a held-out one.")
    return Corpus("chorales", splits, [])


def read_performances(folder: Path, files: list[tuple[str, Path]], stretch: bool, carve: bool) -> Corpus:
    """Subfolders may name the splits. Without one for validation, a tenth of the different pieces is held out."""
    notes = [performances.read(file) for _, file in files]
    pieces = [performances.encode(played) for played in notes]
    names, digests = [SPLIT_NAMES.get(top.lower(), "train") for top, _ in files], list(map(digest, pieces))
    if not carve and not any(top.lower() in SPLIT_NAMES for top, _ in files):
        return Corpus("performances", {"all": pieces}, [])
    held_out = {own for own, name in zip(digests, names, strict=True) if name != "train"}
    if carve and "validation" not in names:
        pool = sorted(set(digests) - held_out)
        carved = set(pool[: -(-len(pool) // 10)])
        names = ["validation" if own in carved else name for own, name in zip(digests, names, strict=True)]
        held_out |= carved
        say(f"{folder} has no validation folder, so {names.count('validation')} of its files are held out.")
    kept = [n for n, name in enumerate(names) if name != "train" or digests[n] not in held_out]
    if len(kept) < len(files):
        say(f"{len(files) - len(kept)} training files are copies of held-out ones, and are not trained on.")
    splits = {name: [pieces[n] for n in kept if names[n] == name] for name in set(names)}
    require(
        not carve or splits.get("train"), f"{folder} has too few different pieces to train on some and hold out others."
    )
    factors = performances.STRETCHES[1:] if stretch else ()
    stretched = [performances.encode(notes[n], factor) for n in kept if names[n] == "train" for factor in factors]
    return Corpus("performances", splits, stretched)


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
