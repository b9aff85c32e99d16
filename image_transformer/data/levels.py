"""Numbers of any type as grey levels from 0 to 255, where their range leaves no doubt."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from image_transformer.errors import UserError, require

SLACK = 1e-3  # for rounding in whatever made the numbers
SENSOR_BITS = (10, 12, 14, 16)


class Range(NamedTuple):
    black: float
    white: float

    def to_uint8(self, array: np.ndarray) -> np.ndarray:
        levels = array.astype(np.float32)
        levels -= self.black
        levels *= 255 / (self.white - self.black)
        return np.rint(levels, levels).clip(0, 255, levels).astype(np.uint8)


Levels = dict[str, Range]  # by the name of the numbers' type


class Extent(NamedTuple):
    """What is known of some numbers of one type."""

    dtype: str
    low: float
    high: float
    whole: bool = True
    widened: bool = False  # from 8 bits to 16, which makes each a multiple of 257

    @classmethod
    def of(cls, array: np.ndarray, name: str) -> "Extent":
        """The extent of an array, which is read a piece at a time."""
        require(array.dtype.kind in "biuf", f"{name} holds {array.dtype}, not pixels. Save it as uint8.")
        extents = []
        for piece in np.array_split(array, min(len(array), array.size // 2**22 + 1)):
            whole = array.dtype.kind != "f" or (piece == np.floor(piece)).all()
            widened = array.dtype.kind in "iu" and piece.max() >= 257 and not (piece % 257).any()
            low, high = float(piece.min()), float(piece.max())
            extents.append(cls(array.dtype.name, low, high, bool(whole), bool(widened) or low == high == 0))
        return cls.joined(extents)

    @classmethod
    def joined(cls, extents: Iterable["Extent"]) -> "Extent":
        dtypes, lows, highs, whole, widened = zip(*extents, strict=True)
        return cls(dtypes[0], float(np.min(lows)), float(np.max(highs)), all(whole), all(widened))

    def plain_range(self, name: str) -> Range:
        """What stands for black and for white."""
        dtype, low, high, whole, widened = self
        floats = dtype.startswith("float")
        if low >= -SLACK and high <= 1 + SLACK:
            return Range(0, 1)
        # Data that only dips below zero, or is centred on it with half the span, is something else.
        if floats and -1 - SLACK <= low < -0.6 and high <= 1 + SLACK:
            return Range(-1, 1)
        if low >= 0 and high <= 255 and high >= (32 if whole else 128):
            return Range(0, 255)
        if not floats and low >= 0 and 2**9 <= high < 2**16:
            return Range(0, 2 ** (16 if widened else next(bits for bits in SENSOR_BITS if high < 2**bits)) - 1)
        raise UserError(
            f"{name} holds {dtype} from {low:g} to {high:g}, so black and white are unclear. "
            "Save it as uint8, or as floats from 0 to 1."
        )

    def goes_with(self, other: "Extent") -> bool:
        """Whether both are on one scale. Floats from 0 to 1 in one split are no part of another's 255, or its -1."""
        ours, theirs = ((extent.low < -SLACK, extent.high > 1 + SLACK) for extent in (self, other))
        return self.dtype == other.dtype and (ours == theirs or not self.dtype.startswith("float"))


def to_uint8(values: np.ndarray, levels: Levels, name: str) -> np.ndarray:
    """One picture's grey levels. A type that the levels lack is read by the legacy rules for files."""
    if levels and (own := levels.get(values.dtype.name)):
        return own.to_uint8(values)
    if values.dtype == np.uint8:
        return values
    if values.dtype.name == "uint16":
        return Range(0, 2**16 - 1).to_uint8(values) if values.shape[2] == 1 else (values >> 8).astype(np.uint8)
    return Extent.of(values, name).plain_range(name).to_uint8(values)
