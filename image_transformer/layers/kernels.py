"""Ways to compute attention: dense, blocked for local patterns on any device, and fused by cuDNN.

Keys and values may have fewer heads than queries, each shared by a group of query heads (GQA).
"""

from functools import lru_cache, partial
from itertools import zip_longest
from operator import itemgetter
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, Int

from image_transformer import devices
from image_transformer.layers.functional import over_tokens, row_products
from image_transformer.layers.patterns import Blocks1D, Pattern, Window, checked_mask

Queries = Float[Array, "*batch queries heads head_dim"]
Keys = Float[Array, "*batch keys kv_heads head_dim"]
Values = Float[Array, "*batch keys kv_heads value_dim"]
Attended = Float[Array, "*batch queries heads value_dim"]

CHUNK = 8  # keys are gathered in chunks of this many, which is much faster than one by one
CPU_SCORE_BYTES = 2**22  # what stays in a CPU's cache
LARGEST_CUDNN_HEAD, LARGEST_CUDNN_BATCH = 128, 2**16 - 1
SMALL = "for each query"  # the name of what is held for the gradient even where the scores are not
Implementation = Literal["cudnn", "xla"]  # the second computes the same on any device, for tests


def dense_attention(queries: Queries, keys: Keys, values: Values, mask: ArrayLike | None) -> Attended:
    """The plain formula: every query against every key, under a mask of [..., queries or 1, keys]."""
    return heads_first_attention(queries, keys.swapaxes(-2, -3), values.swapaxes(-2, -3), mask)


def heads_first_attention(
    queries: Queries, keys: Array, values: Array, mask: ArrayLike | None, bias: Array | None = None
) -> Attended:
    """The same for keys and values of [..., kv_heads, keys, dim], or the KV cache's [batch * kv_heads, keys, dim].

    `bias`, [batch, heads, queries, keys], is added to the products before they are scaled.
    """
    *batch, length, heads, head_dim = queries.shape
    # The queries of the heads that share a key head go through one product.
    stacked = queries.swapaxes(-2, -3).reshape(*keys.shape[:-2], -1, head_dim) * head_dim**-0.5
    added = jnp.zeros(()) if bias is None else bias.reshape(*stacked.shape[:-1], -1) * head_dim**-0.5
    if mask is not None:  # its bias is finite, so that rows of padding, which see nothing, hold no NaN
        hidden = jnp.where(mask, 0, -1e30)[..., None, :, :]
        added += jnp.tile(hidden, (stacked.shape[-2] // length, 1)) if hidden.shape[-2] == length else hidden
    added = jnp.broadcast_to(added.astype(jnp.float32), (*stacked.shape[:-1], keys.shape[-2]))
    return attend(stacked, keys, values, added).reshape(*batch, heads, length, -1).swapaxes(-2, -3)


def products(first: Array, second: Array) -> Array:
    """Each row of the first times each row of the second, in float32."""
    return jnp.einsum("...id,...jd->...ij", first, second, preferred_element_type=jnp.float32)


def attention_and_weights(queries: Array, keys: Array, values: Array, bias: Array) -> tuple[Array, Array]:
    """softmax(queries keys^T + bias) values, and that softmax. The tokens are on the last axis but one."""
    weights = jax.nn.softmax(products(queries, keys) + bias).astype(values.dtype)
    return weights @ values, weights


@jax.custom_vjp
def attend(queries: Array, keys: Array, values: Array, bias: Array) -> Array:
    return attention_and_weights(queries, keys, values, bias)[0]


def attend_forward(queries: Array, keys: Array, values: Array, bias: Array) -> tuple[Array, tuple[Array, ...]]:
    """The weights are not normalised. Dividing the small result saves a pass over them."""
    scores = products(queries, keys) + bias
    weights = jnp.exp(scores - checkpoint_name(scores.max(-1, keepdims=True), SMALL))
    total, weights = checkpoint_name(weights.sum(-1, keepdims=True), SMALL), weights.astype(values.dtype)
    result = checkpoint_name((weights @ values / total).astype(values.dtype), SMALL)
    return result, (queries, keys, values, weights, total, result)


def attend_backward(saved: tuple[Array, ...], d_result: Array) -> tuple[Array, ...]:
    """This is written out, since autodiff transposes and sums [queries, keys] arrays where small ones will do."""
    queries, keys, values, weights, total, result = saved
    d_sum = (d_result / total).astype(values.dtype)
    d_scores = weights * (products(d_sum, values) - row_products(d_sum, result))
    rounded = d_scores.astype(keys.dtype)
    return rounded @ keys, over_tokens(rounded, queries), over_tokens(weights, d_sum), d_scores


attend.defvjp(attend_forward, attend_backward)


def fit_at_once(scores: int) -> bool:
    """Whether to compute this many scores together. An accelerator pays for each launch, so it does if it can."""
    return 4 * scores <= (CPU_SCORE_BYTES if devices.platform() == "cpu" else devices.spare_bytes())


def blocked_attention(queries: Queries, keys: Keys, values: Values, pattern: Pattern | None) -> Attended:
    """Each tile of queries attends to only the keys that the pattern lets it see."""
    if pattern is None:
        return dense_attention(queries, keys, values, None)
    length, heads = queries.shape[1:3]
    if length <= pattern.tile:
        return dense_attention(queries, keys, values, pattern.visible(np.arange(length)[:, None], np.arange(length)))
    queries, keys, values, mask = in_tiles(queries, keys, values, pattern)
    if fit_at_once(mask.size * heads * len(queries)):
        return join(dense_attention(queries, keys, values, mask), length)
    # A tile at a time, with its scores computed again for the gradient, as in flash attention.
    policy = jax.checkpoint_policies.save_only_these_names(SMALL)
    one_tile = jax.checkpoint(lambda tile: dense_attention(*tile), policy=policy, prevent_cse=False)
    tiles = (*(x.swapaxes(0, 1) for x in (queries, keys, values)), mask)
    return join(jax.lax.map(one_tile, tiles).swapaxes(0, 1), length)


def in_tiles(queries: Array, keys: Array, values: Array, pattern: Pattern) -> tuple[Array, Array, Array, np.ndarray]:
    """Each as [batch, tiles, tokens, heads, head_dim], and the mask, [tiles, queries, keys]."""
    length = queries.shape[1]
    mask = tiling(pattern, length).mask
    # A scatter is slow on an accelerator, and rough in bfloat16. A CPU trains a tenth faster with it.
    gather = gathered if devices.platform() == "cpu" else gathered_both_ways
    return cut(queries, mask.shape[1]), gather(keys, pattern, length), gather(values, pattern, length), mask


def gathered(x: Array, pattern: Pattern, length: int) -> Array:
    """The keys or values that each tile sees. Its gradient is a scatter."""
    seen = tiling(pattern, length).chunks
    return cut(x, CHUNK)[:, seen].reshape(len(x), len(seen), -1, *x.shape[2:])


def gathered_backward(pattern: Pattern, length: int, _: None, gradient: Array) -> tuple[Array]:
    """The same gradient as a gather: each chunk of keys sums its copies."""
    copies, chunks = copies_of_chunks(pattern, length), gradient.reshape(len(gradient), -1, CHUNK, *gradient.shape[-2:])
    return (join(jnp.where(copies[..., None, None, None] < 0, 0, chunks[:, copies]).sum(1), length),)


gathered_both_ways = jax.custom_vjp(gathered, nondiff_argnums=(1, 2))
gathered_both_ways.defvjp(lambda x, pattern, length: (gathered(x, pattern, length), None), gathered_backward)


@lru_cache
def copies_of_chunks(pattern: Pattern, length: int) -> np.ndarray:
    """Where each chunk of keys is among those of all tiles, [copies, chunks], or -1. Padding is no copy."""
    seen, mask = tiling(pattern, length)
    places: list[list[int]] = [[] for _ in range(0, length, CHUNK)]
    for place in np.flatnonzero(mask.reshape(*mask.shape[:2], -1, CHUNK).any((1, 3))):
        places[seen.flat[place]].append(place)
    return np.array(list(zip_longest(*places, fillvalue=-1)))


class Tiling(NamedTuple):
    chunks: Int[np.ndarray, "tiles chunks"]  # of keys, that each tile of queries sees
    mask: Bool[np.ndarray, "tiles queries keys"]


@lru_cache
def tiling(pattern: Pattern, length: int) -> Tiling:
    tile = min(pattern.tile, length)
    tile += tile % 2  # cuDNN's masks must have even sides
    seen, masks = [], []
    for start in range(0, length, tile):
        queries = np.arange(start, start + tile).clip(max=length - 1)
        chunks = np.arange(max(start - pattern.lookback, 0) // CHUNK, queries[-1] // CHUNK + 1)
        keys = chunks[:, None] * CHUNK + np.arange(CHUNK)
        mask = checked_mask(pattern, queries[:, None, None], keys.clip(max=length - 1)) & (keys < length)
        needed = mask.any((0, 2))
        seen.append(chunks[needed])
        masks.append(mask[:, needed].reshape(tile, -1))
    most = max(map(len, seen))
    return Tiling(
        np.stack([np.pad(chunks, (0, most - len(chunks))) for chunks in seen]),
        np.stack([np.pad(mask, ((0, 0), (0, most * CHUNK - mask.shape[1]))) for mask in masks]),
    )


def cut(x: Array, size: int) -> Array:
    """Cut [batch, tokens, heads, head_dim] into [batch, blocks, size, heads, head_dim], padded at the end."""
    padded = jnp.pad(x, ((0, 0), (0, -x.shape[1] % size), (0, 0), (0, 0)))
    return padded.reshape(len(x), -1, size, *x.shape[2:])


def join(blocks: Array, length: int) -> Array:
    return blocks.reshape(len(blocks), -1, *blocks.shape[-2:])[:, :length]


def cudnn_attention(
    queries: Queries, keys: Keys, values: Values, pattern: Pattern | None, implementation: Implementation = "cudnn"
) -> Attended:
    """Flash attention. cuDNN skips hidden keys only in causal and sliding masks, so those are used where exact."""
    (batch, length), fused = queries.shape[:2], partial(padded_attention, implementation=implementation)
    if pattern is None:
        return fused(queries, keys, values)
    rule = type(pattern).visible  # a subclass with a mask of its own must not take its parent's short cut
    if rule in (Window.visible, Blocks1D.visible) and pattern.visible(length - 1, 0):
        return fused(queries, keys, values, causal=True)
    if isinstance(pattern, Window) and rule is Window.visible:
        return fused(queries, keys, values, causal=True, window=(pattern.size - 1, 0))
    *tiles, mask = in_tiles(queries, keys, values, pattern)
    attended = fused(*(x.reshape(-1, *x.shape[2:]) for x in tiles), mask=jnp.tile(mask, (batch, 1, 1)))
    return join(attended.reshape(batch, -1, *attended.shape[1:]), length)


def cudnn_cached_attention(
    queries: Queries,
    keys: Array,
    values: Array,
    mask: Bool[Array, "queries keys"],
    implementation: Implementation = "cudnn",
) -> Attended:
    """One decoding step's queries attend to the KV cache. No slot after the last visible one is read."""
    batch, length, heads, head_dim = queries.shape
    group = batch * heads // len(keys)
    # The queries of the heads that share a key head pose as one head's.
    stacked = queries.reshape(batch, length, -1, group, head_dim).swapaxes(1, 2).reshape(len(keys), -1, 1, head_dim)
    used = jnp.full(len(keys), jnp.where(mask, jnp.arange(mask.shape[1]), 0).max() + 1)
    attended = jax.nn.dot_product_attention(
        stacked,
        keys[:, :, None],
        values[:, :, None],
        mask=mask.repeat(group, 0),
        key_value_seq_lengths=used,
        implementation=implementation,
    )
    return attended.reshape(batch, -1, length, group, head_dim).swapaxes(1, 2).reshape(queries.shape)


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
    mask: Array | None = None,  # [batch, queries, keys], for an even number of queries
) -> Array:
    """One call of cuDNN, with zeros added up to shapes that it takes: safe lengths, and one head_dim in eights."""
    if len(queries) > LARGEST_CUDNN_BATCH:
        inputs = {"queries": queries, "keys": keys, "values": values, "mask": mask}
        halves = (jax.tree.map(itemgetter(half), inputs) for half in np.s_[: len(keys) // 2, len(keys) // 2 :])
        rest = partial(padded_attention, implementation=implementation, causal=causal, window=window)
        return jnp.concatenate([rest(**half) for half in halves])
    (length, count), head_dim = (queries.shape[1], keys.shape[1]), queries.shape[-1]
    columns = safe_length(count)
    rows = columns if causal else length + length % 2
    unmasked_padding = mask is None and not causal and columns > count

    def padded(x: Array, tokens: int) -> Array:
        return jnp.pad(x, ((0, 0), (0, tokens - x.shape[1]), (0, 0), (0, head_dim + -head_dim % 8 - x.shape[-1])))

    attended = jax.nn.dot_product_attention(
        padded(queries, rows),
        padded(keys, columns),
        padded(values, columns),
        mask=None if mask is None else jnp.pad(mask, ((0, 0), (0, 0), (0, columns - count)))[:, None],
        key_value_seq_lengths=jnp.full(len(keys), count, jnp.int32) if unmasked_padding else None,
        scale=head_dim**-0.5,
        is_causal=causal,
        local_window_size=window,
        implementation=implementation,
    )
    return attended[:, :length, :, : values.shape[-1]]
