"""The trainer's examples, cut from whole pieces."""

from types import ModuleType

import numpy as np

from experiments.music.corpus import Pieces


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
