"""Dropout with masks from an integer hash, which costs far less than JAX's random generator.

A `key` holds one key for each example, so that no mask depends on how the batch is divided.
"""

import jax
import jax.numpy as jnp
from jax import Array


def dropout(x: Array, rate: float, key: Array | None) -> Array:
    """Without a key, as in scoring and decoding, nothing is dropped."""
    if key is None or rate == 0:
        return x

    def drop(x: Array, key: Array) -> Array:
        start, salt = jax.random.key_data(key)
        bits = jax.lax.iota(jnp.uint32, x.size).reshape(x.shape) * jnp.uint32(0x9E3779B1) + start
        # The salt keeps two keys' masks from being shifted copies of each other.
        bits = (bits ^ (bits >> 16) ^ salt) * jnp.uint32(0x7FEB352D)
        bits = (bits ^ (bits >> 15)) * jnp.uint32(0x846CA68B)
        return jnp.where(bits >= jnp.uint32(int(rate * 2**32)), x / (1 - rate), 0)

    return jax.vmap(drop)(x, key)


def split(key: Array | None, count: int) -> list[Array | None]:
    return [None] * count if key is None else list(jax.vmap(lambda k: jax.random.split(k, count), out_axes=1)(key))
