"""Embeddings: what a token is told of earlier values, and of where it is."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float, Int, Real

from image_transformer.layers.decoding import Tokens
from image_transformer.layers.patterns import StepPositions, rows
from image_transformer.layers.primitives import Hidden, TransformerConfig, in_float32, linear, sinusoids
from image_transformer.messages import require
from image_transformer.model.orders import Order
from image_transformer.settings import Count, Part

GREY = 127.5
Guess = Float[Array, "batch tokens channels"]  # a first estimate of each token's own value
Neighbours = Float[Array, "channels batch tokens offsets"]  # their values less the guess


class Embedded(NamedTuple):
    """What an embedding returns: the transformer's `inputs`, and a first `guess` at each pixel from earlier ones."""

    inputs: Hidden
    guess: Guess
    neighbours: Neighbours | None = None


class Embedding(Part, nnx.Module):
    """An embedding gives each token's input from values of earlier steps, which `order.neighbours` finds."""

    subpixels: ClassVar[bool] = False  # whether a token is one channel of a pixel, and not a whole pixel
    reads_previous: ClassVar[bool] = False  # whether it relies on the previous token alone, and makes no guess

    def __init__(self, config: Any, order: Order, rngs: nnx.Rngs) -> None: ...

    def __call__(self, tokens: Tokens, positions: StepPositions) -> Embedded:
        """Embed the tokens at `positions`, or all of them. `tokens` is always the whole sequence."""
        raise NotImplementedError

    def make_filter(self, config: Any, rngs: nnx.Rngs) -> "AdaptiveFilter | None":
        return None


def differences(levels: Array) -> list[Array]:
    """Differences in grey levels as network inputs: once with the small ones magnified, once to scale."""
    # The first is arcsinh(levels / 4) / 2, in half the time of JAX's, which guards against overflow.
    sign = jnp.where(levels < 0, -1, 1)
    return [sign * jnp.log((sign * levels + jnp.sqrt(levels**2 + 16)) / 4) / 2, levels / 32]


class LearnedVectors(nnx.Module):
    """A table whose rows are added to the input. The paper scales them up by the root of the width."""

    def __init__(self, config: TransformerConfig, count: int, rngs: nnx.Rngs) -> None:
        self.table = nnx.Param(nnx.initializers.normal(config.width**-0.5)(rngs.params(), (count, config.width)))
        self.scale = config.width**0.5 if config.switches.initialisation == "xavier" else 1

    def __call__(self, indices: Int[Array, " count"]) -> Float[Array, "count width"]:
        return self.table[indices] * self.scale


class CellValues(nnx.Module):
    """The paper's vector for a cell's own value: from a table for a subpixel, by a small layer for a pixel."""

    def __init__(self, config: Any, order: Order, rngs: nnx.Rngs) -> None:
        self.order, self.subpixels = order, config.part("embedding").subpixels
        if self.subpixels:
            init = nnx.initializers.variance_scaling(0.2, "fan_avg", "uniform")
            self.values = config.alphabet.embedded
            self.table = nnx.Param(init(rngs.params(), (order.image_shape[2] * self.values, config.width)))
        else:
            self.input = linear(config, order.token_channels, config.width, rngs, bias=True)

    def __call__(self, tokens: Tokens, which: Int[Array, " tokens"]) -> Hidden:
        if not self.subpixels:
            return jax.nn.relu(self.input(tokens[:, which] / GREY - 1))
        channel = rows(self.order.coordinates[:, 1] % self.order.image_shape[2], which)
        return self.table[self.values * channel + tokens[:, which, 0]] * self.table.shape[1] ** 0.5


class PreviousPixel(Embedding, name="previous_pixel"):
    """The paper's embedding shifts the sequence right: a token's input is the value of the cell before it."""

    reads_previous = reads_brightness = True

    def __init__(self, config: Any, order: Order, rngs: nnx.Rngs) -> None:
        require(order.passes.shape[1] == 1, f'model.embedding = "{self.name}" needs an order of one cell a step.')
        self.order, self.values = order, CellValues(config, order, rngs)

    def __call__(self, tokens: Tokens, positions: StepPositions) -> Embedded:
        previous = rows(self.order.previous(), positions)
        vectors = jnp.where(previous >= 0, self.values(tokens, previous[:, 0]), 0)
        return Embedded(vectors, jnp.full((*vectors.shape[:2], tokens.shape[2]), GREY))


class PreviousSubpixel(PreviousPixel, name="previous_subpixel"):
    subpixels, reads_brightness = True, False


class Neighbourhood(Embedding, name="neighbourhood"):
    """The fast recipe's embedding reads the known pixels nearby, as differences from the mean of the adjacent ones."""

    reads_brightness = True
    radius: Count = 2
    colour_differences: bool = True  # they are seen as green, red less green and blue less green
    adaptive_filter: bool = True

    def __init__(self, config: Any, order: Order, rngs: nnx.Rngs) -> None:
        self.order, self.offsets = order, order.within(self.radius)
        self.project = linear(config, (2 * len(self.offsets) + 1) * order.token_channels, config.width, rngs)

    def __call__(self, tokens: Real[Array, "batch length channels"], positions: StepPositions) -> Embedded:
        neighbours, adjacent = rows(self.order.neighbours(self.offsets), positions), len(self.order.adjacent())
        known = neighbours >= 0
        # Channels come first, since a CPU cannot vectorise over so short an axis.
        levels = (jnp.moveaxis(tokens, 2, 0)[..., neighbours] - GREY) * known  # [channels, batch, tokens, offsets]
        base = sum(jnp.unstack(levels[..., :adjacent], axis=-1)) / jnp.maximum(known[:, :adjacent].sum(1), 1)
        seen = relative = (levels - base[..., None]) * known
        if self.colour_differences and len(levels) == 3:  # or what sets the channels apart would be lost
            red, green, blue = relative
            seen = jnp.stack([green, 4 * (red - green), 4 * (blue - green)])
        base = jnp.moveaxis(base, 0, 2)
        magnified, plain = differences(jnp.moveaxis(seen, 0, 3).reshape(*base.shape[:2], -1))
        return Embedded(self.project.of_joined(magnified, plain, base / 64), base + GREY, relative)

    def make_filter(self, config: Any, rngs: nnx.Rngs) -> "AdaptiveFilter | None":
        return AdaptiveFilter(config, len(self.offsets), rngs) if self.adaptive_filter else None


class AdaptiveFilter(nnx.Module):
    """The filter improves the guess by a weighted sum of the neighbours, with weights from the transformer.

    Following an edge takes the same weights at any contrast, which a network's own outputs learn only slowly.
    """

    def __init__(self, config: TransformerConfig, neighbours: int, rngs: nnx.Rngs) -> None:
        self.output = linear(config, config.width, 2 * neighbours, rngs, bias=True, last=True)

    def __call__(self, hidden: Hidden, neighbours: Neighbours) -> Guess:
        for_brightness, for_colour = jnp.split(in_float32(self.output, hidden) / 10, 2, -1)
        brightness = sum(neighbours) / len(neighbours)
        terms = (for_brightness * brightness + for_colour * (channel - brightness) for channel in neighbours)
        return jnp.stack([term.sum(-1) for term in terms], -1)


class PositionEncoding(nnx.Module):
    """This vector is added for the cell that a token predicts. It is "sinusoidal", "learned" or "none"."""

    def __init__(self, config: TransformerConfig, kind: str, order: Order, rngs: nnx.Rngs) -> None:
        self.kind, self.width, self.order = kind, config.width, order
        if kind == "learned":
            self.rows, self.columns = (LearnedVectors(config, count, rngs) for count in order.grid)

    def __call__(self, positions: StepPositions) -> Float[Array, "#tokens width"]:
        if self.kind == "none":
            return jnp.zeros((1, self.width))
        if self.kind == "sinusoidal":
            return rows(sinusoids(self.order.coordinates, self.width), positions)
        row, column = rows(self.order.coordinates, positions).T
        return self.rows(row) + self.columns(column)
