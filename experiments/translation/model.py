"""The encoder-decoder of Vaswani et al. 2017. Sentences are [batch, length], padded at their ends."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from experiments.translation.config import ModelConfig
from experiments.translation.subwords import END, PAD
from image_transformer.layers import (
    LayerCache,
    Layout,
    Memory,
    Pattern,
    Trace,
    Transformer,
    Window,
    as_matrix,
    dropout,
    rows,
    sinusoids,
    split_keys,
)


@dataclass(frozen=True)
class Sentence(Window):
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
        layers = config if config.positions == "relative" else config.replace(relative_distance=0)
        self.encoder = Transformer(layers, self.source_layout(1), rngs)
        self.decoder = Transformer(layers, self.target_layout(1), rngs, cross=True)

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
            x += rows(sinusoids(layout.coordinates, self.config.width), positions)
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
        return as_matrix(lambda x: jnp.matmul(x, table.T, preferred_element_type=jnp.float32), hidden), cache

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
        """For sentences without padding: [batch, layers, heads, target subwords, source subwords]."""
        self.decode(targets, self.encode(sources), trace=(trace := Trace()))
        return jnp.stack([layer.weights(jnp.arange(targets.shape[1])) for layer in trace.cross_attention], 1)
