"""Training a music model, and what can be done with a trained one."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from experiments.music.config import Config
from experiments.music.corpus import ENCODINGS, Crops, Pieces, Windows, piece_digests, read_corpus
from experiments.music.model import MusicDecoder, MusicModel
from image_transformer.data.splits import SPLIT_NAMES, fingerprint
from image_transformer.layers import Sampling, Trace, checked_seed, sample
from image_transformer.messages import counted, require, say
from image_transformer.training import Job, RunFolder, TrainedModel, begin, build, in_batches, joined, open_run, restore

BATCH = 8  # for scoring
MOST_TOKENS = 10**6  # to generate


def train(config: Config, out: str | Path) -> "MusicRun":
    require(config.data.source, "Name the music with --data.")
    config = begin(folder := RunFolder(out), config)
    config = replace(config, data=(data := config.data.replace(source=Path(config.data.source).expanduser().resolve())))
    corpus = read_corpus(data.source, data.augment, legacy=is_legacy(folder))
    encoding, pieces, validation = ENCODINGS[corpus.kind], corpus.splits["train"], corpus.splits["validation"]
    say(f"{sum(map(len, pieces)):,} training tokens in {counted(len(pieces), corpus.kind[:-1])}.")
    if config.model.held_keys is None:
        held = folder.read_config(Config()).model.held_keys if folder.begun else corpus.kind == "performances" or None
        config = replace(config, model=config.model.replace(held_keys=held))
    require(corpus.kind == "performances" or not config.model.held_keys, "model.held_keys is for performances.")
    model = build(partial(MusicModel, config.model, encoding), config.train.seed)
    examples = Crops(pieces + corpus.stretched, encoding, data.length, data.augment), Windows(validation, data.length)
    metadata = {"kind": corpus.kind, "fingerprint": fingerprint(piece_digests(pieces), piece_digests(validation))}
    Job(config, model, *examples, "nats_per_token", {"music": metadata}, piece_digests(pieces)).fit(folder)
    return MusicRun(out)


def is_legacy(folder: RunFolder) -> bool:
    return bool(folder.checkpoints.steps()) and folder.first_format_version == 1


class MusicRun(TrainedModel[Config]):
    def __init__(self, path: str | Path) -> None:
        folder, config = open_run(path, "music", Config())
        self.encoding = ENCODINGS[folder.record["music"]["kind"]]
        super().__init__(*restore(folder, config, partial(MusicModel, config.model, self.encoding)))
        self._nats = self.compiled(MusicModel.nats)

    def pieces(self, split: str = "validation", data: str | None = None) -> Pieces:
        return self.held_out(split, data)[1]

    def held_out(self, split: str, data: str | None) -> tuple[str, Pieces]:
        """Other data with no splits is taken whole, as "all". Pieces that were trained on are left out."""
        split = SPLIT_NAMES.get(split.lower(), split)
        own = not data or Path(data).resolve() == Path(self.config.data.source)
        corpus = read_corpus(data or self.config.data.source, carve=own, legacy=own and is_legacy(self.folder))
        require(ENCODINGS[corpus.kind] is self.encoding, f"This run cannot score {corpus.kind}.")
        name = "all" if "all" in corpus.splits else split
        require(name in corpus.splits, f"The data has no {split} split, only {' and '.join(sorted(corpus.splits))}.")
        pieces = corpus.splits[name]
        return name, pieces if split == "train" else [pieces[n] for n in self.unseen(piece_digests(pieces), "pieces")]

    def evaluate(self, split: str = "validation", data: str | None = None) -> dict[str, Any]:
        (name, pieces), length = self.held_out(split, data), self.config.data.length
        result = {"nll": self.nll(pieces), "split": name, "pieces": len(pieces), "tokens": sum(map(len, pieces))}
        result |= {"step": self.step, "checkpoint": self.checkpoint, "augmented": self.config.data.augment}
        if len(losses := self.loss_by_position(pieces)):
            # The first half is left out: with little to go on yet, it would flatter what lies beyond.
            result["nll_inside"] = float(losses[length // 2 : length].mean())
            result["nll_beyond"] = float(losses[length:].mean())
            result["long_pieces"] = sum(len(piece) >= 2 * length for piece in pieces)
        return result

    def nats(self, tokens: np.ndarray) -> np.ndarray:
        """The cost of each token of [sequences, length], at any length, in one pass."""
        return joined(in_batches(self._nats, tokens.__getitem__, len(tokens), BATCH), len(tokens), tokens.shape[1:])

    def nll(self, pieces: Pieces) -> float:
        """The nats per token over whole pieces, read in windows of the training length."""
        windows = Windows(pieces, self.config.data.length)
        return float(self.nats(windows.tokens)[windows.counted].mean(dtype=np.float64))

    def loss_by_position(self, pieces: Pieces) -> np.ndarray:
        """The mean cost at each place of one pass over twice the training length. Empty if no piece is that long.

        The stretches start a quarter of that apart, so that early and late places see much the same music.
        """
        length = 2 * self.config.data.length
        stretches = [p[start : start + length] for p in pieces for start in range(0, len(p) - length + 1, length // 4)]
        return self.nats(np.stack(stretches)).mean(0) if stretches else np.empty(0)

    def attention(self, tokens: np.ndarray, position: int) -> np.ndarray:
        """Each earlier token has this weight, [layers, heads, tokens], in predicting the one at `position`."""
        require(self.config.model.kind != "lstm", "An LSTM has no attention.")
        require(0 <= position < len(tokens), f"The position is from 0 to {len(tokens) - 1}, not {position}.")

        def weights_on_inputs(model: MusicModel, tokens: jax.Array) -> jax.Array:
            model.log_probs(tokens[None], trace=(trace := Trace()))
            return trace.weights(jnp.array([position]))[0, :, :, 0]

        # A place's input is the token before it.
        return np.pad(np.asarray(self.on_one_device(weights_on_inputs)(tokens))[..., 1:], ((0, 0), (0, 0), (0, 1)))

    def generate(
        self, count: int, temperature: float = 1.0, seed: int = 0, opening: np.ndarray | None = None
    ) -> np.ndarray:
        """The opening, if there is one, and `count` new tokens."""
        (sampling := Sampling(temperature)).check()
        require(1 <= count <= MOST_TOKENS, f"The number of new tokens is from 1 to {MOST_TOKENS:,}, not {count}.")
        kept = np.append([] if opening is None else opening, np.full(count, -1)).astype(np.int32)

        def continued(model: MusicModel, kept: jax.Array) -> jax.Array:
            decoder = MusicDecoder(model, len(kept))
            return sample(decoder, kept[None, :, None], checked_seed(seed), jnp.zeros(1, int), sampling)[0, :, 0]

        return np.asarray(self.on_one_device(continued)(kept))
