"""The layer stack. The same layers take a whole sequence, or with a cache the few tokens of one step."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from image_transformer import devices
from image_transformer.config import TransformerConfig
from image_transformer.layers import cache as ring
from image_transformer.layers.attention import attend, self_attention
from image_transformer.layers.cache import LayerCache
from image_transformer.layers.dropout import dropout, split
from image_transformer.layers.patterns import Pattern
from image_transformer.layers.positions import rotate, rotations


@dataclass(frozen=True, eq=False)
class Layout:
    """All that the layers know of the sequence's geometry."""

    patterns: tuple[Pattern, ...]  # one for each layer
    coordinates: np.ndarray  # [tokens, axes], for rotary positions
    neighbours: np.ndarray  # [tokens, shifts]: the earlier tokens that the token shift reads, or -1


def rows(table: np.ndarray, positions: Array | None) -> Array:
    """A table's rows for one decoding step, or all of them for the whole sequence."""
    return jnp.asarray(table) if positions is None else jnp.asarray(table)[positions]


def linear(
    config: TransformerConfig,
    inputs: int,
    outputs: int,
    rngs: nnx.Rngs,
    bias: bool = False,
    last: bool = False,
) -> nnx.Linear:
    """In the fast style the `last` map of a branch starts at zero, so each layer starts as the identity."""
    if config.style == "paper":
        init = nnx.initializers.variance_scaling(0.2, "fan_avg", "uniform")
    else:
        init = nnx.initializers.zeros if last else nnx.initializers.normal(inputs**-0.5)
    dtype = devices.compute_dtype(config.precision)
    return nnx.Linear(inputs, outputs, use_bias=bias, kernel_init=init, dtype=dtype, rngs=rngs)


def rms_norm(x: Array) -> Array:
    exact = x.astype(jnp.float32)
    return (exact * jax.lax.rsqrt(jnp.square(exact).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype)


class Norm(nnx.Module):
    def __init__(self, config: TransformerConfig) -> None:
        self.learned = config.style == "paper"
        if self.learned:
            self.scale = nnx.Param(jnp.ones(config.width))
            self.bias = nnx.Param(jnp.zeros(config.width))

    def __call__(self, x: Array) -> Array:
        if not self.learned:
            return rms_norm(x)
        exact = x.astype(jnp.float32)
        return (rms_norm(exact - exact.mean(-1, keepdims=True)) * self.scale + self.bias).astype(x.dtype)


class SelfAttention(nnx.Module):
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

    def __call__(
        self,
        x: Array,
        pattern: Pattern,
        turns: Array | None,
        positions: Array | None,
        cache: LayerCache | None,
    ) -> tuple[Array, LayerCache | None]:
        queries, keys, values = (
            project(x).reshape(*x.shape[:2], -1, self.config.head_size) for project in (self.query, self.key, self.value)
        )
        if self.config.style == "fast":
            queries, keys = rms_norm(queries) * self.gain[...].astype(x.dtype), rms_norm(keys)
        if turns is not None:
            queries, keys = rotate(queries, turns), rotate(keys, turns)

        if cache is None or positions is None:
            attended = self_attention(queries, keys, values, pattern)
        else:
            keys, values = (
                ring.write(cache.keys, keys, positions),
                ring.write(cache.values, values, positions),
            )
            held = ring.held(keys, positions)
            attended = attend(queries, keys, values, pattern.visible(positions[:, None], held) & (held >= 0))
            cache = cache._replace(keys=keys, values=values)
        return self.combine(attended.reshape(*x.shape[:2], -1)), cache


class FeedForward(nnx.Module):
    def __init__(self, config: TransformerConfig, shifts: int, rngs: nnx.Rngs) -> None:
        self.config = config
        bias = config.style == "paper"
        self.up = linear(config, config.width, config.feed_forward, rngs, bias)
        self.down = linear(config, config.feed_forward, config.width, rngs, bias, last=True)
        if config.token_shift:
            self.shift = nnx.Param(jnp.zeros((shifts, config.width)))

    def __call__(
        self, x: Array, neighbours: Array, positions: Array | None, cache: LayerCache | None
    ) -> tuple[Array, LayerCache | None]:
        if self.config.token_shift:
            recent = x
            if cache is not None and positions is not None:
                recent = ring.write(cache.inputs, x, positions)
                cache = cache._replace(inputs=recent)
            # The factor lets these multiples learn faster than the other parameters that Adam trains.
            for neighbour, multiple in zip(neighbours.T, (4 * self.shift[...]).astype(x.dtype), strict=True):
                x += ring.read(recent, neighbour) * multiple
        hidden = jax.nn.relu(self.up(x))
        return self.down(hidden if self.config.style == "paper" else jnp.square(hidden)), cache


class Layer(nnx.Module):
    def __init__(self, config: TransformerConfig, shifts: int, rngs: nnx.Rngs) -> None:
        self.config = config
        self.attention, self.attention_norm = SelfAttention(config, rngs), Norm(config)
        self.feed_forward, self.feed_forward_norm = FeedForward(config, shifts, rngs), Norm(config)

    def __call__(
        self,
        x: Array,
        pattern: Pattern,
        turns: Array | None,
        neighbours: Array,
        positions: Array | None,
        cache: LayerCache | None,
        key: Array | None,
    ) -> tuple[Array, LayerCache | None]:
        first_key, second_key = split(key, 2)
        y, cache = self.attention(self.enter(x, self.attention_norm), pattern, turns, positions, cache)
        x = self.leave(x, y, self.attention_norm, first_key)
        y, cache = self.feed_forward(self.enter(x, self.feed_forward_norm), neighbours, positions, cache)
        return self.leave(x, y, self.feed_forward_norm, second_key), cache

    def enter(self, x: Array, norm: Norm) -> Array:
        return norm(x) if self.config.pre_norm else x

    def leave(self, x: Array, branch: Array, norm: Norm, key: Array | None) -> Array:
        x += dropout(branch, self.config.dropout, key)
        return x if self.config.pre_norm else norm(x)


class Transformer(nnx.Module):
    def __init__(self, config: TransformerConfig, shifts: int, rngs: nnx.Rngs) -> None:
        self.config = config
        self.dtype = devices.compute_dtype(config.precision)
        self.layers = nnx.List(Layer(config, shifts, rngs) for _ in range(config.layers))
        if config.pre_norm:
            self.final_norm = Norm(config)

    def __call__(
        self,
        x: Array,  # [batch, tokens, width]
        layout: Layout,
        positions: Array | None = None,  # [tokens], with a cache; -1 in a step's unused lanes
        cache: list[LayerCache] | None = None,
        key: Array | None = None,  # for dropout
    ) -> tuple[Array, list[LayerCache]]:
        config = self.config
        turns = rows(rotations(layout.coordinates, config.head_size), positions) if config.rotary else None
        neighbours = rows(layout.neighbours, positions)
        input_key, *layer_keys = split(key, config.layers + 1)
        x = x.astype(self.dtype)
        if config.style == "paper":
            x = dropout(x, config.dropout, input_key)
        updated = []
        for index, (layer, pattern) in enumerate(zip(self.layers, layout.patterns, strict=True)):
            before = cache[index] if cache else None
            x, after = layer(x, pattern, turns, neighbours, positions, before, layer_keys[index])
            updated += [after] if after else []
        return self.final_norm(x) if config.pre_norm else x, updated

    def empty_cache(self, batch: int, layout: Layout, lanes: int) -> list[LayerCache]:
        """Rings as long as the longest look-back plus the widest step."""
        config, tokens = self.config, len(layout.coordinates)

        def empty(lookback: int, *shape: int) -> Array:
            return jnp.zeros((batch, min(lookback + lanes, tokens), *shape), self.dtype)

        distances = (np.arange(tokens)[:, None] - layout.neighbours)[layout.neighbours >= 0]
        inputs = empty(distances.max(initial=0), config.width if config.token_shift else 0)
        head_shape = (config.key_value_heads or config.heads, config.head_size)
        return [
            LayerCache(empty(pattern.lookback, *head_shape), empty(pattern.lookback, *head_shape), inputs)
            for pattern in layout.patterns
        ]
