"""Numbers of any type as grey levels from 0 to 255, where their range leaves no doubt."""

from typing import NamedTuple

import numpy as np

from image_transformer.errors import UserError

SLACK = 1e-3  # for rounding in whatever made the numbers


class Range(NamedTuple):
    black: float
    white: float

    def to_uint8(self, array: np.ndarray) -> np.ndarray:
        levels = (array.astype(np.float32) - self.black) * (255 / (self.white - self.black))
        return levels.round().clip(0, 255).astype(np.uint8)


def plain_range(array: np.ndarray, name: str) -> Range:
    """What stands for black and for white, judged from the whole array a piece at a time."""
    if array.dtype.kind not in "biuf":
        raise UserError(f"{name} holds {array.dtype}, not pixels. Save it as uint8.")
    pieces = np.array_split(array, min(len(array), array.size // 2**22 + 1))
    found = np.array([(piece.min(), piece.max(), (piece == piece // 1).all()) for piece in pieces], float)
    low, high, whole = found[:, 0].min(), found[:, 1].max(), found[:, 2].all()
    if low >= -SLACK and high <= 1 + SLACK:
        return Range(0, 1)
    # Data that only dips below zero, or is centred on it with half the span, is something else.
    if array.dtype.kind == "f" and -1 - SLACK <= low < -0.6 and high <= 1 + SLACK:
        return Range(-1, 1)
    if low >= 0 and high <= 255 and high >= (32 if whole else 128):
        return Range(0, 255)
    if array.dtype.kind in "iu" and low >= 0 and 2**15 <= high < 2**16:
        return Range(0, 2**16 - 1)
    raise UserError(
        f"{name} holds {array.dtype} from {low:g} to {high:g}, so black and white are unclear. "
        "Save it as uint8, or as floats from 0 to 1."
    )
