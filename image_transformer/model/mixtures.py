"""Distributions over whole pixels, as mixtures of discretised logistics."""

import math
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from image_transformer.config import ModelConfig
from image_transformer.layers.linear import in_float32, linear
from image_transformer.model.distributions import Context, Distribution
from image_transformer.model.embedding import GREY, differences

FAR = 100.0  # where a sigmoid is 1


class Logistics(NamedTuple):
    """A mixture of logistics over grey levels. Components come first, so a CPU vectorises over the rest."""

    logits: Array  # [components, ...]
    means: Array
    log_scales: Array

    def masses(self, values: Array) -> tuple[Array, Array]:
        """Each component's exact probability together with each value's bin, as exp(exponent) / divisor.

        sigmoid(a) - sigmoid(b) = sigmoid(a) sigmoid(-b) (1 - exp(b - a)), where nothing cancels, and
        sigmoid(x) = exp(min(x, 0)) / (1 + exp(-|x|)), where nothing overflows. The end bins take the tails.
        """
        rate = jnp.exp(-jnp.clip(self.log_scales, -5, 30))
        upper = jnp.where(values == 255, FAR, (values + 0.5 - self.means) * rate)
        lower = jnp.where(values == 0, FAR, (self.means - values + 0.5) * rate)
        width = jnp.where((values == 0) | (values == 255), 0, jnp.log(-jnp.expm1(-rate)))
        above, below = jnp.minimum(upper, 0), jnp.minimum(lower, 0)
        exponents = jax.nn.log_softmax(self.logits, 0) + width + above + below
        return exponents, (1 + jnp.exp(2 * above - upper)) * (1 + jnp.exp(2 * below - lower))

    def joint(self, values: Array) -> Array:
        exponents, divisors = self.masses(values)
        return exponents - jnp.log(divisors)

    def log_mass(self, values: Array) -> Array:
        # Taken one by one, the components fuse into a single pass over the values.
        exponents, divisors = (jnp.unstack(x) for x in self.masses(values))
        largest = jax.lax.stop_gradient(reduce(jnp.maximum, exponents))
        return largest + jnp.log(sum(jnp.exp(e - largest) / d for e, d in zip(exponents, divisors, strict=True)))


class Mixture(Distribution):
    def logistics(self, context: Context, values: Array, channel: int) -> Logistics:
        raise NotImplementedError

    def log_probs(self, context: Context, values: Array, channel: int) -> Array:
        mixture = self.logistics(context, values, channel)
        return Logistics(*(parameter[..., None] for parameter in mixture)).log_mass(jnp.arange(256))

    def log_likelihood(self, context: Context, values: Array, channel: int) -> Array:
        return self.logistics(context, values, channel).log_mass(values[..., channel])


class PixelMixture(Mixture):
    """The paper's DMOL: one component is chosen for the whole pixel."""

    def __init__(self, config: ModelConfig, channels: int, rngs: nnx.Rngs) -> None:
        outputs = config.components * (1 + 2 * channels + math.comb(channels, 2))
        self.output = linear(config, config.width, outputs, rngs)

    def logistics(self, context: Context, values: Array, channel: int) -> Logistics:
        return dmol_channel(in_float32(self.output, context.hidden), values, channel)


def dmol_channel(parameters: Array, values: Array, channel: int) -> Logistics:
    """One channel of a DMOL, given the earlier ones: they move its means and reweigh its components.

    The last axis of `parameters` holds the logits, then [components, channels] of means and of log-scales, then
    [components, pairs of channels] of coefficients, all for values scaled to run from -1 to 1.
    """
    channels, pairs = values.shape[-1], math.comb(values.shape[-1], 2)
    count = parameters.shape[-1] // (1 + 2 * channels + pairs)
    logits, *groups = jnp.split(jnp.moveaxis(parameters, -1, 0), count * (1 + channels * np.arange(3)))
    means, log_scales, coefficients = (x.reshape(count, len(x) // count, *x.shape[1:]) for x in groups)
    mean = means[:, channel]
    for other in range(channel):
        mean += jnp.tanh(coefficients[:, math.comb(channel, 2) + other]) * (values[..., other] / GREY - 1)
    if channel:
        logits = dmol_channel(parameters, values, channel - 1).joint(values[..., channel - 1])
    return Logistics(logits, (mean + 1) * GREY, jnp.maximum(log_scales[:, channel], -7) + math.log(GREY))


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


class ChannelMixture(Mixture):
    """The fast recipe's: each channel has a mixture of its own."""

    def __init__(self, config: ModelConfig, channels: int, rngs: nnx.Rngs) -> None:
        self.channels = nnx.List(ChannelNetwork(config, channel, rngs) for channel in range(channels))

    def logistics(self, context: Context, values: Array, channel: int) -> Logistics:
        return self.channels[channel](context, values)
