"""Attention on a TPU: JAX's splash kernel, which skips every block of keys that a pattern hides."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from image_transformer.layers.kernels import Attended, Keys, Queries, Values
from image_transformer.layers.patterns import Pattern


def block_size(pattern: Pattern, length: int) -> int:
    """The default of 128 tokens starves the matrix units, while a block far past the look-back is mostly masked."""
    return 128 if length <= 128 else 256 if min(pattern.lookback + 1, length) <= 256 else 512


@dataclass(frozen=True)
class PatternMask(splash.Mask):
    """The mask is made a block at a time. Padding sees itself, as the kernel needs every row to see a key."""

    pattern: Pattern
    length: int

    @property
    def shape(self) -> tuple[int, int]:
        return (self.length + -self.length % block_size(self.pattern, self.length),) * 2

    def __getitem__(self, block: tuple[slice, slice]) -> np.ndarray:
        tokens, last = np.arange(self.shape[0]), self.length - 1
        query, key = tokens[block[0], None], tokens[block[1]]
        real = (query <= last) & (key <= last)
        return np.where(real, self.pattern.visible(query.clip(max=last), key.clip(max=last)), query == key)


def splash_attention(
    queries: Queries, keys: Keys, values: Values, pattern: Pattern, interpret: bool = False
) -> Attended:
    """The kernel runs on a TPU, or with `interpret` slowly on any device."""
    length, heads, head_dim = queries.shape[1:]
    masks = splash.MultiHeadMask([PatternMask(pattern, length)] * heads)
    block = block_size(pattern, length)
    sizes = splash.BlockSizes(block, block, block_q_dkv=block, block_kv_dkv=block, block_q_dq=block, block_kv_dq=block)
    kernel = splash.make_splash_mha_single_device(masks, block_sizes=sizes, interpret=interpret)
    padding = (0, 0), (0, -length % block), (0, 0), (0, 0)
    heads_first = (jnp.pad(x, padding).swapaxes(1, 2) for x in (queries * head_dim**-0.5, keys, values))
    return jax.vmap(kernel)(*heads_first).swapaxes(1, 2)[:, :length]
