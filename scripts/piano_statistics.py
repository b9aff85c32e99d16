"""Does a piano model release its notes? Sets generated minutes beside the first minutes of the real pieces.

python -m scripts.piano_statistics RUN
"""

import sys

import numpy as np
from tabulate import tabulate

from experiments.music import performances
from experiments.music.run import MusicRun

SECONDS, MINUTES, MOST_TOKENS = 60, 10, 8000


def statistics(pieces: list[np.ndarray]) -> dict[str, float]:
    """Of each piece's first minute. A note that still sounds at its end counts as ending there."""
    minutes = [tokens[performances.onsets(tokens)[0] <= SECONDS] for tokens in pieces]
    notes = [performances.decode(tokens) for tokens in minutes]
    seconds = sum(own["end"].max() for own in notes)
    lengths = np.concatenate([own["end"] - own["start"] for own in notes])
    return {
        "notes a second": len(lengths) / seconds,
        "polyphony": lengths.sum() / seconds,
        "median length, s": np.median(lengths),
        "90th percentile, s": np.percentile(lengths, 90),
        "over 5 s, %": 100 * (lengths > 5).mean(),
    }


if __name__ == "__main__":
    run = MusicRun(sys.argv[1])
    rows = {split: run.pieces(split) for split in ("train", "validation")}
    rows["generated"] = [run.generate(MOST_TOKENS, seed=seed) for seed in range(MINUTES)]
    print(tabulate([{"": name} | statistics(pieces) for name, pieces in rows.items()], "keys", floatfmt=".2f"))
