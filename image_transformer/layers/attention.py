"""Attention under a pattern: the plain formula, and fast ways to compute it over a whole sequence.

Queries are [batch, tokens, heads, depth]. Keys and values may have fewer heads, each shared by a group.
"""

from functools import cache, partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from image_transformer import devices
from image_transformer.errors import require
from image_transformer.layers.patterns import Blocks1D, Pattern, Window

RUN = 8  # keys are gathered in runs of this many, which is much faster than one by one
SCORE_BYTES = 2**22  # more than this are not computed at once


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


def kernel_name(dtype: jnp.dtype, relative_terms: bool) -> str:
    """The fused kernels are for half precision, and relative terms make keys longer than they allow."""
    fused = {"gpu": "cuDNN", "tpu": "splash"} if dtype == jnp.bfloat16 and not relative_terms else {}
    return fused.get(devices.platform(), "blocked")


def whole_attention(queries: Array, keys: Array, values: Array, pattern: Pattern | None) -> Array:
    """Every query of a sequence at once. With no pattern, each sees all the keys."""
    kernel = kernel_name(queries.dtype, relative_terms=keys.shape != values.shape)
    if kernel == "cuDNN":
        return fused_attention(queries, keys, values, pattern)
    if kernel == "splash" and pattern:
        from image_transformer.layers.splash import splash_attention  # slow to import

        return splash_attention(queries, keys, values, pattern)
    return blocked_attention(queries, keys, values, pattern)


def blocked_attention(queries: Array, keys: Array, values: Array, pattern: Pattern | None) -> Array:
    """Each tile of queries attends to only the keys that the pattern lets it see."""
    if pattern is None:
        return attend(queries, keys, values, None)
    length, heads = queries.shape[1:3]
    if length <= pattern.tile:
        return attend(queries, keys, values, pattern.visible(np.arange(length)[:, None], np.arange(length)))
    queries, keys, values, visible = in_tiles(queries, keys, values, pattern)
    tile_bytes = 4 * visible[0].size * heads * len(queries)
    if tile_bytes * len(visible) <= SCORE_BYTES:
        return join(attend(queries, keys, values, visible), length)
    # A tile at a time, with its scores computed again for the gradient, so that they stay in the processor's cache.
    one_tile = jax.checkpoint(lambda tile: attend(*tile))
    tiles = (*(x.swapaxes(0, 1) for x in (queries, keys, values)), visible)
    return join(jax.lax.map(one_tile, tiles).swapaxes(0, 1), length)


def in_tiles(queries: Array, keys: Array, values: Array, pattern: Pattern) -> tuple[Array, Array, Array, np.ndarray]:
    """Each as [batch, tiles, tokens, heads, depth], and the mask, [tiles, queries, keys]."""
    seen, visible = keys_seen(pattern, queries.shape[1])
    keys, values = (cut(x, RUN)[:, seen].reshape(len(x), len(seen), -1, *x.shape[2:]) for x in (keys, values))
    return cut(queries, visible.shape[1]), keys, values, visible


@cache
def keys_seen(pattern: Pattern, length: int) -> tuple[np.ndarray, np.ndarray]:
    """The runs of keys that each tile of queries sees, [tiles, runs], and its mask, [tiles, tile, runs * RUN]."""
    tile = min(pattern.tile, length)
    tile += tile % 2  # cuDNN's masks must have even sides
    seen, masks = [], []
    for start in range(0, length, tile):
        queries = np.arange(start, start + tile).clip(max=length - 1)
        runs = np.arange(max(start - pattern.lookback, 0) // RUN, queries[-1] // RUN + 1)
        keys = runs[:, None] * RUN + np.arange(RUN)
        visible = pattern.visible(queries[:, None, None], keys.clip(max=length - 1)) & (keys < length)
        needed = visible.any((0, 2))
        seen.append(runs[needed])
        masks.append(visible[:, needed].reshape(tile, -1))
    most = max(map(len, seen))
    return (
        np.stack([np.pad(runs, (0, most - len(runs))) for runs in seen]),
        np.stack([np.pad(mask, ((0, 0), (0, most * RUN - mask.shape[1]))) for mask in masks]),
    )


def fused_attention(
    queries: Array,
    keys: Array,
    values: Array,
    pattern: Pattern | None,
    implementation: Literal["cudnn", "xla"] = "cudnn",
) -> Array:
    """cuDNN skips hidden keys only in causal and sliding masks, so those are used wherever they are exact."""
    length, depth = queries.shape[1], queries.shape[-1]
    require(
        depth % 8 == 0 and depth <= 128,
        f"cuDNN's attention needs a head size that is a multiple of 8, up to 128, not {depth}. "
        'Change it, or set model.precision = "float32" for the slower blocked kernel.',
    )
    require(
        implementation == "xla" or devices.has_bfloat16(),
        'This GPU is older than Ampere, and lacks cuDNN\'s bfloat16 attention. Set model.precision = "float32".',
    )
    fused = partial(jax.nn.dot_product_attention, implementation=implementation)

    # JAX gives cuDNN's gradient only for even lengths.
    def causal(*inputs: Array, **options: Any) -> Array:
        even = (jnp.pad(x, ((0, 0), (0, x.shape[1] % 2), (0, 0), (0, 0))) for x in inputs)
        return fused(*even, is_causal=True, **options)[:, : inputs[0].shape[1]]

    if pattern is None:
        return attend(queries, keys, values, None) if length % 2 or keys.shape[1] % 2 else fused(queries, keys, values)
    if isinstance(pattern, Window | Blocks1D) and pattern.lookback >= length - 1:
        return causal(queries, keys, values)
    if isinstance(pattern, Window):
        return causal(queries, keys, values, local_window_size=(pattern.lookback, 0))
    if not isinstance(pattern, Blocks1D):
        # Tiles pose as more heads, so that one mask serves the whole batch.
        *tiles, visible = in_tiles(queries, keys, values, pattern)
        as_heads = (x.swapaxes(1, 2).reshape(len(x), x.shape[2], -1, depth) for x in tiles)
        attended = fused(*as_heads, mask=jnp.repeat(visible, queries.shape[2], 0)[None])
        return join(attended.reshape(*attended.shape[:2], len(visible), -1, depth).swapaxes(1, 2), length)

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
