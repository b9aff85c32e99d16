"""Products, norms and ReLU as plain functions, with gradients written out where autodiff's are slow.

tests/test_gradients.py holds each to autodiff of its formula.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from image_transformer import devices

EPSILON = 1e-6  # of the norms


def as_matrix(function: Callable[[Array], Array], x: Float[Array, "*batch _"]) -> Float[Array, "*batch _"]:
    """Apply a function of each token. On a CPU its weights' gradients are far slower if x has more than two axes."""
    return function(x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], -1)


def over_tokens(first: Float[Array, "*batch tokens m"], second: Float[Array, "*batch tokens n"]) -> Array:
    """first^T second. A CPU is up to 1.5 times as fast if the narrower factor is the one that is transposed."""
    if devices.platform() == "cpu" and first.shape[-1] > second.shape[-1]:
        return jax.lax.optimization_barrier(second.mT @ first).mT
    return first.mT @ second


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def matmul(x: Array, kernel: Array, dtype: Any) -> Array:
    return jnp.matmul(x, kernel, preferred_element_type=dtype)


def matmul_backward(dtype: Any, saved: tuple[Array, Array], gradient: Array) -> tuple[Array, Array]:
    """Autodiff would take these products in the result's precision, and not in the factors'."""
    (x, kernel), gradient = saved, gradient.astype(saved[0].dtype)
    return gradient @ kernel.T, over_tokens(x, gradient)


matmul.defvjp(lambda x, kernel, dtype: (matmul.fun(x, kernel, dtype), (x, kernel)), matmul_backward)


def project(x: Array, kernel: Any, bias: Any = None, dtype: Any = None) -> Array:
    """x kernel + bias. The factors are in x's precision, and so is the result unless it is given a dtype."""

    def apply(x: Array) -> Array:
        product = matmul(x, kernel[...].astype(x.dtype), dtype)
        return product if bias is None else product + bias[...].astype(product.dtype)

    return as_matrix(apply, x)


def row_products(first: Float[Array, "*batch width"], second: Array) -> Float[Array, "*batch 1"]:
    """Each row's inner product with its counterpart, in float32."""
    if devices.platform() != "cpu":
        return (first.astype(jnp.float32) * second).sum(-1, keepdims=True)
    # A CPU's kernel library is slow on sums over arrays of many axes, and on sums that it fuses with their readers.
    # The einsum avoids the first, and a `where` that changes nothing avoids the second.
    sums = jnp.einsum("...d,...d->...", first, second, preferred_element_type=jnp.float32)[..., None]
    return jnp.where(jnp.isnan(sums), jnp.nan, sums)


@jax.custom_vjp
def rms_norm(x: Array) -> Array:
    return rms_norm_forward(x)[0]


def rms_norm_forward(x: Array) -> tuple[Array, tuple[Array, Array]]:
    scale = jax.lax.rsqrt(row_products(x, x) / x.shape[-1] + EPSILON)
    return (x * scale).astype(x.dtype), (x, scale)


def rms_norm_backward(saved: tuple[Array, Array], gradient: Array) -> tuple[Array]:
    x, scale = saved
    normed = x * scale
    return ((scale * (gradient - normed * scale * row_products(gradient, x) / x.shape[-1])).astype(x.dtype),)


rms_norm.defvjp(rms_norm_forward, rms_norm_backward)


@jax.custom_vjp
def layer_norm(x: Float[Array, "rows width"], scale: Array, bias: Array) -> Array:
    exact = x.astype(jnp.float32)
    return (rms_norm_forward(exact - exact.mean(-1, keepdims=True))[0] * scale + bias).astype(x.dtype)


def layer_norm_backward(saved: tuple[Array, Array], gradient: Array) -> tuple[Array, Array, Array]:
    """All four row means come from one pass. The barrier keeps them apart from the forward pass's single kernel."""
    x, d_result = jax.lax.optimization_barrier(saved[0]).astype(jnp.float32), gradient.astype(jnp.float32)
    d_normed = d_result * saved[1]
    mean, square, d_mean, d_product = (y.mean(-1, keepdims=True) for y in (x, x * x, d_normed, d_normed * x))
    inverse = jax.lax.rsqrt(jnp.maximum(square - mean**2, 0) + EPSILON)
    normed = (x - mean) * inverse
    d_x = inverse * (d_normed - d_mean - normed * inverse * (d_product - mean * d_mean))
    return d_x.astype(gradient.dtype), (d_result * normed).sum(0), d_result.sum(0)


layer_norm.defvjp(lambda x, scale, bias: (layer_norm.fun(x, scale, bias), (x, scale)), layer_norm_backward)


@jax.custom_jvp
def relu(x: Array) -> Array:
    return jnp.maximum(x, 0)


# cuBLAS applies ReLU within the product before it, but only if nothing else reads ReLU's input. So the gradient
# reads the result, and by `==`, since XLA rewrites `result > 0` as a test of the input.
relu.defjvps(lambda tangent, result, _: jnp.where(result == 0, 0, tangent))
