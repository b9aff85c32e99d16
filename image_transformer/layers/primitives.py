"""The transformer's settings, and what its layers are made of: linear maps, norms, dropout and position encodings."""

from typing import Annotated, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Float, Int, Key

from image_transformer import devices
from image_transformer.layers.functional import as_matrix, layer_norm, project, rms_norm
from image_transformer.messages import require
from image_transformer.settings import Count, Fraction, Part, Range, Table

Hidden = Float[Array, "batch tokens width"]
# Each example has a key of its own, so that no mask depends on how the batch is divided. None turns dropout off.
DropoutKey = Key[Array, " batch"] | None


class Style(Part):
    """A style gives the defaults of these switches, each of which can also be set alone."""

    norm: Literal["layer", "rms"] = "rms"  # LayerNorm, or RMSNorm with no learned scale
    activation: Literal["relu", "squared_relu", "gelu"] = "squared_relu"
    qk_norm: bool = True
    biases: bool = False  # in the feed-forward networks
    initialisation: Literal["xavier", "zero_output"] = "zero_output"
    input_dropout: bool = False


class Fast(Style, name="fast"):
    """The fast recipe's layers."""


class Paper(Style, name="paper"):
    """The layers of Parmar et al. 2018."""

    norm, activation, initialisation = "layer", "relu", "xavier"
    qk_norm, biases, input_dropout = False, True, True


class TransformerConfig(Table):
    section = "model"
    layers: Count = 2
    width: Count = 64
    heads: Count = 1
    key_value_heads: Count | None = None  # fewer than `heads` is grouped-query attention (GQA)
    head_size: Count = 32
    feed_forward: Count = 128
    style: Annotated[str, Style] = "fast"
    pre_norm: bool = True
    rotary: bool = True  # RoPE
    relative_distance: Annotated[int, Range(0)] = 0  # above 0, attention has a learned bias for offsets up to this far
    token_shift: bool = True
    macaron: bool = True
    dropout: Fraction = 0.0
    precision: Literal["mixed", "float32"] = "mixed"  # mixed is bfloat16 on an accelerator
    rematerialise: bool = False  # gradient checkpointing of each layer

    def check(self) -> None:
        require(
            self.heads % (self.key_value_heads or 1) == 0,
            f"model.heads ({self.heads}) must be a multiple of model.key_value_heads ({self.key_value_heads}).",
        )
        require(
            not self.uses_rope or self.head_size % 4 == 0,
            f"model.rotary needs a model.head_size that is a multiple of 4, not {self.head_size}.",
        )

    @property
    def switches(self) -> type[Style]:
        return self.part("style")

    @property
    def uses_rope(self) -> bool:
        """A relative bias takes the place of RoPE, since a rotated query would make it absolute."""
        return self.rotary and not self.relative_distance


class Linear(nnx.Linear):
    def __call__(self, x: Array) -> Array:  # type: ignore[override]
        return project(x.astype(self.dtype), self.kernel, self.bias)

    def of_joined(self, *parts: Array) -> Array:
        """The map of the parts side by side. A CPU does not vectorise what it computes into a concatenation."""
        if devices.platform() != "cpu":
            return self(jnp.concatenate(parts, -1))
        kernels = jnp.split(self.kernel[...], np.cumsum([part.shape[-1] for part in parts[:-1]]))
        products = (project(part.astype(self.dtype), kernel) for part, kernel in zip(parts, kernels, strict=True))
        return sum(products, jnp.asarray(0 if self.bias is None else self.bias[...], self.dtype))


def linear(
    config: TransformerConfig, inputs: int, outputs: int, rngs: nnx.Rngs, bias: bool = False, last: bool = False
) -> Linear:
    """A linear map with float32 weights, whose products are in the config's precision.

    Under "zero_output" the `last` map of a branch starts at zero, so that each layer starts as the identity.
    """
    if config.switches.initialisation == "xavier":
        init = nnx.initializers.variance_scaling(0.2, "fan_avg", "uniform")
    else:
        init = nnx.initializers.zeros if last else nnx.initializers.normal(inputs**-0.5)
    dtype = devices.compute_dtype(config.precision)
    return Linear(inputs, outputs, use_bias=bias, kernel_init=init, dtype=dtype, rngs=rngs)


def in_float32(layer: nnx.Linear, x: Float[Array, "*batch _"]) -> Float[Array, "*batch _"]:
    """The layer's product of low-precision factors, without rounding the result."""
    return project(x, layer.kernel, layer.bias, jnp.float32)


class Norm(nnx.Module):
    def __init__(self, config: TransformerConfig) -> None:
        self.learned = config.switches.norm == "layer"
        if self.learned:
            self.scale = nnx.Param(jnp.ones(config.width))
            self.bias = nnx.Param(jnp.zeros(config.width))

    def __call__(self, x: Hidden) -> Hidden:
        return as_matrix(lambda x: layer_norm(x, self.scale[...], self.bias[...]) if self.learned else rms_norm(x), x)


def dropout(x: Float[Array, "batch ..."], rate: float, key: DropoutKey) -> Float[Array, "batch ..."]:
    """The masks come from an integer hash, which costs far less than JAX's random generator."""
    if key is None or rate == 0:
        return x

    def drop(x: Array, key: Array) -> Array:
        start, salt = jax.random.key_data(key)
        bits = jax.lax.iota(jnp.uint32, x.size).reshape(x.shape) * jnp.uint32(0x9E3779B1) + start
        # The salt keeps two keys' masks from being shifted copies of each other.
        bits = (bits ^ (bits >> 16) ^ salt) * jnp.uint32(0x7FEB352D)
        bits = (bits ^ (bits >> 15)) * jnp.uint32(0x846CA68B)
        return jnp.where(bits >= jnp.uint32(int(rate * 2**32)), x / (1 - rate), 0)

    return jax.vmap(drop)(x, key)


def split_keys(key: DropoutKey, count: int) -> list[DropoutKey]:
    return [None] * count if key is None else list(jax.vmap(lambda k: jax.random.split(k, count), out_axes=1)(key))


def sinusoids(coordinates: Int[np.ndarray, "tokens axes"], width: int) -> Float[np.ndarray, "tokens width"]:
    """The paper's position encoding: all the sines, then all the cosines, for each axis in turn."""
    count = width // (2 * coordinates.shape[1])
    angles = coordinates[:, :, None] * np.geomspace(1, 1e-4, count)  # [tokens, axes, count]
    signal = np.concatenate([np.sin(angles), np.cos(angles)], -1).reshape(len(coordinates), -1)
    return np.pad(signal, ((0, 0), (0, width - signal.shape[1]))).astype(np.float32)


def rope_table(coordinates: Int[np.ndarray, "tokens axes"], head_dim: int) -> Float[np.ndarray, "tokens 2 pairs"]:
    """The cosines and sines of RoPE (Su et al. 2021, arXiv:2104.09864). The axes share a head's features equally."""
    count = head_dim // (2 * coordinates.shape[1])
    angles = (coordinates[:, :, None] * 1.5 * 60 ** (-np.arange(count) / count)).reshape(len(coordinates), -1)
    return np.stack([np.cos(angles), np.sin(angles)], 1).astype(np.float32)


def apply_rope(x: Float[Array, "batch tokens heads head_dim"], table: Float[Array, "tokens 2 pairs"]) -> Array:
    """Rotate each pair of a head's features, so that scores depend on offsets alone."""
    cos, sin = table[:, None, :1], table[:, None, 1:] * np.array([[-1], [1]], np.float32)
    halves = x.reshape(*x.shape[:-1], 2, -1)
    return (halves * cos + jnp.flip(halves, -2) * sin).reshape(x.shape).astype(x.dtype)
