"""The one decoding loop, and sampling. A rule chooses each value, which makes the loop a sampler, coder or search."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float, Int, Integer

from image_transformer import devices
from image_transformer.layers.kv_cache import for_each_pass, write
from image_transformer.messages import require

State = TypeVar("State")
Tokens = Int[Array, "batch length channels"]

# (state, log-probabilities [batch, lanes, choices], positions [lanes], channel) -> (state, values [batch, lanes])
Rule = Callable[[State, Array, Array, int], tuple[State, Array]]


class Decoder(Protocol):
    @property
    def passes(self) -> np.ndarray:
        """The tokens that each pass decodes side by side, [passes, lanes], with -1 in unused lanes."""

    @property
    def token_channels(self) -> int:
        """How many values a token has. Each is chosen given the ones before it."""

    def empty_cache(self, batch: int) -> Any: ...

    def context(self, tokens: Tokens, positions: Array, cache: Any) -> tuple[Any, Any]:
        """What earlier passes say of the tokens at `positions`, and the cache with those tokens in it."""

    def channel_log_probs(self, context: Any, values: Array, channel: int) -> Array:
        """One channel's log-probabilities, [batch, lanes, choices], given the earlier channels of `values`."""


class SequenceDecoder:
    """The part of a Decoder that is the same for any plain sequence: one token a pass, and one value a token.

    A subclass's `context` gives the log-probabilities.
    """

    token_channels = 1

    def __init__(self, length: int) -> None:
        self.passes = np.arange(length)[:, None]

    def channel_log_probs(self, context: Array, values: Array, channel: int) -> Array:
        return context


def decode(
    model: Decoder, batch: int, choose: Rule[State], state: State, finished: Callable[[State], Array] | None = None
) -> tuple[State, Tokens]:
    """The rule's last state and the chosen tokens. Once `finished`, the rest stay 0."""
    carry = state, jnp.zeros((batch, model.passes.max() + 1, model.token_channels), jnp.int32), model.empty_cache(batch)
    done: Any = None if finished is None else lambda carry: finished(carry[0])
    return for_each_pass(partial(one_pass, model, choose), jnp.asarray(model.passes), carry, done)[:2]


def one_pass(model: Decoder, choose: Rule, positions: Array, carry: tuple[Any, Array, Any]) -> tuple[Any, Array, Any]:
    state, tokens, cache = carry
    context, cache = model.context(tokens, positions, cache)
    values = jnp.zeros((len(tokens), len(positions), model.token_channels), jnp.int32)
    for channel in range(model.token_channels):
        state, chosen = choose(state, model.channel_log_probs(context, values, channel), positions, channel)
        values = values.at[..., channel].set(chosen)
    return state, write(tokens, values, positions), cache


class Sampling(NamedTuple):
    """These are traced as arguments of a compiled function, so new numbers compile nothing new."""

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


def sample_values(log_probs: Float[Array, "*batch choices"], uniform: ArrayLike, sampling: Sampling) -> Array:
    """Choose along the last axis by inverting the cumulative distribution: one uniform number for a value.

    The temperature acts first, then top-k, then top-p on what is left.
    """
    temperature, top_k, top_p = sampling
    weights = jnp.exp((log_probs - log_probs.max(-1, keepdims=True)) / jnp.maximum(temperature, 1e-30))
    if top_k is not None:
        weights = heaviest(weights, jnp.ones_like, jnp.minimum(top_k, weights.shape[-1]))
    if top_p is not None:
        weights = heaviest(weights, lambda weights: weights, jnp.maximum(top_p, 1e-30) * weights.sum(-1, keepdims=True))
    cumulative = running_sum(weights)
    # Sums are rounded, so they may creep up over weights of zero; those must never be chosen.
    cumulative = jnp.where(weights > 0, cumulative, 0)
    reached = cumulative >= jnp.expand_dims(1 - uniform, -1) * cumulative.max(-1, keepdims=True)
    return jnp.where(temperature == 0, log_probs, reached).argmax(-1)


def running_sum(x: Float[Array, "*batch choices"]) -> Float[Array, "*batch choices"]:
    """The cumulative sum. A CPU is far faster with two triangular products: within groups of 16, and over them."""
    if devices.platform() != "cpu":
        return x.cumsum(-1)
    groups = -(-x.shape[-1] // 16)
    padded = jnp.pad(x.reshape(-1, x.shape[-1]), ((0, 0), (0, -x.shape[-1] % 16)))
    within = (padded.reshape(-1, 16) @ np.tri(16, dtype=np.float32).T).reshape(-1, groups, 16)
    totals = within[..., -1]
    if groups > 64:  # a large alphabet has groups of groups
        before = jnp.pad(running_sum(totals)[..., :-1], ((0, 0), (1, 0)))
    else:
        before = totals @ np.tri(groups, k=-1, dtype=np.float32).T
    return (within + before[..., None]).reshape(*x.shape[:-1], -1)[..., : x.shape[-1]]


def heaviest(weights: Array, cost: Callable[[Array], Array], budget: Array) -> Array:
    """Keep the fewest of the heaviest weights whose costs reach the budget. Ties go to the lower value."""

    def narrow(number: Array, lightest: Array) -> Array:
        # Floats from 0 to 1 sort as their lowest 30 bits do, so each round settles one bit of the threshold.
        trial = (lightest.view(jnp.int32) | (1 << (29 - number))).view(jnp.float32)
        reached = jnp.where(weights >= trial, cost(weights), 0).sum(-1, keepdims=True) >= budget
        return jnp.where(reached, trial, lightest)

    if devices.platform() == "cpu":  # where bisection is faster than sorting
        lightest = jax.lax.fori_loop(0, 30, narrow, jnp.zeros_like(weights[..., :1]))
    else:
        ranked = -jnp.sort(-weights)
        lightest = jnp.where(cost(ranked).cumsum(-1) >= budget, ranked, 0).max(-1, keepdims=True)
    above, tied = weights > lightest, weights == lightest
    spent = jnp.where(above, cost(weights), 0).sum(-1, keepdims=True) + cost(lightest) * (running_sum(1.0 * tied) - 1)
    return jnp.where(above | (tied & (spent < budget)), weights, 0)


def sample(
    model: Decoder,
    kept: Tokens,
    seed: ArrayLike,
    numbers: Integer[Array, " batch"],
    sampling: Sampling | None,
    warm_up: int | None = None,
) -> Tokens:
    """The tokens of `kept`, with each -1 replaced by a sample.

    A sample's noise depends only on the seed and on its own number, not on the batch that it is in.
    With no `sampling`, the model gives distributions that have a `quantile` method, in place of log-probabilities.
    If only the last `warm_up` passes reach a pass through the cache, those that reach no sample are skipped.
    """
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(seed), numbers)
    noise = jax.vmap(lambda key: jax.random.uniform(key, kept.shape[1:]))(keys)

    def choose(state: None, given: Any, positions: Array, channel: int) -> tuple[None, Array]:
        known, uniform = kept[:, positions, channel], noise[:, positions, channel]
        drawn = given.quantile(1 - uniform) if sampling is None else sample_values(given, uniform, sampling)
        return state, jnp.where(known < 0, drawn, known)

    if warm_up is None:
        return decode(model, len(kept), choose, None)[1]
    passes = jnp.asarray(model.passes)
    drawing = ((kept < 0).any((0, 2))[passes] & (passes >= 0)).any(1)
    needed = jax.lax.reduce_window(drawing, False, jnp.logical_or, (warm_up + 1,), (1,), [(0, warm_up)])
    passes, carry = (
        passes[jnp.flatnonzero(needed, size=len(passes))],
        (None, kept.clip(0), model.empty_cache(len(kept))),
    )
    return jax.lax.fori_loop(0, needed.sum(), lambda n, carry: one_pass(model, choose, passes[n], carry), carry)[1]
