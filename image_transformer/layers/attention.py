"""Multi-head attention of x, [batch, tokens, width]: a whole sequence, or one step's tokens and a cache."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import Array

from image_transformer.config import TransformerConfig
from image_transformer.layers import cache as ring
from image_transformer.layers.cache import AttentionCache
from image_transformer.layers.kernels.choice import whole_attention
from image_transformer.layers.kernels.dense import attend, attend_heads_first
from image_transformer.layers.kernels.relative import folded_in, looked_up, related_attention, skewed_attention
from image_transformer.layers.layout import Layout, Places
from image_transformer.layers.linear import linear
from image_transformer.layers.norms import rms_norm
from image_transformer.layers.patterns import Pattern
from image_transformer.layers.positions import rotate
from image_transformer.layers.trace import Scoring


class Memory(NamedTuple):
    """What a layer's cross-attention reads of an encoder's output."""

    keys: Array  # [batch, heads, tokens, depth]
    values: Array
    visible: Array | None  # [batch, 1, tokens], false for padding


class Attention(nnx.Module):
    """The four linear maps around the heads."""

    def __init__(self, config: TransformerConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        query_width = config.heads * config.head_size
        key_width = (config.key_value_heads or config.heads) * config.head_size
        self.query = linear(config, config.width, query_width, rngs)
        self.key = linear(config, config.width, key_width, rngs)
        self.value = linear(config, config.width, key_width, rngs)
        self.combine = linear(config, query_width, config.width, rngs, last=True)
        if config.style == "fast":
            self.gain = nnx.Param(jnp.ones(()))

    def queries(self, x: Array) -> Array:
        queries = self.heads(self.query(x))
        return rms_norm(queries) * self.gain[...].astype(x.dtype) if self.config.style == "fast" else queries

    def keys_and_values(self, x: Array) -> tuple[Array, Array]:
        keys = self.heads(self.key(x))
        return rms_norm(keys) if self.config.style == "fast" else keys, self.heads(self.value(x))

    def heads(self, x: Array) -> Array:
        return x.reshape(*x.shape[:2], -1, self.config.head_size)

    def result(self, attended: Array) -> Array:
        return self.combine(attended.reshape(*attended.shape[:2], -1))


class SelfAttention(Attention):
    def __init__(self, config: TransformerConfig, layout: Layout, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        init = nnx.initializers.normal(config.head_size**-0.5)
        if config.relative_distance:
            shape = (len(layout.extents), 2 * config.relative_distance + 1, config.head_size)
            self.relative = nnx.Param(init(rngs.params(), shape))
        if layout.relations:
            self.related = nnx.Param(init(rngs.params(), (2, layout.relations, config.head_size)))

    def __call__(
        self, x: Array, pattern: Pattern | None, places: Places, cache: AttentionCache | None
    ) -> tuple[Array, AttentionCache | None]:
        queries, (keys, values) = self.queries(x), self.keys_and_values(x)
        if places.rotations is not None:
            queries, keys = rotate(queries, places.rotations), rotate(keys, places.rotations)
        tables = self.relative[...] if self.config.relative_distance else None
        table = tables[0] if tables is not None and skews(places.extents, pattern) else None
        if tables is not None and table is None:
            queries, keys = folded_in(queries, keys, tables, places.coordinates, places.extents)
        if places.trace:
            places.trace.attention.append(Scoring(queries, keys, pattern, table))

        if cache and pattern and (positions := places.positions) is not None:
            cache, remembered, held, visible = ring.remember(cache, keys, values, positions, pattern, places.length)
            terms = None if table is None else looked_up(queries, table, held - positions[:, None])
            attended = attend_heads_first(queries, *remembered, visible, terms)
        elif places.relations is not None:
            related = self.related[...].astype(x.dtype)
            attended = related_attention(queries, keys, values, places.visible, places.relations, related)
        elif places.visible is not None:
            attended = attend(queries, keys, values, places.visible)
        elif table is not None and pattern:
            attended = skewed_attention(queries, keys, values, pattern, table)
        else:
            attended = whole_attention(queries, keys, values, pattern)
        return self.result(attended), cache


def skews(extents: tuple[int, ...], pattern: Pattern | None) -> bool:
    """Relative terms are skewed along a sequence that is read in order, and otherwise folded into the keys."""
    return len(extents) == 1 and pattern is not None


class CrossAttention(Attention):
    def memory(self, encoded: Array, visible: Array | None) -> Memory:
        keys, values = self.keys_and_values(encoded)
        return Memory(keys.swapaxes(1, 2), values.swapaxes(1, 2), visible)

    def __call__(self, x: Array, memory: Memory, places: Places) -> Array:
        """Consecutive rows of x may share a row of the memory, as the beams of a search do."""
        keys, values, visible = memory
        queries = self.queries(x.reshape(len(keys), -1, x.shape[-1]))
        if places.trace:
            places.trace.cross_attention.append(Scoring(queries, keys.swapaxes(1, 2)))
        if places.positions is None and visible is None:
            attended = whole_attention(queries, keys.swapaxes(1, 2), values.swapaxes(1, 2), None)
        else:
            attended = attend_heads_first(queries, keys, values, visible)
        return self.result(attended).reshape(x.shape)
