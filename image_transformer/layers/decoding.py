"""The one decoding loop. A rule chooses each value from its distribution, which makes it a sampler or a search."""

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

    def stage_length(self, cache: Any) -> int:
        """Passes run in stages of this many."""

    def start_stage(self, cache: Any, position: Array) -> Any:
        """The cache, rearranged for the stage that starts at this token."""

    def context(self, tokens: Array, positions: Array, cache: Any) -> tuple[Any, Any]:
        """What earlier passes say of the tokens at `positions`, and the cache with those tokens in it."""

    def channel_log_probs(self, context: Any, values: Array, channel: int) -> Array:
        """[batch, lanes, choices], given the earlier channels of `values`, [batch, lanes, channels]."""


class SequenceDecoder:
    """The part of a Decoder that is the same for any plain sequence: one token a pass, and one value a token.

    A subclass's `context` gives the log-probabilities. Its patterns must see all of their look-back, as windows do.
    """

    token_channels = 1

    def __init__(self, length: int) -> None:
        self.passes = np.arange(length)[:, None]

    def stage_length(self, cache: Any) -> int:
        return len(self.passes)

    def start_stage(self, cache: Any, position: Array) -> Any:
        return cache

    def channel_log_probs(self, context: Array, values: Array, channel: int) -> Array:
        return context


def decode(
    model: Decoder, batch: int, choose: Rule[State], state: State, finished: Callable[[State], Array] | None = None
) -> tuple[State, Array]:
    """The rule's last state and the chosen tokens, [batch, tokens, channels]. Once `finished`, the rest stay 0."""
    passes, cache = jnp.asarray(model.passes), model.empty_cache(batch)
    stage_length = min(model.stage_length(cache), len(passes))

    def one_pass(number: Array, carry: tuple[State, Array, Any]) -> tuple[State, Array, Any]:
        (state, tokens, cache), positions = carry, passes[number]
        context, cache = model.context(tokens, positions, cache)
        values = jnp.zeros((batch, len(positions), model.token_channels), jnp.int32)
        for channel in range(model.token_channels):
            state, chosen = choose(state, model.channel_log_probs(context, values, channel), positions, channel)
            values = values.at[..., channel].set(chosen)
        return state, write(tokens, values, positions), cache

    def one_stage(first: Any, count: int, carry: tuple[State, Array, Any]) -> tuple[State, Array, Any]:
        state, tokens, cache = carry
        carry = state, tokens, model.start_stage(cache, passes[first, 0])
        if finished is None:
            return jax.lax.fori_loop(0, count, lambda number, carry: one_pass(first + number, carry), carry)
        return jax.lax.while_loop(
            lambda loop: (loop[0] < first + count) & ~finished(loop[1][0]),
            lambda loop: (loop[0] + 1, one_pass(*loop)),
            (first, carry),
        )[1]

    # Every loop has constant bounds, or a GPU would wait for the host after each pass. A short last stage is apart.
    carry = state, jnp.zeros((batch, model.passes.max() + 1, model.token_channels), jnp.int32), cache
    stages, rest = divmod(len(passes), stage_length)
    if stages > 1:
        carry = jax.lax.fori_loop(0, stages, lambda n, carry: one_stage(n * stage_length, stage_length, carry), carry)
    else:
        carry = one_stage(0, stage_length, carry)
    return (one_stage(stages * stage_length, rest, carry) if rest else carry)[:2]
