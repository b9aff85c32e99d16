"""One training step, a pure function of the state, the batch and the step's number, and how devices share it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array
from jax.sharding import PartitionSpec
from jax.stages import Compiled, Wrapped

from image_transformer import devices, hosts
from image_transformer.training.batches import Batch
from image_transformer.training.configs import TrainConfig
from image_transformer.training.monitoring import GRADIENT_NORM
from image_transformer.training.optimizers import OptimizerConfig, global_norm, make_optimizer
from image_transformer.training.weights import State, Weights, precision_of


def scored_item(config: OptimizerConfig) -> str:
    """The part of the state that is validated, scored and sampled."""
    return "average" if config.average_decay else "weights"


def state_from(weights: Weights, config: OptimizerConfig) -> State:
    optimizer = make_optimizer(config, total_steps=1).init(weights)
    state = {"weights": weights, scored_item(config): weights, "optimizer": optimizer}
    return jax.tree.map(jnp.copy, state)  # the step overwrites its input


def split_axis(array: Array, train: TrainConfig) -> int | None:
    """A sharded state (FSDP) splits each array along the first axis that the devices can share equally."""
    axes = (axis for axis, size in enumerate(array.shape) if size % jax.device_count() == 0)
    return next(axes, None) if train.shard_state else None


def spec(array: Array, train: TrainConfig) -> PartitionSpec:
    axis = split_axis(array, train)
    return devices.REPLICATED if axis is None else PartitionSpec(*[None] * axis, devices.AXIS)


def abstract_state(weights: Weights, train: TrainConfig, config: OptimizerConfig) -> State:
    """The shape and the sharding of each array of the state."""
    shapes = jax.eval_shape(partial(state_from, config=config), weights)
    return jax.tree.map(lambda x: x.update(sharding=devices.sharding(spec(x, train))), shapes)


def initial_state(weights: Weights, train: TrainConfig, config: OptimizerConfig) -> State:
    return jax.jit(state_from, static_argnums=1, out_shardings=placement(weights, train, config))(weights, config)


def placement(weights: Weights, train: TrainConfig, config: OptimizerConfig) -> State:
    return jax.tree.map(lambda x: x.sharding, abstract_state(weights, train, config))


Step = Wrapped  # (state, batch, the step's number, the total) -> (state, the means of `loss_and_metrics`, and more)
Means = dict[str, Array]
MEMORY_SHARE = 2 / 3  # of the device's, for a step. The data may take a quarter, and validation some of the rest.


def count_microbatches(share: int, wanted: float) -> int:
    """The fewest equal parts of a device's share of the batch that are at least as many as wanted."""
    return next((count for count in range(1, share) if count >= wanted and share % count == 0), share)


def in_microbatches(batch: Batch, places: Array, train: TrainConfig, cost_per_value: float) -> tuple[Batch, Array]:
    """One device's share of the batch as [microbatches, examples, ...].

    A CPU always takes a little at a time, which is faster and bounds its memory. Past 32 MB of scratch space,
    the allocator maps it afresh for every step, and the page faults can halve the speed.
    """
    values = cost_per_value * sum(x.size for x in batch.values())
    wanted = max(train.accumulation, values / train.cpu_round_values if devices.platform() == "cpu" else 1)
    count = count_microbatches(len(places), wanted)
    return jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:]), (batch, places))


def loss_and_metrics(model: Any, batch: Batch, key: Array | None = None) -> dict[str, Array]:
    """Each example's "loss", which is minimised, its "metric", which is validated, and any others, which are logged.

    A model has a method of this name, or a `loss(batch, key)` that is both. `key` is None in validation.
    """
    if hasattr(model, "loss_and_metrics"):
        return model.loss_and_metrics(batch, key)
    return dict.fromkeys(("loss", "metric"), model.loss(batch, key))


def make_step(graph: nnx.GraphDef, weights: Weights, train: TrainConfig, config: OptimizerConfig) -> Step:
    cost = getattr(nnx.merge(graph, weights), "cost_per_value", 1)

    def share_of_loss(weights: Weights, batch: Batch, places: Array, key: Array) -> tuple[Array, Means]:
        keys, real = jax.vmap(jax.random.fold_in, (None, 0))(key, places), places < train.batch_size
        each = loss_and_metrics(nnx.merge(graph, weights), batch, keys)
        shares = {name: values.sum(where=real) / train.batch_size for name, values in each.items()}
        return shares["loss"], shares

    def sum_over_devices(x: Array) -> Array:
        if (axis := split_axis(x, train)) is None:
            return jax.lax.psum(x, devices.AXIS)
        return jax.lax.psum_scatter(x, devices.AXIS, scatter_dimension=axis, tiled=True)

    # Each device runs the model alone, whatever its kernels, and the gradients are summed once at the end.
    @jax.shard_map(
        mesh=devices.mesh(),
        in_specs=(devices.REPLICATED, devices.SHARDED, devices.SHARDED, devices.REPLICATED),
        out_specs=(devices.REPLICATED, jax.tree.map(lambda array: spec(array, train), weights)),
        check_vma=False,
    )
    def loss_and_gradients(weights: Weights, batch: Batch, places: Array, key: Array) -> tuple[Means, Weights]:
        def add(sums: Weights, microbatch: tuple[Batch, Array]) -> tuple[Weights, Means]:
            gradients, shares = jax.grad(share_of_loss, has_aux=True)(weights, *microbatch, key)
            return jax.tree.map(jnp.add, sums, gradients), shares

        zeros = jax.tree.map(jnp.zeros_like, weights)
        gradients, shares = jax.lax.scan(add, zeros, in_microbatches(batch, places, train, cost))
        return jax.lax.psum(jax.tree.map(jnp.sum, shares), devices.AXIS), jax.tree.map(sum_over_devices, gradients)

    @devices.matmul_precision(precision_of(nnx.merge(graph, weights)))
    def step(state: State, batch: Batch, number: int, total_steps: int) -> tuple[State, Means]:
        key = jax.random.fold_in(jax.random.key(train.seed, impl="threefry2x32"), number)
        places = jnp.arange(devices.divisible(train.batch_size))
        means, gradients = loss_and_gradients(state["weights"], batch, places, key)
        updates, optimizer = make_optimizer(config, total_steps).update(gradients, state["optimizer"], state["weights"])
        updated = {"weights": optax.apply_updates(state["weights"], updates), "optimizer": optimizer}
        if config.average_decay:
            # A shorter memory early on lets the EMA forget the random start.
            decay = jnp.minimum(config.average_decay, number / (number + 9))
            updated["average"] = optax.incremental_update(updated["weights"], state["average"], 1 - decay)
        return updated, means | {GRADIENT_NORM: global_norm(gradients)}

    # cuBLAS applies biases, ReLU and residual sums within its products, and needs no Triton kernels to be tried out.
    options = {"xla_gpu_enable_triton_gemm": False} if devices.platform() == "gpu" else None
    shardings = placement(weights, train, config), devices.sharding()
    return jax.jit(step, donate_argnums=0, out_shardings=shardings, compiler_options=options)


def memory_needed(program: Compiled) -> int:
    """The bytes that the program needs on each device, by the compiler's count."""
    use: Any = program.memory_analysis()
    return use.argument_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes + use.temp_size_in_bytes


def step_that_fits(
    graph: nnx.GraphDef, weights: Weights, train: TrainConfig, config: OptimizerConfig, batches: Sequence[Batch]
) -> tuple[Step, int]:
    """The step with as many microbatches as an accelerator's memory calls for, and their number.

    `batches` has one of each shape. What is compiled here is not compiled again when the step is called.
    """
    state, share = abstract_state(weights, train, config), devices.divisible(train.batch_size) // jax.device_count()
    count = count_microbatches(share, train.accumulation)
    while True:
        step = make_step(graph, weights, train.replace(accumulation=count), config)
        if devices.platform() == "cpu" or count == share:
            return step, count
        try:
            needed = max(memory_needed(step.lower(state, batch, 0, 1).compile()) for batch in batches)
            excess = needed / (MEMORY_SHARE * devices.memory_limit())
        except jax.errors.JaxRuntimeError as error:  # a TPU's compiler refuses, and a GPU's tries kernels out
            if not devices.is_out_of_memory(error):
                raise
            excess = 2
        if (excess := float(hosts.largest(float(excess)))) <= 1:
            return step, count
        count = count_microbatches(share, count * excess)
