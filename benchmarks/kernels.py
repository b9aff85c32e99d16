"""A fast attention kernel beside its slow, obvious twin, forward and backward."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from image_transformer.layers.kernels import heads_first_attention
from image_transformer.layers.patterns import Blocks1D, Pattern, Window
from image_transformer.model.image_model import ModelConfig


class Case(NamedTuple):
    pattern: Pattern | None
    length: int
    heads: tuple[int, int] = (4, 2)  # of queries, and of keys
    dims: tuple[int, int] = (16, 16)  # of keys, and of values
    keys: int | None = None  # how many, in cross-attention
    offset: float = 0  # added to every score, which changes no weight


def blocks_2d(height: int, width: int, block: tuple[int, int], flange: tuple[int, int]) -> tuple[Pattern, int]:
    """The pattern, and the number of tokens."""
    sizes = dict(zip(("block_height", "block_width", "flange_height", "flange_width"), block + flange, strict=True))
    config = ModelConfig(order="blocks", attention="blocks_2d", **sizes)
    return config.part("attention")(config.part("order")((height, width, 1))), height * width


# Scores far below zero are what sets off cuDNN's NaN at 64 keys more than a multiple of 128.
SMALL_CASES = {
    "odd window": Case(Window(20), 75),
    "ragged 1D blocks": Case(Blocks1D(7), 37),
    "ragged 2D blocks": Case(*blocks_2d(7, 11, (3, 3), (1, 4))),
    "head of 12": Case(Window(20), 64, dims=(12, 12), offset=-120),
    "relative terms": Case(Window(20), 64, dims=(32, 16)),
    "cross-attention to 64 keys": Case(None, 33, keys=64, offset=-120),
}
FULL_CASES = {
    "fast window": Case(Window(104), 1024, (4, 1), (64, 64)),
    "fast full": Case(Window(1024), 1024, (4, 1), (64, 64)),
    "quickstart": Case(Window(44), 1024, (1, 1), (32, 32)),
    "paper 1D": Case(Blocks1D(256), 3072, (4, 4), (128, 128)),
    "paper 2D": Case(*blocks_2d(32, 96, (8, 32), (8, 16)), (4, 4), (128, 128)),
    "upscaling 2D": Case(*blocks_2d(32, 96, (8, 16), (8, 32)), (8, 8), (64, 64), offset=-120),
    "encoder": Case(None, 192, (8, 8), (64, 64), offset=-120),
    "cross-attention to 192 keys": Case(None, 3072, (8, 8), (64, 64), keys=192, offset=-120),
    "head of 160": Case(Window(104), 1024, dims=(160, 160)),
}


def plain_attention(queries: Array, keys: Array, values: Array, pattern: Pattern | None) -> Array:
    _, length, heads, head_dim = queries.shape
    keys, values = (jnp.repeat(x, heads // x.shape[2], 2) for x in (keys, values))
    scores = jnp.einsum("bqhd,bkhd->bhqk", queries, keys, precision="highest") / np.sqrt(head_dim)
    mask = pattern.visible(np.arange(length)[:, None], np.arange(length)) if pattern else True
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores, where=mask), values, precision="highest")


def forward_and_backward(kernel: Callable[..., Array], case: Case, dtype: Any = jnp.float32) -> list[np.ndarray]:
    """The result, and the gradients of queries, keys and values, for random numbers that bfloat16 holds exactly."""
    random, count = np.random.default_rng(0), case.keys or case.length
    queries, cotangent = (random.normal(size=(2, case.length, case.heads[0], head_dim)) for head_dim in case.dims)
    keys, values = (random.normal(size=(2, count, case.heads[1], head_dim)) for head_dim in case.dims)
    if case.offset:
        queries[..., 0], keys[..., 0] = case.offset * case.dims[0] ** 0.5 / 4, 4

    @jax.jit
    def both(cotangent: Array, *inputs: Array) -> tuple[Array, ...]:
        output, backward = jax.vjp(partial(kernel, pattern=case.pattern), *inputs)
        return output, *backward(cotangent)

    rounded = (x.astype(jnp.bfloat16).astype(dtype) for x in (cotangent, queries, keys, values))
    return [np.asarray(x, np.float32) for x in both(*rounded)]


def relative_error(kernel: Callable[..., Array], case: Case, dtype: Any) -> float:
    """The worst of the result and the three gradients. It is NaN if any of their numbers is."""
    pairs = zip(forward_and_backward(kernel, case, dtype), forward_and_backward(plain_attention, case), strict=True)
    # The offset's own feature has a gradient of zero that is a sum of huge terms, so it need only be finite.
    first = 1 if case.offset else 0
    errors = [
        np.linalg.norm((fast - dense)[..., first:]) / np.linalg.norm(dense[..., first:]) + 0 * fast.sum()
        for fast, dense in pairs
    ]
    return float(np.max(errors))


# Lanes, key heads, slots and head size, for four query heads.
CACHE_CASES = {"paper cache": (1, 4, 512, 128), "fast cache": (8, 1, 112, 64), "odd cache": (3, 2, 24, 8)}


def cache_error(kernel: Callable[..., Array], case: tuple[int, int, int, int], dtype: Any) -> float:
    """The same for one decoding step. Its mask has gaps, and hides the cache's last slots."""
    (lanes, key_heads, slots, head_dim), random = case, np.random.default_rng(0)
    shapes = (2, lanes, 4, head_dim), *[(2 * key_heads, slots, head_dim)] * 2
    inputs = [jnp.asarray(random.normal(size=shape), jnp.bfloat16) for shape in shapes]
    lane, slot = np.ogrid[:lanes, :slots]
    mask = jnp.asarray((slot % 3 != lane) & (slot <= slots // 2 + lane))
    fast = np.asarray(jax.jit(kernel)(*(x.astype(dtype) for x in inputs), mask), np.float32)
    with jax.default_matmul_precision("highest"):
        queries, keys, values = (x.astype(jnp.float32) for x in inputs)
        dense = heads_first_attention(queries, keys, values, mask)
    return float(np.linalg.norm(fast - dense) / np.linalg.norm(dense))
