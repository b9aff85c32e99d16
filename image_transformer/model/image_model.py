"""The image model: its four parts, and what it is conditioned on, put together as a config says."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from image_transformer.config import ImageShape, ModelConfig
from image_transformer.layers.attention import Memory
from image_transformer.layers.cache import LayerCache
from image_transformer.layers.dropout import split
from image_transformer.layers.layout import Layout
from image_transformer.layers.patterns import Blocks1D, Blocks2D, Pattern, Window
from image_transformer.layers.trace import Trace
from image_transformer.layers.transformer import Transformer
from image_transformer.model.augmentation import Augmentation
from image_transformer.model.distributions import Categorical, Context, Distribution
from image_transformer.model.embedding import AdaptiveFilter, LearnedVectors, Neighbourhood, Positions, Previous
from image_transformer.model.mixtures import ChannelMixture, PixelMixture
from image_transformer.model.order import LEFT_AND_ABOVE, Order
from image_transformer.model.small_image import Encoder, Surroundings, shrink, small_shape

# Integer arrays: "images", [batch, height, width, channels], and as the model needs them "labels", [batch], and
# "sources", the small images. Without sources, the images are shrunk.
Batch = dict[str, Array]

DISTRIBUTIONS = {"categorical": Categorical, "dmol": PixelMixture, "channel_mixture": ChannelMixture}


class Condition(NamedTuple):
    """What is worked out once for each image, before any of it is drawn."""

    vectors: tuple[Array, ...] = ()  # [batch, width] each, for the label and the augmentation
    memory: list[Memory] | None = None  # of the encoded small image
    surroundings: Array | None = None


class ImageModel(nnx.Module):
    """A subclass brings parts of its own by overriding `make_patterns` or `make_distribution`."""

    def __init__(self, config: ModelConfig, image_shape: ImageShape, rngs: nnx.Rngs, classes: int = 0) -> None:
        self.config, self.any_class = config, classes  # the label after the last class, like -1, stands for none
        self.order = order = Order(config, image_shape)
        self.layout = Layout(self.make_patterns(), order.coordinates, order.neighbours(LEFT_AND_ABOVE))

        self.embedding = (Neighbourhood if config.embedding == "neighbourhood" else Previous)(config, order, rngs)
        self.positions = Positions(config, order, rngs)
        self.transformer = Transformer(config, self.layout, rngs, cross=config.encoder_layers > 0)
        self.distribution = self.make_distribution(rngs)

        # Only the channel mixture reads the guess.
        self.filters = config.adaptive_filter and config.distribution == "channel_mixture"
        if self.filters and isinstance(self.embedding, Neighbourhood):
            self.filter = AdaptiveFilter(config, len(self.embedding.offsets), rngs)
        if config.augmentation:
            self.augmentation = Augmentation(config)
        if config.conditioning == "class":
            self.labels = LearnedVectors(config, classes + (config.label_dropout > 0), rngs)
        if config.conditioning == "small_image":
            self.source_shape = small_shape(image_shape, config.upscale_factor)
            if config.encoder_layers:
                self.encoder = Encoder(config, self.source_shape, rngs)
            if config.embedding == "neighbourhood":
                self.surroundings = Surroundings(config, order, rngs)

    def make_patterns(self) -> tuple[Pattern, ...]:
        """One for each layer."""
        config, order = self.config, self.order
        full = Window(len(order))
        local: Pattern = full
        if config.attention == "blocks_1d":
            local = Blocks1D(config.block_length)
        elif config.attention == "blocks_2d":
            block, flange = (config.block_height, config.block_width), (config.flange_height, config.flange_width)
            local = Blocks2D(order.coordinates, block, flange)
        elif config.attention == "window":
            # Counted in steps, the window reaches the same rows in raster or wavefront order, at any width.
            steps, lanes = config.window_rows * order.steps_per_row + 1, order.passes.shape[1]
            local = Window(min(steps * lanes, len(order)))
        every = config.full_attention_every
        return tuple(full if every and (layer + 1) % every == 0 else local for layer in range(config.layers))

    def make_distribution(self, rngs: nnx.Rngs) -> Distribution:
        return DISTRIBUTIONS[self.config.distribution](self.config, self.order.token_channels, rngs)

    def condition(self, batch: Batch, key: Array | None = None) -> Condition:
        config = self.config
        if config.conditioning == "class":
            labels = batch["labels"]
            if key is not None and config.label_dropout:
                labels = jnp.where(jax.vmap(jax.random.uniform)(key) < config.label_dropout, self.any_class, labels)
            return Condition(vectors=(self.labels(labels),))
        if config.conditioning == "small_image":
            sources = batch["sources"] if "sources" in batch else shrink(batch["images"], config.upscale_factor)
            return Condition(
                memory=self.transformer.memory(self.encoder(sources, key)) if config.encoder_layers else None,
                surroundings=self.surroundings.levels(sources) if config.embedding == "neighbourhood" else None,
            )
        return Condition()

    def context(
        self,
        tokens: Array,  # [batch, tokens, channels]
        condition: Condition,
        positions: Array | None = None,  # of one decoding step, with its cache
        cache: list[LayerCache] | None = None,
        key: Array | None = None,
        trace: Trace | None = None,
    ) -> tuple[Context, list[LayerCache]]:
        x, guess, neighbours = self.embedding(tokens, positions)
        x += self.positions(positions)
        for vector in condition.vectors:
            x += vector[:, None]
        if condition.surroundings is not None:
            x += self.surroundings(condition.surroundings, tokens, guess, positions)
        hidden, cache = self.transformer(x, self.layout, condition.memory, positions, cache, key, trace)
        if self.filters and neighbours is not None:
            guess += self.filter(hidden, neighbours)
        return Context(hidden, guess), cache

    def whole_pass(self, batch: Batch, key: Array | None = None, trace: Trace | None = None) -> tuple[Context, Array]:
        """Every token's context at once, and the tokens. A key turns dropout and augmentation on."""
        augmentation_key, condition_key, key = split(key, 3)
        images, told = batch["images"], list[Array]()
        if augmentation_key is not None and self.config.augmentation:
            images, *told = self.augmentation(images, augmentation_key)
        condition = self.condition(batch | {"images": images}, condition_key)
        condition = condition._replace(vectors=(*condition.vectors, *told))
        tokens = self.order.to_tokens(images).astype(jnp.int32)
        return self.context(tokens, condition, key=key, trace=trace)[0], tokens

    def bits(self, batch: Batch, key: Array | None = None) -> Array:
        """The bits spent on each value, in the shape of the images."""
        context, tokens = self.whole_pass(batch, key)
        nats = [-self.distribution.log_likelihood(context, tokens, c) for c in range(tokens.shape[2])]
        return self.order.to_images(jnp.stack(nats, 2)) / math.log(2)

    def log_probs(self, batch: Batch) -> Array:
        """Each value's whole distribution, [batch, height, width, channels, 256], in natural logarithms."""
        context, tokens = self.whole_pass(batch)
        log_probs = [self.distribution.log_probs(context, tokens, c) for c in range(tokens.shape[2])]
        return self.order.to_images(jnp.stack(log_probs, 2))

    def loss(self, batch: Batch, key: Array | None = None) -> Array:
        """What training minimises, [batch]: each image's bits per dimension, unless a subclass says otherwise."""
        return self.bits(batch, key).mean((1, 2, 3))

    def loss_and_metric(self, batch: Batch, key: Array | None = None) -> tuple[Array, Array]:
        """The metric is bits per dimension under any loss. A subclass that overrides this too saves a forward pass."""
        loss = self.loss(batch, key)
        return loss, loss if type(self).loss is ImageModel.loss else ImageModel.loss(self, batch, key)
