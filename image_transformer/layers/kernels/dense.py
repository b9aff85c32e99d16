"""The plain formula: every query against every key, under a mask."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def attend(queries: Array, keys: Array, values: Array, visible: ArrayLike | None) -> Array:
    """Weighted averages of the values. `visible` is [..., queries or 1, keys]; leading axes are batch axes."""
    return attend_heads_first(queries, keys.swapaxes(-2, -3), values.swapaxes(-2, -3), visible)


def attend_heads_first(
    queries: Array, keys: Array, values: Array, visible: ArrayLike | None, terms: Array | None = None
) -> Array:
    """The same for keys and values that are [..., heads, tokens, depth], or [batch * heads, tokens, depth].

    `terms`, [batch, heads, queries, keys], are added to the products. They are for decoding, and get no gradient.
    """
    *batch, length, heads, depth = queries.shape
    # The queries of the heads that share a key head go through one product.
    stacked = queries.swapaxes(-2, -3).reshape(*keys.shape[:-2], -1, depth) * depth**-0.5
    penalty = None
    if visible is not None:  # it is finite, so that rows of padding, which see nothing, hold no NaN
        penalty = jnp.where(visible, 0, -1e30)[..., None, :, :]
        if penalty.shape[-2] == length:
            penalty = jnp.tile(penalty, (stacked.shape[-2] // length, 1))
    if terms is not None:
        penalty = terms.reshape(*stacked.shape[:-1], -1) * depth**-0.5 + (0 if penalty is None else penalty)
    return averages(stacked, keys, values, penalty).reshape(*batch, heads, length, -1).swapaxes(-2, -3)


def weigh(queries: Array, keys: Array, values: Array, penalty: Array | None) -> tuple[Array, tuple[Array, ...]]:
    scores = jnp.einsum("...qd,...kd->...qk", queries, keys, preferred_element_type=jnp.float32)
    weights = jax.nn.softmax(scores if penalty is None else scores + penalty).astype(values.dtype)
    result = weights @ values
    return result, (queries, keys, values, weights, result)


def weigh_backward(saved: tuple[Array, ...], d_result: Array) -> tuple[Array | None, ...]:
    """By hand, since autodiff transposes and sums the large [queries, keys] arrays where the small ones will do."""
    queries, keys, values, weights, result = saved
    d_weights = jnp.einsum("...qd,...kd->...qk", d_result, values)
    d_scores = weights * (d_weights - (d_result * result).sum(-1, keepdims=True))
    return d_scores @ keys, (queries.mT @ d_scores).mT, (d_result.mT @ weights).mT, None


@jax.custom_vjp
def averages(queries: Array, keys: Array, values: Array, penalty: Array | None) -> Array:
    return weigh(queries, keys, values, penalty)[0]


averages.defvjp(weigh, weigh_backward)
