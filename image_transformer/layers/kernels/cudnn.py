"""Attention on an NVIDIA GPU."""

from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

from image_transformer import devices
from image_transformer.errors import require
from image_transformer.layers.kernels.blocked import cut, in_tiles, join
from image_transformer.layers.kernels.dense import attend
from image_transformer.layers.patterns import Blocks1D, Pattern, Window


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
