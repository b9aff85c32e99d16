"""Which kernel takes a whole sequence."""

import jax.numpy as jnp
from jax import Array

from image_transformer import devices
from image_transformer.layers.kernels.blocked import blocked_attention
from image_transformer.layers.kernels.cudnn import fused_attention
from image_transformer.layers.patterns import Pattern


def kernel_name(dtype: jnp.dtype, relative_terms: bool) -> str:
    """The fused kernels are for half precision, and relative terms make keys longer than they allow."""
    fused = {"gpu": "cuDNN", "tpu": "splash"} if dtype == jnp.bfloat16 and not relative_terms else {}
    return fused.get(devices.platform(), "blocked")


def whole_attention(queries: Array, keys: Array, values: Array, pattern: Pattern | None) -> Array:
    """Every query of a sequence at once. With no pattern, each sees all the keys."""
    kernel = kernel_name(queries.dtype, relative_terms=keys.shape != values.shape)
    if kernel == "cuDNN":
        return fused_attention(queries, keys, values, pattern)
    if kernel == "splash" and pattern:
        from image_transformer.layers.kernels.splash import splash_attention  # slow to import

        return splash_attention(queries, keys, values, pattern)
    return blocked_attention(queries, keys, values, pattern)
