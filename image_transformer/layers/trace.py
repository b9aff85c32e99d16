"""What a pass over a whole sequence notes, layer by layer, for those who want to look inside."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from image_transformer.layers.kernels.relative import looked_up
from image_transformer.layers.patterns import Pattern


class Scoring(NamedTuple):
    """What a layer's attention gives its kernel."""

    queries: Array
    keys: Array
    pattern: Pattern | None = None
    table: Array | None = None  # of relative terms that are not already in the queries and keys

    def weights(self, tokens: Array) -> Array:
        """Of these tokens on every token, [batch, heads, tokens, all tokens]."""
        queries, others = self.queries[:, tokens] * self.queries.shape[-1] ** -0.5, jnp.arange(self.keys.shape[1])
        keys = self.keys.repeat(queries.shape[2] // self.keys.shape[2], 2)
        scores = jnp.einsum("bqhd,bkhd->bhqk", queries, keys, preferred_element_type=jnp.float32)
        if self.table is not None:
            scores += looked_up(queries, self.table, others - tokens[:, None])
        return jax.nn.softmax(scores, where=self.pattern.visible(tokens[:, None], others) if self.pattern else None)


@dataclass
class Trace:
    """Its attention is that of a sequence without padding or relations."""

    states: list[Array] = field(default_factory=list)  # the input, then each layer's output
    attention: list[Scoring] = field(default_factory=list)
    cross_attention: list[Scoring] = field(default_factory=list)

    def weights(self, tokens: Array) -> Array:
        """[batch, layers, heads, tokens, all tokens]."""
        return jnp.stack([layer.weights(tokens) for layer in self.attention], 1)
