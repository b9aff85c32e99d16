"""The feed-forward network of a layer, and the token shift on its input."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from image_transformer.config import TransformerConfig
from image_transformer.layers import cache as ring
from image_transformer.layers.layout import Places
from image_transformer.layers.linear import as_matrix, linear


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
                x += as_matrix(partial(jnp.multiply, multiple), shifted(recent, neighbour))
        hidden = jax.nn.relu(self.up(x))
        return self.down(hidden if self.config.style == "paper" else jnp.square(hidden)), cache
