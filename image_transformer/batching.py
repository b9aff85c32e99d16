"""A compiled function of batches, applied to any number of examples."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, groupby
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from image_transformer import devices

Item = TypeVar("Item")
Arrays = dict[str, np.ndarray]  # a model's batch, of any length


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def in_batches(
    function: Callable[[Any], jax.Array], read: Callable[[np.ndarray], Any], count: int, largest: int
) -> Iterator[np.ndarray]:
    """Read the examples 0 to count - 1 in equal batches, and yield the results of `function` on every host.

    The last batch is padded with repeats, whose results are dropped. A small count is rounded up to a power
    of two, so few shapes are ever compiled.
    """
    size = devices.divisible(min(largest, power_of_two(count)))
    waiting = None
    for start in range(0, count, size):
        # The next batch starts before this one is read, so the device never idles.
        own = devices.own_share(np.minimum(np.arange(start, start + size), count - 1))
        started = function(devices.from_hosts(read(own)))
        if waiting is not None:
            yield process_allgather(waiting, tiled=True)
        waiting = started
    if waiting is not None:
        yield process_allgather(waiting, tiled=True)[: count - start]


def by_length(
    function: Callable[[Any], jax.Array],
    pad: Callable[[list[Item], int], Any],
    items: Sequence[Item],
    lengths: Sequence[int],
    shortest: int,
    largest: int,
) -> Iterator[tuple[int, np.ndarray]]:
    """For items of many lengths: each one's number and result. Like ones go together, padded to a power of two."""
    order = sorted(range(len(items)), key=lengths.__getitem__)
    for length, group in groupby(order, lambda n: max(power_of_two(lengths[n]), shortest)):
        own = np.fromiter(group, int)

        def read(places: np.ndarray, own: np.ndarray = own, length: int = length) -> Any:
            return pad([items[n] for n in own[places]], length)

        yield from zip(own.tolist(), chain.from_iterable(in_batches(function, read, len(own), largest)), strict=True)


def picker(arrays: Arrays) -> Callable[[np.ndarray], Arrays]:
    return lambda indices: {name: array[indices] for name, array in arrays.items()}


def joined(
    batches: Iterator[np.ndarray], count: int, each: tuple[int, ...] = (), dtype: type = np.float32
) -> np.ndarray:
    """Like np.concatenate, without holding everything twice."""
    whole: np.ndarray = np.empty((count, *each), dtype)
    start = 0
    for batch in batches:
        whole[start : start + len(batch)] = batch
        start += len(batch)
    return whole
