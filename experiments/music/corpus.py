"""Pieces as tokens, by split."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from experiments.music import chorales, performances
from image_transformer.data.folders import files_in, require_no_buried_splits
from image_transformer.data.splits import (
    SPLIT_NAMES,
    SPLIT_WORDS,
    digests,
    exact_splits,
    hold_out,
    listed,
    split_word,
    splits_among,
)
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
        found = (exact_splits if legacy else splits_among)(sorted({top for top, _ in midi}))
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
        grids = {SPLIT_NAMES[name]: [np.array(chorale) for chorale in part] for name, part in stored.items()}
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
