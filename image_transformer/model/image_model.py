"""The image model: its four parts, put together as a config says."""

import math

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from image_transformer.config import ImageShape, ModelConfig
from image_transformer.layers.cache import LayerCache
from image_transformer.layers.patterns import Blocks1D, Pattern, Window
from image_transformer.layers.transformer import Layout, Transformer
from image_transformer.model.distributions import Categorical, ChannelMixture, Context, Distribution
from image_transformer.model.embedding import Neighbourhood, Positions, PreviousSubpixel
from image_transformer.model.order import Order

LEFT_AND_ABOVE = ((0, -1), (-1, 0))


def pattern(config: ModelConfig, order: Order, layer: int) -> Pattern:
    every = config.full_attention_every
    if config.attention == "full" or (every and (layer + 1) % every == 0):
        return Window(len(order))
    if config.attention == "blocks_1d":
        return Blocks1D(config.block_length)
    # Counted in steps, the window reaches the same rows in any order and at any width.
    steps, lanes = config.window_rows * order.steps_per_row + 1, order.passes.shape[1]
    return Window(min(steps * lanes, len(order)))


class ImageModel(nnx.Module):
    """Images are integer arrays, [batch, height, width, channels]."""

    def __init__(self, config: ModelConfig, image_shape: ImageShape, rngs: nnx.Rngs) -> None:
        self.order = order = Order(config, image_shape)
        patterns = tuple(pattern(config, order, layer) for layer in range(config.layers))
        self.layout = Layout(patterns, order.coordinates, order.neighbours(LEFT_AND_ABOVE))

        self.embedding = (PreviousSubpixel if config.subpixels else Neighbourhood)(config, order, rngs)
        self.positions = Positions(config, order, rngs)
        self.transformer = Transformer(config, len(LEFT_AND_ABOVE), rngs)
        self.distribution: Distribution = (
            Categorical(config, rngs)
            if config.distribution == "categorical"
            else ChannelMixture(config, order.token_channels, rngs)
        )

    def context(
        self,
        tokens: Array,
        positions: Array | None = None,
        cache: list[LayerCache] | None = None,
        key: Array | None = None,
    ) -> tuple[Context, list[LayerCache]]:
        x, guess = self.embedding(tokens, positions)
        hidden, cache = self.transformer(x + self.positions(positions), self.layout, positions, cache, key)
        return Context(hidden, guess), cache

    def bits(self, images: Array, key: Array | None = None) -> Array:
        """The bits spent on each value, in the shape of the images. A key turns dropout on."""
        tokens = self.order.to_tokens(images).astype(jnp.int32)
        context, _ = self.context(tokens, key=key)
        nats = [-self.distribution.log_likelihood(context, tokens, c) for c in range(self.token_channels)]
        return self.order.to_images(jnp.stack(nats, 2)) / math.log(2)

    def log_probs(self, images: Array) -> Array:
        """Each value's whole distribution, [batch, height, width, channels, 256], in natural logarithms."""
        tokens = self.order.to_tokens(images).astype(jnp.int32)
        context, _ = self.context(tokens)
        log_probs = [self.distribution.log_probs(context, tokens, c) for c in range(self.token_channels)]
        return self.order.to_images(jnp.stack(log_probs, 2))

    # What the trainer needs.

    def loss(self, batch: dict[str, Array], key: Array | None = None) -> Array:
        """Each image's bits per dimension, [batch]."""
        return self.bits(batch["images"], key).mean((1, 2, 3))

    # What the decoding loop needs, besides `context`.

    @property
    def passes(self) -> np.ndarray:
        return self.order.passes

    @property
    def token_channels(self) -> int:
        return self.order.token_channels

    def empty_cache(self, batch: int) -> list[LayerCache]:
        return self.transformer.empty_cache(batch, self.layout, lanes=self.passes.shape[1])

    def channel_log_probs(self, context: Context, values: Array, channel: int) -> Array:
        return self.distribution.log_probs(context, values, channel)
