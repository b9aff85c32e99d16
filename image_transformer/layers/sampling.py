"""The rule that draws: temperature, top-k and top-p on a value's whole distribution."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from image_transformer.errors import require
from image_transformer.layers.decoding import Decoder, decode


class Sampling(NamedTuple):
    """As an argument of a compiled function, new numbers here compile nothing new."""

    temperature: float = 1.0  # 0 is greedy
    top_k: int | None = None
    top_p: float | None = None

    def check(self) -> None:
        temperature, top_k, top_p = self
        require(0 <= temperature < math.inf, f"The temperature must be 0 or more, not {temperature}.")
        require(top_k is None or 1 <= top_k < 2**31, f"Top-k must be from 1 to 2^31 - 1, not {top_k}.")
        require(top_p is None or 0 < top_p <= 1, f"Top-p must be above 0 and at most 1, not {top_p}.")


def checked_seed(seed: int) -> np.uint32:
    require(0 <= seed < 2**32, f"The seed must be from 0 to 2^32 - 1, not {seed}.")
    return np.uint32(seed)


def draw(log_probs: Array, uniform: ArrayLike, sampling: Sampling) -> Array:
    """Choose along the last axis by inverting the cumulative distribution: one uniform number for a value.

    The temperature acts first, then top-k, then top-p on what is left.
    """
    temperature, top_k, top_p = sampling
    weights = jnp.exp((log_probs - log_probs.max(-1, keepdims=True)) / jnp.maximum(temperature, 1e-30))
    if top_k is not None or top_p is not None:
        weights = truncate(weights, top_k, top_p)
    cumulative = weights.cumsum(-1)
    # Sums are rounded, so they may creep up over weights of zero; those must never be chosen.
    cumulative = jnp.where(weights > 0, cumulative, 0)
    reached = cumulative >= jnp.expand_dims(1 - uniform, -1) * cumulative.max(-1, keepdims=True)
    return jnp.where(temperature == 0, log_probs, reached).argmax(-1)


def truncate(weights: Array, top_k: int | None, top_p: float | None) -> Array:
    """Keep the k heaviest, then the fewest of those that make up the share p. Ties go to the lower value."""
    count = jnp.full((*weights.shape[:-1], 1), weights.shape[-1])
    ranked = -jnp.sort(-weights)
    if top_k is not None:
        count = jnp.minimum(count, top_k)
    if top_p is not None:
        kept = jnp.where(jnp.arange(weights.shape[-1]) < count, ranked, 0)
        heavier = kept.cumsum(-1) - kept
        count = jnp.clip((heavier < top_p * kept.sum(-1, keepdims=True)).sum(-1, keepdims=True), 1, count)
    lightest = jnp.take_along_axis(ranked, count - 1, -1)
    above, tied = weights > lightest, weights == lightest
    return jnp.where(above | (tied & (tied.cumsum(-1) <= count - above.sum(-1, keepdims=True))), weights, 0)


def sample(model: Decoder, kept: Array, seed: ArrayLike, numbers: Array, sampling: Sampling) -> Array:
    """The tokens of `kept`, [batch, tokens, channels], with each -1 drawn.

    A sample's noise depends only on the seed and on its own number, not on the batch that it is in.
    """
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(seed), numbers)
    noise = jax.vmap(lambda key: jax.random.uniform(key, kept.shape[1:]))(keys)

    def choose(state: None, log_probs: Array, positions: Array, channel: int) -> tuple[None, Array]:
        known = kept[:, positions, channel]
        return state, jnp.where(known < 0, draw(log_probs, noise[:, positions, channel], sampling), known)

    return decode(model, len(kept), choose, None)[1]
