"""Linear maps, with float32 weights and products in the precision of the config."""

from collections.abc import Callable

import jax.numpy as jnp
from flax import nnx
from jax import Array

from image_transformer import devices
from image_transformer.config import TransformerConfig


def as_matrix(function: Callable[[Array], Array], x: Array) -> Array:
    """Apply a function of each token. On a CPU its weights' gradients are far slower if x has more than two axes."""
    return function(x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], -1)


class Linear(nnx.Linear):
    def __call__(self, x: Array) -> Array:  # type: ignore[override]
        return as_matrix(super().__call__, x)


def linear(
    config: TransformerConfig, inputs: int, outputs: int, rngs: nnx.Rngs, bias: bool = False, last: bool = False
) -> Linear:
    """In the fast style the `last` map of a branch starts at zero, so each layer starts as the identity."""
    if config.style == "paper":
        init = nnx.initializers.variance_scaling(0.2, "fan_avg", "uniform")
    else:
        init = nnx.initializers.zeros if last else nnx.initializers.normal(inputs**-0.5)
    dtype = devices.compute_dtype(config.precision)
    return Linear(inputs, outputs, use_bias=bias, kernel_init=init, dtype=dtype, rngs=rngs)


def in_float32(layer: nnx.Linear, x: Array) -> Array:
    """The layer's product of low-precision factors, without rounding the result."""

    def apply(x: Array) -> Array:
        product = jnp.matmul(x, layer.kernel[...].astype(x.dtype), preferred_element_type=jnp.float32)
        return product if layer.bias is None else product + layer.bias

    return as_matrix(apply, x)
