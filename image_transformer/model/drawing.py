"""An image model in the decoding loop: sampling, completion and upscaling are all this one function."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from image_transformer.layers.cache import LayerCache
from image_transformer.layers.sampling import Sampling, sample
from image_transformer.model.distributions import Context
from image_transformer.model.image_model import Batch, ImageModel


class ImageDecoder:
    """A model and its condition. With guidance each image runs twice: with its label, and as any class."""

    def __init__(self, model: ImageModel, batch: Batch, guidance: float | None = None) -> None:
        self.model, self.guidance, self.copies = model, guidance, 1 if guidance is None else 2
        self.passes, self.token_channels = model.order.passes, model.order.token_channels
        if guidance is not None:
            batch = {"labels": jnp.stack([batch["labels"], jnp.full_like(batch["labels"], model.any_class)], 1).ravel()}
        self.condition = model.condition(batch)

    def empty_cache(self, batch: int) -> list[LayerCache]:
        return self.model.transformer.empty_cache(self.copies * batch, self.model.layout, self.passes.shape[1])

    def stage_length(self, cache: list[LayerCache]) -> int:
        return self.model.transformer.stage_length(cache, self.model.layout)

    def start_stage(self, cache: list[LayerCache], position: Array) -> list[LayerCache]:
        return self.model.transformer.start_stage(cache, self.model.layout, position)

    def context(self, tokens: Array, positions: Array, cache: list[LayerCache]) -> tuple[Context, list[LayerCache]]:
        return self.model.context(tokens.repeat(self.copies, 0), self.condition, positions, cache)

    def channel_log_probs(self, context: Context, values: Array, channel: int) -> Array:
        log_probs = self.model.distribution.log_probs(context, values.repeat(self.copies, 0), channel)
        if self.guidance is None:
            return log_probs
        labelled, unlabelled = log_probs.reshape(len(values), 2, *log_probs.shape[1:]).swapaxes(0, 1)
        return jax.nn.log_softmax(unlabelled + self.guidance * (labelled - unlabelled))


def with_rounded_kernels(model: ImageModel) -> ImageModel:
    """Linear maps round their float32 weights when they use them. Here that is done once, not at every pass."""
    graph, kernels, *rest = nnx.split(model, nnx.PathContains("kernel"), ...)
    return nnx.merge(graph, jax.tree.map(lambda x: x.astype(model.transformer.dtype), kernels), *rest)


def draw_images(
    model: ImageModel, batch: Batch, keep_rows: ArrayLike, seed: ArrayLike, sampling: Sampling, guidance: float | None
) -> Array:
    """Draw all but the top rows of the batch's images. Its "numbers" pick each one's noise."""
    model = with_rounded_kernels(model)
    images = batch["images"].astype(jnp.int32)
    kept = model.order.to_tokens(jnp.where(jnp.arange(images.shape[1])[:, None, None] < keep_rows, images, -1))
    tokens = sample(ImageDecoder(model, batch, guidance), kept, seed, batch["numbers"], sampling)
    return model.order.to_images(tokens).astype(jnp.uint8)
