"""Looking inside the very pass that scores an image."""

import jax
import jax.numpy as jnp
from jax import Array

from image_transformer.layers.sublayers import Trace, rms_norm
from image_transformer.model.image_model import Batch, ImageModel


def traced(model: ImageModel, batch: Batch) -> Trace:
    model.whole_pass(batch, trace=(trace := Trace([], [])))
    return trace


def attention_weights(model: ImageModel, batch: Batch, token: Array) -> Array:
    """One token's weight on every token, [batch, layers, heads, tokens]."""
    layers = []
    for (queries, keys), pattern in zip(traced(model, batch).queries_and_keys, model.layout.patterns, strict=True):
        heads, depth = queries.shape[2:]
        keys = keys.repeat(heads // keys.shape[2], 2)
        scores = jnp.einsum("bhd,bthd->bht", queries[:, token] * depth**-0.5, keys, preferred_element_type=jnp.float32)
        visible = pattern.visible(token, jnp.arange(keys.shape[1])) if pattern else None
        layers.append(jax.nn.softmax(scores, where=visible))
    return jnp.stack(layers, 1)


def mean_states(model: ImageModel, batch: Batch) -> Array:
    """The normalised token vectors before the first layer and after each, averaged: [batch, layers + 1, width]."""
    return jnp.stack([rms_norm(x.astype(jnp.float32)).mean(1) for x in traced(model, batch).states], 1)
