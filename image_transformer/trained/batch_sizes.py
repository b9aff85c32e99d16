"""How many images to score or draw at once, from rough counts of the memory that one image takes."""

import math

import jax

from image_transformer import devices
from image_transformer.model.image_model import ImageModel


def for_bits(model: ImageModel) -> int:
    return that_fit(layer_bytes(model))


def for_log_probs(model: ImageModel) -> int:
    return that_fit(layer_bytes(model) + math.prod(model.order.image_shape) * distribution_bytes(model))


def for_drawing(model: ImageModel) -> int:
    lanes, config = model.order.passes.shape[1], model.config
    cache = jax.eval_shape(lambda: model.transformer.empty_cache(1, model.layout, lanes))
    # Each value has its noise and a few copies, and may have two of the 18 levels of the small image around it.
    image_bytes = 4 * math.prod(model.order.image_shape) * (4 + 36 * hasattr(model, "surroundings"))
    if devices.platform() == "cpu":  # where only what is read at every step must fit
        cache, image_bytes = [layer.nearby or layer for layer in cache], 0
    cache_bytes = sum(ring.size * ring.dtype.itemsize for ring in jax.tree.leaves(cache))
    cells = len(model.encoder.order) if config.encoder_layers else 0
    encoder_bytes = 4 * cells * (2 * config.layers * config.width + 3 * config.heads * cells)
    return that_fit(2 * cache_bytes + image_bytes + encoder_bytes + lanes * distribution_bytes(model))


def layer_bytes(model: ImageModel) -> int:
    """A layer's activations and attention scores."""
    config, reach = model.config, max(pattern.lookback for pattern in model.layout.patterns if pattern)
    return 4 * len(model.order) * (8 * config.width + 2 * config.feed_forward + 3 * config.heads * reach)


def distribution_bytes(model: ImageModel) -> int:
    return 4 * 256 * 3 * (1 if model.config.distribution == "categorical" else model.config.components)


def that_fit(image_bytes: int) -> int:
    """A power of two for each device, at least one."""
    return jax.device_count() << max((devices.spare_bytes() // image_bytes).bit_length() - 1, 0)
