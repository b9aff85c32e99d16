"""How a super-resolution model sees the small image: through an encoder, and in the fast recipe also directly."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from image_transformer.config import ImageShape, ModelConfig
from image_transformer.errors import require
from image_transformer.layers.layout import Layout, rows
from image_transformer.layers.linear import linear
from image_transformer.layers.transformer import Transformer
from image_transformer.model.embedding import LearnedVectors, Positions, Values, differences
from image_transformer.model.order import LEFT_AND_ABOVE, AnyArray, Order

AROUND = np.indices((3, 3)).reshape(2, -1).T - 1


def small_shape(image_shape: ImageShape, factor: int) -> ImageShape:
    height, width, channels = image_shape
    require(
        height % factor == 0 and width % factor == 0,
        f"model.upscale_factor ({factor}) must divide both sides of the images, {width} x {height}.",
    )
    return height // factor, width // factor, channels


def area_sums(images: AnyArray, factor: int) -> AnyArray:
    count, height, width, channels = images.shape
    return (
        images.astype(np.int32).reshape(count, height // factor, factor, width // factor, factor, channels).sum((2, 4))
    )


def shrink(images: AnyArray, factor: int) -> AnyArray:
    """Area down-sampling, which makes the training pairs: the rounded mean of each square."""
    return ((2 * area_sums(images, factor) + factor**2) // (2 * factor**2)).astype(np.uint8)


class Encoder(nnx.Module):
    """The paper's: layers in which every cell of the small image sees every other."""

    def __init__(self, config: ModelConfig, shape: ImageShape, rngs: nnx.Rngs) -> None:
        self.order = order = Order(config, shape)
        self.layout = Layout((None,) * config.encoder_layers, order.coordinates, order.neighbours(LEFT_AND_ABOVE))
        self.values = Values(config, order, rngs)
        positions = config if config.positions == "none" else replace(config, positions="sinusoidal")
        self.positions = Positions(positions, order, rngs)
        self.transformer = Transformer(config, self.layout, rngs)

    def __call__(self, sources: Array, key: Array | None) -> Array:
        tokens = self.order.to_tokens(sources).astype(jnp.int32)
        x = self.values(tokens, jnp.arange(len(self.order))) + self.positions(None)
        return self.transformer(x, self.layout, key=key)[0]


class Surroundings(nnx.Module):
    """The fast recipe's: the small image around each pixel, as differences from the embedding's guess.

    It includes the mean that the rest of the pixel's square needs in order to shrink back to the small image.
    """

    def __init__(self, config: ModelConfig, order: Order, rngs: nnx.Rngs) -> None:
        self.order, self.factor = order, config.upscale_factor
        self.input = linear(config, 2 * (2 * len(AROUND) + 1) * order.token_channels, config.width, rngs)
        self.place_in_square = LearnedVectors(config, self.factor**2, rngs)

    def levels(self, sources: Array) -> Array:
        """[batch, tokens, 18, channels]: 3 x 3 pixels of the small image, then 3 x 3 of its cubic enlargement."""
        small = sources.astype(jnp.float32)
        enlarged = jax.image.resize(small, (len(small), *self.order.image_shape), "cubic")

        def around(images: Array, centres: np.ndarray) -> Array:
            places = np.clip(centres[:, None] + AROUND, 0, np.array(images.shape[1:3]) - 1)
            return images[:, places[..., 0], places[..., 1]]

        coordinates = self.order.coordinates
        return jnp.concatenate([around(small, coordinates // self.factor), around(enlarged, coordinates)], 2)

    def __call__(self, levels: Array, tokens: Array, guess: Array, positions: Array | None) -> Array:
        area, within = self.factor**2, self.order.coordinates % self.factor
        square = np.indices((self.factor, self.factor)).reshape(2, -1).T - within[:, None]  # [tokens, area, 2]
        drawn = rows(self.order.neighbours(square), positions)
        known = drawn[..., None] >= 0
        levels = levels if positions is None else levels[:, positions]
        own = levels[:, :, len(AROUND) // 2]
        needed = (area * own - (tokens[:, drawn] * known).sum(2)) / (area - known.sum(1))

        relative = jnp.concatenate([levels, needed.clip(0, 255)[:, :, None]], 2) - guess[:, :, None]
        x = self.input(jnp.concatenate(differences(relative.reshape(*guess.shape[:2], -1)), -1))
        return x + self.place_in_square(rows(within @ [self.factor, 1], positions))
