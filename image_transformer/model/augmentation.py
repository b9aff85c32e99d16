"""Conditioned augmentation (Jun et al. 2020): train on transformed images, and tell the model which transformation."""

from itertools import permutations

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from image_transformer.config import ModelConfig

CHANNEL_ORDERS = np.array(list(permutations(range(3))))  # the first changes nothing
TRAITS = 3 + len(CHANNEL_ORDERS) - 1


def transform(image: Array, key: Array, share: float) -> tuple[Array, Array]:
    """Perhaps mirror, flip, transpose and recolour one image. The first three make up every quarter turn.

    Also gives which were applied, [TRAITS], all false for the image as it was.
    """
    (height, width, channels), (chosen, *draws, colours) = image.shape, jax.random.uniform(key, (5,))
    mirror, flip, transpose = (jnp.array(draws) < 0.5) & (chosen < share) & np.array([True, True, height == width])
    order = jnp.where((chosen < share) & (channels == 3), (colours * len(CHANNEL_ORDERS)).astype(int), 0)
    image = jnp.where(mirror, image[:, ::-1], image)
    image = jnp.where(flip, image[::-1], image)
    if height == width:
        image = jnp.where(transpose, image.swapaxes(0, 1), image)
    if channels == 3:
        image = image[..., jnp.asarray(CHANNEL_ORDERS)[order]]
    return image, jnp.append(jnp.array([mirror, flip, transpose]), order == np.arange(1, len(CHANNEL_ORDERS)))


class Augmentation(nnx.Module):
    """Untouched images get a vector of zeros, so scoring and sampling need not know of this at all."""

    def __init__(self, config: ModelConfig) -> None:
        self.share, self.table = config.augmentation, nnx.Param(jnp.zeros((TRAITS, config.width)))

    def __call__(self, images: Array, key: Array) -> tuple[Array, Array]:
        """The new images, and the vector that tells the model of each one's change, [batch, width]."""
        images, traits = jax.vmap(transform, (0, 0, None))(images, key, self.share)
        return images, traits @ self.table[...]
