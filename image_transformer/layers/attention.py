"""Attention under a pattern: the plain formula, and the two fast ways to compute it over a whole sequence.

Queries are [batch, tokens, heads, depth]. Keys and values may have fewer heads, each shared by a group.
"""

from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from image_transformer import devices
from image_transformer.errors import UserError, require
from image_transformer.layers.patterns import Blocks1D, Pattern, Window


def attend(queries: Array, keys: Array, values: Array, visible: ArrayLike) -> Array:
    """Weighted averages of the values. `visible` is [..., queries, keys]; leading axes are batch axes."""
    *batch, length, heads, depth = queries.shape
    groups = queries.reshape(*batch, length, keys.shape[-2], -1, depth) * depth**-0.5
    scores = jnp.einsum("...qhgd,...khd->...hgqk", groups, keys, preferred_element_type=jnp.float32)
    # A finite penalty keeps rows of padding, which see nothing, free of NaN.
    weights = jax.nn.softmax(scores + jnp.where(visible, 0, -1e30)[..., None, None, :, :])
    averages = jnp.einsum("...hgqk,...khd->...hgqd", weights.astype(values.dtype), values)
    return jnp.moveaxis(averages, -2, -4).reshape(*batch, length, heads, -1)


def uses_cudnn(dtype: jnp.dtype) -> bool:
    return devices.platform() == "gpu" and dtype == jnp.bfloat16


def self_attention(queries: Array, keys: Array, values: Array, pattern: Pattern) -> Array:
    kernel = fused_attention if uses_cudnn(queries.dtype) else blocked_attention
    return kernel(queries, keys, values, pattern)


def blocked_attention(queries: Array, keys: Array, values: Array, pattern: Pattern) -> Array:
    """Each tile of queries attends to only the tiles of keys that the pattern lets it see."""
    batch, length = queries.shape[:2]
    seen, visible = tiles_seen(pattern, length)
    queries, keys, values = (cut(x, visible.shape[1]) for x in (queries, keys, values))
    keys, values = (x[:, seen].reshape(batch, len(seen), -1, *x.shape[3:]) for x in (keys, values))
    return join(attend(queries, keys, values, visible), length)


def tiles_seen(pattern: Pattern, length: int) -> tuple[np.ndarray, np.ndarray]:
    """The key tiles that each query tile sees, [tiles, seen], and the mask, [tiles, tile, seen * tile]."""
    tile = min(pattern.tile, length)
    tiles = -(-length // tile)
    reach = min(-(-pattern.lookback // tile), tiles - 1)
    nearby = np.arange(tiles)[:, None] + np.arange(-reach, 1)  # [tiles, nearby]
    query = np.arange(tiles * tile).reshape(tiles, 1, tile, 1)
    key = nearby[:, :, None, None] * tile + np.arange(tile)
    visible = pattern.visible(query, key) & (key >= 0) & (key < length)  # [tiles, nearby, tile, tile]

    needed = visible.any((2, 3))
    kept = np.argsort(needed, axis=1, kind="stable")[:, -needed.sum(1).max() :]
    rows = np.arange(tiles)[:, None]
    return np.maximum(nearby[rows, kept], 0), visible[rows, kept].swapaxes(1, 2).reshape(tiles, tile, -1)


def fused_attention(
    queries: Array,
    keys: Array,
    values: Array,
    pattern: Pattern,
    implementation: Literal["cudnn", "xla"] = "cudnn",
) -> Array:
    """Each pattern as calls of cuDNN's causal kernel, which would turn any other mask into a dense bias."""
    length, depth = queries.shape[1], queries.shape[-1]
    require(
        depth % 8 == 0 and depth <= 128,
        f"cuDNN's attention needs a head size that is a multiple of 8, up to 128, not {depth}. "
        'Change it, or set model.precision = "float32" for the slower blocked kernel.',
    )
    causal = partial(jax.nn.dot_product_attention, is_causal=True, implementation=implementation)
    if isinstance(pattern, Window | Blocks1D) and pattern.lookback >= length - 1:
        return causal(queries, keys, values)
    if isinstance(pattern, Window):
        return causal(queries, keys, values, local_window_size=(pattern.lookback, 0))
    if not isinstance(pattern, Blocks1D):
        raise UserError(f'cuDNN has no kernel for {pattern}. Set model.precision = "float32" for the blocked one.')

    def within_pairs(*inputs: Array) -> Array:  # [batch, pairs, 2, block, heads, depth]
        attended = causal(*(x.reshape(-1, 2 * pattern.length, *x.shape[-2:]) for x in inputs))
        return attended.reshape(len(queries), -1, 2, pattern.length, *attended.shape[-2:])

    # The second block of a causal pair sees just what it should. Pairs (0 1) (2 3) give the odd blocks, and
    # pairs (1 2) (3 4) the even ones.
    blocks = [cut(x, pattern.length, multiple=2) for x in (queries, keys, values)]
    aligned, shifted = within_pairs(*blocks), within_pairs(*(x[:, 1:-1] for x in blocks))
    even = jnp.concatenate([aligned[:, :1, 0], shifted[:, :, 1]], 1)
    return join(jnp.stack([even, aligned[:, :, 1]], 2), length)


def cut(x: Array, size: int, multiple: int = 1) -> Array:
    """[batch, tokens, heads, depth] as [batch, blocks, size, heads, depth], padded at the end."""
    padded = jnp.pad(x, ((0, 0), (0, -x.shape[1] % (size * multiple)), (0, 0), (0, 0)))
    return padded.reshape(len(x), -1, size, *x.shape[2:])


def join(blocks: Array, length: int) -> Array:
    return blocks.reshape(len(blocks), -1, *blocks.shape[-2:])[:, :length]
