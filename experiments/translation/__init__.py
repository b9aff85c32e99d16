"""The original Transformer, for translation."""

from typing import NamedTuple

from image_transformer.messages import require

CPU_BEAMS, OTHER_BEAMS = 64, 1024  # that each device searches at once


class Search(NamedTuple):
    beams: int = 5
    length_penalty: float = 1.6  # at 0 the likeliest translation wins; more favours longer ones

    def check(self) -> None:
        require(1 <= self.beams <= 64, f"The number of beams is from 1 to 64, not {self.beams}.")
        require(0 <= self.length_penalty <= 10, f"The length penalty is from 0 to 10, not {self.length_penalty}.")
