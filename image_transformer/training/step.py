"""One training step: a pure function of the state, the batch and the step's number."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

from image_transformer import devices
from image_transformer.config import OptimizerConfig, TrainConfig
from image_transformer.training.batches import Batch
from image_transformer.training.optimizer import make_optimizer
from image_transformer.training.state import State, placement, spec, split_axis
from image_transformer.training.weights import Weights

Step = Callable[[State, Batch, int, int], tuple[State, Array]]  # also takes the step's number and the total


def in_rounds(batch: Batch, places: Array, train: TrainConfig) -> tuple[Batch, Array]:
    """One device's share of the batch as equal rounds, [rounds, examples, ...].

    A CPU always takes a little at a time, which is faster and bounds its memory.
    """
    share, values = len(places), sum(x.size for x in batch.values())
    wanted = max(train.accumulation, values / train.cpu_round_values if devices.platform() == "cpu" else 1)
    rounds = next((n for n in range(1, share) if n >= wanted and share % n == 0), share)
    return jax.tree.map(lambda x: x.reshape(rounds, -1, *x.shape[1:]), (batch, places))


def make_step(graph: nnx.GraphDef, weights: Weights, train: TrainConfig, config: OptimizerConfig) -> Step:
    """The model's `loss(batch, key)` takes a key for each example, and gives a number for each."""

    def share_of_loss(weights: Weights, batch: Batch, places: Array, key: Array) -> Array:
        losses = nnx.merge(graph, weights).loss(batch, jax.vmap(jax.random.fold_in, (None, 0))(key, places))
        return losses.sum(where=places < train.batch_size) / train.batch_size  # the rest is padding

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
        def add_round(sums: tuple[Array, Weights], part: tuple[Batch, Array]) -> tuple[tuple[Array, Weights], None]:
            return jax.tree.map(jnp.add, sums, jax.value_and_grad(share_of_loss)(weights, *part, key)), None

        zeros = jnp.zeros(()), jax.tree.map(jnp.zeros_like, weights)
        sums, _ = jax.lax.scan(add_round, zeros, in_rounds(batch, places, train))
        return jax.tree.map(sum_over_devices, sums)

    def step(state: State, batch: Batch, number: int, total_steps: int) -> tuple[State, Array]:
        key = jax.random.fold_in(jax.random.key(train.seed, impl="threefry2x32"), number)
        places = jnp.arange(devices.divisible(train.batch_size))
        loss, gradients = loss_and_gradients(state["weights"], batch, places, key)
        updates, optimizer = make_optimizer(config, total_steps).update(gradients, state["optimizer"], state["weights"])
        updated = {"weights": optax.apply_updates(state["weights"], updates), "optimizer": optimizer}
        if config.average_decay:
            # A shorter memory early on lets the average forget the random start.
            decay = jnp.minimum(config.average_decay, number / (number + 9))
            updated["average"] = optax.incremental_update(updated["weights"], state["average"], 1 - decay)
        return updated, loss

    return jax.jit(step, donate_argnums=0, out_shardings=(placement(weights, train, config), devices.sharding()))
