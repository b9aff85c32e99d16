"""Which keys a query sees. Each pattern is described once; kernels and the cache derive their masks from it."""

from dataclasses import dataclass
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

Positions = Any  # integer arrays, NumPy's or JAX's, that broadcast against each other


class Pattern(Protocol):
    @property
    def lookback(self) -> int:
        """The farthest that any key lies before its query."""

    @property
    def tile(self) -> int:
        """How many queries the blocked kernel takes together."""

    def visible(self, query: Positions, key: Positions) -> Positions: ...

    def __hash__(self) -> int: ...


@dataclass(frozen=True)
class Window:
    """A query sees the last `size` tokens, itself included. At the sequence's length this is full attention."""

    size: int

    @property
    def lookback(self) -> int:
        return self.size - 1

    @property
    def tile(self) -> int:
        # Small tiles waste fewer hidden scores; large ones multiply faster.
        return max(16, 1 << (self.size // 4).bit_length())

    def visible(self, query: Positions, key: Positions) -> Positions:
        return (key <= query) & (key > query - self.size)


@dataclass(frozen=True)
class Blocks1D:
    """The paper's 1D local attention: a query sees the block before its own, and its own up to itself."""

    length: int

    @property
    def lookback(self) -> int:
        return 2 * self.length - 1

    @property
    def tile(self) -> int:
        return self.length

    def visible(self, query: Positions, key: Positions) -> Positions:
        return (key <= query) & (key // self.length >= query // self.length - 1)


class Blocks2D:
    """The paper's 2D local attention: a query sees earlier cells of its block and of a flange around the block.

    `coordinates` is [tokens, 2], in block order. The flange lies above, to the left and to the right.
    """

    def __init__(self, coordinates: np.ndarray, block: tuple[int, int], flange: tuple[int, int]) -> None:
        self.coordinates, self.block, self.flange = coordinates, block, flange
        self.tile = int(np.minimum(block, coordinates.max(0) + 1).prod())
        tokens = np.empty(coordinates.max(0) + 1, int)
        tokens[*coordinates.T] = np.arange(len(coordinates))
        top_left = np.maximum(coordinates // block * block - flange, 0)
        self.lookback = int((np.arange(len(coordinates)) - tokens[*top_left.T]).max())

    def visible(self, query: Positions, key: Positions) -> Positions:
        arrays = jnp if isinstance(query, jax.Array) else np
        rows, columns = (arrays.asarray(axis) for axis in self.coordinates.T)
        (height, width), (above, beside) = self.block, self.flange
        top, left = rows[query] // height * height, columns[query] // width * width
        in_reach = (rows[key] >= top - above) & (columns[key] >= left - beside) & (columns[key] < left + width + beside)
        return in_reach & (key <= query)
