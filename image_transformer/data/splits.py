"""Splits: which names of folders, files and array keys mean them, and how a missing one is held out by hash."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

__all__ = ["SPLITS", "SPLIT_NAMES", "SPLIT_WORDS", "digests", "exact_splits", "fingerprint", "hold_out", "listed"]
__all__ += ["split_word", "splits_among"]

SPLITS = ("train", "validation", "test")
SPLIT_NAMES = {name: name for name in SPLITS} | {"training": "train", "testing": "test"}
SPLIT_NAMES |= dict.fromkeys(("val", "valid"), "validation")
SPLIT_WORDS = SPLIT_NAMES | {"tests": "test", "trainval": "train", "validate": "validation", "validating": "validation"}
# These mean a split only beside a train split. Each takes the first of its splits that no other name has.
LOOSE_WORDS = dict.fromkeys(("dev", "devel", "development"), ("validation", "test"))
LOOSE_WORDS |= dict.fromkeys(("eval", "evaluation", "holdout", "heldout"), ("test", "validation"))
# These say nothing of what the pictures show, unlike the "tube" of test_tube.
FILLERS = {"set", "sets", "data", "dataset", "split", "part", "batch", "fold", "files", "folder", "dir", "x", "v"}
FILLERS |= {"image", "images", "img", "imgs", "photos", "pictures", "pics", "samples", "examples", "png", "jpg"}
FILLERS |= {"public", "private", "final", "full", "all", "new", "old", "raw", "orig", "original", "resized", "stg"}
AFFIX = "|".join(sorted(FILLERS | {"y", "labels"}))
GLUED = re.compile(f"({AFFIX})??({'|'.join(SPLIT_WORDS | LOOSE_WORDS)})({AFFIX})?")


def words_of(name: str) -> list[str]:
    """The words in lower case, without numbers: TrainSet2, train_set and trainset have the same."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    words = re.findall(r"[^\W\d_]+", re.sub(r"(hold|held)[\W_]+out", r"\1out", spaced))
    parts = (glued.groups() if (glued := GLUED.fullmatch(word)) else [word] for word in words)
    return [word for group in parts for word in group if word]


def split_word(name: str) -> tuple[str, tuple[str, ...]]:
    """The word of a name that could mean a split, or "", and its other words."""
    words = words_of(name)
    word = next((word for table in (SPLIT_WORDS, LOOSE_WORDS) for word in words if word in table), "")
    return word, tuple(other for other in words if other != word)


def exact_splits(names: Iterable[str]) -> dict[str, list[str]]:
    found = defaultdict(list)
    for name in names:
        if name.lower() in SPLIT_NAMES:
            found[SPLIT_NAMES[name.lower()]].append(name)
    return dict(found)


def splits_among(names: Sequence[str], by_company: bool = True) -> dict[str, list[str]]:
    """The names that have the best claim to each split.

    An exact name beats one with fillers, such as test_set. Last come those that only their company makes splits:
    seg_test beside seg_train, or dev beside train.
    """
    parsed = {name: (word, set(rest) - FILLERS) for name in names for word, rest in [split_word(name)] if word}
    trains = [rest for word, rest in parsed.values() if SPLIT_WORDS.get(word) == "train"]
    others = [rest for word, rest in parsed.values() if SPLIT_WORDS.get(word) != "train"]
    plain, paired = defaultdict(list), defaultdict(list)
    for name, (word, rest) in parsed.items():
        if word in SPLIT_WORDS and not rest:
            plain[SPLIT_WORDS[word]].append(name)
        elif word in SPLIT_WORDS and by_company and rest in trains and rest in others:
            paired[SPLIT_WORDS[word]].append(name)
    found = dict(paired) | dict(plain) | exact_splits(names)
    for name, (word, rest) in parsed.items():
        free = [split for split in LOOSE_WORDS.get(word, ()) if split not in found]
        if free and by_company and "train" in found and (not rest or rest in trains):
            found[free[0]] = [name]
    return found


def digests(items: Iterable[bytes]) -> np.ndarray:
    """A hash of each item, by which its copies are known."""
    return np.frombuffer(b"".join(hashlib.sha256(item).digest()[:8] for item in items), "<u8")


def fingerprint(*splits: np.ndarray) -> str:
    """A hash of the digests of each split, by which a run knows its data."""
    return hashlib.sha256(digests(split.tobytes() for split in splits).tobytes()).hexdigest()[:16]


def hold_out(hashes: np.ndarray, candidates: np.ndarray, count: int, rank: np.ndarray | None = None) -> np.ndarray:
    """Which examples have one of the first `count` candidates as their hash. Copies stay together, in any file order.

    The candidates are distinct and sorted. `rank` may put them in another order.
    """
    return np.isin(hashes, (candidates if rank is None else candidates[rank.argsort(kind="stable")])[:count])


def listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:10])) + (f" and {len(names) - 10:,} more" if len(names) > 10 else "")


def as_text(name: str | bytes) -> str:
    """A name that can be printed and stored. One that is not UTF-8 is read as Latin-1."""
    stored = name if isinstance(name, bytes) else name.encode(errors="surrogateescape")
    try:
        return stored.decode()
    except UnicodeDecodeError:
        return stored.decode("latin-1")
