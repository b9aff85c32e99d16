"""The batch of each step, as a function of the seed and the step's number."""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from typing import Protocol

import jax
import numpy as np

from image_transformer import devices

Batch = dict[str, jax.Array]
READ_AHEAD = 4  # batches


class Examples(Protocol):
    """Ones that are made as they are asked for set `generated = True`, and are then never all made at once."""

    def __len__(self) -> int: ...

    def __getitem__(self, indices: np.ndarray) -> dict[str, np.ndarray]: ...


@lru_cache(maxsize=2)
def shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


def indices_at(step: int, batch_size: int, count: int, seed: int) -> np.ndarray:
    """A stretch of the endless sequence of shuffled epochs, so no example is skipped at an epoch's end."""
    epochs, places = np.divmod(np.arange(step * batch_size, (step + 1) * batch_size), count)
    return np.concatenate([shuffled(count, seed, epoch)[places[epochs == epoch]] for epoch in np.unique(epochs)])


class Batches:
    """Batches on the devices, padded with repeats until the devices can share them equally.

    On one host, data that fits stays on the devices. Otherwise threads read each host's share ahead.
    """

    def __init__(self, examples: Examples, batch_size: int, seed: int) -> None:
        self.examples, self.batch_size, self.seed = examples, batch_size, seed
        example_bytes = sum(array.nbytes for array in examples[np.arange(1)].values())
        # A CPU's devices share the host's memory, where the data already is.
        fits = devices.platform() != "cpu" and example_bytes * len(examples) <= devices.spare_bytes()
        alone, stored = jax.process_count() == 1, not getattr(examples, "generated", False)
        self.resident = devices.replicate(examples[np.arange(len(examples))]) if fits and alone and stored else None
        self.gather = jax.jit(
            lambda arrays, indices: {name: array[indices] for name, array in arrays.items()},
            out_shardings=devices.sharding(devices.SPLIT),
        )
        self.readers = ThreadPoolExecutor(READ_AHEAD)
        self.coming: dict[int, Future[Batch]] = {}

    def __call__(self, step: int) -> Batch:
        if self.resident is not None:
            return self.gather(self.resident, self.indices(step))
        steps = range(step, step + READ_AHEAD + 1)
        self.coming = {s: self.coming.get(s) or self.readers.submit(self.read, s) for s in steps}
        return self.coming[step].result()

    def read(self, step: int) -> Batch:
        return devices.from_hosts(self.examples[devices.own_share(self.indices(step))])

    def indices(self, step: int) -> np.ndarray:
        indices = indices_at(step, self.batch_size, len(self.examples), self.seed)
        return np.resize(indices, devices.divisible(self.batch_size))
