"""The values that a channel can take: 256 grey levels or fewer, or the codes of a tokeniser."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from image_transformer.messages import UserError, require

MOST_CODES = 2**16
CODES_HINT = " If these are a tokeniser's codes, set data.tokens = true and data.levels."


@dataclass(frozen=True)
class Alphabet:
    levels: int = 256
    tokens: bool = False  # the values are then codes, which have no order and no brightness

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.uint8 if self.levels <= 256 else np.uint16)

    @property
    def is_coarse(self) -> bool:
        return self.levels < 256 and not self.tokens

    @property
    def spacing(self) -> float:
        """The grey levels from one value to the next."""
        return 255 / (self.levels - 1)

    @property
    def embedded(self) -> int:
        """How many values an embedding can be given: it sees fewer levels as grey levels."""
        return self.levels if self.tokens else 256

    def quantised(self, greys: np.ndarray) -> np.ndarray:
        """Each level takes an equal share of the grey levels, so 32 levels are their top five bits."""
        if not self.is_coarse:
            return greys
        return ((2 * np.arange(256) + 1) * self.levels // 512).astype(np.uint8)[greys]

    def greys(self, values: Any) -> Any:
        """NumPy's or JAX's values at full contrast. Codes stay as they are, and -1 stays negative."""
        if not self.is_coarse:
            return values
        return ((510 * values.astype(np.int32) + self.levels - 1) // (2 * self.levels - 2)).astype(values.dtype)

    def checked(self, values: np.ndarray, name: str) -> np.ndarray:
        """Whole numbers of any type, in the alphabet's own."""
        noun = "code" if self.tokens else "level"
        require(values.dtype.kind in "iub", f"{name} holds {values.dtype}, and {noun}s are whole numbers.")
        if values.size and not 0 <= values.min() <= values.max() < self.levels:
            place = np.unravel_index(((values < 0) | (values >= self.levels)).argmax(), values.shape)
            raise UserError(
                f"{name} has the {noun} {values[place]} at {list(map(int, place))}, "
                f"but with data.levels = {self.levels} {noun}s are from 0 to {self.levels - 1}."
            )
        return values.astype(self.dtype, copy=False)

    def title(self, channels: int) -> str:
        if self.tokens:
            return f"{self.levels:,}-code"
        return f"{self.levels}-level " * self.is_coarse + ("RGB" if channels == 3 else "grey")

    def require_pictures(self, feature: str) -> None:
        require(not self.tokens, f"{feature} needs pictures, and this run's values are codes. Decode them first.")


USUAL = Alphabet()
