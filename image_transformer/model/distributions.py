"""Output distributions: a value's probabilities, given its token's context and earlier channels, in float32."""

import math
from functools import cache, reduce
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Float, Int

from image_transformer.data.alphabet import USUAL
from image_transformer.layers.primitives import Hidden, in_float32, linear
from image_transformer.messages import require
from image_transformer.model.embeddings import GREY, Guess, differences
from image_transformer.settings import Count, Part

FAR = 100.0  # where a sigmoid is 1
PixelValues = Int[Array, "batch tokens channels"]
LogProbs = Float[Array, "batch tokens levels"]
LogLikelihood = Float[Array, "batch tokens"]


class Context(NamedTuple):
    hidden: Hidden  # from the transformer
    guess: Guess  # from the embedding
    known: PixelValues | None = None  # the values that a conditioner gives outright, and -1 for the others
    estimate: Guess | None = None  # a conditioner's, which reads no earlier pixel


class Distribution(Part, nnx.Module):
    """A distribution is the model's output head. A kind overrides `log_probs`."""

    reads_guess: ClassVar[bool] = True  # without which the adaptive filter is not built
    alphabet = USUAL  # the data's, which the model sets

    def __init__(self, config: Any, channels: int, rngs: nnx.Rngs) -> None: ...

    def log_probs(self, context: Context, values: PixelValues, channel: int) -> LogProbs:
        """The log-probabilities of one channel's levels. Of `values` it may read only the earlier channels."""
        raise NotImplementedError

    def log_likelihood(self, context: Context, values: PixelValues, channel: int) -> LogLikelihood:
        """The entry of `log_probs` for the channel's own value. A kind may compute it faster alone."""
        own = values[..., channel, None] == jnp.arange(self.alphabet.levels)
        return jnp.where(own, self.log_probs(context, values, channel), 0).sum(-1)


class Categorical(Distribution, name="categorical"):
    """The paper's categorical output is a softmax over the values of a subpixel."""

    reads_guess = False

    def __init__(self, config: Any, channels: int, rngs: nnx.Rngs) -> None:
        self.output = linear(config, config.width, config.alphabet.levels, rngs, bias=True, last=True)

    def log_probs(self, context: Context, values: PixelValues, channel: int) -> LogProbs:
        return jax.nn.log_softmax(in_float32(self.output, context.hidden))

    @classmethod
    def check(cls, config: Any) -> None:
        require(
            config.part("embedding").subpixels,
            f'model.distribution = "{cls.name}" predicts one subpixel for each token, so it goes with '
            'model.embedding = "previous_subpixel".',
        )


class Logistics(NamedTuple):
    """A mixture of logistics over grey levels. Components come first, so a CPU vectorises over the rest."""

    logits: Float[Array, "components ..."]
    means: Float[Array, "components ..."]
    log_scales: Float[Array, "components ..."]

    @property
    def last(self) -> int:
        """The highest value."""
        return 255

    @property
    def rates(self) -> Array:
        """The inverse scales, within bounds that the masses and the CDF must share."""
        return jnp.exp(-jnp.clip(self.log_scales, -5, 30))

    def masses(self, values: Array) -> tuple[Array, Array]:
        """Each component's exact probability together with each value's bin, as exp(exponent) / divisor.

        sigmoid(a) - sigmoid(b) = sigmoid(a) sigmoid(-b) (1 - exp(b - a)), where nothing cancels, and
        sigmoid(x) = exp(min(x, 0)) / (1 + exp(-|x|)), where nothing overflows. The end bins take the tails.
        """
        rate = self.rates
        upper = jnp.where(values == self.last, FAR, (values + 0.5 - self.means) * rate)
        lower = jnp.where(values == 0, FAR, (self.means - values + 0.5) * rate)
        width = jnp.where((values == 0) | (values == self.last), 0, jnp.log(-jnp.expm1(-rate)))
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

    def log_probs(self) -> Float[Array, "... levels"]:
        return type(self)(*(parameter[..., None] for parameter in self)).log_mass(jnp.arange(self.last + 1))

    def ends_without_tails(self) -> Float[Array, "... levels"]:
        """What to add to the log-probabilities so that the two ends lose the tails that they take: 0 for other values.

        A component that lies mostly beyond an end does predict that value, so it keeps its excess over the rest.
        """
        weights, rates, changes = jax.nn.softmax(self.logits, 0), self.rates, []
        for beyond in (0.5 - self.means, self.means - self.last + 0.5):
            tail, further = jax.nn.sigmoid(beyond * rates), jax.nn.sigmoid((beyond - 1) * rates)
            kept, whole = ((weights * x).sum(0) + 1e-30 for x in (tail - further + (2 * further - 1).clip(0), tail))
            changes.append(jnp.log(kept / whole)[..., None])
        values = jnp.arange(self.last + 1)
        return jnp.where(values == 0, changes[0], jnp.where(values == self.last, changes[1], 0))

    def variance(self) -> Array:
        """The variance before rounding and clipping to the levels."""
        weights = jax.nn.softmax(self.logits, 0)
        offsets = self.means - (weights * self.means).sum(0)
        return (weights * (offsets**2 + (math.pi / self.rates) ** 2 / 3)).sum(0)

    def quantile(self, share: Array) -> Array:
        """The first value whose cumulative probability reaches a share, by 30 points of the CDF in place of 256."""
        weights, rates = jax.nn.softmax(self.logits, 0), self.rates
        value = jnp.zeros(share.shape)
        for stride in (16, 1):
            edges = value + (stride * np.arange(1, 16, dtype=np.float32) - 0.5).reshape(-1, *[1] * share.ndim)
            parts = zip(weights, self.means, rates, strict=True)
            below = sum(weight * jax.nn.sigmoid((edges - mean) * rate) for weight, mean, rate in parts)
            # Against the weights' own rounded sum, a share of 1 ends where the mass does.
            value += stride * (below < share * sum(weights)).sum(0)
        return jnp.minimum(value, self.last).astype(jnp.int32)


@cache
def logistics_over(levels: int) -> type[Logistics]:
    return type("Logistics", (Logistics,), {"last": levels - 1})


class Mixture(Distribution):
    """A discretised mixture of logistics, after PixelCNN++ (Salimans et al. 2017, arXiv:1701.05517)."""

    components: Count = 4
    reads_brightness = True

    def logistics(self, context: Context, values: PixelValues, channel: int) -> Logistics:
        """Both the values and the result are in grey levels, however few levels the data has."""
        raise NotImplementedError

    def over_levels(self, context: Context, values: PixelValues, channel: int) -> Logistics:
        """The same with a bin for each of the data's levels."""
        mixture, spacing = self.logistics(context, self.alphabet.greys(values), channel), self.alphabet.spacing
        if not self.alphabet.is_coarse:
            return mixture
        kind = logistics_over(self.alphabet.levels)
        return kind(mixture.logits, mixture.means / spacing, mixture.log_scales - math.log(spacing))

    def log_probs(self, context: Context, values: PixelValues, channel: int) -> LogProbs:
        return self.over_levels(context, values, channel).log_probs()

    def log_likelihood(self, context: Context, values: PixelValues, channel: int) -> LogLikelihood:
        return self.over_levels(context, values, channel).log_mass(values[..., channel])

    @classmethod
    def check(cls, config: Any) -> None:
        whole = not config.part("embedding").subpixels
        require(whole, f'model.distribution = "{cls.name}" goes with an embedding of whole pixels.')


class DMOL(Mixture, name="dmol"):
    """In the paper's mixture, as in PixelCNN++, one component is chosen for the whole pixel."""

    reads_guess = False

    def __init__(self, config: Any, channels: int, rngs: nnx.Rngs) -> None:
        outputs = self.components * (1 + 2 * channels + math.comb(channels, 2))
        self.output = linear(config, config.width, outputs, rngs)

    def logistics(self, context: Context, values: PixelValues, channel: int) -> Logistics:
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
    """This network gives one channel's mixture from the context and the pixel's earlier channels."""

    def __init__(self, config: Any, channel: int, components: int, width: int, rngs: nnx.Rngs) -> None:
        self.channel, self.components = channel, components
        self.unit = max(config.alphabet.spacing / 4, 1)  # coarser levels need longer steps and wider scales
        self.first = linear(config, config.width, width, rngs, bias=True)
        if channel:
            self.input = linear(config, 5 * channel - 1, width, rngs)
        self.second = linear(config, width, width, rngs)
        self.output = linear(config, width, (3 + channel) * components, rngs, last=True)

    def __call__(self, context: Context, values: PixelValues) -> Logistics:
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
        logits, offsets, log_scales, *coefficients = jnp.split(outputs, 3 + self.channel)

        # A channel tends to miss its guess by as much as the one before it did, so that coefficient starts at 1.
        means = context.guess[..., self.channel] + 4 * self.unit * offsets
        for other, coefficient in enumerate(coefficients):
            means += (coefficient / 4 + (other == self.channel - 1)) * errors[..., other]
        spread = np.linspace(0, 2.5, self.components, dtype=np.float32)[:, None, None] + math.log(self.unit)
        return Logistics(logits, means, log_scales / 2 + spread)


class ChannelMixture(Mixture, name="channel_mixture"):
    """In the fast recipe each channel has a mixture of its own, from a small network."""

    mixture_width: Count = 32

    def __init__(self, config: Any, channels: int, rngs: nnx.Rngs) -> None:
        sizes = self.components, self.mixture_width
        self.channels = nnx.List(ChannelNetwork(config, channel, *sizes, rngs) for channel in range(channels))

    def logistics(self, context: Context, values: PixelValues, channel: int) -> Logistics:
        return self.channels[channel](context, values)
