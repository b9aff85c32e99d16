"""All that the layers know of a sequence's geometry: tables that were worked out once, in NumPy."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from image_transformer.layers.patterns import Pattern


@dataclass(frozen=True, eq=False)
class Layout:
    patterns: tuple[Pattern | None, ...]  # one for each layer; under None, as in an encoder, all sees all
    coordinates: np.ndarray  # [tokens, axes], for rotary and relative positions
    neighbours: np.ndarray  # [tokens, shifts]: the earlier tokens that the token shift reads, each once, or -1
    relations: int = 0  # how many kinds there are, where the tokens are a graph

    @property
    def extents(self) -> tuple[int, ...]:
        return tuple((self.coordinates.max(0) + 1).tolist())


def rows(table: np.ndarray, positions: Array | None) -> Array:
    """A table's rows for one decoding step, or all of them for the whole sequence."""
    return jnp.asarray(table) if positions is None else jnp.asarray(table)[positions]
