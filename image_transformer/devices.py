"""Where arrays live: one mesh over the devices of all hosts, along which batches are split."""

import contextlib
import os
import sys
import timeit
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import joblib
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from image_transformer.messages import UserError

__all__ = ["platform"]

Tree = TypeVar("Tree")
AXIS = "devices"
REPLICATED, SHARDED = PartitionSpec(), PartitionSpec(AXIS)


def use_cores() -> None:
    """Make CPU cores devices, unless JAX has started or was given a count.

    XLA spreads one small operation poorly over cores; a share of the batch on each is about twice as fast.
    Every device holds a copy of the weights, hence the cap.
    """
    if jax.config.values["jax_num_cpu_devices"] < 0 and "device_count" not in os.environ.get("XLA_FLAGS", ""):
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", min(joblib.cpu_count(), 4))


def platform() -> str:
    """The platform is 'cpu', 'gpu' or 'tpu'. Every choice of kernel and precision goes through here."""
    return jax.default_backend()


def has_bfloat16() -> bool:
    """Whether bfloat16 products are fast: on a TPU, and on NVIDIA's GPUs from Ampere on."""
    capability = getattr(jax.local_devices()[0], "compute_capability", "inf")
    return platform() != "cpu" and not capability.startswith("gfx") and float(capability) >= 8  # AMD's have no cuDNN


def compute_dtype(precision: str) -> jnp.dtype:
    return jnp.dtype(jnp.bfloat16 if precision == "mixed" and has_bfloat16() else jnp.float32)


@contextlib.contextmanager
def matmul_precision(precision: str) -> Iterator[None]:
    """Programs are traced in this context. Left alone, an accelerator rounds float32 factors to TF32 or bfloat16."""
    exact = precision == "float32" and platform() != "cpu"
    with jax.default_matmul_precision("highest") if exact else contextlib.nullcontext():
        yield


def describe() -> str:
    hosts = f" of {jax.process_count()} hosts" if jax.process_count() > 1 else ""
    return f"{jax.device_count()} x {jax.local_devices()[0].device_kind}{hosts}"


def memory_limit() -> int:
    """The bytes that JAX may take of each accelerator, or the machine's memory for a CPU."""
    if platform() == "cpu":
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 12 * 10**9)  # some allocators do not say


def peak_bytes() -> int:
    """The most that one accelerator has held, or on a CPU the whole process."""
    if statistics := jax.local_devices()[0].memory_stats():
        return statistics["peak_bytes_in_use"]
    import resource  # Windows lacks it

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def spare_bytes() -> int:
    """What one job, such as holding the data or a KV cache, may take of each device's memory."""
    return 2**24 if platform() == "cpu" else memory_limit() // 4  # a CPU is fastest within its caches


@cache
def matmul_rate(precision: str, tries: int = 8) -> float:
    """The FLOP/s that all the devices reach in large matrix products, against which utilisation (MFU) is counted."""
    side = 1024 if jax.default_backend() == "cpu" else 8192
    random = np.random.default_rng(0).standard_normal((side, side), np.float32).astype(compute_dtype(precision))
    matrices, multiply = from_hosts(np.stack([random] * jax.local_device_count())), jax.jit(jnp.matmul)
    fastest = min(timeit.repeat(lambda: multiply(matrices, matrices).block_until_ready(), number=1, repeat=tries))
    return 2 * jax.device_count() * side**3 / fastest


def is_out_of_memory(error: Exception) -> bool:
    return "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)


@contextlib.contextmanager
def if_memory_runs_out(advice: str) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # JAX raises the second when it places an array
        if not is_out_of_memory(error):
            raise
        raise UserError(f"The device ran out of memory. {advice}") from error


def mesh() -> Mesh:
    """Each host's devices stand together, so its share of a batch is one stretch."""
    return Mesh(sorted(jax.devices(), key=lambda device: device.process_index), (AXIS,), axis_types=(AxisType.Auto,))


def sharding(spec: PartitionSpec = REPLICATED) -> NamedSharding:
    return NamedSharding(mesh(), spec)


def replicate(tree: Tree) -> Tree:
    return jax.device_put(tree, sharding())


def divisible(size: int) -> int:
    """The smallest batch of at least this size that the devices can share equally."""
    return size + -size % jax.device_count()


def own_share(indices: np.ndarray) -> np.ndarray:
    """The part of a batch that this host reads."""
    return np.split(indices, jax.process_count())[jax.process_index()]


def from_hosts(share: Any) -> Any:
    """One batch, split over all devices, from each host's share of it."""
    return jax.make_array_from_process_local_data(sharding(SHARDED), share)


def per_device(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Compile `function(weights, batch, *settings)` for each device to run alone on its share of the batch."""

    def on_all(weights: Any, batch: Any, *settings: Any) -> jax.Array:
        specs = (REPLICATED, SHARDED, *[REPLICATED] * len(settings))
        on_each = jax.shard_map(function, mesh=mesh(), in_specs=specs, out_specs=SHARDED, check_vma=False)
        return on_each(weights, batch, *settings)

    return jax.jit(on_all)
