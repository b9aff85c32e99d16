"""Examples of many lengths, padded to a few, so that few shapes are compiled and little work is wasted."""

import numpy as np


def padded_lengths(lengths: np.ndarray, buckets: int) -> np.ndarray:
    """Each length rounded up to one of at most `buckets` lengths, which are chosen to give the least padding."""
    distinct, counts = np.unique(lengths, return_counts=True)
    shorter = np.append(0, counts.cumsum())
    # For each number of distinct lengths, shortest first: the fewest tokens that hold them, and in which buckets.
    best: list[tuple[float, list[int]]] = [(0, []), *[(np.inf, [])] * len(distinct)]
    for _ in range(buckets):
        best[1:] = [
            min(
                (best[start][0] + (shorter[end] - shorter[start]) * length, [*best[start][1], length])
                for start in range(end)
            )
            for end, length in enumerate(distinct, 1)
        ]
    chosen = np.array(best[-1][1])
    return chosen[chosen.searchsorted(lengths)]


def turn(step: int, sizes: np.ndarray) -> tuple[int, int]:
    """Whose turn a step is, and how many turns that bucket has had. Each has its share, at even intervals."""
    had = max(step - len(sizes), 0) * sizes // sizes.sum()  # at least
    for _ in range(step - had.sum()):
        had[((had + 0.5) / sizes).argmin()] += 1
    bucket = ((had + 0.5) / sizes).argmin()
    return int(bucket), int(had[bucket])
