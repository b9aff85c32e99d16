"""The image model: its parts, put together as a config says.

`ImageModel.forward` goes from pixels to their probabilities. `sampling.py` goes from noise to pixels.
"""

import math
from collections.abc import Sequence
from functools import cache, partial
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, cast

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float

from image_transformer.data.alphabet import USUAL, Alphabet
from image_transformer.data.source import ImageShape
from image_transformer.layers.attention import Memory, Trace
from image_transformer.layers.decoding import Tokens
from image_transformer.layers.patterns import Layout, Pattern, StepPositions, Window
from image_transformer.layers.primitives import DropoutKey, TransformerConfig, split_keys
from image_transformer.layers.transformer import LayerCache, Transformer
from image_transformer.messages import require
from image_transformer.model import codes, holes, super_resolution  # noqa: F401, as they define kinds
from image_transformer.model.conditioners import Augmentation, Conditioner, at
from image_transformer.model.distributions import Context, Distribution, Mixture
from image_transformer.model.embeddings import GREY, Embedding, PositionEncoding
from image_transformer.model.orders import Order
from image_transformer.model.patterns import AttentionPattern
from image_transformer.settings import NonNegative, Part, Range, Settings

Batch = dict[str, Array]  # "images", and conditioners' inputs by keyword; those that are missing are derived
PerImage = Float[Array, " batch"]
IMPOSSIBLE = 1e4  # nats; infinity would make guidance NaN


class Outputs(NamedTuple):
    """A forward pass gives these, and loss terms read them."""

    context: Context  # from which `model.distribution` gives each value's probabilities
    tokens: Tokens
    bits: Float[Array, "batch height width channels"]  # the negative log-likelihood of each value


class LossTerm(Part, nnx.Module):
    """A loss term adds to what training minimises, and may log metrics. Bits/dim is still what is validated."""

    def __init__(self, config: "ModelConfig", order: Order, rngs: nnx.Rngs) -> None: ...

    def __call__(self, model: "ImageModel", outputs: Outputs) -> PerImage:
        """The term gives what is added to each image's bits/dim."""
        return jnp.zeros(len(outputs.bits))

    def metrics(self, model: "ImageModel", outputs: Outputs) -> dict[str, PerImage]:
        """Each is logged as train_NAME and validation_NAME."""
        return {}

    @classmethod
    def check(cls, config: Any) -> None:
        own = cls.__call__ is not LossTerm.__call__ or cls.metrics is not LossTerm.metrics
        require(own, f"The loss term {cls.name} does nothing. Give it a __call__ or a metrics method.")


class BetaNLL(LossTerm, name="beta_nll"):
    """Beta-NLL (Seitzer et al. 2022) weighs each value's bits by a power of its predicted variance.

    Plain likelihood spends a small model on predicting smooth areas exactly. This spends it on edges and shapes.
    A weight does not depend on the value itself, so the true distribution is still the optimum.
    """

    beta: NonNegative = 0.5

    def __call__(self, model: "ImageModel", outputs: Outputs) -> PerImage:
        greys = model.config.alphabet.greys(outputs.tokens)
        mixtures = partial(cast(Mixture, model.distribution).logistics, outputs.context, greys)
        variances = jnp.stack([mixtures(channel).variance() for channel in range(outputs.tokens.shape[2])], 2)
        weights = (jax.lax.stop_gradient(variances).clip(1, 48**2) / 8**2) ** self.beta  # in grey levels
        return ((model.order.to_images(weights) - 1) * outputs.bits).mean((1, 2, 3))

    @classmethod
    def check(cls, config: Any) -> None:
        require(issubclass(config.part("distribution"), Mixture), "beta_nll needs a mixture as model.distribution.")


class Autoguidance(LossTerm, name="autoguidance"):
    """A small model with no class, the guide, trains beside the model. Guidance then also leads away from it.

    What the guide lacks is shape and layout, so this works without classes too (Karras et al. 2024, arXiv:2406.02507).
    """

    guide_width: Annotated[int, Range(8)] = 32
    guide_weight: NonNegative = 0.3  # for each unit of guidance above 1

    def __init__(self, config: "ModelConfig", order: Order, rngs: nnx.Rngs) -> None:
        kinds, width = [kind for kind in config.parts("conditioning") if kind.name != "class"], self.guide_width
        terms = [kind.name for kind in config.parts("loss_terms") if kind.name == "beta_nll"]
        small = {"layers": 1, "width": width, "heads": 1, "key_value_heads": None, "feed_forward": 2 * width}
        small |= {"mixture_width": width // 2, "encoder_layers": int(any(kind.cross_attends() for kind in kinds))}
        plain = {"macaron": False, "full_attention_every": 0, "dropout": 0, "augmentation": 0}
        config = config.replace(conditioning=[kind.name for kind in kinds], loss_terms=terms, **plain)
        own = {name: value for name, value in small.items() if name in config.values}
        self.guide = ImageModel(config.replace(own), order.image_shape, rngs)

    def __call__(self, model: "ImageModel", outputs: Outputs) -> PerImage:
        return self.guide.loss({"images": model.order.to_images(outputs.tokens)})


class ModelConfig(TransformerConfig):
    """The [model] table. Each kind that it chooses brings settings of its own."""

    alphabet: ClassVar[Alphabet] = USUAL  # these two follow from the [data] table
    of_patches: ClassVar[bool] = False

    order: Annotated[str, Order] = "wavefront"
    embedding: Annotated[str, Embedding] = "neighbourhood"
    positions: Literal["sinusoidal", "learned", "none"] = "learned"
    attention: Annotated[str, AttentionPattern] = "window_above"
    full_attention_every: Annotated[int, Range(0)] = 0  # every n-th layer sees all earlier tokens; 0 for none
    distribution: Annotated[str, Distribution] = "channel_mixture"
    conditioning: Annotated[str | tuple[str, ...], Conditioner] = "none"
    augmentation: NonNegative = 0.0  # the share of training images that are flipped, turned and recoloured at random
    mirror_only: bool = False  # augmentation then leaves images upright and in their own colours
    loss_terms: Annotated[str | tuple[str, ...], LossTerm] = "none"

    def check(self) -> None:
        super().check()
        require(self.augmentation <= 1, f"model.augmentation must be from 0 to 1, not {self.augmentation}.")
        require(self.positions != "sinusoidal" or self.width >= 8, "Sinusoids need a model.width of at least 8.")

    def require_fit_for_codes(self) -> None:
        for slot in self.slots():
            for kind in self.parts(slot):
                fits = not getattr(kind, "reads_brightness", False)
                require(fits, f'model.{slot} = "{kind.name}" reads values as brightness, which codes are not.')
        require(not self.augmentation, "model.augmentation turns and recolours images, which codes do not survive.")

    def __reduce__(self) -> tuple:
        return model_config, (self.alphabet, self.of_patches, self.stated)


@cache
def table_for(alphabet: Alphabet, of_patches: bool) -> type[ModelConfig]:
    """The [model] table with the defaults that suit some data."""
    if (alphabet, of_patches) == (USUAL, False):
        return ModelConfig
    # A patch may be from anywhere in a picture, and absolute positions or whole rows would tie the model to its size.
    defaults = {"positions": "none", "attention": "window_2d"} if of_patches else {}
    defaults |= {"embedding": "codes", "distribution": "codes"} if alphabet.tokens else {}
    return type("ModelConfig", (ModelConfig,), {"alphabet": alphabet, "of_patches": of_patches, **defaults})


def model_config(alphabet: Alphabet, of_patches: bool, stated: Settings) -> ModelConfig:
    """Where another kind becomes the default, the old kind's keys fall away."""
    table = table_for(alphabet, of_patches)
    return table(**{name: stated[name] for name in table.declared(stated).keys() & stated.keys()})


class Condition(NamedTuple):
    """The condition is computed once for each image, before any of it is sampled."""

    encoded: dict[str, Any]  # by each conditioner
    memory: list[Memory] | None
    augmentation: Float[Array, "batch width"] | None = None


class ImageModel(nnx.Module):
    def __init__(self, config: ModelConfig, image_shape: ImageShape, rngs: nnx.Rngs, classes: Sequence = ()) -> None:
        self.config, embedding, conditioners = config, config.part("embedding"), config.parts("conditioning")
        self.order: Order = config.part("order")(image_shape, embedding.subpixels)
        order = self.order
        self.layout = Layout(self.make_patterns(), order.coordinates, order.neighbours(order.adjacent()))

        self.embedding: Embedding = embedding(config, order, rngs)
        self.positions = PositionEncoding(config, config.positions, order, rngs)
        self.transformer = Transformer(config, self.layout, rngs, any(kind.cross_attends() for kind in conditioners))
        self.distribution = self.make_distribution(rngs)
        self.filter = self.embedding.make_filter(config, rngs) if config.part("distribution").reads_guess else None
        self.augmentation = Augmentation(config) if config.augmentation else None

        built = [kind(config, order, classes, rngs) for kind in conditioners]
        for part in (self.distribution, *built):
            part.alphabet = config.alphabet
        self.conditioners = nnx.Dict({conditioner.keyword: conditioner for conditioner in built})
        free = self.conditioners.keys() - {"images", "numbers", "holes"}
        require(len(free) == len(built), "Each conditioner needs a keyword of its own, not images, numbers or holes.")
        self.loss_terms = nnx.Dict({kind.name: kind(config, order, rngs) for kind in config.parts("loss_terms")})
        # Every array in a module is trained, which would silently change one that is meant as a constant.
        arrays = [".".join(map(str, path)) for path, _ in nnx.to_flat_state(nnx.state(self, nnx.Not(nnx.Param)))]
        require(not arrays, f"{''.join(arrays[:1])} is no nnx.Param. A part holds only weights, and no other array.")

    def make_patterns(self) -> tuple[Pattern, ...]:
        """Each layer's attention pattern."""
        local, every = self.config.part("attention")(self.order), self.config.full_attention_every
        full = Window(len(self.order))
        return tuple(full if every and (layer + 1) % every == 0 else local for layer in range(self.config.layers))

    def make_distribution(self, rngs: nnx.Rngs) -> Distribution:
        return self.config.part("distribution")(self.config, self.order.token_channels, rngs)

    def forward(self, batch: Batch, key: DropoutKey = None, trace: Trace | None = None) -> Outputs:
        """The forward pass scores every value at once. A key turns dropout and augmentation on."""
        augmentation_key, condition_key, key = split_keys(key, 3)
        images, augmentation = batch["images"], None
        if self.augmentation and augmentation_key is not None:
            images, augmentation = self.augmentation(images, augmentation_key)
        condition = self.condition(batch | {"images": images}, condition_key)._replace(augmentation=augmentation)
        tokens = self.order.to_tokens(images).astype(jnp.int32)
        context, _ = self.context(tokens, condition, key=key, trace=trace)
        nats = [-self.distribution.log_likelihood(context, tokens, channel) for channel in range(tokens.shape[2])]
        bits = jnp.stack(nats, 2) / math.log(2)
        if (known := context.known) is not None:
            bits = jnp.where(known < 0, bits, jnp.where(known == tokens, 0, IMPOSSIBLE / math.log(2)))
        return Outputs(context, tokens, self.order.to_images(bits))

    def context(
        self,
        tokens: Tokens,
        condition: Condition,
        positions: StepPositions = None,
        cache: list[LayerCache] | None = None,
        key: DropoutKey = None,
        trace: Trace | None = None,
    ) -> tuple[Context, list[LayerCache]]:
        """The embedding and the transformer, over all tokens or over one decoding step's with the KV cache."""
        tokens = self.config.alphabet.greys(tokens)
        parts = [(self.conditioners[keyword], encoded) for keyword, encoded in condition.encoded.items()]
        estimate = next((x for part, encoded in parts if (x := part.estimate(encoded)) is not None), None)
        x, guess, neighbours = self.embedding(tokens if estimate is None else tokens - estimate + GREY, positions)
        if estimate is not None:
            guess += (estimate := at(estimate, positions)) - GREY
        x += self.positions(positions)
        for keyword, encoded in condition.encoded.items():
            if (added := self.conditioners[keyword](encoded, tokens, guess, positions)) is not None:
                require(added.ndim == 3, f"The conditioner of {keyword} must add [batch, tokens or 1, width].")
                x += added
        if condition.augmentation is not None:
            x += condition.augmentation[:, None]
        hidden, cache = self.transformer(x, self.layout, condition.memory, positions, cache, key, trace)
        corrections = [part.correction(encoded, tokens, guess, positions, hidden) for part, encoded in parts]
        corrections += [self.filter(hidden, neighbours)] if self.filter and neighbours is not None else []
        known = next((x for part, encoded in parts if (x := part.known(encoded, positions)) is not None), None)
        return Context(hidden, sum((x for x in corrections if x is not None), guess), known, estimate), cache

    def channel_log_probs(self, context: Context, values: Array, channel: int) -> Float[Array, "batch tokens levels"]:
        """A value that the model is given is certain."""
        log_probs = self.distribution.log_probs(context, values, channel)
        levels = self.config.alphabet.levels
        require(
            log_probs.shape[-1] == levels,
            f"The distribution must give {levels} log-probabilities, as data.levels says.",
        )
        if context.known is None:
            return log_probs
        known = context.known[..., channel, None]
        return jnp.where(known < 0, log_probs, jnp.where(known == jnp.arange(levels), 0, -IMPOSSIBLE))

    @property
    def has_null_input(self) -> bool:
        """Whether classifier-free guidance has anything to compare. Without classes, every label is "any"."""
        return any(part.guides and getattr(part, "classes", True) for part in self.conditioners.values())

    @property
    def cost_per_value(self) -> float:
        """A token costs as much with one channel as with three, so fewer grey images make a CPU's microbatch."""
        return max(3 / self.order.token_channels, 1)

    @property
    def can_be_guided(self) -> bool:
        return self.has_null_input or "autoguidance" in self.loss_terms

    def given(self, batch: Batch, key: DropoutKey = None) -> Batch:
        """Each conditioner's input: the batch's own, or else the one that belongs to its images."""

        def derived(part: Conditioner) -> Array:
            return part.derive(batch["images"]) if key is None else part.derive_at_random(batch["images"], key)

        return {
            name: batch[name] if name in batch else derived(part) for name, part in sorted(self.conditioners.items())
        }

    def condition(self, batch: Batch, key: DropoutKey = None) -> Condition:
        given = self.given(batch, key)
        keys = [key] if len(given) == 1 else split_keys(key, len(given))
        encoded = {name: self.conditioners[name].encode(given[name], keys[n]) for n, name in enumerate(given)}
        memories = [tokens for name in given if (tokens := self.conditioners[name].memory(encoded[name])) is not None]
        return Condition(encoded, self.transformer.memory(jnp.concatenate(memories, 1)) if memories else None)

    def bits(self, batch: Batch, key: DropoutKey = None) -> Float[Array, "batch height width channels"]:
        return self.forward(batch, key).bits

    def log_probs(self, batch: Batch) -> Float[Array, "batch height width channels levels"]:
        """Each value's whole distribution, in natural logarithms."""
        context, tokens, _ = self.forward(batch)
        log_probs = [self.channel_log_probs(context, tokens, channel) for channel in range(tokens.shape[2])]
        return self.order.to_images(jnp.stack(log_probs, 2))

    def objective(self, batch: Batch, key: DropoutKey = None) -> dict[str, PerImage]:
        """The "loss", which is bits/dim and any loss terms; the "metric", which is bits/dim; and the terms' metrics."""
        outputs = self.forward(batch, key)
        values = dict.fromkeys(("loss", "metric"), outputs.bits.mean((1, 2, 3)))
        for _, part in sorted(self.conditioners.items()):
            if (own := part.loss(self.order.to_images(outputs.tokens))) is not None:
                values["loss"] += own
        for name, term in sorted(self.loss_terms.items()):
            added, metrics = term(self, outputs), term.metrics(self, outputs)
            each = all(jnp.shape(value) == values["loss"].shape for value in (added, *metrics.values()))
            require(each, f"The loss term {name} and its metrics must each give one number for each image.")
            taken = ", ".join(metrics.keys() & {*values, "bits_per_dim"})
            require(not taken, f"The loss term {name} logs {taken}, which is taken. Give its metric another name.")
            values |= {"loss": values["loss"] + added, **metrics}
        return values

    def loss(self, batch: Batch, key: DropoutKey = None) -> PerImage:
        return self.objective(batch, key)["loss"]

    def loss_and_metrics(self, batch: Batch, key: DropoutKey = None) -> dict[str, PerImage]:
        """The trainer calls this. A subclass that overrides `loss` changes what is minimised, but not the metric."""
        own = {} if type(self).loss is ImageModel.loss else {"loss": self.loss(batch, key)}
        return self.objective(batch, key) | own
