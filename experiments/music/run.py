"""Training a music model, and what can be done with a trained one."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from experiments.music.config import Config
from experiments.music.corpus import ENCODINGS, Crops, Pieces, Windows, digest, read_corpus
from experiments.music.model import MusicDecoder, MusicModel
from image_transformer import devices
from image_transformer.config_file import layered
from image_transformer.errors import require
from image_transformer.layers.sampling import Sampling, sample
from image_transformer.layers.trace import Trace
from image_transformer.messages import say
from image_transformer.run import folder_of
from image_transformer.training.folder import RunFolder
from image_transformer.training.step import scored_item, split
from image_transformer.training.trainer import Trainer

BATCH = 8  # for scoring
MOST_TOKENS = 10**6  # to generate
TRAINED_ON = "training_digests.json"  # in a run folder


def train(config: Config, out: str | Path) -> "MusicRun":
    devices.use_cores()
    require(config.data.source, "Name the music with --data.")
    data = replace(config.data, source=str(Path(config.data.source).expanduser().resolve()))
    corpus, config, folder = read_corpus(data.source, data.augment), replace(config, data=data), RunFolder(out)
    encoding, pieces = ENCODINGS[corpus.kind], corpus.splits["train"]
    model = nnx.jit(lambda rngs: MusicModel(config.model, encoding, rngs))(nnx.Rngs(config.train.seed))
    facts = {"music": {"kind": corpus.kind, "fingerprint": corpus.fingerprint}}
    with folder.claim(config, facts, {TRAINED_ON: json.dumps(list(map(digest, pieces))).encode()}):
        parameters, tokens = sum(x.size for x in jax.tree.leaves(split(model)[1])), sum(map(len, pieces))
        say(f"{parameters:,} parameters on {devices.describe()}; {tokens:,} tokens in {len(pieces):,} {corpus.kind}.")
        crops = Crops(pieces + corpus.stretched, encoding, data.length, data.augment)
        validation = Windows(corpus.splits["validation"], data.length)
        Trainer(model, crops, validation, config.train, config.optimizer, "nats_per_token").fit(folder)
    return MusicRun(out)


class MusicRun:
    """A run at its best checkpoint."""

    def __init__(self, path: str | Path) -> None:
        devices.use_cores()
        self.folder = folder = folder_of(path)
        require("music" in folder.record, f"{path} is not the run of a music model.")
        self.config, self.encoding = (
            layered(Config(), folder.config_file),
            ENCODINGS[folder.record["music"]["kind"]],
        )
        self.graph, shapes = split(nnx.eval_shape(lambda: MusicModel(self.config.model, self.encoding, nnx.Rngs(0))))
        self.weights, self.step, self.checkpoint = folder.read_weights(shapes, scored_item(self.config.optimizer))
        self._nats = devices.per_device(lambda weights, tokens: nnx.merge(self.graph, weights).nats(tokens))

    def pieces(self, split: str = "validation", data: str | None = None) -> Pieces:
        """Other data with no splits is taken whole. Pieces that were trained on are left out of held-out ones."""
        own = not data or Path(data).resolve() == Path(self.config.data.source)
        corpus = read_corpus(data or self.config.data.source, carve=own)
        require(ENCODINGS[corpus.kind] is self.encoding, f"This run cannot score {corpus.kind}.")
        pieces = corpus.splits.get(split) or corpus.splits.get("all", [])
        require(pieces, f"The data has no {split} split, only {' and '.join(sorted(corpus.splits))}.")
        seen = set() if split == "train" else set(json.loads((self.folder.path / TRAINED_ON).read_bytes()))
        unseen = [piece for piece in pieces if digest(piece) not in seen]
        require(unseen, "The run was trained on every one of these pieces. To score them anyway, use --split train.")
        if len(unseen) < len(pieces):
            say(f"The run was trained on {len(pieces) - len(unseen)} of these pieces, so they are left out.")
        return unseen

    def nats(self, tokens: np.ndarray) -> np.ndarray:
        """The cost of each token of [sequences, length], at any length, in one pass."""
        return np.concatenate(
            list(devices.in_batches(partial(self._nats, self.weights), tokens.__getitem__, len(tokens), BATCH))
        )

    def nll(self, pieces: Pieces) -> float:
        """In nats per token over whole pieces, read in windows of the training length."""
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
        """[layers, heads, tokens]: each earlier token's weight in predicting this one."""
        require(self.config.model.kind != "lstm", "An LSTM has no attention.")
        require(0 <= position < len(tokens), f"The position is from 0 to {len(tokens) - 1}, not {position}.")

        def weights_on_inputs(weights: dict, tokens: jax.Array) -> jax.Array:
            nnx.merge(self.graph, weights).log_probs(tokens[None], trace=(trace := Trace([], [])))
            return trace.weights(jnp.array([position]))[0, :, :, 0]

        # A place's input is the token before it.
        return np.pad(np.asarray(jax.jit(weights_on_inputs)(self.weights, tokens))[..., 1:], ((0, 0), (0, 0), (0, 1)))

    def generate(
        self, count: int, temperature: float = 1.0, seed: int = 0, opening: np.ndarray | None = None
    ) -> np.ndarray:
        """The opening, if there is one, and `count` new tokens."""
        (sampling := Sampling(temperature)).check()
        require(1 <= count <= MOST_TOKENS, f"The number of new tokens is from 1 to {MOST_TOKENS:,}, not {count}.")
        require(0 <= seed < 2**32, f"The seed must be from 0 to 2^32 - 1, not {seed}.")
        kept = np.append([] if opening is None else opening, np.full(count, -1)).astype(np.int32)

        def draw(weights: dict, kept: jax.Array) -> jax.Array:
            decoder = MusicDecoder(nnx.merge(self.graph, weights), len(kept))
            return sample(decoder, kept[None, :, None], np.uint32(seed), jnp.zeros(1, int), sampling)[0, :, 0]

        return np.asarray(jax.jit(draw)(jax.device_get(self.weights), kept))
