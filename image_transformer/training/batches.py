"""The batch of each step, as a function of the seed and the step's number."""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from typing import Protocol

import jax
import numpy as np

from image_transformer import devices
from image_transformer.training.buckets import turn

Batch = dict[str, jax.Array]
READ_AHEAD = 4  # batches


class Examples(Protocol):
    """They may have two more attributes.

    `generated = True` says that they are made as they are asked for, and are never to be made all at once.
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
            out_shardings=devices.sharding(devices.SPLIT),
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
        indices = np.resize(indices, devices.divisible(self.batch_size))
        if self.resident is not None:
            return self.gather(self.resident, indices)
        return devices.from_hosts(self.examples[devices.own_share(indices)])
