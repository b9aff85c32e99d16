"""Relative attention (Shaw et al. 2018): a score is q . (k + a learned vector for the key's offset from the query).

A table is [2 * farthest + 1, head_dim], from the farthest earlier key to the farthest later one, and may have a leading
axis of heads. Longer offsets count as the farthest. No function here builds [queries, keys, head_dim].
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Int

from image_transformer import devices
from image_transformer.layers import kernels
from image_transformer.layers.kernels import Attended, Keys, Queries, Values, attention_and_weights, cut, join
from image_transformer.layers.patterns import Pattern

TILE = 64  # queries at a time, at most


def rows_for(offsets: ArrayLike, table: Array) -> Array:
    farthest = table.shape[-2] // 2
    return jnp.clip(offsets, -farthest, farthest) + farthest


def relative_bias(queries: Queries, table: Array, offsets: Int[Array, "queries keys"]) -> Array:
    """Each query's bias at each of its offsets, [batch, heads, queries, keys]."""
    # The look-up's gradient is a scatter, which must add in float32.
    bias = jnp.matmul(queries.swapaxes(1, 2), table.astype(queries.dtype).mT).astype(jnp.float32)
    return jnp.take_along_axis(bias, rows_for(offsets, table)[None, None], -1).astype(queries.dtype)


def fold_in_bias(
    queries: Queries, keys: Keys, tables: Array, coordinates: Int[Array, "keys axes"], extents: tuple[int, ...]
) -> tuple[Array, Array]:
    """Longer queries and keys whose scores hold the bias. This is for a grid, with a table for each axis.

    A query gains its bias for every place on each axis, and a key a one-hot code of its own place, so no kernel needs
    to know of it. That is cheap where the axes are short.
    """
    biases, codes = [], []
    for table, own, extent in zip(tables, coordinates.T, extents, strict=True):
        biases.append(relative_bias(queries, table, jnp.arange(extent) - own[:, None]).swapaxes(1, 2))
        codes.append(jnp.broadcast_to((own[:, None] == jnp.arange(extent))[:, None], (*keys.shape[:-1], extent)))
    rescale = float(1 + sum(extents) / queries.shape[-1]) ** 0.5  # attention divides by the root of the longer head
    return jnp.concatenate([queries, *biases], -1) * rescale, jnp.concatenate([keys, *codes], -1, keys.dtype)


def skew(by_offset: Array) -> Array:
    """Turn a bias by offset, with 0 last, into one by key, [..., queries, keys]. The queries are the last keys.

    With a column of padding, reading the rows at their old length moves each one place further (Huang et al. 2018).
    What lands on later keys is meaningless, and must be masked.
    """
    *batch, queries, keys = by_offset.shape
    padded = jnp.pad(by_offset, [(0, 0)] * (by_offset.ndim - 1) + [(1, 0)])
    return padded.reshape(*batch, -1)[..., queries:].reshape(*batch, queries, keys)


def skewed_attention(
    queries: Queries, keys: Keys, values: Values, pattern: Pattern, table: Array, value_table: Array | None = None
) -> Attended:
    """Relative attention along a sequence. Each tile of queries sees the stretch of keys that it ends.

    With `value_table`, each value also gains a vector for its offset, as in Shaw et al. and tensor2tensor.
    """
    length, heads, head_dim = queries.shape[1:]
    tile = min(pattern.tile, TILE, length)
    reach = min(pattern.lookback, (length - 1) // tile * tile)
    rows = rows_for(np.arange(1 - reach - tile, 1), table)
    padding, dtype = ((0, 0), (reach, -length % tile), (0, 0), (0, 0)), queries.dtype
    # The gradients of overlapping stretches are added up, which must happen in float32.
    whole = [jnp.pad(x.repeat(heads // x.shape[2], 2), padding).swapaxes(1, 2).astype("f") for x in (keys, values)]

    @jax.checkpoint  # so that scores are not held for the gradient
    def one_tile(part: tuple[Array, Array]) -> Array:
        own, start = part  # [batch, heads, tile, head_dim]
        near_keys, near_values = (jax.lax.dynamic_slice_in_dim(x, start, reach + tile, 2).astype(dtype) for x in whole)
        places = start + jnp.arange(-reach, tile)
        mask = pattern.visible(places[reach:, None], places) & (places >= 0)
        bias = skew(own @ table[..., rows, :].astype(dtype).mT)
        result, weights = attention_and_weights(own, near_keys, near_values, jnp.where(mask, bias.astype("f"), -1e30))
        if value_table is not None:
            result += jax.linear_transpose(skew, bias)(weights)[0] @ value_table[..., rows, :].astype(dtype)
        return result

    tiles = cut(queries * head_dim**-0.5, tile).transpose(1, 0, 3, 2, 4)
    # A CPU is faster in a loop at any size, since it then copies no keys.
    together = devices.platform() != "cpu" and kernels.fit_at_once(tiles.size // head_dim * (reach + tile))
    each = jax.vmap(one_tile) if together else partial(jax.lax.map, one_tile)
    return join(each((tiles, tile * jnp.arange(len(tiles)))).transpose(1, 0, 3, 2, 4), length)
