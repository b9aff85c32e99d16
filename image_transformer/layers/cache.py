"""What decoding remembers of earlier tokens: rings, [batch, size, ...], that hold token p in slot p % size."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class LayerCache(NamedTuple):
    keys: Array  # [batch, size, key_value_heads, depth]
    values: Array
    inputs: Array  # [batch, size, width], of the feed-forward, for the token shift


def write(ring: Array, items: Array, positions: Array) -> Array:
    """Store one step's items. Its unused lanes, at position -1, write nothing."""
    size = ring.shape[1]
    return ring.at[:, jnp.where(positions < 0, size, positions % size)].set(items, mode="drop")


def held(ring: Array, positions: Array) -> Array:
    """The position in each slot once `positions` are written; negative in a slot that is still empty."""
    newest, size = positions.max(), ring.shape[1]
    return newest - (newest - jnp.arange(size)) % size
