"""A value's 256 probabilities, given its token's context and the token's earlier channels. Always float32."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from image_transformer.config import ModelConfig
from image_transformer.layers.linear import in_float32, linear


class Context(NamedTuple):
    hidden: Array  # [batch, tokens, width], from the transformer
    guess: Array  # [batch, tokens, channels], from the embedding


class Distribution(nnx.Module):
    def log_probs(self, context: Context, values: Array, channel: int) -> Array:
        """[batch, tokens, 256]. Of `values`, [batch, tokens, channels], it reads only earlier channels."""
        raise NotImplementedError

    def log_likelihood(self, context: Context, values: Array, channel: int) -> Array:
        """The entry of `log_probs` for the channel's own value, [batch, tokens]."""
        own = values[..., channel, None] == jnp.arange(256)
        return jnp.where(own, self.log_probs(context, values, channel), 0).sum(-1)


class Categorical(Distribution):
    """The paper's: a softmax over the 256 values of a subpixel."""

    def __init__(self, config: ModelConfig, channels: int, rngs: nnx.Rngs) -> None:
        self.output = linear(config, config.width, 256, rngs, bias=True, last=True)

    def log_probs(self, context: Context, values: Array, channel: int) -> Array:
        return jax.nn.log_softmax(in_float32(self.output, context.hidden))
