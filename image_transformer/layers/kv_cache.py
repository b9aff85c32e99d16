"""The KV cache: ring buffers of the keys and values that a pattern can still see. Token p is in slot p % size."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int, Shaped

from image_transformer.layers.kernels import CHUNK, Keys, Values, tiling
from image_transformer.layers.patterns import Blocks1D, Pattern, listed_keys

Carry = TypeVar("Carry")
Ring = Shaped[Array, "batch size features"]


def write(ring: Ring, items: Shaped[Array, "batch tokens features"], positions: Int[Array, " tokens"]) -> Ring:
    """Position -1 gets a slot of its own past the end, where nothing is written."""
    size = ring.shape[1]
    if len(positions) == 1:  # a single lane is never unused
        return jax.lax.dynamic_update_slice_in_dim(ring, items, positions[0] % size, 1)
    slots = jnp.where(positions < 0, size + jnp.arange(len(positions)), positions % size)
    return ring.at[:, slots].set(items, mode="drop", unique_indices=True)


def read(ring: Ring, positions: Int[Array, " tokens"]) -> Shaped[Array, "batch tokens features"]:
    """A whole sequence is a ring too. Position -1 reads as zeros."""
    return jnp.where(positions[:, None] < 0, 0, ring.at[:, positions % ring.shape[1]].get(mode="promise_in_bounds"))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class KVCache:
    """Each array is [batch * kv_heads, size, head_dim]. In any other shape, XLA copies it whole at every step."""

    rings: tuple[Array, Array] | None  # keys and values; None where `nearby` is all that is needed
    # A pattern may see only a scattered part of its ring, as in 2D. This then holds what the current queries see.
    nearby: tuple[Array, Array] | None
    pattern: Pattern = field(metadata={"static": True})
    length: int = field(metadata={"static": True})

    @classmethod
    def empty(cls, rows: int, dims: tuple[int, int], dtype: Any, pattern: Pattern, length: int, lanes: int) -> Self:
        """The rings are as long as the look-back plus the widest step, rounded up to a size that kernels take well."""

        def zeros(size: int) -> tuple[Array, Array]:
            return jnp.zeros((rows, size, dims[0]), dtype), jnp.zeros((rows, size, dims[1]), dtype)

        size = min(pattern.lookback + lanes, length)
        tiled = lanes == 1 and size < length and listed_keys(pattern) is None
        seen = tiling(pattern, length).mask.shape[-1] if tiled else size
        # A 1D block then has its hidden keys last, where cuDNN can skip them.
        if type(pattern).visible is Blocks1D.visible and lanes == 1 and seen == size < length:
            return cls(None, zeros(seen), pattern, length)
        return cls(zeros(size + -size % CHUNK), zeros(seen) if seen < size else None, pattern, length)

    def update(self, keys: Keys, values: Values, positions: Array) -> tuple[Self, tuple[Array, Array], Array, Array]:
        """The cache with one step's tokens added; the keys and values to attend to; their positions; and the mask."""
        keys, values = (x.swapaxes(1, 2).reshape(-1, x.shape[1], x.shape[3]) for x in (keys, values))
        rings = self.rings and (write(self.rings[0], keys, positions), write(self.rings[1], values, positions))
        if (listed := listed_keys(self.pattern)) is not None:  # each query then has keys of its own
            assert rings
            held = jnp.asarray(listed)[positions]
            own = jax.tree.map(lambda ring: ring.at[:, held % ring.shape[1]].get(mode="promise_in_bounds"), rings)
            return replace(self, rings=rings), own, held, held >= 0
        if self.nearby is None:
            assert rings
            newest, size = positions.max(), rings[0].shape[1]
            held = newest - (newest - jnp.arange(size)) % size  # each slot's position; negative while it is empty
            return replace(self, rings=rings), rings, held, self.pattern.visible(positions[:, None], held) & (held >= 0)

        held, mask = self.seen_from(positions[0])
        slot = (held == positions[0]).argmax(keepdims=True)
        nearby = write(self.nearby[0], keys, slot), write(self.nearby[1], values, slot)
        return replace(self, rings=rings, nearby=nearby), nearby, held, mask[None]

    def enter_tile(self, position: Array) -> Self:
        """Copy out what the tile that starts at this position sees."""
        source, slots = self.rings, self.seen_from(position)[0]
        if source is None:  # then all of it is in the last tile's copy, which is one stretch of the sequence
            source, slots = self.nearby, slots - self.seen_from(jnp.maximum(position - 1, 0))[0][0]
        return replace(self, nearby=jax.tree.map(lambda x: x[:, slots % x.shape[1]], source))

    def seen_from(self, position: Array) -> tuple[Array, Array]:
        """The positions of the keys that this token's tile sees, and the token's own mask over them."""
        chunks, mask = tiling(self.pattern, self.length)
        seen = (chunks[..., None] * CHUNK + np.arange(CHUNK)).reshape(len(chunks), -1)
        tile, place = jnp.divmod(position, mask.shape[1])
        return jnp.asarray(seen)[tile], jnp.asarray(mask)[tile, place]


def for_each_pass(one_pass: Callable[[Array, Carry], Carry], passes: Array, carry: Carry, finished: Any) -> Carry:
    """Run `one_pass(positions, carry)` for each row of `passes`, and move the carry's KV caches from tile to tile.

    The passes run in stages of one tile, in loops of constant length. With a branch in their place, or a loop of
    unknown length, a GPU waits for the host after each pass. Only a `finished(carry)` that is given costs that.
    """

    def is_tiled(node: Any) -> bool:
        return isinstance(node, KVCache) and node.nearby is not None

    def stage(first: Any, count: int, carry: Carry) -> Carry:
        carry = jax.tree.map(lambda x: x.enter_tile(passes[first, 0]) if is_tiled(x) else x, carry, is_leaf=is_tiled)
        if finished is None:
            return jax.lax.fori_loop(0, count, lambda number, carry: one_pass(passes[first + number], carry), carry)
        return jax.lax.while_loop(
            lambda loop: (loop[0] < first + count) & ~finished(loop[1]),
            lambda loop: (loop[0] + 1, one_pass(passes[loop[0]], loop[1])),
            (first, carry),
        )[1]

    caches = filter(is_tiled, jax.tree.leaves(carry, is_tiled))
    size = min(math.gcd(*(tiling(c.pattern, c.length).mask.shape[1] for c in caches)) or len(passes), len(passes))
    stages, rest = divmod(len(passes), size)
    if stages > 1:
        carry = jax.lax.fori_loop(0, stages, lambda number, carry: stage(number * size, size, carry), carry)
    else:
        carry = stage(0, size, carry)
    return stage(stages * size, rest, carry) if rest else carry
