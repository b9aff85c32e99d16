"""The one decoding loop. A rule chooses each value from its distribution, which makes the loop a sampler."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from image_transformer.layers.cache import write

State = TypeVar("State")

# (state, log-probabilities [batch, lanes, choices], positions [lanes], channel) -> (state, values [batch, lanes])
Rule = Callable[[State, Array, Array, int], tuple[State, Array]]


class Decoder(Protocol):
    @property
    def passes(self) -> np.ndarray:
        """The tokens that each pass draws, [passes, lanes], with -1 in unused lanes."""

    @property
    def token_channels(self) -> int:
        """How many values a token has. Each is drawn given the ones before it."""

    def empty_cache(self, batch: int) -> Any: ...

    def context(self, tokens: Array, positions: Array, cache: Any) -> tuple[Any, Any]:
        """What earlier passes say of the tokens at `positions`, and the cache with those tokens in it."""

    def channel_log_probs(self, context: Any, values: Array, channel: int) -> Array:
        """[batch, lanes, choices], given the earlier channels of `values`, [batch, lanes, channels]."""


def decode(model: Decoder, batch: int, choose: Rule[State], state: State) -> tuple[State, Array]:
    """The rule's last state and the chosen tokens, [batch, tokens, channels]."""
    length, lanes = model.passes.max() + 1, model.passes.shape[1]

    def one_pass(carry: tuple[State, Array, Any], positions: Array) -> tuple[tuple[State, Array, Any], None]:
        state, tokens, cache = carry
        context, cache = model.context(tokens, positions, cache)
        values = jnp.zeros((batch, lanes, model.token_channels), jnp.int32)
        for channel in range(model.token_channels):
            state, chosen = choose(state, model.channel_log_probs(context, values, channel), positions, channel)
            values = values.at[..., channel].set(chosen)
        return (state, write(tokens, values, positions), cache), None

    tokens = jnp.zeros((batch, length, model.token_channels), jnp.int32)
    start = (state, tokens, model.empty_cache(batch))
    (state, tokens, _), _ = jax.lax.scan(one_pass, start, jnp.asarray(model.passes))
    return state, tokens
