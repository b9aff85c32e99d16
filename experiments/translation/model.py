"""The encoder-decoder of Vaswani et al. 2017, and beam search. Sentences are [batch, length], padded at the end."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from experiments.translation import Search
from experiments.translation.config import ModelConfig
from experiments.translation.subwords import END, PAD
from image_transformer import layers
from image_transformer.layers import LayerCache, Layout, Memory, Pattern, Trace, dropout, rows, split_keys


@dataclass(frozen=True)
class Sentence(layers.Window):
    """A subword sees all the earlier ones. So few are fastest as one tile."""

    @property
    def tile(self) -> int:
        return self.size


def layout(patterns: tuple[Pattern | None, ...], length: int) -> Layout:
    places = np.arange(length)[:, None]
    return Layout(patterns, places, places - 1)


class Translator(nnx.Module):
    """One table embeds both languages and gives the logits. Learned positions reach as far as `longest`."""

    def __init__(self, config: ModelConfig, vocabulary: int, longest: int, rngs: nnx.Rngs) -> None:
        self.config, init = config, nnx.initializers.normal(config.width**-0.5)
        self.subwords = nnx.Param(init(rngs.params(), (vocabulary, config.width)))
        if config.positions == "learned":
            self.places = nnx.Param(init(rngs.params(), (longest, config.width)))
        own = config if config.positions == "relative" else config.replace(relative_distance=0)
        self.encoder = layers.Transformer(own, self.source_layout(1), rngs)
        self.decoder = layers.Transformer(own, self.target_layout(1), rngs, cross=True)

    def source_layout(self, length: int) -> Layout:
        return layout((None,) * self.config.encoder_layers, length)

    def target_layout(self, length: int) -> Layout:
        return layout((Sentence(length),) * self.config.layers, length)

    def embed(self, tokens: Array, layout: Layout, key: Array | None, positions: Array | None = None) -> Array:
        x = self.subwords[tokens] * dropout(jnp.ones((*tokens.shape, 1)), self.config.subword_dropout, key)
        if self.config.positions == "learned":
            x += self.places[rows(layout.coordinates[:, 0], positions)]
        x *= self.config.width**0.5
        if self.config.positions == "sinusoidal":
            x += rows(layers.sinusoids(layout.coordinates, self.config.width), positions)
        return x

    def encode(self, sources: Array, key: Array | None = None) -> list[Memory]:
        layout, mask = self.source_layout(sources.shape[1]), sources[:, None] != PAD
        subword_key, key = split_keys(key, 2)
        encoded, _ = self.encoder(self.embed(sources, layout, subword_key), layout, key=key, mask=mask)
        return self.decoder.memory(encoded, mask)

    def decode(
        self,
        targets: Array,
        memory: list[Memory],
        positions: Array | None = None,  # of one decoding step, with its cache
        cache: list[LayerCache] | None = None,
        key: Array | None = None,
        trace: Trace | None = None,
    ) -> tuple[Array, list[LayerCache]]:
        """The logits of each subword given the earlier ones, [batch, positions, vocabulary], and the new cache."""
        layout = self.target_layout(targets.shape[1])
        places = rows(layout.coordinates[:, 0], positions)
        subword_key, key = split_keys(key, 2)
        x = self.embed(jnp.where(places > 0, targets[:, places - 1], END), layout, subword_key, positions)
        hidden, cache = self.decoder(x, layout, memory, positions, cache, key, trace)
        table = self.subwords[...].astype(hidden.dtype)
        return layers.as_matrix(lambda x: jnp.matmul(x, table.T, preferred_element_type=jnp.float32), hidden), cache

    def costs(self, sources: Array, targets: Array, key: Array | None = None) -> Array:
        """The cost of each target subword, 0 for padding, [2, batch, length]: with label smoothing, and plain nats."""
        encoder_key, decoder_key = split_keys(key, 2)
        logits, _ = self.decode(targets, self.encode(sources, encoder_key), key=decoder_key)
        own, smoothing = (jax.nn.one_hot(targets, logits.shape[-1]) * logits).sum(-1), self.config.label_smoothing
        wanted = jnp.stack([(1 - smoothing) * own + smoothing * logits.mean(-1), own])
        return jnp.where(targets == PAD, 0, jax.nn.logsumexp(logits, -1) - wanted)

    def nats(self, sources: Array, targets: Array) -> Array:
        return self.costs(sources, targets)[1]

    def loss_and_metrics(self, batch: dict[str, Array], key: Array | None = None) -> dict[str, Array]:
        """Each has a number for each row of sentences. A key turns dropout on."""
        count, per_row, length = batch["sources"].shape
        if key is not None:
            key = jax.vmap(lambda key: jax.random.split(key, per_row))(key).ravel()
        costs = self.costs(batch["sources"].reshape(-1, length), batch["targets"].reshape(-1, length), key)
        return dict(zip(("loss", "metric"), costs.reshape(2, count, -1).sum(2) * batch["weights"], strict=True))

    def cross_attention(self, sources: Array, targets: Array) -> Array:
        """The weights of sentences without padding, [batch, layers, heads, target subwords, source subwords]."""
        self.decode(targets, self.encode(sources), trace=(trace := Trace()))
        return jnp.stack([layer.weights(jnp.arange(targets.shape[1])) for layer in trace.cross_attention], 1)


class Beams(NamedTuple):
    tokens: Array  # [batch, beams, length]
    log_probs: Array  # [batch, beams]; -inf for a beam that has ended
    best: Array  # [batch, length], of the translations that have ended
    best_score: Array  # [batch]


class BeamDecoder(layers.SequenceDecoder):
    """A beam chooses `parent * vocabulary + subword`, so that the next pass knows whose KV cache it takes over."""

    def __init__(self, model: Translator, sources: Array, length: int) -> None:
        super().__init__(length)
        self.model, self.memory = model, model.encode(sources)

    def empty_cache(self, batch: int) -> list[LayerCache]:
        return self.model.decoder.empty_cache(batch, self.model.target_layout(len(self.passes)), lanes=1)

    def context(self, values: Array, positions: Array, cache: list[LayerCache]) -> tuple[Array, list[LayerCache]]:
        parents, subwords = jnp.divmod(values[..., 0], len(self.model.subwords))
        parent, count = parents[:, jnp.maximum(positions[0] - 1, 0)], len(values)
        cache = jax.tree.map(lambda x: x.reshape(count, x.size // count)[parent].reshape(x.shape), cache)
        logits, cache = self.model.decode(subwords, self.memory, positions, cache)
        return jax.nn.log_softmax(logits), cache


def beam_search(model: Translator, sources: Array, limits: Array, length: int, search: Search) -> Array:
    """Each source's best translation, [batch, length], of at most its limit of subwords, END included.

    A score is the log-probability over ((5 + subwords) / 6) ** length_penalty, as in Wu et al. 2016. The search stops
    only when no beam can beat the best, so no sentence's result depends on the others.
    """
    batch, vocabulary, each = len(sources), len(model.subwords), jnp.arange(len(sources))

    def score(log_probs: Array, subwords: Array) -> Array:
        return log_probs / ((5 + subwords) / 6) ** search.length_penalty

    def choose(beams: Beams, log_probs: Array, positions: Array, channel: int) -> tuple[Beams, Array]:
        place, choices = positions[0], jnp.arange(vocabulary)
        allowed = jnp.where(place + 1 < limits[:, None, None], choices != PAD, choices == END)
        extended = jnp.where(allowed, beams.log_probs[..., None] + log_probs.reshape(batch, -1, vocabulary), -jnp.inf)
        totals, chosen = jax.lax.top_k(extended.reshape(batch, -1), search.beams)
        parents, subwords = jnp.divmod(chosen, vocabulary)
        tokens = beams.tokens[each[:, None], parents].at[..., place].set(subwords)

        ended = jnp.where(subwords == END, score(totals, place + 1), -jnp.inf)
        best = jnp.where((ended.max(1) > beams.best_score)[:, None], tokens[each, ended.argmax(1)], beams.best)
        beams = Beams(tokens, jnp.where(subwords == END, -jnp.inf, totals), best, ended.max(1).clip(beams.best_score))
        return beams, (each[:, None] * search.beams * vocabulary + chosen).reshape(-1, 1)

    def finished(beams: Beams) -> Array:
        return (score(beams.log_probs.max(1), limits) <= beams.best_score).all()

    tokens, none = jnp.full((batch, search.beams, length), PAD), jnp.full((batch, search.beams), -jnp.inf, jnp.float32)
    start = Beams(tokens, none.at[:, 0].set(0), tokens[:, 0], none[:, 0])
    return layers.decode(BeamDecoder(model, sources, length), batch * search.beams, choose, start, finished)[0].best
