"""A value's 256 probabilities, given its token's context and the token's earlier channels. Always float32."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from image_transformer.config import ModelConfig
from image_transformer.layers.transformer import linear
from image_transformer.model.embedding import GREY, differences


class Context(NamedTuple):
    hidden: Array  # [batch, tokens, width], from the transformer
    guess: Array  # [batch, tokens, channels], from the embedding


def in_float32(layer: nnx.Linear, x: Array) -> Array:
    """The layer's product of low-precision factors, without rounding the result."""
    product = jnp.matmul(x, layer.kernel[...].astype(x.dtype), preferred_element_type=jnp.float32)
    return product if layer.bias is None else product + layer.bias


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

    def __init__(self, config: ModelConfig, rngs: nnx.Rngs) -> None:
        self.output = linear(config, config.width, 256, rngs, bias=True, last=True)

    def log_probs(self, context: Context, values: Array, channel: int) -> Array:
        return jax.nn.log_softmax(in_float32(self.output, context.hidden))


class Logistics(NamedTuple):
    """A mixture of logistics over grey levels. Components come first, so a CPU vectorises over the rest."""

    logits: Array  # [components, ...]
    means: Array
    log_scales: Array

    def log_mass(self, values: Array) -> Array:
        """The exact log-probability of each value's bin. The two end bins take the tails."""
        rate = jnp.exp(-jnp.clip(self.log_scales, -5, 7))
        upper, lower = (values + 0.5 - self.means) * rate, (values - 0.5 - self.means) * rate
        # sigmoid(a) - sigmoid(b) = sigmoid(a) sigmoid(-b) (1 - exp(b - a)), and the right side never cancels.
        log_masses = (
            jnp.where(values == 255, 0, jax.nn.log_sigmoid(upper))
            + jnp.where(values == 0, 0, jax.nn.log_sigmoid(-lower))
            + jnp.where((values == 0) | (values == 255), 0, jnp.log(-jnp.expm1(-rate)))
        )
        return jax.nn.logsumexp(log_masses + jax.nn.log_softmax(self.logits, 0), 0)


class ChannelNetwork(nnx.Module):
    """Gives one channel's mixture from the context and the pixel's earlier channels."""

    def __init__(self, config: ModelConfig, channel: int, rngs: nnx.Rngs) -> None:
        self.channel, self.components = channel, config.components
        width = config.mixture_width
        self.first = linear(config, config.width, width, rngs, bias=True)
        if channel:
            self.input = linear(config, 5 * channel - 1, width, rngs)
        self.second = linear(config, width, width, rngs)
        self.output = linear(config, width, (3 + channel) * config.components, rngs, last=True)

    def __call__(self, context: Context, values: Array) -> Logistics:
        earlier = values[..., : self.channel]
        errors = earlier - context.guess[..., : self.channel]
        hidden = self.first(context.hidden)
        if self.channel:
            sizes, contrasts = differences(jnp.abs(errors))[0], differences(jnp.diff(errors))[0]
            features = [*differences(errors), (earlier - GREY) / 64, sizes, contrasts]
            hidden += self.input(jnp.concatenate(features, -1))
        hidden = jax.nn.gelu(hidden)
        hidden += jax.nn.gelu(self.second(hidden))
        outputs = jnp.moveaxis(in_float32(self.output, hidden), -1, 0)
        logits, offsets, log_scales, *multiples = jnp.split(outputs, 3 + self.channel)

        # A channel tends to miss its guess by as much as the one before it did, so that multiple starts at 1.
        means = context.guess[..., self.channel] + 4 * offsets
        for other, multiple in enumerate(multiples):
            means += (multiple / 4 + (other == self.channel - 1)) * errors[..., other]
        spread = np.linspace(0, 2.5, self.components, dtype=np.float32)[:, None, None]
        return Logistics(logits, means, log_scales / 2 + spread)


class ChannelMixture(Distribution):
    """The fast recipe's: each channel has a mixture of logistics of its own."""

    def __init__(self, config: ModelConfig, channels: int, rngs: nnx.Rngs) -> None:
        self.channels = nnx.List(ChannelNetwork(config, channel, rngs) for channel in range(channels))

    def log_probs(self, context: Context, values: Array, channel: int) -> Array:
        mixture = self.channels[channel](context, values)
        return Logistics(*(parameter[..., None] for parameter in mixture)).log_mass(jnp.arange(256))

    def log_likelihood(self, context: Context, values: Array, channel: int) -> Array:
        return self.channels[channel](context, values).log_mass(values[..., channel])
