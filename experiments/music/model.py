"""A model of tokens: an embedding, a transformer or an LSTM, and a softmax."""

from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from experiments.music.config import ModelConfig
from experiments.music.performances import KEYS, OFF, ON, SHIFT, VOCABULARY
from image_transformer import layers
from image_transformer.layers import Layout, Trace, Transformer, dropout, linear, rows, split_keys


class LSTM(nnx.Module):
    """The baseline, called as the transformer is. Its cache is its state."""

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.config, widths = config, [config.width] + [config.lstm_width] * (config.lstm_layers - 1)
        self.cells = nnx.List(nnx.OptimizedLSTMCell(width, config.lstm_width, rngs=rngs) for width in widths)

    def empty_cache(self, batch: int, layout: Layout, lanes: int) -> list[Any]:
        return [(jnp.zeros((batch, self.config.lstm_width)),) * 2 for _ in self.cells]

    def __call__(self, x: Array, layout: Layout, cache: Any = None, key: Array | None = None, **_: Any) -> tuple:
        states = []
        for cell, state, own in zip(
            self.cells, cache or self.empty_cache(len(x), layout, 1), split_keys(key, len(self.cells)), strict=True
        ):
            state, x = jax.lax.scan(lambda state, x, cell=cell: cell(state, x), state, x.swapaxes(0, 1))  # type: ignore[misc]
            x = dropout(x.swapaxes(0, 1), self.config.dropout, own)
            states.append(state)
        return x, states


class HeldKeys(nnx.Module):
    """A model of performances is told which keys are down, or it never releases a note that outlasts its window."""

    def __init__(self, config: ModelConfig, hidden_width: int, rngs: nnx.Rngs) -> None:
        self.input = linear(config, KEYS, config.width, rngs, last=True)
        self.output = linear(config, hidden_width, 2, rngs, bias=True, last=True)

    @staticmethod
    def after(tokens: Array, before: Array) -> Array:
        """Which keys are down after each token, [batch, tokens, KEYS], given which were before the first."""
        tokens, times = tokens[..., None] - jnp.arange(KEYS), 2 + 2 * jnp.arange(tokens.shape[1])[:, None]
        # The latest event of each key has the largest number, which is odd for a note-on.
        events = jnp.where(tokens == ON, times + 1, jnp.where(tokens == OFF, times, before[:, None]))
        return jax.lax.associative_scan(jnp.maximum, events, axis=1) % 2

    def logits(self, hidden: Array, held: Array) -> Array:
        """The transformer says how much likelier any held key is to be struck, and to be released."""
        strike, release = jnp.split(self.output(hidden).astype(jnp.float32), 2, -1)
        return jnp.concatenate([strike * held, release * held, jnp.zeros((*held.shape[:2], VOCABULARY - SHIFT))], -1)


class MusicModel(nnx.Module):
    """The model predicts each token from the earlier ones. Its weights fit any length."""

    def __init__(self, config: ModelConfig, encoding: ModuleType, rngs: nnx.Rngs) -> None:
        self.config, self.period, self.token_shifts = config, encoding.PERIOD, encoding.TOKEN_SHIFTS
        self.start = encoding.VOCABULARY  # stands before the first token
        self.cost_per_value = 1 if config.kind == "lstm" else 4  # an LSTM is slow on few sequences at a time
        self.tokens = nnx.Embed(self.start + 1, config.width, embedding_init=nnx.initializers.normal(1), rngs=rngs)
        self.places = nnx.Embed(encoding.PERIOD, config.width, rngs=rngs)
        own = config if config.kind == "relative" else config.replace(relative_distance=0)
        self.core: Any = LSTM(config, rngs) if config.kind == "lstm" else Transformer(own, self.layout(1), rngs)
        width = config.lstm_width if config.kind == "lstm" else config.width
        self.output = linear(config, width, encoding.VOCABULARY, rngs, bias=True, last=True)
        self.held_keys = HeldKeys(config, width, rngs) if config.held_keys else None

    def layout(self, length: int) -> Layout:
        places = np.arange(length)[:, None]
        windows = tuple(layers.Window(min(size, length)) for size in self.config.windows)
        return Layout(windows, places, np.maximum(places - self.token_shifts, -1))

    def log_probs(
        self,
        tokens: Array,  # [batch, length]
        positions: Array | None = None,  # of one decoding step, with its cache
        cache: Any = None,
        key: Array | None = None,
        trace: Trace | None = None,
    ) -> tuple[Array, Any]:
        """Each token's distribution given the earlier ones, [batch, positions, vocabulary], and the new cache."""
        layout = self.layout(tokens.shape[1])
        places = rows(layout.coordinates[:, 0], positions)
        previous = jnp.where(places > 0, tokens[:, places - 1], self.start)
        cache, held = cache or (None, jnp.zeros((len(tokens), 1, KEYS), int))
        x = self.tokens(previous) + self.places(places % self.period)
        if self.config.kind == "absolute":
            x += rows(layers.sinusoids(layout.coordinates, self.config.width), positions)
        if self.held_keys:
            x += self.held_keys.input((held := self.held_keys.after(previous, held[:, -1])).astype(x.dtype))
        hidden, cache = self.core(x, layout, positions=positions, cache=cache, key=key, trace=trace)
        logits = self.output(hidden).astype(jnp.float32)
        logits += self.held_keys.logits(hidden, held) if self.held_keys else 0
        return jax.nn.log_softmax(logits), (cache, held)

    def nats(self, tokens: Array, key: Array | None = None) -> Array:
        return -jnp.take_along_axis(self.log_probs(tokens, key=key)[0], tokens[..., None], -1)[..., 0]

    def loss(self, batch: dict[str, Array], key: Array | None = None) -> Array:
        return (self.nats(batch["tokens"], key) * batch["weights"]).sum(1)


class MusicDecoder(layers.SequenceDecoder):
    def __init__(self, model: MusicModel, length: int) -> None:
        super().__init__(length)
        self.model = model

    def empty_cache(self, batch: int) -> Any:
        core = self.model.core.empty_cache(batch, self.model.layout(len(self.passes)), lanes=1)
        return core, jnp.zeros((batch, 1, KEYS), int)

    def context(self, tokens: Array, positions: Array, cache: Any) -> tuple[Array, Any]:
        return self.model.log_probs(tokens[..., 0], positions, cache)
