"""One vocabulary of subwords for both languages (SentencePiece's byte-pair encoding), and rows of them."""

import io
from array import array
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import sentencepiece

from experiments.translation.corpus import Pairs, tidy
from image_transformer.messages import UserError
from image_transformer.training import padded_lengths

Tokens = Sequence[int]

PAD, END = 0, 1  # END also stands before a translation's first subword
MOST_PAIRS = 500_000  # that a vocabulary is learned from


class Subwords:
    def __init__(self, stored: bytes) -> None:
        self.stored, self.processor = stored, sentencepiece.SentencePieceProcessor(model_proto=stored)

    @classmethod
    def read(cls, path: Path) -> "Subwords":
        try:
            return cls(path.read_bytes())
        except RuntimeError as error:
            raise UserError(f"{path} is damaged.") from error

    @classmethod
    def learn(cls, pairs: Pairs, size: int) -> "Subwords":
        """Rare and new characters are spelled in bytes, so that any text survives."""
        try:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=(text for pair in pairs[:: -(-len(pairs) // MOST_PAIRS)] for text in pair),
                model_writer=(stored := io.BytesIO()),
                model_type="bpe",
                vocab_size=size,
                hard_vocab_limit=False,
                byte_fallback=True,
                normalization_rule_name="identity",
                pad_id=PAD,
                eos_id=END,
                unk_id=2,
                bos_id=-1,
                minloglevel=2,
            )
        except (RuntimeError, ValueError) as error:
            raise UserError(f"Cannot learn {size:,} subwords from this text. Raise data.vocabulary. {error}") from error
        return cls(stored.getvalue())

    def __len__(self) -> int:
        return len(self.processor)

    def encode(self, sentences: list[str]) -> list[Tokens]:
        """Each ends with END. As lists, a large corpus's would take ten times the memory."""
        chunks = (sentences[start : start + 10_000] for start in range(0, len(sentences), 10_000))
        return [array("i", tokens) for chunk in chunks for tokens in self.processor.encode(chunk, add_eos=True)]

    def decode(self, tokens: Tokens) -> str:
        return tidy(self.processor.decode(list(tokens)))

    def spelled(self, tokens: Tokens) -> list[str]:
        return self.processor.id_to_piece(list(tokens))

    def in_stretches(self, tokens: Tokens, longest: int) -> list[Tokens]:
        """A line in stretches of at most this length, each with its END. An empty line has none.

        A longer line is cut after each sentence, and then between words.
        """
        if len(tokens) <= longest:
            return [tokens] * (len(tokens) > 1)
        spelled, stretches, start, last = self.spelled(tokens), list[Tokens](), 0, len(tokens) - 1
        while start < last:
            reach = min(start + longest - 1, last)
            characters = [n for n in range(start + 1, reach + 1) if not "<0x80>" <= spelled[n] <= "<0xBF>"]
            words = [n for n in characters if spelled[n].startswith("▁") or n == last]
            end = next((n for n in words if spelled[n - 1][-1] in ".!?"), max(words or characters or [reach]))
            stretches.append([*tokens[start:end], END])
            start = end
        return stretches


def padded(sentences: list[Tokens], length: int) -> np.ndarray:
    tokens = np.full((len(sentences), length), PAD, np.int32)
    for row, sentence in zip(tokens, sentences, strict=True):
        row[: len(sentence)] = sentence
    return tokens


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
    """A row holds sentences of one padded length. Its weight makes the mean over rows that over target subwords."""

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
