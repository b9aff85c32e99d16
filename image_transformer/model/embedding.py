"""What a token is told of earlier values, and of where it is.

An embedding takes all tokens, [batch, tokens, channels], and the positions to embed, or None for all.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from image_transformer.config import ModelConfig
from image_transformer.layers.layout import rows
from image_transformer.layers.linear import in_float32, linear
from image_transformer.layers.positions import sinusoids
from image_transformer.model.order import Order

GREY = 127.5


class Embedded(NamedTuple):
    inputs: Array  # [batch, positions, width]
    guess: Array  # [batch, positions, channels]: a first one, at the tokens' own values
    neighbours: Array | None = None  # [batch, positions, offsets, channels]: their values less that guess


def differences(levels: Array) -> list[Array]:
    """Differences in grey levels as network inputs: once with the small ones magnified, once to scale."""
    return [jnp.arcsinh(levels / 4) / 2, levels / 32]


class LearnedVectors(nnx.Module):
    """A table whose rows are added to the input. The paper scales them up by the root of the width."""

    def __init__(self, config: ModelConfig, count: int, rngs: nnx.Rngs) -> None:
        self.table = nnx.Param(nnx.initializers.normal(config.width**-0.5)(rngs.params(), (count, config.width)))
        self.scale = config.width**0.5 if config.style == "paper" else 1

    def __call__(self, indices: Array) -> Array:
        return self.table[indices] * self.scale


class Values(nnx.Module):
    """The paper's vector for a cell's own value: from a table for a subpixel, by a small layer for a pixel."""

    def __init__(self, config: ModelConfig, order: Order, rngs: nnx.Rngs) -> None:
        self.order, self.subpixels = order, config.subpixels
        if self.subpixels:
            init = nnx.initializers.variance_scaling(0.2, "fan_avg", "uniform")
            self.table = nnx.Param(init(rngs.params(), (order.image_shape[2] * 256, config.width)))
        else:
            self.input = linear(config, order.token_channels, config.width, rngs, bias=True)

    def __call__(self, tokens: Array, which: Array) -> Array:
        if not self.subpixels:
            return jax.nn.relu(self.input(tokens[:, which] / GREY - 1))
        channel = rows(self.order.coordinates[:, 1] % self.order.image_shape[2], which)
        return self.table[256 * channel + tokens[:, which, 0]] * self.table.shape[1] ** 0.5


class Previous(nnx.Module):
    """The paper's: the value of the cell that was drawn just before."""

    def __init__(self, config: ModelConfig, order: Order, rngs: nnx.Rngs) -> None:
        self.order, self.values = order, Values(config, order, rngs)

    def __call__(self, tokens: Array, positions: Array | None) -> Embedded:
        previous = rows(self.order.previous(), positions)  # [positions, 1]
        vectors = jnp.where(previous >= 0, self.values(tokens, previous[:, 0]), 0)
        return Embedded(vectors, jnp.full((*vectors.shape[:2], tokens.shape[2]), GREY))


class Neighbourhood(nnx.Module):
    """The fast recipe's: the known pixels nearby, as differences from the mean of the left and upper one."""

    def __init__(self, config: ModelConfig, order: Order, rngs: nnx.Rngs) -> None:
        self.order, self.colour_differences = order, config.colour_differences and order.token_channels == 3
        reach = range(-config.radius, config.radius + 1)
        earlier = [(row, column) for row in reach for column in reach if (row, column) < (0, 0)]
        self.offsets = tuple(sorted(earlier, key=lambda offset: abs(offset[0]) + abs(offset[1])))
        self.project = linear(config, (2 * len(earlier) + 1) * order.token_channels, config.width, rngs)

    def __call__(self, tokens: Array, positions: Array | None) -> Embedded:
        neighbours = rows(self.order.neighbours(self.offsets), positions)
        known = neighbours[..., None] >= 0
        levels = (tokens[:, neighbours] - GREY) * known  # [batch, positions, offsets, channels]
        base = levels[:, :, :2].sum(2) / jnp.maximum(known[:, :2].sum(1), 1)
        seen = relative = (levels - base[:, :, None]) * known
        if self.colour_differences:  # the channels are so alike that what sets them apart would be lost
            red, green, blue = jnp.unstack(relative, axis=-1)
            seen = jnp.stack([green, 4 * (red - green), 4 * (blue - green)], -1)
        features = jnp.concatenate([*differences(seen.reshape(*base.shape[:2], -1)), base / 64], -1)
        return Embedded(self.project(features), base + GREY, relative)


class AdaptiveFilter(nnx.Module):
    """Improves the guess by a weighted sum of the neighbours, with weights that the transformer gives each pixel.

    Following an edge takes the same weights at any contrast, which a network's own outputs learn only slowly.
    """

    def __init__(self, config: ModelConfig, neighbours: int, rngs: nnx.Rngs) -> None:
        self.output = linear(config, config.width, 2 * neighbours, rngs, bias=True, last=True)

    def __call__(self, hidden: Array, neighbours: Array) -> Array:
        for_brightness, for_colour = jnp.split(in_float32(self.output, hidden)[..., None] / 10, 2, -2)
        brightness = neighbours.mean(-1, keepdims=True)
        return (for_brightness * brightness + for_colour * (neighbours - brightness)).sum(2)


class Positions(nnx.Module):
    """The vector added for the cell that a token predicts, [positions, width]."""

    def __init__(self, config: ModelConfig, order: Order, rngs: nnx.Rngs) -> None:
        self.config, self.order = config, order
        if config.positions == "learned":
            self.rows, self.columns = (LearnedVectors(config, count, rngs) for count in order.grid)

    def __call__(self, positions: Array | None) -> Array:
        config = self.config
        if config.positions == "none":
            return jnp.zeros(config.width)
        if config.positions == "sinusoidal":
            return rows(sinusoids(self.order.coordinates, config.width), positions)
        row, column = rows(self.order.coordinates, positions).T
        return self.rows(row) + self.columns(column)
