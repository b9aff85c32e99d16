"""One training step: a pure function of the state, the batch and the step's number."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array
from jax.stages import Compiled, Wrapped

from image_transformer import devices, hosts
from image_transformer.config import OptimizerConfig, TrainConfig
from image_transformer.training.batches import Batch
from image_transformer.training.optimizer import make_optimizer
from image_transformer.training.state import State, outline_state, placement, spec, split_axis
from image_transformer.training.weights import Weights, precision_of

Step = Wrapped  # (state, batch, the step's number, the total) -> (state, [loss, metric])
MEMORY_SHARE = 2 / 3  # of the device's, for a step. The data may take a quarter, and validation some of the rest.


def count_microbatches(share: int, wanted: float) -> int:
    """The fewest equal parts of a device's share of the batch that are at least as many as wanted."""
    return next((count for count in range(1, share) if count >= wanted and share % count == 0), share)


def in_microbatches(batch: Batch, places: Array, train: TrainConfig) -> tuple[Batch, Array]:
    """One device's share of the batch as [microbatches, examples, ...].

    A CPU always takes a little at a time, which is faster and bounds its memory.
    """
    values = sum(x.size for x in batch.values())
    wanted = max(train.accumulation, values / train.cpu_round_values if devices.platform() == "cpu" else 1)
    count = count_microbatches(len(places), wanted)
    return jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:]), (batch, places))


def loss_and_metric(model: Any, batch: Batch, key: Array | None = None) -> tuple[Array, Array]:
    """What is minimised and what is reported, for each example. `key` holds one for each, or is None in validation.

    A model has a method of this name, or a `loss(batch, key)` that is both.
    """
    if hasattr(model, "loss_and_metric"):
        return model.loss_and_metric(batch, key)
    return (loss := model.loss(batch, key)), loss


def make_step(graph: nnx.GraphDef, weights: Weights, train: TrainConfig, config: OptimizerConfig) -> Step:
    def share_of_loss(weights: Weights, batch: Batch, places: Array, key: Array) -> tuple[Array, Array]:
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, places)
        each = jnp.asarray(loss_and_metric(nnx.merge(graph, weights), batch, keys))
        shares = each.sum(1, where=places < train.batch_size) / train.batch_size  # the rest is padding
        return shares[0], shares

    def sum_over_devices(x: Array) -> Array:
        if (axis := split_axis(x, train)) is None:
            return jax.lax.psum(x, devices.AXIS)
        return jax.lax.psum_scatter(x, devices.AXIS, scatter_dimension=axis, tiled=True)

    # Each device runs the model alone, whatever its kernels, and the gradients are summed once at the end.
    @jax.shard_map(
        mesh=devices.mesh(),
        in_specs=(devices.COPIED, devices.SPLIT, devices.SPLIT, devices.COPIED),
        out_specs=(devices.COPIED, jax.tree.map(lambda array: spec(array, train), weights)),
        check_vma=False,
    )
    def loss_and_gradients(weights: Weights, batch: Batch, places: Array, key: Array) -> tuple[Array, Weights]:
        def add(sums: tuple[Array, Weights], part: tuple[Batch, Array]) -> tuple[tuple[Array, Weights], None]:
            gradients, shares = jax.grad(share_of_loss, has_aux=True)(weights, *part, key)
            return jax.tree.map(jnp.add, sums, (shares, gradients)), None

        zeros = jnp.zeros(2), jax.tree.map(jnp.zeros_like, weights)
        (shares, gradients), _ = jax.lax.scan(add, zeros, in_microbatches(batch, places, train))
        return jax.lax.psum(shares, devices.AXIS), jax.tree.map(sum_over_devices, gradients)

    @devices.matmul_precision(precision_of(nnx.merge(graph, weights)))
    def step(state: State, batch: Batch, number: int, total_steps: int) -> tuple[State, Array]:
        key = jax.random.fold_in(jax.random.key(train.seed, impl="threefry2x32"), number)
        places = jnp.arange(devices.divisible(train.batch_size))
        means, gradients = loss_and_gradients(state["weights"], batch, places, key)
        updates, optimizer = make_optimizer(config, total_steps).update(gradients, state["optimizer"], state["weights"])
        updated = {"weights": optax.apply_updates(state["weights"], updates), "optimizer": optimizer}
        if config.average_decay:
            # A shorter memory early on lets the average forget the random start.
            decay = jnp.minimum(config.average_decay, number / (number + 9))
            updated["average"] = optax.incremental_update(updated["weights"], state["average"], 1 - decay)
        return updated, means

    return jax.jit(step, donate_argnums=0, out_shardings=(placement(weights, train, config), devices.sharding()))


def memory_needed(program: Compiled) -> int:
    """By the compiler's count, on each device."""
    use: Any = program.memory_analysis()
    return use.argument_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes + use.temp_size_in_bytes


def step_that_fits(
    graph: nnx.GraphDef, weights: Weights, train: TrainConfig, config: OptimizerConfig, batches: Sequence[Batch]
) -> tuple[Step, int]:
    """The step with as many microbatches as an accelerator's memory calls for, and their number.

    `batches` has one of each shape. What is compiled here is not compiled again when the step is called.
    """
    state, share = outline_state(weights, train, config), devices.divisible(train.batch_size) // jax.device_count()
    count = count_microbatches(share, train.accumulation)
    while True:
        step = make_step(graph, weights, replace(train, accumulation=count), config)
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
