"""One vocabulary of subwords for both languages, by SentencePiece's byte-pair encoding."""

import io
from array import array
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import sentencepiece

from experiments.translation.corpus import Pairs, tidy
from image_transformer.messages import UserError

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
