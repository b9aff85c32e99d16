"""Multi-head attention, over a whole sequence or from one decoding step to the KV cache.

`attention` is the one entry point to the kernels, and chooses among them by device, precision and pattern.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jaxtyping import Bool, Float, Int

from image_transformer import devices
from image_transformer.layers import kernels
from image_transformer.layers.functional import project, rms_norm
from image_transformer.layers.kernels import Attended, Keys, Queries, Values
from image_transformer.layers.kv_cache import KVCache
from image_transformer.layers.patterns import Layout, Pattern, StepPositions
from image_transformer.layers.primitives import Hidden, Linear, TransformerConfig, apply_rope, linear
from image_transformer.layers.relative import fold_in_bias, relative_bias, skewed_attention

Mask = Bool[Array, "batch #queries keys"] | None  # each example's own, as for padding


def attention(
    queries: Queries,
    keys: Keys,
    values: Values,
    pattern: Pattern | None = None,
    mask: Mask = None,
    relative: Float[Array, "offsets head_dim"] | None = None,
) -> Attended:
    """Every query of a sequence attends to the keys that a pattern or a mask shows it, or with neither to all."""
    if mask is not None:
        assert pattern is None, "a mask would replace the pattern"
        return kernels.dense_attention(queries, keys, values, mask)
    if relative is not None and pattern:
        return skewed_attention(queries, keys, values, pattern, relative)
    kernel = kernel_name(queries.dtype, keys.shape[-1], values.shape[-1])
    if kernel == "cuDNN":
        return kernels.cudnn_attention(queries, keys, values, pattern)
    if kernel == "splash" and pattern:
        from image_transformer.layers.splash import splash_attention  # slow to import

        return splash_attention(queries, keys, values, pattern)
    return kernels.blocked_attention(queries, keys, values, pattern)


def cached_attention(queries: Queries, keys: Array, values: Array, mask: Array, bias: Array | None = None) -> Attended:
    """One decoding step attends to the KV cache. cuDNN must take that as it is, since padding would copy it."""
    if keys.ndim == 4:  # [batch * kv_heads, queries, keys, head_dim], as each query has its own
        keys, values = (x.reshape(len(queries), -1, *x.shape[1:]).swapaxes(1, 2) for x in (keys, values))
        return kernels.heads_first_attention(queries[:, :, None], keys, values, mask[:, None])[:, :, 0]
    fits = keys.shape == values.shape and keys.shape[-1] % 8 == 0 and len(keys) <= kernels.LARGEST_CUDNN_BATCH
    if fits and bias is None and kernel_name(queries.dtype, keys.shape[-1], values.shape[-1]) == "cuDNN":
        # For one image, XLA's own fusions took a seventh less time than cuDNN on an H200.
        return kernels.cudnn_cached_attention(queries, keys, values, mask, "cudnn" if len(queries) > 1 else "xla")
    return kernels.heads_first_attention(queries, keys, values, mask, bias)


def kernel_name(dtype: Any, key_dim: int, value_dim: int) -> str:
    """The fused kernels are for half precision. A relative bias on a grid makes keys longer than values."""
    if dtype == jnp.bfloat16 and devices.platform() == "gpu" and key_dim <= kernels.LARGEST_CUDNN_HEAD:
        return "cuDNN"
    if dtype == jnp.bfloat16 and devices.platform() == "tpu" and key_dim == value_dim:
        return "splash"
    return "blocked"


class AttentionInputs(NamedTuple):
    """What a layer gave its kernel, from which its attention weights can be had."""

    queries: Array
    keys: Array
    pattern: Pattern | None = None
    relative: Array | None = None  # the table of a bias that is not already in the queries and keys

    def weights(self, tokens: Int[Array, " queries"]) -> Float[Array, "batch heads queries keys"]:
        queries, others = self.queries[:, tokens] * self.queries.shape[-1] ** -0.5, jnp.arange(self.keys.shape[1])
        keys = self.keys.repeat(queries.shape[2] // self.keys.shape[2], 2)
        scores = jnp.einsum("bqhd,bkhd->bhqk", queries, keys, preferred_element_type=jnp.float32)
        if self.relative is not None:
            scores += relative_bias(queries, self.relative, others - tokens[:, None])
        return jax.nn.softmax(scores, where=self.pattern.visible(tokens[:, None], others) if self.pattern else None)


@dataclass
class Trace:
    """A record of a forward pass, layer by layer, for those who want to look inside. It knows nothing of padding."""

    states: list[Array] = field(default_factory=list)  # the input, then each layer's output
    attention: list[AttentionInputs] = field(default_factory=list)
    cross_attention: list[AttentionInputs] = field(default_factory=list)

    def weights(self, tokens: Int[Array, " queries"]) -> Float[Array, "batch layers heads queries keys"]:
        return jnp.stack([layer.weights(tokens) for layer in self.attention], 1)


class TokenInfo(NamedTuple):
    """What every layer is told of the tokens at hand."""

    layout: Layout
    positions: StepPositions
    coordinates: Int[Array, "tokens axes"]
    neighbours: Int[Array, "tokens shifts"]
    rope: Float[Array, "tokens 2 pairs"] | None
    mask: Mask
    extras: Any  # for a subclass's own use
    trace: Trace | None


class Memory(NamedTuple):
    """What a layer's cross-attention reads of an encoder's output."""

    keys: Float[Array, "batch kv_heads keys head_dim"]
    values: Float[Array, "batch kv_heads keys head_dim"]
    mask: Mask


class Attention(nnx.Module):
    """The four projections around the heads, and QK-norm."""

    def __init__(self, config: TransformerConfig, rngs: nnx.Rngs) -> None:
        self.config, self.qk_norm = config, config.switches.qk_norm
        query_width = config.heads * config.head_size
        key_width = (config.key_value_heads or config.heads) * config.head_size
        self.query = linear(config, config.width, query_width, rngs)
        self.key = linear(config, config.width, key_width, rngs)
        self.value = linear(config, config.width, key_width, rngs)
        self.output_projection = linear(config, query_width, config.width, rngs, last=True)
        if self.qk_norm:
            self.gain = nnx.Param(jnp.ones(()))

    def queries(self, x: Hidden) -> Queries:
        return self.as_queries(self.query(x))

    def keys_and_values(self, x: Hidden) -> tuple[Keys, Values]:
        return self.as_keys(self.key(x)), self.split_heads(self.value(x))

    def as_queries(self, projected: Array) -> Queries:
        normed = self.as_keys(projected)
        return (normed * self.gain[...]).astype(normed.dtype) if self.qk_norm else normed

    def as_keys(self, projected: Array) -> Keys:
        return rms_norm(self.split_heads(projected)) if self.qk_norm else self.split_heads(projected)

    def split_heads(self, x: Array) -> Array:
        return x.reshape(*x.shape[:2], -1, self.config.head_size)

    def merge_heads(self, attended: Attended) -> Hidden:
        return self.output_projection(attended.reshape(*attended.shape[:2], -1))


class SelfAttention(Attention):
    def __init__(self, config: TransformerConfig, layout: Layout, rngs: nnx.Rngs) -> None:
        super().__init__(config, rngs)
        if config.relative_distance:
            shape = (len(layout.extents), 2 * config.relative_distance + 1, config.head_size)
            self.relative = nnx.Param(nnx.initializers.normal(config.head_size**-0.5)(rngs.params(), shape))

    def projections(self, x: Hidden, info: TokenInfo) -> tuple[Queries, Keys, Values]:
        """Over a whole sequence these are one product. A decoding step would spend longer joining the kernels."""
        layers = self.query, self.key, self.value
        # A subclass, or a layer that was swapped for another such as LoRA's, must be called as it is.
        plain = type(self) is SelfAttention and all(type(layer) is Linear and layer.bias is None for layer in layers)
        if info.positions is not None or not plain:
            return self.queries(x), *self.keys_and_values(x)
        weights = [layer.kernel[...] for layer in layers]
        ends = np.cumsum([kernel.shape[1] for kernel in weights[:2]])
        queries, keys, values = jnp.split(project(x, jnp.concatenate(weights, 1)), ends, -1)
        return self.as_queries(queries), self.as_keys(keys), self.split_heads(values)

    def __call__(
        self, x: Hidden, pattern: Pattern | None, info: TokenInfo, cache: KVCache | None
    ) -> tuple[Hidden, KVCache | None]:
        (queries, keys, values), relative = self.projections(x, info), None
        if info.rope is not None:
            queries, keys = apply_rope(queries, info.rope), apply_rope(keys, info.rope)
        if self.config.relative_distance and info.layout.skews:
            relative = self.relative[0]
        elif self.config.relative_distance:
            queries, keys = fold_in_bias(queries, keys, self.relative[...], info.coordinates, info.layout.extents)
        if info.trace:
            info.trace.attention.append(AttentionInputs(queries, keys, pattern, relative))

        if cache is None or info.positions is None:
            return self.merge_heads(attention(queries, keys, values, pattern, info.mask, relative)), cache
        cache, cached, held, mask = cache.update(keys, values, info.positions)
        bias = None if relative is None else relative_bias(queries, relative, held - info.positions[:, None])
        return self.merge_heads(cached_attention(queries, *cached, mask, bias)), cache


class CrossAttention(Attention):
    def memory(self, encoded: Hidden, mask: Mask) -> Memory:
        keys, values = self.keys_and_values(encoded)
        return Memory(keys.swapaxes(1, 2), values.swapaxes(1, 2), mask)

    def __call__(self, x: Hidden, memory: Memory, info: TokenInfo) -> Hidden:
        """Consecutive rows of x may share a row of the memory, as the beams of a search do."""
        keys, values, mask = memory
        queries = self.queries(x.reshape(len(keys), -1, x.shape[-1]))
        if info.trace:
            info.trace.cross_attention.append(AttentionInputs(queries, keys.swapaxes(1, 2)))
        if info.positions is None:
            attended = attention(queries, keys.swapaxes(1, 2), values.swapaxes(1, 2), mask=mask)
        else:
            attended = kernels.heads_first_attention(queries, keys, values, mask)
        return self.merge_heads(attended).reshape(x.shape)
