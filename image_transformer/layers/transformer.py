"""The stack of layers. The same layers take a whole sequence, or with a KV cache the few tokens of one step."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from image_transformer import devices
from image_transformer.layers import attention, primitives
from image_transformer.layers.attention import Mask, Memory, SelfAttention, TokenInfo, Trace
from image_transformer.layers.functional import as_matrix, relu
from image_transformer.layers.kv_cache import KVCache, read, write
from image_transformer.layers.patterns import Layout, Pattern, StepPositions, rows
from image_transformer.layers.primitives import DropoutKey, Hidden, Norm, TransformerConfig, dropout, linear

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": relu,
    "squared_relu": lambda x: jnp.square(relu(x)),
    "gelu": jax.nn.gelu,
}


def add_neighbours(x: Hidden, weights: Array, source: Array, neighbours: Array) -> Hidden:
    """The token shift adds to each token its neighbours in `source`, with a weight for each neighbour and feature."""
    added = sum(weight * read(source, column) for weight, column in zip(weights, neighbours.T, strict=True))
    return (x + added).astype(x.dtype)


def token_shift(x: Hidden, weights: Array, neighbours: np.ndarray) -> Hidden:
    """This is for a whole sequence. Where no two tokens have the same neighbour, its gradient needs no slow scatter."""
    tokens, shifts = np.nonzero(neighbours >= 0)
    readers = np.full(neighbours.shape, -1)
    readers[neighbours[tokens, shifts], shifts] = tokens

    def forward(x: Array, weights: Array) -> Array:
        return add_neighbours(x, weights, x, jnp.asarray(neighbours))

    def backward(saved: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
        (x, weights), back = saved, jnp.asarray(readers)
        d_weights = [(x * read(gradient, column)).reshape(-1, x.shape[-1]).sum(0, weights.dtype) for column in back.T]
        return add_neighbours(gradient, weights, gradient, back), jnp.reshape(jnp.array(d_weights), weights.shape)

    both_ways = jax.custom_vjp(forward)
    both_ways.defvjp(lambda *inputs: (forward(*inputs), inputs), backward)
    return (both_ways if (readers >= 0).sum() == len(tokens) else forward)(x, weights)


class FeedForward(nnx.Module):
    """Two linear maps around an activation. Their input may have a token shift (RWKV; Peng et al. 2023)."""

    def __init__(self, config: TransformerConfig, layout: Layout, rngs: nnx.Rngs) -> None:
        self.config = config
        self.up = linear(config, config.width, config.feed_forward, rngs, config.switches.biases)
        self.down = linear(config, config.feed_forward, config.width, rngs, config.switches.biases, last=True)
        if config.token_shift:
            self.shift = nnx.Param(jnp.zeros((layout.neighbours.shape[1], config.width)))

    def __call__(self, x: Hidden, info: TokenInfo, cache: Array | None) -> tuple[Hidden, Array | None]:
        """The cache is a ring buffer of recent inputs."""
        if self.config.token_shift:
            # The factor lets these weights learn faster than the others that Adam trains.
            weights = 4 * self.shift[...]
            if cache is None or info.positions is None:
                x = token_shift(x, weights, info.layout.neighbours)
            else:
                cache = write(cache, x, info.positions)
                x = add_neighbours(x, weights, cache, info.neighbours)
        activation = ACTIVATIONS[self.config.switches.activation]
        return as_matrix(lambda x: self.down(activation(self.up(x))), x), cache


class LayerCache(NamedTuple):
    """What a layer keeps between decoding steps. Each part is None in a forward pass over a whole sequence."""

    kv: KVCache | None = None
    inputs: Array | None = None  # of the feed-forward, for the token shift
    macaron_inputs: Array | None = None


class Layer(nnx.Module):
    """Self-attention, any cross-attention, and a feed-forward network, each on a residual branch.

    A Macaron layer (Lu et al. 2019, arXiv:1906.02762) has a second feed-forward network before the attention.
    """

    self_attention: Callable[..., SelfAttention] = SelfAttention

    def __init__(self, config: TransformerConfig, layout: Layout, cross: bool, rngs: nnx.Rngs) -> None:
        self.config = config
        if config.macaron:
            self.macaron, self.macaron_norm = FeedForward(config, layout, rngs), Norm(config)
        self.attention, self.attention_norm = self.self_attention(config, layout, rngs), Norm(config)
        if cross:
            self.cross_attention, self.cross_attention_norm = attention.CrossAttention(config, rngs), Norm(config)
        self.feed_forward, self.feed_forward_norm = FeedForward(config, layout, rngs), Norm(config)

    def __call__(
        self, x: Hidden, pattern: Pattern | None, info: TokenInfo, memory: Any, cache: LayerCache, key: DropoutKey
    ) -> tuple[Hidden, LayerCache]:
        keys, (kv, inputs, macaron_inputs) = primitives.split_keys(key, 4), cache
        if self.config.macaron:
            y, macaron_inputs = self.macaron(self.pre_norm(x, self.macaron_norm), info, macaron_inputs)
            x = self.residual(x, y, self.macaron_norm, keys[0])
        y, kv = self.attention(self.pre_norm(x, self.attention_norm), pattern, info, kv)
        x = self.residual(x, y, self.attention_norm, keys[1])
        if memory is not None:
            y = self.cross_attention(self.pre_norm(x, self.cross_attention_norm), memory, info)
            x = self.residual(x, y, self.cross_attention_norm, keys[2])
        y, inputs = self.feed_forward(self.pre_norm(x, self.feed_forward_norm), info, inputs)
        return self.residual(x, y, self.feed_forward_norm, keys[3]), LayerCache(kv, inputs, macaron_inputs)

    def pre_norm(self, x: Hidden, norm: Norm) -> Hidden:
        return norm(x) if self.config.pre_norm else x

    def residual(self, x: Hidden, branch: Hidden, norm: Norm, key: DropoutKey) -> Hidden:
        x += dropout(branch, self.config.dropout, key)
        return x if self.config.pre_norm else norm(x)


class Transformer(nnx.Module):
    """The transformer has a layer for each of the layout's patterns, and fits any other layout with as many."""

    def __init__(
        self, config: TransformerConfig, layout: Layout, rngs: nnx.Rngs, cross: bool = False, layer: type[Layer] = Layer
    ) -> None:
        self.config, self.dtype = config, devices.compute_dtype(config.precision)
        self.layers = nnx.List(layer(config, layout, cross, rngs) for _ in layout.patterns)
        if config.pre_norm:
            self.final_norm = Norm(config)
        if layout.patterns[0]:
            skewed = config.relative_distance and layout.skews
            self.attention_kernel = "skewed" if skewed else attention.kernel_name(self.dtype, *self.head_dims(layout))

    def __call__(
        self,
        x: Hidden,
        layout: Layout,
        memory: list[Memory] | None = None,
        positions: StepPositions = None,
        cache: list[LayerCache] | None = None,
        key: DropoutKey = None,
        trace: Trace | None = None,
        mask: Mask = None,  # in an encoder
        extras: Any = None,  # for a layer of your own
    ) -> tuple[Hidden, list[LayerCache]]:
        config = self.config
        rope = (
            rows(primitives.rope_table(layout.coordinates, config.head_size), positions) if config.uses_rope else None
        )
        coordinates, neighbours = rows(layout.coordinates, positions), rows(layout.neighbours, positions)
        info = TokenInfo(layout, positions, coordinates, neighbours, rope, mask, extras, trace)

        input_key, *keys = primitives.split_keys(key, len(self.layers) + 1)
        x = dropout(x.astype(self.dtype), config.dropout * config.switches.input_dropout, input_key)
        states, updated = trace.states if trace else [], []
        states.append(x)
        for n, (layer, pattern) in enumerate(zip(self.layers, layout.patterns, strict=True)):
            through: Callable = partial(layer, pattern=pattern, info=info, key=keys[n])
            if config.rematerialise and key is not None:
                through = jax.checkpoint(through)
            x, after = through(x, memory=memory[n] if memory else None, cache=cache[n] if cache else LayerCache())
            states.append(x)
            updated.append(after)
        return self.final_norm(x) if config.pre_norm else x, updated

    def memory(self, encoded: Hidden, mask: Mask = None) -> list[Memory]:
        """What each layer's cross-attention reads of an encoder's output, computed once for all steps."""
        return [layer.cross_attention.memory(encoded, mask) for layer in self.layers]

    def head_dims(self, layout: Layout) -> tuple[int, int]:
        """The lengths of a head's keys and values."""
        folded = self.config.relative_distance and not layout.skews
        return self.config.head_size + (sum(layout.extents) if folded else 0), self.config.head_size

    def empty_cache(self, batch: int, layout: Layout, lanes: int) -> list[LayerCache]:
        config, length = self.config, len(layout)
        farthest = (np.arange(length)[:, None] - layout.neighbours)[layout.neighbours >= 0].max(initial=0)
        inputs = jnp.zeros((batch, min(farthest + lanes, length), config.width * config.token_shift), self.dtype)
        empty = partial(KVCache.empty, batch * (config.key_value_heads or config.heads), self.head_dims(layout))
        return [
            LayerCache(empty(self.dtype, pattern, length, lanes), inputs, inputs if config.macaron else None)
            for pattern in filter(None, layout.patterns)
        ]
