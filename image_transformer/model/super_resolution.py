"""Super-resolution: the conditioner that is given a low-resolution image, and its ways of reading that."""

import math
from collections.abc import Sequence
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Float

from image_transformer.data.dataset import shrink
from image_transformer.data.source import ImageShape
from image_transformer.layers.decoding import Tokens
from image_transformer.layers.functional import relu
from image_transformer.layers.patterns import Layout, StepPositions, rows
from image_transformer.layers.primitives import DropoutKey, Hidden, linear
from image_transformer.layers.transformer import Transformer
from image_transformer.messages import require
from image_transformer.model.conditioners import AROUND, Conditioner, Images, at
from image_transformer.model.embeddings import (
    GREY,
    AdaptiveFilter,
    CellValues,
    Guess,
    LearnedVectors,
    PositionEncoding,
    differences,
)
from image_transformer.model.orders import Order, Raster
from image_transformer.settings import Range


class LowResolution(Conditioner, name="small_image"):
    """Super-resolution sees the low-resolution image through an encoder, directly, or both."""

    keyword, command, reads_brightness = "sources", "upscale", True
    upscale_factor: Annotated[int, Range(2)] = 4
    encoder_layers: Annotated[int, Range(0)] = 0
    cross_attention: bool = True  # without it, the encoder's output is added to the pixels that it lies over
    residual: bool = False  # the model predicts how the image differs from a learned enlargement

    def __init__(self, config: Any, order: Order, classes: Sequence[str], rngs: nnx.Rngs) -> None:
        (height, width, channels), factor = order.image_shape, self.upscale_factor
        require(
            height % factor == 0 and width % factor == 0,
            f"model.upscale_factor ({factor}) must divide both sides of the images, {width} x {height}.",
        )
        self.shape, direct = (height // factor, width // factor, channels), self.is_direct(config)
        self.encoder = Encoder(config, self.shape, self.encoder_layers, rngs) if self.cross_attends() else None
        self.surroundings = Surroundings(config, order, factor, rngs) if direct else None
        aligned = self.encoder_layers and not self.cross_attention
        self.aligned_encoder = AlignedEncoder(config, order, factor, self.encoder_layers, rngs) if aligned else None
        self.enlarger = Enlarger(config, channels, factor, rngs) if self.residual else None
        self.filter = AdaptiveFilter(config, 2 * len(AROUND) + 1, rngs) if self.residual else None
        cells = 2 + (math.ceil(config.radius / factor) if self.residual else 0)
        self.receptive_radius, self.input_stride = math.inf if self.encoder_layers else cells * factor, factor
        self.memory_length = len(self.encoder.order) if self.encoder else 0
        self.encoded_size = height * width * (2 * len(AROUND) * channels * direct + config.width * bool(aligned))

    @staticmethod
    def is_direct(config: Any) -> bool:
        return not (config.part("embedding").reads_previous or config.part("embedding").subpixels)

    @classmethod
    def check(cls, config: Any) -> None:
        require(
            cls.cross_attends() or cls.is_direct(config),
            "This embedding sees the low-resolution image only through an encoder with cross-attention. "
            "Set model.encoder_layers, and keep model.cross_attention.",
        )
        fits = config.embedding == "neighbourhood" and config.part("distribution").reads_guess
        require(fits or not cls.residual, "model.residual needs the neighbourhood embedding and a channel mixture.")

    @classmethod
    def cross_attends(cls) -> bool:
        return cls.encoder_layers > 0 and cls.cross_attention

    def derive(self, images: Any) -> Any:
        return shrink(images, self.upscale_factor)

    def checked(self, given: Any, count: int, image_shape: ImageShape) -> np.ndarray:
        return self.alphabet.checked(super().checked(given, count, image_shape), "`sources`")

    def encode(self, given: Images, key: DropoutKey) -> tuple[Array | None, Any]:
        encoder, given = self.encoder or self.aligned_encoder, self.alphabet.greys(given)
        enlarged = jax.lax.stop_gradient(self.enlarger(given)) if self.enlarger else None
        levels = self.surroundings.levels(given, enlarged) if self.surroundings else None
        return encoder(given, key) if encoder else None, levels

    def estimate(self, encoded: Any) -> Float[Array, "batch length channels"] | None:
        return encoded[1][1] if self.enlarger else None

    def loss(self, images: Images) -> Float[Array, " batch"] | None:
        """The enlarger learns from the squared error alone, on a logarithmic scale as in PSNR."""
        if not self.enlarger:
            return None
        errors = self.enlarger(self.alphabet.greys(self.derive(images))) - self.alphabet.greys(images)
        return jnp.log1p(jnp.square(errors).mean((1, 2, 3)))

    def memory(self, encoded: Any) -> Hidden | None:
        return encoded[0] if self.encoder else None

    def __call__(self, encoded: Any, tokens: Tokens, guess: Guess, positions: StepPositions) -> Hidden | None:
        if not self.surroundings:
            return None
        x = self.surroundings(encoded[1], tokens, guess, positions)
        return x + at(encoded[0], positions) if self.aligned_encoder else x

    def correction(
        self, encoded: Any, tokens: Tokens, guess: Guess, positions: StepPositions, hidden: Hidden
    ) -> Guess | None:
        if not self.filter or not self.surroundings:
            return None
        return self.filter(hidden, jnp.moveaxis(self.surroundings.relative(encoded[1], tokens, guess, positions), 3, 0))


def around(images: Array, centres: np.ndarray) -> Float[Array, "batch centres 9 channels"]:
    """The 3 x 3 pixels at each centre. The image's edges are repeated."""
    places = np.clip(centres[:, None] + AROUND, 0, np.array(images.shape[1:3]) - 1)
    return images[:, places[..., 0], places[..., 1]]


class Encoder(nnx.Module):
    """In the paper's encoder, every cell of the low-resolution image attends to every other."""

    def __init__(self, config: Any, shape: ImageShape, layers: int, rngs: nnx.Rngs) -> None:
        self.order = order = config.part("order")(shape, config.part("embedding").subpixels)
        self.layout = Layout((None,) * layers, order.coordinates, order.neighbours(order.adjacent()))
        self.values = CellValues(config, order, rngs)
        self.positions = PositionEncoding(config, "none" if config.positions == "none" else "sinusoidal", order, rngs)
        self.transformer = Transformer(config, self.layout, rngs)

    def __call__(self, sources: Images, key: DropoutKey) -> Float[Array, "batch tokens features"]:
        tokens = self.order.to_tokens(sources).astype(jnp.int32)
        x = self.values(tokens, jnp.arange(len(self.order))) + self.positions(None)
        return self.transformer(x, self.layout, key=key)[0]


class AlignedEncoder(nnx.Module):
    """This encoder gives a vector for each pixel of the large image, by a sub-pixel convolution (Shi et al. 2016).

    The decoder then need not learn where to look, and has no cross-attention to pay for.
    """

    def __init__(self, config: Any, order: Order, factor: int, layers: int, rngs: nnx.Rngs) -> None:
        height, width, channels = order.image_shape
        self.order = small = Raster((height // factor, width // factor, channels))
        self.layout = Layout((None,) * layers, small.coordinates, small.neighbours(small.adjacent()))
        self.project = linear(config, (2 * len(AROUND) + 1) * channels, config.width, rngs)
        self.positions = PositionEncoding(config, config.positions, small, rngs)
        self.transformer = Transformer(config, self.layout, rngs)
        self.to_squares = linear(config, config.width, factor**2 * config.width, rngs, last=True)
        self.large, self.factor = order, factor

    def __call__(self, sources: Images, key: DropoutKey) -> Float[Array, "batch length features"]:
        levels = around(sources - GREY, self.order.coordinates)
        own = levels[:, :, len(AROUND) // 2]
        contrasts = differences((levels - own[:, :, None]).reshape(*own.shape[:2], -1))
        x = self.project.of_joined(*contrasts, own / 64) + self.positions(None)
        squares = self.to_squares(self.transformer(x, self.layout, key=key)[0])
        grid = squares.reshape(len(x), *self.order.grid, self.factor, self.factor, -1).swapaxes(2, 3)
        return grid.reshape(len(x), len(self.large), -1).at[:, self.large.cells].get(unique_indices=True)


def cubic(small: Array, factor: int) -> Array:
    batch, height, width, channels = small.shape
    return jax.image.resize(small, (batch, factor * height, factor * width, channels), "cubic")


class Enlarger(nnx.Module):
    """A small network corrects the cubic enlargement from 5 x 5 pixels, and each square keeps its mean.

    It has no biases, so an edge gets the same shape at any contrast.
    """

    WIDTH = 128

    def __init__(self, config: Any, channels: int, factor: int, rngs: nnx.Rngs) -> None:
        self.factor, inputs, outputs = factor, 25 * channels, factor**2 * channels
        self.first, self.second = (linear(config, count, self.WIDTH, rngs) for count in (inputs, self.WIDTH))
        self.last, self.skip = (linear(config, count, outputs, rngs, last=True) for count in (self.WIDTH, inputs))

    def __call__(self, sources: Images) -> Float[Array, "batch rows columns channels"]:
        (batch, height, width, channels), small, factor = sources.shape, sources.astype(jnp.float32), self.factor
        padded = jnp.pad(small, ((0, 0), (2, 2), (2, 2), (0, 0)), "edge")
        x = jnp.concatenate([padded[:, r : r + height, c : c + width] - small for r, c in np.ndindex(5, 5)], -1)
        hidden = relu(self.first(x))
        change = (self.last(relu(self.second(hidden)) + hidden) + self.skip(x)).astype(jnp.float32) / 8
        squares = change.reshape(batch, height, width, factor, factor, channels).swapaxes(2, 3)
        squares += cubic(small, factor).reshape(squares.shape)
        squares += small[:, :, None, :, None] - squares.mean((2, 4), keepdims=True)
        return squares.reshape(batch, factor * height, factor * width, channels)


class Surroundings(nnx.Module):
    """The fast recipe shows each pixel the low-resolution image around it, as differences from the embedding's guess.

    That includes the mean that the rest of the pixel's square needs in order to shrink back to the input.
    """

    def __init__(self, config: Any, order: Order, factor: int, rngs: nnx.Rngs) -> None:
        self.order, self.factor = order, factor
        self.input = linear(config, 2 * (2 * len(AROUND) + 1) * order.token_channels, config.width, rngs)
        self.place_in_square = LearnedVectors(config, factor**2, rngs)

    def levels(self, sources: Images, estimate: Array | None) -> tuple[Array, Array | None]:
        """Each token's 3 x 3 pixels of the low-resolution image, then 3 x 3 of its enlargement; and any estimate."""
        small, coordinates = sources.astype(jnp.float32), self.order.coordinates
        enlarged = cubic(small, self.factor) if estimate is None else estimate
        levels = jnp.concatenate([around(small, coordinates // self.factor), around(enlarged, coordinates)], 2)
        return levels, None if estimate is None else self.order.to_tokens(estimate)

    def relative(self, encoded: Any, tokens: Tokens, guess: Guess, positions: StepPositions) -> Array:
        """The levels and the mean that is needed, less the guess: [batch, tokens, 19, channels]."""
        area, within = self.factor**2, self.order.coordinates % self.factor
        square = np.indices((self.factor, self.factor)).reshape(2, -1).T - within[:, None]  # [tokens, area, 2]
        earlier = rows(self.order.neighbours(square), positions)
        known, levels, estimate = earlier[..., None] >= 0, at(encoded[0], positions), encoded[1]
        if estimate is None:
            own = levels[:, :, len(AROUND) // 2]
            needed = (area * own - (tokens[:, earlier] * known).sum(2)) / (area - known.sum(1))
        else:  # it has the square's mean, so the rest must undo what the earlier pixels added to it
            needed = at(estimate, positions) - ((tokens - estimate)[:, earlier] * known).sum(2) / (area - known.sum(1))
        return jnp.concatenate([levels, needed.clip(0, 255)[:, :, None]], 2) - guess[:, :, None]

    def __call__(self, encoded: Any, tokens: Tokens, guess: Guess, positions: StepPositions) -> Hidden:
        relative = self.relative(encoded, tokens, guess, positions).reshape(*guess.shape[:2], -1)
        place = rows(self.order.coordinates % self.factor @ [self.factor, 1], positions)
        return self.input.of_joined(*differences(relative)) + self.place_in_square(place)
