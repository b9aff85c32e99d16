"""Make JAX and this package compile for an NVIDIA GPU that is not there. It leans on JAX's private names."""

from importlib.util import find_spec
from typing import NamedTuple

import jax
from jax._src import xla_bridge
from jax._src.cudnn import fused_attention_stablehlo
from jax.experimental import topologies
from jax.sharding import AxisType, Mesh

from image_transformer import devices
from image_transformer.messages import require

CUDA, CUDNN = "13.0.0", (9, 29, 0)
JAX_SHARE = 0.75  # of a card's memory, by default


class Card(NamedTuple):
    """The sizes are in bytes."""

    name: str
    capability: tuple[int, int]
    multiprocessors: int
    threads: int  # of a multiprocessor
    shared_memory: int  # likewise
    block_shared_memory: int
    l2_cache: int
    memory: int
    bandwidth: int  # a second


CARDS = {
    "h100": Card("H100", (9, 0), 132, 2048, 228 << 10, 227 << 10, 50 << 20, 84_942_979_072, 3_352_320_000_000),
    "rtx4090": Card("RTX 4090", (8, 9), 128, 1536, 100 << 10, 99 << 10, 72 << 20, 25_386_352_640, 1_008_096_000_000),
    "t4": Card("T4", (7, 5), 40, 1024, 64 << 10, 64 << 10, 4 << 20, 15_828_320_256, 320_064_000_000),
}


def target_config(card: Card) -> str:
    """XLA's GpuTargetConfigProto, as text."""
    major, minor = card.capability
    return f"""
        platform_name: "CUDA"
        device_description_str: "NVIDIA {card.name}"
        runtime_version {{ major: {CUDA.partition(".")[0]} }}
        dnn_version_info {{ major: {CUDNN[0]} minor: {CUDNN[1]} }}
        gpu_device_info {{
            name: "NVIDIA {card.name}"
            cuda_compute_capability {{
                major: {major} minor: {minor} {"feature_extension: ACCELERATED_FEATURES" * (major == 9)}
            }}
            core_count: {card.multiprocessors} fpus_per_core: 128 clock_rate_ghz: 1.98
            threads_per_core_limit: {card.threads} threads_per_block_limit: 1024 threads_per_warp: 32
            thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
            block_dim_limit_x: {2**31 - 1} block_dim_limit_y: 65535 block_dim_limit_z: 65535
            registers_per_core_limit: 65536 registers_per_block_limit: 65536
            shared_memory_per_core: {card.shared_memory} shared_memory_per_block: {48 << 10}
            shared_memory_per_block_optin: {card.block_shared_memory}
            l2_cache_size: {card.l2_cache} device_memory_size: {card.memory} memory_bandwidth: {card.bandwidth}
            driver_version: "{CUDA}" runtime_version: "{CUDA}" compile_time_toolkit_version: "{CUDA}"
            dnn_version: "{".".join(map(str, CUDNN))}" cub_version: "3.1.2"
        }}
    """


def pretend(card: Card) -> None:
    """From here on, programs are for one such card, and cannot be run."""
    require(find_spec("jax_cuda13_plugin"), 'This needs JAX\'s CUDA compiler, but no GPU: pip install "jax[cuda13]"')
    jax.config.update("jax_platforms", "cpu")
    usual_name = xla_bridge.canonicalize_platform  # it knows "gpu" only where there is one
    xla_bridge.canonicalize_platform = lambda platform: "cuda" if platform in ("gpu", "cuda") else usual_name(platform)
    fused_attention_stablehlo.check_cudnn_version = lambda: 10_000 * CUDNN[0] + 100 * CUDNN[1]
    topology = topologies.get_topology_desc(platform="cuda", target_config=target_config(card), topology="1x1x1")

    jax.device_count = lambda backend=None: 1
    devices.platform = lambda: "gpu"
    devices.describe = lambda: f"an absent {card.name}"
    devices.has_bfloat16 = lambda: card.capability >= (8, 0)
    devices.memory_limit = lambda: int(JAX_SHARE * card.memory)
    devices.mesh = lambda: Mesh(topology.devices, (devices.AXIS,), axis_types=(AxisType.Auto,))
