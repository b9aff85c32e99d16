"""Which keys a query sees. Each pattern is described once; kernels and the cache derive their masks from it."""

from dataclasses import dataclass
from typing import Any, Protocol

Positions = Any  # integer arrays, NumPy's or JAX's, that broadcast against each other


class Pattern(Protocol):
    @property
    def lookback(self) -> int:
        """The farthest that any key lies before its query."""

    @property
    def tile(self) -> int:
        """How many queries the blocked kernel takes together."""

    def visible(self, query: Positions, key: Positions) -> Positions: ...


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
