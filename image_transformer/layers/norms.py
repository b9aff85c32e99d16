"""The paper's layer norm, and the fast style's RMS norm, which learns nothing."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from image_transformer.config import TransformerConfig
from image_transformer.layers.linear import as_matrix


def rms_norm(x: Array) -> Array:
    exact = x.astype(jnp.float32)
    return (exact * jax.lax.rsqrt(jnp.square(exact).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype)


class Norm(nnx.Module):
    def __init__(self, config: TransformerConfig) -> None:
        self.learned = config.style == "paper"
        if self.learned:
            self.scale = nnx.Param(jnp.ones(config.width))
            self.bias = nnx.Param(jnp.zeros(config.width))

    def __call__(self, x: Array) -> Array:
        return as_matrix(self.layer_norm if self.learned else rms_norm, x)

    def layer_norm(self, x: Array) -> Array:
        exact = x.astype(jnp.float32)
        return (rms_norm(exact - exact.mean(-1, keepdims=True)) * self.scale + self.bias).astype(x.dtype)
