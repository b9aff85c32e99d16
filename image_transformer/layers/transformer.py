"""The layer stack. The same layers take a whole sequence, or with a cache the few tokens of one step."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from image_transformer import devices
from image_transformer.config import TransformerConfig
from image_transformer.layers.attention import CrossAttention, Memory, SelfAttention, skews
from image_transformer.layers.cache import LayerCache, empty_attention_cache, enter_tile
from image_transformer.layers.dropout import dropout, split
from image_transformer.layers.feed_forward import FeedForward
from image_transformer.layers.kernels.blocked import keys_seen
from image_transformer.layers.kernels.choice import kernel_name
from image_transformer.layers.layout import Layout, Places, rows
from image_transformer.layers.norms import Norm
from image_transformer.layers.patterns import Pattern
from image_transformer.layers.positions import rotations
from image_transformer.layers.trace import Trace


class Layer(nnx.Module):
    def __init__(self, config: TransformerConfig, layout: Layout, cross: bool, rngs: nnx.Rngs) -> None:
        self.config = config
        shifts = layout.neighbours.shape[1]
        if config.macaron:
            self.macaron, self.macaron_norm = FeedForward(config, shifts, rngs), Norm(config)
        self.attention, self.attention_norm = SelfAttention(config, layout, rngs), Norm(config)
        if cross:
            self.cross_attention, self.cross_attention_norm = CrossAttention(config, rngs), Norm(config)
        self.feed_forward, self.feed_forward_norm = FeedForward(config, shifts, rngs), Norm(config)

    def __call__(
        self,
        x: Array,
        pattern: Pattern | None,
        places: Places,
        memory: Memory | None,
        cache: LayerCache,
        key: Array | None,
    ) -> tuple[Array, LayerCache]:
        keys, (attention, inputs, macaron_inputs) = split(key, 4), cache
        if self.config.macaron:
            y, macaron_inputs = self.macaron(self.enter(x, self.macaron_norm), places, macaron_inputs)
            x = self.leave(x, y, self.macaron_norm, keys[0])
        y, attention = self.attention(self.enter(x, self.attention_norm), pattern, places, attention)
        x = self.leave(x, y, self.attention_norm, keys[1])
        if memory is not None:
            y = self.cross_attention(self.enter(x, self.cross_attention_norm), memory, places)
            x = self.leave(x, y, self.cross_attention_norm, keys[2])
        y, inputs = self.feed_forward(self.enter(x, self.feed_forward_norm), places, inputs)
        return self.leave(x, y, self.feed_forward_norm, keys[3]), LayerCache(attention, inputs, macaron_inputs)

    def enter(self, x: Array, norm: Norm) -> Array:
        return norm(x) if self.config.pre_norm else x

    def leave(self, x: Array, branch: Array, norm: Norm, key: Array | None) -> Array:
        x += dropout(branch, self.config.dropout, key)
        return x if self.config.pre_norm else norm(x)


class Transformer(nnx.Module):
    """It has a layer for each of the layout's patterns, and fits any other layout with as many."""

    def __init__(
        self, config: TransformerConfig, layout: Layout, rngs: nnx.Rngs, cross: bool = False, layer: type[Layer] = Layer
    ) -> None:
        self.config = config
        self.dtype = devices.compute_dtype(config.precision)
        self.layers = nnx.List(layer(config, layout, cross, rngs) for _ in layout.patterns)
        if config.pre_norm:
            self.final_norm = Norm(config)
        if causal := layout.patterns[0]:
            skewed = config.relative_distance and skews(layout.extents, causal)
            self.attention_kernel = "skewed" if skewed else kernel_name(self.dtype, *self.depths(layout))

    def __call__(
        self,
        x: Array,  # [batch, tokens, width]
        layout: Layout,
        memory: list[Memory] | None = None,
        positions: Array | None = None,  # [tokens], with a cache; -1 in a step's unused lanes
        cache: list[LayerCache] | None = None,
        key: Array | None = None,  # for dropout
        trace: Trace | None = None,
        visible: Array | None = None,  # [batch, tokens or 1, tokens]: for an encoder, the keys that each query sees
        relations: Array | None = None,  # [batch, tokens, tokens]: for an encoder of graphs
    ) -> tuple[Array, list[LayerCache]]:
        config, length = self.config, len(layout.coordinates)
        assert not any(layout.patterns) or (visible is None and relations is None), "these would replace the pattern"
        turns = rows(rotations(layout.coordinates, config.head_size), positions) if config.rotates else None
        coordinates, neighbours = rows(layout.coordinates, positions), rows(layout.neighbours, positions)
        places = Places(positions, length, coordinates, layout.extents, turns, neighbours, visible, relations, trace)

        input_key, *keys = split(key, len(self.layers) + 1)
        x = x.astype(self.dtype)
        if config.style == "paper":
            x = dropout(x, config.dropout, input_key)
        states, updated = trace.states if trace else [], []
        states.append(x)
        for n, (layer, pattern) in enumerate(zip(self.layers, layout.patterns, strict=True)):
            through: Callable = partial(layer, pattern=pattern, places=places, key=keys[n])
            if config.rematerialise and key is not None:
                through = jax.checkpoint(through)
            x, after = through(x, memory=memory[n] if memory else None, cache=cache[n] if cache else LayerCache())
            states.append(x)
            updated.append(after)
        return self.final_norm(x) if config.pre_norm else x, updated

    def memory(self, encoded: Array, visible: Array | None = None) -> list[Memory]:
        """What each layer's cross-attention reads of an encoder's output, computed once for all steps."""
        return [layer.cross_attention.memory(encoded, visible) for layer in self.layers]

    def depths(self, layout: Layout) -> tuple[int, int]:
        """Of a head's keys and values."""
        folded = self.config.relative_distance and not skews(layout.extents, layout.patterns[0])
        return self.config.head_size + (sum(layout.extents) if folded else 0), self.config.head_size

    def empty_cache(self, batch: int, layout: Layout, lanes: int) -> list[LayerCache]:
        config, length = self.config, len(layout.coordinates)
        farthest = (np.arange(length)[:, None] - layout.neighbours)[layout.neighbours >= 0].max(initial=0)
        inputs = jnp.zeros((batch, min(farthest + lanes, length), config.width * config.token_shift), self.dtype)
        rows = batch * (config.key_value_heads or config.heads)
        return [
            LayerCache(
                empty_attention_cache(rows, self.depths(layout), self.dtype, pattern, length, lanes),
                inputs,
                inputs if config.macaron else None,
            )
            for pattern in layout.patterns
            if pattern
        ]

    def stage_length(self, cache: list[LayerCache], layout: Layout) -> int:
        """How many passes may follow a call of `start_stage`."""
        length, layers = len(layout.coordinates), zip(cache, layout.patterns, strict=True)
        tiles = [keys_seen(pattern, length)[1].shape[1] for layer, pattern in layers if layer.nearby]
        return math.gcd(*tiles) or length

    def start_stage(self, cache: list[LayerCache], layout: Layout, position: Array) -> list[LayerCache]:
        return [
            layer._replace(attention=enter_tile(layer.attention, position, pattern, len(layout.coordinates)))
            for layer, pattern in zip(cache, layout.patterns, strict=True)
            if pattern and layer.attention
        ]
