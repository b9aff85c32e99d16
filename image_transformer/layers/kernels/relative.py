"""Relative attention (Shaw et al. 2018): a score is q . (k + a learned vector for the key's relation to the query).

The usual relation is their offset. Its table is [2 * farthest + 1, depth], from the farthest earlier key to the
farthest later one, and may have a leading axis of heads. Longer offsets count as the farthest. No function here builds
[queries, keys, depth].
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from image_transformer import devices
from image_transformer.layers.kernels.blocked import cut, fit_at_once, join
from image_transformer.layers.kernels.dense import weigh
from image_transformer.layers.patterns import Pattern

TILE = 64  # queries at a time, at most


def rows_for(offsets: ArrayLike, table: Array) -> Array:
    farthest = table.shape[-2] // 2
    return jnp.clip(offsets, -farthest, farthest) + farthest


def looked_up(queries: Array, table: Array, offsets: Array) -> Array:
    """Each query's term for each of its offsets, [tokens, keys], as [batch, heads, tokens, keys]."""
    # The look-up's gradient is a scatter, which must add in float32.
    terms = jnp.matmul(queries.swapaxes(1, 2), table.astype(queries.dtype).mT).astype(jnp.float32)
    return jnp.take_along_axis(terms, rows_for(offsets, table)[None, None], -1).astype(queries.dtype)


def folded_in(
    queries: Array, keys: Array, tables: Array, coordinates: Array, extents: tuple[int, ...]
) -> tuple[Array, Array]:
    """For a grid, with a table for each axis: longer queries and keys, whose scores hold the terms.

    A query gains its term for every place on each axis, and a key a one-hot code of its own place, so no kernel needs
    to know of them. That is cheap where the axes are short.
    """
    terms, codes = [], []
    for table, own, extent in zip(tables, coordinates.T, extents, strict=True):
        terms.append(looked_up(queries, table, jnp.arange(extent) - own[:, None]).swapaxes(1, 2))
        codes.append(jnp.broadcast_to((own[:, None] == jnp.arange(extent))[:, None], (*keys.shape[:-1], extent)))
    rescale = float(1 + sum(extents) / queries.shape[-1]) ** 0.5  # attention divides by the root of the longer depth
    return jnp.concatenate([queries, *terms], -1) * rescale, jnp.concatenate([keys, *codes], -1, keys.dtype)


def skew(by_offset: Array) -> Array:
    """From terms by offset, with 0 last, to terms by key, [..., queries, keys], where the queries are the last keys.

    With a column of padding, reading the rows at their old length moves each one place further (Huang et al. 2018).
    What lands on later keys is meaningless, and must be masked.
    """
    *batch, queries, keys = by_offset.shape
    padded = jnp.pad(by_offset, [(0, 0)] * (by_offset.ndim - 1) + [(1, 0)])
    return padded.reshape(*batch, -1)[..., queries:].reshape(*batch, queries, keys)


def skewed_attention(
    queries: Array, keys: Array, values: Array, pattern: Pattern, table: Array, value_table: Array | None = None
) -> Array:
    """For a sequence, under a global or a local pattern. Each tile of queries sees the stretch of keys that it ends.

    With `value_table`, each value also gains a vector for its offset.
    """
    length, heads, depth = queries.shape[1:]
    tile = min(pattern.tile, TILE, length)
    reach = min(pattern.lookback, (length - 1) // tile * tile)
    rows = rows_for(np.arange(1 - reach - tile, 1), table)
    padding, dtype = ((0, 0), (reach, -length % tile), (0, 0), (0, 0)), queries.dtype
    # The gradients of overlapping stretches are added up, which must happen in float32.
    whole = [jnp.pad(x.repeat(heads // x.shape[2], 2), padding).swapaxes(1, 2).astype("f") for x in (keys, values)]

    @jax.checkpoint  # so that scores are not held for the gradient
    def one_tile(part: tuple[Array, Array]) -> Array:
        own, start = part  # [batch, heads, tile, depth]
        near_keys, near_values = (jax.lax.dynamic_slice_in_dim(x, start, reach + tile, 2).astype(dtype) for x in whole)
        places = start + jnp.arange(-reach, tile)
        visible = pattern.visible(places[reach:, None], places) & (places >= 0)
        terms = skew(own @ table[..., rows, :].astype(dtype).mT)
        result, (*_, weights, _) = weigh(
            own, near_keys, near_values, jnp.where(visible, terms.astype(jnp.float32), -1e30)
        )
        if value_table is not None:
            result += jax.linear_transpose(skew, terms)(weights)[0] @ value_table[..., rows, :].astype(dtype)
        return result

    tiles = cut(queries * depth**-0.5, tile).transpose(1, 0, 3, 2, 4)
    # A CPU is faster in a loop at any size, since it then copies no keys.
    together = devices.platform() != "cpu" and fit_at_once(tiles.size // depth * (reach + tile))
    each = jax.vmap(one_tile) if together else partial(jax.lax.map, one_tile)
    return join(each((tiles, tile * jnp.arange(len(tiles)))).transpose(1, 0, 3, 2, 4), length)


def related_attention(
    queries: Array, keys: Array, values: Array, visible: Array | None, relations: Array, tables: Array
) -> Array:
    """For a graph, whose `relations`, [batch, queries, keys], are any numbers. This is message passing.

    `tables`, [2, relations, depth], holds what each relation adds to a key, and what it adds to a value.
    """
    keys, values = (x.repeat(queries.shape[2] // x.shape[2], 2).swapaxes(1, 2) for x in (keys, values))
    queries, (key_table, value_table) = queries * queries.shape[-1] ** -0.5, tables
    chosen = jax.nn.one_hot(relations, len(key_table), dtype=queries.dtype)
    terms = jnp.einsum("bqhr,bqkr->bhqk", queries @ key_table.T, chosen).astype(jnp.float32)
    penalty = terms if visible is None else jnp.where(visible[:, None], terms, -1e30)
    result, (*_, weights, _) = weigh(queries.swapaxes(1, 2), keys, values, penalty)
    return result.swapaxes(1, 2) + jnp.einsum("bhqk,bqkr->bqhr", weights, chosen) @ value_table
