"""Position encodings of coordinates with any number of axes."""

import jax.numpy as jnp
import numpy as np
from jax import Array


def sinusoids(coordinates: np.ndarray, width: int) -> np.ndarray:
    """The paper's signal, [tokens, width]: all the sines, then all the cosines, for each axis in turn."""
    count = width // (2 * coordinates.shape[1])
    angles = coordinates[:, :, None] * np.geomspace(1, 1e-4, count)  # [tokens, axes, count]
    signal = np.concatenate([np.sin(angles), np.cos(angles)], -1).reshape(len(coordinates), -1)
    return np.pad(signal, ((0, 0), (0, width - signal.shape[1]))).astype(np.float32)


def rotations(coordinates: np.ndarray, depth: int) -> np.ndarray:
    """Cosines and sines of the rotary angles, [tokens, 2, depth / 2]. The axes share the depth equally."""
    count = depth // (2 * coordinates.shape[1])
    angles = (coordinates[:, :, None] * 1.5 * 60 ** (-np.arange(count) / count)).reshape(len(coordinates), -1)
    return np.stack([np.cos(angles), np.sin(angles)], 1).astype(np.float32)


def rotate(x: Array, rotations: Array) -> Array:
    """Turn each head of x, [batch, tokens, heads, depth], so that scores depend on offsets alone."""
    cos, sin = rotations[:, :1], rotations[:, 1:]
    first, second = jnp.split(x, 2, -1)
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], -1).astype(x.dtype)
