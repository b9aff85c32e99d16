"""Examples in batches: each training step's, as a function of the seed and the step, and any number's for scoring."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from itertools import chain, groupby
from typing import Any, Protocol

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

from image_transformer import devices

Batch = dict[str, jax.Array]
READ_AHEAD = 4  # batches


class Examples(Protocol):
    """Examples are indexed by arrays of their numbers, and may have three more attributes.

    `generated = True` says that they are made as they are asked for, and are never to be made all at once.
    `endless = True` says that each epoch has new ones, whose numbers go on from `len`.
    `buckets` lists the sizes of consecutive stretches of them, each of one shape. A batch never mixes these.
    """

    def __len__(self) -> int: ...

    def __getitem__(self, indices: np.ndarray) -> dict[str, np.ndarray]: ...


class Epochs:
    """An endless sequence of shuffled epochs, so that no example is skipped at an epoch's end."""

    def __init__(self, count: int, seed: int) -> None:
        self.count = count
        self.shuffled = lru_cache(maxsize=2)(lambda epoch: np.random.default_rng([seed, epoch]).permutation(count))

    def batch(self, number: int, size: int) -> np.ndarray:
        epochs, places = np.divmod(np.arange(number * size, (number + 1) * size), self.count)
        return np.concatenate([self.shuffled(epoch)[places[epochs == epoch]] for epoch in np.unique(epochs)])


class Batches:
    """Batches on the devices, padded with repeats until the devices can share them equally.

    On one host, data that fits stays on the devices. Otherwise threads read each host's share ahead.
    """

    def __init__(self, examples: Examples, batch_size: int, seed: int) -> None:
        self.examples, self.batch_size = examples, batch_size
        self.buckets = np.array(getattr(examples, "buckets", [len(examples)]))
        self.epochs = [Epochs(count, seed) for count in self.buckets]
        example_bytes = sum(array.nbytes for array in examples[np.arange(1)].values())
        # A CPU's devices share the host's memory, where the data already is.
        fits = devices.platform() != "cpu" and example_bytes * len(examples) <= devices.spare_bytes()
        alone, stored = jax.process_count() == 1, len(self.buckets) == 1 and not getattr(examples, "generated", False)
        self.resident = devices.replicate(examples[np.arange(len(examples))]) if fits and alone and stored else None
        self.gather = jax.jit(
            lambda arrays, indices: {name: array[indices] for name, array in arrays.items()},
            out_shardings=devices.sharding(devices.SHARDED),
        )
        self.readers = ThreadPoolExecutor(READ_AHEAD)
        self.coming: dict[int, Future[Batch]] = {}

    def __call__(self, step: int) -> Batch:
        if self.resident is not None:
            return self.read(0, step)
        steps = range(step, step + READ_AHEAD + 1)
        self.coming = {s: self.coming.get(s) or self.readers.submit(self.read, *turn(s, self.buckets)) for s in steps}
        return self.coming[step].result()

    def of_each_shape(self) -> list[Batch]:
        return [self.read(bucket, 0) for bucket in range(len(self.buckets))]

    def read(self, bucket: int, number: int) -> Batch:
        indices = self.buckets[:bucket].sum() + self.epochs[bucket].batch(number, self.batch_size)
        if getattr(self.examples, "endless", False):
            indices += (
                (number * self.batch_size + np.arange(self.batch_size)) // len(self.examples) * len(self.examples)
            )
        indices = np.resize(indices, devices.divisible(self.batch_size))
        if self.resident is not None:
            return self.gather(self.resident, indices)
        return devices.from_hosts(self.examples[devices.own_share(indices)])


def padded_lengths(lengths: np.ndarray, buckets: int) -> np.ndarray:
    """Each length rounded up to one of at most `buckets` lengths, which are chosen to give the least padding."""
    distinct, counts = np.unique(lengths, return_counts=True)
    shorter = np.append(0, counts.cumsum())
    # For each number of distinct lengths, shortest first: the fewest tokens that hold them, and in which buckets.
    best: list[tuple[float, list[int]]] = [(0, []), *[(np.inf, [])] * len(distinct)]
    for _ in range(buckets):
        best[1:] = [
            min(
                (best[start][0] + (shorter[end] - shorter[start]) * length, [*best[start][1], length])
                for start in range(end)
            )
            for end, length in enumerate(distinct, 1)
        ]
    chosen = np.array(best[-1][1])
    return chosen[chosen.searchsorted(lengths)]


def turn(step: int, sizes: np.ndarray) -> tuple[int, int]:
    """Whose turn a step is, and how many turns that bucket has had. Each has its share, at even intervals."""
    had = max(step - len(sizes), 0) * sizes // sizes.sum()  # at least
    for _ in range(step - had.sum()):
        had[((had + 0.5) / sizes).argmin()] += 1
    bucket = ((had + 0.5) / sizes).argmin()
    return int(bucket), int(had[bucket])


Arrays = dict[str, np.ndarray]  # a model's batch, of any length


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def in_batches(function: Callable, read: Callable[[np.ndarray], Any], count: int, largest: int) -> Iterator[Any]:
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
        yield jax.tree.map(lambda x: x[: count - start], process_allgather(waiting, tiled=True))


def by_length(
    function: Callable, pad: Callable, items: Sequence, lengths: Sequence[int], shortest: int, largest: int
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each item's number and result. `pad(items, length)` batches those of like length, to a power of two."""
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
    """This is np.concatenate, without holding everything twice."""
    whole: np.ndarray = np.empty((count, *each), dtype)
    start = 0
    for batch in batches:
        whole[start : start + len(batch)] = batch
        start += len(batch)
    return whole
