"""From noise to pixels: the image model as the decoding loop sees it, with temperature and guidance."""

from typing import Any, cast

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Float

from image_transformer.layers.decoding import Sampling, Tokens, sample
from image_transformer.layers.primitives import Linear
from image_transformer.model.conditioners import Images
from image_transformer.model.distributions import Context, Mixture
from image_transformer.model.image_model import Batch, ImageModel


class ImageDecoder:
    """The model as the decoding loop sees it. With classifier-free guidance each image runs twice."""

    def __init__(self, model: ImageModel, batch: Batch, guidance: Any = None, temperature: Any = None) -> None:
        self.temperature = temperature if has_plain_mixture(model) else None
        self.model = model = with_rounded_kernels(model)
        self.guidance, self.copies = guidance, 2 if guidance is not None and model.has_null_input else 1
        self.passes, self.token_channels = model.order.passes, model.order.token_channels
        given = model.given(batch)
        if self.copies == 2:
            pairs = {name: jnp.stack([x, model.conditioners[name].null(x)], 1) for name, x in given.items()}
            given = {name: pair.reshape(-1, *pair.shape[2:]) for name, pair in pairs.items()}
        self.condition = model.condition(given)

    def empty_cache(self, batch: int) -> Any:
        return self.model.transformer.empty_cache(self.copies * batch, self.model.layout, self.passes.shape[1])

    def context(self, tokens: Tokens, positions: Array, cache: Any) -> tuple[Any, Any]:
        return self.model.context(tokens.repeat(self.copies, 0), self.condition, positions, cache)

    def own_and_guided(self, context: Context, values: Array, channel: int) -> tuple[Array, Array]:
        log_probs, tails = self.cooled(context, values.repeat(self.copies, 0), channel)
        if self.copies == 1:
            return log_probs, log_probs + tails
        own, unconditional = log_probs.reshape(len(values), 2, *log_probs.shape[1:]).swapaxes(0, 1)
        return own, jax.nn.log_softmax(unconditional + self.guidance * (own - unconditional)) + tails

    def cooled(self, context: Context, values: Array, channel: int) -> tuple[Array, Any]:
        """The log-probabilities for a temperature to act on, and what to add to them. At 1 they are the model's own."""
        if self.temperature is None:
            return self.model.channel_log_probs(context, values, channel), 0
        mixture = cast(Mixture, self.model.distribution).over_levels(context, values, channel)
        warmth = jnp.minimum(self.temperature, 1)
        if context.estimate is not None:  # each pixel follows the last, so narrower steps alone would still drift
            estimate = context.estimate[..., channel] / self.model.config.alphabet.spacing
            pull = (1 - jnp.sqrt(warmth)) * (estimate - mixture.means)
            mixture = mixture._replace(means=mixture.means + pull)
        # An end bin holds a whole tail, so where the model is unsure, cooling would favour black and white.
        return mixture.log_probs(), (1 - warmth) * mixture.ends_without_tails()[:: self.copies]

    def channel_log_probs(self, context: Any, values: Array, channel: int) -> Float[Array, "batch lanes levels"]:
        return self.own_and_guided(context, values, channel)[1]


class AutoguidedDecoder(ImageDecoder):
    """The guide decodes alongside, with a KV cache of its own."""

    def __init__(self, model: ImageModel, batch: Batch, guidance: Any, temperature: Any = None) -> None:
        super().__init__(model, batch, guidance, temperature)
        term = model.loss_terms["autoguidance"]
        self.guide, self.weight = ImageDecoder(term.guide, batch), term.guide_weight * (guidance - 1)

    def empty_cache(self, batch: int) -> Any:
        return super().empty_cache(batch), self.guide.empty_cache(batch)

    def context(self, tokens: Tokens, positions: Array, cache: Any) -> tuple[Any, Any]:
        ours, guides = super().context(tokens, positions, cache[0]), self.guide.context(tokens, positions, cache[1])
        return (ours[0], guides[0]), (ours[1], guides[1])

    def channel_log_probs(self, context: Any, values: Array, channel: int) -> Float[Array, "batch lanes levels"]:
        own, guided = self.own_and_guided(context[0], values, channel)
        # Far out in the tails the two models differ without bound, and those values would be all that is drawn.
        gain = (own - self.guide.channel_log_probs(context[1], values, channel)).clip(-2, 2)
        return jax.nn.log_softmax(guided + self.weight * gain)


class MixtureDecoder(ImageDecoder):
    """This gives each value's mixture itself, which is sampled without working out all its probabilities."""

    def channel_log_probs(self, context: Context, values: Array, channel: int) -> Any:
        return cast(Mixture, self.model.distribution).over_levels(context, values, channel)


def with_rounded_kernels(model: ImageModel) -> ImageModel:
    """Our linear maps round their float32 weights when they use them. Here that is done once, not at every pass."""
    ours = {(*path, "kernel") for path, node in nnx.iter_graph(model) if isinstance(node, Linear)}
    graph, kernels, *rest = nnx.split(model, lambda path, _: path in ours, ...)
    return nnx.merge(graph, jax.tree.map(lambda x: x.astype(model.transformer.dtype), kernels), *rest)


def has_plain_mixture(model: ImageModel) -> bool:
    return type(model.distribution).log_probs is Mixture.log_probs


def sampling_arguments(model: ImageModel, sampling: Sampling, guidance: float) -> tuple[Sampling | None, float | None]:
    """The last two arguments of `sample_images`. One that is None compiles a faster program of its own."""
    plain = sampling == Sampling() and guidance == 1 and has_plain_mixture(model)
    return None if plain else sampling, None if guidance == 1 else float(guidance)


def sample_images(
    model: ImageModel, batch: Batch, seed: ArrayLike, sampling: Any, guidance: Any, warm_up: int | None = None
) -> Images:
    """Sample the pixels of the batch's images that its "holes" mark. Its "numbers" pick each image's noise.

    With no `sampling`, a mixture's own distribution is sampled by a short cut.
    """
    kept = model.order.to_tokens(jnp.where(batch["holes"][..., None], -1, batch["images"].astype(jnp.int32)))
    guided = AutoguidedDecoder if guidance is not None and "autoguidance" in model.loss_terms else ImageDecoder
    decoder: ImageDecoder
    if sampling is None:
        decoder = MixtureDecoder(model, batch)
    else:  # top-k of 1 is greedy too
        decoder = guided(model, batch, guidance, sampling.temperature * (sampling.top_k != 1))
    tokens = sample(decoder, kept, seed, batch["numbers"], sampling, warm_up)
    return model.order.to_images(tokens).astype(model.config.alphabet.dtype)
