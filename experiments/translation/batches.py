"""The trainer's examples: rows that each hold about the same number of subwords, in sentences of one padded length."""

import numpy as np

from experiments.translation.subwords import PAD, Tokens, padded
from image_transformer.training import padded_lengths

Encoded = list[tuple[Tokens, Tokens]]  # sources and their targets


def join_pairs(pairs: Encoded, share: float, longest: int) -> Encoded:
    """Put a share of the pairs on the ends of others. A model that saw only single sentences drops a second one."""
    random, lines = np.random.default_rng(0), Encoded()
    for n, joins in zip(random.permutation(len(pairs)), random.random(len(pairs)) < share, strict=True):
        if joins and lines:
            source, target = ([*line[:-1], *more] for line, more in zip(lines[-1], pairs[n], strict=True))
            if max(len(source), len(target)) <= longest:
                lines[-1] = source, target
                continue
        lines.append(pairs[n])
    return lines


class Rows:
    """The weights make the mean over rows the mean over target subwords."""

    def __init__(self, pairs: Encoded, row_length: int, buckets: int) -> None:
        lengths = padded_lengths(np.array([max(map(len, pair)) for pair in pairs]), buckets)
        order = np.random.default_rng(0).permutation(len(pairs))  # or neighbours in the file would share a row
        self.tokens = []  # for each bucket, [2, rows, sentences, length]
        for length in np.unique(lengths):
            own, per_row = [pairs[n] for n in order[lengths[order] == length]], row_length // length
            own += [([], [])] * (-len(own) % per_row)
            sides = np.stack([padded(list(side), length) for side in zip(*own, strict=True)])
            self.tokens.append(sides.reshape(2, -1, per_row, length))
        self.buckets = [tokens.shape[1] for tokens in self.tokens]
        self.weight = np.float32(len(self) / sum((tokens[1] != PAD).sum() for tokens in self.tokens))

    def __len__(self) -> int:
        return sum(self.buckets)

    def __getitem__(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        bucket = np.cumsum(self.buckets).searchsorted(rows[0], "right")
        sources, targets = self.tokens[bucket][:, rows - sum(self.buckets[:bucket])]
        return {"sources": sources, "targets": targets, "weights": np.full(len(rows), self.weight)}
