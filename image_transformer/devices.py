"""Where arrays live: one mesh over the local devices, with batches split and all else copied."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import joblib
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

Tree = TypeVar("Tree")


def use_cores() -> None:
    """Make CPU cores devices, unless JAX has started or was given a count.

    XLA spreads one small operation poorly over cores; a share of the batch on each is about twice as fast.
    Every device holds a copy of the weights, hence the cap.
    """
    if jax.config.values["jax_num_cpu_devices"] < 0 and "device_count" not in os.environ.get("XLA_FLAGS", ""):
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", min(joblib.cpu_count(), 4))


def platform() -> str:
    """'cpu', 'gpu' or 'tpu'. Every choice of kernel and precision goes through here."""
    return jax.default_backend()


def compute_dtype(precision: str) -> jnp.dtype:
    # XLA has no fast bfloat16 products on a CPU.
    return jnp.dtype(jnp.bfloat16 if precision == "mixed" and platform() != "cpu" else jnp.float32)


def has_bfloat16() -> bool:
    return float(getattr(jax.local_devices()[0], "compute_capability", "inf")) >= 8


def describe() -> str:
    return f"{jax.local_device_count()} x {jax.local_devices()[0].device_kind}"


def spare_bytes() -> int:
    """What one job, such as holding the data or a cache, may take of each device's memory."""
    statistics = jax.local_devices()[0].memory_stats()
    return statistics["bytes_limit"] // 4 if statistics else 2**24  # a CPU is fastest within its caches


def sharding(*axes: str) -> NamedSharding:
    mesh = Mesh(jax.local_devices(), ("batch",), axis_types=(AxisType.Auto,))
    return NamedSharding(mesh, PartitionSpec(*axes))


def replicate(tree: Tree) -> Tree:
    return jax.device_put(tree, sharding())


def shard(tree: Tree) -> Tree:
    return jax.device_put(tree, sharding("batch"))


def divisible(size: int) -> int:
    """The smallest batch of at least this size that the devices can share equally."""
    return size + -size % jax.local_device_count()


def in_batches(function: Callable[[np.ndarray], Any], count: int, largest: int) -> Iterator[np.ndarray]:
    """Call `function` on the indices 0 to count - 1 in equal batches, and yield its results.

    The last batch is padded with repeats, whose results are dropped. A small count is rounded up to a power
    of two, so few shapes are ever compiled.
    """
    size = divisible(min(largest, 1 << (count - 1).bit_length()))
    waiting = None
    for start in range(0, count, size):
        # The next batch starts before this one is read, so the device never idles.
        started = function(np.minimum(np.arange(start, start + size), count - 1))
        if waiting is not None:
            yield np.asarray(waiting)
        waiting = started
    if waiting is not None:
        yield np.asarray(waiting)[: count - start]
