"""All that the layers know of a sequence's geometry: tables that were worked out once, in NumPy."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from image_transformer.layers.patterns import Pattern
from image_transformer.layers.trace import Trace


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


class Places(NamedTuple):
    """Where the tokens at hand are: their rows of the layout's tables, and in an encoder each example's own links."""

    positions: Array | None  # [tokens] when decoding, with -1 in unused lanes
    length: int  # of the whole sequence
    coordinates: Array  # [tokens, axes]
    extents: tuple[int, ...]  # of each axis
    rotations: Array | None
    neighbours: Array  # [tokens, shifts]
    visible: Array | None  # [batch, tokens or 1, tokens]
    relations: Array | None  # [batch, tokens, tokens]
    trace: Trace | None
