"""Flash attention on an NVIDIA GPU, by cuDNN."""

from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from image_transformer.layers.kernels.blocked import cut, in_tiles, join
from image_transformer.layers.patterns import Blocks1D, Pattern, Window

LARGEST_HEAD = 128
Implementation = Literal["cudnn", "xla"]  # the second computes the same on any device, for tests


def fused_attention(
    queries: Array, keys: Array, values: Array, pattern: Pattern | None, implementation: Implementation = "cudnn"
) -> Array:
    """cuDNN skips hidden keys only in causal and sliding masks, so those are used wherever they are exact."""
    (batch, length, heads), fused = queries.shape[:3], partial(padded_attention, implementation=implementation)
    if pattern is None:
        return fused(queries, keys, values)
    if isinstance(pattern, Window | Blocks1D) and pattern.lookback >= length - 1:
        return fused(queries, keys, values, causal=True)
    if isinstance(pattern, Window):
        return fused(queries, keys, values, causal=True, window=(pattern.lookback, 0))
    if not isinstance(pattern, Blocks1D):
        # Tiles pose as the batch, and the batch as more heads, so that each tile's mask is held once.
        *tiles, mask = in_tiles(queries, keys, values, pattern)
        swapped = (jnp.moveaxis(x, 0, 2).reshape(*x.shape[1:3], -1, x.shape[-1]) for x in tiles)
        attended = fused(*swapped, mask=mask)
        return join(jnp.moveaxis(attended.reshape(*attended.shape[:2], batch, heads, -1), 2, 0), length)

    def within_pairs(*inputs: Array) -> Array:  # [batch, pairs, 2, block, heads, depth]
        attended = fused(*(x.reshape(-1, 2 * pattern.length, *x.shape[-2:]) for x in inputs), causal=True)
        return attended.reshape(batch, -1, 2, pattern.length, *attended.shape[-2:])

    # The second block of a causal pair sees just what it should. Pairs (0 1) (2 3) give the odd blocks, and
    # pairs (1 2) (3 4) the even ones.
    blocks = [cut(x, pattern.length, multiple=2) for x in (queries, keys, values)]
    aligned, shifted = within_pairs(*blocks), within_pairs(*(x[:, 1:-1] for x in blocks))
    even = jnp.concatenate([aligned[:, :1, 0], shifted[:, :, 1]], 1)
    return join(jnp.stack([even, aligned[:, :, 1]], 2), length)


def safe_length(length: int) -> int:
    """JAX gives cuDNN's gradient only for even lengths.

    On Hopper that gradient can be NaN at 64 keys more than a multiple of 128 (NVIDIA/cudnn-frontend, pull 628).
    """
    even = length + length % 2
    return even + 64 * (even % 128 == 64)


def padded_attention(
    queries: Array,
    keys: Array,
    values: Array,
    implementation: Implementation,
    causal: bool = False,
    window: tuple[int, int] | None = None,
    mask: np.ndarray | None = None,  # [batch, queries, keys], for an even number of queries
) -> Array:
    """One call of cuDNN, with zeros added up to shapes that it takes: safe lengths, and one depth in eights."""
    (length, count), depth = (queries.shape[1], keys.shape[1]), queries.shape[-1]
    columns = safe_length(count)
    rows = columns if causal else length + length % 2
    unmasked_padding = mask is None and not causal and columns > count

    def padded(x: Array, tokens: int) -> Array:
        return jnp.pad(x, ((0, 0), (0, tokens - x.shape[1]), (0, 0), (0, depth + -depth % 8 - x.shape[-1])))

    attended = jax.nn.dot_product_attention(
        padded(queries, rows),
        padded(keys, columns),
        padded(values, columns),
        mask=None if mask is None else np.pad(mask, ((0, 0), (0, 0), (0, columns - count)))[:, None],
        key_value_seq_lengths=jnp.full(len(keys), count, jnp.int32) if unmasked_padding else None,
        scale=depth**-0.5,
        is_causal=causal,
        local_window_size=window,
        implementation=implementation,
    )
    return attended[:, :length, :, : values.shape[-1]]
