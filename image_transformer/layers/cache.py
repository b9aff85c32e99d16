"""What decoding remembers of earlier tokens: rings, [batch, size, features], that hold token p in slot p % size."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


class LayerCache(NamedTuple):
    keys: Array  # [batch * key_value_heads, size, depth]: in any other shape, XLA copies it whole at every step
    values: Array
    inputs: Array  # [batch, size, width], of the feed-forward, for the token shift


def by_head(x: Array) -> Array:
    """[batch, tokens, heads, depth] as [batch * heads, tokens, depth]."""
    return x.swapaxes(1, 2).reshape(-1, x.shape[1], x.shape[3])


def slots(ring: Array, positions: Array) -> Array:
    """Position -1 gets a slot of its own past the end, where nothing is written and zeros are read."""
    size = ring.shape[1]
    return jnp.where(positions < 0, size + jnp.arange(len(positions)), positions % size)


def write(ring: Array, items: Array, positions: Array) -> Array:
    if len(positions) == 1:  # a single lane is never unused
        return jax.lax.dynamic_update_slice_in_dim(ring, items, positions[0] % ring.shape[1], 1)
    return ring.at[:, slots(ring, positions)].set(items, mode="drop", unique_indices=True)


def read(ring: Array, positions: Array) -> Array:
    """A whole sequence is a ring too. Distinct positions spare its gradient a GPU's atomic additions."""
    return ring.at[:, slots(ring, positions)].get(mode="fill", fill_value=0, unique_indices=True)


def held(ring: Array, positions: Array) -> Array:
    """The position in each slot once `positions` are written; negative in a slot that is still empty."""
    newest, size = positions.max(), ring.shape[1]
    return newest - (newest - jnp.arange(size)) % size
