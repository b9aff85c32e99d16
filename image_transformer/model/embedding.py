"""What a token is told of earlier values, and of where it is.

An embedding takes all tokens, [batch, tokens, channels], and the positions to embed, or None for all. It gives
their inputs, [batch, positions, width], and a first guess at their values, [batch, positions, channels].
"""

import jax.numpy as jnp
from flax import nnx
from jax import Array

from image_transformer.config import ModelConfig
from image_transformer.layers.positions import sinusoids
from image_transformer.layers.transformer import linear, rows
from image_transformer.model.order import Order

GREY = 127.5


def differences(levels: Array) -> list[Array]:
    """Differences in grey levels as network inputs: once with the small ones magnified, once to scale."""
    return [jnp.arcsinh(levels / 4) / 2, levels / 32]


class PreviousSubpixel(nnx.Module):
    """The paper's: a learned vector for each channel and value, moved one token later."""

    def __init__(self, config: ModelConfig, order: Order, rngs: nnx.Rngs) -> None:
        self.order = order
        init = nnx.initializers.variance_scaling(0.2, "fan_avg", "uniform")
        self.table = nnx.Param(init(rngs.params(), (order.image_shape[2] * 256, config.width)))

    def __call__(self, tokens: Array, positions: Array | None) -> tuple[Array, Array]:
        previous = self.order.previous()[:, 0]
        channel = rows(self.order.coordinates[previous, 1] % self.order.image_shape[2], positions)
        source = rows(previous, positions)
        vectors = self.table[256 * channel + tokens[:, source, 0]] * self.table.shape[1] ** 0.5
        return jnp.where(source[:, None] >= 0, vectors, 0), jnp.full((*vectors.shape[:2], 1), GREY)


class Neighbourhood(nnx.Module):
    """The fast recipe's: the known pixels nearby, as differences from the mean of the left and upper one."""

    def __init__(self, config: ModelConfig, order: Order, rngs: nnx.Rngs) -> None:
        self.order = order
        reach = range(-config.radius, config.radius + 1)
        earlier = [(row, column) for row in reach for column in reach if (row, column) < (0, 0)]
        self.offsets = tuple(sorted(earlier, key=lambda offset: abs(offset[0]) + abs(offset[1])))
        self.input = linear(config, (2 * len(earlier) + 1) * order.token_channels, config.width, rngs)

    def __call__(self, tokens: Array, positions: Array | None) -> tuple[Array, Array]:
        neighbours = rows(self.order.neighbours(self.offsets), positions)
        known = neighbours[..., None] >= 0
        levels = (tokens[:, neighbours] - GREY) * known  # [batch, positions, offsets, channels]
        base = levels[:, :, :2].sum(2) / jnp.maximum(known[:, :2].sum(1), 1)
        relative = ((levels - base[:, :, None]) * known).reshape(*base.shape[:2], -1)
        return self.input(jnp.concatenate([*differences(relative), base / 64], -1)), base + GREY


class Positions(nnx.Module):
    """The vector added for the cell that a token predicts, [positions, width]."""

    def __init__(self, config: ModelConfig, order: Order, rngs: nnx.Rngs) -> None:
        self.config, self.order = config, order
        if config.positions == "learned":
            init = nnx.initializers.normal(config.width**-0.5)
            self.rows = nnx.Param(init(rngs.params(), (order.grid[0], config.width)))
            self.columns = nnx.Param(init(rngs.params(), (order.grid[1], config.width)))

    def __call__(self, positions: Array | None) -> Array:
        config = self.config
        if config.positions == "none":
            return jnp.zeros(config.width)
        if config.positions == "sinusoidal":
            return rows(sinusoids(self.order.coordinates, config.width), positions)
        row, column = rows(self.order.coordinates, positions).T
        return (self.rows[row] + self.columns[column]) * (config.width**0.5 if config.style == "paper" else 1)
