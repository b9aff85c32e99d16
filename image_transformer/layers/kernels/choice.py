"""Which kernel takes a whole sequence."""

import jax.numpy as jnp
from jax import Array

from image_transformer import devices
from image_transformer.layers.kernels.blocked import blocked_attention
from image_transformer.layers.kernels.cudnn import LARGEST_HEAD, fused_attention
from image_transformer.layers.patterns import Pattern


def kernel_name(dtype: jnp.dtype, key_depth: int, value_depth: int) -> str:
    """The fused kernels are for half precision. Relative terms make keys deeper than values."""
    if dtype == jnp.bfloat16 and devices.platform() == "gpu" and key_depth <= LARGEST_HEAD:
        return "cuDNN"
    if dtype == jnp.bfloat16 and devices.platform() == "tpu" and key_depth == value_depth:
        return "splash"
    return "blocked"


def whole_attention(queries: Array, keys: Array, values: Array, pattern: Pattern | None) -> Array:
    """Every query of a sequence at once. With no pattern, each sees all the keys."""
    kernel = kernel_name(queries.dtype, keys.shape[-1], values.shape[-1])
    if kernel == "cuDNN":
        return fused_attention(queries, keys, values, pattern)
    if kernel == "splash" and pattern:
        from image_transformer.layers.kernels.splash import splash_attention  # slow to import

        return splash_attention(queries, keys, values, pattern)
    return blocked_attention(queries, keys, values, pattern)
