"""A sequence's geometry as the layers know it: which keys each query sees, and tables worked out once in NumPy.

A pattern is described once, by `visible`. Every kernel and the KV cache derive their masks from that.
"""

from dataclasses import dataclass
from functools import lru_cache
from numbers import Integral
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int

from image_transformer.messages import UserError, require

Positions = Any  # integer arrays, NumPy's or JAX's, that broadcast against each other
StepPositions = Int[Array, " tokens"] | None  # one decoding step's, with -1 in unused lanes, or None for all
CHECKED_PAIRS = 2**24  # of a query and a key, which is all of them up to 4,096 tokens


class Pattern(Protocol):
    @property
    def lookback(self) -> int:
        """The farthest that any key lies before its query. It sizes the KV cache."""

    @property
    def tile(self) -> int:
        """How many queries the blocked kernel takes together."""

    def visible(self, query: Positions, key: Positions) -> Positions:
        """The mask: whether the query at each position attends to the key at the other."""

    def __hash__(self) -> int: ...


@dataclass(frozen=True)
class Window:
    """A sliding window: a query sees the last `size` tokens, itself included."""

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


def listed_keys(pattern: Pattern) -> Int[np.ndarray, "tokens keys"] | None:
    """A pattern of a few scattered keys may list each query's, with -1 for none. Decoding then reads only those."""
    return getattr(pattern, "listed_keys", None)


def checked_mask(pattern: Pattern, query: np.ndarray, key: np.ndarray) -> np.ndarray:
    """The pattern's mask. One that would leak the future, or that the KV cache could not follow, is refused."""
    mask, name = np.asarray(pattern.visible(query, key)), type(pattern).__name__
    require(mask.dtype == bool, f"{name}.visible must give booleans, not {mask.dtype}.")
    faults = {
        "sees the future": mask & (key > query),
        f"sees beyond its lookback of {pattern.lookback}": mask & (key < query - pattern.lookback),
        "hides a token from itself": ~mask & (key == query),
    }
    for fault, where in faults.items():
        if where.any():
            first = [np.broadcast_to(x, where.shape).flat[where.argmax()] for x in (query, key)]
            raise UserError(f"The attention pattern {name} {fault}, at query {first[0]} and key {first[1]}.")
    return mask


@lru_cache
def check_pattern(pattern: Pattern, length: int) -> None:
    """In a long sequence this tries a sample of the queries. The blocked kernel checks the rest as it tiles."""
    name, sizes = type(pattern).__name__, (pattern.lookback, pattern.tile)
    require(all(isinstance(size, Integral) for size in sizes), f"{name}.lookback and .tile must be whole numbers.")
    try:
        jax.eval_shape(pattern.visible, np.zeros(1, np.int32), np.zeros(1, np.int32))
    except TypeError as error:
        raise UserError(f"{name}.visible must take JAX arrays too: use &, | and ~, not `if` or NumPy.") from error
    queries = np.sort(np.random.default_rng(0).permutation(length)[: CHECKED_PAIRS // length + 1])
    checked_mask(pattern, queries[:, None].astype(np.int32), np.arange(length, dtype=np.int32))


@dataclass(frozen=True, eq=False)
class Layout:
    patterns: tuple[Pattern | None, ...]  # one for each layer; under None, as in an encoder, all sees all
    coordinates: Int[np.ndarray, "tokens axes"]  # for RoPE and relative positions
    neighbours: Int[np.ndarray, "tokens shifts"]  # the tokens that the token shift reads, or -1

    def __post_init__(self) -> None:
        for pattern in filter(None, self.patterns):
            check_pattern(pattern, len(self))
        earlier = (self.neighbours < np.arange(len(self))[:, None]).all()
        require(earlier or not any(self.patterns), "In a causal model the token shift may read only earlier tokens.")

    def __len__(self) -> int:
        return len(self.coordinates)

    @property
    def extents(self) -> tuple[int, ...]:
        return tuple((self.coordinates.max(0) + 1).tolist())

    @property
    def skews(self) -> bool:
        """A relative bias is skewed along a sequence that is read in order, and otherwise folded into the keys."""
        return len(self.extents) == 1 and self.patterns[0] is not None


def rows(table: np.ndarray, positions: Array | None) -> Array:
    """A table's rows for one decoding step, or all of them for the whole sequence."""
    return jnp.asarray(table) if positions is None else jnp.asarray(table)[positions]
