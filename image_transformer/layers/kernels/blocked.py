"""Local attention on any device: the queries in tiles, each with only the keys that it sees."""

from functools import cache
from itertools import zip_longest

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from image_transformer import devices
from image_transformer.layers.kernels.dense import attend
from image_transformer.layers.patterns import Pattern

RUN = 8  # keys are gathered in runs of this many, which is much faster than one by one
CPU_SCORE_BYTES = 2**22  # what stays in a CPU's cache


def fit_at_once(scores: int) -> bool:
    """Whether to compute this many scores together. An accelerator pays for each launch, so it does if it can."""
    return 4 * scores <= (CPU_SCORE_BYTES if devices.platform() == "cpu" else devices.spare_bytes())


def blocked_attention(queries: Array, keys: Array, values: Array, pattern: Pattern | None) -> Array:
    """Each tile of queries attends to only the keys that the pattern lets it see."""
    if pattern is None:
        return attend(queries, keys, values, None)
    length, heads = queries.shape[1:3]
    if length <= pattern.tile:
        return attend(queries, keys, values, pattern.visible(np.arange(length)[:, None], np.arange(length)))
    queries, keys, values, visible = in_tiles(queries, keys, values, pattern)
    if fit_at_once(visible.size * heads * len(queries)):
        return join(attend(queries, keys, values, visible), length)
    # A tile at a time, with its scores computed again for the gradient, so that only one tile's are held.
    one_tile = jax.checkpoint(lambda tile: attend(*tile))
    tiles = (*(x.swapaxes(0, 1) for x in (queries, keys, values)), visible)
    return join(jax.lax.map(one_tile, tiles).swapaxes(0, 1), length)


def in_tiles(queries: Array, keys: Array, values: Array, pattern: Pattern) -> tuple[Array, Array, Array, np.ndarray]:
    """Each as [batch, tiles, tokens, heads, depth], and the mask, [tiles, queries, keys]."""
    length = queries.shape[1]
    visible = keys_seen(pattern, length)[1]
    # A scatter is slow on an accelerator, and rough in bfloat16. A CPU trains a tenth faster with it.
    gather = gathered if devices.platform() == "cpu" else gathered_both_ways
    return cut(queries, visible.shape[1]), gather(keys, pattern, length), gather(values, pattern, length), visible


def gathered(x: Array, pattern: Pattern, length: int) -> Array:
    """The keys or values that each tile sees. Its gradient is a scatter."""
    seen = keys_seen(pattern, length)[0]
    return cut(x, RUN)[:, seen].reshape(len(x), len(seen), -1, *x.shape[2:])


def gathered_backward(pattern: Pattern, length: int, _: None, gradient: Array) -> tuple[Array]:
    """The same gradient as a gather: each run of keys sums its copies."""
    copies, runs = copies_of_runs(pattern, length), gradient.reshape(len(gradient), -1, RUN, *gradient.shape[-2:])
    return (join(jnp.where(copies[..., None, None, None] < 0, 0, runs[:, copies]).sum(1), length),)


gathered_both_ways = jax.custom_vjp(gathered, nondiff_argnums=(1, 2))
gathered_both_ways.defvjp(lambda x, pattern, length: (gathered(x, pattern, length), None), gathered_backward)


@cache
def copies_of_runs(pattern: Pattern, length: int) -> np.ndarray:
    """Where each run of keys is among those of all tiles, [copies, runs], or -1. Padding is no copy."""
    seen, visible = keys_seen(pattern, length)
    places: list[list[int]] = [[] for _ in range(0, length, RUN)]
    for place in np.flatnonzero(visible.reshape(*visible.shape[:2], -1, RUN).any((1, 3))):
        places[seen.flat[place]].append(place)
    return np.array(list(zip_longest(*places, fillvalue=-1)))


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


def cut(x: Array, size: int, multiple: int = 1) -> Array:
    """[batch, tokens, heads, depth] as [batch, blocks, size, heads, depth], padded at the end."""
    padded = jnp.pad(x, ((0, 0), (0, -x.shape[1] % (size * multiple)), (0, 0), (0, 0)))
    return padded.reshape(len(x), -1, size, *x.shape[2:])


def join(blocks: Array, length: int) -> Array:
    return blocks.reshape(len(blocks), -1, *blocks.shape[-2:])[:, :length]
