"""Looking inside the very pass that scores an image."""

import jax.numpy as jnp
from jax import Array

from image_transformer.layers.norms import rms_norm
from image_transformer.layers.trace import Trace
from image_transformer.model.image_model import Batch, ImageModel


def traced(model: ImageModel, batch: Batch) -> Trace:
    model.whole_pass(batch, trace=(trace := Trace()))
    return trace


def attention_weights(model: ImageModel, batch: Batch, token: Array) -> Array:
    """One token's weight on every token, [batch, layers, heads, tokens]."""
    return traced(model, batch).weights(token[None])[:, :, :, 0]


def mean_states(model: ImageModel, batch: Batch) -> Array:
    """The normalised token vectors before the first layer and after each, averaged: [batch, layers + 1, width]."""
    return jnp.stack([rms_norm(x.astype(jnp.float32)).mean(1) for x in traced(model, batch).states], 1)
