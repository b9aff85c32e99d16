"""What a training step sends against what it computes, from the compiled program, with CPUs posing as devices.

python -m benchmarks.communication EXPERIMENT DEVICES [IMAGES_PER_DEVICE]
"""

import math
import re
import sys
from collections import Counter

import jax
import jax.numpy as jnp

import image_transformer as it
from benchmarks.workloads import abstract_image_model
from image_transformer import devices
from image_transformer.layers import kernels
from image_transformer.training import step
from image_transformer.training.step import abstract_state

COLLECTIVE = re.compile(r"= (.+?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-start)?\(")
ARRAY = re.compile(r"[a-z]+(\d+)\[([\d,]*)\]")  # such as f32[256,768]


def bytes_sent(program: str, count: int) -> Counter[str]:
    """By each device, for each kind of collective, if it goes round a ring."""
    ring = (count - 1) / count
    per_byte_of_result = {"all-reduce": 2 * ring, "reduce-scatter": count - 1, "collective-permute": 1}
    sent = Counter[str]()
    for result, kind in COLLECTIVE.findall(program):
        sizes = (
            int(bits) / 8 * math.prod(map(int, filter(None, shape.split(",")))) for bits, shape in ARRAY.findall(result)
        )
        sent[kind] += sum(sizes) * per_byte_of_result.get(kind, ring)
    return sent


def main() -> None:
    path, count, each = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]) if sys.argv[3:] else 32
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", count)
    # No microbatches or tiles, as on an accelerator: XLA counts a loop's body only once.
    kernels.CPU_SCORE_BYTES = sys.maxsize
    settings = {"train.batch_size": count * each, "train.cpu_round_values": sys.maxsize}

    for sharded in (False, True):
        config = it.read_config(path, settings | {"train.shard_state": sharded})
        graph, weights = abstract_image_model(config, (32, 32, 3), ())
        images = jax.ShapeDtypeStruct((count * each, 32, 32, 3), jnp.uint8, sharding=devices.sharding(devices.SHARDED))
        state = abstract_state(weights, config.train, config.optimizer)
        function = step.make_step(graph, weights, config.train, config.optimizer)
        compiled = function.lower(state, {"images": images}, 0, 1).compile()
        sent, operations = bytes_sent(compiled.as_text(), count), compiled.cost_analysis()["flops"]
        print(
            f"{count} devices, state {'sharded' if sharded else 'replicated'}: each holds "
            f"{compiled.memory_analysis().argument_size_in_bytes / 1e6:.1f} MB, "
            f"computes {operations / 1e9:,.0f} GFLOP and sends "
            f"{sent.total() / 1e6:.1f} MB ({', '.join(f'{kind} {size / 1e6:.1f}' for kind, size in sent.items())}), "
            f"{operations / sent.total():,.0f} operations a byte",
            flush=True,
        )


if __name__ == "__main__":
    main()
