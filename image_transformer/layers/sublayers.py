"""The parts of a layer. Each takes x, [batch, tokens, width]: a whole sequence, or one step's tokens and a cache."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from image_transformer import devices
from image_transformer.config import TransformerConfig
from image_transformer.layers import cache as ring
from image_transformer.layers.attention import attend, attend_heads_first, whole_attention
from image_transformer.layers.cache import AttentionCache
from image_transformer.layers.layout import Layout
from image_transformer.layers.patterns import Pattern
from image_transformer.layers.positions import rotate
from image_transformer.layers.relative import folded_in, looked_up, related_attention, skewed_attention
from image_transformer.layers.trace import Scoring, Trace


class Memory(NamedTuple):
    """What a layer's cross-attention reads of an encoder's output."""

    keys: Array  # [batch, heads, tokens, depth]
    values: Array
    visible: Array | None  # [batch, 1, tokens], false for padding


class Places(NamedTuple):
    """Where the tokens at hand are: their rows of the layout's tables, and in an encoder each example's own links."""

    positions: Array | None  # [tokens] when decoding, with -1 in unused lanes
    length: int  # of the whole sequence
    coordinates: Array  # [tokens, axes]
    extents: tuple[int, ...]  # of each axis
    rotations: Array | None
    neighbours: Array  # [tokens, shifts]
    visible: Array | None  # [batch, tokens or 1, tokens]
    relations: Array | None  # [batch, tokens, tokens]
    trace: Trace | None


def as_matrix(function: Callable[[Array], Array], x: Array) -> Array:
    """Apply a function of each token. On a CPU its weights' gradients are far slower if x has more than two axes."""
    return function(x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], -1)


class Linear(nnx.Linear):
    def __call__(self, x: Array) -> Array:  # type: ignore[override]
        return as_matrix(super().__call__, x)


def linear(
    config: TransformerConfig, inputs: int, outputs: int, rngs: nnx.Rngs, bias: bool = False, last: bool = False
) -> Linear:
    """In the fast style the `last` map of a branch starts at zero, so each layer starts as the identity."""
    if config.style == "paper":
        init = nnx.initializers.variance_scaling(0.2, "fan_avg", "uniform")
    else:
        init = nnx.initializers.zeros if last else nnx.initializers.normal(inputs**-0.5)
    dtype = devices.compute_dtype(config.precision)
    return Linear(inputs, outputs, use_bias=bias, kernel_init=init, dtype=dtype, rngs=rngs)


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
        return as_matrix(self.layer_norm if self.learned else rms_norm, x)

    def layer_norm(self, x: Array) -> Array:
        exact = x.astype(jnp.float32)
        return (rms_norm(exact - exact.mean(-1, keepdims=True)) * self.scale + self.bias).astype(x.dtype)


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
        tables = self.relative[...].astype(x.dtype) if self.config.relative_distance else None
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


@jax.custom_vjp
def shifted(x: Array, neighbours: Array) -> Array:
    """Each token's neighbour. No two tokens have the same one, so the gradient is a gather too, not a slow scatter."""
    return ring.read(x, neighbours)


def shifted_backward(neighbours: Array, gradient: Array) -> tuple[Array, None]:
    tokens = jnp.arange(len(neighbours))
    readers = jnp.full_like(tokens, -1).at[neighbours].set(tokens, mode="drop", wrap_negative_indices=False)
    return ring.read(gradient, readers), None


shifted.defvjp(lambda x, neighbours: (shifted(x, neighbours), neighbours), shifted_backward)


class FeedForward(nnx.Module):
    def __init__(self, config: TransformerConfig, shifts: int, rngs: nnx.Rngs) -> None:
        self.config = config
        bias = config.style == "paper"
        self.up = linear(config, config.width, config.feed_forward, rngs, bias)
        self.down = linear(config, config.feed_forward, config.width, rngs, bias, last=True)
        if config.token_shift:
            self.shift = nnx.Param(jnp.zeros((shifts, config.width)))

    def __call__(self, x: Array, places: Places, cache: Array | None) -> tuple[Array, Array | None]:
        """The cache is a ring of recent inputs."""
        if self.config.token_shift:
            recent = x
            if cache is not None and places.positions is not None:
                recent = cache = ring.write(cache, x, places.positions)
            # The factor lets these multiples learn faster than the other parameters that Adam trains.
            for neighbour, multiple in zip(places.neighbours.T, (4 * self.shift[...]).astype(x.dtype), strict=True):
                x += shifted(recent, neighbour) * multiple
        hidden = jax.nn.relu(self.up(x))
        return self.down(hidden if self.config.style == "paper" else jnp.square(hidden)), cache
