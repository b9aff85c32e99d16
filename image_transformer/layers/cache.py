"""What decoding remembers of earlier tokens: rings, [batch, size, features], that hold token p in slot p % size."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from image_transformer.layers.kernels.blocked import RUN, keys_seen
from image_transformer.layers.patterns import Pattern


class AttentionCache(NamedTuple):
    """Each is [batch * key_value_heads, size, depth]. In any other shape, XLA copies it whole at every step."""

    rings: tuple[Array, Array]  # keys and values
    # Where a pattern sees only a scattered part of its ring, as in 2D: a copy of the part that this tile sees.
    nearby: tuple[Array, Array] | None


class LayerCache(NamedTuple):
    """Each part is None in a pass over a whole sequence."""

    attention: AttentionCache | None = None
    inputs: Array | None = None  # [batch, size, width], of the feed-forward, for the token shift
    macaron_inputs: Array | None = None

    @property
    def nearby(self) -> tuple[Array, Array] | None:
        return self.attention.nearby if self.attention else None


def write(ring: Array, items: Array, positions: Array) -> Array:
    """Position -1 gets a slot of its own past the end, where nothing is written."""
    size = ring.shape[1]
    if len(positions) == 1:  # a single lane is never unused
        return jax.lax.dynamic_update_slice_in_dim(ring, items, positions[0] % size, 1)
    slots = jnp.where(positions < 0, size + jnp.arange(len(positions)), positions % size)
    return ring.at[:, slots].set(items, mode="drop", unique_indices=True)


def read(ring: Array, positions: Array) -> Array:
    """A whole sequence is a ring too. Position -1 reads as zeros."""
    return jnp.where(positions[:, None] < 0, 0, ring.at[:, positions % ring.shape[1]].get(mode="promise_in_bounds"))


def empty_attention_cache(
    rows: int, depths: tuple[int, int], dtype: jnp.dtype, pattern: Pattern, length: int, lanes: int
) -> AttentionCache:
    """Rings as long as the longest look-back plus the widest step."""

    def empty(size: int) -> tuple[Array, Array]:
        return jnp.zeros((rows, size, depths[0]), dtype), jnp.zeros((rows, size, depths[1]), dtype)

    size = min(pattern.lookback + lanes, length)
    seen = keys_seen(pattern, length)[1].shape[-1] if lanes == 1 and size < length else size
    return AttentionCache(empty(size), empty(seen) if seen < size else None)


def remember(
    cache: AttentionCache, keys: Array, values: Array, positions: Array, pattern: Pattern, length: int
) -> tuple[AttentionCache, tuple[Array, Array], Array, Array]:
    """Add one step's. Gives the new cache, the keys and values to attend to, their positions and mask."""
    keys, values = (x.swapaxes(1, 2).reshape(-1, x.shape[1], x.shape[3]) for x in (keys, values))
    rings = write(cache.rings[0], keys, positions), write(cache.rings[1], values, positions)
    if cache.nearby is None:
        newest, size = positions.max(), rings[0].shape[1]
        held = newest - (newest - jnp.arange(size)) % size  # each slot's position; negative while it is empty
        return AttentionCache(rings, None), rings, held, pattern.visible(positions[:, None], held) & (held >= 0)

    held, visible = seen_from(positions[0], pattern, length)
    slot = (held == positions[0]).argmax(keepdims=True)
    nearby = write(cache.nearby[0], keys, slot), write(cache.nearby[1], values, slot)
    return AttentionCache(rings, nearby), nearby, held, visible[None]


def enter_tile(cache: AttentionCache, position: Array, pattern: Pattern, length: int) -> AttentionCache:
    """Copy out what the tile that starts at this position sees."""
    if cache.nearby is None:
        return cache
    (keys, values), held = cache.rings, seen_from(position, pattern, length)[0]
    return cache._replace(nearby=(keys[:, held % keys.shape[1]], values[:, held % values.shape[1]]))


def seen_from(position: Array, pattern: Pattern, length: int) -> tuple[Array, Array]:
    """The positions of the keys that this token's tile sees, and which of them the token itself does."""
    runs, visible = keys_seen(pattern, length)
    seen = (runs[..., None] * RUN + np.arange(RUN)).reshape(len(runs), -1)
    tile, place = jnp.divmod(position, visible.shape[1])
    return jnp.asarray(seen)[tile], jnp.asarray(visible)[tile, place]
